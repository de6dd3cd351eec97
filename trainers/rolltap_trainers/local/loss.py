"""Defines the losses. Each gives a value for each trained token, which the learner weights and sums."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

from rolltap.errors import SetupError
from rolltap.utils.plugins import load_object

_MAX_TIS_WEIGHT = 2.0
_MAX_DPPO_WEIGHT = 5.0
_MAX_KL = 10.0


@dataclass(frozen=True)
class Tokens:
    """A loss is given these facts about a micro-batch. Each tensor has one entry for each trained token."""

    # Only this tensor has a gradient.
    trainer_logprobs: torch.Tensor
    # The trainer's logprobs before this step's first update.
    old_logprobs: torch.Tensor
    # The sampler's recorded logprobs. Under a grammar or a logit bias, `old_logprobs` take their place.
    inference_logprobs: torch.Tensor
    advantages: torch.Tensor
    # The row that each token is in, counting from 0.
    row_index: torch.Tensor
    clip_range: tuple[float, float]


Loss = Callable[[Tokens], torch.Tensor]


def ppo(tokens: Tokens) -> torch.Tensor:
    """Return PPO's clipped loss (Schulman et al. 2017), with the sampler as the old policy."""
    return _clipped(tokens.trainer_logprobs - tokens.inference_logprobs, tokens)


def cispo(tokens: Tokens) -> torch.Tensor:
    """Return CISPO's loss (MiniMax-M1, 2025). The ratio is a clipped weight, so no gradient is cut off."""
    importance_ratio = (tokens.trainer_logprobs.detach() - tokens.inference_logprobs).exp()
    return -importance_ratio.clamp(*tokens.clip_range) * tokens.advantages * tokens.trainer_logprobs


def gspo(tokens: Tokens) -> torch.Tensor:
    """Return GSPO's loss (Zheng et al. 2025), in its token form.

    Each token has its row's geometric mean ratio, and a gradient through its own logprob.
    """
    log_ratio = tokens.trainer_logprobs - tokens.inference_logprobs
    counts = tokens.row_index.bincount()
    means = log_ratio.new_zeros(len(counts)).index_add(0, tokens.row_index, log_ratio.detach()) / counts
    # A gradient through the mean would give every token its row's mean advantage.
    return _clipped(log_ratio - log_ratio.detach() + means[tokens.row_index], tokens)


def tis(tokens: Tokens) -> torch.Tensor:
    """Return the loss of truncated importance sampling (Yao et al. 2025).

    It is PPO's loss against the trainer's old policy, times that policy's truncated ratio to the sampler.
    """
    weight = (tokens.old_logprobs - tokens.inference_logprobs).exp().clamp(max=_MAX_TIS_WEIGHT)
    return weight * _clipped(tokens.trainer_logprobs - tokens.old_logprobs, tokens)


def dppo(tokens: Tokens) -> torch.Tensor:
    """Return DPPO's loss (Qi et al. 2026), which limits how far a probability moves, and not its ratio.

    A token that has moved further than the clip from the sampler, as its advantage asks, gets no gradient.
    """
    logprobs = tokens.trainer_logprobs.detach()
    moved = logprobs.exp() - tokens.inference_logprobs.exp()
    low, high = tokens.clip_range
    is_trusted = torch.where(tokens.advantages > 0, moved <= high - 1, moved >= low - 1)
    weight = (logprobs - tokens.inference_logprobs).exp().clamp(max=_MAX_DPPO_WEIGHT) * is_trusted
    return -weight * tokens.advantages * tokens.trainer_logprobs


def sft(tokens: Tokens) -> torch.Tensor:
    return -tokens.trainer_logprobs


LOSSES: dict[str, Loss] = {"ppo": ppo, "cispo": cispo, "gspo": gspo, "tis": tis, "dppo": dppo, "sft": sft}


def _clipped(log_ratio: torch.Tensor, tokens: Tokens) -> torch.Tensor:
    importance_ratio = log_ratio.exp()
    clipped_ratio = importance_ratio.clamp(*tokens.clip_range)
    return -torch.minimum(importance_ratio * tokens.advantages, clipped_ratio * tokens.advantages)


def kl_divergence(trainer_logprobs: torch.Tensor, reference_logprobs: torch.Tensor) -> torch.Tensor:
    """Return the k3 estimate of the KL divergence, with the cap that verl and slime give it."""
    log_ratio = reference_logprobs - trainer_logprobs
    return (log_ratio.clamp(max=20).exp() - log_ratio - 1).clamp(max=_MAX_KL)


def resolve(name: str) -> Loss:
    """Return the loss of this name, or the user's `module:function` with a check of what it returns."""
    if name in LOSSES:
        return LOSSES[name]
    function = load_object(name)
    if not callable(function):
        raise SetupError(f"{name} is not a function. docs/training.md shows how to write a loss.")

    def checked(tokens: Tokens) -> torch.Tensor:
        values = cast(Loss, function)(tokens)
        is_per_token = isinstance(values, torch.Tensor) and values.shape == tokens.trainer_logprobs.shape
        if not (is_per_token and values.requires_grad):
            raise SetupError(f"{name} must return one loss for each token, computed from `trainer_logprobs`.")
        return values

    return checked
