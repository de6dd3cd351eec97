"""The routes that agents call."""

import logging
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from msgspec import structs
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from xxhash import xxh3_128

from rolltap.chat import ChatRequest, Message
from rolltap.protocols.base import Context, WireFormat
from rolltap.protocols.chat_completions import ChatCompletions
from rolltap.protocols.messages import Messages
from rolltap.protocols.quirks import is_claude_code, label_of
from rolltap.protocols.responses import Responses
from rolltap.server.app_keys import AppKeys
from rolltap.server.dispatcher import Caller, Dispatcher
from rolltap.server.forwarding import (
    IGNORED_HEADER,
    NOT_A_SESSION,
    REPLY_ID_HEADER,
    RESENT_HEADER,
    SESSION_HEADER,
    SESSION_ONLY_HEADER,
    held_elsewhere,
)
from rolltap.server.keys import Keys
from rolltap.server.other_models import OtherModels
from rolltap.server.recording import RECORD_HEADER, is_recorded
from rolltap.server.relay import Relay
from rolltap.sessions.records import UNTRAINED_LABELS
from rolltap.sessions.session import Node
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

_is_reply_id = re.compile(r"[0-9a-f]{24}").fullmatch
_CHAT, _MESSAGES, _RESPONSES = ChatCompletions(), Messages(), Responses()


def format_of(request: Request) -> WireFormat:
    """Return the format in which a request expects its errors, even if it matches no route."""
    anthropic = "anthropic-version" in request.headers or "/v1/messages" in request.scope["path"]
    return _MESSAGES if anthropic else _CHAT


class AgentRoutes:
    def __init__(self, dispatcher: Dispatcher, keys: Keys, other_models: OtherModels) -> None:
        self._other_models = other_models
        self._dispatcher = dispatcher
        self._keys = keys
        self._app_keys = AppKeys(dispatcher)
        self._started = int(time.time())
        self._warned: set[str] = set()
        self._warned_of_secret = False

    def routes(self, version: str) -> list[Route]:
        endpoints: list[tuple[str, str, Callable[[Request], Awaitable[Response]]]] = [
            ("POST", "/chat/completions", self._in_session(partial(self._complete, _CHAT))),
            ("POST", "/responses", self._in_session(partial(self._complete, _RESPONSES))),
            ("POST", "/messages", self._in_session(partial(self._complete, _MESSAGES))),
            ("POST", "/messages/count_tokens", self._in_session(self._count)),
            ("GET", "/models", self._models),
            ("GET", "/models/{model:path}", self._models),
        ]
        return [
            Route(prefix + version + path, endpoint, methods=[method])
            for method, path, endpoint in endpoints
            for prefix in ("", "/sessions/{key}")
        ]

    def _in_session(
        self, endpoint: Callable[[Request, str | None], Awaitable[Response]]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def located(request: Request) -> Response:
            path_key = request.path_params.get("key")
            session_id = self._keys.session_named(request, path_key)
            if session_id is None:
                if SESSION_ONLY_HEADER in request.headers:
                    return Response(status_code=NOT_A_SESSION)
                self._warn_of_secret(request, path_key)
            if response := await held_elsewhere(self._dispatcher, session_id, request):
                return response
            # A minted key is dead once its session has ended, and is refused before the body is read.
            if session_id is not None and self._dispatcher.config.admin_key is not None:
                self._dispatcher.registry.usable(session_id)
            return await endpoint(request, session_id)

        return located

    def _warn_of_secret(self, request: Request, path_key: str | None) -> None:
        if not self._warned_of_secret and self._keys.must_be_opened(request, path_key):
            self._warned_of_secret = True
            logger.warning(
                "An API key that could be a secret was ignored, so each of its conversations gets a session "
                "of its own. If it is meant as a session's name, open that first with POST /sessions, or "
                "call /sessions/NAME/v1."
            )

    async def _complete(self, wire: WireFormat, request: Request, session_id: str | None) -> Response:
        def recall(reply_id: str) -> list[Message] | None:
            nonlocal session_id
            if recalled := self._recall(request, session_id, reply_id):
                # With no key, the reply names the session.
                session_id, node = recalled
                return node.conversation()
            return None

        key = session_id
        body = await _body(request)
        received_at = time.perf_counter()
        session = None if session_id is None else self._dispatcher.registry.get(session_id)
        if passed_on := self._other_models.pass_on(session, request, body):
            return passed_on
        context = self._context(request, recall)
        chat, writer = wire.decode(body, context)
        if not is_recorded(request):
            chat = structs.replace(chat, is_recorded=False)
        caller = _caller(request, session_id, body, chat, received_at)
        self._other_models.require_one(session, chat.model, caller.label)
        if session_id == key:
            caller = await self._placed(request, caller, chat)
        listener = await self._dispatcher.call(caller, chat)
        call = listener.call
        ignored = context.ignored

        def headers() -> dict[str, str]:
            where = {SESSION_HEADER: call.session_id} if chat.is_recorded else {RECORD_HEADER: "false"}
            return where | self._report(ignored + call.ignored)

        return Relay(listener, wire, writer, headers, stream=chat.stream)

    async def _count(self, request: Request, session_id: str | None) -> Response:
        body = await _body(request)
        chat = _MESSAGES.decode_count(body, self._context(request, lambda _: None))
        caller = _caller(request, session_id, body, chat, time.perf_counter())
        caller = await self._placed(request, caller, structs.replace(chat, is_recorded=False))
        return JSONResponse({"input_tokens": await self._dispatcher.count(caller, chat)})

    async def _placed(self, request: Request, caller: Caller, chat: ChatRequest) -> Caller:
        """Take a call out of the session that its key names, if that key is an app's."""
        if caller.session_id is None or not self._keys.may_be_of_app(request):
            return caller
        # Claude Code names another user in each of its runs, and a judge or a simulated user may name itself.
        is_evidence = not is_claude_code(request.headers) and caller.label not in UNTRAINED_LABELS
        session_id = await self._app_keys.session_for(caller.session_id, chat, is_evidence=is_evidence)
        return caller if session_id else replace(caller, session_id=None)

    def _recall(self, request: Request, session_id: str | None, reply_id: str) -> tuple[str, Node] | None:
        registry = self._dispatcher.registry
        if session_id and self._keys.may_be_of_app(request) and self._app_keys.is_of_app(session_id):
            own = registry.recall(session_id, reply_id) if registry.get(session_id) else None
            return own or registry.recall(None, reply_id)
        return registry.recall(session_id, reply_id)

    async def _models(self, request: Request) -> Response:
        if self._keys.is_admin(request):
            return await self._listing(request, None)
        return await self._in_session(self._listing)(request)

    async def _listing(self, request: Request, session_id: str | None) -> Response:
        name = self._dispatcher.config.model
        model: Json = {"id": name, "object": "model", "created": self._started, "owned_by": "rolltap"}
        listing: Json = {"object": "list"}
        if format_of(request) is _MESSAGES:
            created = datetime.fromtimestamp(self._started, UTC).isoformat()
            model = {"id": name, "type": "model", "display_name": name, "created_at": created}
            listing = {"has_more": False, "first_id": name, "last_id": name}
        return JSONResponse(model if "model" in request.path_params else listing | {"data": [model]})

    def _context(self, request: Request, recall: Callable[[str], list[Message] | None]) -> Context:
        return Context(self._dispatcher.config.model, request.headers, self._dispatcher.takes_effort, recall)

    def _report(self, ignored: list[str]) -> dict[str, str]:
        """Report the ignored parameters: in a header each time, and in the log once."""
        for name in set(ignored) - self._warned:
            logger.warning("Agents are sending `%s`, which has no effect here. See docs/http.md.", name)
            self._warned.add(name)
        return {IGNORED_HEADER: ", ".join(dict.fromkeys(ignored))} if ignored else {}


async def _body(request: Request) -> bytes:
    """Read a request's body. Unlike `request.body()`, this does not keep it while the call runs."""
    return b"".join([part async for part in request.stream() if part])


def _caller(
    request: Request, session_id: str | None, body: bytes, chat: ChatRequest, received_at: float
) -> Caller:
    headers = request.headers
    idempotency_key = headers.get("idempotency-key", "")
    label = headers.get("x-rolltap-label", "")
    identity = xxh3_128(body)
    identity.update(f"\n{idempotency_key}\n{label}".encode())
    if not chat.is_recorded:
        identity.update(b"\nunrecorded")
    retried = headers.get("x-stainless-retry-count", "").strip("0 ").isdecimal()
    # Starlette reads headers as Latin-1, and clients send UTF-8.
    label = label.encode("latin-1").decode(errors="backslashreplace")
    return Caller(
        session_id,
        identity.digest(),
        may_be_retry=retried or bool(idempotency_key),
        label=label or label_of(headers, chat),
        match_by_call_id=is_claude_code(headers),
        received_at=received_at,
        reply_id=reply_id if _is_reply_id(reply_id := headers.get(REPLY_ID_HEADER, "")) else None,
        resent=RESENT_HEADER in headers,
    )
