"""Lays rows out as one sequence, in which each prefix that they share appears once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rolltap_trainers.rows import Row


class Branch(NamedTuple):
    """A branch holds the tokens of a row that come after what it shares with earlier rows."""

    length: int
    # The shared tokens, in order. Each pair is an earlier branch's index, and a count of its first tokens.
    context: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class PrefixTree:
    """A prefix tree holds several rows as branches, which lie end to end with no padding."""

    branches: list[Branch]
    token_ids: NDArray[np.int32]
    # Each token's position in its own rows.
    positions: NDArray[np.int64]
    # For each row, in the order given, the index in `token_ids` of each of its tokens.
    paths: list[NDArray[np.int64]]

    @classmethod
    def of(cls, rows: Sequence[Row]) -> Self:
        branches: list[Branch] = []
        token_ids, positions, paths = [], [], {}
        previous: Row | None = None
        path = owners = np.empty(0, np.int64)
        size = 0
        for index, row in sorted(enumerate(rows), key=lambda pair: prefix_order(pair[1])):
            shared = shared_length(previous, row) if previous else 0
            length = len(row.token_ids) - shared
            if length:
                earlier, counts = np.unique(owners[:shared], return_counts=True)
                owners = np.concatenate([owners[:shared], np.full(length, len(branches))])
                path = np.concatenate([path[:shared], np.arange(size, size + length)])
                branches.append(Branch(length, tuple(zip(earlier.tolist(), counts.tolist(), strict=True))))
                token_ids.append(row.token_ids[shared:])
                positions.append(np.arange(shared, shared + length))
                size += length
            paths[index], previous = path, row
        in_order = [paths[index] for index in range(len(rows))]
        return cls(branches, np.concatenate(token_ids), np.concatenate(positions), in_order)


def prefix_order(row: Row) -> bytes:
    """Return a sort key, by which a row shares no more with any earlier row than with the one before it."""
    return row.token_ids.astype(">i4").tobytes()


def shared_length(first: Row, second: Row) -> int:
    """Count the tokens with which both rows begin."""
    length = min(len(first.token_ids), len(second.token_ids))
    differences = np.flatnonzero(first.token_ids[:length] != second.token_ids[:length])
    return int(differences[0]) if differences.size else length
