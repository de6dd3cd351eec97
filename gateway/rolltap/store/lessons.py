"""Names what a learner has learned from, in a form that does not show whose conversation it was."""

import hashlib

from msgspec import Struct


class Lesson(Struct, frozen=True, array_like=True):
    """A lesson is one reply's rating, or one rollout's rewards, as they stood when they were learned from."""

    # The `session_digest` of the session's ID.
    session: str
    # The number of the rated turn, or None for the rewards of the whole rollout.
    turn: int | None
    # The rating, or else each row's reward without its ratings.
    rewards: tuple[float | None, ...]


def session_digest(session_id: str) -> str:
    return hashlib.sha256(session_id.encode()).hexdigest()[:24]
