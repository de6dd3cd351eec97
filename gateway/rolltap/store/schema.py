"""The shard format. Later releases may add columns, and change nothing else."""

from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from rolltap.chat import Json
from rolltap.errors import SetupError

FORMAT_VERSION = 1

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
    ]
)


class Provenance(NamedTuple):
    """What the token IDs in a file mean. It is kept in the file's schema metadata."""

    model: str
    tokenizer_digest: str
    template_digest: str

    def stamp(self, schema: pa.Schema) -> pa.Schema:
        return schema.with_metadata({"format_version": str(FORMAT_VERSION), **self._asdict()})

    def same_tokens(self, other: "Provenance") -> bool:
        return (self.tokenizer_digest, self.template_digest) == (
            other.tokenizer_digest,
            other.template_digest,
        )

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
    """Rows are compared only under one key. It starts with the run and the split, which groups never mix."""
    alone = row["session_id"] if row["group_id"] is None else None
    return row["run_id"], row["split"] or "train", row["group_id"], alone
