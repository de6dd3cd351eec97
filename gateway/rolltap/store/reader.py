"""`rolltap.read`: a store's rows as one memory-mapped table."""

import logging
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.errors import SetupError, StoreUnavailable
from rolltap.store.catalog import Catalog, Cursor, key_of, latest
from rolltap.store.outbox import unpublished
from rolltap.store.replay import journaled_sessions
from rolltap.store.rows import to_batch
from rolltap.store.schema import ROWS
from rolltap.store.shards import Shard, ShardFile

logger = logging.getLogger("rolltap")

Names = str | Iterable[str] | None
Steps = int | Iterable[int] | None
Filters = dict[str, pa.Array]

_POLL_SECONDS = 0.25
_S3_POLL_SECONDS = 1
# About the heap that one more chunk of a table takes.
_CHUNK_BYTES = 8192
# Linux gives a process 65,530 mappings, and its allocator needs some.
_MAPPED_SHARDS = 30_000


@overload
def read(
    store: str | Path,
    *,
    session_id: Names = None,
    group_id: Names = None,
    run_id: Names = None,
    step: Steps = None,
    include_open: bool = False,
    follow: Literal[False] = False,
) -> pa.Table: ...
@overload
def read(
    store: str | Path,
    *,
    session_id: Names = None,
    group_id: Names = None,
    run_id: Names = None,
    step: Steps = None,
    follow: Literal[True],
) -> Iterator[pa.Table]: ...
def read(
    store: str | Path,
    *,
    session_id: Names = None,
    group_id: Names = None,
    run_id: Names = None,
    step: Steps = None,
    include_open: bool = False,
    follow: bool = False,
) -> pa.Table | Iterator[pa.Table]:
    """Read the rows of a store, which is a folder or an s3:// URL. Each filter takes one value or several.

    With `step`, only the shards of those steps are opened. `include_open` adds the sessions that are not
    published yet. `follow` returns an endless iterator instead: a table of the rows so far, then one whenever
    new shards have more.
    """
    given = {"session_id": session_id, "group_id": group_id, "run_id": run_id, "step": step}
    filters = {column: _values(column, values) for column, values in given.items() if values is not None}
    catalog = Catalog.existing(store)
    if follow and include_open:
        raise SetupError("`follow` reads shards only, so that each row comes once. Leave out `include_open`.")
    if include_open and catalog.objects.remote:
        raise SetupError(f"The open sessions of {store} are with its gateways. Leave out `include_open`.")
    if follow:
        return _follow(catalog, filters)
    if include_open:
        return _combine(_with_open(Path(store), catalog, filters))
    return _combine(_published(catalog, catalog.shards(_steps(filters)), filters, {}))


def _values(column: str, values: Names | Steps) -> pa.Array:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    kinds, what = ((int, np.integer), "whole numbers from 0") if column == "step" else (str, "strings")
    for value in listed:
        if not isinstance(value, kinds) or (not isinstance(value, str) and not 0 <= int(value) < 2**63):
            raise SetupError(f"`{column}` takes {what}, unlike {value!r}.")
    return pa.array(listed, ROWS.field(column).type)


def _steps(filters: Filters) -> list[int] | None:
    return filters["step"].unique().to_pylist() if "step" in filters else None


def _published(catalog: Catalog, shards: list[Shard], filters: Filters, seen: Cursor) -> list[pa.Table]:
    """The matching rows that come after `seen`, which is moved past them."""
    objects = catalog.objects
    tables: list[pa.Table] = []

    def load(shard: Shard) -> ShardFile | None:
        # A download is spared if a look at the names rules the shard out.
        named = objects.remote and filters.keys() - {"step"}
        if named and not _matches(catalog.peek(shard).columns(filters), filters).any():
            return None
        if len(tables) >= _MAPPED_SHARDS:
            return ShardFile(pa.py_buffer(objects.get(key_of(shard))), catalog.where(shard))
        return catalog.load(shard)

    for shard, skip, file in catalog.walk(shards, load, seen):
        seen[shard.writer] = shard.last
        if file and (table := _narrow(file.rows(skip), filters)):
            tables.append(table)
    return tables


def _follow(catalog: Catalog, filters: Filters) -> Iterator[pa.Table]:
    steps = _steps(filters)
    # A listing can show a shard and miss an earlier one, so only what was there before it began is taken.
    heads = catalog.heads() if steps is not None and catalog.merged() else latest(catalog.shards())
    shards = [shard for shard in catalog.shards(steps) if shard.first <= heads.get(shard.writer, -1)]
    seen: Cursor = {}
    tables = _published(catalog, shards, filters, seen)
    down = False
    while True:
        seen |= {writer: last for writer, last in heads.items() if last > seen.get(writer, -1)}
        if tables:
            yield _combine(tables)
        else:
            time.sleep(_S3_POLL_SECONDS if catalog.objects.remote else _POLL_SECONDS)
        try:
            heads, moved = catalog.heads(), dict(seen)
            tables = _published(catalog, catalog.between(seen, heads), filters, moved)
            seen, down = moved, False
        except StoreUnavailable as error:
            if not down:
                logger.warning("Waiting for more rows: %s", error)
            heads, tables, down = {}, [], True


def _with_open(folder: Path, catalog: Catalog, filters: Filters) -> list[pa.Table]:
    # In the order in which a session moves, so that one that moves meanwhile is seen twice, and not missed.
    journals = list(journaled_sessions(folder))
    waiting = list(unpublished(folder))
    seen: Cursor = {}
    tables = _published(catalog, catalog.shards(_steps(filters)), filters, seen)
    tables += [
        _narrow(file.rows(), filters) for shard, file in waiting if shard.last > seen.get(shard.writer, 0)
    ]
    names = pa.array([session.id for _, sessions in journals for session in sessions], pa.string())
    ids = pa.chunked_array([chunk for table in tables for chunk in table["session_id"].chunks], pa.string())
    finished = set(ids.filter(pc.is_in(ids, names)).to_pylist())
    for provenance, sessions in journals:
        batch = to_batch(session for session in sessions if session.id not in finished)
        tables.append(_narrow(pa.Table.from_batches([batch], provenance.stamp(ROWS)), filters))
    return tables


def _matches(table: pa.Table, filters: Filters) -> np.ndarray:
    wanted = np.ones(table.num_rows, bool)
    for column, values in filters.items():
        wanted &= pc.is_in(table[column], values).to_numpy()
    return wanted


def _narrow(table: pa.Table, filters: Filters) -> pa.Table:
    """The matching rows: as slices of the mapped file, unless a copy would take less heap."""
    if not filters or (wanted := _matches(table, filters)).all():
        return table
    runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2)
    if table.get_total_buffer_size() * wanted.mean() <= len(runs) * _CHUNK_BYTES:
        return table.filter(wanted)
    return pa.concat_tables([table.slice(start, end - start) for start, end in runs.tolist()])


def _combine(tables: list[pa.Table]) -> pa.Table:
    tables = [table for table in tables if table.num_rows]
    if not tables:
        return ROWS.empty_table()
    # Only what holds for every row is kept, so a mix of tokenizers cannot pass for one.
    shared = set(tables[0].schema.metadata.items())
    for table in tables:
        shared.intersection_update(table.schema.metadata.items())
    return pa.concat_tables(tables, promote_options="default").replace_schema_metadata(dict(sorted(shared)))
