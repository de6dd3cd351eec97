"""Which rows of a table are trained, with what advantage and weight, and why the others are not."""

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolltap.sessions.records import JUDGE_LABEL, MAIN_LABEL, SCORED
from rolltap.templates.loading import check_tokenizer
from rolltap_trainers.estimators import Estimator, Floats, advantages, groups_of
from rolltap_trainers.rows import Row, rows_of

logger = logging.getLogger("rolltap")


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
    """Weights for a mean over rollouts of each one's mean over its `trained_tokens`, given by row."""
    values = advantages(table, estimator, by_label=by_label)
    uniform = np.zeros(table.num_rows, bool)
    for group in groups_of(table, by_label=by_label):
        if len(set(group.rewards)) == 1 and not keep_uniform:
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


@dataclass(frozen=True)
class Selection:
    rows: list[Row]
    # How many rows were left out, by reason.
    dropped: Counter[str]
    # How many of `rows` were cut to `max_length`.
    cut: int


def select(
    table: pa.Table,
    estimator: str | Estimator = "grpo",
    *,
    model: str | None = None,
    by_label: bool = False,
    keep_uniform: bool = False,
    skip_labels: Collection[str] = (),
    oldest_version: int | None = None,
    max_length: int | None = None,
) -> Selection:
    """Choose the rows to train on. The loss is the sum of each trained token's loss times `row.weight`.

    Args:
        table, estimator, by_label: As for `advantages`.
        model: Refuse rows whose tokenizer is not this model's.
        keep_uniform: Keep the groups whose rewards are all equal.
        skip_labels: Leave out rows with these labels. Their rollouts still count in the baseline.
        oldest_version: Leave out rollouts with a token from an older policy version, or an unknown one.
        max_length: Train only a row's first so many tokens.
    """
    if model is not None:
        check_tokenizer(table, model)
    rows = rows_of(table)
    splits = table["split"].to_pylist()
    stale = {row.session_id for row in rows if oldest_version is not None and _is_stale(row, oldest_version)}

    def unfit(row: Row) -> str | None:
        if splits[row.index] not in (None, "train"):
            return "not_train_split"
        if row.status not in SCORED:
            return row.status
        if row.reward is None:
            return "unscored"
        return "stale" if row.session_id in stale else None

    dropped = Counter(filter(None, map(unfit, rows)))
    fit = [row for row in rows if not unfit(row)]
    scored_rows = [row for row in fit if row.label not in (*skip_labels, JUDGE_LABEL)]
    dropped += Counter(skipped_label=len(fit) - len(scored_rows))
    # A rollout whose rows are all skipped still has its reward in the baseline.
    scored_sessions = {row.session_id for row in scored_rows}
    baseline_rows = list(
        {row.session_id: row for row in reversed(fit) if row.session_id not in scored_sessions}.values()
    )
    rewards = table.drop_columns(["token_ids", "loss_mask", "logprobs", "messages", "routed_experts"]).take(
        pa.array([row.index for row in scored_rows + baseline_rows], pa.int64())
    )
    labels = pa.array([row.label for row in scored_rows] + [MAIN_LABEL] * len(baseline_rows), pa.string())
    rewards = rewards.drop_columns("label").append_column("label", labels)
    heads = [row if max_length is None else row.head(max_length) for row in scored_rows]
    counts = [row.trained_tokens for row in heads]
    weighting = weigh(
        rewards, counts + [0] * len(baseline_rows), estimator, by_label=by_label, keep_uniform=keep_uniform
    )

    has_group = rewards["group_id"].is_valid().to_pylist()
    kept = []
    cut = 0
    for at, (whole, row) in enumerate(zip(scored_rows, heads, strict=True)):
        if weighting.uniform[at]:
            dropped["uniform_group" if has_group[at] else "no_group"] += 1
        elif not counts[at]:
            dropped["too_long" if whole.trained_tokens else "nothing_sampled"] += 1
        else:
            if len(row.token_ids) < len(whole.token_ids):
                cut += 1
            advantage = float(weighting.advantages[at])
            weight = float(weighting.weights[at])
            kept.append(replace(row, advantage=advantage, weight=weight))
    if dropped["no_group"]:
        logger.warning(
            "%d rows have no group_id, and so no baseline. Open their sessions with one, or use `reinforce`.",
            dropped["no_group"],
        )
    return Selection(kept, dropped, cut)


def minibatches(rows: list[Row], count: int) -> list[list[Row]]:
    """Whole rollouts in parts of equal size, each weighted as a mean of its own."""
    by_session: dict[str, list[Row]] = {}
    # Rollouts end in no fixed order, and the same samples must give the same update.
    for row in sorted(rows, key=lambda row: row.token_ids.tobytes()):
        by_session.setdefault(row.session_id, []).append(row)
    rollouts = list(by_session.values())
    parts = [part for first in range(count) if (part := rollouts[first::count])]
    return [
        [replace(row, weight=row.weight * len(rollouts) / len(part)) for rollout in part for row in rollout]
        for part in parts
    ]


def _is_stale(row: Row, oldest: int) -> bool:
    """A version that is unknown, or not a number, cannot be shown to be recent."""
    version = row.oldest_version()
    return bool(row.trained_tokens) and (version is None or version < oldest)
