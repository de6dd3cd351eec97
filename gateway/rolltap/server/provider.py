"""Makes a provider the gateway's backend. Its sessions have messages and rewards, and no tokens."""

import logging
import re
import time
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import msgspec
from msgspec import structs
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from rolltap.chat import Message
from rolltap.config import GatewayConfig
from rolltap.errors import ContextOverflow, Forbidden, InvalidRequest, SessionNotFound, StoreUnavailable
from rolltap.protocols.base import decode_json, model_in
from rolltap.protocols.exchanges import PATHS, Exchange, Exchanges
from rolltap.protocols.faults import Fault
from rolltap.protocols.parameters import users_in
from rolltap.protocols.quirks import declared_label, is_claude_code, label_of
from rolltap.protocols.relayed import text_of
from rolltap.sampling import Sampling
from rolltap.server.backend import Backend
from rolltap.server.calls import LiveSession
from rolltap.server.keys import Keys
from rolltap.server.other_models import OtherModels, outage_of, unrecorded
from rolltap.server.recording import UNRECORDED_ROLLOUT, is_recorded
from rolltap.server.stalls import is_stall
from rolltap.server.upstream import Answer, PassedOn, Provider, Upstream
from rolltap.sessions.ids import Slot
from rolltap.sessions.matching import find_parent
from rolltap.sessions.records import (
    MAIN_LABEL,
    SIDE_LABEL,
    UNRECORDED_CALLS,
    CallError,
    Outcome,
    Recorded,
    Rewarded,
    RewardRecord,
    SessionSummary,
    Turn,
)
from rolltap.sessions.rewards import reply_named
from rolltap.store.rows import NO_TOKENIZER, Provenance
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

_BODY = msgspec.json.Decoder(Json)
# The provider's key also opens its files, batches and fine-tunes, which are no business of an agent's.
_TOOL_PATHS = re.compile(r"embeddings|moderations|rerank|(?:audio|images)/\w+")
_LOOK_UP_PATHS = re.compile(r"messages/count_tokens|models(?:/\w[\w.:-]*)*")


@dataclass(eq=False)
class _Call:
    session: LiveSession
    request: Request
    path: str
    body: Json
    label: str | None
    # This is equal for a request and its retries.
    digest: int
    # The body that is sent to the provider.
    sent: Json = field(default_factory=dict)
    users: tuple[str, ...] = ()
    started_at: float = field(default_factory=time.time)


class ProviderBackend(Backend):
    def __init__(
        self, config: GatewayConfig, provider: Provider, slot: Slot, *, for_run: bool = False
    ) -> None:
        provenance = Provenance(config.model, NO_TOKENIZER, NO_TOKENIZER)
        super().__init__(config, provenance, time.monotonic, slot, for_run)
        self.upstream = Upstream(provider)
        # An entry goes with its session, whether that is finished, discarded or left to expire.
        self._exchanges: WeakKeyDictionary[LiveSession, Exchanges] = WeakKeyDictionary()
        self._running: set[_Call] = set()
        self._longest_wait = 0.0
        # OpenAI's reasoning models take only the newer name, and many other servers only the older.
        self._limit_name = "max_tokens"
        self._warned = False

    async def call(
        self, session: LiveSession, request: Request, path: str, body: bytes, label: str | None
    ) -> Response:
        """Ask the named model, with the session's sampling parameters, and record its reply."""
        call = _Call(session, request, path, decode_json(body, _BODY), label, hash(body))
        if users := users_in(call.body):
            call.users = await self.store.hashed(users)
            session.add_users(call.users)
        session.requests += 1
        session.lost_time.note_call(call.digest)
        self._running.add(call)
        return PassedOn(self.upstream, request, path, self._sent(call), partial(self._settle, call))

    async def finish(self, session_id: str, outcome: Outcome) -> SessionSummary:
        for call in self._running:
            if call.session.id == session_id:
                self._note_stall(call)
        return await super().finish(session_id, outcome)

    async def close(self) -> None:
        await self.upstream.aclose()
        await super().close()

    def _sent(self, call: _Call) -> bytes:
        overrides = (call.session.spec.sampling_overrides or Sampling()).given()
        body = call.body | {"model": self.config.model}
        is_chat = call.path == "chat/completions"
        names = {"responses": ["max_output_tokens"], "messages": ["max_tokens"]}.get(
            call.path, ["max_tokens", "max_completion_tokens"]
        )
        limits = [*(body.pop(name, None) for name in names), overrides.pop("max_tokens", None)]
        if token_limits := [limit for limit in limits if isinstance(limit, int)]:
            uses_newer = is_chat and "max_completion_tokens" in call.body
            body[names[-1] if uses_newer or not is_chat else self._limit_name] = min(token_limits)
        call.sent = body | overrides
        return msgspec.json.encode(call.sent)

    def _settle(self, call: _Call, answer: Answer | None) -> bytes | None:
        fault = answer.fault if answer else None
        has_older_name = call.path == "chat/completions" and "max_tokens" in call.sent
        wants_newer_name = fault and fault.param == "max_tokens" and "max_completion_tokens" in fault.message
        if has_older_name and wants_newer_name:
            self._limit_name = "max_completion_tokens"
            return self._sent(call)
        self._running.discard(call)
        if answer is None:
            self._note_stall(call)
        elif fault:
            self._note_fault(call, fault)
        elif self.registry.is_open(call.session):
            self._longest_wait = max(self._longest_wait, time.time() - call.started_at)
            self._record(call, answer.body)
        return None

    def _note_stall(self, call: _Call) -> None:
        if is_stall(silence := time.time() - call.started_at, self._longest_wait):
            self._note_fault(call, Fault("outage", f"nothing for {silence:.0f} s."))

    def _note_fault(self, call: _Call, fault: Fault) -> None:
        session = call.session
        if fault.kind == "overflow":
            self.note(session, CallError(session.id, "truncated", ContextOverflow.code, time.time()))
        # A refusal of the conversation is the policy's doing only if the policy has written a part of it.
        elif fault.cause or not session.nodes:
            error = structs.replace(outage_of(session, fault), label=call.label)
            self.note(session, structs.replace(error, only_if_failed=call.label == SIDE_LABEL))
            if fault.kind == "outage" and call.label != SIDE_LABEL:
                session.lost_time.note_failure(call.digest, call.started_at, error.cause)

    def _record(self, call: _Call, answer: bytes) -> None:
        session = call.session
        try:
            self.registry.record(session, Recorded(session.id, [self._turn(call, answer)], call.users))
        except StoreUnavailable as error:
            self.note(session, CallError(session.id, "excluded", error.code, time.time(), final=True))

    def _turn(self, call: _Call, answer: bytes) -> Turn:
        """Return a call's turn. If the call fits no conversation, a side turn keeps the reply's text."""
        session = call.session
        exchanges = self._exchanges.setdefault(session, Exchanges())
        try:
            return _turn_of(call, exchanges.read(f"/{call.path}", call.sent, answer))
        except InvalidRequest as error:
            if not self._warned:
                self._warned = True
                logger.warning("A call to the provider is not in its rollout's conversation. %s", error)
        count = float((session.rewards.metrics or {}).get(UNRECORDED_CALLS, 0)) + 1
        record = RewardRecord(session.id, time.time(), metrics={UNRECORDED_CALLS: count})
        self.note(session, Rewarded(session.id, record))
        session.clear_errors(call.label or MAIN_LABEL, call.started_at)
        # Scoring looks in the replies for a reward that the model wrote.
        return _side_turn(call, Message("assistant", text_of(answer)))


class ProviderRoutes:
    """Serves the routes that agents call, when a provider answers them."""

    def __init__(self, backend: ProviderBackend, keys: Keys, other_models: OtherModels) -> None:
        self._backend = backend
        self._keys = keys
        self._other_models = other_models

    def routes(self, version: str) -> list[Route]:
        return [
            Route(f"{prefix}{version}/{{path:path}}", self._pass_on, methods=["GET", "POST"])
            for prefix in ("", "/sessions/{key}")
        ]

    async def _pass_on(self, request: Request) -> Response:
        session_id = self._keys.session_named(request, request.path_params.get("key")) or ""
        session = self._backend.registry.usable(session_id)
        if session is None:
            raise SessionNotFound(session_id)
        path = request.path_params["path"].removeprefix("v1/")
        body = await request.body()
        upstream = self._backend.upstream
        if _LOOK_UP_PATHS.fullmatch(path):
            return PassedOn(upstream, request, path, body, lambda answer: None)
        if _TOOL_PATHS.fullmatch(path):
            return unrecorded(session, upstream, request, path, body)
        if request.method != "POST" or f"/{path}" not in PATHS:
            raise Forbidden(
                f"A rollout's key does not open the provider's {path!r:.80}. Use a key of your own."
            )
        if passed_on := self._other_models.pass_on(session, request, body):
            return passed_on
        label = request.headers.get("x-rolltap-label") or declared_label(request.headers)
        # Finding the name takes a pass over the body, and only these sessions must keep to one model.
        if session.spec.policy_names == []:
            self._other_models.require_one(session, model_in(body), label)
        if not is_recorded(request):
            raise InvalidRequest(UNRECORDED_ROLLOUT)
        return await self._backend.call(session, request, path, body, label)


def _side_turn(call: _Call, reply: Message) -> Turn:
    """Return a turn that holds a reply, with no request and no tokens."""
    return structs.replace(
        Turn.of_reply(reply),
        index=len(call.session.nodes),
        finish_reason="tool_calls" if reply.tool_calls else "stop",
        started_at=call.started_at,
        seconds=time.time() - call.started_at,
    )


def _turn_of(call: _Call, exchange: Exchange) -> Turn:
    headers = call.request.headers
    chat = exchange.request
    match = find_parent(call.session, chat.messages, chat.inputs, by_call_id=is_claude_code(headers))
    parent = match.parent.turn if match.parent else None
    turn = _side_turn(call, exchange.reply)
    return structs.replace(
        turn,
        parent=parent.index if parent else None,
        inputs=None if parent else chat.inputs,
        messages=chat.messages[match.start :],
        label=call.label or label_of(headers, chat) or (parent.label if parent else MAIN_LABEL),
        standalone=parent is None,
        finish_reason="length" if exchange.truncated else turn.finish_reason,
        reply_id=reply_named(exchange.reply_id) or exchange.reply_id,
    )
