"""Limits rates so that the driver stays within AgentCore's quotas."""

import asyncio
import time
from collections import defaultdict, deque
from dataclasses import dataclass

from rolltap.config import DriverConfig
from rolltap.errors import SetupError

# Slots that a busy loop missed by more than this are lost. Making them all up would make it busier still.
_CATCH_UP_SECONDS = 0.02


@dataclass(frozen=True)
class Rates:
    """Holds the rates of starts, polls and stops, in calls per second."""

    start: float = DriverConfig.start_rate
    poll: float = DriverConfig.poll_rate
    stop: float = DriverConfig.stop_rate
    # The longest wait between two polls of one job, in seconds.
    poll_interval: float = 5

    def __post_init__(self) -> None:
        if not all(value > 0 for value in vars(self).values()):
            raise SetupError("The start, poll and stop rates and the poll interval must be above zero.")


@dataclass
class _Schedule:
    # When the next call may go, by `time.monotonic`.
    free_at: float = 0.0


_SHARED_SCHEDULES: defaultdict[str, _Schedule] = defaultdict(_Schedule)


class RateLimit:
    """Spaces calls evenly, in order of arrival. Limits with the same `shared_as` share one rate."""

    def __init__(self, per_second: float, *, shared_as: str | None = None) -> None:
        self._gap = 1 / per_second
        self._schedule = _Schedule() if shared_as is None else _SHARED_SCHEDULES[shared_as]
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        """Wait for the next slot. It is taken only when due, so a cancelled call delays no other."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        if len(self._waiting) == 1:
            self._schedule.free_at = max(self._schedule.free_at, time.monotonic())
            self._release()
        await turn

    def _release(self) -> None:
        now = time.monotonic()
        schedule = self._schedule
        schedule.free_at = max(schedule.free_at, now - _CATCH_UP_SECONDS)
        while self._waiting and (self._waiting[0].done() or schedule.free_at <= now):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                schedule.free_at += self._gap
        if self._waiting:
            asyncio.get_running_loop().call_later(schedule.free_at - now, self._release)
