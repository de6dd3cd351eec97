"""From rewards to each row's advantage, and to its weight in the loss."""

from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolltap_trainers.estimators import Estimator, Floats, Group, estimate, groups_of

_WINDOW = 256


@dataclass(frozen=True)
class Weighting:
    """One entry for each row."""

    advantages: Floats
    # What each trained token's loss is multiplied by. 0 for a row that is left out.
    weights: Floats
    # Whether it is left out because its group's rewards are equal.
    uniform: NDArray[np.bool_]
    # In place of `advantages`, for the rows whose turns were compared: one for each of their returns.
    by_turn: dict[int, Floats]


class TrainerRow(NamedTuple):
    """What a trainer still knows of a row by the time it computes advantages."""

    session_id: str
    group_id: str
    reward: float
    status: str = "completed"
    label: str | None = None


class RunningBaseline:
    """The latest rewards of rollouts with no group. The next ones are compared with them, as in a group."""

    def __init__(self) -> None:
        self._latest: dict[object, deque[float]] = defaultdict(lambda: deque(maxlen=_WINDOW))

    def before(self, group: Group, rewards: list[float]) -> list[float]:
        """Take in these rewards, and return the earlier ones."""
        earlier = list(self._latest[group.batch])
        self._latest[group.batch].extend(rewards)
        return earlier


def reward_table(rows: Sequence[TrainerRow]) -> pa.Table:
    return pa.Table.from_pylist([row._asdict() | {"run_id": None, "split": None} for row in rows])


def weigh(
    table: pa.Table,
    trained_tokens: Sequence[int],
    estimator: str | Estimator,
    *,
    by_label: bool = False,
    keep_uniform: bool = False,
    returns: Sequence[list[float]] | None = None,
    baseline: RunningBaseline | None = None,
) -> Weighting:
    """Weights for a mean over rollouts of each one's mean over its `trained_tokens`, given by row.

    `returns` has each row's turns' returns. Where they are not just its rollouts' rewards, a group compares
    all its turns.
    """
    groups = groups_of(table, by_label=by_label, pool=baseline is not None)
    turns = [_turn_returns(group, returns) for group in groups]
    rewards = [
        [value for rollout in own for value in rollout] if own else group.rewards
        for group, own in zip(groups, turns, strict=True)
    ]
    compared = [
        baseline.before(group, own) + own if baseline and group.is_pool else own
        for group, own in zip(groups, rewards, strict=True)
    ]
    advantages = np.zeros(table.num_rows)
    uniform = np.zeros(table.num_rows, bool)
    by_turn: dict[int, Floats] = {}
    for at, estimates in enumerate(estimate(groups, compared, estimator)):
        group = groups[at]
        values = estimates[-len(rewards[at]) :]
        indices = [index for rollout in group.rows for index in rollout]
        are_equal = len(set(compared[at] if group.is_pool else turns[at] or group.rewards)) == 1
        # Without a baseline, equal rewards still carry a signal.
        uniform[indices] = are_equal and not keep_uniform and np.isclose(values.mean(), 0, atol=1e-9)
        if returns and turns[at]:
            starts = np.cumsum([0, *map(len, turns[at])])
            for rollout, start in zip(group.rows, starts, strict=False):
                ends = np.cumsum([len(returns[index]) for index in rollout])
                by_turn.update(zip(rollout, np.split(values[start:], ends), strict=False))
        else:
            for rollout, value in zip(group.rows, values, strict=True):
                advantages[rollout] = value
    weights = _weights(table["session_id"].to_pylist(), np.where(uniform, 0, trained_tokens).tolist())
    return Weighting(advantages, weights, uniform, by_turn)


def _turn_returns(group: Group, returns: Sequence[list[float]] | None) -> list[tuple[float, ...]]:
    """Each rollout's, or nothing if they say no more than its reward. One with no turn still counts once."""
    if returns is None:
        return []
    found = [
        tuple(value for index in rollout for value in returns[index]) or (reward,)
        for rollout, reward in zip(group.rows, group.rewards, strict=True)
    ]
    differ = any(set(own) != {reward} for own, reward in zip(found, group.rewards, strict=True))
    return found if differ else []


def _weights(sessions: list[str], trained_tokens: list[int]) -> Floats:
    kept = [index for index, count in enumerate(trained_tokens) if count]
    totals: Counter[str] = Counter()
    for index in kept:
        totals[sessions[index]] += trained_tokens[index]
    weights = np.zeros(len(sessions))
    weights[kept] = [1 / (len(totals) * totals[sessions[index]]) for index in kept]
    return weights
