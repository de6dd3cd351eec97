"""Counts the time that outages took from a rollout which got past them, so that its timeout is excused."""

import time
from collections.abc import Hashable
from typing import NamedTuple

from rolltap.sessions.records import AGENT_FAILURE, ENGINE_STALLED, TIMEOUT, Outcome

MIN_STALL_SECONDS = 1
# A token of a long reply may take this many times as long as the probe's, or as the least time.
_SLOWDOWN = 4
_LEAST_TOKEN_SECONDS = 0.01
# An engine reads about this many tokens of a prompt in the time that it takes to sample one.
_READ_PER_SAMPLED = 100
# A timeout is excused if outages took more than this share of the rollout's life.
EXCUSING_SHARE = 0.1


def has_timed_out(outcome: Outcome) -> bool:
    return TIMEOUT in (outcome.cause, (outcome.metadata or {}).get(AGENT_FAILURE))


class Wait(NamedTuple):
    """A silence of the engine's, with the tokens that it sampled and read meanwhile."""

    seconds: float = 0
    sampled: int = 0
    read: int = 0

    def unexplained(self, token_seconds: float = 0) -> float:
        """Return the seconds that the tokens do not explain, if a single one takes `token_seconds`."""
        steps = 1 + self.sampled + self.read / _READ_PER_SAMPLED
        return max(0, self.seconds - steps * _SLOWDOWN * max(token_seconds, _LEAST_TOKEN_SECONDS))


class LostTime:
    def __init__(self) -> None:
        # The waits that ended in a reply, and that only a slow engine would explain.
        self.waits: list[Wait] = []
        # When each request that has failed was sent. The time until its retry is lost.
        self._failed: dict[Hashable, float] = {}
        self._counted_until = 0.0
        self._failed_seconds = 0.0
        self._cause = ""

    def note_wait(self, wait: Wait) -> None:
        if wait.unexplained() > MIN_STALL_SECONDS:
            self.waits.append(wait)

    def note_failure(self, request: Hashable, started_at: float, cause: str) -> None:
        self._failed.setdefault(request, started_at)
        self._cause = cause

    def note_call(self, request: Hashable) -> None:
        if (failed_at := self._failed.pop(request, None)) is not None:
            now = time.time()
            self._failed_seconds += now - max(failed_at, self._counted_until)
            self._counted_until = now

    def note_reply(self) -> None:
        """Note that a call was answered, so that the time until now was not lost, whatever else failed."""
        self._counted_until = time.time()

    def excuse(self, life: float, token_seconds: float | None) -> str | None:
        """Return the outage that excuses a timeout after `life` seconds, if there is one.

        Args:
            token_seconds: The engine's time for a single token. If it is not known, no wait counts.
        """
        stalled = 0 if token_seconds is None else sum(wait.unexplained(token_seconds) for wait in self.waits)
        if stalled + self._failed_seconds <= max(life * EXCUSING_SHARE, MIN_STALL_SECONDS):
            return None
        return ENGINE_STALLED if stalled > self._failed_seconds else self._cause
