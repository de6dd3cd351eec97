"""An update with the plan's settings takes the memory that the plan expects, and fits in what it allows."""

import numpy as np
import pytest

from rolltap_trainers.local import footprint, logprobs
from rolltap_trainers.local.budget import Budget
from rolltap_trainers.local.footprint import Footprint, Shape
from rolltap_trainers.local.loading import lora_parameters
from rolltap_trainers.local.placement import GB, Cards
from rolltap_trainers.local.plan import make_plan
from rolltap_trainers.local.policy import Policy
from tests.gpu.counters import CpuCounter, CudaCounter
from tests.gpu.shapes import ON_GPU
from tests.support.updates import config_of, row_of

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("gpu")]

SHORT, MICRO_BATCH, LONG = (1024, 4096, 32000) if ON_GPU else (64, 256, 512)


@pytest.fixture(autouse=True)
def _scale_the_logits(monkeypatch):
    """Beside a tiny model, a chunk of logits of the usual size would hide every other term."""
    if not ON_GPU:
        monkeypatch.setattr(logprobs, "_LOGITS_AT_ONCE", logprobs._LOGITS_AT_ONCE // 1024)
        monkeypatch.setattr(footprint, "_LOGITS_BYTES", footprint._LOGITS_BYTES // 1024)


def unrelated_rows(count, length):
    draw = np.random.default_rng(0)
    return [row_of([3 + number, *draw.integers(3, 500, length - 1)], length // 2) for number in range(count)]


@pytest.mark.parametrize(
    ("shape", "lora_rank", "length"),
    [
        ("small", 0, SHORT),
        ("small", 0, LONG),
        ("large", 16, SHORT),
        ("large", 16, LONG),
        ("mixture", 16, SHORT),
    ],
)
def test_an_update_takes_what_the_plan_expects(saved, bfloat16, caplog, shape, lora_rank, length):
    # This is the plan of `--engine sglang`. No server is started.
    config = config_of(saved(shape), engine=("sglang",), lora_rank=lora_rank, max_length=length)
    config = config.update(max_tokens=length // 2, micro_batch_tokens=MICRO_BATCH)
    config = config.update(gradient_checkpointing=length == LONG)
    cards = Cards.find(config.backend) or Cards(1, 80 * GB)
    planned = make_plan(config, lora_rank, [], cards).config
    checkpointing = planned.backend.gradient_checkpointing
    rows_at_once = max(planned.backend.micro_batch_tokens // length, 1)
    tokens = rows_at_once * length
    learner = Footprint(Shape.read(config.model), lora_rank)
    expected = learner.peak(tokens, checkpointing=checkpointing)

    counter = CudaCounter() if ON_GPU else CpuCounter()
    policy = Policy(planned)
    # The peak comes in a second micro-batch of a second update, when there are gradients and moments.
    policy.step([unrelated_rows(2, 16)])
    with counter.counting(limit=Budget(learner, cards).learner_peak(tokens, checkpointing)):
        result = policy.step([unrelated_rows(2 * rows_at_once, length)])
    print(
        f"\n{shape}, rank {lora_rank}, {tokens:,} tokens {'with' if checkpointing else 'without'} "
        f"checkpointing: {counter.peak / 1e6:,.1f} MB measured, {expected / 1e6:,.1f} MB expected"
    )
    assert not result.skipped_updates and "ran out of memory" not in caplog.text
    assert expected == pytest.approx(counter.peak, rel=0.15)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_plan_counts_a_lora_of_fused_experts(saved, bfloat16, checkpointing):
    config = config_of(saved("mixture"), lora_rank=16, gradient_checkpointing=checkpointing)
    shape = Shape.read(config.model).with_lora(lora_parameters(config.model, None))
    learner = Footprint(shape, 16, has_embedded_engine=True)
    expected = learner.peak(SHORT, checkpointing=checkpointing)
    counter = CudaCounter() if ON_GPU else CpuCounter()
    policy = Policy(config.update(micro_batch_tokens=SHORT))
    policy.step([unrelated_rows(2, 16)])
    cards = Cards.find(config.backend) or Cards(1, 80 * GB)
    with counter.counting(limit=Budget(learner, cards).learner_peak(SHORT, checkpointing)):
        policy.step([unrelated_rows(2, SHORT)])
    assert shape.adapts_experts and expected == pytest.approx(counter.peak, rel=0.25)
