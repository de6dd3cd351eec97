"""One process's hand on a store: it journals events, publishes finished sessions, and recovers."""

import asyncio
import sqlite3
from itertools import accumulate, takewhile
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rolltap.errors import SetupError, StoreUnavailable
from rolltap.sessions.branches import row_ends
from rolltap.sessions.records import Event
from rolltap.sessions.session import Session
from rolltap.store.index import INDEX_NAME, EndedIndex
from rolltap.store.journal import Journal, S, replay
from rolltap.store.rows import to_batch
from rolltap.store.schema import ROWS, Provenance
from rolltap.store.shards import Receipt, open_shard, read_receipts, shard_names, sync_folder, write_shard

# Bounds the memory that one shard takes to build, and keeps Arrow's 32-bit offsets far from overflowing.
SHARD_TOKENS = 8_000_000


class StoreWriter:
    def __init__(self, path: Path, provenance: Provenance) -> None:
        self.path = path
        self._provenance = provenance
        try:
            (path / "shards").mkdir(parents=True, exist_ok=True)
            self._journal = Journal(path, provenance)
            self._index = EndedIndex(self._journal.folder / INDEX_NAME)
        except (OSError, sqlite3.Error) as error:
            raise SetupError(
                f"Cannot write to the store {path}: {error}. Choose another with --store."
            ) from None
        self._indexed: set[str] = set()
        self._sealed: dict[str, Session] = {}
        self._published: list[str] = []
        self._publishing = asyncio.Lock()

    def recover(self, kind: type[S]) -> list[S]:
        """Adopt the journals that nobody holds, and return their open sessions."""
        journal = self._journal
        journal.adopt_orphans()
        for path in list(journal.folder.glob(f"*/**/{INDEX_NAME}")):
            self._index.absorb(path)
        self._indexed = self._index.shards()
        self.catch_up()
        events = journal.adopted_events()
        sessions = replay(events, kind, lambda opened: opened.at in self._index.lookup(opened.session_id))
        journal.release({event.session_id for event in events} - sessions.keys())
        self._sealed = {session.id: session for session in sessions.values() if session.seal}
        return [session for session in sessions.values() if not session.seal]

    def catch_up(self) -> None:
        """Learn which sessions other writers have published."""
        for name in shard_names(self.path):
            if name not in self._indexed:
                self._index.add_shard(name, read_receipts(self.path / "shards" / name))
                self._indexed.add(name)

    def append(self, event: Event) -> None:
        try:
            self._journal.append(event)
        except OSError as error:
            raise self._unavailable(error) from None

    def retire(self, session: Session) -> None:
        """Take a sealed session, to go into the next shard."""
        self._sealed[session.id] = session

    def discard(self, session: Session) -> None:
        try:
            self._index.add_discarded(session.id, session.opened.at)
            self._journal.release({session.id})
        except (OSError, sqlite3.Error) as error:
            raise self._unavailable(error) from None

    def has_ended(self, session_id: str) -> bool:
        return session_id in self._sealed or bool(self._index.lookup(session_id))

    def receipt(self, session_id: str) -> Receipt | None:
        if session := self._sealed.get(session_id):
            return Receipt.of(session)
        shard = self._shard_of(session_id)
        return next(r for r in read_receipts(shard) if r.summary.session_id == session_id) if shard else None

    def rows(self, session_id: str) -> pa.Table | None:
        if session := self._sealed.get(session_id):
            return self.table(session)
        shard = self._shard_of(session_id)
        return open_shard(shard).read_all().filter(pc.field("session_id") == session_id) if shard else None

    def table(self, session: Session) -> pa.Table:
        return pa.Table.from_batches([to_batch([session])], self._provenance.stamp(ROWS))

    async def flush(self) -> list[str]:
        """Publish, and return the names of all this writer's shards."""
        await self.publish()
        return list(self._published)

    async def publish(self) -> None:
        """Put every session sealed so far into shards."""
        async with self._publishing:
            waiting = list(self._sealed.values())
            while waiting := [session for session in waiting if session.id in self._sealed]:
                try:
                    await self._publish(waiting[: _fitting(waiting)])
                except (OSError, sqlite3.Error) as error:
                    raise self._unavailable(error) from None

    def close(self) -> None:
        self._index.close()
        self._journal.close()

    async def _publish(self, sessions: list[Session]) -> None:
        name = f"{self._journal.writer}-{len(self._published):08d}.arrow"
        path, draft = self.path / "shards" / name, self._journal.folder / "shard.tmp"
        # If a later step failed last time, the shard is there already and must not be written again.
        if path.exists():
            receipts = list(read_receipts(path))
        else:
            receipts = await asyncio.to_thread(write_shard, path, draft, sessions, self._provenance)
        await asyncio.to_thread(sync_folder, path.parent)
        self._index.add_shard(name, receipts)
        self._indexed.add(name)
        self._published.append(name)
        done = {receipt.summary.session_id for receipt in receipts}
        for session_id in done:
            del self._sealed[session_id]
        self._journal.release(done)

    def _shard_of(self, session_id: str) -> Path | None:
        name = next(filter(None, self._index.lookup(session_id).values()), None)
        return self.path / "shards" / name if name else None

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        return StoreUnavailable(
            f"Cannot write to the store {self.path}: {error}. Free some room, then retry."
        )


def _fitting(sessions: list[Session]) -> int:
    """How many of these sessions go into the next shard."""
    totals = accumulate(sum(node.length for node in row_ends(session)) for session in sessions)
    return max(1, sum(1 for _ in takewhile(lambda total: total <= SHARD_TOKENS, totals)))
