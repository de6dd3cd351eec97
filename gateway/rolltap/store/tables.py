"""Filters and joins memory-mapped tables, using as little heap as it can."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.store.rows import ROWS

# For each column, the values that a row may have.
Filters = dict[str, pa.Array]

# Below these sizes, a copy takes less heap than pointing at the mapped data: of a row's columns, or of one.
_SLICE_BYTES = 2048
_CHUNK_BYTES = 1024
_CHUNKS_AT_ONCE = 128


def matches(table: pa.Table, filters: Filters) -> np.ndarray:
    wanted = np.ones(table.num_rows, bool)
    for column, values in filters.items():
        wanted &= pc.is_in(table[column], values).to_numpy()
    return wanted


def narrow(table: pa.Table, filters: Filters) -> pa.Table:
    """The matching rows: as slices, unless a copy would take less heap."""
    return _kept(table, matches(table, filters)) if filters else table


def without(table: pa.Table, session_ids: list[str]) -> pa.Table:
    return _kept(table, ~matches(table, {"session_id": pa.array(session_ids)})) if session_ids else table


def _kept(table: pa.Table, wanted: np.ndarray) -> pa.Table:
    if wanted.all():
        return table
    runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2)
    if table.get_total_buffer_size() * wanted.mean() <= len(runs) * _SLICE_BYTES:
        return table.filter(wanted)
    return pa.concat_tables([table.slice(start, end - start) for start, end in runs.tolist()])


def join(tables: Iterable[pa.Table]) -> pa.Table:
    done, pending, chunks = [], [], 0
    for table in filter(len, tables):
        pending.append(table)
        chunks += table.column(0).num_chunks
        if chunks >= _CHUNKS_AT_ONCE:
            done.append(_compact(_concat(pending)))
            pending, chunks = [], 0
    return _concat(done + pending) if done or pending else ROWS.empty_table()


def _compact(table: pa.Table) -> pa.Table:
    """Copy the columns whose pieces are smaller than what points at them."""
    columns = [
        column.combine_chunks() if column.nbytes < column.num_chunks * _CHUNK_BYTES else column
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _concat(tables: list[pa.Table]) -> pa.Table:
    # Only what holds for every row is kept, so a mix of tokenizers cannot pass for one.
    shared = set.intersection(*(set((table.schema.metadata or {}).items()) for table in tables))
    return pa.concat_tables(tables, promote_options="default").replace_schema_metadata(dict(sorted(shared)))
