"""Checks a running engine by sampling from it, as a gateway would."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

import numpy as np
from msgspec import structs

from rolltap.chat import ChatRequest
from rolltap.checks.template import Finding
from rolltap.checks.tokenizers import QUESTION, compare_tokenizers
from rolltap.config import GatewayConfig
from rolltap.engines.base import Generation, SeedSupport
from rolltap.engines.logprob_mode import measure_logprob_mode
from rolltap.engines.pool import remote_engine
from rolltap.engines.sampler import Limits, Sample, Sampler
from rolltap.errors import EngineUnavailable, InvalidRequest, RolltapError
from rolltap.sampling import NEUTRAL, LogprobMode, Sampling
from rolltap.templates.template import Template

# This is the highest temperature that vLLM takes.
_HOT = 2
_MEANINGS: dict[LogprobMode, str] = {
    "raw": "before temperature",
    "temperature": "after temperature, before top-p and top-k",
    "processed": "after temperature, top-p and top-k",
}
_SEEDS: dict[SeedSupport, str] = {
    "applied": "applied",
    "required": "applied; a call without one gets a random one, or a group's rollouts would be alike",
    "ignored": "ignored by this engine, so rows record none",
    "unknown": "passed on, but a router does not say whether they apply, so rows record none",
}


async def engine_findings(template: Template, url: str, config: GatewayConfig) -> AsyncIterator[Finding]:
    async with aclosing(remote_engine(config, url)) as engine:
        sampler = Sampler(engine, config)
        try:
            limits = await sampler.check()
            yield _description(engine.name, limits)
            if limits.engine.mismatch:
                yield Finding("same model", f"no: {limits.engine.mismatch}", "fault")
            for warning in limits.engine.warnings:
                yield Finding("engine", warning, "warning")
            tokenizer = await compare_tokenizers(template, url, config.engine_type, config.engine_key)
            yield tokenizer
            # An ID beyond its vocabulary can crash an engine.
            if tokenizer.verdict == "fault":
                return
            trials = _Trials(sampler, template)
            yield _logprobs(await measure_logprob_mode(engine), limits.logprob_mode, config.logprob_mode)
            for trial in (trials.window, trials.variety, trials.versions, trials.bias, trials.schema):
                yield await trial()
            yield Finding("seeds", _SEEDS[limits.engine.seeds])
            if config.routed_experts:
                yield await trials.routing()
        except RolltapError as error:
            unexplained = isinstance(error, EngineUnavailable) or "--" not in str(error)
            hint = f" Is --engine-type {config.engine_type} right?" if unexplained else ""
            yield Finding("engine", f"{error}{hint}", "fault")


def _description(name: str, limits: Limits) -> Finding:
    notes = [f"{name}, with a window of {limits.window:,} tokens"]
    if limits.engine.model:
        notes.append(f"the policy is {limits.engine.model}")
    if limits.engine.ranks > 1:
        notes.append(f"each session stays with one of its {limits.engine.ranks} data-parallel ranks")
    if not limits.stop_strings:
        notes.append("the gateway looks for stop strings itself")
    return Finding("engine", "; ".join(notes))


class _Trials:
    """Runs short generations, each of which shows one thing about the engine."""

    def __init__(self, sampler: Sampler, template: Template) -> None:
        self._sampler = sampler
        self._vocabulary = template.vocabulary
        prompt = np.array(template.build_appended(ChatRequest([QUESTION]), None, 0).ids, np.int32)
        one_token = NEUTRAL.under(Sampling(max_tokens=1))
        self._generation = Generation("doctor", prompt, one_token, template.output_format.stop_ids)

    async def window(self) -> Finding:
        """Check that a call may ask for all the room that is left, as one with no `max_tokens` does.

        Only one token is sampled.
        """
        reported = await self._sampler.limits()
        sampling = NEUTRAL.under(Sampling(max_tokens=reported.room(len(self._generation.prompt))))
        await self._sampler.sample(
            structs.replace(self._generation, sampling=sampling, stream=True), lambda chunk: 1
        )
        window = (await self._sampler.limits()).window
        if window == reported.window:
            return Finding("window", "a call may ask for all of it")
        fix = f"Pass --max-context {window}, or a gateway's first calls are refused once."
        return Finding("window", f"only {window:,} tokens are taken. {fix}", "warning")

    async def variety(self) -> Finding:
        hot = Sampling(temperature=_HOT, max_tokens=8)
        samples = await asyncio.gather(*(self._sample(hot) for _ in range(4)))
        if len({tuple(sample.ids) for sample in samples}) > 1:
            return Finding("samples", "differ from each other")
        fix = (
            "Start SGLang without --enable-deterministic-inference, or give the gateway its servers "
            "without a router, so that it sends seeds."
        )
        return Finding("samples", f"are all alike, so a group's rewards would be too. {fix}", "fault")

    async def versions(self) -> Finding:
        [span] = (await self._sample(Sampling())).versions
        if span.version is not None:
            return Finding("policy version", span.version)
        fix = "vLLM names its weights from 0.32, with --enable-scale-out."
        return Finding("policy version", f"not reported, so rows' `versions` will be null. {fix}", "warning")

    async def bias(self) -> Finding:
        token = self._vocabulary.encode("~")[-1]
        try:
            sample = await self._sample(Sampling(logit_bias={token: 100}))
        except InvalidRequest as error:
            return Finding("logit_bias", f"calls with it get a 400. {error}", "warning")
        if sample.ids == [token]:
            return Finding("logit_bias", "applied")
        fix = "Give the gateway the engine's own address, with no proxy that rewrites requests."
        return Finding("logit_bias", f"accepted and not applied. {fix}", "fault")

    async def schema(self) -> Finding:
        try:
            sample = await self._sample(Sampling(json_schema='{"const": 7}', max_tokens=4))
        except InvalidRequest as error:
            return Finding("response_format", f"calls with it get a 400. {error}", "warning")
        text = self._vocabulary.decode([id for id in sample.ids if id not in self._generation.stop_ids])
        if text.strip() in ("7", ""):
            return Finding("response_format", "applied")
        fix = "Start the engine with its tokenizer and a grammar backend."
        return Finding("response_format", f"accepted and not applied. {fix}", "fault")

    async def routing(self) -> Finding:
        """Check expert routing from an offset, as every turn but a session's first asks for it."""
        sample = await self._sample(Sampling(), experts_from=len(self._generation.prompt) // 2)
        return Finding("expert routing", f"{sample.experts[0].shape[1]} experts a token")

    async def _sample(self, sampling: Sampling, *, experts_from: int | None = None) -> Sample:
        generation = structs.replace(
            self._generation,
            sampling=self._generation.sampling.under(sampling),
            experts_from=experts_from,
        )
        return await self._sampler.sample(generation, lambda chunk: None)


def _logprobs(measured: LogprobMode | None, assumed: LogprobMode, given: LogprobMode | None) -> Finding:
    if measured is None:
        return Finding("logprobs", f"could not be measured; they will be recorded as {assumed}", "warning")
    meaning = f"{measured}: {_MEANINGS[measured]}"
    if given in (None, measured):
        return Finding("logprobs", meaning)
    return Finding("logprobs", f"{meaning}, but rows would say {given}. Leave out --logprob-mode.", "fault")
