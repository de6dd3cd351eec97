"""Remembers a call that has worked on a shared server, to tell a server that is down from a bad call."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Generic, TypeVar

T = TypeVar("T")


class Precedent(Generic[T]):
    """Until a call has worked, nothing shows that the policy is why one fails."""

    # The rollouts that wait, at any server. Nobody waits for these, or two could wait for each other.
    _waiting: ClassVar[set[str]] = set()

    def __init__(self) -> None:
        self.call: T | None = None
        self._running: set[str] = set()

    @contextmanager
    def expecting(self, job_id: str) -> Iterator[None]:
        """Count a rollout among those that may still make a call that works."""
        self._running.add(job_id)
        try:
            yield
        finally:
            self._running.discard(job_id)

    async def wait(self, job_id: str) -> T | None:
        """Return a call that has worked, or None if the other rollouts that are running make none either."""
        self._waiting.add(job_id)
        others = set(self._running)
        try:
            while self.call is None and (others := (others & self._running) - self._waiting):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        finally:
            self._waiting.discard(job_id)
        return self.call
