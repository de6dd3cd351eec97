"""Holds a micro-batch as tensors, and computes the model's logprob of each trained token."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from rolltap.errors import SetupError
from rolltap.vision.processor import image_inputs, pop_rope_delta
from rolltap_trainers.local.attention import attending_over
from rolltap_trainers.local.prefixes import PrefixTree
from rolltap_trainers.rows import Row

# At most this many logits exist at one time, which is 128 MB in float32.
_LOGITS_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class MicroBatch:
    rows: list[Row]
    # The IDs are padded on the right, where causal attention never looks.
    ids: torch.Tensor
    loss_mask: torch.Tensor
    # The fields below have one entry for each trained token, row by row.
    inference_logprobs: torch.Tensor
    constrained: torch.Tensor
    advantages: torch.Tensor
    weights: torch.Tensor
    row_index: torch.Tensor
    # A size of 0 means that the token has no sampling mask.
    mask_sizes: torch.Tensor
    # The IDs of each mask follow those of the one before.
    mask_ids: torch.Tensor
    # If there is a tree, the model is given its tokens in place of `ids`.
    tree: PrefixTree | None = None

    @classmethod
    def of(cls, rows: list[Row], device: torch.device, *, share_prefixes: bool = False) -> "MicroBatch":
        tree = PrefixTree.of(rows) if share_prefixes else None
        width = max(len(row.token_ids) for row in rows)
        counts = [row.trained_tokens for row in rows]
        masks = [row.replayed_masks() for row in rows]

        def tensor(values: Any, dtype: torch.dtype) -> torch.Tensor:
            return torch.tensor(np.asarray(values), dtype=dtype, device=device)

        return cls(
            rows,
            tensor([np.pad(row.token_ids, (0, width - len(row.token_ids))) for row in rows], torch.long),
            tensor([np.pad(row.loss_mask, (0, width - len(row.loss_mask))) for row in rows], torch.bool),
            tensor(np.concatenate([part.logprobs for part in masks]), torch.float32),
            tensor(np.concatenate([row.constrained()[row.loss_mask == 1] for row in rows]), torch.bool),
            tensor(
                np.concatenate([row.token_advantages()[row.loss_mask == 1] for row in rows]), torch.float32
            ),
            tensor(np.repeat([row.weight for row in rows], counts), torch.float32),
            tensor(np.repeat(range(len(rows)), counts), torch.long),
            tensor(np.concatenate([part.sizes for part in masks]), torch.long),
            tensor(np.concatenate([part.ids for part in masks]), torch.int32),
            # One sequence gains nothing from a tree, and keeps the model's own attention.
            tree if tree and len(tree.branches) > 1 else None,
        )

    @property
    def computed_tokens(self) -> int:
        """Count the tokens that go through the model, with any padding."""
        return len(self.tree.token_ids) if self.tree else self.ids.unique(dim=0).numel()

    def by_row(self, values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Split a tensor that has one entry for each trained token."""
        return torch.split(values, [row.trained_tokens for row in self.rows])


def logprobs(model: Any, batch: MicroBatch, temperature: float) -> torch.Tensor:
    """Return the model's logprob of each trained token, among the IDs of its sampling mask if it has one.

    Logits are computed a few tokens at a time, and again in the backward pass, so that they are not stored.
    `temperature` applies to the turns that have no recorded temperature.
    """
    hidden = _predicting_states(model, batch)
    targets = batch.ids[batch.loss_mask]
    recorded = np.concatenate([row.temperatures(temperature)[row.loss_mask == 1] for row in batch.rows])
    temperatures = torch.tensor(recorded, device=targets.device)
    score = partial(_score, model)
    size = max(_LOGITS_AT_ONCE // model.config.get_text_config().vocab_size, 1)
    if len(targets) <= size:
        return score(hidden, targets, temperatures, batch.mask_sizes, batch.mask_ids)
    sizes = batch.mask_sizes.split(size)
    # Reading a sum waits for the GPU, which a batch with no masks need not do.
    ids = batch.mask_ids.split([int(part.sum()) if len(batch.mask_ids) else 0 for part in sizes])
    chunks = zip(hidden.split(size), targets.split(size), temperatures.split(size), sizes, ids, strict=True)
    return torch.cat([checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks])


def _score(
    model: Any,
    hidden: torch.Tensor,
    targets: torch.Tensor,
    temperatures: torch.Tensor,
    mask_sizes: torch.Tensor,
    mask_ids: torch.Tensor,
) -> torch.Tensor:
    logits = _logits(model, hidden).float() / temperatures[:, None]
    if len(mask_ids):
        cut_off = (mask_sizes > 0)[:, None].repeat(1, logits.shape[1])
        cut_off[torch.repeat_interleave(mask_sizes, output_size=len(mask_ids)), mask_ids] = False
        logits.masked_fill_(cut_off, -torch.inf)
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")


def _predicting_states(model: Any, batch: MicroBatch) -> torch.Tensor:
    """Return the hidden state of the token before each trained token."""
    if (tree := batch.tree) is None:
        first_row = batch.rows[0]
        images = image_inputs(model, first_row.token_ids, first_row.shown_images())
        # With short answers, many of a group's rows are the same.
        distinct, copies = batch.ids.unique(dim=0, return_inverse=True)
        return _hidden_states(model, input_ids=distinct, **images)[copies, :-1][batch.loss_mask[:, 1:]]
    parents = [path[:-1][row.loss_mask[1:] == 1] for row, path in zip(batch.rows, tree.paths, strict=True)]
    ids, positions, indices = (
        torch.tensor(values, dtype=torch.long, device=batch.ids.device)
        for values in (tree.token_ids, tree.positions, np.concatenate(parents))
    )
    with attending_over(tree, model):
        hidden = _hidden_states(model, input_ids=ids[None], position_ids=positions[None], prefix_tree=tree)
    return hidden[0, indices]


def _hidden_states(model: Any, **inputs: object) -> torch.Tensor:
    """Return the input of the model's output layer. That layer is run on one position only, as a check."""
    captured: list[torch.Tensor] = []

    def capture(_: object, arguments: tuple[torch.Tensor, ...]) -> torch.Tensor:
        captured.append(arguments[0])
        return arguments[0][:1, :1]

    with model.get_output_embeddings().register_forward_pre_hook(capture):
        model_logits = model(**inputs, use_cache=False).logits
    pop_rope_delta(model)
    with torch.no_grad():
        if not captured or not model_logits.float().allclose(
            _logits(model, captured[0][:1, :1]).float(), 1e-2, 1e-2, True
        ):
            raise SetupError(
                f"{type(model).__name__} changes its logits in a way that the local backend does not know. "
                "Train it with --backend verl or slime."
            )
    return captured[0]


def _logits(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """Apply the output layer, and then the scaling or capping of Cohere, Falcon-H1, Granite and Gemma."""
    config = model.config.get_text_config()
    logits: torch.Tensor = model.get_output_embeddings()(hidden)
    if factor := getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None):
        logits = logits * factor
    if divisor := getattr(config, "logits_scaling", None):
        logits = logits / divisor
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits
