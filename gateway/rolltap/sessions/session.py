"""One rollout's state, built by applying its events in order: live, or from the journal."""

from dataclasses import dataclass
from typing import NamedTuple

import msgspec
from msgspec import structs

from rolltap.chat import ImageSpan, Message, TemplateInputs
from rolltap.sessions.records import (
    AGENT_ERROR,
    AGENT_FAILURE,
    MAIN_LABEL,
    MODEL_UNAVAILABLE,
    NO_MODEL_CALL,
    SCORING_CAUSES,
    UNTRAINED_LABELS,
    CallError,
    Delivery,
    Event,
    Opened,
    Outcome,
    Recorded,
    Rewarded,
    RewardRecord,
    Sealed,
    SessionSpec,
    Status,
    Turn,
)
from rolltap.sessions.rewards import Turns, record_of

# The causes of exclusions that an error which the gateway saw explains better.
_SYMPTOMS = (*SCORING_CAUSES, MODEL_UNAVAILABLE)
_NOBODY: frozenset[str] = frozenset()


@dataclass(slots=True, eq=False)
class Node:
    turn: Turn
    parent: "Node | None"
    inputs: TemplateInputs
    # The number of tokens in the whole sequence, up to the end of this turn.
    length: int
    # The images of the whole sequence.
    images: tuple[ImageSpan, ...]
    delivered: bool = True
    # Recorded children, plus running calls that will become children.
    continuations: int = 0
    # The client's copy of the reply, once it has been found to match.
    replayed: Message | None = None

    def lineage(self) -> list["Node"]:
        """Return the turns whose tokens make up this turn's sequence, first to last."""
        nodes = [self]
        while not nodes[-1].turn.standalone and nodes[-1].parent is not None:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def tokens(self) -> list[bytes]:
        return [part for node in self.lineage() for part in (node.turn.prompt, node.turn.sampled)]

    def message_count(self) -> int:
        """Count the messages of `conversation` without building it."""
        count = 0
        node: Node | None = self
        while node is not None:
            count += len(node.turn.messages) + 1
            node = node.parent
        return count

    def conversation(self) -> list[Message]:
        messages: list[Message] = []
        node: Node | None = self
        while node is not None:
            messages += [node.turn.reply, *reversed(node.turn.messages)]
            node = node.parent
        return messages[::-1]


class LastMatch(NamedTuple):
    """Messages that were found to replay everything up to the end of a turn."""

    messages: list[Message]
    node: Node
    by_call_id: bool


def awaits_reward(status: str, cause: str | None) -> bool:
    return status == "expired" or (status in ("excluded", "failed") and cause in SCORING_CAUSES)


def _weight(error: CallError | None) -> tuple[bool, bool]:
    """Rank the errors of calls, of which a session keeps the gravest."""
    return (error.final, error.status == "excluded") if error else (False, False)


class Session:
    def __init__(self, opened: Opened) -> None:
        self.opened = opened
        self.id = opened.session_id
        self.spec = msgspec.json.decode(opened.spec, type=SessionSpec)
        self.nodes: list[Node] = []
        # The turns by their parent's index, or None for roots. Nodes do not hold them, to avoid reference
        # cycles.
        self.children: dict[int | None, list[Node]] = {}
        self.sampled_tokens = 0
        # The keyed hashes of the users that its calls have named.
        self.users: frozenset[str] = _NOBODY
        # How many chat requests this process has had for the session.
        self.requests = 0
        self.last_match: LastMatch | None = None
        # For each label, the gravest error that its calls have not got past.
        self._call_errors: dict[str | None, CallError] = {}
        # An outage that explains a failure, if there is one.
        self.possible_outage: CallError | None = None
        # For each request, the turns that a retry of it would get.
        self.answers: dict[bytes, list[Node]] = {}
        self.seal: Sealed | None = None
        self.outcome = Outcome()
        # All the rewards that the session was given until it ended, as one record.
        self.rewards = RewardRecord(self.id, opened.at)

    @property
    def call_error(self) -> CallError | None:
        """The gravest error that the agent has not got past, and of those the latest."""
        return max(self._call_errors.values(), key=lambda error: (_weight(error), error.at), default=None)

    def clear_errors(self, label: str, started_at: float) -> None:
        """Forget the errors that a successful call has got past. A judge's success mends no other call."""
        for name in (label,) if label in UNTRAINED_LABELS else (label, None):
            error = self._call_errors.get(name)
            if error and not error.final and started_at >= error.at:
                del self._call_errors[name]

    def add_users(self, users: tuple[str, ...]) -> None:
        if not self.users.issuperset(users):
            self.users = self.users.union(users)

    def apply(self, event: Event) -> None:
        match event:
            case Recorded():
                self.add_users(event.users)
                first = event.turns[0]
                for turn in event.turns:
                    if turn.shares_request:
                        turn = structs.replace(
                            turn, inputs=first.inputs, messages=first.messages, prompt=first.prompt
                        )
                    self._add(turn)
                self.answers[first.request] = self.nodes[-len(event.turns) :]
            case Delivery(superseded=True):
                self.answers.pop(self.nodes[event.turns[0]].turn.request, None)
            case Delivery():
                for index in event.turns:
                    self.nodes[index].delivered = event.delivered
            case CallError(only_if_failed=True):
                self.possible_outage = event
            case CallError():
                if _weight(event) >= _weight(self._call_errors.get(event.label)):
                    self._call_errors[event.label] = event
            case Rewarded():
                self.rewards = self.rewards.then(event.record)
            case Sealed():
                self.seal = event
                self.outcome = outcome = msgspec.json.decode(event.outcome, type=Outcome)
                # Its rewards for turns were journaled before it, by their numbers.
                whole = structs.replace(outcome, turn_rewards=None)
                self.rewards = self.rewards.then(record_of(whole, self.id, Turns([], []), event.at))

    def turns(self) -> Turns:
        unlisted = [
            node.turn.index
            for node in self.nodes
            if not node.delivered or node.turn.label in UNTRAINED_LABELS
        ]
        return Turns([node.turn.reply_id for node in self.nodes], unlisted)

    def verdict_once_scored(self) -> tuple[Status, str | None] | None:
        """Return the status and cause that a late reward would give, or None if it changes neither."""
        if not (self.seal and awaits_reward(self.seal.status, self.seal.cause)):
            return None
        failure = (self.outcome.metadata or {}).get(AGENT_FAILURE)
        return self.verdict(Outcome(status="failed", cause=str(failure)) if failure else Outcome())

    def verdict(self, outcome: Outcome) -> tuple[Status, str | None]:
        """Return the status and cause with which this outcome finishes the session."""
        call_error = self.call_error
        # An outage must not become a penalty, however the agent reacted to it.
        if call_error and call_error.status == "excluded":
            names_another = outcome.status == "excluded" and outcome.cause not in _SYMPTOMS
            return "excluded", outcome.cause if names_another and not call_error.final else call_error.cause
        if outcome.status == "excluded" and outcome.cause not in SCORING_CAUSES:
            return "excluded", outcome.cause
        if self.spec.requires_calls and not (self.requests or self.nodes or call_error):
            return "excluded", self.possible_outage.cause if self.possible_outage else NO_MODEL_CALL
        if outcome.status == "failed" and call_error:
            return "failed", call_error.cause if outcome.cause in (None, AGENT_ERROR) else outcome.cause
        # An agent that gave a result has got past the outage, whatever became of its scoring.
        if outcome.status == "failed" and self.possible_outage and outcome.cause not in SCORING_CAUSES:
            return "excluded", self.possible_outage.cause
        if outcome.status is not None:
            return outcome.status, outcome.cause
        if call_error:
            return call_error.status, outcome.cause or call_error.cause
        main = (
            node.turn for node in reversed(self.nodes) if node.delivered and node.turn.label == MAIN_LABEL
        )
        last = next(main, None)
        return "truncated" if last and last.finish_reason == "length" else "completed", outcome.cause

    def _add(self, turn: Turn) -> None:
        parent = None if turn.parent is None else self.nodes[turn.parent]
        length = (len(turn.prompt) + len(turn.sampled)) // 4
        images = turn.images if parent is None or turn.standalone else parent.images + turn.images
        if parent is not None:
            # Whatever the connection did, an agent that replays a reply has received it.
            parent.delivered = True
            parent.continuations += 1
            length += 0 if turn.standalone else parent.length
        node = Node(
            turn, parent, parent.inputs if parent else turn.inputs or TemplateInputs(), length, images
        )
        self.nodes.append(node)
        self.children.setdefault(turn.parent, []).append(node)
        self.sampled_tokens += turn.sampled_count
        self.clear_errors(turn.label, turn.started_at)
        if self.possible_outage and turn.started_at >= self.possible_outage.at:
            self.possible_outage = None
