"""Compares the embedded engine with transformers' `generate`, and measures a long row's loss memory."""

import asyncio
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import numpy as np
import psutil
import torch
import typer
from transformers import AutoConfig, AutoModelForCausalLM

from rolltap.engines.base import Generation
from rolltap.engines.embedded import models
from rolltap.engines.embedded.engine import EmbeddedEngine
from rolltap.sampling import Sampling
from rolltap_trainers.local import loss
from rolltap_trainers.local.logprobs import MicroBatch, logprobs
from rolltap_trainers.rows import Row

VOCABULARY = 151_936
BATCH = 64
PROMPT_TOKENS = 64
REPLY_TOKENS = 32
ROW_TOKENS = 32_000


def random_model(hidden: int, layers: int, hybrid: bool = False) -> Any:
    """Return a Qwen3, or a Qwen3.5 in which three layers of every four are recurrent."""
    torch.manual_seed(0)
    recurrent = {"linear_num_key_heads": hidden // 128, "linear_num_value_heads": hidden // 128}
    config = AutoConfig.for_model(
        "qwen3_5_text" if hybrid else "qwen3",
        **(recurrent if hybrid else {}),
        vocab_size=VOCABULARY,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=hidden // 64,
        num_key_value_heads=hidden // 64,
        head_dim=64,
        tie_word_embeddings=True,
    )
    return AutoModelForCausalLM.from_config(config).to(models.device(), models.compute_dtype()).eval()


async def engine_seconds(model: Any, prompts: np.ndarray, temperature: float) -> float:
    engine = EmbeddedEngine(model, None)
    sampling = Sampling(temperature=temperature, max_tokens=REPLY_TOKENS)

    async def reply(prompt: np.ndarray) -> int:
        return sum(
            [len(chunk.ids) async for chunk in engine.generate(Generation("", prompt, sampling, frozenset()))]
        )

    began = time.perf_counter()
    counts = await asyncio.gather(*map(reply, prompts))
    seconds = time.perf_counter() - began
    await engine.aclose()
    assert sum(counts) == BATCH * REPLY_TOKENS
    return seconds


def generate_seconds(model: Any, prompts: np.ndarray, temperature: float) -> float:
    ids = torch.tensor(prompts, dtype=torch.long, device=model.device)
    settings = {"do_sample": True, "top_k": 0} if temperature else {"do_sample": False}
    began = time.perf_counter()
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=REPLY_TOKENS, **settings
    ).cpu()
    assert output.shape == (BATCH, PROMPT_TOKENS + REPLY_TOKENS)
    return time.perf_counter() - began


def loss_bytes() -> int:
    """Return the peak memory of a forward and backward pass, beyond that of a thin one-layer model."""
    model = random_model(64, 1)
    ids = np.random.default_rng(0).integers(VOCABULARY, size=ROW_TOKENS + 1, dtype=np.int32)
    mask = (np.arange(len(ids)) > 0).astype(np.uint8)
    row = Row("s", ids, mask, np.float32(-12) * mask, advantage=1, weight=1)
    batch = MicroBatch.of([row], model.device)
    on_cuda = model.device.type == "cuda"
    before = torch.cuda.memory_allocated() if on_cuda else psutil.Process().memory_info().rss
    values = logprobs(model, batch, 1)
    tokens = loss.Tokens(
        values, values.detach(), batch.inference_logprobs, batch.advantages, batch.row_index, (0.8, 1.2)
    )
    loss.ppo(tokens).mean().backward()
    peak = (
        torch.cuda.max_memory_allocated()
        if on_cuda
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    )
    return peak - before


def main(
    hidden: int = 512,
    layers: int = 4,
    rounds: int = 3,
    memory: bool = True,
    hybrid: bool = False,
    group: int = 1,
) -> None:
    if memory:
        # A new process has a peak of its own.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"The loss of {ROW_TOKENS:,} tokens takes {pool.submit(loss_bytes).result() / 1e9:.2f} GB.")
    model = random_model(hidden, layers, hybrid)
    prompts = np.random.default_rng(0).integers(VOCABULARY, size=(BATCH, PROMPT_TOKENS), dtype=np.int32)
    # Each group's rollouts have one prompt.
    prompts = prompts[np.arange(BATCH) // group]
    for name, temperature in (("temperature 1", 1), ("greedy", 0)):
        pairs = [
            (
                asyncio.run(engine_seconds(model, prompts, temperature)),
                generate_seconds(model, prompts, temperature),
            )
            for _ in range(rounds)
        ]
        ours, theirs = (BATCH * REPLY_TOKENS / median(times) for times in zip(*pairs, strict=True))
        print(f"{name}: embedded {ours:,.0f} tokens/s, generate {theirs:,.0f}, {ours / theirs:.0%}")


if __name__ == "__main__":
    typer.run(main)
