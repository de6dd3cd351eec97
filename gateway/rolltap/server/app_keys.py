"""Tells an app's fixed key from a rollout's name, by the end users that its calls name.

names/keys/HASH in the journal folder holds digests of the first user that a key's calls named, or says that
the key is an app's. It is kept apart from the key's session, which may expire or be forgotten.
"""

import logging
from pathlib import Path

from xxhash import xxh3_128_hexdigest, xxh32_hexdigest

from rolltap.chat import ChatRequest
from rolltap.errors import StoreUnavailable
from rolltap.server.backend import Backend
from rolltap.sessions.ids import could_be_secret
from rolltap.sessions.matching import Conversations
from rolltap.sessions.records import Outcome, SessionSpec
from rolltap.sessions.session import Session
from rolltap.utils.files import atomic_write, make_folder

logger = logging.getLogger("rolltap")

_OF_APP = ["app"]
_NO_SETTINGS = SessionSpec()


class AppKeys:
    def __init__(self, backend: Backend) -> None:
        self._registry = backend.registry
        self._store = backend.store
        self._folder = backend.store.path / "names" / "keys"

    def is_of_app(self, key: str) -> bool:
        return not self._was_opened(key) and self._note(key) == _OF_APP

    async def session_for(self, key: str, request: ChatRequest, *, is_evidence: bool) -> str | None:
        """Return the session of a call with this key in a header, or None if it needs one of its own.

        Without `is_evidence`, the call's user is not taken for an end user.
        """
        if self._was_opened(key):
            return key
        users = await self._store.hashed(request.users) if request.users and request.is_recorded else ()
        # Nothing waits from here on, so two users' first calls cannot both be the key's first.
        note = self._note(key)
        session = self._registry.get(key)
        if note == _OF_APP:
            # The conversations that began before the key was known go on where they are.
            is_own = session and (not users or session.users.intersection(users))
            return key if session and is_own and _continues(session, request) else None
        if not users or not is_evidence:
            return key
        digests = [xxh32_hexdigest(f"{key} {user}".encode()) for user in users]
        if not note:
            # An ID that the gateway drew is a rollout's, although its session has no settings.
            if (session or not self._registry.knows(key)) and not could_be_secret(key):
                self._write(key, digests)
            return key
        if set(note).intersection(digests) or self._was_finished(key):
            return key
        if session and _continues(session, request):
            return key
        self._write(key, _OF_APP)
        logger.warning(
            "An API key has begun conversations for two users, so it is taken for an app's, and each of its "
            "conversations now gets a session of its own. If it is a rollout's name, open such sessions "
            "first with POST /sessions, or call /sessions/NAME/v1."
        )
        return None

    def _was_opened(self, key: str) -> bool:
        session = self._registry.get(key)
        return session is not None and session.spec != _NO_SETTINGS

    def _was_finished(self, key: str) -> bool:
        """Say whether somebody gave the key's session an outcome, and so knows it as a rollout."""
        receipt = self._store.receipt(key)
        return receipt is not None and receipt.outcome != Outcome()

    def _path(self, key: str) -> Path:
        return self._folder / xxh3_128_hexdigest(key.encode(errors="replace"))

    def _note(self, key: str) -> list[str]:
        try:
            return self._path(key).read_text("ascii", errors="replace").split()
        except FileNotFoundError:
            return []

    def _write(self, key: str, note: list[str]) -> None:
        try:
            make_folder(self._folder)
            with atomic_write(self._path(key), durable=note == _OF_APP) as draft:
                draft.write_text(" ".join(note), "ascii")
        except OSError as error:
            raise StoreUnavailable(f"Cannot write to {self._folder}: {error.strerror}.") from error


def _continues(session: Session, request: ChatRequest) -> bool:
    conversations = Conversations()
    conversations.add(session, session.nodes)
    return conversations.continued(request.messages, request.inputs) is not None
