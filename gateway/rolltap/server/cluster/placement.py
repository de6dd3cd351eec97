"""Works out which gateway a request belongs to."""

import itertools
import re
from collections.abc import Callable
from contextlib import suppress

import msgspec
from starlette.requests import Request

from rolltap.config import GatewayConfig
from rolltap.errors import InvalidRequest, StoreUnavailable, Unauthorized
from rolltap.protocols.base import decode_json
from rolltap.protocols.responses.items import reply_id_of
from rolltap.server.keys import Keys
from rolltap.sessions.ids import home_of, slot_of
from rolltap.sessions.rewards import reply_named

_AGENT_PATH = re.compile(r"(?:/sessions/([^/]+))?/v1/")
_SESSION_PATH = re.compile(r"/sessions/([^/]+)")


class _Opening(msgspec.Struct):
    session_id: str | None = None


class _Part(msgspec.Struct):
    text: str | None = None


class _Message(msgspec.Struct):
    role: str | None = None
    content: str | list[_Part] | None = None


class _Conversation(msgspec.Struct):
    """Holds the fields that the three APIs' requests have in common."""

    messages: list[msgspec.Raw] = []
    input: str | list[msgspec.Raw] | None = None
    previous_response_id: str | None = None


_OPENING = msgspec.json.Decoder(_Opening)
_CONVERSATION = msgspec.json.Decoder(_Conversation)
_MESSAGE = msgspec.json.Decoder(_Message)


class Placement:
    def __init__(
        self, count: int, config: GatewayConfig, is_session: Callable[[str], bool] | None = None
    ) -> None:
        """Place requests on `count` gateways.

        `is_session` needs a shared journal folder. Without it, any key is taken for a session's until its
        gateway says otherwise, and the first gateway has all the conversations with no key.
        """
        # Sessions that are not on their home gateway, because the number of gateways has changed.
        self.misrouted: dict[str, int] = {}
        self._count = count
        self._keys = Keys.of(config, is_session or (lambda _: True))
        self._knows_sessions = is_session is not None
        self._turns = itertools.cycle(range(count))

    def owner(self, request: Request, body: bytes | None = None) -> int | None:
        """Return the number of the gateway that owns a request.

        Returns None if any gateway can answer, or if only the body could tell and it is not given.
        """
        path = request.scope["path"]
        if agent := _AGENT_PATH.match(path):
            try:
                session_id = self._keys.session_named(request, agent[1])
            except (Unauthorized, StoreUnavailable):
                return None
            return self._conversation_owner(body) if session_id is None else self._session_owner(session_id)
        if session := _SESSION_PATH.match(path):
            reply_id = reply_named(session[1]) if path.endswith("/reward") else None
            return slot_of(reply_id, self._count) if reply_id else self._session_owner(session[1])
        if path.startswith("/ui"):
            # One gateway serves the viewer, or each would start a process to read the store.
            return 0
        if path == "/sessions" and body is not None:
            with suppress(InvalidRequest):
                name = decode_json(body or b"{}", _OPENING).session_id
                return next(self._turns) if name is None else self._session_owner(name)
        return None

    def is_guess(self, request: Request) -> bool:
        """Return whether `owner` takes a key for a session's that may be a secret, which names none."""
        agent = None if self._knows_sessions else _AGENT_PATH.match(request.scope["path"])
        return agent is not None and self._keys.must_be_opened(request, agent[1])

    def _session_owner(self, session_id: str) -> int:
        return self.misrouted.get(session_id, home_of(session_id, self._count))

    def _conversation_owner(self, body: bytes | None) -> int | None:
        if not self._knows_sessions:
            return 0
        if body is None:
            return None
        try:
            return slot_of(_conversation_key(body), self._count)
        except InvalidRequest:
            return None


def _conversation_key(body: bytes) -> str:
    """Return a key that routes a conversation's turns together: its first question, or a reply's ID."""
    conversation = decode_json(body, _CONVERSATION)
    if conversation.previous_response_id:
        return reply_id_of(conversation.previous_response_id)
    if isinstance(conversation.input, str):
        return conversation.input
    # A question comes early, and later items may be of any shape.
    for raw in (conversation.messages or conversation.input or [])[:20]:
        message = decode_json(raw, _MESSAGE)
        if message.role == "user" and isinstance(message.content, list):
            return "\n".join(part.text for part in message.content if part.text)
        if message.role == "user":
            return str(message.content or "")
    return ""
