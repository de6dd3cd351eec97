"""Checks what must hold of one session's rows, whatever the model."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from rolltap.sampling import LOGPROB_FLOOR
from rolltap.store.rows import checksum
from rolltap.utils.json import Json

# An engine's rounding can put a certain token's logprob just above zero.
_ROUNDING = 1e-3


class Fault(NamedTuple):
    kind: str
    where: str
    detail: str


def session_faults(rows: list[Json]) -> Iterator[Fault]:
    where = f"session {rows[0]['session_id']}"
    count = rows[0]["rows"]
    numbers = [row["row"] for row in rows]
    if len(set(numbers)) < len(numbers):
        yield Fault("duplicate", where, "a row is in the store twice")
    elif sorted(numbers) != list(range(max(count, 1))):
        yield Fault("missing row", where, f"it should have {count} rows, and has the rows {numbers}")
    faults = [
        Fault(kind, f"{where}, row {row['row']}", detail) for row in rows for kind, detail in _row_faults(row)
    ]
    yield from faults
    if not faults:
        yield from (Fault("not trained once", where, detail) for detail in _miscounted(rows))


def _row_faults(row: Json) -> Iterator[tuple[str, str]]:
    ids, mask, logprobs = row["token_ids"], row["loss_mask"], row["logprobs"]
    if not len(ids) == len(mask) == len(logprobs):
        yield "length", f"it has {len(ids)} tokens, {len(mask)} mask entries and {len(logprobs)} logprobs"
        return
    if row.get("checksum") not in (None, checksum(ids, mask, logprobs)):
        yield "checksum", "its tokens, mask or logprobs have changed since they were written"
    if (position := _first(ids < 0)) is not None:
        yield "token", f"position {position} holds {ids[position]}"
    if (ratings := row.get("ratings")) and len(ratings) != len(row["turns"]):
        yield "ratings", f"it has {len(ratings)} ratings for {len(row['turns'])} turns"
    if not len(ids):
        # A provider's conversation has no tokens.
        return
    edges = [0, *(turn[edge] for turn in row["turns"] for edge in ("start", "end"))]
    if edges != sorted(edges) or edges[-1] != len(ids) or 0 in edges[1:]:
        yield "turns", f"its turns lie at {edges[1:]}, in {len(ids)} tokens"
        return
    expected, sampled, versioned = (np.zeros(len(ids), np.uint8) for _ in range(3))
    for turn in row["turns"]:
        span = slice(turn["start"], turn["end"])
        sampled[span] = 1
        expected[span] = mask[span].any() and turn["finish_reason"] != "abandoned"
    if (position := _first(mask != expected)) is not None:
        yield "mask", f"position {position} has {mask[position]}, which does not fit the turns"
    possible = (logprobs > LOGPROB_FLOOR) & (logprobs <= _ROUNDING)
    if (position := _first(~possible | ((mask == 0) & (logprobs != 0)))) is not None:
        yield "logprob", f"position {position} has {logprobs[position]:g} under a mask of {mask[position]}"
    for span in row["versions"]:
        versioned[span["start"] : span["end"]] += 1
    if (position := _first(versioned != sampled)) is not None:
        yield "versions", f"position {position} has {versioned[position]} policy versions"
    routed = row.get("routed_experts")
    if routed is not None and len(routed) % max(len(ids) - 1, 1):
        yield "experts", f"its {len(routed)} routing entries do not fit {len(ids)} tokens"


def _miscounted(rows: list[Json]) -> Iterator[str]:
    """Describe each turn that is not trained exactly once among the rows that share it."""
    trained: Counter[tuple[object, ...]] = Counter()
    for row in (row for row in rows if len(row["token_ids"])):
        for turn in row["turns"]:
            if turn["finish_reason"] != "abandoned":
                start, end = turn["start"], turn["end"]
                tokens = xxh3_64_intdigest(row["token_ids"][:end]) if len(rows) > 1 else 0
                trained[start, end, tokens, turn["started_at"], turn["seconds"]] += int(
                    row["loss_mask"][start]
                )
    for (start, end, *_), count in trained.items():
        if count != 1:
            yield f"the tokens from {start} to {end} are trained {count} times"


def _first(wrong: np.ndarray) -> int | None:
    return int(wrong.argmax()) if wrong.any() else None
