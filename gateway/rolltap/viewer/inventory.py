"""Tracks which sessions a store has and where, while writers, merges and pruning change it."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, islice, takewhile
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import LRUCache

from rolltap.errors import SetupError
from rolltap.sessions.session import Session
from rolltap.store.catalog import Catalog, abandoned
from rolltap.store.outbox import unpublished
from rolltap.store.rows import Provenance, to_table
from rolltap.store.shards import SUFFIX, Shard, ShardFile, outermost
from rolltap.utils.json import Json
from rolltap.viewer import summaries
from rolltap.viewer.journals import Journals
from rolltap.viewer.late import Late

T = TypeVar("T")

# A request waits this long for shards to be read, and is then answered from those read so far.
READ_SECONDS = 0.25
# Only a listing shows what was pruned, rewritten or copied in.
_LISTING_SECONDS = 10
# From S3, a shard up to this size comes faster whole than a column at a time.
_SMALL_SHARD = 4 << 20
_BATCH = 64
_SEARCHES = 4
# This is appended to the run ID of sessions that a resumed run has sampled again.
ABANDONED = " (abandoned)"


class Inventory:
    def __init__(self, store: str, folder: Path | None) -> None:
        self.store = store
        self.folder = folder
        self._catalog = Catalog(store)
        self.objects = self._catalog.objects
        self.remote = self.objects.remote
        self.late = Late(self.objects)
        self._journals = Journals(folder)
        self._journaled: dict[str, tuple[Session, Provenance]] = {}
        # These shards are written, and not published yet.
        self._waiting: dict[Shard, ShardFile] = {}
        self._store_state: object = None
        self._listed_at = 0.0
        self._published = summaries.SUMMARIES.empty_table()
        self._read: set[Shard] = set()
        # What a listing said of each shard's file. If that changes, all that was read from it is dropped.
        self._stamps: dict[Shard, object] = {}
        self._searches: LRUCache[str, dict[Shard, Any]] = LRUCache(_SEARCHES)
        # These shards have new late rewards. Their sessions stay listed until they are read again.
        self._outdated: set[Shard] = set()
        self._damaged: dict[Shard, str] = {}
        self._abandoned: list[str] = []
        self.models: set[str] = set()
        self._download = lru_cache(16)(self._catalog.load)
        # The newest shard comes first.
        self.shards: list[Shard] = []
        self.unread: list[Shard] = []
        self.table = self._published

    def refresh(self) -> None:
        # Read in the order in which a session moves, so that a moving session is seen twice and never missed.
        self._journaled = self._journals.sessions()
        self.models.update(provenance.model for _, provenance in self._journaled.values())
        self._waiting = dict(unpublished(self.folder)) if self.folder else {}
        waiting = {shard: file.size for shard, file in self._waiting.items()}
        store_state = waiting, self._catalog.heads(), self._catalog.merged(), self._folder_time()
        if store_state != self._store_state or time.monotonic() > self._listed_at + _LISTING_SECONDS:
            self._list()
            self._store_state = store_state
            self._listed_at = time.monotonic()
        self._take_late_rewards()
        deadline = time.monotonic() + READ_SECONDS
        while self.unread and time.monotonic() < deadline:
            self.read_more()

        self.table = self._published = self._published.combine_chunks()
        if self._journaled:
            names = self.table["session_id"]
            for name in names.filter(pc.is_in(names, pa.array(list(self._journaled)))).to_pylist():
                self._journaled.pop(name, None)
            live = summaries.of_sessions(self.journaled())
            self.table = pa.concat_tables([self.table, live]).combine_chunks()
        if self._abandoned:
            runs = self.table["run_id"]
            marked = pc.binary_join_element_wise(runs, ABANDONED, "")
            named = pc.is_in(self.table["session_id"], pa.array(self._abandoned))
            self.table = self.table.set_column(
                self.table.schema.get_field_index("run_id"), "run_id", pc.if_else(named, marked, runs)
            )

    def read_more(self) -> None:
        shards = self.batch(self.unread)
        excerpts = dict(self.each(shards, summaries.COLUMNS, self._excerpt))
        self._forget(self._outdated.intersection(shards))
        self._published = pa.concat_tables([self._published, summaries.of_shards(excerpts)])
        self._read.update(excerpts)
        del self.unread[: len(shards)]

    def batch(self, shards: list[Shard]) -> list[Shard]:
        """Return the first shards to read before checking the clock. A merged shard counts as its parts."""
        sizes = accumulate(shard.last - shard.first + 1 for shard in shards)
        return shards[: max(1, sum(1 for _ in takewhile(lambda size: size <= _BATCH, sizes)))]

    def each(
        self, shards: list[Shard], columns: list[str], read: Callable[[ShardFile, pa.Table], T]
    ) -> Iterator[tuple[Shard, T]]:
        """Apply `read` to these columns of each shard. Skip missing shards, and note damaged ones."""

        def attempt(shard: Shard) -> tuple[Shard, T] | None:
            try:
                file = self._waiting.get(shard) or self._catalog.peek(shard)
                if self.remote and shard not in self._waiting:
                    if file.size > _SMALL_SHARD:
                        return shard, read(file, file.columns(columns).select(columns))
                    file = self._catalog.load(shard)
                return shard, read(file, file.rows().select(columns))
            except FileNotFoundError:
                self._store_state = None
            except SetupError as error:
                self._damaged[shard] = str(error)
            except KeyError as error:
                self._damaged[shard] = f"The shard {shard.name} lacks a column: {error}."
            return None

        return filter(None, self.objects.map(attempt, shards))

    def rows(self, summary: Json) -> pa.Table | None:
        """Return a session's rows with their provenance, or None if they were just moved or deleted."""
        name = summary["session_id"]
        if summary["shard"] is None:
            session, provenance = self._journaled[name]
            return to_table([session], provenance)
        shard = Shard.named(summary["shard"])
        with suppress(FileNotFoundError):
            load = self._download if self.remote else self._catalog.load
            rows = (self._waiting.get(shard) or load(shard)).rows()
            if indices := pc.indices_nonzero(pc.equal(rows["session_id"], name)).to_pylist():
                return self.late.rewards.apply(pa.concat_tables(rows.slice(index, 1) for index in indices))
        self._store_state = None
        return None

    def journaled(self) -> list[Session]:
        return [session for session, _ in self._journaled.values()]

    def search_results(self, text: str) -> dict[Shard, Any]:
        """Return the dict in which a search keeps its results, so that it reads no shard twice."""
        return self._searches.setdefault(text, {})

    def state(self) -> Json:
        """Return what every page says about the store."""
        return {
            "name": self.store,
            "models": sorted(self.models),
            "sessions": self.table.num_rows,
            "open": sum(not session.seal for session in self.journaled()),
            "progress": 1 - len(self.unread) / len(self.shards) if self.unread else None,
            "damaged": len(self._damaged),
            "damage": list(islice(self._damaged.values(), 3)),
        }

    def _folder_time(self) -> float | None:
        """Return when a shard's file last came, went or was replaced. S3 does not say."""
        return self.objects.modified("shards") if not self.remote and self.objects.has("shards") else None

    def _list(self) -> None:
        files = {
            Shard.named(key.removeprefix("shards/")): entry
            for key, entry in self.objects.entries("shards").items()
            if key.endswith(SUFFIX) and key.count("/") == 1
        }
        # A listing during a merge may miss both its parts and its result, which the catalog then names.
        merged = self._catalog.merged()
        listed = outermost([*self._waiting, *files, *(merged.shards() if merged else ())])
        stamps: dict[Shard, object] = {
            shard: self._waiting[shard].size if shard in self._waiting else files.get(shard)
            for shard in listed
        }
        if stale := {shard for shard, stamp in self._stamps.items() if (shard, stamp) not in stamps.items()}:
            self._forget(stale)
            self._download.cache_clear()
            for results in self._searches.values():
                for shard in stale:
                    results.pop(shard, None)
        self._stamps = stamps
        # Writers are named for their start time. Those that started in one minute are taken as concurrent.
        self.shards = sorted(listed, key=lambda shard: (shard.writer[:13], shard.last), reverse=True)
        self._queue()
        self._damaged = {}
        self._abandoned = abandoned(self.objects)

    def _take_late_rewards(self) -> None:
        """Queue for reading again the shards whose sessions have new late rewards."""
        if names := self.late.refresh():
            named = pc.is_in(self._published["session_id"], pa.array(list(names)))
            self._outdated.update(
                map(Shard.named, self._published["shard"].filter(named).unique().to_pylist())
            )
            self._queue()

    def _queue(self) -> None:
        self.unread = [shard for shard in self.shards if shard not in self._read]
        self.unread += [shard for shard in self.shards if shard in self._outdated]

    def _forget(self, shards: set[Shard]) -> None:
        if shards:
            stems = pa.array([shard.stem for shard in shards])
            self._published = self._published.filter(pc.invert(pc.is_in(self._published["shard"], stems)))
            self._read -= shards
            self._outdated -= shards

    def _excerpt(self, file: ShardFile, rows: pa.Table) -> summaries.Excerpt:
        self.models.add(file.schema.metadata[b"model"].decode())
        receipts = [
            receipt.rewarded(self.late.rewards.of(receipt.summary.session_id)) for receipt in file.receipts()
        ]
        if rows and not receipts:
            rows = self.late.rewards.apply(file.rows()).select(summaries.COLUMNS)
        return summaries.Excerpt(rows, receipts)
