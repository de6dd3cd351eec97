"""Retries with exponential backoff."""

import random
from collections.abc import Iterator


def backoff(first: float, longest: float) -> Iterator[float]:
    """Growing delays, jittered so that rollouts that fail together do not retry together."""
    delay = min(first, longest)
    while True:
        yield delay * random.uniform(0.5, 1)
        delay = min(delay * 2, longest)
