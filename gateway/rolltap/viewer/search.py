"""Finds text in sessions' messages and metadata. A large store is searched over several questions."""

import time
from functools import lru_cache, reduce

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.sessions.session import Session
from rolltap.store.shards import Shard, ShardFile
from rolltap.viewer.inventory import PATIENCE_SECONDS, Inventory

_COLUMNS = ["messages", "metadata"]


def containing(inventory: Inventory, text: str) -> tuple[list[str], float | None]:
    """The sessions found so far, and the share of the shards that has been searched, unless that is all."""
    # The columns are JSON, and a call's arguments are JSON within that.
    once = _escaped(text)
    spellings = {text, once, _escaped(once)}

    def matches(column: pa.ChunkedArray) -> pa.ChunkedArray:
        return _any([pc.match_substring(column, spelling, ignore_case=True) for spelling in spellings])

    def search(file: ShardFile, rows: pa.Table) -> list[str]:
        found = _any([matches(rows[name]) for name in _COLUMNS])
        names: list[str] = rows["session_id"].filter(found).to_pylist()
        return names

    results, deadline = _results(inventory, text), time.monotonic() + 2 * PATIENCE_SECONDS
    left = [shard for shard in inventory.shards if shard not in results]
    while left and time.monotonic() < deadline:
        some = inventory.batch(left)
        del left[: len(some)]
        results.update({shard: [] for shard in some})
        results.update(inventory.each(some, ["session_id", *_COLUMNS], search))
    sessions = inventory.journaled()
    live = matches(pa.chunked_array([list(map(_text_of, sessions))], pa.large_string())).to_pylist()
    names = [session.id for session, found in zip(sessions, live, strict=True) if found]
    names += [name for found in results.values() for name in found]
    return names, 1 - len(left) / len(inventory.shards) if left else None


@lru_cache(4)
def _results(inventory: Inventory, text: str) -> dict[Shard, list[str]]:
    """Where a search keeps what it has found. Shards never change, so none is searched twice."""
    return {}


def _any(masks: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    return reduce(pc.or_kleene, masks)


def _escaped(text: str) -> str:
    return msgspec.json.encode(text).decode()[1:-1]


def _text_of(session: Session) -> str:
    turns = [node.turn for node in session.nodes]
    messages = [message.as_json() for turn in turns for message in (*turn.messages, turn.reply)]
    return msgspec.json.encode([messages, session.spec.metadata, session.outcome.metadata]).decode()
