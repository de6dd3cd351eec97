"""With this device's attention kernels, shared prefixes give the gradient of plain rows."""

import numpy as np
import pytest
import torch

from rolltap.engines.embedded import models
from rolltap_trainers.local import attention
from rolltap_trainers.local.policy import Policy
from rolltap_trainers.metrics import pass_metrics
from tests.gpu.shapes import ON_GPU
from tests.support.updates import config_of, moments, relative_error, row_of

pytestmark = [pytest.mark.real, pytest.mark.xdist_group("gpu")]

PROMPT_TOKENS = 700 if ON_GPU else 40


def group():
    """Return a prompt's rows. Short replies get a mask, the long one gets none, and the last row forks."""
    draw = np.random.default_rng(0)

    def tokens(share):
        return draw.integers(3, 500, int(share * PROMPT_TOKENS)).tolist()

    prompt = tokens(1)
    sequences = [prompt + tokens(share) for share in (0.1, 0.15, 0.2, 1.2, 0.5)]
    sequences.append(sequences[-1][: PROMPT_TOKENS * 5 // 4] + tokens(0.1))
    return [row_of(ids, PROMPT_TOKENS, draw.normal()) for ids in sequences]


@pytest.mark.parametrize("lora_rank", [16, 0])
def test_sharing_adds_nothing_to_the_error_of_rounding(saved, monkeypatch, lora_rank):
    config = config_of(saved("small"), lora_rank=lora_rank, gradient_checkpointing=True)

    def gradient(dtype, *, shares):
        with monkeypatch.context() as patch:
            patch.setattr(models, "compute_dtype", lambda: dtype)
            if not shares:
                patch.setattr(attention, "MODEL_TYPES", ())
            policy = Policy(config)
            result = policy.step([group()])
        assert (pass_metrics([result])["token_ratio"] > 2) == shares
        # The moments are those of the clipped gradient.
        direction = moments(policy)
        return direction / direction.norm() * result.gradient_norms[0]

    exact = gradient(torch.float32, shares=False)
    wide = relative_error(gradient(torch.float32, shares=True), exact)
    plain, shared = (relative_error(gradient(torch.bfloat16, shares=way), exact) for way in (False, True))
    print(
        f"\nrank {lora_rank}: float32 error {wide:.1e}; bfloat16 error {shared:.1e}, and {plain:.1e} if plain"
    )
    # A real shape has ten times the layers of a tiny one, and far longer sums.
    assert wide < (1e-3 if ON_GPU else 1e-5)
    assert shared < 2 * plain < 1
