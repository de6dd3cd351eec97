"""Indexes the rollouts of a growing store, so that a source can choose some without loading them all."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import datetime
from itertools import chain, compress
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.sampling import Sampling
from rolltap.sessions.records import JUDGE_LABEL, SCORED
from rolltap.sessions.rewards import unrated_reward
from rolltap.store.catalog import Catalog
from rolltap.store.cursor import Cursor
from rolltap.store.lessons import Lesson, session_digest
from rolltap.store.reader import narrow
from rolltap.store.reward_log import LateRewards
from rolltap.store.rows import group_key, has_ratings, trained_turns
from rolltap.store.shards import Shard, ShardFile
from rolltap.utils.json import Json
from rolltap_trainers.groups import Rollout, rollouts_of
from rolltap_trainers.returns import returns_of
from rolltap_trainers.rows import TurnSpan

_FACTS = ["session_id", "group_id", "run_id", "task_id", "split", "label", "status", "finished_at", "reward"]
# The further columns are needed to apply late rewards.
_COLUMNS = [*_FACTS, "outcome_reward", "replies", "ratings", "turns", "loss_mask", "metadata"]


class IndexEntry(NamedTuple):
    """Describes one stored rollout, without its tokens."""

    session_id: str
    shard: Shard
    tokenizer: str
    # This is the rollout's `group_key`. A rollout with no group has a key of its own.
    group: tuple[object, ...]
    has_group: bool
    task_id: str | None
    # What can be learned from it: its rewards, if it has any, and then each rating.
    lessons: tuple[Lesson, ...]
    # The reward of its main row, or else of its first trained row that has a reward.
    reward: float
    finished_at: datetime
    # Why the rollout cannot be learned from. A late reward may change this.
    skip_reason: str | None
    # The sampling parameters because of which lessons were left out.
    inexact: frozenset[str] = frozenset()

    @property
    def is_only_rated(self) -> bool:
        return all(lesson.turn is not None for lesson in self.lessons)


class Index:
    """Keeps an entry for each rollout of a store.

    Args:
        runs: Index only these runs, or every run if this is empty.
        splits: Rollouts of any other split get a `skip_reason`.
        untrained: The labels whose rows will not be learned from.
        exact_only: Leave out the lessons whose turns are all inexact.
    """

    def __init__(
        self,
        store: str,
        runs: Collection[str],
        splits: Collection[str],
        untrained: Collection[str],
        *,
        exact_only: bool = False,
    ) -> None:
        self._exact_only = exact_only
        self._untrained = untrained
        self._catalog = Catalog.existing(store)
        self._runs = runs
        self._splits = splits
        self._late = LateRewards(self._catalog.objects)
        self._cursor = Cursor(self._catalog)
        self._rewarded: set[str] = set()
        self.entries: dict[str, IndexEntry] = {}

    def refresh(self) -> list[IndexEntry]:
        """Return the rollouts that are new or have new rewards. If this fails, the next call misses none."""
        catalog = self._catalog
        self._rewarded |= self._late.refresh()
        rescored = self._rewarded & self.entries.keys()
        changed: list[IndexEntry] = []
        shards = {self.entries[session_id].shard for session_id in rescored}
        for shard, _, file in catalog.walk(shards, catalog.peek):
            changed += self._entries(shard, file, rescored)
        for shard, _, file in self._cursor.advance(catalog.peek):
            changed += self._entries(shard, file, None)
        self._rewarded.clear()
        self.entries |= {entry.session_id: entry for entry in changed}
        return changed

    def load(self, entries: Collection[IndexEntry]) -> Iterator[pa.Table]:
        """Yield the rows of these rollouts, shard by shard. Pruned and forgotten ones are left out."""
        session_ids = [entry.session_id for entry in entries]
        for _, _, file in self._catalog.walk({entry.shard for entry in entries}, self._catalog.load):
            yield self._late.apply(_only(file.rows(), session_ids))

    def _entries(self, shard: Shard, file: ShardFile, session_ids: set[str] | None) -> list[IndexEntry]:
        table = file.columns(name for name in _COLUMNS if name in file.schema.names)
        table = self._late.apply(table if session_ids is None else _only(table, session_ids))
        sessions: dict[str, list[Json]] = defaultdict(list)
        for row in _facts(table):
            if not self._runs or row["run_id"] in self._runs:
                sessions[row["session_id"]].append(row)
        tokenizer = file.schema.metadata[b"tokenizer_digest"].decode()
        entries = {}
        for session_id, rows in sessions.items():
            first_row = rows[0]
            trained = [row for row in rows if row["label"] not in self._untrained]
            entries[session_id] = IndexEntry(
                session_id,
                shard,
                tokenizer,
                group_key(first_row),
                first_row["group_id"] is not None,
                first_row["task_id"],
                tuple(_lessons(session_id, rows, trained or rows)),
                next((row["reward"] for row in trained or rows if row["reward"] is not None), 0.0),
                first_row["finished_at"],
                self._skip_reason(rows, trained),
            )
        usable = [entry for entry in entries.values() if not entry.skip_reason]
        if self._exact_only and usable and _may_be_inexact(table):
            for rollout in chain.from_iterable(map(rollouts_of, self.load(usable))):
                entries[rollout.session_id] = self._without_inexact(entries[rollout.session_id], rollout)
        return list(entries.values())

    def _without_inexact(self, entry: IndexEntry, rollout: Rollout) -> IndexEntry:
        rows = [row.with_inexact_marked() for row in rollout.rows if row.label not in self._untrained]
        parameters = {
            turn.number: turn.inexact_parameter
            for row in rows
            for turn in row.trained_turns()
            if turn.inexact_parameter and row.inexact is not None and row.inexact[turn.tokens].any()
        }
        unrated = [replace(row, turns=[turn._replace(rating=None) for turn in row.turns]) for row in rows]
        returns = returns_of(replace(rollout, rows=unrated), 1, {})
        rewarded = [number for by_turn in returns.values() for number in by_turn if number is not None]
        lessons = []
        inexact: set[str] = set()
        for lesson in entry.lessons:
            turns = rewarded if lesson.turn is None else [lesson.turn]
            if turns and all(number in parameters for number in turns):
                inexact.update(parameters[number] for number in turns)
            else:
                lessons.append(lesson)
        return entry._replace(lessons=tuple(lessons), inexact=frozenset(inexact))

    def _skip_reason(self, rows: list[Json], trained: list[Json]) -> str | None:
        first_row = rows[0]
        if (split := first_row["split"] or "train") not in self._splits:
            return f"in the split {split}"
        if all(row["label"] == JUDGE_LABEL for row in rows):
            return "a judge's"
        # A rollout with no trained row still counts in its group's baseline, if it has a group.
        if not trained and first_row["group_id"] is None:
            return f"labelled {first_row['label']}"
        if first_row["status"] not in SCORED:
            return str(first_row["status"])
        return "unscored" if all(row["reward"] is None for row in trained or rows) else None


def _facts(table: pa.Table) -> list[Json]:
    """Return each row's facts, with its `unrated` reward and the `ratings` of the turns that it trains."""
    rows = [row | {"unrated": row["reward"], "ratings": {}} for row in table.select(_FACTS).to_pylist()]
    if has_ratings(table):
        parts = table.select(["reward", "outcome_reward", "replies", "ratings"]).to_pylist()
        for row, part, trained in zip(rows, parts, trained_turns(table), strict=True):
            if part["ratings"]:
                pairs = compress(zip(part["replies"], part["ratings"], strict=True), trained)
                row["ratings"] = {reply["number"]: rating for reply, rating in pairs if rating is not None}
                row["unrated"] = unrated_reward(part)
    return rows


def _lessons(session_id: str, rows: list[Json], trained: list[Json]) -> Iterator[Lesson]:
    session = session_digest(session_id)
    if any(row["unrated"] is not None for row in trained):
        yield Lesson(session, None, tuple(row["unrated"] for row in rows))
    for row in trained:
        yield from (Lesson(session, number, (rating,)) for number, rating in row["ratings"].items())


def _may_be_inexact(table: pa.Table) -> bool:
    """Say whether any turn is inexact by its parameters alone. Only its whole row shows if it has masks."""
    turns = pc.list_flatten(table["turns"])
    fields = (pc.struct_field(turns, name).to_pylist() for name in ("sampling", "logprob_mode"))
    return any(
        TurnSpan(
            slice(0), sampling=msgspec.json.decode(text or "{}", type=Sampling), logprob_mode=mode
        ).inexact_parameter
        for text, mode in set(zip(*fields, strict=True))
    )


def _only(table: pa.Table, session_ids: Collection[str]) -> pa.Table:
    return narrow(table, {"session_id": pa.array(list(session_ids), pa.string())})
