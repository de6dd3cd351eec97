"""Runs a command's coroutine so that an interruption lets it clean up."""

import asyncio
import logging
import os
import signal
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

logger = logging.getLogger("rolltap")

T = TypeVar("T")


def run_to_the_end(main: Coroutine[Any, Any, T]) -> T:
    """Run a command. Ctrl-C or SIGTERM cancels it and lets it clean up; a second one does not wait."""

    async def guarded() -> T:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None

        def interrupt() -> None:
            if task.cancelling():
                os._exit(130)
            logger.warning("Stopping the rollouts that are running. Interrupt again to leave them.")
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, interrupt)
        return await main

    with suppress(asyncio.CancelledError):
        return uvloop.run(guarded())
    raise SystemExit(130)
