"""Advantage estimators. Each rollout counts once in its group's baseline, however many rows it has."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from rolltap.errors import SetupError
from rolltap.sessions.records import MAIN_LABEL, SCORED
from rolltap.store.rows import group_key
from rolltap.utils.json import Json
from rolltap.utils.plugins import load_object

Floats = NDArray[np.float64]
# From the rewards of each group in a batch to their advantages.
Estimator = Callable[[list[Floats]], Sequence[ArrayLike]]

_EPSILON = 1e-6


def _centred(groups: list[Floats]) -> list[Floats]:
    # Rounding in the mean must not give equal rewards an advantage.
    return [rewards - rewards.mean() if np.ptp(rewards) else np.zeros_like(rewards) for rewards in groups]


def _grpo(groups: list[Floats]) -> list[Floats]:
    return [centred / (centred.std() + _EPSILON) for centred in _centred(groups)]


def _rloo(groups: list[Floats]) -> list[Floats]:
    return [centred * len(centred) / max(len(centred) - 1, 1) for centred in _centred(groups)]


def _reinforce_plus_plus(groups: list[Floats]) -> list[Floats]:
    centred = _centred(groups)
    deviation = np.concatenate(centred).std() + _EPSILON
    return [values / deviation for values in centred]


ESTIMATORS: dict[str, Estimator] = {
    "grpo": _grpo,
    "grpo-no-std": _centred,
    "rloo": _rloo,
    "reinforce": lambda groups: groups,
    "reinforce++": _reinforce_plus_plus,
}


def resolve(estimator: str | Estimator) -> Estimator:
    if not isinstance(estimator, str):
        return estimator
    if ":" in estimator and callable(function := load_object(estimator)):
        return cast(Estimator, function)
    if estimator not in ESTIMATORS:
        raise SetupError(
            f"There is no estimator {estimator!r}. Give module:function, or one of {', '.join(ESTIMATORS)}."
        )
    return ESTIMATORS[estimator]


class Group:
    """The rollouts that are compared with each other: each one's reward, and the rows that it applies to."""

    def __init__(self, batch: tuple[Any, ...]) -> None:
        self.batch = batch
        self.rewards: list[float] = []
        self.rows: list[list[int]] = []


def groups_of(table: pa.Table, *, by_label: bool = False) -> list[Group]:
    columns = ["session_id", "group_id", "run_id", "split", "label", "reward", "status"]
    rollouts: dict[tuple[Any, ...], dict[str, list[Json]]] = defaultdict(lambda: defaultdict(list))
    for index, row in enumerate(table.select(columns).to_pylist()):
        if row["status"] in SCORED and row["reward"] is not None:
            rollouts[group_key(row)][row["session_id"]].append(row | {"index": index})

    groups: dict[tuple[Any, ...], Group] = {}
    for key, sessions in rollouts.items():
        # One reward cannot represent a rollout whose labels were rewarded differently.
        split = by_label or any(len({row["reward"] for row in rows}) > 1 for rows in sessions.values())
        for rows in sessions.values():
            for label in dict.fromkeys(row["label"] if split else None for row in rows):
                own = [row for row in rows if label in (None, row["label"])]
                group = groups.setdefault((*key, label), Group((*key[:2], label or MAIN_LABEL)))
                group.rewards.append(own[0]["reward"])
                group.rows.append([row["index"] for row in own])
    return list(groups.values())


def advantages(table: pa.Table, estimator: str | Estimator = "grpo", *, by_label: bool = False) -> Floats:
    """One advantage for each row. Rollouts that are not scored get 0, and are in no baseline.

    Args:
        table: Rows, as `rolltap.read` returns them.
        estimator: A name such as `grpo`, or a function from groups' rewards to their advantages.
        by_label: Give each label its own baseline.
    """
    estimate = resolve(estimator)
    result = np.zeros(table.num_rows)
    batches: dict[tuple[Any, ...], list[Group]] = defaultdict(list)
    for group in groups_of(table, by_label=by_label):
        batches[group.batch].append(group)
    for groups in batches.values():
        estimates = [
            np.asarray(values, float) for values in estimate([np.array(group.rewards) for group in groups])
        ]
        shapes = [(len(group.rewards),) for group in groups]
        if [values.shape for values in estimates] != shapes or not np.isfinite(
            np.concatenate(estimates)
        ).all():
            raise SetupError("An estimator must return a finite advantage for each reward, group by group.")
        for group, values in zip(groups, estimates, strict=True):
            for rows, value in zip(group.rows, values, strict=True):
                result[rows] = value
    return result
