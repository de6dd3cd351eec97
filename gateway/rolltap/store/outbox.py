"""Keeps written shards in the journal's folder until they are published, so they outlast a crash."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import pyarrow as pa

from rolltap.store.catalog import Catalog, images_of, steps_of
from rolltap.store.objects import mapped
from rolltap.store.shards import SUFFIX, Receipt, Shard, ShardFile, write_shard
from rolltap.store.tombstones import Tombstone
from rolltap.utils.files import atomic_write, make_folder, sync

logger = logging.getLogger("rolltap")

OUTBOX = "outbox"
_DRAFT = "draft"


class Outbox:
    """Queues shards for the store.

    One thread adds them and another delivers them, and memory holds only two numbers for each writer.
    """

    def __init__(self, journal: Path, catalog: Catalog, images: Path | None) -> None:
        """Send each shard's images along from the folder `images`, if the store is elsewhere."""
        self._images = images
        self._folder = journal / OUTBOX
        self._catalog = catalog
        make_folder(self._folder)
        self._next: dict[str, int] = {}
        self._last: dict[str, int] = {}
        # The writers whose next shard may be published already, by an attempt that was cut short.
        self._doubtful: set[str] = set()

    def absorb(self, adopted: list[Path]) -> list[Shard]:
        """Move in the shards that wait in adopted journals, and return those still to be admitted."""
        for path in [path for folder in adopted for path in folder.glob(f"{OUTBOX}/*{SUFFIX}")]:
            path.rename(self._folder / path.name)
        sync(self._folder)
        shards = sorted(Shard.named(path.name) for path in self._folder.glob(f"*{SUFFIX}"))
        this_writer = self._folder.parent.name
        new = [
            shard
            for shard in shards
            if shard.writer != this_writer and shard.last > self._last.get(shard.writer, 0)
        ]
        for shard in new:
            self._next.setdefault(shard.writer, shard.first)
            self._doubtful.add(shard.writer)
        return new

    def waiting(self) -> Iterator[Shard]:
        """Yield the waiting shards in the order in which they must be delivered."""
        for writer, last in sorted(self._last.copy().items()):
            for number in range(self._next.get(writer, 1), last + 1):
                if self._path(shard := Shard(writer, number, number)).exists():
                    yield shard

    def holds(self, shard: Shard) -> bool:
        return self._path(shard).exists()

    def load(self, shard: Shard) -> ShardFile:
        return _load(self._path(shard))

    def write(
        self, shard: Shard, schema: pa.Schema, batches: Iterable[pa.RecordBatch], receipts: list[Receipt]
    ) -> None:
        with (
            atomic_write(self._path(shard), self._folder / _DRAFT) as draft,
            pa.OSFile(str(draft), "wb") as file,
        ):
            # A session with no sequence still has a record.
            count = sum(max(receipt.summary.rows, 1) for receipt in receipts)
            write_shard(file, schema, batches, [count], receipts)

    def sync(self) -> None:
        sync(self._folder)

    def admit(self, shard: Shard) -> None:
        """Release a written shard for delivery."""
        self._last[shard.writer] = shard.last

    def deliver(self, shard: Shard) -> None:
        writer = shard.writer
        if not (writer in self._doubtful and self._catalog.heads().get(writer, 0) >= shard.last):
            self._doubtful.add(writer)
            rows = self.load(shard).rows()
            if self._images is not None:
                list(self._catalog.objects.map(partial(self._send_image, self._images), images_of(rows)))
            self._catalog.publish(shard, self._path(shard), steps_of(rows))
            self._doubtful.remove(writer)
        self._path(shard).unlink()
        self._next[writer] = shard.last + 1

    def _send_image(self, folder: Path, digest: str) -> None:
        # An image that is already there is sent again, because its new time keeps pruning away from it.
        if (path := folder / digest).exists():
            self._catalog.objects.put(f"images/{digest}", path)
        else:
            logger.error("The image %s is gone, and the rows that show it are published without it.", path)

    def _path(self, shard: Shard) -> Path:
        return self._folder / shard.name


def unpublished(folder: Path) -> Iterator[tuple[Shard, ShardFile]]:
    """Yield the shards that wait in the outboxes below another process's local folder."""
    for path in sorted(folder.glob(f"journal/**/{OUTBOX}/*{SUFFIX}")):
        with suppress(FileNotFoundError):
            yield Shard.named(path.name), _load(path)


def covered_in_outbox(outbox: Path, tombstone: Tombstone) -> set[str]:
    covered = (tombstone.in_shard(_load(path)) for path in outbox.glob(f"*{SUFFIX}"))
    return set[str]().union(*covered)


def purge_outbox(outbox: Path, tombstone: Tombstone) -> None:
    """Remove a tombstone's sessions from an outbox, which nothing may write or deliver meanwhile."""
    (outbox / _DRAFT).unlink(missing_ok=True)
    for path in list(outbox.glob(f"*{SUFFIX}")):
        file = _load(path)
        if not (covered := tombstone.in_shard(file)):
            continue
        if (content := file.without(covered)) is None:
            path.unlink()
        else:
            with atomic_write(path, outbox / _DRAFT) as draft:
                draft.write_bytes(content)
    sync(outbox)


def oldest_unpublished(folder: Path) -> float:
    """Return when the oldest shard in any outbox was written, or the present time if there is none."""
    times = [time.time()]
    for path in folder.glob(f"journal/*/{OUTBOX}/*{SUFFIX}"):
        with suppress(FileNotFoundError):
            times.append(path.stat().st_mtime)
    return min(times)


def _load(path: Path) -> ShardFile:
    return ShardFile(mapped(path), str(path))
