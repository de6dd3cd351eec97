"""Retries with exponential backoff."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
E = TypeVar("E", bound=Exception)


async def retry(
    request: Callable[[], Awaitable[T]],
    errors: type[E] | tuple[type[E], ...],
    delays: Iterable[float],
    when: Callable[[E], bool] = lambda error: True,
) -> T:
    """Repeat a request after each delay, while it raises one of `errors` that `when` accepts."""
    for delay in delays:
        try:
            return await request()
        except errors as error:
            if not when(error):
                raise
        await asyncio.sleep(delay)
    return await request()


def backoff(first: float, longest: float) -> Iterator[float]:
    """Growing delays, jittered so that rollouts that fail together do not retry together."""
    delay = min(first, longest)
    while True:
        yield delay * random.uniform(0.5, 1)
        delay = min(delay * 2, longest)
