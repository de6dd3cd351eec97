"""The loss weighting that every backend shares: a mean over rollouts of each one's mean over its tokens."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolltap_trainers.estimators import Estimator, Floats, advantages, groups_of


@dataclass(frozen=True)
class Weighting:
    """One entry for each row."""

    advantages: Floats
    # What each trained token's loss is multiplied by. 0 for a row that is left out.
    weights: Floats
    # Whether it is left out because its group's rewards are equal.
    uniform: NDArray[np.bool_]


class TrainerRow(NamedTuple):
    """What a trainer still knows of a row by the time it computes advantages."""

    session_id: str
    group_id: str
    reward: float
    status: str = "completed"
    label: str | None = None


def reward_table(rows: Sequence[TrainerRow]) -> pa.Table:
    return pa.Table.from_pylist([row._asdict() | {"run_id": None, "split": None} for row in rows])


def weigh(
    table: pa.Table,
    trained_tokens: Sequence[int],
    estimator: str | Estimator,
    *,
    by_label: bool = False,
    keep_uniform: bool = False,
) -> Weighting:
    """`trained_tokens` has a count for each row of the table."""
    values = advantages(table, estimator, by_label=by_label)
    uniform = np.zeros(table.num_rows, bool)
    for group in groups_of(table, by_label=by_label):
        if len(set(group.votes)) == 1 and not keep_uniform:
            uniform[[index for rollout in group.rows for index in rollout]] = True
    # Without a baseline, equal rewards still carry a signal.
    uniform &= values == 0

    sessions = table["session_id"].to_pylist()
    kept = [index for index, count in enumerate(trained_tokens) if count and not uniform[index]]
    totals: Counter[str] = Counter()
    for index in kept:
        totals[sessions[index]] += trained_tokens[index]
    weights = np.zeros(table.num_rows)
    weights[kept] = [1 / (len(totals) * totals[sessions[index]]) for index in kept]
    return Weighting(values, weights, uniform)
