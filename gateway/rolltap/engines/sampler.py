"""This module samples one whole reply from an engine. It checks each chunk, and resumes after aborts."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from rolltap.config import GatewayConfig
from rolltap.engines.base import Chunk, Engine, EngineInfo, Generation, MasksRefused
from rolltap.engines.logprob_mode import measure_logprob_mode
from rolltap.errors import (
    ContextOverflow,
    EngineBusy,
    EngineError,
    EngineUnavailable,
    InvalidRequest,
    UnsupportedParameter,
)
from rolltap.sampling import (
    GREEDY_BELOW,
    LOGPROB_FLOOR,
    Alternatives,
    LogprobMode,
    Sampling,
    SamplingMask,
    VersionSpan,
)
from rolltap.utils.retry import retry

logger = logging.getLogger("rolltap")

_RETRY_DELAYS = (0.1, 0.5)
# These add up to two minutes, which outlasts a router's circuit breaker.
_BUSY_DELAYS = (0.1, 0.2, 0.5, 1, *[2] * 60)
_RESUME_DELAY = 0.05
# A trial of the logprobs' meaning that the engine is too busy for is repeated after a later reply.
_TRIALS = 3
_TRIAL_SECONDS = 10
# A server that has given no reply for this long may have restarted, with other settings.
_RESTART_SECONDS = 20
# An engine that ignores stop strings samples to the end of the burst that holds one, so bursts are short.
_INTERVAL_WITH_STOPS = 8
# A stream that repeats its masks goes on in a new request once they hold this many IDs for each new token.
_MAX_REPEATED_MASK_IDS = 1 << 15
# This bounds the memory of one reply's masks, which take 16 MB in the store at this size.
_MAX_MASK_IDS = 1 << 22

# A consumer takes a chunk, and returns how many of its tokens complete the reply, or None to continue.
Consumer = Callable[[Chunk], int | None]
# This takes a reply's IDs, and says whether the engine's stop does not apply there, as within reasoning.
Overruled = Callable[[list[int]], bool]


@dataclass(frozen=True)
class Limits:
    """These are the engine's limits, narrowed by the gateway's settings and by the engine's refusals."""

    window: int
    max_prompt: int
    logprob_mode: LogprobMode
    stop_strings: bool
    engine: EngineInfo

    def fit(self, sampling: Sampling) -> Sampling:
        """Return the sampling parameters as the engine will apply them."""
        temperature, seed = sampling.temperature, sampling.seed
        if temperature:
            temperature = 0 if temperature < GREEDY_BELOW else max(temperature, self.engine.min_temperature)
        if seed is not None:
            # Routers refuse a negative seed, and vLLM takes -1 for none.
            seed %= 2**63
        elif self.engine.seeds == "required":
            seed = secrets.randbits(31)
        return structs.replace(sampling, temperature=temperature, seed=seed)

    def fit_masks(self, sampling: Sampling) -> Sampling | None:
        """Return the parameters with any top-k that masks need, or None if masks are not worth asking for."""
        if not sampling.is_replayable:
            return None
        largest = self.engine.mask_top_k
        if largest is None or 0 < (sampling.top_k or 0) <= largest:
            return sampling
        # Beside top-p or min-p, a large top-k seldom removes a token. By itself it always would.
        return None if sampling.adjustments() == ["top_k"] else structs.replace(sampling, top_k=largest)

    def room(self, prompt_tokens: int) -> int:
        """Return how many tokens can follow a prompt. Raise ContextOverflow if the prompt is too long."""
        if prompt_tokens > self.max_prompt:
            # Clients compare the two numbers, so the limit is one that the prompt really exceeds.
            raise ContextOverflow(
                prompt_tokens, self.window if prompt_tokens > self.window else self.max_prompt
            )
        return self.window - prompt_tokens


@dataclass
class Sample:
    """A sample is one whole reply, which may have taken several generations."""

    # The parameters that the engine is known to have applied.
    sampling: Sampling
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    alternatives: list[Alternatives] = field(default_factory=list)
    versions: list[VersionSpan] = field(default_factory=list)
    # While masks are wanted, every token has one. Otherwise none has.
    wants_masks: bool = False
    masks: list[SamplingMask] = field(default_factory=list)
    mask_ids: int = 0
    truncated: bool = False
    resumes: int = 0
    # The expert routing from the first generation's `experts_from` on, in parts shaped (positions, layers *
    # top-k).
    experts: list[NDArray[np.integer]] = field(default_factory=list)

    @property
    def routed_positions(self) -> int:
        return sum(map(len, self.experts))

    def attribute(self, start: int, spans: list[VersionSpan]) -> None:
        """Record the weight versions of the tokens from `start` on.

        The spans are relative to `start`. Tokens that no span covers get an unknown version.
        """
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
    """This clock stands still from an abort until the engine next yields tokens."""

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
        self._paused = self.paused_seconds()
        self._since = None
        self._waiting.clear()

    def leave(self, waiter: int) -> None:
        self._waiting.discard(waiter)
        if not self._waiting:
            self.resume()


class Sampler:
    def __init__(self, engine: Engine, config: GatewayConfig) -> None:
        self.engine = engine
        self.clock = PauseClock()
        self._config = config
        self._limits: Limits | None = None
        self._asking = asyncio.Lock()
        self._warned: set[str] = set()
        # These hold the limits that the engine's refusals have shown, and that it does not report.
        self._refused_beyond: int | None = None
        self._refuses_stop_strings = False
        self._measured_mode: LogprobMode | None = None
        self._trials_left = _TRIALS
        self._measuring = asyncio.Lock()
        self._replied_at = time.monotonic()

    async def limits(self) -> Limits:
        if self._limits is None:
            async with self._asking:
                # The check may sample a token, which a busy engine refuses like any other.
                return self._limits or await retry(self.check, EngineBusy, _BUSY_DELAYS)
        return self._limits

    async def check(self) -> Limits:
        """Ask the engine whether it is up, and refresh its limits."""
        info = await self.engine.describe()
        self._warn(*info.warnings)
        windows = list(filter(None, (info.window, self._config.max_context, self._refused_beyond)))
        if not windows:
            raise EngineError(f"{self.engine.name} does not report its context window. Set --max-context.")
        window = min(windows)
        max_prompt = min(window - 1, info.max_prompt or window)
        mode = self._config.logprob_mode or info.logprob_mode
        stop_strings = info.stop_strings and not self._refuses_stop_strings
        self._limits = Limits(window, max_prompt, mode, stop_strings, info)
        return self._limits

    async def logprob_mode(self) -> LogprobMode:
        """Return what the logprobs of a reply mean, measuring a server that is new or may have restarted."""
        limits = await self.limits()
        if limits.engine.assumes_logprob_mode and not self._config.logprob_mode and self._trials_left:
            async with self._measuring:
                if self._trials_left:
                    await self._measure_logprob_mode()
        return self._measured_mode or limits.logprob_mode

    async def _measure_logprob_mode(self) -> None:
        try:
            async with asyncio.timeout(_TRIAL_SECONDS):
                trial = partial(measure_logprob_mode, self.engine)
                mode = await retry(trial, EngineUnavailable, _BUSY_DELAYS)
            self._measured_mode = mode or self._measured_mode
            self._trials_left = 0
        except TimeoutError:
            self._trials_left -= 1
        except (EngineError, InvalidRequest):
            # An engine that gives no top logprobs can still be sampled from.
            self._trials_left = 0

    def _doubt_logprob_mode(self) -> None:
        self._trials_left = self._trials_left or 1

    async def report_setup(self) -> None:
        """Log any problems with the engine's setup at start-up, if the engine is already up."""
        try:
            self._warn(*(await self.engine.describe()).warnings)
        except EngineUnavailable:
            return
        except EngineError as error:
            logger.error("%s", error)

    def _warn(self, *warnings: str) -> None:
        for warning in set(warnings) - self._warned:
            logger.warning("%s", warning)
            self._warned.add(warning)

    async def sample(
        self, generation: Generation, consume: Consumer, overruled: Overruled = lambda ids: False
    ) -> Sample:
        """Sample one reply, passing each chunk to `consume`. Retry and resume where the engine allows it."""
        limits = await self.limits()
        if time.monotonic() - self._replied_at > _RESTART_SECONDS:
            self._doubt_logprob_mode()
        timeout = self._config.engine_timeout
        sampling = limits.fit(generation.sampling)
        masked = limits.fit_masks(sampling) if generation.wants_masks else None
        sample = Sample(masked or sampling, wants_masks=masked is not None)
        try:
            async with asyncio.timeout(timeout) as deadline:
                await self._sample(generation, sample, consume, overruled, deadline)
        except TimeoutError:
            raise EngineUnavailable(
                f"{self.engine.name} gave no tokens for {timeout:g} s. Check it, or raise --engine-timeout."
            ) from None
        finally:
            self.clock.leave(id(sample))
        self._replied_at = time.monotonic()
        if not sample.ids:
            raise EngineError(f"{self.engine.name} finished a generation without sampling a token.")
        start = generation.experts_from
        positions_read = len(generation.prompt) + len(sample.ids) - 1
        if start is not None and start + sample.routed_positions != positions_read:
            raise EngineError(
                f"{self.engine.name} did not say which experts it routed the tokens to. SGLang needs "
                "--enable-return-routed-experts, and a mixture-of-experts model."
            )
        if generation.version is not None:
            sample.versions = [VersionSpan(0, len(sample.ids), generation.version)]
        if limits.engine.seeds in ("ignored", "unknown"):
            sample.sampling = structs.replace(sample.sampling, seed=None)
        return sample

    async def _sample(
        self,
        original: Generation,
        sample: Sample,
        consume: Consumer,
        overruled: Overruled,
        deadline: asyncio.Timeout,
    ) -> None:
        retry_delays = iter(_RETRY_DELAYS)
        busy_delays = iter(_BUSY_DELAYS)
        engine_stops = True
        while True:
            limits = await self.limits()
            generation = _remainder(original, sample, stop_strings=engine_stops and limits.stop_strings)
            finish = None
            delay = 0.0
            try:
                finish = await self._attempt(generation, sample, consume, deadline)
            except EngineBusy:
                if not (delay := next(busy_delays, 0)):
                    raise
                self.clock.pause(id(sample))
            except EngineUnavailable:
                generation.progress.note_failure()
                self._doubt_logprob_mode()
                if not (delay := next(retry_delays, 0)):
                    raise
            except ContextOverflow as overflow:
                if not await self._lower_window(overflow.limit, generation, sample):
                    if not sample.ids:
                        raise
                    finish = "length"
            except MasksRefused as error:
                if not generation.wants_masks:
                    raise
                self._give_up_masks(sample, str(error))
                # Once a token has been sampled with the added top-k, the rest must be too.
                if not sample.ids:
                    sample.sampling = structs.replace(sample.sampling, top_k=original.sampling.top_k)
            except UnsupportedParameter as error:
                if error.param != "stop" or not generation.sampling.stop:
                    raise
                self._refuses_stop_strings = True
                self._limits = replace(await self.limits(), stop_strings=False)
            if finish == "stop" or (sample.ids and sample.ids[-1] in original.stop_ids):
                if not (engine_stops and sample.ids and overruled(sample.ids)):
                    return
                # From here on, only the consumer decides where the reply ends.
                engine_stops = False
                original = structs.replace(
                    original, stop_ids=original.stop_ids - {original.tentative_stop_id}, stream=True
                )
            if finish == "length" and not generation.stream and len(sample.ids) == original.unwatched_tokens:
                # Only the first piece has ended, unless the reply's budget is spent too.
                finish = None
            spent = len(sample.ids) >= (sample.sampling.max_tokens or 0)
            if finish == "length" or spent or len(original.prompt) + len(sample.ids) > limits.max_prompt:
                sample.truncated = True
                return
            if sample.ids and original.sampling.json_schema:
                raise EngineUnavailable(
                    f"{self.engine.name} stopped in the middle of a streamed `response_format` reply, and "
                    "its grammar cannot resume there. Retry the call."
                )
            if finish == "abort":
                self.clock.pause(id(sample))
                sample.resumes += 1
                delay = _RESUME_DELAY
            await asyncio.sleep(delay)

    async def _lower_window(self, limit: int, refused: Generation, sample: Sample) -> bool:
        """Cut the reply's budget if the prompt fitted the window and the budget did not.

        Return whether it was cut.
        """
        length = len(refused.prompt)
        requested_total = length + (refused.sampling.max_tokens or 0)
        # Some releases also refuse a request that fills the window exactly.
        window = min(limit, requested_total - 1)
        if requested_total < limit or window <= length:
            return False
        sample.sampling = structs.replace(sample.sampling, max_tokens=len(sample.ids) + window - length)
        limits = await self.limits()
        if window < limits.window:
            logger.warning("%s takes only %d tokens, so that is the window.", self.engine.name, window)
            self._refused_beyond = window
            self._limits = replace(limits, window=window, max_prompt=min(limits.max_prompt, window - 1))
        return True

    async def _attempt(
        self, generation: Generation, sample: Sample, consume: Consumer, deadline: asyncio.Timeout
    ) -> str | None:
        """Run one generation and add its tokens to `sample`. Return how it finished, or None to go on."""
        start = len(sample.ids)
        # Routing comes only with a generation's last chunk.
        may_renew = (await self.limits()).engine.repeats_masks and generation.experts_from is None
        finish = None
        received = mask_ids = 0
        complete = False
        versions: list[VersionSpan] = []
        progress, limit = generation.progress, generation.sampling.max_tokens or 0
        progress.most_unseen = min(generation.stream_interval, limit) if generation.stream else limit
        try:
            async with aclosing(self.engine.generate(generation)) as chunks:
                async for raw_chunk in chunks:
                    progress.note_chunk(len(raw_chunk.ids))
                    chunk = _up_to_stop(raw_chunk, generation.stop_ids)
                    if not complete:
                        self._check(chunk, generation, received)
                    versions = chunk.versions or versions
                    finish = chunk.finish
                    received += len(raw_chunk.ids)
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
                    if sample.wants_masks:
                        self._add_masks(sample, chunk, count)
                    complete = count is not None or chunk.ids[-1] in generation.stop_ids
                    # Stop an engine that runs past the reply's end, unless its last chunk's routing is
                    # needed.
                    if (count is not None or chunk is not raw_chunk) and generation.experts_from is None:
                        return "stop"
                    if may_renew and chunk.masks and not (finish or complete):
                        mask_ids += sum(len(mask.ids) for mask in chunk.masks)
                        if mask_ids > _MAX_REPEATED_MASK_IDS * generation.stream_interval:
                            return None
        finally:
            sample.attribute(start, versions)
        if finish is None and not complete:
            raise EngineUnavailable(f"{self.engine.name} ended its stream in the middle of a reply.")
        if generation.experts_from is not None and chunk.experts is not None and len(sample.ids) > start:
            prompt_positions = len(generation.prompt) - 1 - generation.experts_from
            if len(chunk.experts) != prompt_positions + received:
                raise EngineError(
                    f"{self.engine.name} returned expert routing that does not fit its tokens: "
                    f"{len(chunk.experts)} positions for {prompt_positions + received}. "
                    "The turn was not recorded."
                )
            sample.experts.append(chunk.experts[: prompt_positions + len(sample.ids) - start])
        return "stop" if complete else finish

    def _add_masks(self, sample: Sample, chunk: Chunk, count: int | None) -> None:
        """Add the masks of a chunk's first tokens. A fault costs the reply its masks, and nothing else."""
        masks = chunk.masks[:count]
        sample.masks += masks
        sample.mask_ids += sum(len(mask.ids) for mask in masks)
        if len(chunk.masks) != len(chunk.ids):
            self._give_up_masks(sample, f"{self.engine.name} returned none. See docs/masks.md.")
        elif not all(map(_is_sound, masks, chunk.ids)):
            self._give_up_masks(sample, f"{self.engine.name} returned one that does not fit its token.")
        elif sample.mask_ids > _MAX_MASK_IDS:
            self._give_up_masks(sample, f"They had over {_MAX_MASK_IDS:,} IDs. Have the app set a top_k.")

    def _give_up_masks(self, sample: Sample, reason: str) -> None:
        sample.wants_masks = False
        sample.masks = []
        self._warn(
            f"A reply with top_p, top_k or min_p has no sampling masks, so it cannot be trained on. {reason}"
        )

    def _extend(self, deadline: asyncio.Timeout) -> None:
        """Extend the deadline by 1% more than needed, so that most tokens need no new timer."""
        now = asyncio.get_running_loop().time()
        timeout = self._config.engine_timeout
        if (deadline.when() or 0) < now + timeout:
            deadline.reschedule(now + timeout * 1.01)

    def _check(self, chunk: Chunk, generation: Generation, sampled: int) -> None:
        count = len(chunk.ids)
        if len(chunk.logprobs) != count or not math.isfinite(sum(chunk.logprobs)):
            fault = f"{count} tokens without a finite logprob for each"
        elif count and min(chunk.logprobs) <= LOGPROB_FLOOR:
            fault = f"the logprob {min(chunk.logprobs):g}, which stands in for NaN or minus infinity"
        elif generation.alternatives and len(chunk.alternatives) != count:
            fault = "no top logprobs for some tokens"
        elif sampled + count > (generation.sampling.max_tokens or 0):
            fault = "more tokens than were asked for"
        elif count and not 0 <= min(chunk.ids) <= max(chunk.ids) < 2**31:
            fault = "an impossible token ID"
        else:
            return
        raise EngineError(f"{self.engine.name} returned {fault}. The turn was not recorded.")


def _is_sound(mask: SamplingMask, token: int) -> bool:
    if token not in mask.ids or not LOGPROB_FLOOR < mask.logprob < math.inf:
        return False
    return min(mask.ids) >= 0 and max(mask.ids) < 2**31


def _remainder(original: Generation, sample: Sample, *, stop_strings: bool) -> Generation:
    """Return the next request for the engine: the whole reply, or what an interruption left of it."""
    sampling = sample.sampling
    original = structs.replace(original, wants_masks=sample.wants_masks)
    if sampling.stop and not stop_strings:
        sampling = structs.replace(sampling, stop=None)
        interval = min(original.stream_interval, _INTERVAL_WITH_STOPS)
        original = structs.replace(original, stream=True, stream_interval=interval)
    elif original.unwatched_tokens and not sample.ids:
        return _first_piece(structs.replace(original, sampling=sampling))
    if not sample.ids:
        return structs.replace(original, sampling=sampling)
    experts_from = original.experts_from
    return structs.replace(
        original,
        prompt=np.concatenate([original.prompt, np.array(sample.ids, np.int32)]),
        sampling=structs.replace(sampling, max_tokens=(sampling.max_tokens or 0) - len(sample.ids)),
        # The next prefill reports the routing that an abort left out.
        experts_from=None if experts_from is None else experts_from + sample.routed_positions,
    )


def _first_piece(stream: Generation) -> Generation:
    """Return an unstreamed request for a stream's unwatched tokens, which costs less than their events.

    Most replies end within it. A longer one goes on as a stream, so that no silence is very long.
    """
    sampling = stream.sampling
    if (sampling.max_tokens or 0) > stream.unwatched_tokens:
        # Penalties, a grammar and a seed would start afresh in a second request, and images be read again.
        if stream.images or sampling.seed is not None or sampling.adjustments("temperature"):
            return stream
        sampling = structs.replace(sampling, max_tokens=stream.unwatched_tokens)
    return structs.replace(stream, sampling=sampling, stream=False)


def _up_to_stop(chunk: Chunk, stop_ids: frozenset[int]) -> Chunk:
    """Cut a chunk after its first stop token, since a speculative step can run on past it."""
    if stop_ids.isdisjoint(chunk.ids[:-1]):
        return chunk
    end = next(index for index, token in enumerate(chunk.ids) if token in stop_ids) + 1
    return structs.replace(
        chunk,
        ids=chunk.ids[:end],
        logprobs=chunk.logprobs[:end],
        alternatives=chunk.alternatives[:end],
        masks=chunk.masks[:end],
    )
