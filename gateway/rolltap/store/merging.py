"""`rolltap merge` joins each writer's consecutive small shards, while others read and write."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import starmap
from typing import NamedTuple

import pyarrow as pa

from rolltap.errors import SetupError
from rolltap.store.catalog import Catalog, key_of, steps_of
from rolltap.store.objects import DRAFTS, stale
from rolltap.store.reward_log import LateRewards
from rolltap.store.shards import Receipt, Shard, write_shard
from rolltap.store.upkeep_lock import upkeep_lock

# Merged shards stay small, because reading one step or session from S3 downloads whole shards.
MERGED_BYTES = 64 << 20
_DRAFT_SECONDS = 3600


class Piece(NamedTuple):
    """The part of a shard that earlier shards lack. It is the whole, unless two merges overlapped."""

    shard: Shard
    skip: int
    size: int


class MergeCounts(NamedTuple):
    replaced: int
    written: int


def merge(catalog: Catalog) -> MergeCounts:
    with upkeep_lock(catalog.objects) as confirm_lock:
        return _merge(catalog, confirm_lock)


def _merge(catalog: Catalog, confirm_lock: Callable[[], None]) -> MergeCounts:
    tidy(catalog)
    replaced = written = 0
    late = LateRewards(catalog.objects)
    late.refresh()
    for run in _runs(_pieces(catalog)):
        # A shard that is gone was pruned, or taken by another merge.
        with suppress(FileNotFoundError):
            if len(run) > 1:
                _replace(catalog, run, late, confirm_lock)
                replaced += len(run)
                written += 1
    return MergeCounts(replaced, written)


def tidy(catalog: Catalog) -> None:
    """Index the shards that were copied in, and complete what a killed merge began."""
    catalog.index_copied()
    drafts = [f"{DRAFTS}/{name}" for name in catalog.objects.names(DRAFTS)]
    catalog.objects.delete(stale(catalog.objects, drafts, _DRAFT_SECONDS))
    files = catalog.files()
    merged = catalog.merged()
    known = set(merged.shards() if merged else ())
    catalog.record(add=[shard for shard in files if shard.first < shard.last and shard not in known])
    if merged := catalog.merged():
        present = set(files)
        # Keep the old shards if someone has deleted their replacement, since no other copy is left.
        covered = (shard for shard in files if shard != (wider := merged.holding(shard)) and wider in present)
        catalog.objects.delete(map(key_of, covered))


def _pieces(catalog: Catalog) -> Iterator[Piece]:
    heads = catalog.heads()
    # Beyond its head, a writer may still be publishing.
    shards = [shard for shard in catalog.shards() if 0 < shard.last <= heads.get(shard.writer, 0)]
    return starmap(Piece, catalog.walk(shards, lambda shard: catalog.peek(shard).size))


def _runs(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    run: list[Piece] = []
    size = 0
    for piece in pieces:
        if run:
            last = run[-1].shard
            shard = piece.shard
            follows = shard.writer == last.writer and shard.first + piece.skip == last.last + 1
            # Overlapping shards are joined at any size, so that no row stays in two files.
            if not follows or (size + piece.size > MERGED_BYTES and not piece.skip):
                yield run
                run = []
                size = 0
        run.append(piece)
        size += piece.size
    yield run


def _replace(catalog: Catalog, run: list[Piece], late: LateRewards, confirm_lock: Callable[[], None]) -> None:
    shards = [piece.shard for piece in run]
    tables: list[pa.Table] = []
    parts: list[int] = []
    receipts: dict[tuple[str, float], Receipt] = {}
    for piece, file in zip(run, catalog.objects.map(catalog.load, shards), strict=True):
        shard = piece.shard
        skip = piece.skip if tables else 0
        if len(counts := file.parts()) != shard.last - shard.first + 1:
            raise SetupError(f"{catalog.where(shard)} was rewritten. Rename it, and it will be left alone.")
        tables.append(file.rows(skip))
        parts += counts[skip:]
        receipts |= {(receipt.summary.session_id, receipt.opened_at): receipt for receipt in file.receipts()}
    merged = Shard(shards[0].writer, shards[0].first, shards[-1].last)
    # The records stay in the log, where applying them again changes nothing. An earlier merge may have
    # given one of the tables a column for ratings.
    rows = late.apply(pa.concat_tables(tables, promote_options="default"))
    rewarded = [receipt.rewarded(late.of(receipt.summary.session_id)) for receipt in receipts.values()]
    sink = pa.BufferOutputStream()
    write_shard(sink, rows.schema, rows.combine_chunks().to_batches(), parts, rewarded)

    confirm_lock()
    # In this order, the rows can be found at every moment.
    catalog.objects.put(key_of(merged), sink.getvalue().to_pybytes())
    catalog.record(add=[merged])
    catalog.objects.delete(map(key_of, shards))
    for step in steps_of(rows):
        # One marker would lead to the new shard. The first and the last also lead to any that overlaps it.
        catalog.unmark(step, sorted(filter(merged.covers, catalog.marked(step)))[1:-1])
