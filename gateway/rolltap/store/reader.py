"""`rolltap.read`: a store's rows as one memory-mapped table."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, overload

import pyarrow as pa
import pyarrow.compute as pc

from rolltap.errors import SetupError
from rolltap.sessions.records import Event
from rolltap.sessions.session import Session
from rolltap.store.index import discarded_sessions
from rolltap.store.journal import replay, segment_paths, writer_folders
from rolltap.store.rows import to_batch
from rolltap.store.schema import ROWS, Provenance
from rolltap.store.segments import read_segment, segment_provenance
from rolltap.store.shards import open_shard, shard_names

Names = str | Iterable[str] | None
_POLL_SECONDS = 0.25


@overload
def read(
    store: str | Path,
    *,
    session_id: Names = None,
    group_id: Names = None,
    run_id: Names = None,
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
    follow: Literal[True],
) -> Iterator[pa.Table]: ...
def read(
    store: str | Path,
    *,
    session_id: Names = None,
    group_id: Names = None,
    run_id: Names = None,
    include_open: bool = False,
    follow: bool = False,
) -> pa.Table | Iterator[pa.Table]:
    """Read a store's rows. Each filter takes one name or several.

    `include_open` adds the sessions that are not in a shard yet. `follow` returns an endless iterator
    instead: a table of the rows so far, then one whenever new shards have more.
    """
    path = Path(store)
    if not (path / "shards").is_dir():
        raise SetupError(f"{path} is not a Rolltap store: it has no shards folder. Give the --store folder.")
    given = {"session_id": session_id, "group_id": group_id, "run_id": run_id}
    filters = {
        column: pa.array([names] if isinstance(names, str) else list(names), pa.string())
        for column, names in given.items()
        if names is not None
    }
    if follow and include_open:
        raise SetupError("`follow` reads shards only, so that each row comes once. Leave out `include_open`.")
    if follow:
        return _follow(path, filters)
    # Journals first: a session published in between is then seen twice, and never missed.
    journals = [_read_journal(folder) for folder in writer_folders(path)] if include_open else []
    tables = _read_shards(path, shard_names(path))
    if journals:
        published = {name for table in tables for name in table["session_id"].to_pylist()}
        for provenance, events, discarded in filter(None, journals):
            ended = published | discarded
            sessions = replay(events, Session, lambda opened: opened.session_id in ended)  # noqa: B023
            tables.append(pa.Table.from_batches([to_batch(sessions.values())], provenance.stamp(ROWS)))
    return _combine(tables, filters)


def read_shards(store: Path, names: list[str], session_ids: list[str]) -> pa.Table:
    """Some sessions' rows, from the shards that are known to hold them."""
    return _combine(_read_shards(store, names), {"session_id": pa.array(session_ids, pa.string())})


def _follow(store: Path, filters: dict[str, pa.Array]) -> Iterator[pa.Table]:
    seen: set[str] = set()
    while True:
        names = [name for name in shard_names(store) if name not in seen]
        seen.update(names)
        if table := _combine(_read_shards(store, names), filters):
            yield table
        else:
            time.sleep(_POLL_SECONDS)


def _read_shards(store: Path, names: list[str]) -> list[pa.Table]:
    return [open_shard(store / "shards" / name).read_all() for name in names]


def _read_journal(folder: Path) -> tuple[Provenance, list[Event], set[str]] | None:
    provenance, events = None, []
    for path in segment_paths(folder):
        # A segment goes once all its sessions are in shards.
        with suppress(FileNotFoundError):
            provenance = segment_provenance(path)
            events += list(read_segment(path, live=True))
    return (provenance, events, discarded_sessions(folder)) if provenance else None


def _combine(tables: list[pa.Table], filters: dict[str, pa.Array]) -> pa.Table:
    for column, names in filters.items():
        tables = [table.filter(pc.is_in(table[column], names)) for table in tables]
    tables = [table for table in tables if table.num_rows]
    if not tables:
        return ROWS.empty_table()
    # Only what holds for every row is kept, so a mix of tokenizers cannot pass for one.
    shared = set.intersection(*(set(table.schema.metadata.items()) for table in tables))
    return pa.concat_tables(tables, promote_options="default").replace_schema_metadata(dict(sorted(shared)))
