"""Scores rows with the model, and turns the scores into a loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rolltap.vision.processor import image_inputs, take_shift
from rolltap_trainers.rows import Row


@dataclass(frozen=True)
class MicroBatch:
    # Padded on the right, where causal attention never looks.
    ids: torch.Tensor
    trained: torch.Tensor
    # The rest have one entry for each trained token, row by row.
    recorded: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    # A row with images is a batch of its own.
    first: Row

    @classmethod
    def of(cls, rows: list[Row], device: torch.device) -> "MicroBatch":
        width, counts = max(len(row.token_ids) for row in rows), [row.trained_tokens for row in rows]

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


def micro_batches(rows: list[Row], most_tokens: int, device: torch.device) -> Iterator[MicroBatch]:
    """Rows of like length go together. One with images, or longer than `most_tokens`, goes alone."""
    yield from (MicroBatch.of([row], device) for row in rows if row.images)
    waiting = sorted((row for row in rows if not row.images), key=lambda row: -len(row.token_ids))
    while waiting:
        count = max(most_tokens // len(waiting[0].token_ids), 1)
        yield MicroBatch.of(waiting[:count], device)
        del waiting[:count]


def logprobs(model: Any, batch: MicroBatch, temperature: float) -> torch.Tensor:
    """The logprob of each trained token. Logits are the largest tensor, so only the needed ones are made."""
    targets = batch.trained.any(0).nonzero()[:, 0]
    images = image_inputs(model, batch.first.token_ids, batch.first.shown_images())
    logits = model(input_ids=batch.ids, use_cache=False, logits_to_keep=targets - 1, **images).logits
    take_shift(model)
    chosen = logits[batch.trained[:, targets]].float() / temperature
    return -torch.nn.functional.cross_entropy(chosen, batch.ids[batch.trained], reduction="none")


def clipped_loss(current: torch.Tensor, batch: MicroBatch, clip: float) -> torch.Tensor:
    """PPO's objective, with the engine's recorded logprobs as the old policy."""
    ratio = (current - batch.recorded).exp()
    gain = torch.minimum(ratio * batch.advantages, ratio.clamp(1 - clip, 1 + clip) * batch.advantages)
    return -(gain * batch.weights).sum()


def kl_divergence(current: torch.Tensor, reference: torch.Tensor, batch: MicroBatch) -> torch.Tensor:
    """The estimate that is unbiased and never negative, known as k3."""
    difference = reference - current
    return ((difference.exp() - difference - 1) * batch.weights).sum()
