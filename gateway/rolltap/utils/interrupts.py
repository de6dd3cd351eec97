"""Runs a command's coroutine so that an interruption lets it clean up."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

logger = logging.getLogger("rolltap")

T = TypeVar("T")

_BLOCKED_SECONDS = 1.0

interrupted = threading.Event()


class Interrupted(asyncio.CancelledError):
    """Raised in code that blocks the event loop after Ctrl-C."""


def run_to_the_end(main: Coroutine[Any, Any, T]) -> T:
    """Run a command. Ctrl-C or SIGTERM cancels it and lets it clean up; a second one does not wait."""

    async def guarded() -> T:
        task = asyncio.current_task()
        loop = asyncio.get_running_loop()
        assert task is not None

        def cancel() -> None:
            signal.setitimer(signal.ITIMER_REAL, 0)
            logger.warning("Stopping the rollouts that are running. Interrupt again to leave them.")
            task.cancel()

        def interrupt(*_: object) -> None:
            interrupted.set()
            _on_stop(lambda *_: os._exit(130))
            # Until the loop gets round to `cancel`, whatever is blocking it is broken off.
            signal.signal(signal.SIGALRM, _break_off)
            signal.setitimer(signal.ITIMER_REAL, _BLOCKED_SECONDS, _BLOCKED_SECONDS / 10)
            loop.call_soon_threadsafe(cancel)

        # The loop's own handlers would not run while it is blocked.
        _on_stop(interrupt)
        return await main

    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    try:
        with suppress(asyncio.CancelledError):
            return asyncio.run(guarded())
    finally:
        interrupted.clear()
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGINT, before[0])
        signal.signal(signal.SIGTERM, before[1])
    raise SystemExit(130)


def _on_stop(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _break_off(number: int, frame: Any) -> None:
    # The loop's own code is left alone.
    if asyncio.current_task() and not frame.f_globals.get("__name__", "").startswith("asyncio."):
        raise Interrupted
