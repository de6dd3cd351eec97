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
from rolltap.store.catalog import Catalog, Cursor, abandoned, key_of, latest
from rolltap.store.outbox import unpublished
from rolltap.store.replay import journaled_sessions
from rolltap.store.rows import ROWS, to_table
from rolltap.store.shards import Shard, ShardFile
from rolltap.store.tables import Filters, join, matches, narrow, without

logger = logging.getLogger("rolltap")

Names = str | Iterable[str] | None
Steps = int | Iterable[int] | None

_POLL_SECONDS = 0.25
_S3_POLL_SECONDS = 1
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
    new shards have more. With `run_id`, what a training run sampled and then resumed from before is left out.
    """
    given = {"session_id": session_id, "group_id": group_id, "run_id": run_id, "step": step}
    filters = {column: _values(column, values) for column, values in given.items() if values is not None}
    catalog = Catalog.existing(store)
    if follow and include_open:
        raise SetupError("`follow` reads shards only, so that each row comes once. Leave out `include_open`.")
    if include_open and catalog.objects.remote:
        raise SetupError(f"The open sessions of {store} are with its gateways. Leave out `include_open`.")
    runs = filters["run_id"].to_pylist() if "run_id" in filters else []
    unwanted = abandoned(catalog.objects, runs) if runs else []
    if follow:
        return filter(len, (without(rows, unwanted) for rows in _follow(catalog, filters)))
    if include_open:
        return without(_with_open(Path(store), catalog, filters), unwanted)
    return without(join(_published(catalog, catalog.shards(_steps(filters)), filters, {})), unwanted)


def _values(column: str, values: Names | Steps) -> pa.Array:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    kinds, what = ((int, np.integer), "whole numbers from 0") if column == "step" else (str, "strings")
    for value in listed:
        if not isinstance(value, kinds) or (not isinstance(value, str) and not 0 <= int(value) < 2**63):
            raise SetupError(f"`{column}` takes {what}, unlike {value!r}.")
    return pa.array(listed, ROWS.field(column).type)


def _steps(filters: Filters) -> list[int] | None:
    return filters["step"].unique().to_pylist() if "step" in filters else None


def _published(catalog: Catalog, shards: list[Shard], filters: Filters, seen: Cursor) -> Iterator[pa.Table]:
    """The matching rows that come after `seen`, which is moved past them."""
    objects, mapped = catalog.objects, 0

    def load(shard: Shard) -> ShardFile | None:
        # A download is spared if a look at the names rules the shard out.
        named = objects.remote and filters.keys() - {"step"}
        if named and not matches(catalog.peek(shard).columns(filters), filters).any():
            return None
        if mapped >= _MAPPED_SHARDS:
            return ShardFile(pa.py_buffer(objects.get(key_of(shard))), catalog.where(shard))
        return catalog.load(shard)

    for shard, skip, file in catalog.walk(shards, load, seen):
        seen[shard.writer] = shard.last
        if file and (table := narrow(file.rows(skip), filters)):
            mapped += 1
            yield table


def _follow(catalog: Catalog, filters: Filters) -> Iterator[pa.Table]:
    steps = _steps(filters)
    # A listing can show a shard and miss an earlier one, so only what was there before it began is taken.
    heads = catalog.heads() if steps is not None and catalog.merged() else latest(catalog.shards())
    shards = [shard for shard in catalog.shards(steps) if shard.first <= heads.get(shard.writer, -1)]
    seen: Cursor = {}
    rows, down = join(_published(catalog, shards, filters, seen)), False
    while True:
        seen |= {writer: last for writer, last in heads.items() if last > seen.get(writer, -1)}
        if rows:
            yield rows
        else:
            time.sleep(_S3_POLL_SECONDS if catalog.objects.remote else _POLL_SECONDS)
        try:
            heads, moved = catalog.heads(), dict(seen)
            rows = join(_published(catalog, catalog.between(seen, heads), filters, moved))
            seen, down = moved, False
        except StoreUnavailable as error:
            if not down:
                logger.warning("Waiting for more rows: %s", error)
            heads, rows, down = {}, None, True


def _with_open(folder: Path, catalog: Catalog, filters: Filters) -> pa.Table:
    # In the order in which a session moves, so that one that moves meanwhile is seen twice, and not missed.
    journals = list(journaled_sessions(folder))
    waiting = list(unpublished(folder))
    seen: Cursor = {}
    published = join(_published(catalog, catalog.shards(_steps(filters)), filters, seen))
    late = (file.rows() for shard, file in waiting if shard.last > seen.get(shard.writer, 0))
    tables = [join([published, *(narrow(rows, filters) for rows in late)])]
    ids = tables[0]["session_id"]
    names = pa.array([session.id for _, sessions in journals for session in sessions], pa.string())
    finished = set(ids.filter(pc.is_in(ids, names)).to_pylist())
    for provenance, sessions in journals:
        unpublished_sessions = (session for session in sessions if session.id not in finished)
        tables.append(narrow(to_table(unpublished_sessions, provenance), filters))
    return join(tables)
