"""A process's writer journals events, publishes finished sessions, and recovers after a restart.

A finished session goes from memory to a shard in the outbox, and from there to the store. Whatever can wait
on a network has threads of its own.
"""

import asyncio
import logging
import shutil
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Protocol

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.errors import (
    RolltapError,
    SessionClosed,
    SessionElsewhere,
    SessionNotFound,
    SetupError,
    StoreUnavailable,
)
from rolltap.sessions.branches import row_ends
from rolltap.sessions.ids import ALONE, Slot
from rolltap.sessions.records import Event, Opened, Rating, Reward, SessionSummary
from rolltap.sessions.session import Node, Session
from rolltap.store.background import BackgroundJob
from rolltap.store.catalog import Catalog, key_of
from rolltap.store.claims import DISCARDED, PUBLISHED, check_owner, mark_owner
from rolltap.store.cursor import Cursor
from rolltap.store.index import EndedIndex
from rolltap.store.journal import OBEYED, Journal
from rolltap.store.objects import T, local_folder, make_local_folder
from rolltap.store.outbox import OUTBOX, Outbox, covered_in_outbox, oldest_unpublished, purge_outbox
from rolltap.store.replay import S, unpublished_session_of
from rolltap.store.reward_log import LateRewards, RewardCache, RewardWriter
from rolltap.store.rows import ROWS, Provenance, to_batches
from rolltap.store.shards import Receipt, Shard
from rolltap.store.tombstones import Obeyed, Round, Tombstone, Tombstones
from rolltap.store.users import UserKey
from rolltap.utils.files import atomic_write, make_folder, sync

logger = logging.getLogger("rolltap")

# Shards stay small, because a reader on S3 downloads whole shards.
SHARD_TOKENS = 8_000_000
# This many routed experts take about as much of a shard as one token does.
_EXPERTS_PER_TOKEN = 6
_NAMES_PER_FLUSH = 1000
_READERS = 4
_SWEEP_SECONDS = 60


class RowsPruned(RolltapError):
    status = 404
    code = "rows_pruned"


class OpenSessions(Protocol):
    def open_sessions(self) -> Iterable[Session]: ...

    def drop(self, session_ids: Collection[str]) -> None:
        """Let go of those of these sessions that are open, and end their calls."""


class StoreWriter:
    def __init__(
        self,
        store: str | Path,
        provenance: Provenance,
        *,
        journal: str | Path | None = None,
        fsync: bool = False,
        slot: Slot = ALONE,
        for_run: bool = False,
    ) -> None:
        self.path = local_folder(store, journal)
        self._fsync = fsync
        self.catalog = Catalog(store)
        self.is_apart = str(self.path.resolve()) != self.catalog.objects.url
        self._tombstones = Tombstones(self.catalog.objects)
        self._user_key: UserKey | None = None
        self._sealed: dict[str, Session] = {}
        # The number of this writer's last shard whose sessions have left memory.
        self._count = 0
        self._staging = asyncio.Lock()
        self._delivery = BackgroundJob(self._deliver, "Shards are waiting to be published")
        self._index_sync = BackgroundJob(self._sync_index, "Other writers' shards are not known yet")
        self._readers = ThreadPoolExecutor(_READERS, "rolltap-store")
        self._prepared = False
        self._adopting = False
        self._sweep_at = 0.0
        self._sweep_before = 0.0
        self._resources = ExitStack()
        with self._starting():
            check_owner(self.path, self.catalog)
            make_local_folder(store, journal)
            if journal is not None:
                mark_owner(self.path, self.catalog)
            self._user_key = UserKey.copy_in(self.path)
            with suppress(StoreUnavailable):
                self._prepare()
            self._journal = Journal(self.path, provenance, fsync=fsync, slot=slot, for_run=for_run)
            self._resources.callback(self._journal.close)
            # A predecessor that is still draining is among these.
            self._locked_at_start = self._journal.adopt_orphans()
            self._index = EndedIndex.inherit(self._journal.folder, self._journal.flatten())
            self._resources.callback(self._index.close)
            self._outbox = Outbox(
                self._journal.folder, self.catalog, self.path / "images" if self.is_apart else None
            )
        self.name = self._journal.writer
        self.adopted = self._journal.adopted
        self.schema = provenance.stamp(ROWS)
        self._claims = self._journal.claims
        self._rewards = RewardWriter(self.catalog.objects, self.name)
        self._late = RewardCache(self.catalog.objects)

    def recover(self, kind: type[S]) -> list[S]:
        """Return the open sessions of the journals that were adopted at the start."""
        with self._starting():
            self._absorb()
            if self._prepared:
                with suppress(StoreUnavailable):
                    self._sync_index()
            return self._replay(kind)

    def adopt(self, kind: type[S], writer: str | None = None) -> list[S]:
        """Adopt `writer`'s journal if it is unlocked, or by default those that were locked at the start.

        Return the open sessions that come with them.
        """
        with self._writing():
            for name in [writer] if writer else self._locked_at_start:
                self._adopting |= self._journal.adopt(name)
            if not self._adopting:
                return []
            self._absorb()
            sessions = self._replay(kind)
        self._adopting = False
        return sessions

    def holder(self, session_id: str) -> str | None:
        """Return who has a session that is not open here: a writer, or PUBLISHED if its shard is unread."""
        with self._writing():
            holder = self._claims.holder(session_id)
        # An adoption that failed halfway may have more sessions to give.
        if holder in (None, DISCARDED) or (holder == self.name and not self._adopting):
            return None
        return None if self.receipt(session_id) else holder

    def why_foreign(self, writer: str) -> str | None:
        """Say why a stopped writer's journal cannot be adopted, if it cannot."""
        return self._journal.foreign.get(writer)

    async def hashed(self, users: Iterable[str]) -> tuple[str, ...]:
        """Return the keyed hashes of these users. It waits only if S3 has been down since the first start."""
        if self._user_key is None:
            with self._writing():
                await self._on_thread(self._prepare)
        assert self._user_key is not None
        return tuple(map(self._user_key.hash, users))

    def append(self, event: Event) -> None:
        with self._writing():
            if isinstance(event, Opened):
                self._open(event)
            else:
                self._journal.append(event)

    async def sync(self, session_id: str) -> None:
        """Sync an open session's journal to the disk, even without `fsync`."""
        with self._writing():
            await asyncio.to_thread(_sync_all, [*self._journal.segments_of(session_id), self._journal.folder])

    def retire(self, session: Session) -> None:
        """Queue a sealed session for the next shard."""
        self._sealed[session.id] = session

    def discard(self, session: Session) -> None:
        with self._writing():
            self._index.add_discarded(session.id, session.opened.at, durable=self._fsync)
            self._claims.discard(session.id)
            self._journal.release({session.id})

    def has_ended(self, session_id: str) -> bool:
        if session_id in self._sealed or self._index.opened_times(session_id):
            return True
        with self._writing():
            return self._claims.holder(session_id) in (PUBLISHED, DISCARDED)

    def receipt(self, session_id: str) -> Receipt | None:
        if session := self._sealed.get(session_id):
            return Receipt.of(session)
        stored = self._index.finished(session_id)
        return stored[1] if stored else None

    def sealed(self, session_id: str) -> Session | None:
        """Return a finished session, if it is still in memory."""
        return self._sealed.get(session_id)

    async def shard_rows(self, session_id: str) -> pa.Table | None:
        """Return a stored session's rows, with late rewards applied.

        If the session is not in a shard, return None without yielding to other tasks.
        """
        stored = self._index.finished(session_id)
        if stored is None:
            return None
        return await self._on_thread(lambda: self._rewarded_rows(*stored))

    async def summary(self, session_id: str) -> SessionSummary | None:
        """Return a stored session's summary, with late rewards applied.

        If the session is not in a shard, return None without yielding to other tasks.
        """
        stored = self._index.finished(session_id)
        if stored is None:
            return None
        shard, receipt = stored
        late = await self._on_thread(lambda: self._late_rewards(shard, receipt))
        return receipt.rewarded(late.of(session_id)).summary

    async def reward(self, session_id: str, reward: Reward, rating: Rating | None = None) -> None:
        """Give a finished session a late reward, which is durable when this returns."""
        rewarded_at = self._rewards.now()
        stored = self._index.finished(session_id)
        # Only published sessions have late rewards, so none is ever without its rows.
        if stored is None or self._outbox.holds(stored[0]):
            await self.flush()
            stored = self._index.finished(session_id)
        if stored is None:
            raise SessionNotFound(session_id)
        shard, receipt = stored
        receipt = await self._on_thread(lambda: self._unpruned(shard, receipt))
        # It may have been forgotten meanwhile. Nothing may wait between this check and the queue.
        if not self._index.opened_times(session_id):
            raise SessionNotFound(session_id)
        record = receipt.record(reward, rewarded_at, rating)
        with self._writing():
            await asyncio.wrap_future(self._rewards.add(receipt.step, record))

    def session_of(self, reply_id: str) -> str | None:
        """Return the ID of the session that has this reply, among the finished sessions known here."""
        sealed = (session.id for session in self._sealed.values() if reply_id in session.turns().replies)
        return self._index.session_of(reply_id) or next(sealed, None)

    async def search_for(self, reply_id: str) -> str | None:
        """Find a reply's session among other writers: in journals, then outboxes, then published shards."""
        if session_id := await self._on_thread(
            lambda: unpublished_session_of(self.path, reply_id, self.name)
        ):
            return session_id
        await self.caught_up()
        return self.session_of(reply_id)

    async def publish(self) -> None:
        """Put every session sealed so far into shards, and start publishing them."""
        try:
            await self._stage()
        finally:
            self._delivery.trigger()

    async def sync_journal(self) -> None:
        # What is appended meanwhile goes into the new set, for the next call.
        paths, self._journal.unsynced = self._journal.unsynced, set()
        if paths and not self._fsync:
            with self._writing(), ExitStack() as on_failure:
                on_failure.callback(self._journal.unsynced.update, paths)
                # The folder comes last, so that no new segment is named before its header is on the disk.
                await asyncio.to_thread(_sync_all, sorted(paths, reverse=True))
                on_failure.pop_all()

    def unanswered(self, rounds: list[Round]) -> list[Round]:
        """Return the rounds that this journal has yet to obey, and delete its answers to those that ended."""
        names = {f"{OBEYED}{asked.name}": asked for asked in rounds}
        for answer in list(self._journal.folder.glob(f"{OBEYED}*")):
            if names.pop(answer.name, None) is None:
                answer.unlink()
        return list(names.values())

    async def obey(
        self, asked: Round, tombstone: Tombstone, held: OpenSessions, images_in_use: Callable[[], set[str]]
    ) -> None:
        """Remove a tombstone's sessions from memory and from this journal, and leave a file that says so."""
        folder, adoptions = self._journal.folder, len(self.adopted)
        outbox = folder / OUTBOX

        def in_memory() -> set[str]:
            return tombstone.among([*held.open_sessions(), *self._sealed.values()])

        async with self._staging:
            to_purge = await self._delivery.between_runs(partial(covered_in_outbox, outbox, tombstone))
            to_purge |= await self._index_sync.between_runs(partial(self._index.covered, tombstone))
            while not (to_purge := to_purge | in_memory()) <= tombstone.found:
                tombstone = await self._on_thread(partial(self._tombstones.note, tombstone, to_purge))
            covered = in_memory()
            self._claims.give_up(covered, for_good=not tombstone.is_by_age)
            held.drop(covered)
            self._sealed = {name: session for name, session in self._sealed.items() if name not in covered}
            self._journal.release(covered)
            # The segments come first, since only the index keeps their ended sessions from being replayed.
            await self._journal.compact()
            await self._delivery.between_runs(partial(purge_outbox, outbox, tombstone))
        if not tombstone.is_by_age:
            await self._on_thread(partial(self._claims.give_up, to_purge, for_good=True))
        await self._index_sync.between_runs(partial(self._index.purge, tombstone))
        await asyncio.wrap_future(self._rewards.written())
        if adoptions == len(self.adopted) and not self._adopting:
            with atomic_write(folder / f"{OBEYED}{asked.name}", durable=False) as draft:
                draft.touch()
                draft.write_bytes(msgspec.json.encode(Obeyed(draft.stat().st_mtime, images_in_use())))

    async def flush(self) -> list[str]:
        """Wait until every session sealed so far is published, and name this writer's latest shards."""
        await self._stage()
        numbers = range(1, self._count + 1)[-_NAMES_PER_FLUSH:]
        with self._writing():
            await self._delivery.run()
        return [Shard(self._journal.writer, number, number).name for number in numbers]

    def catch_up(self) -> None:
        """Start indexing the sessions that other writers have published."""
        self._index_sync.trigger()

    async def caught_up(self) -> None:
        """Wait until all that other writers have published so far is indexed."""
        with self._writing():
            await self._index_sync.run()

    def journal_bytes(self) -> int:
        return self._journal.size()

    def sealed_ids(self) -> list[str]:
        return list(self._sealed)

    def sealed_count(self) -> int:
        return len(self._sealed)

    def waiting_count(self) -> int:
        return sum(1 for _ in self._outbox.waiting())

    def close(self) -> None:
        self._readers.shutdown()
        self._rewards.close()
        self._index_sync.close()
        self._delivery.finish()
        if waiting := self.waiting_count():
            logger.error(
                "%d shards are not published yet. Start a gateway with %s again to publish them.",
                waiting,
                self.path,
            )
        self._resources.close()

    def _open(self, event: Opened) -> None:
        holder = self._claims.take(event.session_id)
        if holder in (PUBLISHED, DISCARDED):
            raise SessionClosed(event.session_id)
        if holder != self.name:
            raise SessionElsewhere(event.session_id)
        try:
            self._journal.append(event)
        except OSError:
            self._claims.drop(event.session_id)
            raise

    def _absorb(self) -> None:
        """Take over the adopted journals' indexes and shards. This is safe to repeat after a failure."""
        adopted = self._journal.flatten()
        for folder in adopted:
            self._index.absorb(folder)
        for shard in self._outbox.absorb(adopted):
            self._note_written(shard, self._outbox.load(shard).receipts())
            self._outbox.admit(shard)
        for folder in adopted:
            shutil.rmtree(folder)

    def _replay(self, kind: type[S]) -> list[S]:
        opened_times = self._index.opened_times
        sessions = self._journal.recover(kind, lambda opened: opened.at in opened_times(opened.session_id))
        self._sealed |= {session.id: session for session in sessions if session.seal}
        # A segment that cannot be deleted now is deleted after the next shard.
        with suppress(OSError):
            self._journal.release(set())
        return [session for session in sessions if not session.seal]

    def _note_written(self, shard: Shard, receipts: list[Receipt]) -> None:
        self._index.add_shard(shard, receipts, durable=True)
        self._claims.publish(receipt.summary.session_id for receipt in receipts)

    async def _stage(self) -> None:
        async with self._staging:
            waiting = list(self._sealed.values())
            while waiting := [session for session in waiting if session.id in self._sealed]:
                with self._writing():
                    shard = Shard(self._journal.writer, self._count + 1, self._count + 1)
                    written_ids = await asyncio.to_thread(self._write, shard, waiting[: _fitting(waiting)])
                    self._count += 1
                    self._outbox.admit(shard)
                    for session_id in written_ids:
                        del self._sealed[session_id]
                    self._journal.release(written_ids)

    def _write(self, shard: Shard, sessions: list[Session]) -> set[str]:
        try:
            # If a later step failed last time, the shard is there already and must not be written again.
            receipts = self._outbox.load(shard).receipts()
        except FileNotFoundError:
            receipts = [Receipt.of(session) for session in sessions]
            self._outbox.write(shard, self.schema, to_batches(sessions), receipts)
        # The journal's segments are deleted next, so the shard and its entries must be on the disk first.
        self._outbox.sync()
        self._note_written(shard, receipts)
        self._index.advance(shard.writer, shard.last)
        return {receipt.summary.session_id for receipt in receipts}

    def _deliver(self) -> None:
        for shard in self._outbox.waiting():
            self._prepare()
            self._outbox.deliver(shard)

    def _sync_index(self) -> None:
        self._prepare()
        catalog = self.catalog
        seen = self._index.cursor()
        cursor = Cursor(catalog, seen)
        for shard, _, receipts in cursor.advance(lambda shard: catalog.peek(shard).receipts()):
            self._index.add_shard(shard, receipts, durable=False)
            self._index.advance(shard.writer, shard.last)
            if self._index_sync.closed:
                return
        for writer, last in (cursor.position or {}).items() - seen.items():
            self._index.advance(writer, last)
        self._sweep()

    def _sweep(self) -> None:
        """Delete the claims of sessions published before the last sweep: every writer has indexed them."""
        if time.monotonic() >= self._sweep_at:
            self._claims.sweep(self._sweep_before)
            self._sweep_before = oldest_unpublished(self.path) - _SWEEP_SECONDS
            self._sweep_at = time.monotonic() + _SWEEP_SECONDS

    def _prepare(self) -> None:
        """Make the store, if it is new. S3 may be down at the start, so this can come later."""
        if not self._prepared:
            if not self.catalog.objects.remote:
                make_folder(Path(self.catalog.objects.url, "shards"))
            if not self.catalog.merged():
                self.catalog.index_copied()
            key = UserKey.of_store(self.catalog.objects)
            if self.is_apart:
                key.copy_to(self.path)
                self._tombstones.register(self.path)
            self._user_key = key
            self._prepared = True

    async def _on_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._readers.submit(work))

    def _rewarded_rows(self, shard: Shard, receipt: Receipt) -> pa.Table:
        return self._late_rewards(shard, receipt).apply(self._read(shard, receipt.summary.session_id))

    def _late_rewards(self, shard: Shard, receipt: Receipt) -> LateRewards:
        if self._outbox.holds(shard):
            return LateRewards(self.catalog.objects)
        return self._late.of((receipt.step,) if receipt.turns else None, receipt.opened_at)

    def _unpruned(self, shard: Shard, receipt: Receipt) -> Receipt:
        """Return the receipt with any missing fields filled in. Raise RowsPruned if the rows are gone."""
        if receipt.turns is not None:
            with suppress(FileNotFoundError):
                self.catalog.objects.modified(key_of(shard))
                return receipt
        return receipt.completed_from(self._read(shard, receipt.summary.session_id))

    def _read(self, shard: Shard, session_id: str) -> pa.Table:
        try:
            files = [self._outbox.load(shard)]
        except FileNotFoundError:
            files = [file for _, _, file in self.catalog.walk([shard], self.catalog.load)]
        if not files:
            raise RowsPruned(f"The rows of session {session_id!r} were pruned. Only its summary is left.")
        # A session's rows are adjacent, and a slice copies nothing.
        rows = files[0].rows()
        in_session = pc.equal(rows["session_id"], session_id)
        return rows.slice(max(pc.index(in_session, True).as_py(), 0), pc.sum(in_session, min_count=0).as_py())

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """Unlock the journals if a start fails, so that the next start in this process can adopt them."""
        with ExitStack() as on_failure:
            on_failure.callback(self._resources.close)
            try:
                yield
            except (OSError, sqlite3.Error) as error:
                raise SetupError(
                    f"Cannot write to the store {self.path}: {error}. Fix that, or choose another --store."
                ) from None
            on_failure.pop_all()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StoreUnavailable(
                f"Cannot write to the store {self.path}: {error}. Free some room, then retry."
            ) from None


def _sync_all(paths: list[Path]) -> None:
    for path in paths:
        # A segment is deleted only once its sessions are in shards.
        with suppress(FileNotFoundError):
            sync(path)


def _fitting(sessions: list[Session]) -> int:
    """Return how many of these sessions fit into the next shard, which is at least one."""
    totals = accumulate(sum(map(_size, row_ends(session))) for session in sessions)
    return max(1, sum(1 for _ in takewhile(lambda total: total <= SHARD_TOKENS, totals)))


def _size(end: Node) -> int:
    """Return the size of the row that ends with this turn, in tokens."""
    experts = sum(node.turn.routing.size for node in end.lineage()) if end.turn.routing.size else 0
    return end.length + experts // _EXPERTS_PER_TOKEN
