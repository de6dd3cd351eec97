"""A shard is an Arrow IPC file that holds every row of its sessions. Only forgetting ever replaces it."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import msgspec
import pyarrow as pa
from msgspec import structs

from rolltap.errors import InvalidReward, SetupError
from rolltap.sessions.branches import rewarded_summary, summarize
from rolltap.sessions.records import SCORED, Outcome, Rating, Reward, RewardRecord, SessionSummary, Status
from rolltap.sessions.rewards import Turns, record_of
from rolltap.sessions.session import Session, awaits_reward
from rolltap.store.rows import Provenance

SUFFIX = ".arrow"

# A driver gives all of these to each rollout. An app's conversation has no use for them all.
RUN_COLUMNS = ("run_id", "task_id", "attempt")

# The first record batch notes how many rows came with each of the writer's shard numbers.
_PARTS = b"rolltap.parts"
# Receipts are on a last, empty batch, so that rows and receipts can each be read without the other.
_RECEIPTS = b"rolltap.receipts"
_NUMBER = r"(?!0{8})(\d{8})"
_NAME = re.compile(rf"(\d{{8}}T\d{{12}}-[0-9a-f]{{8}})-{_NUMBER}(?:-{_NUMBER})?", re.ASCII)


class Shard(NamedTuple):
    """Names a shard.

    A writer numbers its shards from 1, and a merged shard has the range of numbers that it replaces.
    """

    writer: str
    first: int
    last: int

    @classmethod
    def named(cls, name: str) -> "Shard":
        stem = name.removesuffix(SUFFIX)
        if match := _NAME.fullmatch(stem):
            return cls(match[1], int(match[2]), int(match[3] or match[2]))
        # A file that someone has renamed stands alone.
        return cls(stem, 0, 0)

    @property
    def stem(self) -> str:
        return "-".join([self.writer, *(f"{n:08d}" for n in dict.fromkeys((self.first, self.last)) if n)])

    @property
    def name(self) -> str:
        return self.stem + SUFFIX

    def covers(self, other: "Shard") -> bool:
        return self.writer == other.writer and self.first <= other.first and other.last <= self.last


def outermost(shards: Iterable[Shard]) -> list[Shard]:
    """Return, in order, the shards that no other shard covers."""
    uncovered: list[Shard] = []
    for shard in sorted(shards, key=lambda shard: (shard.writer, shard.first, -shard.last)):
        if not (uncovered and uncovered[-1].covers(shard)):
            uncovered.append(shard)
    return uncovered


def is_of_run(session: Session) -> bool:
    """Say whether a session is an attempt at a task in an evaluation or a training run."""
    return all(getattr(session.spec, name) is not None for name in RUN_COLUMNS)


def sessions_of_runs(rows: pa.Table) -> set[str]:
    """Return the sessions among these rows that are attempts at a task in a run."""
    return set(rows.select(["session_id", *RUN_COLUMNS]).drop_null()["session_id"].to_pylist())


class Receipt(msgspec.Struct, frozen=True, omit_defaults=True):
    """Holds what a gateway needs to answer requests about a finished session.

    The first release wrote only the first three fields.
    """

    summary: SessionSummary
    outcome: Outcome
    opened_at: float
    rewards: RewardRecord | None = None
    step: int | None = None
    turns: Turns | None = None
    verdict_once_scored: tuple[Status, str | None] | None = None
    is_rollout: bool = False
    users: tuple[str, ...] = ()
    is_of_run: bool = False

    @classmethod
    def of(cls, session: Session) -> "Receipt":
        return cls(
            summarize(session),
            session.outcome,
            session.opened.at,
            session.rewards,
            session.spec.step,
            session.turns(),
            session.verdict_once_scored(),
            session.spec.is_rollout,
            tuple(sorted(session.users)),
            is_of_run(session),
        )

    def completed_from(self, rows: pa.Table) -> "Receipt":
        """Fill in, from the session's rows, the fields that the first release's receipts lack."""
        if self.turns is not None:
            return self
        turns = rows["turns"][0].as_py()
        status: Status = "truncated" if turns and turns[-1]["finish_reason"] == "length" else "completed"
        verdict = (status, None) if awaits_reward(self.summary.status, self.summary.cause) else None
        return structs.replace(self, step=rows["step"][0].as_py(), verdict_once_scored=verdict)

    def record(self, reward: Reward, rewarded_at: float, rating: Rating | None = None) -> RewardRecord:
        """Return the record that a late reward adds to the log."""
        if reward.turn_rewards is not None and self.turns is None:
            raise InvalidReward("This session was stored without its replies' IDs. Reward it as a whole.")
        record = record_of(reward, self.summary.session_id, self.turns or Turns([], []), rewarded_at, rating)
        status, cause = self.verdict_once_scored or (self.summary.status, self.summary.cause)
        # Nothing turns a session that an outage excluded into a scored one.
        if reward.status and status in SCORED:
            return structs.replace(record, status=reward.status, cause=reward.cause)
        # A rating does not make up for an outcome whose scoring failed.
        scoring = record if self.summary.status == "expired" else structs.replace(record, ratings=None)
        if scoring.scores and self.verdict_once_scored and status != "open":
            return structs.replace(record, status=status, cause=cause)
        return record

    def rewarded(self, late: RewardRecord | None) -> "Receipt":
        if late is None:
            return self
        earlier = self.rewards or RewardRecord(late.session_id, 0, self.outcome.reward, self.outcome.rewards)
        rewards = earlier.then(late)
        return structs.replace(self, summary=rewarded_summary(self.summary, rewards), rewards=rewards)


def write_shard(
    sink: pa.NativeFile,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    parts: list[int],
    receipts: list[Receipt],
) -> None:
    notes = {_PARTS: msgspec.json.encode(parts)}
    with pa.ipc.new_file(sink, schema) as writer:
        for index, batch in enumerate(batches):
            writer.write_batch(batch, custom_metadata=None if index else notes)
        empty = pa.RecordBatch.from_pylist([], schema)
        writer.write_batch(empty, custom_metadata={_RECEIPTS: msgspec.json.encode(receipts)})


class ShardFile:
    def __init__(self, source: pa.Buffer | pa.NativeFile, where: str) -> None:
        self._source = source
        self._where = where
        self.size: int = source.size if isinstance(source, pa.Buffer) else source.size()
        with self._errors():
            self._reader = pa.ipc.open_file(source)
        self.schema = self._reader.schema
        Provenance.of(self.schema, Path(where))

    def rows(self, skip: int = 0) -> pa.Table:
        """Return the shard's rows, without those of its first `skip` shard numbers."""
        with self._errors():
            count = self._reader.num_record_batches
            if count < 2 or self._note(0, _PARTS) == b"[]":
                return self._reader.read_all()
            table = pa.Table.from_batches(map(self._reader.get_batch, range(count - 1)))
            return table.slice(sum(self.parts()[:skip])) if skip else table

    def columns(self, names: Iterable[str]) -> pa.Table:
        """Return those of the named columns that the shard has. From S3, only they are fetched."""
        fields = [self.schema.get_field_index(name) for name in names if name in self.schema.names]
        options = pa.ipc.IpcReadOptions(included_fields=fields or [0], use_threads=False)
        with self._errors():
            return pa.ipc.open_file(self._source, options=options).read_all()

    def parts(self) -> list[int]:
        return msgspec.json.decode(self._note(0, _PARTS), type=list[int])

    def receipts(self) -> list[Receipt]:
        last = self._reader.num_record_batches - 1
        return msgspec.json.decode(self._note(last, _RECEIPTS), type=list[Receipt])

    def without(self, session_ids: Collection[str]) -> bytes | None:
        """Return this shard's file without these sessions, or None if no row would be left.

        Each row keeps its shard number, so a reader that is part of the way through neither repeats nor
        misses one.
        """
        rows = self.rows()
        kept = [name not in session_ids for name in rows["session_id"].to_pylist()]
        if not any(kept):
            return None
        parts = [sum(kept[start:end]) for start, end in pairwise([0, *accumulate(self.parts())])]
        receipts = [receipt for receipt in self.receipts() if receipt.summary.session_id not in session_ids]
        sink = pa.BufferOutputStream()
        write_shard(sink, self.schema, rows.filter(kept).combine_chunks().to_batches(), parts, receipts)
        return bytes(sink.getvalue().to_pybytes())

    def _note(self, index: int, key: bytes) -> bytes:
        if not self._reader.num_record_batches:
            return b"[]"
        with self._errors():
            metadata = self._reader.get_batch_with_custom_metadata(index).custom_metadata or {}
        note: bytes = metadata.get(key, b"[]")
        return note

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (pa.ArrowException, OSError) as error:
            raise SetupError(
                f"Cannot read the shard {self._where}: {error}. Restore it, or move it away."
            ) from None
