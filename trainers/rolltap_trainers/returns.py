"""Each turn's discounted return."""

from collections import defaultdict
from statistics import mean
from typing import NamedTuple

from rolltap_trainers.rows import Row


class _Turn(NamedTuple):
    number: object
    parent: object
    reward: float | None


def turn_returns(rows: list[Row], discount: float) -> list[dict[int, float]]:
    """For each row, its trained turns' returns, by their positions in its `turns`.

    A return is the turn's reward, plus `discount` times the mean return of the turns that went on from it
    under its label. Where none did, it is the turn's reward plus the outcome's. A turn with no reward at or
    after it has no return.
    """
    following: dict[tuple[str, str, object], list[float | None]] = defaultdict(list)
    returns: list[dict[int, float]] = [{} for _ in rows]
    turns = [(index, at) for index, row in enumerate(rows) for at in row.trained_turns()]
    # A turn's number is above its parent's.
    turns.sort(key=lambda pair: _order(rows[pair[0]], pair[1]), reverse=True)
    for index, at in turns:
        row = rows[index]
        turn = _turn(row, at)
        later = row.outcome_reward
        if children := following.get((row.session_id, row.label, turn.number)):
            known = [value for value in children if value is not None]
            later = discount * mean(known) if known else None
        value = None
        if turn.reward is not None or later is not None:
            value = returns[index][at] = (turn.reward or 0.0) + (later or 0.0)
        following[row.session_id, row.label, turn.parent].append(value)
    return [dict(sorted(own.items())) for own in returns]


def _order(row: Row, at: int) -> int:
    number: int = row.replies[at]["number"] if row.replies else at
    return number


def _turn(row: Row, at: int) -> _Turn:
    if not row.replies:
        return _Turn((row.index, at), (row.index, at - 1), None)
    reply = row.replies[at]
    return _Turn(reply["number"], reply["parent"], reply["reward"])
