"""Puts a gateway together from its config, and serves it on a socket."""

import asyncio
import gc
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, cast

import uvicorn
import uvloop
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rolltap.config import GatewayConfig
from rolltap.engines.base import Engine
from rolltap.engines.pool import remote_engines
from rolltap.errors import SetupError, missing_extra
from rolltap.server.app import create_app
from rolltap.server.dispatcher import Dispatcher
from rolltap.server.middleware import Guard
from rolltap.server.other_models import Providers
from rolltap.server.provider import ProviderBackend
from rolltap.server.releases import ServedReleases
from rolltap.server.sockets import BACKLOG, listen, listen_privately, remove_private_address, url_of
from rolltap.server.upstream import Provider
from rolltap.sessions.ids import ALONE, Slot
from rolltap.templates.loading import load_template
from rolltap.utils.memory import COLLECT_AFTER, release_free_memory

DRAIN_SECONDS = 20
# About as many objects as a running call holds.
_OBJECTS_PER_CALL = 300


class Server(uvicorn.Server):
    def __init__(
        self,
        config: GatewayConfig,
        engine: Engine | Provider | None = None,
        *,
        other_models: Providers | None = None,
        for_run: bool = False,
        sockets: Sequence[socket.socket] = (),
        slot: Slot = ALONE,
        front: Callable[[ASGIApp], ASGIApp] | None = None,
        http: Callable[..., asyncio.BaseProtocol] = HttpToolsProtocol,
    ) -> None:
        """Take the port, and load the model.

        Args:
            engine: An engine in this process, or a provider, in place of the engine that the config names.
            for_run: Whether it is a driver's. That samples the model as it is, and not the store's live
                release, and it adopts only other drivers' journals.
            front: Wraps the gateway's application.
            http: Makes each connection's protocol.
        """
        embedded = engine is None and not config.engine
        if config.routed_experts and (embedded or config.engine_type != "sglang"):
            raise SetupError("Rolltap reads expert routing only from SGLang. Leave out --routed-experts.")
        if embedded and config.engine_model:
            raise SetupError("--engine-model names a model on a server. Pass --engine URL, or leave it out.")
        with ExitStack() as on_failure:
            # The port is taken first, so that a clash shows before a model is loaded.
            self._sockets = [on_failure.enter_context(listening) for listening in sockets or listen(config)]
            releases = ServedReleases(config) if not for_run and engine is None else None
            if config.engine:
                engine = remote_engines(config, releases.on) if releases else remote_engines(config)
            self.backend = _backend(config, engine, slot, releases, for_run)
            on_failure.pop_all()
        self.url = url_of(self._sockets[0])
        self._sockets += listen_privately(self.backend.store.name)
        # A gateway that is killed leaves its socket behind.
        for writer in self.backend.store.adopted:
            remove_private_address(writer)
        self.app = create_app(self.backend, other_models)
        self._on_ready: Callable[[], None] = lambda: None
        self._is_tuned = False
        served = uvicorn.Config(
            Guard(front(self.app) if front else self.app, config),
            http=cast(Any, http),
            ws="none",
            lifespan="on",
            # Paths can hold keys.
            access_log=False,
            log_config=None,
            server_header=False,
            backlog=BACKLOG,
            # Clients close idle connections sooner, so none is reused just as the gateway closes it.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=DRAIN_SECONDS + 5,
        )
        super().__init__(served)

    def tune_process(self) -> None:
        """Tune the interpreter for a process that does nothing but serve the gateway."""
        # The event loop waits this long for the GIL after each system call, while a thread is busy.
        sys.setswitchinterval(0.0005)
        gc.collect()
        release_free_memory()
        # A collection stalls every call, and only failed calls leave cycles. It waits for much net growth.
        gc.freeze()
        gc.set_threshold(COLLECT_AFTER, 1, 20)
        self._is_tuned = True

    async def on_tick(self, counter: int) -> bool:
        if self._is_tuned:
            # What running calls hold is no garbage, so it brings no collection nearer.
            gc.set_threshold(COLLECT_AFTER + _OBJECTS_PER_CALL * len(self.server_state.tasks))
        return await super().on_tick(counter)

    def run_until_stopped(self, on_ready: Callable[[], None]) -> None:
        self._on_ready = on_ready
        uvloop.run(self.serve(self._sockets))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.backend.stopping = True
        remove_private_address(self.backend.store.name)
        deadline = asyncio.get_running_loop().call_later(DRAIN_SECONDS, self.backend.fail_running_calls)
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Stop at a signal without raising it again, as uvicorn would, so that a clean stop exits with 0."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
        yield

    def stop(self) -> None:
        self.should_exit = True


def _backend(
    config: GatewayConfig,
    engine: Engine | Provider | None,
    slot: Slot,
    releases: ServedReleases | None,
    for_run: bool,
) -> Dispatcher | ProviderBackend:
    if isinstance(engine, Provider):
        return ProviderBackend(config, engine, slot, for_run=for_run)
    template = load_template(config.model, config.chat_template, config.tool_format)
    if engine is not None:
        # Beside a model in this process, encoding is too small a part of a turn to matter.
        template.vocabulary.accelerate_when_busy()
    return Dispatcher(config, template, engine or _embedded(config.model), slot, releases, for_run=for_run)


def _embedded(model: str) -> Engine:
    try:
        from rolltap.engines.embedded.engine import EmbeddedEngine
    except ModuleNotFoundError:
        raise missing_extra("local", "Without --engine URL, the model runs in this process, which") from None
    return EmbeddedEngine.load(model)
