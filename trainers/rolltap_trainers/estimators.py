"""Estimates advantages. A rollout counts once in a baseline, however many rows and turns it has."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rolltap.config import NO_ESTIMATOR
from rolltap.errors import SetupError
from rolltap.utils.plugins import load_object

Floats = NDArray[np.float64]
# An estimator's function takes the rewards of each group in a batch, and returns their advantages.
EstimatorFunction = Callable[[list[Floats]], Sequence[ArrayLike]]

_EPSILON = 1e-6


class Estimator(NamedTuple):
    function: EstimatorFunction
    # Advantages are divided by their standard deviation over the group or the batch, or not at all.
    normalised_by: Literal["group", "batch"] | None = None

    @property
    def needs_group(self) -> bool:
        """Say whether it is known to take its baseline from the other rollouts of a group."""
        return self.function in (_centred, _leave_one_out)


def exact_mean(values: Floats) -> float:
    """Return the mean, exactly if the values are equal, where a rounding error would become an advantage."""
    return float(values[0] + (values - values[0]).mean())


def _centred(groups: list[Floats]) -> list[Floats]:
    return [rewards - exact_mean(rewards) for rewards in groups]


def _leave_one_out(groups: list[Floats]) -> list[Floats]:
    return [centred * len(centred) / max(len(centred) - 1, 1) for centred in _centred(groups)]


ESTIMATORS = {
    "grpo": Estimator(_centred, "group"),
    "grpo-no-std": Estimator(_centred),
    "rloo": Estimator(_leave_one_out),
    "reinforce": Estimator(lambda groups: groups),
    "reinforce++": Estimator(_centred, "batch"),
    # With this estimator, every reward is first set to 0, which leaves only a teacher's signal.
    NO_ESTIMATOR: Estimator(_centred),
}


def resolve(estimator: str | EstimatorFunction) -> Estimator:
    """Return the estimator that a name, a `module:function` or a function stands for."""
    if not isinstance(estimator, str):
        return Estimator(estimator)
    if ":" in estimator and callable(function := load_object(estimator)):
        return Estimator(cast(EstimatorFunction, function))
    if estimator not in ESTIMATORS:
        raise SetupError(
            f"There is no estimator {estimator!r}. Give module:function, or one of {', '.join(ESTIMATORS)}."
        )
    return ESTIMATORS[estimator]


def estimate(groups: list[list[Floats]], estimator: Estimator) -> list[list[Floats]]:
    """Turn returns into advantages. Both are given by group, then by rollout, then by turn.

    The estimator compares the rollouts' mean returns. Each turn then keeps its distance from that mean.
    """
    means = [np.array([exact_mean(returns) for returns in group]) for group in groups]
    by_rollout = [np.asarray(values, float) for values in estimator.function(list(map(np.copy, means)))]
    shapes_match = [values.shape for values in by_rollout] == [values.shape for values in means]
    if not (shapes_match and np.isfinite(np.concatenate(by_rollout)).all()):
        raise SetupError("An estimator must return a finite advantage for each reward, group by group.")
    advantages = [
        [advantage + (returns - mean) for returns, mean, advantage in zip(*group, strict=True)]
        for group in zip(groups, means, by_rollout, strict=True)
    ]
    if estimator.normalised_by == "batch":
        deviation = _deviation([turns for group in advantages for turns in group])
        return [_divided(group, deviation) for group in advantages]
    if estimator.normalised_by == "group":
        return [_divided(group, _deviation(group)) for group in advantages]
    return advantages


def _deviation(rollouts: list[Floats]) -> float:
    """Return the standard deviation of centred advantages, in which every rollout weighs the same."""
    return float(np.sqrt(np.mean([np.mean(turns**2) for turns in rollouts])))


def _divided(rollouts: list[Floats], deviation: float) -> list[Floats]:
    return [turns / (deviation + _EPSILON) for turns in rollouts]
