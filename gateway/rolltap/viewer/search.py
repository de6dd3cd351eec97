"""Finds text in sessions' messages and metadata. A large store is searched over several questions."""

import time
from collections.abc import Iterator
from functools import lru_cache, reduce

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.sessions.session import Session
from rolltap.store.shards import Shard, ShardFile
from rolltap.utils.json import Json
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
        # That also finds the JSON's own keys, so what it finds is read to make sure.
        return [
            row["session_id"]
            for batch in rows.filter(found).to_batches(64)
            for row in batch.to_pylist()
            if says(*(msgspec.json.decode(row[name] or "null") for name in _COLUMNS))
        ]

    def says(messages: list[Json] | None, *metadata: object) -> bool:
        texts = _texts([*map(_said, messages or ()), *metadata])
        return any(spelling.casefold() in one.casefold() for one in texts for spelling in (text, once))

    results, deadline = _results(inventory, text), time.monotonic() + 2 * PATIENCE_SECONDS
    left = [shard for shard in inventory.shards if shard not in results]
    while left and time.monotonic() < deadline:
        some = inventory.batch(left)
        del left[: len(some)]
        results.update({shard: [] for shard in some})
        results.update(inventory.each(some, ["session_id", *_COLUMNS], search))
    names = [
        session.id
        for session in inventory.journaled()
        if says(_messages_of(session), session.spec.metadata, session.outcome.metadata)
    ]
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


def _messages_of(session: Session) -> list[Json]:
    turns = [node.turn for node in session.nodes]
    return [message.as_json() for turn in turns for message in (*turn.messages, turn.reply)]


def _said(message: Json) -> list[object]:
    """What a reader sees of a message: no role, type or ID."""
    content = message["content"]
    parts = [content] if isinstance(content, str) else [part.get("text") for part in content]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [*parts, message.get("reasoning_content"), message.get("name"), *calls]


def _texts(value: object) -> Iterator[str]:
    """The values in some JSON, without its keys."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
