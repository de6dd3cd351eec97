"""`rolltap.Gateway`: a whole gateway inside a trainer's process."""

import asyncio
import threading
from concurrent.futures import Future
from typing import Any, Self

from rolltap.client import GatewayClient
from rolltap.config import Settings
from rolltap.errors import SetupError
from rolltap.server.runner import Engines, Server


class Gateway(GatewayClient):
    """Serves from the moment it is made until it is closed.

    It runs on a thread and an event loop of its own, so a trainer may block, and may call it from any loop.
    `settings` are the flags of `rolltap serve`, with underscores. The port is any free one unless given.
    """

    def __init__(self, model: str, *, engine: Engines = None, **settings: Any) -> None:
        settings.setdefault("port", 0)
        config = Settings(model=str(model), **settings)
        self._server = Server(config, engine)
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
