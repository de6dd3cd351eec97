"""Defines the rows of a shard, and turns sessions into rows. Later releases only add columns."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, chain, islice, starmap
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64

from rolltap.errors import SetupError
from rolltap.sessions.branches import Branch, branches
from rolltap.sessions.records import MAIN_LABEL
from rolltap.sessions.rewards import rewarded_metadata, rewarded_row
from rolltap.sessions.session import Session
from rolltap.utils.json import Json

FORMAT_VERSION = 1
# This stands for both digests in a provider's conversations, which have no tokens.
NO_TOKENIZER = "none"

_TIMESTAMP = pa.timestamp("us", tz="UTC")
_SPAN = [("start", pa.int32()), ("end", pa.int32())]
_TURN = pa.struct(
    [
        *_SPAN,
        ("finish_reason", pa.string()),
        ("sampling", pa.string()),
        ("logprob_mode", pa.string()),
        ("started_at", _TIMESTAMP),
        ("seconds", pa.float64()),
    ]
)
# `replies` has one entry for each entry of `turns`.
_REPLY = pa.struct(
    [
        ("id", pa.string()),
        ("number", pa.int32()),
        ("parent", pa.int32()),
        ("message", pa.int32()),
        ("reward", pa.float64()),
    ]
)
# `sizes` and `logprobs` have an entry for each token of the row. A size of 0 means that it has no mask.
_MASKS = pa.struct(
    [
        ("ids", pa.large_list(pa.int32())),
        ("sizes", pa.list_(pa.int32())),
        ("logprobs", pa.list_(pa.float32())),
    ]
)

ROWS = pa.schema(
    [
        ("session_id", pa.string()),
        ("group_id", pa.string()),
        ("run_id", pa.string()),
        ("task_id", pa.string()),
        ("split", pa.string()),
        ("attempt", pa.int32()),
        ("step", pa.int64()),
        ("row", pa.int32()),
        ("rows", pa.int32()),
        ("token_ids", pa.list_(pa.int32())),
        ("loss_mask", pa.list_(pa.uint8())),
        ("logprobs", pa.list_(pa.float32())),
        ("reward", pa.float64()),
        ("status", pa.string()),
        ("cause", pa.string()),
        ("finished_at", _TIMESTAMP),
        ("label", pa.string()),
        ("fork", pa.string()),
        ("turns", pa.list_(_TURN)),
        ("versions", pa.list_(pa.struct([*_SPAN, ("version", pa.string())]))),
        ("messages", pa.string()),
        ("tools", pa.string()),
        ("metadata", pa.string()),
        ("routed_experts", pa.large_list(pa.int16())),
        ("images", pa.list_(pa.struct([("digest", pa.string()), *_SPAN]))),
        ("processor", pa.string()),
        ("checksum", pa.uint64()),
        ("replies", pa.list_(_REPLY)),
        ("outcome_reward", pa.float64()),
        ("sampling_masks", _MASKS),
        ("ratings", pa.list_(pa.float64())),
        ("chat_template_kwargs", pa.string()),
    ]
)
# Rows repeat what their session holds once, so this bounds the memory that building them takes.
BATCH_BYTES = 16 << 20


class Provenance(NamedTuple):
    """Names the model, tokenizer and template behind a file's token IDs, in its schema metadata."""

    model: str
    tokenizer_digest: str
    template_digest: str

    def stamp(self, schema: pa.Schema) -> pa.Schema:
        return schema.with_metadata({"format_version": str(FORMAT_VERSION), **self._asdict()})

    def same_tokens(self, other: "Provenance") -> bool:
        """Return whether the two differ in nothing but the model's name."""
        return self._replace(model=other.model) == other

    @classmethod
    def of(cls, schema: pa.Schema, path: Path) -> "Provenance":
        metadata = {key.decode(): value.decode() for key, value in (schema.metadata or {}).items()}
        version = metadata.get("format_version", "")
        if version.isdecimal() and int(version) > FORMAT_VERSION:
            raise SetupError(
                f"{path} has format version {version}, and this release of Rolltap reads up to "
                f"{FORMAT_VERSION}. Upgrade Rolltap."
            )
        if not version.isdecimal() or not metadata.keys() >= set(cls._fields):
            raise SetupError(f"{path} was not written by Rolltap. Move it out of the store.")
        return cls(*(metadata[name] for name in cls._fields))


def group_key(row: Json) -> tuple[object, ...]:
    """Return the key under which a row is compared with others.

    The key starts with the run and the split, which groups never mix.
    """
    alone = row["session_id"] if row["group_id"] is None else None
    return row["run_id"], row["split"] or "train", row["group_id"], alone


def has_turn_rewards(table: pa.Table) -> bool:
    if "replies" not in table.column_names:
        return False
    rewards = pc.struct_field(pc.list_flatten(table["replies"]), "reward")
    return bool(rewards.null_count < len(rewards))


def has_ratings(table: pa.Table) -> bool:
    return "ratings" in table.column_names and bool(table["ratings"].null_count < table.num_rows)


def trained_turns(table: pa.Table) -> list[list[bool]]:
    """Say for each turn of each row whether the row trains it. A provider's turns, with no tokens, count."""
    rows = []
    for batch in table.select(["turns", "loss_mask"]).to_batches():
        masks, turns = batch["loss_mask"], batch["turns"]
        counts = turns.value_lengths().to_numpy()
        starts, ends = (turns.flatten().field(edge).to_numpy() for edge in ("start", "end"))
        positions = np.repeat(masks.offsets.to_numpy()[:-1], counts) + starts
        trained = starts == ends
        trained[starts < ends] = masks.values.to_numpy()[positions[starts < ends]]
        flags = iter(trained.tolist())
        rows += [list(islice(flags, count)) for count in counts.tolist()]
    return rows


def checksum(token_ids: np.ndarray, loss_mask: np.ndarray, logprobs: np.ndarray) -> int:
    """Return a checksum of a row's token data, since Arrow files have none of their own."""
    digest = xxh3_64()
    for array in (token_ids, loss_mask, logprobs):
        digest.update(array.data)
    return digest.intdigest()


def to_batches(sessions: Iterable[Session]) -> Iterator[pa.RecordBatch]:
    """Return the sessions' rows as they stand now. Each batch is built only when it is asked for."""
    return _batched(chain.from_iterable([_rows(session) for session in sessions]))


def to_table(sessions: Iterable[Session], provenance: Provenance) -> pa.Table:
    return pa.Table.from_batches(to_batches(sessions), provenance.stamp(ROWS))


def _batched(rows: Iterable[Json]) -> Iterator[pa.RecordBatch]:
    batch: list[Json] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += _size(row)
        if size >= BATCH_BYTES:
            yield _batch(batch)
            batch = []
            size = 0
    if batch:
        yield _batch(batch)


def _batch(rows: list[Json]) -> pa.RecordBatch:
    # The routing is most of a row, so its turns' parts are copied once, straight into the column.
    routed = [row.pop("routed_experts", None) or [] for row in rows]
    batch = pa.RecordBatch.from_pylist(rows, schema=ROWS)
    if not any(routed):
        return batch
    column = pa.LargeListArray.from_arrays(
        [0, *accumulate(sum(map(len, parts)) for parts in routed)],
        np.concatenate([*chain.from_iterable(routed)], dtype=np.int16),
        mask=pa.array([not parts for parts in routed]),
    )
    return batch.set_column(ROWS.get_field_index("routed_experts"), ROWS.field("routed_experts"), column)


def _size(value: object) -> int:
    if isinstance(value, dict):
        return sum(map(_size, value.values()))
    if isinstance(value, list):
        return sum(map(_size, value))
    if isinstance(value, np.ndarray):
        # Routing that a turn holds in one byte takes two in its row.
        return value.size * max(value.itemsize, 2)
    return len(value) if isinstance(value, str) else 8


def _rows(session: Session) -> Iterator[Json]:
    spec = session.spec
    seal = session.seal
    row_branches = branches(session)
    shared = {
        "session_id": session.id,
        "group_id": spec.group_id,
        "run_id": spec.run_id,
        "task_id": spec.task_id,
        "split": spec.split,
        "attempt": spec.attempt,
        "step": spec.step,
        "rows": len(row_branches),
        "status": seal.status if seal else "open",
        "cause": seal.cause if seal else None,
        "finished_at": _microseconds(seal.at) if seal else None,
        "metadata": _json(_metadata(session)),
        "reward": None,
    }
    rewards = session.rewards

    def row(index: int, branch: Branch | None) -> Json:
        columns = shared | (_sequence(branch) if branch else _NO_SEQUENCE) | {"row": index}
        trained = [node in branch.trained or not node.turn.sampled for node in branch.nodes] if branch else []
        return columns | rewarded_row(columns, rewards, trained)

    return starmap(row, enumerate(row_branches or [None]))


def _metadata(session: Session) -> Json:
    final = session.outcome.metadata or {}
    metadata = rewarded_metadata(session.spec.metadata or {}, session.rewards) | final
    if session.rewards.metrics and isinstance(final.get("metrics"), dict):
        metadata["metrics"] = session.rewards.metrics | final["metrics"]
    return metadata


_NO_SEQUENCE: Json = {
    **{name: [] for name in ("token_ids", "loss_mask", "logprobs", "turns", "versions", "replies")},
    "label": MAIN_LABEL,
    "messages": "[]",
    "tools": "[]",
}


def _sequence(branch: Branch) -> Json:
    last = branch.nodes[-1]
    token_ids = np.frombuffer(b"".join(last.tokens()), "<i4")
    loss_mask = np.zeros(last.length, np.uint8)
    logprobs = np.zeros(last.length, np.float32)
    turns = []
    versions = []
    for node in branch.nodes:
        turn = node.turn
        start, end = node.length - turn.sampled_count, node.length
        if node in branch.trained:
            loss_mask[start:end] = 1
            logprobs[start:end] = np.frombuffer(turn.logprobs, "<f4")
        turns.append(
            {
                "start": start,
                "end": end,
                "finish_reason": turn.finish_reason if node.delivered else "abandoned",
                "sampling": turn.sampling,
                "logprob_mode": turn.logprob_mode,
                "started_at": _microseconds(turn.started_at),
                "seconds": turn.seconds,
            }
        )
        for span in turn.versions:
            versions.append({"start": start + span.start, "end": start + span.end, "version": span.version})
    routed = [node.turn.routing for node in branch.nodes]
    return {
        "routed_experts": routed if all(map(len, routed)) else None,
        "sampling_masks": _masks(branch),
        "images": [msgspec.structs.asdict(span) for span in last.images] or None,
        "processor": next((node.turn.processor for node in branch.nodes if node.turn.processor), None),
        "token_ids": token_ids,
        "checksum": checksum(token_ids, loss_mask, logprobs),
        "loss_mask": loss_mask,
        "logprobs": logprobs,
        "label": branch.label,
        "fork": branch.fork,
        "turns": turns,
        "replies": _replies(branch),
        "versions": versions,
        "messages": _json([message.as_json() for message in last.conversation()]),
        "tools": last.inputs.tools_json,
        "chat_template_kwargs": last.inputs.arguments_json if last.inputs.arguments else None,
    }


def _masks(branch: Branch) -> Json | None:
    """Return the sampling masks of the turns that the row trains."""
    masked = [(node, node.turn.masks) for node in branch.nodes if node.turn.masks and node in branch.trained]
    if not masked:
        return None
    sizes = np.zeros(branch.nodes[-1].length, np.int32)
    logprobs = np.zeros(len(sizes), np.float32)
    for node, masks in masked:
        tokens = slice(node.length - node.turn.sampled_count, node.length)
        sizes[tokens] = np.frombuffer(masks.sizes, "<i4")
        logprobs[tokens] = np.frombuffer(masks.logprobs, "<f4")
    ids = np.frombuffer(b"".join(masks.ids for _, masks in masked), "<i4")
    return {"ids": ids, "sizes": sizes, "logprobs": logprobs}


def _replies(branch: Branch) -> list[Json]:
    parent = branch.nodes[0].parent
    message = (parent.message_count() if parent else 0) - 1
    replies = []
    for turn in (node.turn for node in branch.nodes):
        message += len(turn.messages) + 1
        replies.append(
            {
                "id": turn.reply_id,
                "number": turn.index,
                "parent": turn.parent,
                "message": message,
                "reward": None,
            }
        )
    return replies


def _microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()
