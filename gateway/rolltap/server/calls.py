"""The calls in flight, and the open session that holds them. A retry can join a call."""

import asyncio
import time
from collections.abc import Callable
from typing import Literal

from xxhash import xxh32_intdigest

from rolltap.chat import Delta, Reply
from rolltap.engines.progress import Progress
from rolltap.errors import BudgetSpent, RolltapError
from rolltap.sessions.lost_time import LostTime, Wait
from rolltap.sessions.records import CallError, Opened
from rolltap.sessions.session import Node, Session

# A call emits any number of deltas, then one reply or one error.
CallEvent = Delta | Reply | RolltapError
# A call leaves `running` once. `abandoned` means that nobody was listening when it was given up.
CallState = Literal["running", "answered", "failed", "abandoned"]


class Call:
    """One request being answered. Only the dispatcher changes its state; connections listen to it."""

    def __init__(
        self,
        reply_id: str,
        session_id: str,
        request: bytes,
        on_disconnect: Callable[["Call"], None],
        received_at: float,
    ) -> None:
        """Start a call. `on_disconnect` is called when its last listener leaves without the reply."""
        self.id = reply_id
        self.session_id = session_id
        self.request = request
        self.received_at = received_at
        self.started_at = time.time()
        self.state: CallState = "running"
        self.label = ""
        # The keyed hashes of the users that its request names.
        self.users: tuple[str, ...] = ()
        self.choices = 1
        self.streamed_tokens = 0
        # The tokens that its session had recorded when it began.
        self.sampled_before = 0
        # Set once the prompt is known to fit the window.
        self.prompt_tokens: int | None = None
        self.progress = Progress()
        # When the call began to wait for the engine's next token, by the sampler's clock.
        self.waiting_since: float | None = None
        # The wait for tokens that they explain least.
        self.worst_wait = Wait()
        # The parameters that the engine does not apply.
        self.ignored: list[str] = []
        self.listeners: set[Listener] = set()
        self.task: asyncio.Task[None] | None = None
        # The numbers of the turns that the call recorded.
        self.turns: list[int] = []
        # The turns and tokens that the call may still take from the session's budgets.
        self.reserved_turns = 0
        self.reserved_tokens = 0
        self.grace: asyncio.TimerHandle | None = None
        self.events: list[CallEvent] = []
        self._on_disconnect = on_disconnect
        self._received = False

    @property
    def disconnected(self) -> bool:
        return not self.listeners and not self._received

    def stream(self, delta: Delta) -> None:
        if self.state == "running":
            self._emit(delta)

    def answer(self, reply: Reply) -> None:
        self.state = "answered"
        self._emit(reply)

    def fail(self, error: RolltapError) -> None:
        if self.state == "running":
            self._stop("failed")
            self._emit(error)

    def abandon(self) -> None:
        if self.state == "running" and not self.listeners:
            self._stop("abandoned")

    def listen(self) -> "Listener":
        """Follow the call from its beginning."""
        if self.grace is not None:
            self.grace.cancel()
        listener = Listener(self)
        self.listeners.add(listener)
        return listener

    def drop(self, listener: "Listener", *, answered: bool) -> None:
        if listener in self.listeners:
            self.listeners.remove(listener)
            self._received = self._received or answered
            if self.disconnected:
                self._on_disconnect(self)

    def _stop(self, state: CallState) -> None:
        self.state = state
        if self.task is not None:
            self.task.cancel()

    def _emit(self, event: CallEvent) -> None:
        self.events.append(event)
        for listener in self.listeners:
            listener.wake()


class Listener:
    """One connection's view of a call."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.left = False
        self._taken = 0
        self._waiter: asyncio.Future[None] | None = None

    async def take(self) -> list[CallEvent]:
        """Return the new events. If there are none, wait until there is one, or the listener is woken."""
        events = self.call.events
        if self._taken == len(events) and not self.left:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        fresh = events[self._taken :]
        self._taken = len(events)
        return fresh

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def leave(self, *, answered: bool = False) -> None:
        self.left = True
        self.wake()
        self.call.drop(self, answered=answered)


class LiveSession(Session):
    def __init__(self, opened: Opened) -> None:
        super().__init__(opened)
        self.calls: list[Call] = []
        # False while a session that a key has opened on first use has nothing to record yet.
        self.journaled = True
        # False for the stand-in session of one call that is not recorded.
        self.is_recorded = True
        self.last_active = 0.0
        # Turns and tokens of streams that were dropped. They are in no turn, but count as spent.
        self._dropped_turns = self._dropped_tokens = 0
        self._seeds = 0
        # The number of the release that answers it, once a call has been given one.
        self.release: int | None = None
        # The first value of `model` in its calls.
        self.model_name: str | None = None
        # A failure of another model than the policy, which no later call to such a model has got past.
        self.other_failure: CallError | None = None
        self.lost_time = LostTime()

    def clear_errors(self, label: str, started_at: float) -> None:
        super().clear_errors(label, started_at)
        self.lost_time.note_reply()

    def tokens_beside(self, call: Call) -> int:
        """Return the most tokens that the session's other calls and choices can have sampled during a call.

        They may be what kept the engine busy, and the policy may have started them.
        """
        others = (other.progress.sampled for other in self.calls if other is not call)
        unseen = (other.progress.most_unseen * (other.choices - (other is call)) for other in self.calls)
        return self.sampled_tokens - call.sampled_before + sum(others) + sum(unseen)

    def next_seed(self, seed: int) -> int:
        """Return a seed that differs for each attempt and call, and repeats when the rollout is run again."""
        # After a restart, the count goes on from the turns.
        self._seeds = max(self._seeds, len(self.nodes)) + 1
        spec = self.spec
        parts = (seed, spec.task_id, spec.split, spec.step, spec.attempt, self._seeds)
        return xxh32_intdigest(repr(parts).encode())

    def charge_budget(self, call: Call) -> None:
        self._dropped_turns += call.reserved_turns
        self._dropped_tokens += call.streamed_tokens

    def replayable(self, request: bytes) -> list[Node]:
        """Return the turns of the latest call with this request, unless the agent has continued them."""
        nodes = self.answers.get(request, [])
        return [] if any(node.continuations for node in nodes) else nodes

    async def reserve(self, call: Call, choices: int, max_tokens: int) -> int:
        """Set aside part of the budgets for a call, and return how many tokens each choice may sample."""
        turn_budget, token_budget = self.spec.turn_budget, self.spec.token_budget
        while True:
            holders = [other for other in self.calls if other.reserved_turns and not other.turns]
            turns = len(self.nodes) + self._dropped_turns + sum(other.reserved_turns for other in holders)
            tokens = (
                self.sampled_tokens + self._dropped_tokens + sum(other.reserved_tokens for other in holders)
            )
            turns_fit = turn_budget is None or turns + choices <= turn_budget
            allowed = (
                max_tokens if token_budget is None else min(max_tokens, (token_budget - tokens) // choices)
            )
            # What running calls hold may yet come back, so only an idle session's budget is final.
            if turns_fit and (allowed == max_tokens or (allowed > 0 and not holders)):
                call.reserved_turns = choices
                call.reserved_tokens = choices * allowed
                return allowed
            if not holders:
                spent = f"{token_budget} sampled tokens" if turns_fit else f"{turn_budget} turns"
                raise BudgetSpent(f"Session {self.id!r} has spent its budget of {spent}. End the rollout.")
            await asyncio.wait([other.task for other in holders if other.task], return_when="FIRST_COMPLETED")
