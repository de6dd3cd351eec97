"""Divides a minibatch's rows among the ranks, and each rank's rows into micro-batches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from rolltap_trainers.local.prefixes import prefix_order, shared_length
from rolltap_trainers.rows import Row

# A micro-batch may be this many times its longest row, so that a prompt which fills it can be shared.
STRETCH = 1.25


@dataclass(frozen=True)
class Batching:
    max_tokens: int
    shares_prefixes: bool = False
    ranks: int = 1
    # A micro-batch of long rows may stretch beyond `max_tokens`, but never beyond this.
    max_stretched_tokens: float = 0
    # Ranks that hold shards take part in each other's passes, so all must make as many.
    is_lockstep: bool = True

    def shares(self, rows: list[Row]) -> list[list[list[Row]]]:
        """Return each rank's micro-batches. In lockstep, rows of no weight make up their number.

        A row's rank does not depend on the sizes, so a replica can lower its own.
        """
        by_length = sorted(rows, key=lambda row: len(row.token_ids))
        # Equal IDs may stand for different images, so a row with images shares nothing.
        plain = [row for row in by_length if row.images or not self.shares_prefixes]
        sharing = [row for row in rows if not row.images and self.shares_prefixes]
        shares = [
            [*self._padded(plain[rank :: self.ranks]), *self._packed(neighbours)]
            for rank, neighbours in enumerate(self._neighbours(sharing))
        ]
        if not self.is_lockstep:
            return shares
        passes = max(map(len, shares))
        return [share + [[replace(by_length[0], weight=0)]] * (passes - len(share)) for share in shares]

    def below(self, tokens: int) -> "Batching":
        """Return a batching that splits a micro-batch of this many tokens."""
        return replace(self, max_tokens=min(self.max_tokens, tokens // 2), max_stretched_tokens=0)

    def _padded(self, rows: list[Row]) -> Iterator[list[Row]]:
        """Yield batches of rows of similar length. A row with images, or a very long one, is alone."""
        yield from ([row] for row in rows if row.images)
        waiting = sorted((row for row in rows if not row.images), key=lambda row: -len(row.token_ids))
        while waiting:
            count = max(self.max_tokens // len(waiting[0].token_ids), 1)
            yield waiting[:count]
            del waiting[:count]

    def _neighbours(self, rows: list[Row]) -> list[list[Row]]:
        """Give each rank about the same work, and keep together the rows that begin alike."""
        rows = sorted(rows, key=prefix_order)
        costs = np.array(_costs(rows))
        owners = (costs.cumsum() - costs / 2) * self.ranks // costs.sum()
        return [[rows[index] for index in np.flatnonzero(owners == rank)] for rank in range(self.ranks)]

    def _packed(self, rows: list[Row]) -> Iterator[list[Row]]:
        """Yield batches of consecutive rows, counting once the tokens that they share."""
        batch: list[Row] = []
        tokens = longest = 0
        for row, cost in zip(rows, _costs(rows), strict=True):
            tokens += cost
            longest = max(longest, len(row.token_ids))
            # Only a row that is mostly shared is worth a stretch.
            stretched = min(STRETCH * longest, self.max_stretched_tokens) * (2 * cost < len(row.token_ids))
            if batch and tokens > max(self.max_tokens, stretched):
                yield batch
                batch, tokens, longest = [], len(row.token_ids), len(row.token_ids)
            batch.append(row)
        if batch:
            yield batch


def _costs(rows: list[Row]) -> list[int]:
    """Return the number of tokens that each row adds to the rows before it."""
    shared = [0, *(shared_length(*pair) for pair in pairwise(rows))]
    # A trained token is scored for each row that has it, even if it is shared.
    return [
        max(len(row.token_ids) - count, row.trained_tokens, 1)
        for row, count in zip(rows, shared, strict=False)
    ]
