"""Checks a running engine: that it is up, shares the tokenizer, and what its logprobs mean."""

import math
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

import msgspec
import numpy as np

from rolltap.chat import ChatRequest, Message, Setup
from rolltap.doctor.findings import Finding
from rolltap.engines.base import Generation
from rolltap.engines.http import Connection
from rolltap.engines.remote import remote_engine
from rolltap.engines.sampler import Sampler
from rolltap.errors import RolltapError
from rolltap.sampling import NEUTRAL, LogprobMode, Sampling
from rolltap.settings import Settings
from rolltap.templates.template import Template

_QUESTION = Message("user", "Name an animal, naïvely 🧭, in 日本語 or in\n  English: 12345")
_MEANINGS: dict[LogprobMode, str] = {
    "raw": "before temperature",
    "temperature": "after temperature, before top-p and top-k",
    "processed": "after temperature, top-p and top-k",
}


class _Tokens(msgspec.Struct):
    tokens: list[int]


async def engine_findings(template: Template, url: str, settings: Settings) -> AsyncIterator[Finding]:
    async with aclosing(remote_engine(settings.engine_type, url)) as engine:
        sampler = Sampler(engine, settings)
        try:
            limits = await sampler.check()
            yield Finding("engine", f"{engine.name}, with a window of {limits.window:,} tokens")
            tokenizer = await _compare_tokenizers(template, url, settings)
            yield tokenizer
            # An ID beyond its vocabulary can crash an engine.
            if tokenizer.verdict != "fault":
                yield _logprobs(await _measure_mode(sampler, template), limits.logprob_mode)
        except RolltapError as error:
            yield Finding("engine", f"{error} Is --engine-type {settings.engine_type} right?", "fault")


async def _compare_tokenizers(template: Template, url: str, settings: Settings) -> Finding:
    vocabulary = template.vocabulary
    # The added tokens are where a fine-tune most often departs from its base.
    text = template.renderer.render([_QUESTION], Setup()) + " ".join(vocabulary.added)
    theirs = None
    async with (
        aclosing(Connection(settings.engine_type, url)) as connection,
        connection.request(
            "/tokenize", {"prompt": text, "add_special_tokens": False}, brief=True
        ) as response,
    ):
        with suppress(msgspec.DecodeError):
            theirs = msgspec.json.decode(await response.read(), type=_Tokens).tokens
    if theirs is None:
        fix = "Run the doctor on one of the servers themselves, started with their tokenizer."
        return Finding(
            "same tokenizer", f"unknown, as this address does not serve /tokenize. {fix}", "warning"
        )
    ours = vocabulary.encode(text)
    if ours == theirs:
        return Finding("same tokenizer", f"yes, on a sample of {len(ours):,} tokens")
    at = next(
        (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), min(len(ours), len(theirs))
    )
    sample = slice(at, at + 3)
    where = f"{vocabulary.decode(ours[sample])!r} is {ours[sample]} here and {theirs[sample]} there"
    return Finding("same tokenizer", f"no: {where}. Give --model the model that the engine serves.", "fault")


async def _measure_mode(sampler: Sampler, template: Template) -> LogprobMode | None:
    """Compares the likeliest first tokens under two samplings. None if the model favours none of them."""
    prompt = np.array(template.append(ChatRequest([_QUESTION]), None, 0).ids, np.int32)

    async def likeliest(count: int, sampling: Sampling) -> list[float]:
        sampling = NEUTRAL.under(sampling, Sampling(max_tokens=1))
        generation = Generation("doctor", prompt, sampling, template.grammar.stop_ids, alternatives=count)
        sample = await sampler.sample(generation, lambda chunk: None)
        return sorted((logprob for _, logprob in sample.alternatives[0]), reverse=True)[:count]

    plain, hot = await likeliest(5, Sampling()), await likeliest(5, Sampling(temperature=4))
    spread = plain[0] - plain[-1]
    if spread < 0.2:
        return None
    if hot[0] - hot[-1] > spread / 2:
        return "raw"
    # At this temperature two tokens hold all of the probability only if top-k has been applied.
    two = await likeliest(2, Sampling(temperature=20, top_k=2))
    return "processed" if sum(map(math.exp, two)) > 0.95 else "temperature"


def _logprobs(measured: LogprobMode | None, assumed: LogprobMode) -> Finding:
    if measured is None:
        return Finding("logprobs", f"could not be measured; they will be recorded as {assumed}", "warning")
    meaning = f"{measured}: {_MEANINGS[measured]}"
    if measured == assumed:
        return Finding("logprobs", meaning)
    return Finding(
        "logprobs", f"{meaning}, but rows would say {assumed}. Pass --logprob-mode {measured}.", "fault"
    )
