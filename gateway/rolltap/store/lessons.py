"""Names what a learner has learned from, in a form that does not show whose conversation it was."""

import hashlib

import msgspec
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
    return hashlib.sha256(session_id.encode(errors="replace")).hexdigest()[:24]


def decode_lessons(line: bytes) -> list[Lesson]:
    """Decode a step's lessons. Earlier releases wrote pairs of a session's ID and its rewards."""
    try:
        return msgspec.json.decode(line, type=list[Lesson])
    except msgspec.ValidationError:
        pairs = msgspec.json.decode(line, type=list[tuple[str, tuple[float | None, ...]]])
        return [Lesson(session_digest(session_id), None, rewards) for session_id, rewards in pairs]
