"""Starts, joins and settles calls, and keeps the store moving in the background."""

import asyncio
import logging
import sqlite3
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from rolltap.chat import ChatRequest
from rolltap.engines.base import Engine
from rolltap.engines.sampler import Sampler
from rolltap.errors import LimitReached, Overloaded, RolltapError, StoreUnavailable, UnsupportedParameter
from rolltap.logs import current_session
from rolltap.service.calls import Call, Listener
from rolltap.service.live import LiveSession
from rolltap.service.metrics import Metrics
from rolltap.service.registry import Registry
from rolltap.service.turns import Turns
from rolltap.sessions.matching import Match, find_parent
from rolltap.sessions.records import Delivery, Setback
from rolltap.sessions.session import Node, Session
from rolltap.settings import Settings
from rolltap.slots import Slot
from rolltap.store.schema import Provenance
from rolltap.store.writer import StoreWriter
from rolltap.templates.template import Template

logger = logging.getLogger("rolltap")

_TICK_SECONDS = 1
_CALLS_A_SESSION = 256


@dataclass(frozen=True, slots=True)
class Caller:
    # None if the key names no session.
    session_id: str | None
    # Equal for a request and its retries.
    request: bytes
    may_be_retry: bool
    label: str | None
    # The client tidies the arguments of the calls that it replays, so they are known by their IDs.
    tidies_calls: bool
    # By `time.perf_counter`, once its body was in.
    received_at: float

    def place(self, session: Session, request: ChatRequest) -> Match:
        return find_parent(session, request.messages, request.setup, by_call_id=self.tidies_calls)


class Service:
    def __init__(self, settings: Settings, template: Template, engine: Engine, slot: Slot) -> None:
        self.settings = settings
        self.template = template
        self.sampler = Sampler(engine, settings)
        provenance = Provenance(settings.model, template.vocabulary.digest, template.digest)
        self.store = StoreWriter(
            settings.store, provenance, journal=settings.journal, fsync=settings.fsync, slot=slot
        )
        self.metrics = Metrics()
        self.registry = Registry(self.store, settings, self.sampler.clock.now, slot, self.metrics)
        self._turns = Turns(template, self.sampler, self.registry, settings)
        self._running: dict[tuple[str | None, bytes], list[Call]] = {}
        self._call_count = 0
        self._closing = asyncio.Event()
        gauge = self.metrics.gauge
        gauge("open_sessions", "Sessions that are open.", lambda: len(self.registry.open_ids()))
        gauge("running_calls", "Calls in flight.", lambda: self._call_count)
        gauge("journal_bytes", "The journal's size.", self.store.journal_bytes)
        gauge(
            "sessions_awaiting_shard", "Finished sessions that are in no shard yet.", self.store.sealed_count
        )
        gauge("shards_awaiting_store", "Shards that are not published yet.", self.store.waiting_count)

    async def call(self, caller: Caller, request: ChatRequest) -> Listener:
        request = await self._turns.resolve(self.template.admit(request))
        key = (caller.session_id, caller.request)
        if caller.may_be_retry and (running := self._running.get(key)):
            # Of several alike, the one whose client has gone is the one being retried.
            return max(reversed(running), key=lambda call: not call.listeners).listen()

        if caller.session_id is None:
            session = self.registry.unnamed(request, caller.request if caller.may_be_retry else None)
        else:
            session = self.registry.named(caller.session_id)
        call = Call(session.id, caller.request, partial(self._deserted, session), caller.received_at)
        if caller.may_be_retry and (nodes := session.replayable(caller.request, request.n)):
            first = nodes[0].turn
            call.id, call.prompt_tokens = first.reply_id or call.id, nodes[0].length - first.sampled_count
            self._turns.deliver(call, request, nodes, streamed=False)
            self._note_delivery(session, call, delivered=True)
            self.registry.touch(session)
            return call.listen()

        self._check_room(session)
        match = caller.place(session, request)
        if match.parent:
            match.parent.continuations += 1
        current_session.set(session.id)
        call.task = asyncio.create_task(self._turns.take(session, call, request, match, caller.label))
        call.task.add_done_callback(partial(self._settle, session, call, key, match.parent))
        session.calls.append(call)
        self._call_count += 1
        self._running.setdefault(key, []).append(call)
        return call.listen()

    async def count(self, caller: Caller, request: ChatRequest) -> int:
        """The length of the prompt that a call with this request would have. It opens no session."""
        request = await self._turns.resolve(self.template.admit(request))
        session = self.registry.existing(caller.session_id, request)
        return await self._turns.count(request, caller.place(session, request) if session else Match(None, 0))

    def takes_effort(self, effort: str) -> bool:
        try:
            self.template.admit(ChatRequest([], reasoning_effort=effort))
        except UnsupportedParameter:
            return False
        return True

    async def maintain(self) -> None:
        """Expire and publish sessions until `close` is called, then once more."""
        while not self._closing.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _TICK_SECONDS)
            try:
                self.registry.expire(closing=self._closing.is_set())
                await self.store.publish()
                self.store.catch_up()
            except (RolltapError, OSError, sqlite3.Error) as error:
                logger.error("%s", error)

    async def close(self) -> None:
        """Abort the calls that are still running, and end `maintain`."""
        tasks = [call.task for calls in self._running.values() for call in calls if call.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.sampler.engine.aclose()
        self._closing.set()

    def _check_room(self, session: LiveSession) -> None:
        if len(session.calls) >= _CALLS_A_SESSION:
            raise Overloaded(f"This session has {_CALLS_A_SESSION} calls running. Retry when one has ended.")
        if self._call_count >= self.settings.max_calls:
            error = Overloaded(f"{self._call_count:,} calls are running. Retry, or raise --max-calls.")
            self.metrics.failures.labels(error.code).inc()
            # The crowd is not this agent's doing.
            if session.journaled:
                self._note(session, Setback(session.id, "excluded", error.code, time.time()))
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
        if call.turns:
            session.unanswered.discard(call.request)
            if call.deserted:
                self._note_delivery(session, call, delivered=False)
        else:
            session.unanswered.add(call.request)
            if task.cancelled() and call.streamed_tokens:
                session.forfeit(call)
            if not task.cancelled() and (error := task.exception()):
                self._fail(session, call, error)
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
        fault, limit = error.status >= 500, isinstance(error, LimitReached)
        # A first call that fails opens no session, unless an outage must be held against a named one.
        matters = session.journaled or (fault and not session.opened.anonymous)
        if (fault or limit) and matters and call.listeners:
            self._note(
                session, Setback(session.id, "excluded" if fault else "truncated", error.code, time.time())
            )
        call.emit(error)

    def _deserted(self, session: LiveSession, call: Call) -> None:
        if call.turns:
            self._note_delivery(session, call, delivered=False)
        elif call.task is not None and not call.task.done():
            call.grace = asyncio.get_running_loop().call_later(self.settings.disconnect_grace, call.cancel)

    def _note_delivery(self, session: LiveSession, call: Call, *, delivered: bool) -> None:
        nodes = [session.nodes[index] for index in call.turns]
        if changed := [
            node.turn.index for node in nodes if node.delivered != delivered and not node.continuations
        ]:
            self._note(session, Delivery(session.id, changed, delivered))

    def _note(self, session: LiveSession, event: Delivery | Setback) -> None:
        if not self.registry.is_open(session):
            return
        try:
            self.registry.record(session, event)
        except StoreUnavailable as error:
            # Nobody is waiting on this record, and it still holds for as long as this process lives.
            logger.error("%s", error)
            session.apply(event)
