"""Where a row parts from the earlier rows of its session, and what that costs."""

from collections.abc import Sequence
from itertools import compress, count
from operator import ne
from typing import NamedTuple

import msgspec
import numpy as np

from rolltap.chat import Json

_CONTEXT, _SHOWN = 20, 80


class Explanation(NamedTuple):
    reason: str
    # The earlier row that this one is most like.
    other_row: int
    # The first token and message that differ. The message is None if only the tokens do.
    token: int
    message: int | None
    # The text around the difference: in the other row, and in this one.
    before: str
    after: str
    # The tokens that a trainer reads for this row without training on them.
    cost: int


def explain(row: Json, earlier_rows: Sequence[Json]) -> Explanation:
    """Rows are as in a shard. Their token lists may be arrays."""
    token, other = max(
        ((_shared(row["token_ids"], other["token_ids"]), other) for other in earlier_rows),
        key=lambda pair: pair[0],
    )
    ours, theirs = (list(map(_as_text, msgspec.json.decode(one["messages"]))) for one in (row, other))
    message = None if ours == theirs else _shared(ours, theirs)
    if row["fork"] == "tools_changed":
        message, texts = None, [other["tools"], row["tools"]]
    else:
        texts = ["".join(one[message : message + 1]) if message is not None else "" for one in (theirs, ours)]
    start = max(_shared(*texts) - _CONTEXT, 0)
    before, after = ("…" * bool(start) + text[start : start + _SHOWN] for text in texts)
    cost = len(row["token_ids"]) - int(np.count_nonzero(row["loss_mask"]))
    return Explanation(row["fork"], other["row"], token, message, before, after, cost)


def _shared(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of their common start."""
    return next(compress(count(), map(ne, a, b)), min(len(a), len(b)))


def _as_text(message: Json) -> str:
    """A message without its call IDs, which are never the reason for a fork."""
    calls = [
        f"{call['function']['name']}({call['function']['arguments']})"
        for call in message.get("tool_calls", ())
    ]
    content = message["content"] if isinstance(message["content"], str) else str(message["content"])
    return " ".join(filter(None, [f"{message['role']}:", message.get("reasoning_content"), content, *calls]))
