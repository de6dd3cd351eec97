"""In bfloat16, the embedded engine's logprobs stay within the limit of the trainer's as a run learns."""

import json
import random
import shutil

import pytest

import rolltap
from bench.versus_trl import evaluate, random_prompts
from rolltap_trainers.gap import MAX_ROUNDING_GAP
from tests.gpu.shapes import ON_GPU

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("gpu")]

PROMPT_TOKENS, REPLY_TOKENS, LEARNING_RATE = (500, 64, 1e-4) if ON_GPU else (40, 12, 1e-2)


@pytest.mark.parametrize(("shape", "lora_rank"), [("small", 0), ("large", 16), ("mixture", 16)])
def test_rounding_stays_within_the_limit(saved, bfloat16, tmp_path, shape, lora_rank):
    rolltap.train(
        [{"prompt": prompt} for prompt in random_prompts(4, PROMPT_TOKENS, random.Random(0))],
        model=saved(shape),
        store=tmp_path,
        evaluator=evaluate,
        groups=2,
        group_size=4,
        max_tokens=REPLY_TOKENS,
        steps=2,
        lora_rank=lora_rank,
        learning_rate=LEARNING_RATE,
        val_size=0,
    )
    [metrics] = tmp_path.glob("runs/*/metrics.jsonl")
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    # With a real shape, the checkpoint takes up to 10 GB.
    shutil.rmtree(metrics.parent)
    for step in steps:
        mean, largest = step["logprob_gap"], step["logprob_gap_max"]
        print(f"\n{shape}, rank {lora_rank}, step {step['step']}: gap {mean:.2g}, at most {largest:.2g}")
    # The second step samples from the weights that the first has changed.
    assert len(steps) == 2 and steps[0]["gradient_norm"] > 0
    assert max(step["logprob_gap"] for step in steps) < MAX_ROUNDING_GAP
