"""Searches the messages and metadata of a store's sessions."""

import time
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.sessions.branches import branches
from rolltap.sessions.rewards import rewarded_metadata
from rolltap.sessions.session import Node, Session
from rolltap.store.shards import ShardFile
from rolltap.utils.json import Json
from rolltap.viewer.inventory import READ_SECONDS, Inventory

_SEARCHED_COLUMNS = ["messages", "metadata"]


class Matches(NamedTuple):
    # For each session that has the text, the rows with it in their messages. There are none for metadata.
    rows: dict[str, list[int]]
    # The share of shards searched so far, or None once that is all.
    searched: float | None


class _Hit(NamedTuple):
    """A hit is a shard's row that has the text in its messages, or else in this `metadata`."""

    session_id: str
    row: int
    metadata: Json | None


def containing(inventory: Inventory, text: str) -> Matches:
    """Search messages and metadata for a text, for a limited time. The next search goes on from there."""
    search = _Search(text)
    hits = inventory.search_results(text)
    deadline = time.monotonic() + 2 * READ_SECONDS
    unsearched = [shard for shard in inventory.shards if shard not in hits]
    while unsearched and time.monotonic() < deadline:
        shards = inventory.batch(unsearched)
        del unsearched[: len(shards)]
        read = dict(inventory.each(shards, ["session_id", "row", *_SEARCHED_COLUMNS], search.hits))
        hits.update({shard: read.get(shard, []) for shard in shards})

    rows: dict[str, list[int]] = {
        name: [] for name, notes in inventory.late.notes.items() if search.finds(notes)
    }
    for hit in (hit for shard_hits in hits.values() for hit in shard_hits):
        if hit.metadata is None:
            rows.setdefault(hit.session_id, []).append(hit.row)
        elif search.finds(_latest(inventory, hit.session_id, hit.metadata)):
            rows.setdefault(hit.session_id, [])
    for session in inventory.journaled():
        given = rewarded_metadata(session.spec.metadata or {}, session.rewards)
        metadata = given | (session.outcome.metadata or {})
        if (matching_rows := search.rows_of(session)) or search.finds(metadata):
            rows[session.id] = matching_rows
    return Matches(rows, 1 - len(unsearched) / len(inventory.shards) if unsearched else None)


def any_of(masks: list[pa.ChunkedArray]) -> pa.ChunkedArray:
    return reduce(pc.or_kleene, masks)


class _Search:
    def __init__(self, text: str) -> None:
        # The columns are JSON, and a call's arguments are JSON within that.
        escaped = _escaped(text)
        self._stored = {text, escaped, _escaped(escaped)}
        self._decoded = {text.casefold(), escaped.casefold()}

    def finds(self, value: object) -> bool:
        return any(variant in part.casefold() for part in _texts(value) for variant in self._decoded)

    def hits(self, file: ShardFile, rows: pa.Table) -> list[_Hit]:
        masks = [
            pc.match_substring(rows[name], variant, ignore_case=True)
            for name in _SEARCHED_COLUMNS
            for variant in self._stored
        ]
        hits = []
        # That search also matches the JSON's own keys, so decode each candidate to make sure.
        for row in (row for batch in rows.filter(any_of(masks)).to_batches(64) for row in batch.to_pylist()):
            if self.finds(list(map(_visible_parts, msgspec.json.decode(row["messages"] or "[]")))):
                hits.append(_Hit(row["session_id"], row["row"] or 0, None))
            elif self.finds(metadata := msgspec.json.decode(row["metadata"] or "{}")):
                hits.append(_Hit(row["session_id"], 0, metadata))
        return hits

    def rows_of(self, session: Session) -> list[int]:
        """Return the rows of a journaled session that have the text in their messages."""
        matching: set[Node] = set()
        # A turn comes after its parent, and its conversation includes the parent's.
        for node in session.nodes:
            parts = [_visible_parts(message.as_json()) for message in (*node.turn.messages, node.turn.reply)]
            if node.parent in matching or self.finds(parts):
                matching.add(node)
        ends = [branch.nodes[-1] for branch in branches(session)] if matching else []
        return [row for row, end in enumerate(ends) if end in matching]


def _latest(inventory: Inventory, session_id: str, metadata: Json) -> Json:
    record = inventory.late.rewards.of(session_id)
    return rewarded_metadata(metadata, record) if record else metadata


def _escaped(text: str) -> str:
    return msgspec.json.encode(text).decode()[1:-1]


def _visible_parts(message: Json) -> list[object]:
    """Return what a reader sees of a message, without its role, types or IDs."""
    content = message["content"]
    parts = [content] if isinstance(content, str) else [part.get("text") for part in content]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return [*parts, message.get("reasoning_content"), message.get("name"), *calls]


def _texts(value: object) -> Iterator[str]:
    """Yield the values in some JSON as text, without its keys."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
