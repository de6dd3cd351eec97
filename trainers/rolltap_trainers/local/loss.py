"""The trainer's logprobs of each row, and the PPO loss and KL term that are computed from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rolltap.vision.processor import image_inputs, pop_rope_delta
from rolltap_trainers.rows import Row


@dataclass(frozen=True)
class MicroBatch:
    # Padded on the right, where causal attention never looks.
    ids: torch.Tensor
    loss_mask: torch.Tensor
    # The rest have one entry for each trained token, row by row.
    inference_logprobs: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    # A row with images is a batch of its own.
    image_row: Row

    @classmethod
    def of(cls, rows: list[Row], device: torch.device) -> "MicroBatch":
        width = max(len(row.token_ids) for row in rows)
        counts = [row.trained_tokens for row in rows]

        def tensor(values: Any, dtype: torch.dtype) -> torch.Tensor:
            return torch.tensor(np.asarray(values), dtype=dtype, device=device)

        return cls(
            tensor([np.pad(row.token_ids, (0, width - len(row.token_ids))) for row in rows], torch.long),
            tensor([np.pad(row.loss_mask, (0, width - len(row.loss_mask))) for row in rows], torch.bool),
            tensor(np.concatenate([row.logprobs[row.loss_mask == 1] for row in rows]), torch.float32),
            tensor(np.repeat([row.advantage for row in rows], counts), torch.float32),
            tensor(np.repeat([row.weight for row in rows], counts), torch.float32),
            rows[0],
        )


def micro_batches(rows: list[Row], max_tokens: int, device: torch.device) -> Iterator[MicroBatch]:
    """Rows of similar length go together. One with images, or longer than `max_tokens`, goes alone."""
    yield from (MicroBatch.of([row], device) for row in rows if row.images)
    waiting = sorted((row for row in rows if not row.images), key=lambda row: -len(row.token_ids))
    while waiting:
        count = max(max_tokens // len(waiting[0].token_ids), 1)
        yield MicroBatch.of(waiting[:count], device)
        del waiting[:count]


def logprobs(model: Any, batch: MicroBatch, temperature: float) -> torch.Tensor:
    """The logprob of each trained token. Logits are the largest tensor, so only the needed ones are made."""
    targets = batch.loss_mask.any(0).nonzero()[:, 0]
    images = image_inputs(model, batch.image_row.token_ids, batch.image_row.shown_images())
    logits = model(input_ids=batch.ids, use_cache=False, logits_to_keep=targets - 1, **images).logits
    pop_rope_delta(model)
    chosen = logits[batch.loss_mask[:, targets]].float() / temperature
    return -torch.nn.functional.cross_entropy(chosen, batch.ids[batch.loss_mask], reduction="none")


def clipped_loss(trainer_logprobs: torch.Tensor, batch: MicroBatch, clip: float) -> torch.Tensor:
    """PPO's objective, with the engine's recorded logprobs as the old policy."""
    importance_ratio = (trainer_logprobs - batch.inference_logprobs).exp()
    surrogate = torch.minimum(
        importance_ratio * batch.advantages, importance_ratio.clamp(1 - clip, 1 + clip) * batch.advantages
    )
    return -(surrogate * batch.weights).sum()


def kl_divergence(
    trainer_logprobs: torch.Tensor, reference_logprobs: torch.Tensor, batch: MicroBatch
) -> torch.Tensor:
    """The estimate that is unbiased and never negative, known as k3."""
    log_ratio = reference_logprobs - trainer_logprobs
    return ((log_ratio.exp() - log_ratio - 1) * batch.weights).sum()
