"""Measure what sampling masks cost on one streamed reply from SGLang: python -m bench.masks URL MODEL."""

import asyncio
import sys
import time
from contextlib import aclosing
from itertools import pairwise
from typing import cast
from unittest.mock import patch

import numpy as np
from transformers import AutoTokenizer

from rolltap.config import GatewayConfig
from rolltap.engines import sampler
from rolltap.engines.base import Chunk, Generation
from rolltap.engines.sglang import SGLang
from rolltap.engines.sglang_replies import ReplyReader
from rolltap.sampling import Sampling
from rolltap.utils.json import Json

QUESTION = {"role": "user", "content": "Tell me a very long story about a lighthouse, in ten chapters."}
TOKENS = 400


class MeteredSGLang(SGLang):
    """This engine counts its requests and the bytes of their events, and never ends a reply early."""

    wire_bytes = requests = 0

    def _body(self, generation: Generation, rid: str) -> dict[str, object]:
        self.requests += 1
        body = super()._body(generation, rid)
        cast(Json, body["sampling_params"])["ignore_eos"] = True
        return body

    def _chunks(self, generation: Generation, reader: ReplyReader, events: list[bytes]) -> list[Chunk]:
        self.wire_bytes += sum(map(len, events))
        return super()._chunks(generation, reader, events)


async def measure(name: str, url: str, prompt: list[int], *, wants_masks: bool) -> None:
    sampling = Sampling(temperature=1, top_p=0.9, max_tokens=TOKENS)
    ids = np.array(prompt, np.int32)
    generation = Generation("masks", ids, sampling, frozenset(), stream=True, wants_masks=wants_masks)
    arrivals: list[float] = []
    started = time.process_time()
    async with aclosing(MeteredSGLang(url)) as engine:
        sample = await sampler.Sampler(engine, GatewayConfig(model="any")).sample(
            generation, lambda chunk: arrivals.append(time.monotonic())
        )
    gaps = [1000 * (later - earlier) for earlier, later in pairwise(arrivals)]
    print(
        f"{name}: {len(sample.ids)} tokens, {engine.requests} requests, {engine.wire_bytes / 1e6:.1f} MB, "
        f"{time.process_time() - started:.2f} s of our CPU, "
        f"{np.median(gaps):.0f} ms between events and at most {max(gaps):.0f}"
    )
    if sizes := [len(mask.ids) for mask in sample.masks]:
        print(f"  IDs in a mask: median {np.median(sizes):.0f}, mean {np.mean(sizes):.0f}, most {max(sizes)}")


async def main(url: str, model: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    prompt = tokenizer.apply_chat_template([QUESTION], add_generation_prompt=True, return_dict=False)
    await measure("no masks", url, prompt, wants_masks=False)
    # The second limit is an eighth of the gateway's, so that a reply of this length reaches it.
    for name, limit in (("masks, one request", 1 << 60), ("masks, renewed", 1 << 12)):
        with patch.object(sampler, "_MAX_REPEATED_MASK_IDS", limit):
            await measure(name, url, prompt, wants_masks=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
