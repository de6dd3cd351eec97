"""Opens, finds, rewards, finishes and expires sessions. Each change is journaled before it applies."""

import logging
import re
import time
from collections.abc import Callable, Collection

import msgspec
from msgspec import structs

from rolltap.chat import ChatRequest
from rolltap.config import GatewayConfig
from rolltap.errors import (
    InvalidRequest,
    InvalidReward,
    Overloaded,
    ReplyNotFound,
    SessionClosed,
    SessionConflict,
    SessionElsewhere,
    SessionNotFound,
)
from rolltap.server.calls import LiveSession
from rolltap.server.metrics import GatewayMetrics
from rolltap.sessions.branches import summarize
from rolltap.sessions.ids import Slot, home_of
from rolltap.sessions.matching import Conversations
from rolltap.sessions.records import (
    SESSION_ID_PATTERN,
    CallError,
    Event,
    Opened,
    Outcome,
    Rating,
    Recorded,
    Reward,
    Rewarded,
    Sealed,
    SessionSpec,
    SessionSummary,
    Status,
)
from rolltap.sessions.rewards import record_of, reply_named
from rolltap.sessions.session import Node, Session
from rolltap.store.writer import StoreWriter
from rolltap.utils.json import same_json

logger = logging.getLogger("rolltap")

_WARNED_LABELS = 100
_is_session_id = re.compile(SESSION_ID_PATTERN).match


class SessionRegistry:
    def __init__(
        self,
        store: StoreWriter,
        config: GatewayConfig,
        clock: Callable[[], float],
        slot: Slot,
        metrics: GatewayMetrics,
    ) -> None:
        self._store = store
        self._metrics = metrics
        self._config = config
        self._clock = clock
        self._slot = slot
        self._open: dict[str, LiveSession] = {}
        # The open sessions, by their replies' IDs.
        self._replies: dict[str, str] = {}
        self._unused_labels: set[str] = set()
        self.conversations = Conversations()
        self._take_over(store.recover(LiveSession))

    def adopt(self, writer: str | None = None) -> None:
        """Take over a writer's sessions if it has stopped, or by default those of this one's predecessors."""
        self._take_over(self._store.adopt(LiveSession, writer))

    def holder(self, session_id: str) -> str | None:
        """Return the name of the writer that holds a session, if that is another gateway."""
        return None if session_id in self._open else self._store.holder(session_id)

    def knows(self, session_id: str) -> bool:
        return session_id in self._open or self._store.has_ended(session_id) or bool(self.holder(session_id))

    def misrouted(self) -> list[str]:
        names = [*self._open, *self._store.sealed_ids()]
        return [name for name in names if home_of(name, self._slot.of) != self._slot.number]

    def get(self, session_id: str) -> LiveSession | None:
        return self._open.get(session_id)

    def open_ids(self) -> list[str]:
        return list(self._open)

    def open_sessions(self) -> list[LiveSession]:
        return list(self._open.values())

    def drop(self, session_ids: Collection[str]) -> None:
        """Let go of those of these sessions that are open, and end their calls."""
        for session in filter(None, map(self._open.get, session_ids)):
            self._close(session)

    def unrecorded(self, like: Session | None) -> LiveSession:
        """Return a session for one call, which is in no journal. It has the settings of `like`."""
        spec = like.opened.spec if like else msgspec.json.encode(SessionSpec())
        anonymous = like is None or like.opened.anonymous
        session = LiveSession(Opened(self._slot.new_session_id(), spec, time.time(), anonymous))
        session.journaled = session.is_recorded = False
        return session

    def is_open(self, session: LiveSession) -> bool:
        return self._open.get(session.id) is session

    def open(self, spec: SessionSpec) -> LiveSession:
        """Open a session. Repeating the request for a session that is still unused changes nothing."""
        for name in ("sampling_defaults", "sampling_overrides"):
            if (sampling := getattr(spec, name)) and sampling.json_schema:
                raise InvalidRequest("A JSON schema belongs in a call's `response_format`.", param=name)
        session_id = self._slot.new_session_id() if spec.session_id is None else spec.session_id
        known = self._open.get(session_id)
        if known and known.spec == spec and known.journaled and not known.nodes:
            return known
        if self.knows(session_id):
            raise SessionConflict(f"Session {session_id!r} exists already. Use a new ID for each rollout.")
        session = self._start(session_id, spec, anonymous=False)
        try:
            self._journal_opening(session)
        finally:
            self.touch(session)
        return session

    def named(self, session_id: str) -> LiveSession:
        """Return the session that an agent's key names. Without an admin key, it opens on first use."""
        return self.usable(session_id) or self._start(session_id, SessionSpec(), anonymous=False)

    def unnamed(
        self, request: ChatRequest, retry_of: bytes | str | None, users: tuple[str, ...] = ()
    ) -> LiveSession:
        """Return the session of a request's conversation, or a new session.

        `retry_of` is the request digest or reply ID of a call that this one may repeat.
        """
        session = self.conversations.answered(retry_of) if retry_of else None
        session = session or self.conversations.continued(request.messages, request.inputs, users)
        if session:
            return self._open[session.id]
        return self._start(self._slot.new_session_id(), SessionSpec(), anonymous=True)

    def existing(self, session_id: str | None, request: ChatRequest) -> Session | None:
        """Return the session that a request would go to, or None if it would open a new one."""
        if session_id is None:
            return self.conversations.continued(request.messages, request.inputs)
        return self.usable(session_id)

    def recall(self, session_id: str | None, reply_id: str) -> tuple[str, Node] | None:
        """Find a reply's session and turn.

        A key sees only its own session, and a request without a key sees only sessions without one.
        """
        session = self.conversations.answered_as(reply_id) if session_id is None else self.usable(session_id)
        if session is None:
            return None
        return next(((session.id, n) for n in reversed(session.nodes) if n.turn.reply_id == reply_id), None)

    def record(self, session: LiveSession, event: Event) -> None:
        if not session.is_recorded:
            session.apply(event)
            return
        if session.users and isinstance(event, Recorded) and not event.users:
            calls = (call for call in session.calls if call.id == event.turns[0].reply_id)
            event = structs.replace(event, users=next((call.users for call in calls), ()))
        self._journal_opening(session)
        self._store.append(event)
        session.apply(event)
        if isinstance(event, Recorded):
            self._note_replies(session, session.nodes[-len(event.turns) :])

    def touch(self, session: LiveSession) -> None:
        """Restart a session's idle clock, or forget it if its first calls left nothing to record."""
        session.last_active = self._clock()
        if not session.journaled and not session.calls and self.is_open(session):
            del self._open[session.id]

    def finish(self, session_id: str, outcome: Outcome) -> SessionSummary:
        if session := self._open.get(session_id):
            if outcome.turn_rewards is not None:
                self._reward_open(session, Reward(turn_rewards=outcome.turn_rewards))
            return self._seal(session, outcome, *session.verdict(outcome))
        receipt = self._store.receipt(session_id)
        if receipt is None:
            if self._store.has_ended(session_id):
                raise SessionConflict(
                    f"Session {session_id!r} was discarded or forgotten, and cannot be finished."
                )
            raise SessionNotFound(session_id)
        if receipt.summary.status == "expired":
            raise SessionConflict(
                f"Session {session_id!r} had expired. Score it at /reward, or raise --idle-timeout."
            )
        if not same_json(structs.asdict(receipt.outcome), structs.asdict(outcome)):
            raise SessionConflict(f"Session {session_id!r} has finished with another outcome, which stands.")
        return receipt.summary

    async def session_named(self, name: str) -> str:
        """Return the ID of the session that has this ID, or a reply with it, on any gateway of the store."""
        if self.knows(name):
            return name
        reply_id = reply_named(name)
        if reply_id is None:
            await self._store.caught_up()
            return name
        # The last look is for a session that was adopted during the search.
        session_id = (
            self._session_of(reply_id) or await self._store.search_for(reply_id) or self._session_of(reply_id)
        )
        if session_id is None:
            raise ReplyNotFound(
                f"No session in this store has the reply {name}. Check the ID, and the gateway."
            )
        return session_id

    async def reward(self, session_id: str, reward: Reward, rating: Rating | None = None) -> None:
        if session := self._open.get(session_id):
            if reward.status:
                raise InvalidReward("This session is open. Give its `status` to /finish.", param="status")
            self._reward_open(session, reward, rating)
            await self._store.sync(session_id)
        elif self._store.receipt(session_id):
            await self._store.reward(session_id, reward, rating)
        else:
            raise SessionNotFound(session_id)

    def discard(self, session_id: str) -> None:
        if session := self._open.get(session_id):
            self._store.discard(session)
            self._close(session)
        elif self._store.receipt(session_id):
            raise SessionConflict(f"Session {session_id!r} has finished. Only an open one can be discarded.")
        elif not self._store.has_ended(session_id):
            raise SessionNotFound(session_id)

    async def summary(self, session_id: str) -> SessionSummary:
        if session := self._open.get(session_id):
            return summarize(session)
        return await self._store.summary(session_id) or summarize(self.in_memory(session_id))

    def in_memory(self, session_id: str) -> Session:
        session = self._open.get(session_id) or self._store.sealed(session_id)
        if session is None:
            raise SessionNotFound(session_id)
        return session

    def expire(self, *, closing: bool = False) -> None:
        """Seal idle sessions. For an anonymous one, or one that has its reward, this is the normal end."""
        now = self._clock()
        config = self._config
        for session in [session for session in self._open.values() if not session.calls]:
            idle = now - session.last_active
            if session.opened.anonymous and (closing or idle >= config.conversation_timeout):
                self._seal(session, Outcome(), *session.verdict(Outcome()))
            elif not session.opened.anonymous and idle >= config.idle_timeout:
                if session.rewards.scores:
                    self._seal(session, Outcome(), *session.verdict(Outcome()))
                else:
                    self._seal(session, Outcome(), "expired", "idle")

    def usable(self, session_id: str) -> LiveSession | None:
        """Return the open session that a key names, or None if the key may open it."""
        if session := self._open.get(session_id):
            return session
        if self._store.has_ended(session_id):
            raise SessionClosed(session_id)
        if self._store.holder(session_id):
            raise SessionElsewhere(session_id)
        if self._config.admin_key is not None:
            raise SessionNotFound(session_id)
        return None

    def _take_over(self, sessions: list[LiveSession]) -> None:
        for session in sessions:
            # Calls were lost or refused during the restart, and only the agent knows if any was its own.
            session.apply(
                CallError(session.id, "excluded", "gateway_restarted", time.time(), only_if_failed=True)
            )
            session.last_active = self._clock()
            self._open[session.id] = session
            self._note_replies(session, session.nodes)

    def _note_replies(self, session: LiveSession, nodes: list[Node]) -> None:
        for node in nodes:
            self._replies[node.turn.reply_id] = session.id
        if session.opened.anonymous:
            self.conversations.add(session, nodes)

    def _session_of(self, reply_id: str) -> str | None:
        return self._replies.get(reply_id) or self._store.session_of(reply_id)

    def _reward_open(self, session: LiveSession, reward: Reward, rating: Rating | None = None) -> None:
        record = record_of(reward, session.id, session.turns(), time.time(), rating)
        self.record(session, Rewarded(session.id, record))

    def _start(self, session_id: str, spec: SessionSpec, *, anonymous: bool) -> LiveSession:
        if not _is_session_id(session_id):
            raise InvalidRequest(
                "A session ID, which without an admin key is also the API key, has up to 256 letters, digits "
                "and `_.:@+=~-`, and starts with a letter, a digit or `_`.",
                param="session_id",
            )
        if len(self._open) >= self._config.max_sessions:
            raise Overloaded(f"{len(self._open):,} sessions are open. Finish some, or raise --max-sessions.")
        session = LiveSession(Opened(session_id, msgspec.json.encode(spec), time.time(), anonymous))
        session.journaled = False
        self._open[session_id] = session
        return session

    def _journal_opening(self, session: LiveSession) -> None:
        if not session.journaled:
            self._store.append(session.opened)
            session.journaled = True

    def _seal(
        self, session: LiveSession, outcome: Outcome, status: Status, cause: str | None
    ) -> SessionSummary:
        self.record(session, Sealed(session.id, msgspec.json.encode(outcome), status, cause, time.time()))
        self._store.retire(session)
        self._close(session)
        summary = summarize(session)
        self._metrics.finished(session, status, summary.rows)
        unused = set(summary.unused_labels) - self._unused_labels
        if unused and len(self._unused_labels) < _WARNED_LABELS:
            logger.warning(
                "A finish has rewards for %.200s, which no row of its session has as its label.",
                sorted(unused),
            )
            self._unused_labels |= unused
        return summary

    def _close(self, session: LiveSession) -> None:
        del self._open[session.id]
        for node in session.nodes:
            self._replies.pop(node.turn.reply_id, None)
        if session.opened.anonymous:
            self.conversations.remove(session)
        for call in session.calls:
            call.fail(SessionClosed(session.id))
