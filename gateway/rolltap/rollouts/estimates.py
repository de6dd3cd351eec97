"""Estimates a run's figures from its tasks' rewards. Each set counts by its weight, whatever its size."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from rolltap.tasks.task import MixedSet

# This has the set of each task, by its ID. It is empty for a run with one set.
Sets = Mapping[str, MixedSet]
# This has the rewards of each task's scored attempts, by its ID.
Rewards = Mapping[str, Sequence[float]]

_Z_95 = 1.959964
_RESAMPLES = 2000


def task_means(rewards: Rewards) -> dict[str, float]:
    return {task_id: float(np.mean(group)) for task_id, group in rewards.items()}


def overall(values: Mapping[str, float], sets: Sets) -> float:
    """Return the mean of one value for each task."""
    return float(np.average(list(values.values()), weights=_weights(values, sets)))


def interval_95(rewards: Rewards, sets: Sets) -> tuple[float, float] | None:
    """Return the mean's 95% interval over tasks, since the attempts at one task are not independent."""
    means = task_means(rewards)
    if len(means) < 2 or not all(reward in (0, 1) for group in rewards.values() for reward in group):
        return bootstrap_interval(means, sets)
    # Wilson's interval, unlike a bootstrap, keeps its width at 0% and at 100%.
    mean = overall(means, sets)
    weights = _weights(means, sets)
    # Tasks of unequal weights tell as much as this many of equal weight.
    count = len(means) if weights is None else float(weights.sum() ** 2 / (weights**2).sum())
    ratio = _Z_95**2 / count
    spread = math.sqrt(ratio * mean * (1 - mean) + ratio**2 / 4)
    low, high = ((mean + ratio / 2 + sign * spread) / (1 + ratio) for sign in (-1, 1))
    return max(low, 0.0), min(high, 1.0)


def bootstrap_interval(values: Mapping[str, float], sets: Sets) -> tuple[float, float] | None:
    """Return the 95% interval of the tasks' mean, or None if some set has only one task to resample."""
    strata: dict[MixedSet | None, list[float]] = {}
    for task_id, value in values.items():
        strata.setdefault(sets.get(task_id), []).append(value)
    if min(map(len, strata.values()), default=0) < 2:
        return None
    random = np.random.default_rng(0)
    means = [
        [random.choice(stratum, len(stratum)).mean() for _ in range(_RESAMPLES)]
        for stratum in map(np.array, strata.values())
    ]
    weights = [part.weight if part else 1 for part in strata]
    low, high = np.quantile(np.average(means, axis=0, weights=weights), [0.025, 0.975])
    return float(low), float(high)


def pass_at_k(rewards: Rewards, threshold: float, sets: Sets) -> dict[int, float]:
    """Estimate the chance that at least one of k attempts passes."""
    misses = _all_of_k(rewards, lambda reward: reward < threshold)
    return {
        k: overall({task_id: 1 - chance for task_id, chance in chances.items()}, sets)
        for k, chances in misses.items()
    }


def pass_hat_k(rewards: Rewards, threshold: float, sets: Sets) -> dict[int, float]:
    """Estimate pass^k, the chance that all of k attempts pass."""
    passes = _all_of_k(rewards, lambda reward: reward >= threshold)
    return {k: overall(chances, sets) for k, chances in passes.items()}


def _all_of_k(rewards: Rewards, holds: Callable[[float], bool]) -> dict[int, dict[str, float]]:
    """Return the chance that something holds for all of k attempts, for each task that has k or more."""
    most = max(map(len, rewards.values()), default=0)
    counts = {task_id: (sum(map(holds, group)), len(group)) for task_id, group in rewards.items()}
    return {
        k: {name: math.comb(count, k) / math.comb(n, k) for name, (count, n) in counts.items() if n >= k}
        for k in sorted({*(2**power for power in range(most.bit_length())), most} - {0})
    }


def _weights(values: Mapping[str, float], sets: Sets) -> NDArray[np.float64] | None:
    """Share each set's weight among its tasks. Return None for a run with one set."""
    if not sets:
        return None
    parts = [sets[task_id] for task_id in values]
    sizes = Counter(parts)
    return np.array([part.weight / sizes[part] for part in parts])
