"""Logs the rewards that come after their sessions are published. Readers apply them to the shards.

rewards/STEP/WRITER-N.jsonl   one record a line. STEP is `none` for the sessions that have no step.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from itertools import count
from operator import attrgetter

import msgspec
import numpy as np
import pyarrow as pa
from cachetools import TTLCache

from rolltap.errors import SetupError
from rolltap.sessions.records import RewardRecord
from rolltap.sessions.rewards import REASON, rewarded_metadata, rewarded_row
from rolltap.store.objects import Entry, Objects
from rolltap.store.rows import ROWS, has_ratings, has_turn_rewards, trained_turns
from rolltap.utils.json import Json

_FOLDER = "rewards"
# A segment is written again whole each time that it grows.
_SEGMENT_BYTES = 64 << 10
# No writer goes back to a segment after this long. Clocks are taken to agree to within as much.
_IDLE_SECONDS = 3600
_CACHED_STEPS = 16
_CACHE_SECONDS = 600
# This takes an erased record's place. It names no session.
_ERASED = b'{"session_id":"","at":0}'
_decode_lines = msgspec.json.Decoder(RewardRecord).decode_lines
_AT = attrgetter("at")
_encode_lines = msgspec.json.Encoder().encode_lines


def _folder(step: int | None) -> str:
    return f"{_FOLDER}/{'none' if step is None else step}"


@dataclass
class _Segment:
    key: str
    size: int = 0
    written_at: float = 0


class RewardWriter:
    """Appends records to the log. Those that arrive during one write go together in the next."""

    def __init__(self, objects: Objects, name: str) -> None:
        self._objects = objects
        self._name = name
        self._numbers = count(1)
        self._segments: dict[int | None, _Segment] = {}
        self._waiting: dict[int | None, list[tuple[RewardRecord, Future[None]]]] = defaultdict(list)
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "rolltap-rewards")
        self._last = 0.0

    def now(self) -> float:
        """Return a strictly increasing time for a record, since the latest record wins."""
        self._last = max(time.time(), self._last + 1e-6)
        return self._last

    def add(self, step: int | None, record: RewardRecord) -> Future[None]:
        """Queue a record, and return a future that is done once the record is durable."""
        written: Future[None] = Future()
        written.set_running_or_notify_cancel()
        with self._lock:
            self._waiting[step].append((record, written))
        self._thread.submit(self._commit)
        return written

    def written(self) -> Future[None]:
        """Return a future that is done once every record so far has been written, or has failed."""
        return self._thread.submit(self._commit)

    def close(self) -> None:
        self._thread.shutdown()

    def _commit(self) -> None:
        with self._lock:
            waiting = self._waiting
            self._waiting = defaultdict(list)
        for step, entries in waiting.items():
            try:
                self._append(step, _encode_lines([record for record, _ in entries]))
            except Exception as error:  # noqa: BLE001 - the thread's boundary: each caller gets it.
                for _, written in entries:
                    written.set_exception(error)
            else:
                for _, written in entries:
                    written.set_result(None)

    def _append(self, step: int | None, lines: bytes) -> None:
        self._segments = {
            segment_step: segment
            for segment_step, segment in self._segments.items()
            if segment.size < _SEGMENT_BYTES and time.time() - segment.written_at < _IDLE_SECONDS
        }
        if step not in self._segments:
            self._segments[step] = _Segment(f"{_folder(step)}/{self._name}-{next(self._numbers):08d}.jsonl")
        segment = self._segments[step]
        self._objects.append(segment.key, lines)
        segment.size += len(lines)
        segment.written_at = time.time()


class LateRewards:
    """Holds the log of late rewards as of the last `refresh`."""

    def __init__(self, objects: Objects, steps: Collection[int | None] | None = None) -> None:
        """Follow the whole log, or only the records of the sessions in `steps`."""
        self._objects = objects
        self._folders = [_FOLDER] if steps is None else [_folder(step) for step in steps]
        self._read: dict[str, int] = {}
        self._records: dict[str, list[RewardRecord]] = defaultdict(list)

    def refresh(self, opened_since: float = 0) -> set[str]:
        """Read the new records, and return their sessions' IDs.

        Records of sessions that were opened before `opened_since` may be skipped.
        """
        grown = [
            key
            for folder in self._folders
            for key, entry in _segments(self._objects, folder).items()
            if entry.size > self._read.get(key, 0) and entry.modified > opened_since - _IDLE_SECONDS
        ]
        changed = set()
        for key, size, records in list(self._objects.map(self._added, grown)):
            self._read[key] = size
            for record in (record for record in records if record.session_id):
                self._records[record.session_id].append(record)
                changed.add(record.session_id)
        return changed

    def of(self, session_id: str) -> RewardRecord | None:
        """Return all of a session's records combined into one, or None if it has none."""
        records = self._records.get(session_id)
        return reduce(RewardRecord.then, sorted(records, key=_AT)) if records else None

    def regroups(self) -> bool:
        return any(record.group_id is not None for records in self._records.values() for record in records)

    def apply(self, table: pa.Table) -> pa.Table:
        """Return the table with its late rewards applied. Only the columns that change are copied.

        Ratings need the columns `turns`, `loss_mask` and `replies`.
        """
        names = table["session_id"].to_pylist() if self._records else []
        records = {index: record for index, name in enumerate(names) if (record := self.of(name))}
        if not records:
            return table
        columns = _changes(table, records)
        if "ratings" in columns and "ratings" not in table.column_names:
            # The shard was written before there was such a column.
            field = ROWS.field("ratings")
            table = table.append_column(field, pa.nulls(table.num_rows, field.type))
        for name in columns.keys() & set(table.column_names):
            table = _replaced(table, name, columns[name])
        return table

    def _added(self, key: str) -> tuple[str, int, list[RewardRecord]]:
        start = self._read.get(key, 0)
        try:
            data = self._objects.get(key)
        except FileNotFoundError:
            return key, start, []
        return key, len(data), _decoded(self._objects, key, data[start:])


class RewardCache:
    """Keeps the parts of the log that were read lately, so that a look-up decodes only what is new."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._lock = threading.Lock()
        self._logs: TTLCache[object, LateRewards] = TTLCache(_CACHED_STEPS, _CACHE_SECONDS)

    def of(self, steps: tuple[int | None] | None, opened_since: float) -> LateRewards:
        """Return the log of these steps, up to date for the sessions that were opened since then."""
        with self._lock:
            late = self._logs.setdefault(steps, LateRewards(self._objects, steps))
            late.refresh(opened_since)
        return late


def idle_segments(objects: Objects) -> dict[str, set[str]]:
    """Return the segments that will not grow any more, each with the IDs of its sessions."""
    session_ids = {}
    for key, entry in _segments(objects, _FOLDER).items():
        if time.time() - entry.modified > 2 * _IDLE_SECONDS:
            with suppress(FileNotFoundError):
                session_ids[key] = {record.session_id for record in _decoded(objects, key, objects.get(key))}
    return session_ids


def erase_rewards(
    objects: Objects, session_ids: Collection[str], before: float = 0, lasting: Collection[str] = ()
) -> None:
    """Erase the records of these sessions, and all from before a time but those of `lasting` sessions.

    Each line keeps its length, since readers go on from the byte where they stopped.
    """

    def erased(key: str, lines: bytes | None) -> bytes:
        if lines is None:
            raise FileNotFoundError(key)
        return b"".join(
            _ERASED.ljust(len(line) - 1) + b"\n"
            if any(
                record.session_id in session_ids or (record.at < before and record.session_id not in lasting)
                for record in _decoded(objects, key, line)
            )
            else line
            for line in lines.splitlines(keepends=True)
        )

    for key, entry in _segments(objects, _FOLDER).items() if session_ids or before else ():
        with suppress(FileNotFoundError):
            lines = erased(key, old := objects.get(key))
            is_idle = time.time() - entry.modified > 2 * _IDLE_SECONDS
            if is_idle and not any(record.session_id for record in _decoded(objects, key, lines)):
                objects.delete([key])
            elif lines != old:
                objects.update(key, partial(erased, key))


def _segments(objects: Objects, folder: str) -> dict[str, Entry]:
    return {key: entry for key, entry in objects.entries(folder).items() if key.endswith(".jsonl")}


def _decoded(objects: Objects, key: str, lines: bytes) -> list[RewardRecord]:
    try:
        return _decode_lines(lines)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise SetupError(
            f"Cannot read the rewards in {objects.url}/{key}: {error}. Restore it, or move it away."
        ) from None


def _changes(table: pa.Table, records: dict[int, RewardRecord]) -> dict[str, dict[int, object]]:
    """Return the new values that the records give, by column and then by row index."""
    indices = pa.array(list(records), pa.int64())
    metadata = table["metadata"].take(indices).to_pylist()
    is_rated = has_ratings(table)
    with_turns = is_rated or has_turn_rewards(table)
    # Going row by row would double the time of a read whose rewards are plain numbers, as most are.
    plain = all(map(_is_plain, records.values()))
    if plain and not with_turns and not any(REASON in text for text in metadata):
        rewards: dict[int, object] = {index: record.reward for index, record in records.items()}
        return {"reward": rewards, "outcome_reward": rewards}

    needed = ["label", "reward"]
    for_turns = any(record.turn_rewards or record.ratings for record in records.values())
    if "replies" in table.column_names and (for_turns or with_turns):
        needed += ["replies", "outcome_reward"]
    if is_rated:
        needed.append("ratings")
    trained = trained_turns(table) if is_rated or any(record.ratings for record in records.values()) else None
    rows = table.select(needed).take(indices).to_pylist()
    columns: dict[str, dict[int, object]] = defaultdict(dict)
    for (index, record), row, text in zip(records.items(), rows, metadata, strict=True):
        for name, value in rewarded_row(row, record, trained[index] if trained else ()).items():
            columns[name][index] = value
        if record.reason is not None or record.metrics or record.status or REASON in text:
            changed = rewarded_metadata(msgspec.json.decode(text, type=Json), record)
            columns["metadata"][index] = msgspec.json.encode(changed).decode()
    return columns


def _is_plain(record: RewardRecord) -> bool:
    return record.reward is not None and record == RewardRecord(record.session_id, record.at, record.reward)


def _replaced(table: pa.Table, name: str, values: dict[int, object]) -> pa.Table:
    column = table[name]
    added = pa.array(list(values.values()), column.type)
    order = np.arange(len(column))
    order[list(values)] = len(column) + np.arange(len(added))
    both = pa.chunked_array([*column.chunks, added])
    return table.set_column(table.schema.get_field_index(name), table.field(name), both.take(order))
