"""Defines the command `rolltap view`."""

import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rolltap.cli.options import ExistingStore, option
from rolltap.config import GatewayConfig
from rolltap.errors import SetupError

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from rolltap.templates.vocabulary import Vocabulary


def view(
    store: ExistingStore,
    model: Annotated[
        str | None,
        option("model", "The model whose tokenizer decodes the tokens, if not the one that the shards name."),
    ] = None,
    journal: Annotated[
        Path | None,
        option("journal", "The gateway's --journal folder, for open sessions and training metrics."),
    ] = None,
    host: Annotated[str, option("host", "The address to listen on.")] = GatewayConfig.host,
    port: Annotated[
        int, option("port", "The port to listen on; 0 takes a free one.", min=0, max=65535)
    ] = 8110,
    admin_key: Annotated[
        str | None, option("admin-key", "The key that the page asks for before it shows anything.")
    ] = None,
    open: Annotated[bool, option("open", "Listen beyond loopback without an admin key.")] = False,
) -> None:
    """Browse a store's rewards, releases, conversations and tokens in a web page."""
    import uvicorn

    from rolltap.server.sockets import listen, url_of
    from rolltap.store.catalog import Catalog
    from rolltap.store.claims import check_journal

    config = GatewayConfig(
        model=model or "",
        store=store,
        journal=str(journal) if journal else None,
        host=host,
        port=port,
        admin_key=admin_key,
        open=open,
    )
    catalog = Catalog.existing(store)
    if journal is not None:
        check_journal(journal, catalog)
    [listening] = listen(config)
    with listening:
        served = uvicorn.Config(_app(config), ws="none", lifespan="off", access_log=False, log_config=None)
        print(f"Viewing {store}\n  {url_of(listening)}/ui/", flush=True)
        with suppress(KeyboardInterrupt):
            uvicorn.Server(served).run([listening])


def _app(config: GatewayConfig) -> "ASGIApp":
    from starlette.applications import Starlette
    from starlette.responses import RedirectResponse
    from starlette.routing import Route

    from rolltap.server.keys import Keys
    from rolltap.server.middleware import Guard
    from rolltap.templates.loading import load_tokenizer
    from rolltap.viewer.routes import viewer_routes

    # A model that was asked for is loaded now, so that a mistake in its name shows at once.
    requested = load_tokenizer(config.model).vocabulary if config.model else None
    loading = threading.Lock()

    @cache
    def named(model: str) -> "Vocabulary | None":
        try:
            return load_tokenizer(model).vocabulary
        except SetupError:
            return None

    def vocabulary(model: str) -> "Vocabulary":
        with loading:
            if loaded := requested or named(model):
                return loaded
        raise SetupError("The model's tokenizer cannot be loaded here.")

    keys = Keys(config.admin_key, lambda name: False)
    routes = viewer_routes(config.store, config.journal, vocabulary, keys.require_admin, takes_ratings=False)
    return Guard(Starlette(routes=[Route("/", RedirectResponse("ui/")), *routes]), config)
