"""Names what a learner has learned from, in a form that does not show whose conversation it was."""

import hashlib
import secrets
from collections.abc import Collection, Iterable

import msgspec
from msgspec import Struct

from rolltap.store.objects import Objects

_FORGOTTEN = "forgetting/sessions"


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


def note_forgotten(objects: Objects, session_ids: Collection[str]) -> None:
    """Tell a follower that it must not release weights that have learned from these sessions."""
    digests = sorted(map(session_digest, session_ids))
    objects.put(f"{_FORGOTTEN}/{secrets.token_hex(8)}.json", msgspec.json.encode(digests))


class ForgottenSessions:
    """Follows the digests of the sessions that have been forgotten."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._read: set[str] = set()
        self._digests: set[str] = set()

    def include(self, lessons: Iterable[Lesson]) -> bool:
        for name in set(self._objects.names(_FORGOTTEN)) - self._read:
            self._digests.update(
                msgspec.json.decode(self._objects.get(f"{_FORGOTTEN}/{name}"), type=list[str])
            )
            self._read.add(name)
        return any(lesson.session in self._digests for lesson in lessons)
