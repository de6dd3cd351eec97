"""Shards: immutable Arrow IPC files, each holding every row of its sessions."""

import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
import pyarrow as pa

from rolltap.errors import SetupError
from rolltap.sessions.branches import summarize
from rolltap.sessions.records import Outcome, SessionSummary
from rolltap.sessions.session import Session
from rolltap.store.rows import to_batch
from rolltap.store.schema import ROWS, Provenance

_RECEIPTS = b"rolltap.receipts"


class Receipt(msgspec.Struct, frozen=True):
    """What is needed to answer for a finished session. Receipts ride in each record batch's metadata."""

    summary: SessionSummary
    outcome: Outcome
    opened_at: float

    @classmethod
    def of(cls, session: Session) -> "Receipt":
        return cls(summarize(session), session.outcome, session.opened.at)


def shard_names(store: Path) -> list[str]:
    try:
        return sorted(name for name in os.listdir(store / "shards") if name.endswith(".arrow"))  # noqa: PTH208
    except FileNotFoundError:
        return []


def write_shard(path: Path, draft: Path, sessions: list[Session], provenance: Provenance) -> list[Receipt]:
    """Write to `draft`, then rename: a reader sees the whole shard or none of it."""
    receipts = [Receipt.of(session) for session in sessions]
    try:
        with pa.OSFile(str(draft), "wb") as file:
            with pa.ipc.new_file(file, provenance.stamp(ROWS)) as writer:
                writer.write_batch(
                    to_batch(sessions), custom_metadata={_RECEIPTS: msgspec.json.encode(receipts)}
                )
            # The journal is deleted next, so the shard must be on the disk first.
            os.fsync(file.fileno())
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)
    return receipts


def sync_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def open_shard(path: Path) -> pa.RecordBatchFileReader:
    try:
        with pa.memory_map(str(path)) as file:
            # The buffer keeps the mapping alive without holding a file descriptor.
            reader = pa.ipc.open_file(file.read_buffer())
    except (pa.ArrowException, OSError) as error:
        raise SetupError(f"Cannot read the shard {path}: {error}. Restore it, or move it away.") from None
    Provenance.of(reader.schema, path)
    return reader


def read_receipts(path: Path) -> Iterator[Receipt]:
    reader = open_shard(path)
    for index in range(reader.num_record_batches):
        metadata = reader.get_batch_with_custom_metadata(index).custom_metadata or {}
        yield from msgspec.json.decode(metadata.get(_RECEIPTS, b"[]"), type=list[Receipt])
