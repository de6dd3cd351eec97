"""Tinker's sampling client as an engine."""

import asyncio
from collections.abc import AsyncGenerator
from concurrent.futures import Future
from typing import Any

import tinker

from rolltap.engines.base import Chunk, EngineInfo, Generation
from rolltap.engines.parameters import UNADJUSTED
from rolltap.errors import EngineError, UnsupportedParameter
from rolltap.sampling import VersionSpan
from rolltap_trainers.tinker.datums import model_input

# The SDK reports a request that failed on the server as a ValueError.
SDK_ERRORS = (tinker.TinkerError, ValueError)


class TinkerEngine:
    name = "Tinker"

    def __init__(self, *, images: bool = False) -> None:
        self.images = images
        self.window: int | None = None
        # A sampling client keeps its weights for good, so a version is a client.
        self.policy: tuple[Any, str] = (None, "")

    async def describe(self) -> EngineInfo:
        return EngineInfo(self.window, "raw", images=self.images)

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        (client, version), params = self.policy, _parameters(generation)
        try:
            pending = client.sample(model_input(generation.prompt, generation.images), 1, params)
            # SDK 0.24 returns a thread's future, and later ones an awaitable.
            [sequence] = (
                await (asyncio.wrap_future(pending) if isinstance(pending, Future) else pending)
            ).sequences
        except SDK_ERRORS as error:
            raise EngineError(f"Tinker did not sample: {error}") from error
        ids = list(sequence.tokens)
        spans = [VersionSpan(0, len(ids), version)]
        yield Chunk(ids, list(sequence.logprobs or ()), finish=sequence.stop_reason, versions=spans)

    async def aclose(self) -> None:
        """The SDK ends its session when the process does."""


def _parameters(generation: Generation) -> Any:
    given = generation.sampling.given()
    asked = {name: given.get(name, neutral) != neutral for name, neutral in UNADJUSTED.items()}
    asked |= {
        "logit_bias": bool(given.get("logit_bias")),
        "response_format": "json_schema" in given,
        "top_logprobs": generation.alternatives > 0,
    }
    if name := next((name for name, wanted in asked.items() if wanted), None):
        raise UnsupportedParameter(name, "Tinker has nothing like it")
    passed = {name: given[name] for name in ("max_tokens", "temperature", "top_p", "seed") if name in given}
    return tinker.SamplingParams(**passed, top_k=given.get("top_k") or -1, stop=sorted(generation.stop_ids))
