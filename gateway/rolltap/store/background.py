"""Runs work that may wait on a network, away from the event loop and from the threads that turns use."""

import asyncio
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from rolltap.store.objects import T

logger = logging.getLogger("rolltap")

_LOG_EVERY_SECONDS = 60


class BackgroundJob:
    """Runs one function on one thread. At most one run is queued, however many are requested."""

    def __init__(self, work: Callable[[], None], error_message: str) -> None:
        self._work = work
        self._error_message = error_message
        self._thread = ThreadPoolExecutor(1, "rolltap-store")
        self._latest: Future[None] | None = None
        self._logged_at: float | None = None
        self.closed = False

    def trigger(self) -> None:
        """Start a run unless one is under way, and log its failure."""
        if self._latest is None or self._latest.done():
            self._queue()

    async def run(self) -> None:
        """Wait for a run that starts after this call, and raise its failure."""
        await asyncio.shield(asyncio.wrap_future(self._queue()))

    async def between_runs(self, work: Callable[[], T]) -> T:
        """Do other work on this job's thread, after the runs that have been asked for so far."""
        return await asyncio.wrap_future(self._thread.submit(work))

    def finish(self) -> None:
        """Run once more, and close."""
        self._queue()
        self.close()

    def close(self) -> None:
        self.closed = True
        self._thread.shutdown()

    def _queue(self) -> Future[None]:
        if self._latest is None or self._latest.running() or self._latest.done():
            self._latest = self._thread.submit(self._work)
            self._latest.add_done_callback(self._report)
        return self._latest

    def _report(self, run: Future[None]) -> None:
        if (error := run.exception()) is None:
            self._logged_at = None
        elif self._logged_at is None or time.monotonic() - self._logged_at > _LOG_EVERY_SECONDS:
            self._logged_at = time.monotonic()
            logger.error("%s: %s", self._error_message, error)
