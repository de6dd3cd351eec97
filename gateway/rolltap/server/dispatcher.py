"""Starts, joins and settles the calls that an engine answers."""

import asyncio
import logging
import time
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from msgspec import structs

from rolltap.chat import ChatRequest
from rolltap.config import GatewayConfig
from rolltap.engines.base import Engine
from rolltap.engines.sampler import Sampler
from rolltap.errors import (
    GatewayStopping,
    InvalidRequest,
    LimitReached,
    Overloaded,
    RolltapError,
    SessionClosed,
    UnsupportedParameter,
)
from rolltap.protocols.template_defaults import TemplateDefaults
from rolltap.server.backend import Backend
from rolltap.server.calls import Call, Listener, LiveSession
from rolltap.server.recording import UNRECORDED_ROLLOUT
from rolltap.server.releases import ServedReleases
from rolltap.server.stalls import Silence, end_once_counted, is_stall, time_one_token
from rolltap.server.turn import TurnRunner
from rolltap.sessions.ids import Slot
from rolltap.sessions.lost_time import EXCUSING_SHARE, has_timed_out
from rolltap.sessions.matching import Match, find_parent
from rolltap.sessions.records import (
    ENGINE_STALLED,
    MAIN_LABEL,
    SIDE_LABEL,
    CallError,
    Delivery,
    Outcome,
    SessionSummary,
)
from rolltap.sessions.session import Node, Session
from rolltap.store.releases import version_number
from rolltap.store.rows import Provenance
from rolltap.templates.template import Template
from rolltap.utils.json import Json
from rolltap.utils.logs import current_session
from rolltap.vision.requests import Images

logger = logging.getLogger("rolltap")

MAX_CALLS_PER_SESSION = 256
# A silence of a usual length is looked into if it took more than this share of its session's life.
_STALL_SHARE = 0.5


@dataclass(frozen=True, slots=True)
class Caller:
    # None if the key names no session.
    session_id: str | None
    # A digest that is equal for a request and its retries.
    request: bytes
    may_be_retry: bool
    label: str | None
    # The client rewrites the arguments of the tool calls that it replays, so match them by ID.
    match_by_call_id: bool
    # When the request's body had arrived, by `time.perf_counter`.
    received_at: float
    # A router chooses the reply's ID, and sets `resent` if it had to send the request again.
    reply_id: str | None = None
    resent: bool = False

    @property
    def retry_of(self) -> bytes | str | None:
        """The request digest or reply ID of the call that this one may be a retry of."""
        if self.may_be_retry:
            return self.request
        return self.reply_id if self.resent else None

    def earlier_answer(self, session: LiveSession) -> list[Node]:
        if self.may_be_retry:
            return session.replayable(self.request)
        if self.retry_of is None:
            return []
        return [
            node
            for node in session.nodes
            if (node.turn.reply_id, node.turn.request) == (self.reply_id, self.request)
        ]

    def place(self, session: Session, request: ChatRequest) -> Match:
        return find_parent(session, request.messages, request.inputs, by_call_id=self.match_by_call_id)


class Dispatcher(Backend):
    """The backend that samples its replies from an engine."""

    def __init__(
        self,
        config: GatewayConfig,
        template: Template,
        engine: Engine,
        slot: Slot,
        releases: ServedReleases | None = None,
        *,
        for_run: bool = False,
    ) -> None:
        self._releases = releases
        self.template = template
        self._defaults = TemplateDefaults(template, config.template_defaults)
        self.sampler = Sampler(engine, config)
        provenance = Provenance(config.model, template.vocabulary.digest, template.digest)
        super().__init__(config, provenance, self.sampler.clock.now, slot, for_run)
        self._images = Images(template, self.store.path, config)
        self._turns = TurnRunner(
            template, self.sampler, self.registry, self._images, self.metrics, config, releases
        )
        self._running: dict[tuple[str | None, bytes], list[Call]] = {}
        self._call_count = 0
        # The sessions of the running calls that are not recorded.
        self._unrecorded: dict[str, LiveSession] = {}
        self._slot = slot
        # Whether the gateway is stopping, and has stopped waiting for running calls.
        self._drained = False
        # By session, the checks of whether a call's silence was the engine's fault.
        self._stall_checks: dict[asyncio.Task[None], str] = {}
        self.metrics.gauge("running_calls", "Calls in flight.", lambda: self._call_count)

    async def watch_engine(self) -> None:
        await asyncio.gather(
            self.sampler.report_setup(), *([self._releases.keep_up()] if self._releases else [])
        )

    async def readiness(self) -> Json:
        limits = await self.sampler.check()
        engine = limits.engine
        names = {"engine_model": engine.model, "engine_version": engine.version, "mismatch": engine.mismatch}
        if self._releases:
            await self._releases.check(engine.mismatch)
            names["release"] = self._releases.live_name
        return {"max_context": limits.window} | {name: value for name, value in names.items() if value}

    def paused_seconds(self) -> float:
        return self.sampler.clock.paused_seconds()

    def images_in_use(self) -> set[str]:
        return self._images.in_use()

    async def call(self, caller: Caller, request: ChatRequest) -> Listener:
        users = await self.store.hashed(request.users) if request.users and request.is_recorded else ()
        request = await self._admit(request)
        with ExitStack() as held:
            held.callback(self._images.release, request)
            return self._start(caller, request, users, held)

    def _start(
        self, caller: Caller, request: ChatRequest, users: tuple[str, ...], held: ExitStack
    ) -> Listener:
        """Start or join a call. One that starts takes over `held`, and closes it when it ends."""
        if running := self._joinable(caller):
            return running.listen()
        if self._drained:
            raise GatewayStopping

        if not request.is_recorded:
            session = self._stand_in(caller, request)
        elif caller.session_id is None:
            session = self.registry.unnamed(request, caller.retry_of, users)
        else:
            session = self.registry.named(caller.session_id)
        session.add_users(users)
        session.requests += 1
        session.lost_time.note_call(caller.request)
        reply_id = caller.reply_id or self._slot.new_reply_id()
        call = Call(
            reply_id, session.id, caller.request, partial(self._on_disconnect, session), caller.received_at
        )
        if nodes := caller.earlier_answer(session):
            first = nodes[0].turn
            call.id = first.reply_id or call.id
            call.prompt_tokens = nodes[0].length - first.sampled_count
            self._turns.deliver(call, request, nodes, streamed=False)
            self._note_delivery(session, call, delivered=True)
            self.registry.touch(session)
            return call.listen()

        match = caller.place(session, request)
        call.label = caller.label or (match.parent.turn.label if match.parent else MAIN_LABEL)
        call.users = users
        call.choices, call.sampled_before = request.n, session.sampled_tokens
        self._supersede(session, call)
        self._check_room(session, call)
        if match.parent:
            match.parent.continuations += 1
        current_session.set(session.id)
        key = (caller.session_id, caller.request)
        call.task = asyncio.create_task(self._turns.run(session, call, request, match))
        call.task.add_done_callback(partial(self._settle, session, call, key, match.parent))
        if not session.is_recorded:
            self._unrecorded[session.id] = session
            held.callback(self._unrecorded.pop, session.id)
        until_done = held.pop_all()
        call.task.add_done_callback(lambda _: until_done.close())
        session.calls.append(call)
        self._call_count += 1
        self._running.setdefault(key, []).append(call)
        return call.listen()

    async def finish(self, session_id: str, outcome: Outcome) -> SessionSummary:
        if session := self.registry.get(session_id):
            for call in session.calls:
                if call.listeners:
                    self._note_stall(
                        session, call, EXCUSING_SHARE if has_timed_out(outcome) else _STALL_SHARE
                    )
                if call.progress.next_chunk:
                    end_once_counted(call, partial(call.fail, SessionClosed(session_id)))
        if checks := [check for check, name in self._stall_checks.items() if name == session_id]:
            await asyncio.wait(checks)
        return await super().finish(session_id, outcome)

    async def count(self, caller: Caller, request: ChatRequest) -> int:
        """Count the tokens of the prompt that this request would have, without opening a session."""
        request = await self._admit(structs.replace(request, is_recorded=False))
        try:
            session = self.registry.existing(caller.session_id, request)
            match = caller.place(session, request) if session else Match(None, 0)
            return await self._turns.count(session, request, match)
        finally:
            self._images.release(request)

    def takes_effort(self, effort: str) -> bool:
        try:
            self.template.admit(ChatRequest([], reasoning_effort=effort))
        except UnsupportedParameter:
            return False
        return True

    def fail_running_calls(self) -> None:
        self._drained = True
        for call in self._calls():
            session = self.registry.get(call.session_id) or self._unrecorded.get(call.session_id)
            if call.state == "running" and session:
                self._fail(session, call, GatewayStopping())

    async def close(self) -> None:
        """Abort the calls that are still running, and end `maintain`."""
        self.fail_running_calls()
        await asyncio.gather(*(call.task for call in self._calls() if call.task), return_exceptions=True)
        await asyncio.gather(*self._stall_checks)
        await self.sampler.engine.aclose()
        await super().close()

    async def _token_seconds(self) -> float | None:
        return await time_one_token(self.sampler)

    async def _admit(self, request: ChatRequest) -> ChatRequest:
        return await self._turns.resolve(self._defaults.fill(self.template.admit(request)))

    def _stand_in(self, caller: Caller, request: ChatRequest) -> LiveSession:
        """Return a session for a call that is not recorded, with its conversation's settings and version."""
        existing = self.registry.existing(caller.session_id, request)
        own = self.registry.get(existing.id) if existing else None
        if own and (own.spec.is_rollout or own.spec.turn_budget or own.spec.token_budget):
            raise InvalidRequest(UNRECORDED_ROLLOUT)
        session = self.registry.unrecorded(own)
        if own:
            session.release = own.release
            self.registry.touch(own)
        # Nobody can rate the reply, so it gains nothing from a candidate.
        if session.release is None and self._releases:
            session.release = version_number(self._releases.live_name)
        return session

    def _calls(self) -> list[Call]:
        return [call for calls in self._running.values() for call in calls]

    def _joinable(self, caller: Caller) -> Call | None:
        alike = self._running.get((caller.session_id, caller.request), ()) if caller.retry_of else ()
        calls = [
            call
            for call in reversed(alike)
            if call.state in ("running", "answered") and (caller.may_be_retry or call.id == caller.reply_id)
        ]
        # Among identical calls, the one whose client has disconnected is the one being retried.
        return max(calls, key=lambda call: not call.listeners, default=None)

    def _check_room(self, session: LiveSession, call: Call) -> None:
        if len(session.calls) >= MAX_CALLS_PER_SESSION:
            raise Overloaded(
                f"This session has {MAX_CALLS_PER_SESSION} calls running. Retry when one has ended."
            )
        if self._call_count >= self.config.max_calls:
            error = Overloaded(f"{self._call_count:,} calls are running. Retry, or raise --max-calls.")
            self.metrics.failures.labels(error.code).inc()
            # Overload is not this agent's fault, so it is recorded as an outage.
            if session.journaled:
                self._note_outage(session, call, error.code, time.time())
            self.registry.touch(session)
            raise error

    def _settle(
        self,
        session: LiveSession,
        call: Call,
        key: tuple[str | None, bytes],
        parent: Node | None,
        task: asyncio.Task[None],
    ) -> None:
        session.calls.remove(call)
        self._call_count -= 1
        self._running[key].remove(call)
        if not self._running[key]:
            del self._running[key]
        if parent:
            parent.continuations -= 1
        error = None if task.cancelled() else task.exception()
        if call.state == "running":
            self._fail(session, call, error or GatewayStopping())
        if call.state == "answered" and call.disconnected:
            self._note_delivery(session, call, delivered=False)
        if self._releases:
            self._releases.note_call(session, is_answered=call.state == "answered" and not call.disconnected)
        if call.state == "abandoned" and call.streamed_tokens:
            session.charge_budget(call)
        # An identical call may have been answered meanwhile. A retry of this one must not get that reply.
        if call.state != "answered" and not self._running.get(key):
            self._supersede(session, call)
        self.registry.touch(session)

    def _fail(self, session: LiveSession, call: Call, error: BaseException) -> None:
        if not isinstance(error, RolltapError):
            logger.error("A call failed", exc_info=error)
            error = RolltapError(
                f"The gateway failed on this call ({type(error).__name__}). Its log has more."
            )
        elif error.status >= 500:
            logger.warning("A call failed: %s", error)
        self.metrics.failures.labels(error.code).inc()
        if call.listeners and error.status >= 500:
            self._note_outage(session, call, error.code, time.time())
        elif call.listeners and isinstance(error, LimitReached) and session.journaled:
            self.note(session, CallError(session.id, "truncated", error.code, time.time()))
        call.fail(error)

    def _on_disconnect(self, session: LiveSession, call: Call) -> None:
        if call.state == "answered":
            self._note_delivery(session, call, delivered=False)
        elif call.state == "running":
            self._note_stall(session, call)
            call.grace = asyncio.get_running_loop().call_later(
                self.config.disconnect_grace, end_once_counted, call, call.abandon
            )

    def _note_stall(self, session: LiveSession, call: Call, share: float = _STALL_SHARE) -> None:
        """Look for an outage if the engine was silent when the call was abandoned or its session finished."""
        if call.state != "running" or call.waiting_since is None:
            return
        silence = self.sampler.clock.now() - call.waiting_since
        is_unusual = is_stall(silence, self._turns.longest_wait)
        if is_unusual or silence > (time.time() - session.opened.at) * share:
            evidence = Silence(call, silence, session.tokens_beside(call))
            check = asyncio.create_task(self._check_stall(session, call, evidence, not is_unusual))
            self._stall_checks[check] = session.id
            check.add_done_callback(self._stall_checks.pop)

    async def _check_stall(
        self, session: LiveSession, call: Call, silence: Silence, only_if_failed: bool
    ) -> None:
        """Record an outage if the engine is to blame for a silence, and the agent has had no reply since."""
        if await silence.is_outage(self.sampler, self._turns.longest_wait) and not any(
            node.delivered and node.turn.started_at >= call.started_at for node in session.nodes
        ):
            # A reply that came late is kept for a retry, so the agent may yet get past the stall.
            only_if_failed = only_if_failed or call.state == "answered"
            self._note_outage(session, call, ENGINE_STALLED, call.started_at, only_if_failed=only_if_failed)

    def _note_outage(
        self, session: LiveSession, call: Call, cause: str, failed_at: float, *, only_if_failed: bool = False
    ) -> None:
        # A first call that fails opens no session, unless an outage must be held against a named one.
        if session.journaled or not session.opened.anonymous:
            only_if_failed = only_if_failed or call.label == SIDE_LABEL
            error = CallError(
                session.id, "excluded", cause, failed_at, only_if_failed, label=call.label or None
            )
            self.note(session, error)
            if call.label != SIDE_LABEL:
                session.lost_time.note_failure(call.request, call.started_at, cause)

    def _supersede(self, session: LiveSession, call: Call) -> None:
        """Journal that an earlier answer to the same request is not this call's."""
        if nodes := session.answers.get(call.request):
            first = nodes[0]
            self.note(session, Delivery(session.id, [first.turn.index], first.delivered, superseded=True))

    def _note_delivery(self, session: LiveSession, call: Call, *, delivered: bool) -> None:
        nodes = [session.nodes[index] for index in call.turns]
        if changed := [
            node.turn.index for node in nodes if node.delivered != delivered and not node.continuations
        ]:
            self.note(session, Delivery(session.id, changed, delivered))
