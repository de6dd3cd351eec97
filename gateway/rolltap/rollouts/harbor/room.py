"""Makes containers wait until the machine has the CPUs and memory that their tasks ask for."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

from rolltap.tasks.harbor_variables import environments_of


class Resources(NamedTuple):
    cpus: float
    memory_mb: float


_UNSTATED = Resources(cpus=1, memory_mb=1024)


def resources_of(config: Any) -> Resources:
    """Return the most that a task's sandbox, or a separate one for its tests, asks for."""
    environments = environments_of(config)
    return Resources(
        max(environment.cpus or _UNSTATED.cpus for environment in environments),
        max(environment.memory_mb or _UNSTATED.memory_mb for environment in environments),
    )


class Room:
    """Admits tasks in their order of arrival. A task that is larger than the machine runs alone."""

    def __init__(self, capacity: Resources) -> None:
        self._capacity = capacity
        self._held: list[Resources] = []
        self._queue = asyncio.Lock()
        self._freed = asyncio.Event()

    @asynccontextmanager
    async def holding(self, wanted: Resources) -> AsyncIterator[None]:
        async with self._queue:
            while self._held and not self._fits(wanted):
                self._freed.clear()
                await self._freed.wait()
            self._held.append(wanted)
        try:
            yield
        finally:
            self._held.remove(wanted)
            self._freed.set()

    def _fits(self, wanted: Resources) -> bool:
        totals = map(sum, zip(wanted, *self._held, strict=True))
        return all(total <= limit for total, limit in zip(totals, self._capacity, strict=True))
