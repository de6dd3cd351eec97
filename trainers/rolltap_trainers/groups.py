"""Defines the data that training learns from: a group holds rollouts, which hold rows, which hold turns."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np
import pyarrow as pa

from rolltap.sessions.records import UNTRAINED_LABELS
from rolltap_trainers.rows import Row, TurnSpan, rows_of

_MAX_METRIC = 1e300

# A sample is a session's ID, with the number of one rated turn, or with None for the whole rollout.
Sample = tuple[str, int | None]


@dataclass(frozen=True)
class Rollout:
    """A rollout is one run of an agent on one task. Its main row comes first."""

    session_id: str
    rows: list[Row]
    status: str = "completed"
    group_id: str | None = None
    run_id: str | None = None
    split: str = "train"
    # The numeric metrics that the agent or the evaluator returned.
    metrics: dict[str, float] = field(default_factory=dict)
    # This is set where one rated reply of a conversation stands as a rollout of its own.
    rated_turn: int | None = None

    @property
    def sample(self) -> Sample:
        return self.session_id, self.rated_turn

    def by_rating(self) -> list["Rollout"]:
        """Return a rollout for each rated reply if ratings are all that this one has, and else only itself.

        How often a user rates depends on the replies: a bad one is regenerated, and its sibling is rated too.
        If a conversation counted once, its bad replies would therefore weigh less than they should.
        """
        rows = [row for row in self.rows if not row.skip_reason]
        if not rows or any(row.outcome_reward is not None or row.has_turn_rewards for row in rows):
            return [self]
        return [
            replace(self, rows=[_rated_part(row, turn)], rated_turn=turn.number)
            for row in rows
            for turn in row.trained_turns()
            if turn.rating is not None
        ]

    @property
    def reward(self) -> float | None:
        """Return the reward of the first scored row, preferring the policy's own work to side calls."""
        rows = [row for row in self.rows if row.label not in UNTRAINED_LABELS] or self.rows
        return next((row.reward for row in rows if row.reward is not None), None)


@dataclass(frozen=True)
class Group:
    """A group holds the rollouts that share a baseline."""

    rollouts: list[Rollout]
    # The run and the split. An estimator sees the groups of one batch together.
    batch: tuple[str | None, str]
    # A pool gathers the rollouts that have no group ID.
    is_pool: bool = False


def rollouts_of(table: pa.Table) -> list[Rollout]:
    """Return the rollouts in a table of rows from `rolltap.read`."""
    rollouts: dict[str, Rollout] = {}
    session_columns = table.select(["group_id", "run_id", "split", "metadata"]).to_pylist()
    for row, columns in zip(rows_of(table), session_columns, strict=True):
        if row.session_id not in rollouts:
            rollouts[row.session_id] = Rollout(
                row.session_id,
                [],
                row.status,
                columns["group_id"],
                columns["run_id"],
                columns["split"] or "train",
                _numeric_metrics(columns["metadata"]),
            )
        rollouts[row.session_id].rows.append(row)
    return list(rollouts.values())


def groups_of(rollouts: Iterable[Rollout], *, pool: bool = False) -> list[Group]:
    """Sort rollouts into groups. A rollout with no group ID is alone, unless `pool` puts them together."""
    members: dict[tuple[object, ...], list[Rollout]] = defaultdict(list)
    for rollout in rollouts:
        alone = None if pool or rollout.group_id is not None else rollout.session_id
        members[rollout.run_id, rollout.split, rollout.group_id, alone].append(rollout)
    return [
        Group(group, (group[0].run_id, group[0].split), pool and group[0].group_id is None)
        for group in members.values()
    ]


def only_turns(row: Row, numbers: Collection[int | None]) -> Row:
    """Return a copy of a row in which every other turn is only context."""
    context = np.ones(len(row.token_ids), bool)
    for turn in row.turns:
        context[turn.tokens] = turn.number not in numbers
    return row.without(context)


def _rated_part(row: Row, turn: TurnSpan) -> Row:
    part = only_turns(row, [turn.number]).head(turn.tokens.stop)
    turns = [earlier for earlier in row.turns if earlier.number <= turn.number]
    return replace(part, turns=turns, reward=turn.rating, is_cut=row.is_cut)


def _numeric_metrics(metadata: str | None) -> dict[str, float]:
    # An app may keep anything under `metrics` in a session's metadata, even numbers too large to average.
    metrics = msgspec.json.decode(metadata or "{}").get("metrics")
    pairs = metrics.items() if isinstance(metrics, dict) else ()
    return {
        name: value for name, value in pairs if isinstance(value, int | float) and abs(value) <= _MAX_METRIC
    }
