"""Measures how long the driver's event loop is blocked, so that only the agent at fault is charged."""

import asyncio
import logging
import signal
import threading
import time
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import ExitStack
from typing import Any

from rolltap.utils.interrupts import in_users_code

logger = logging.getLogger("rolltap")

_BEAT_SECONDS = 0.05
# Lateness below this is an ordinary busy loop, and not a stall.
_STALL_SECONDS = 0.2


class BlockedTooLong(BaseException):
    """This is raised in an async agent or evaluator that never gives the event loop back."""


class StallClock:
    """Counts blocked time while any rollout has entered it. Each rollout has `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._warn_after: float | None = min(5, timeout / 2)
        self._timeout = timeout
        self._watchdog = ExitStack()
        # This has the task that was last seen blocking the loop, the beat that it held up, and since when.
        self._suspect: tuple[object, float, float] = (None, 0, 0)
        self._users = 0
        self._stalled = 0.0
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def seconds(self) -> float:
        return self._stalled + self._lateness()

    def now(self) -> float:
        """Return the time on a clock that stands still while the loop is blocked."""
        return time.monotonic() - self.seconds()

    def __enter__(self) -> None:
        self._users += 1
        if self._timer is None:
            self._schedule()
            self._watch()

    def __exit__(self, *exception: object) -> None:
        self._users -= 1
        if not self._users and self._timer:
            self._count()
            self._timer.cancel()
            self._timer = None
            self._watchdog.close()

    def _watch(self) -> None:
        """Have a signal break off code that blocks the loop for good. Only the main thread gets signals."""
        if threading.current_thread() is not threading.main_thread():
            return
        done = threading.Event()
        self._watchdog.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, self._break_off))
        self._watchdog.callback(done.set)
        loop_thread = threading.get_ident()

        def watch() -> None:
            while not done.wait(min(1, self._timeout / 2)):
                if self._lateness() > self._timeout:
                    signal.pthread_kill(loop_thread, signal.SIGURG)

        threading.Thread(target=watch, name="rolltap-watchdog", daemon=True).start()

    def _break_off(self, number: int, frame: Any) -> None:
        if not in_users_code.get() or frame.f_globals.get("__name__", "").startswith("asyncio."):
            return
        blocker = (asyncio.current_task(), self._due)
        if self._suspect[:2] != blocker:
            self._suspect = (*blocker, time.monotonic())
        elif time.monotonic() - self._suspect[2] > self._timeout:
            raise BlockedTooLong(f"It blocked the event loop for over {self._timeout:g} s.")

    def _lateness(self) -> float:
        late = time.monotonic() - self._due if self._timer else 0
        return late if late > _STALL_SECONDS else 0

    def _beat(self) -> None:
        self._count()
        self._schedule()

    def _count(self) -> None:
        late = self._lateness()
        self._stalled += late
        if self._warn_after is not None and late > self._warn_after:
            self._warn_after = None
            logger.warning(
                "The event loop was blocked for %.1f s, which held up every rollout. An async agent or "
                "evaluator must not block: make it a plain function, or use asyncio.to_thread.",
                late,
            )

    def _schedule(self) -> None:
        self._due = time.monotonic() + _BEAT_SECONDS
        self._timer = asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._beat)


@types.coroutine
def metered(
    work: Coroutine[Any, Any, object], on_stall: Callable[[float], None]
) -> Generator[Any, Any, object]:
    """Await a coroutine, and report each long stretch that it runs without awaiting anything."""
    resume: Callable[[Any], Any] = work.send
    value: Any = None
    while True:
        began = time.monotonic()
        try:
            awaited = resume(value)
        except StopIteration as end:
            return end.value
        finally:
            if (seconds := time.monotonic() - began) > _STALL_SECONDS:
                on_stall(seconds)
        try:
            value = yield awaited
            resume = work.send
        except BaseException as error:  # noqa: BLE001 - it is passed on, as `await` would.
            value = error
            resume = work.throw
