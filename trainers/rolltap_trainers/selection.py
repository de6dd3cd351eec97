"""Turns rollouts into rows with advantages and weights. Every backend and source takes this one path."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rolltap.config import NO_ESTIMATOR
from rolltap.errors import SetupError
from rolltap.sessions.records import SCORED, UNTRAINED_LABELS, untrained_labels
from rolltap.store.rows import has_turn_rewards
from rolltap.templates.loading import check_tokenizer
from rolltap.train_config import FromStore, TrainConfig
from rolltap_trainers.estimators import Estimator, EstimatorFunction, Floats, resolve
from rolltap_trainers.groups import Group, Rollout, Sample, groups_of, only_turns, rollouts_of
from rolltap_trainers.returns import RunningBaseline, with_advantages
from rolltap_trainers.rows import Row

logger = logging.getLogger("rolltap")

_SKIPPED_LABEL = "skipped_label"


@dataclass(frozen=True)
class Objective:
    """An objective says which rows are trained and how they are compared. `select` describes its fields."""

    estimator: str | EstimatorFunction = "grpo"
    by_label: bool = False
    keep_uniform: bool = False
    untrained_labels: Collection[str] = UNTRAINED_LABELS
    max_length: int | None = None
    discount: float = 1.0
    # The splits that are trained, or None for every split.
    splits: Collection[str] | None = ("train",)
    keep_inexact: bool = False

    @classmethod
    def of(cls, config: TrainConfig[Any]) -> Self:
        objective = cls(
            config.estimator,
            config.by_label,
            # A teacher gives a signal even where a group's rewards are equal.
            config.keep_uniform or config.sampling.teacher is not None,
            untrained_labels(config.driver.skip_labels, config.driver.train_labels),
            config.driver.max_length,
            config.discount,
        )
        if isinstance(source := config.source, FromStore):
            return replace(objective, splits=source.splits, keep_inexact=source.keep_inexact)
        return objective


@dataclass(frozen=True)
class Selection:
    """A selection holds the rows to train on, and counts the rows that were left out or cut."""

    rows: list[Row]
    # How many rows were left out, by reason.
    dropped: Counter[str]
    # How many of `rows` were cut to `max_length`.
    cut: int

    @classmethod
    def of(cls, rows: list[Row]) -> Self:
        trained = [row for row in rows if not row.skip_reason]
        dropped = Counter(row.skip_reason for row in rows if row.skip_reason)
        return cls(trained, dropped, sum(row.is_cut for row in trained))


def select(
    table: pa.Table,
    estimator: str | EstimatorFunction = "grpo",
    *,
    model: str | None = None,
    by_label: bool = False,
    keep_uniform: bool = False,
    skip_labels: Collection[str] = (),
    train_labels: Collection[str] = (),
    oldest_version: int | None = None,
    max_length: int | None = None,
    discount: float = 1.0,
) -> Selection:
    """Choose the rows to train on. The loss is the sum of each trained token's loss times `row.weight`.

    A conversation that has only ratings gives a row for each rated reply, which ends with that reply.

    Args:
        table: Rows, as `rolltap.read` returns them.
        estimator: A name such as `grpo`, or a function from groups' rewards to their advantages.
        model: Refuse rows whose tokenizer is not this model's.
        by_label: Compare a label only among the rollouts that have it.
        keep_uniform: Keep the groups whose rewards are all equal.
        skip_labels: Leave out rows with these labels. Their rollouts still count in the baseline.
        train_labels: Train rows with these labels, among `side`, `judge` and `user`, which are left out
            by default.
        oldest_version: Leave out rollouts with a token from an older policy version, or an unknown one.
        max_length: Train only this many tokens at the start of each row.
        discount: Multiply a turn's return by this in the turn before it. With this or with rewards for
            turns, use `row.token_advantages()`.
    """
    if model is not None:
        check_tokenizer(table, model)
    if not 0 <= discount <= 1:
        raise SetupError(f"`discount` must be from 0 to 1, not {discount}.")
    untrained = untrained_labels(skip_labels, train_labels)
    objective = Objective(estimator, by_label, keep_uniform, untrained, max_length, discount)
    selection = Selection.of(weigh(rollouts_of(table), objective, oldest_version=oldest_version))
    if count := selection.dropped["no_group"]:
        logger.warning("%d rows have no group_id, and so no baseline. Give one, or use `reinforce`.", count)
    return selection


def advantages(
    table: pa.Table,
    estimator: str | EstimatorFunction = "grpo",
    *,
    by_label: bool = False,
    train_labels: Collection[str] = (),
) -> Floats:
    """Return one advantage for each row, with the arguments of `select`. A row that is not scored gets 0."""
    if has_turn_rewards(table):
        raise SetupError("These rows have rewards for turns, so one advantage is not enough. Use `select`.")
    rollouts = rollouts_of(table)
    if any(mixes_ratings([row]) for rollout in rollouts for row in rollout.rows):
        raise SetupError(
            "A row has a rated reply among others, so one advantage is not enough. Use `select`."
        )
    objective = Objective(estimator, by_label, True, untrained_labels(trained=train_labels), splits=None)
    return np.array([row.advantage for row in weigh(rollouts, objective)])


def mixes_ratings(rows: Iterable[Row]) -> bool:
    """Say whether one reward for these rows would give a reply's rating to another reply."""
    turns = [turn for row in rows for turn in row.trained_turns()]
    return len(turns) > 1 and any(turn.rating is not None for turn in turns)


def weigh(
    rollouts: Iterable[Rollout],
    objective: Objective,
    *,
    oldest_version: int | None = None,
    baseline: RunningBaseline | None = None,
    only: Collection[Sample] | None = None,
) -> list[Row]:
    """Return every row, in the order of its `index`, with its advantages and its weight or its `skip_reason`.

    With these weights, the loss is a mean over rollouts of each rollout's mean over its trained tokens. In a
    conversation that has only ratings, each rated reply counts as a rollout, and has a row of its own.

    Args:
        oldest_version: Skip rollouts with a token from an older policy version, or an unknown one.
        baseline: Compare the rollouts that have no group with these earlier ones, and with each other.
        only: Train only these. The rest of their groups count in the baseline, and are not returned.
    """
    rollouts = [_with_skip_reasons(rollout, objective, oldest_version) for rollout in rollouts]
    rows = [row for rollout in rollouts for row in rollout.rows if row.skip_reason]
    samples = [part for rollout in filter(_counts_in_baseline, rollouts) for part in rollout.by_rating()]
    split = {part.session_id for part in samples if part.rated_turn is not None}
    rows += [
        replace(row, skip_reason="unscored")
        for rollout in rollouts
        for row in rollout.rows
        if rollout.session_id in split and not (row.skip_reason or row.is_scored)
    ]
    if only is not None:
        # A running baseline has had a conversation's older ratings already.
        samples = [
            part
            for part in samples
            if part.group_id is not None or part.rated_turn is None or part.sample in only
        ]
    batches: dict[object, list[Group]] = defaultdict(list)
    for group in groups_of(samples, pool=baseline is not None):
        batches[group.batch].append(group)
    alone = {rollout.session_id for rollout in rollouts if rollout.group_id is None and baseline is None}
    estimator = resolve(objective.estimator)
    for batch in batches.values():
        compared = with_advantages(
            batch, estimator, discount=objective.discount, by_label=objective.by_label, baseline=baseline
        )
        due = compared if only is None else _due_parts(compared, only)
        rows += [_trained_part(row, objective, estimator, row.session_id in alone) for row in due]
    if only is not None:
        sessions = {session_id for session_id, _ in only}
        rows = [row for row in rows if row.session_id in sessions]
    return _with_weights(sorted(rows, key=lambda row: row.index), split)


def minibatches(rows: list[Row], count: int) -> list[list[Row]]:
    """Split whole rollouts into parts of equal size, each weighted as a mean of its own."""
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


def _with_skip_reasons(rollout: Rollout, objective: Objective, oldest_version: int | None) -> Rollout:
    rows = [row.with_zero_rewards() if objective.estimator == NO_ESTIMATOR else row for row in rollout.rows]
    is_stale = oldest_version is not None and any(row.is_older_than(oldest_version) for row in rows)
    # A turn that two rows share is trained in only one, and its return may come from the other.
    scored_labels = {row.label for row in rows if row.is_scored}

    def skip_reason(row: Row) -> str | None:
        if objective.splits is not None and rollout.split not in objective.splits:
            return "not_train_split"
        if rollout.status not in SCORED:
            return rollout.status
        if row.label not in scored_labels:
            return "unscored"
        if is_stale:
            return "stale"
        return _SKIPPED_LABEL if row.label in objective.untrained_labels else None

    return replace(rollout, rows=[replace(row, skip_reason=skip_reason(row)) for row in rows])


def _counts_in_baseline(rollout: Rollout) -> bool:
    """Say whether a rollout's reward is a part of its group's baseline.

    A rollout whose labels are all skipped counts if it has a group. With none, it is an app's side call.
    """
    reasons = {row.skip_reason for row in rollout.rows}
    return None in reasons or (reasons == {_SKIPPED_LABEL} and rollout.group_id is not None)


def _due_parts(rows: list[Row], only: Collection[Sample]) -> Iterator[Row]:
    for row in rows:
        if (row.session_id, None) in only:
            yield row
        elif due := [turn.number for turn in row.trained_turns() if (row.session_id, turn.number) in only]:
            yield only_turns(row, due)


def _trained_part(whole: Row, objective: Objective, estimator: Estimator, is_alone: bool) -> Row:
    """Return the part of a row that is trained, or the row with a `skip_reason` if nothing is left."""
    if whole.skip_reason:
        return whole
    row = whole if whole.inexact is None or objective.keep_inexact else whole.without(whole.inexact)
    if whole.trained_tokens and not row.trained_tokens:
        return replace(row, skip_reason="inexact")
    # A rollout that is alone would be its own baseline, and a discount would give its turns advantages.
    lacks_signal = row.is_uniform or (is_alone and estimator.needs_group)
    if lacks_signal and not objective.keep_uniform:
        return replace(row, skip_reason="no_group" if is_alone else "uniform_group")
    row = row if objective.max_length is None else row.head(objective.max_length)
    if not row.trained_tokens:
        return replace(row, skip_reason="too_long" if row.is_cut else "nothing_sampled")
    return row if row.advantages is None else row.with_advantages(row.advantages)


def _with_weights(rows: list[Row], split: Collection[str]) -> list[Row]:
    """Give every sample the same weight. In the sessions of `split`, each row is a sample."""
    samples = [
        (row.session_id, position if row.session_id in split else None) for position, row in enumerate(rows)
    ]
    tokens: Counter[object] = Counter()
    for sample, row in zip(samples, rows, strict=True):
        if not row.skip_reason:
            tokens[sample] += row.trained_tokens
    return [
        row if row.skip_reason else replace(row, weight=1 / (len(tokens) * tokens[sample]))
        for sample, row in zip(samples, rows, strict=True)
    ]
