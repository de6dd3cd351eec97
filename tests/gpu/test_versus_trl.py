"""Both trainers take whole steps on one model. Their times are printed, and never judged."""

from pathlib import Path

import pytest

from bench import versus_trl
from tests.gpu.shapes import ON_GPU

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("gpu")]


def test_each_trainer_takes_its_steps(saved):
    workloads, groups, steps = (versus_trl.WORKLOADS, 4, 3) if ON_GPU else ([(40, 4)], 1, 2)
    model = saved("small")
    print(f"\nA step's {'wall' if ON_GPU else 'CPU'} time, and peak memory:")
    # This fails unless each trainer has scored every rollout of every step.
    costs = versus_trl.compare(model, workloads, groups, steps)
    # A trainer that had left the model on the CPU would show no weights on the GPU.
    weights = Path(model, "model.safetensors").stat().st_size
    assert [cost.peak_bytes > weights for cost in costs] == [True, True] * len(workloads)
