"""Indexes which sessions have ended, how, and in which shard. It is on disk, so they take no memory.

Each writer keeps its own index. All but discarded and pruned sessions can be rebuilt from the shards.
"""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from msgspec import structs

from rolltap.store.catalog import Position
from rolltap.store.shards import Receipt, Shard
from rolltap.store.tombstones import Tombstone

INDEX_NAME = "ended.sqlite"

_TABLES = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS ended (
    session_id TEXT, opened_at REAL, shard TEXT, receipt BLOB, UNIQUE (session_id, opened_at)
);
CREATE TABLE IF NOT EXISTS replies (reply_id TEXT PRIMARY KEY, session_id TEXT) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS seen (writer TEXT PRIMARY KEY, last INTEGER) WITHOUT ROWID;
"""
_KEEP_LATEST = "ON CONFLICT (writer) DO UPDATE SET last = max(last, excluded.last)"
# Transactions stay short, because the event loop waits for one when it discards a session.
_ROWS_PER_TRANSACTION = 1000


class _Owners(msgspec.Struct):
    """The fields of a receipt that a tombstone needs."""

    users: tuple[str, ...] = ()
    is_of_run: bool = False


class EndedIndex:
    """The index of ended sessions.

    Lookups have their own connection, so the event loop never waits for the threads that write.
    """

    def __init__(self, path: Path) -> None:
        self._writes = sqlite3.connect(path, check_same_thread=False)
        self._writes.executescript(_TABLES)
        self._reads = sqlite3.connect(path, check_same_thread=False)
        self._lock = threading.RLock()

    @classmethod
    def inherit(cls, folder: Path, adopted: list[Path]) -> "EndedIndex":
        """Open a journal's index, starting from the largest adopted index.

        That file is moved, not copied, so a restart stays quick as the index grows.
        """
        others = [path for journal in adopted if (path := journal / INDEX_NAME).exists()]
        if largest := max(others, key=lambda path: path.stat().st_size, default=None):
            # This folds the write-ahead log into the file.
            cls(largest).close()
            if not any(largest.parent.glob(f"{INDEX_NAME}-*")):
                largest.rename(folder / INDEX_NAME)
        return cls(folder / INDEX_NAME)

    def absorb(self, adopted: Path) -> None:
        """Add the index of an adopted journal, if it has one."""
        if not (path := adopted / INDEX_NAME).exists():
            return
        # A start that failed may have left the index without its tables.
        EndedIndex(path).close()
        with self._lock:
            self._writes.execute("ATTACH ? AS other", (str(path),))
            try:
                with self._transaction(durable=True) as db:
                    db.execute("INSERT OR IGNORE INTO main.ended SELECT * FROM other.ended")
                    db.execute("INSERT OR IGNORE INTO main.replies SELECT * FROM other.replies")
                    db.execute(f"INSERT INTO main.seen SELECT * FROM other.seen WHERE true {_KEEP_LATEST}")
            finally:
                self._writes.execute("DETACH other")

    def add_shard(self, shard: Shard, receipts: list[Receipt], *, durable: bool) -> None:
        stem = shard.stem
        for start in range(0, len(receipts), _ROWS_PER_TRANSACTION):
            batch = receipts[start : start + _ROWS_PER_TRANSACTION]
            entries = [
                (receipt.summary.session_id, receipt.opened_at, stem, msgspec.json.encode(receipt))
                for receipt in batch
            ]
            replies = [
                (reply_id, receipt.summary.session_id)
                for receipt in batch
                if receipt.turns
                for reply_id in receipt.turns.replies
            ]
            with self._transaction(durable) as db:
                db.executemany("INSERT OR IGNORE INTO ended VALUES (?, ?, ?, ?)", entries)
                db.executemany("INSERT OR IGNORE INTO replies VALUES (?, ?)", replies)

    def add_discarded(self, session_id: str, opened_at: float, *, durable: bool) -> None:
        with self._transaction(durable) as db:
            db.execute("INSERT OR IGNORE INTO ended VALUES (?, ?, NULL, NULL)", (session_id, opened_at))

    def cursor(self) -> Position:
        with self._lock:
            return dict(self._writes.execute("SELECT writer, last FROM seen"))

    def advance(self, writer: str, last: int) -> None:
        """Record that all of this writer's shards up to `last` are indexed."""
        with self._transaction(durable=False) as db:
            db.execute(f"INSERT INTO seen VALUES (?, ?) {_KEEP_LATEST}", (writer, last))

    def opened_times(self, session_id: str) -> list[float]:
        """Return the opening time of each ended session that had this name."""
        query = "SELECT opened_at FROM ended WHERE session_id = ?"
        return [opened_at for (opened_at,) in self._reads.execute(query, (session_id,))]

    def finished(self, session_id: str) -> tuple[Shard, Receipt] | None:
        query = "SELECT shard, receipt FROM ended WHERE session_id = ? AND shard IS NOT NULL"
        rows = self._reads.execute(query, (session_id,)).fetchall()
        return (Shard.named(rows[0][0]), msgspec.json.decode(rows[0][1], type=Receipt)) if rows else None

    def session_of(self, reply_id: str) -> str | None:
        rows = self._reads.execute(
            "SELECT session_id FROM replies WHERE reply_id = ?", (reply_id,)
        ).fetchall()
        return rows[0][0] if rows else None

    def covered(self, tombstone: Tombstone) -> set[str]:
        return {session_id for session_id, _ in self._covered(tombstone)}

    def purge(self, tombstone: Tombstone) -> None:
        """Delete a tombstone's sessions, also from the file's free pages and from its write-ahead log."""
        with self._lock:
            if covered := self._covered(tombstone):
                with self._transaction(durable=True) as db:
                    db.executemany("DELETE FROM ended WHERE session_id = ? AND opened_at = ?", covered)
                    db.execute("DELETE FROM replies WHERE session_id NOT IN (SELECT session_id FROM ended)")
                    # This tells the next try, after a crash, that the file has not been rebuilt yet.
                    db.execute("PRAGMA user_version = 1")
            if self._writes.execute("PRAGMA user_version").fetchall()[0][0]:
                self._writes.executescript("VACUUM; PRAGMA user_version = 0;")
            if self._writes.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()[0][0]:
                raise sqlite3.OperationalError(f"another process keeps reading an {INDEX_NAME}")

    def close(self) -> None:
        self._reads.close()
        self._writes.close()

    def _covered(self, tombstone: Tombstone) -> list[tuple[str, float]]:
        decode = msgspec.json.Decoder(_Owners).decode
        with self._lock:
            return [
                (session_id, opened_at)
                for session_id, opened_at, receipt in self._writes.execute(
                    "SELECT session_id, opened_at, receipt FROM ended"
                )
                if tombstone.covers(session_id, opened_at, *structs.astuple(decode(receipt or b"{}")))
            ]

    @contextmanager
    def _transaction(self, durable: bool) -> Iterator[sqlite3.Connection]:
        with self._lock:
            self._writes.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            with self._writes:
                yield self._writes


def ended_among(folder: Path, session_ids: set[str]) -> set[str]:
    """Return which of these sessions another process's journal has discarded, or knows a shard of."""
    ended: set[str] = set()
    for path in folder.rglob(INDEX_NAME):
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
            query = "SELECT 1 FROM ended WHERE session_id = ?"
            ended.update(name for name in session_ids if db.execute(query, (name,)).fetchall())
    return ended
