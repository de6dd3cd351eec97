"""Computes the metrics of a training step, which show why the reward is or is not moving."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolltap.sessions.records import SCORED
from rolltap.train_config import TrainConfig
from rolltap_trainers.groups import Rollout, groups_of
from rolltap_trainers.rows import Row

Metrics = dict[str, float | str | None]


class Comparison(NamedTuple):
    """Holds the trainer's and the engine's logprobs of one row's trained tokens."""

    # The trainer computed `old` before the step, and `new` in the pass that learned from the row.
    old: NDArray[np.float32]
    new: NDArray[np.float32]
    recorded: NDArray[np.float32]
    constrained: NDArray[np.bool_]

    @classmethod
    def of(cls, row: Row, old: NDArray[np.float32], new: NDArray[np.float32]) -> "Comparison":
        return cls(old, new, row.replayed_masks().logprobs, row.constrained()[row.loss_mask == 1])

    def log_ratios(self, loss: str) -> NDArray[np.float32]:
        """Return the log of each token's importance ratio, as this loss defines the ratio that it clips."""
        if loss == "tis":
            return self.new - self.old
        values = self.new - np.where(self.constrained, self.old, self.recorded)
        if loss == "dppo":
            # It limits the change of the probability, around 1 as if that were a ratio.
            values = np.log1p(np.maximum(np.exp(self.new) - np.exp(self.new - values), -1 + 1e-6))
        return np.full_like(values, values.mean()) if loss == "gspo" else values


@dataclass
class StepResult:
    """Holds one GPU's losses and counts for a training step. The losses are summed over its minibatches."""

    loss: float = 0
    kl: float = 0
    gradient_norms: list[float] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    # The tokens that the rows have, and those that went through the model in the training passes.
    row_tokens: int = 0
    computed_tokens: int = 0
    # A minibatch whose gradient is not finite adds 0 to the losses, and has a gradient norm of 0.
    skipped_updates: int = 0

    def add(self, part: "StepResult") -> None:
        for name, value in vars(part).items():
            setattr(self, name, getattr(self, name) + value)


def pass_metrics(results: list[StepResult]) -> Metrics:
    """Return what shared prefixes saved on all the ranks, and the number of updates that were skipped."""
    row_tokens = sum(result.row_tokens for result in results)
    return {
        "token_ratio": row_tokens / sum(result.computed_tokens for result in results),
        "skipped_updates": results[0].skipped_updates,
    }


def ratio_metrics(rows: list[Comparison], config: TrainConfig[Any]) -> Metrics:
    """Return the share of clipped tokens, and the gap between the trainer's and the engine's logprobs."""
    ratios = np.exp(np.concatenate([row.log_ratios(config.loss) for row in rows]))
    low, high = config.clip_range
    gaps = np.abs(np.concatenate([(row.old - row.recorded)[~row.constrained] for row in rows]))
    # The logprobs of a skipped update may not be numbers.
    gaps = gaps[np.isfinite(gaps)]
    return {
        "clip_fraction": float(np.mean((ratios < low) | (ratios > high))),
        "logprob_gap": float(gaps.mean()) if gaps.size else None,
        "logprob_gap_max": float(gaps.max()) if gaps.size else None,
    }


def sampling_metrics(rollouts: list[Rollout], step: int | None, *, pool: bool = False) -> Metrics:
    """Return the metrics of all the rollouts that a step took, whether or not they were trained.

    Args:
        step: The step against which staleness is measured. None leaves staleness out.
        pool: Count the rollouts that have no group as one group.
    """
    rows = [row for rollout in rollouts for row in rollout.rows]
    logprobs = np.concatenate([row.replayed_masks().logprobs for row in rows])
    staleness: dict[str, int] = {}
    for row in rows:
        if step is not None and (version := row.oldest_version()) is not None:
            staleness[row.session_id] = max(staleness.get(row.session_id, 0), step - version)
    agent_metrics = defaultdict(list)
    for rollout in rollouts:
        for name, value in rollout.metrics.items():
            agent_metrics[f"agent/{name}"].append(value)
    scored = [rollout for rollout in rollouts if rollout.status in SCORED and rollout.reward is not None]
    rewards = [{rollout.reward for rollout in group.rollouts} for group in groups_of(scored, pool=pool)]
    return {
        # Each token was drawn from the policy, so minus its logprob is an unbiased estimate.
        "entropy": -float(logprobs.mean()) if logprobs.size else None,
        "uniform_share": fmean(len(distinct) == 1 for distinct in rewards) if rewards else None,
        "staleness": fmean(staleness.values()) if staleness else None,
        "staleness_max": max(staleness.values(), default=None),
        **{name: fmean(values) for name, values in agent_metrics.items()},
    }
