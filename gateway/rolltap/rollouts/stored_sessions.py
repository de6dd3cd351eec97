"""Reads a store's finished sessions, with what their runs saved, and rewards them without a gateway."""

import asyncio
import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pyarrow as pa
from msgspec import structs

from rolltap.errors import InvalidReward, ReplyNotFound, RewardError, SetupError
from rolltap.rewards.conversations import conversation_of
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.results import Saved
from rolltap.sessions.branches import rewarded_summary
from rolltap.sessions.records import SCORING_FAILURES, UNTRAINED_LABELS, Reward, SessionSummary, Status
from rolltap.store.catalog import Catalog
from rolltap.store.reader import read
from rolltap.store.reward_log import LateRewards, RewardWriter
from rolltap.store.runs import Run
from rolltap.store.shards import Receipt
from rolltap.utils.json import Json

_NAMES = ["session_id", "group_id", "run_id", "task_id", "split", "attempt"]


@dataclass
class StoredSession:
    # These are the `_NAMES` columns of its first row.
    names: Json
    rows: pa.Table
    # `receipt` is as it was published, and `rewarded` also has the late rewards.
    receipt: Receipt
    rewarded: Receipt
    saved: Saved

    @property
    def summary(self) -> SessionSummary:
        """Return the summary without ratings, which judge single replies and not the rollout."""
        summary, rewards = self.rewarded.summary, self.rewarded.rewards
        if not (summary.ratings and rewards):
            return summary
        return rewarded_summary(summary, structs.replace(rewards, ratings=None))

    @property
    def is_rated(self) -> bool:
        return bool(self.rewarded.summary.ratings)

    @property
    def has_result(self) -> bool:
        return self.summary.session_id in self.saved.results

    @property
    def has_lost_result(self) -> bool:
        return self.summary.session_id in self.saved.lost

    @property
    def can_be_scored(self) -> bool:
        """Say whether the session has a result, or a last reply that can stand for one."""
        if self.has_result or self.has_lost_result:
            return self.has_result
        rows = self.rows.select(["label", "turns"]).to_pylist()
        ends = {
            row["turns"][-1]["finish_reason"]
            for row in rows
            if row["turns"] and row["label"] not in UNTRAINED_LABELS
        }
        return self.receipt.summary.status != "failed" and bool(ends - {"abandoned"})

    def result(self) -> object:
        if self.has_result:
            return self.saved.results[self.summary.session_id]
        return {"answer": conversation_of(self.rows)[-1]["content"]}

    def rollout(self) -> RolloutSummary:
        summary = self.summary
        status: Status = "failed" if summary.status == "failed" else "completed"
        names = (summary.session_id, self.names["task_id"] or "", self.names["attempt"] or 0)
        return RolloutSummary(*names, status, summary.reward, summary.cause)


class StoredSessions:
    def __init__(self, store: str, journal: str | None, run_ids: Collection[str]) -> None:
        self._store = store
        self._folder = Path(journal or store)
        self._saved = cache(self._load_saved)
        self._sessions: dict[str, StoredSession] = {}
        # This has each rewarded session's old and new reward.
        self.changes: dict[str, tuple[float | None, float]] = {}
        catalog = Catalog.existing(store)
        # This many sessions have rows and no receipt.
        self.unreadable = self._load(catalog, read(store, run_id=run_ids or None))
        name = f"score-{time.strftime('%Y%m%dT%H%M%S')}-{secrets.token_hex(4)}"
        self._writer = RewardWriter(catalog.objects, name)

    def all(self) -> list[StoredSession]:
        return list(self._sessions.values())

    async def summary(self, session_id: str) -> SessionSummary:
        return self._sessions[session_id].summary

    async def rows(self, session_id: str) -> pa.Table:
        return self._sessions[session_id].rows

    async def reward(self, session_id: str, reward: Reward) -> None:
        session = self._sessions[session_id]
        receipt = session.receipt
        try:
            record = receipt.record(reward, self._writer.now())
        except (InvalidReward, ReplyNotFound) as error:
            raise RewardError(str(error)) from None
        if (
            record.status is None
            and session.summary.cause in SCORING_FAILURES
            and receipt.summary.status != "open"
        ):
            # An earlier evaluator broke on it after it had ended.
            record = structs.replace(record, status=receipt.summary.status, cause=receipt.summary.cause)
        try:
            await asyncio.wrap_future(self._writer.add(receipt.step, record))
        except OSError as error:
            raise SetupError(f"Cannot write to {self._store}: {error}. Fix that, and run again.") from None
        before = self.changes[session_id][0] if session_id in self.changes else session.summary.reward
        session.rewarded = session.rewarded.rewarded(record)
        self.changes[session_id] = (before, session.summary.reward or 0.0)

    def close(self) -> None:
        self._writer.close()

    def _load(self, catalog: Catalog, table: pa.Table) -> int:
        late = LateRewards(catalog.objects)
        late.refresh()
        # Rows are sliced by batch, since a slice of the whole table would walk all its chunks.
        parts: dict[str, tuple[Json, list[pa.RecordBatch]]] = {}
        for batch in table.to_batches():
            for index, names in enumerate(batch.select(_NAMES).to_pylist()):
                parts.setdefault(names["session_id"], (names, []))[1].append(batch.slice(index, 1))
        for _, _, receipts in catalog.walk(catalog.shards(), lambda shard: catalog.peek(shard).receipts()):
            for receipt in receipts:
                if (session_id := receipt.summary.session_id) in parts:
                    names, batches = parts.pop(session_id)
                    rows = pa.Table.from_batches(batches)
                    receipt = receipt.completed_from(rows)
                    rewarded = receipt.rewarded(late.of(session_id))
                    saved = self._saved(names["run_id"])
                    self._sessions[session_id] = StoredSession(names, rows, receipt, rewarded, saved)
        return len(parts)

    def _load_saved(self, run_id: str | None) -> Saved:
        return Saved.of(Run(self._folder, run_id)) if run_id else Saved()
