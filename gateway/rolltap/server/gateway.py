"""`rolltap.Gateway`: a whole gateway inside a trainer's process."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import PurePath
from typing import Any, Self

from rolltap.client import GatewayClient
from rolltap.config import GatewayConfig
from rolltap.engines.base import Engine
from rolltap.errors import SetupError
from rolltap.server.other_models import Providers
from rolltap.server.server import Server
from rolltap.server.upstream import Provider


class Gateway(GatewayClient):
    """A gateway that serves from the moment it is made until it is closed.

    It runs on a thread and an event loop of its own, so a trainer may block, and may call it from any loop.

    Args:
        model: A Hugging Face model name, or a folder.
        engine: An engine's URL, or several. Without it, the model runs in this process.
        other_models: Where a driver's sessions reach the models that are not the policy.
        for_run: Whether it is a driver's, which takes neither the store's releases nor a server's sessions.
        settings: The flags of `rolltap serve`, with underscores. The port is any free one unless given.
    """

    def __init__(
        self,
        model: str,
        *,
        engine: str | Sequence[str] | Engine | Provider | None = None,
        other_models: Providers | None = None,
        for_run: bool = False,
        **settings: Any,
    ) -> None:
        if isinstance(engine, Sequence):
            settings["engine"] = (engine,) if isinstance(engine, str) else tuple(engine)
            if not settings["engine"]:
                raise SetupError("The list of engines is empty. Give a URL, or None for the embedded engine.")
            engine = None
        paths = {name: str(value) for name, value in settings.items() if isinstance(value, PurePath)}
        config = GatewayConfig(model=str(model), port=0).update(**settings | paths)
        self._server = Server(config, engine, other_models=other_models, for_run=for_run)
        super().__init__(self._server.url, admin_key=config.admin_key)
        ready: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._serve, args=(ready,), name="rolltap-gateway", daemon=True
        )
        self._thread.start()
        ready.result()

    def close(self) -> None:
        """Let running calls end, publish the finished sessions, and stop."""
        self._server.stop()
        self._thread.join()

    async def aclose(self) -> None:
        await super().aclose()
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _serve(self, ready: Future[None]) -> None:
        try:
            self._server.run_until_stopped(lambda: ready.set_result(None))
        finally:
            if not ready.done():
                ready.set_exception(SetupError("The gateway did not start. Its log says why."))
