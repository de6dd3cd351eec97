"""Samples one whole reply from an engine: checks each chunk, and resumes after aborts."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from rolltap.engines.base import Chunk, Engine, Generation
from rolltap.errors import ContextOverflow, EngineError, EngineUnavailable
from rolltap.sampling import Alternatives, LogprobMode, VersionSpan
from rolltap.settings import Settings

_RETRY_DELAYS = (0.1, 0.5)

# Takes a chunk. Returns None to go on, or how many of its tokens complete the reply.
Consumer = Callable[[Chunk], int | None]


@dataclass(frozen=True)
class Limits:
    window: int
    max_prompt: int
    logprob_mode: LogprobMode
    stop_strings: bool
    images: bool

    def room(self, prompt_tokens: int) -> int:
        if prompt_tokens > self.max_prompt:
            # Clients compare the two numbers, so the limit is one that the prompt really exceeds.
            raise ContextOverflow(
                prompt_tokens, self.window if prompt_tokens > self.window else self.max_prompt
            )
        return self.window - prompt_tokens


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)
    versions: list[VersionSpan] = field(default_factory=list)
    truncated: bool = False
    resumes: int = 0
    # Parts shaped (positions, layers * top-k), from the first generation's `experts_from` on.
    experts: list[NDArray[np.int16]] = field(default_factory=list)

    @property
    def routed_positions(self) -> int:
        return sum(map(len, self.experts))

    def attribute(self, start: int, spans: list[VersionSpan]) -> None:
        """Give the tokens from `start` on these versions, which count from there. Gaps are unknown."""
        for span in sorted(spans, key=lambda span: span.start):
            self._extend_versions(start + span.start, None)
            self._extend_versions(start + span.end, span.version)
        self._extend_versions(len(self.ids), None)

    def _extend_versions(self, end: int, version: str | None) -> None:
        start, end = self.versions[-1].end if self.versions else 0, min(end, len(self.ids))
        if end > start:
            if self.versions and self.versions[-1].version == version:
                start = self.versions.pop().start
            self.versions.append(VersionSpan(start, end, version))


class PauseClock:
    """A clock that stands still from an abort until the engine next yields tokens."""

    def __init__(self) -> None:
        self._waiting: set[int] = set()
        self._since: float | None = None
        self._paused = 0.0

    def paused_seconds(self) -> float:
        return self._paused + (0 if self._since is None else time.monotonic() - self._since)

    def now(self) -> float:
        return time.monotonic() - self.paused_seconds()

    def pause(self, waiter: int) -> None:
        self._waiting.add(waiter)
        if self._since is None:
            self._since = time.monotonic()

    def resume(self) -> None:
        self._paused, self._since = self.paused_seconds(), None
        self._waiting.clear()

    def leave(self, waiter: int) -> None:
        self._waiting.discard(waiter)
        if not self._waiting:
            self.resume()


class Sampler:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine = engine
        self.clock = PauseClock()
        self._settings = settings
        self._limits: Limits | None = None
        self._asking = asyncio.Lock()

    async def limits(self) -> Limits:
        if self._limits is None:
            async with self._asking:
                return self._limits or await self.check()
        return self._limits

    async def check(self) -> Limits:
        """Ask the engine whether it is up, and what it takes."""
        info = await self.engine.describe()
        windows = [window for window in (info.window, self._settings.max_context) if window]
        if not windows:
            raise EngineError(f"{self.engine.name} does not report its context window. Set --max-context.")
        window = min(windows)
        max_prompt = min(window - 1, info.max_prompt or window)
        mode = self._settings.logprob_mode or info.logprob_mode
        self._limits = Limits(window, max_prompt, mode, info.stop_strings, info.images)
        return self._limits

    async def sample(self, generation: Generation, consume: Consumer) -> Sample:
        sample, timeout = Sample(), self._settings.engine_timeout
        try:
            async with asyncio.timeout(timeout) as deadline:
                await self._sample(generation, sample, consume, deadline)
        except TimeoutError:
            raise EngineUnavailable(
                f"{self.engine.name} gave no tokens for {timeout:g} s. Check it, or raise --engine-timeout."
            ) from None
        finally:
            self.clock.leave(id(sample))
        if not sample.ids:
            raise EngineError(f"{self.engine.name} finished a generation without sampling a token.")
        start = generation.experts_from
        if (
            start is not None
            and start + sample.routed_positions != len(generation.prompt) + len(sample.ids) - 1
        ):
            raise EngineError(
                f"{self.engine.name} did not say which experts it routed the tokens to. SGLang needs "
                "--enable-return-routed-experts, and a mixture-of-experts model."
            )
        return sample

    async def _sample(
        self, first: Generation, sample: Sample, consume: Consumer, deadline: asyncio.Timeout
    ) -> None:
        limits, budget = await self.limits(), first.sampling.max_tokens or 0
        generation, retries = first, iter(_RETRY_DELAYS)
        while True:
            try:
                finish = await self._attempt(generation, sample, consume, deadline)
                delay = 0.05
            except EngineUnavailable:
                finish, delay = None, next(retries, 0)
                if not delay:
                    raise
            if finish == "stop" or (sample.ids and sample.ids[-1] in first.stop_ids):
                return
            prompt_tokens = len(first.prompt) + len(sample.ids)
            if finish == "length" or len(sample.ids) >= budget or prompt_tokens > limits.max_prompt:
                sample.truncated = True
                return
            if sample.ids and first.sampling.json_schema:
                raise EngineUnavailable(
                    f"{self.engine.name} stopped in the middle of a streamed `response_format` reply, and "
                    "its grammar cannot resume there. Retry the call."
                )
            if finish == "abort":
                self.clock.pause(id(sample))
                sample.resumes += 1
            generation = structs.replace(
                first,
                prompt=np.concatenate([first.prompt, np.array(sample.ids, np.int32)]),
                sampling=structs.replace(first.sampling, max_tokens=budget - len(sample.ids)),
                # What an abort left unreported comes from the next prefill.
                experts_from=None
                if first.experts_from is None
                else first.experts_from + sample.routed_positions,
            )
            await asyncio.sleep(delay)

    async def _attempt(
        self, generation: Generation, sample: Sample, consume: Consumer, deadline: asyncio.Timeout
    ) -> str | None:
        """Run one generation into `sample`, and return how it finished."""
        start, versions, finish, received, complete = len(sample.ids), [], None, 0, False
        try:
            async with aclosing(self.engine.generate(generation)) as chunks:
                async for chunk in chunks:
                    self._check(chunk, generation, received)
                    versions, finish, received = chunk.versions, chunk.finish, received + len(chunk.ids)
                    # A grammar cannot resume halfway. Nothing has gone out yet, so the reply starts again.
                    restart = finish == "abort" and generation.sampling.json_schema and not generation.stream
                    if restart or complete or not chunk.ids:
                        continue
                    if finish != "abort":
                        self.clock.resume()
                    if finish in (None, "abort"):
                        self._extend(deadline)
                    count = consume(chunk)
                    sample.ids += chunk.ids[:count]
                    sample.logprobs += chunk.logprobs[:count]
                    sample.alternatives += chunk.alternatives[:count]
                    complete = count is not None
                    # The routing comes only with the last chunk.
                    if complete and generation.experts_from is None:
                        return "stop"
        finally:
            sample.attribute(start, versions)
        if finish is None:
            raise EngineUnavailable(f"{self.engine.name} ended its stream in the middle of a reply.")
        if generation.experts_from is not None and chunk.experts is not None and len(sample.ids) > start:
            before = len(generation.prompt) - 1 - generation.experts_from
            if len(chunk.experts) % (before + received):
                raise EngineError(f"{self.engine.name} returned expert routing that does not fit its tokens.")
            sample.experts.append(
                chunk.experts.reshape(before + received, -1)[: before + len(sample.ids) - start]
            )
        return "stop" if complete else finish

    def _extend(self, deadline: asyncio.Timeout) -> None:
        """By a hundredth more than it must, so that most tokens need no new timer."""
        now, timeout = asyncio.get_running_loop().time(), self._settings.engine_timeout
        if (deadline.when() or 0) < now + timeout:
            deadline.reschedule(now + timeout * 1.01)

    def _check(self, chunk: Chunk, generation: Generation, sampled: int) -> None:
        count = len(chunk.ids)
        if len(chunk.logprobs) != count or not math.isfinite(sum(chunk.logprobs)):
            fault = f"{count} tokens without a finite logprob for each"
        elif generation.alternatives and len(chunk.alternatives) != count:
            fault = "no top logprobs for some tokens"
        elif sampled + count > (generation.sampling.max_tokens or 0):
            fault = "more tokens than were asked for"
        elif count and not 0 <= min(chunk.ids) <= max(chunk.ids) < 2**31:
            fault = "an impossible token ID"
        else:
            return
        raise EngineError(f"{self.engine.name} returned {fault}. The turn was not recorded.")
