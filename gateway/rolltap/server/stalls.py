"""Tells a model that has stalled from a policy that is writing a long reply. Both are silent."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from rolltap.engines.base import PROBE
from rolltap.engines.sampler import Sampler
from rolltap.errors import RolltapError
from rolltap.server.calls import Call
from rolltap.sessions.lost_time import MIN_STALL_SECONDS, Wait

_MAX_PROBE_SECONDS = 10
# An engine sends what it has sampled within this time of an abort, unless a router drops the abort.
_INTERRUPT_SECONDS = 1


def is_stall(silence: float, longest_wait: float) -> bool:
    """Say whether a silence is far longer than any that has ended in a reply."""
    return silence > max(2 * longest_wait, MIN_STALL_SECONDS)


async def time_one_token(sampler: Sampler, silence: float = _MAX_PROBE_SECONDS) -> float | None:
    """Return how long the engine takes for one token now, or None if it fails or stays as silent."""
    began = time.monotonic()
    try:
        async with asyncio.timeout(min(max(silence, MIN_STALL_SECONDS), _MAX_PROBE_SECONDS)):
            await sampler.sample(PROBE, lambda chunk: None)
    except (TimeoutError, RolltapError):
        return None
    return time.monotonic() - began


class Silence:
    """Holds the evidence about a call that was silent when its agent gave up."""

    def __init__(self, call: Call, seconds: float, tokens_beside: int) -> None:
        self._call = call
        self._seconds = seconds
        self._tokens_beside = tokens_beside
        progress = call.progress
        self._most_tokens = progress.most_unseen
        self._lost_seconds = progress.failed_at - (time.monotonic() - seconds) if progress.failed_at else 0
        self._tokens = progress.watch() if seconds > MIN_STALL_SECONDS else None

    async def is_outage(self, sampler: Sampler, longest_wait: float) -> bool:
        """Say whether the engine is to blame, because the tokens that the policy wrote do not explain it."""
        token_seconds = await time_one_token(sampler, self._seconds)
        if self._tokens is not None and self._call.task:
            endings: list[asyncio.Future[Any]] = [self._tokens, self._call.task]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        counted = self._tokens.result() if self._tokens is not None and self._tokens.done() else None
        # With no reply yet to compare it with, a slow probe may only show a slow machine.
        if token_seconds is None or (longest_wait and is_stall(token_seconds, longest_wait)):
            # The engine is frozen, unless it is only too busy for the probe and has counted the tokens.
            if counted is None:
                return True
            token_seconds = 0
        elif token_seconds > MIN_STALL_SECONDS:
            # The probe may have sat out the end of a freeze, which says nothing of the engine's pace.
            token_seconds = min(token_seconds, await time_one_token(sampler, self._seconds) or token_seconds)
        tokens = self._most_tokens if counted is None else counted
        wait = Wait(self._seconds, tokens + self._tokens_beside, self._call.prompt_tokens or 0)
        is_unexplained = self._seconds > MIN_STALL_SECONDS and wait.unexplained(token_seconds) > 0
        return is_unexplained or self._lost_seconds > MIN_STALL_SECONDS


def end_once_counted(call: Call, end: Callable[[], None]) -> None:
    """End a call. If its silence is being judged, first ask the engine for the tokens sampled meanwhile."""
    progress = call.progress
    if progress.next_chunk and progress.interrupt:
        progress.interrupt()
        progress.next_chunk.add_done_callback(lambda _: end())
        asyncio.get_running_loop().call_later(_INTERRUPT_SECONDS, end)
    else:
        end()
