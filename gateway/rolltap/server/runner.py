"""Puts a gateway together from its settings, and serves it on a socket."""

import asyncio
import ipaddress
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import uvicorn
import uvloop

from rolltap.engines.base import Engine
from rolltap.engines.remote import remote_engine
from rolltap.errors import SetupError, missing_extra
from rolltap.server.app import create_app
from rolltap.service.service import Service
from rolltap.settings import Settings
from rolltap.templates.loading import load_template

_DRAIN_SECONDS = 20
_BACKLOG = 4096


class Server(uvicorn.Server):
    def __init__(self, settings: Settings, engine: str | Engine | None) -> None:
        if settings.routed_experts and (engine is None or settings.engine_type != "sglang"):
            raise SetupError("Only SGLang reports expert routing. Use it, or leave out --routed-experts.")
        with ExitStack() as on_failure:
            # The port is taken first, so that a clash shows before a model is loaded.
            self._socket = on_failure.enter_context(_bind(settings))
            remote = remote_engine(settings.engine_type, engine) if isinstance(engine, str) else engine
            template = load_template(settings.model, settings.chat_template, settings.tool_format)
            if remote is not None:
                # Beside a model in this process, encoding is too small a part of a turn to matter.
                template.vocabulary.accelerate()
            self.service = Service(settings, template, remote or _embedded(settings.model))
            on_failure.pop_all()
        host, port = self._socket.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._on_ready: Callable[[], None] | None = None
        config = uvicorn.Config(
            create_app(self.service),
            http="httptools",
            ws="none",
            lifespan="on",
            # Paths can hold keys.
            access_log=False,
            log_config=None,
            server_header=False,
            backlog=_BACKLOG,
            # Longer than clients keep theirs, or they would reuse a connection just as it closes.
            timeout_keep_alive=120,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        super().__init__(config)

    def run_until_stopped(self, on_ready: Callable[[], None]) -> None:
        self._on_ready = on_ready
        uvloop.run(self.serve([self._socket]))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._on_ready is not None:
            self._on_ready()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, this does not raise the signal again: a clean stop exits with 0."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                asyncio.get_running_loop().add_signal_handler(number, self.stop)
        yield

    def stop(self) -> None:
        self.should_exit = True


def _bind(settings: Settings) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[
            0
        ]
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.admin_key or settings.open):
            raise SetupError(
                f"Listening on {settings.host} lets other machines in. "
                "Set --admin-key, or pass --open if the network is trusted."
            )
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, OverflowError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise SetupError(
            f"Cannot listen on {settings.host}:{settings.port}: {reason}. Choose another --host or --port."
        ) from None


def _embedded(model: str) -> Engine:
    try:
        from rolltap.engines.embedded.engine import EmbeddedEngine
    except ModuleNotFoundError:
        raise missing_extra("local", "Without --engine URL, the model runs in this process, which") from None
    return EmbeddedEngine.load(model)
