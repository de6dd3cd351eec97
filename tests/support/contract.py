"""What the gateway relies on in an engine. Every engine must pass, the scripted one included."""

import asyncio
from itertools import accumulate

import numpy as np
import pytest
from msgspec import structs

from rolltap.engines.base import Generation, join_chunks
from rolltap.errors import ContextOverflow
from rolltap.sampling import Sampling
from tests.support import models

ANSWER = "The capital of France is Paris."


def generation(question="What is the capital of France?", *, stream=False, alternatives=0, **sampling):
    messages = [{"role": "user", "content": question}]
    tokenizer = models.tokenizer(models.SMOLLM2)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    sampling = Sampling(**{"temperature": 0, "top_p": 1, "max_tokens": 30} | sampling)
    return Generation(
        "contract",
        np.array(ids, np.int32),
        sampling,
        frozenset([tokenizer.eos_token_id]),
        stream,
        alternatives,
    )


async def collect(engine, request):
    """A generation's chunks, joined into one."""
    chunks = [chunk async for chunk in engine.generate(request)]
    assert [chunk.finish is not None for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert request.stream or len(chunks) == 1
    joined = {
        name: [item for chunk in chunks for item in getattr(chunk, name)]
        for name in ("ids", "logprobs", "alternatives")
    }
    return structs.replace(chunks[-1], **joined)


def text(ids):
    return models.tokenizer(models.SMOLLM2).decode(ids)


class EngineContract:
    """Subclasses give an `engine` fixture that serves SmolLM2, or answers as it would."""

    async def test_the_stop_token_is_sampled_with_a_logprob_and_a_version(self, engine, stream):
        sample = await collect(engine, generation(stream=stream))
        assert (text(sample.ids), sample.finish) == (ANSWER + "<|im_end|>", "stop")
        assert len(sample.logprobs) == len(sample.ids)
        assert all(value <= 0 for value in sample.logprobs)
        assert [(span.start, span.end) for span in sample.versions] == [(0, len(sample.ids))]

    async def test_max_tokens_ends_with_length(self, engine, stream):
        sample = await collect(engine, generation(stream=stream, max_tokens=3))
        assert (len(sample.ids), sample.finish) == (3, "length")

    async def test_any_stop_id_ends_the_generation_and_is_kept(self, engine):
        stop_ids = frozenset(models.tokenizer(models.SMOLLM2).encode("."))
        sample = await collect(engine, structs.replace(generation(), stop_ids=stop_ids))
        assert (text(sample.ids), sample.finish) == (ANSWER, "stop")

    async def test_alternatives_line_up(self, engine, stream):
        sample = await collect(engine, generation(stream=stream, alternatives=2, max_tokens=4))
        assert [row[0] for row in sample.alternatives] == list(zip(sample.ids, sample.logprobs, strict=True))
        assert {len(row) for row in sample.alternatives} == {2}

    async def test_a_stream_comes_in_bursts_of_the_interval(self, engine):
        request = structs.replace(generation(stream=True), stream_interval=3)
        chunks = [chunk async for chunk in engine.generate(request)]
        # Bursts that wait for the reader are joined, so each ends where one of the engine's does.
        ends = list(accumulate(len(chunk.ids) for chunk in chunks))
        assert all(end % 3 == 1 for end in ends[:-1])
        joined = join_chunks(chunks)
        assert (text(joined.ids), joined.finish) == (ANSWER + "<|im_end|>", "stop")
        assert len(joined.logprobs) == len(joined.ids)

    async def test_concurrent_generations_do_not_mix(self, engine):
        samples = await asyncio.gather(
            *(collect(engine, generation(max_tokens=count)) for count in (2, 5, 3))
        )
        assert [len(sample.ids) for sample in samples] == [2, 5, 3]
        assert all(ANSWER.startswith(text(sample.ids)) for sample in samples)


class SGLangContract(EngineContract):
    async def test_a_stop_string_leaves_its_tokens_in(self, engine, stream):
        request = generation(stop=("is P",), stream=stream)
        sample = await collect(engine, structs.replace(request, stream_interval=128))
        assert sample.finish == "stop"
        assert "is P" in text(sample.ids)
        assert "is P" not in text(sample.ids[:-1])

    async def test_the_reported_limits_are_the_real_ones(self, engine, stream):
        info = await engine.describe()
        longest = structs.replace(
            generation(stream=stream, max_tokens=1), prompt=np.full(info.max_prompt, 100, np.int32)
        )
        assert len((await collect(engine, longest)).ids) == 1
        too_long = structs.replace(longest, prompt=np.full(info.max_prompt + 1, 100, np.int32))
        for request in (too_long, generation(stream=stream, max_tokens=info.window)):
            with pytest.raises(ContextOverflow):
                await collect(engine, request)
