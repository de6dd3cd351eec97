"""Cuts a session's tree into rows: which turns each holds and trains, and why it stands apart."""

from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from rolltap.sessions.matching import replay_all
from rolltap.sessions.records import MAIN_LABEL, RewardRecord, SessionSummary
from rolltap.sessions.rewards import total
from rolltap.sessions.session import Node, Session

Fork = Literal[
    "resample",
    "edited_reply",
    "edited_history",
    "tools_changed",
    "template_arguments_changed",
    "template_rewrote_history",
    "label_changed",
    "new_conversation",
]


@dataclass(frozen=True)
class Branch:
    nodes: list[Node]
    trained: set[Node]
    fork: Fork | None

    @property
    def label(self) -> str:
        return self.nodes[-1].turn.label


def row_ends(session: Session) -> list[Node]:
    """Return the turns that no later turn extends under the same label."""
    return [node for node in session.nodes if not _is_extended(session, node)]


def branches(session: Session) -> list[Branch]:
    ends = row_ends(session)
    # A shared turn is trained in the first row that holds it, so the rows that matter most go first.
    ends.sort(key=lambda node: (not node.delivered, node.turn.label != MAIN_LABEL))
    result: list[Branch] = []
    placed = _Placed()
    trained: set[Node] = set()
    for end in ends:
        nodes = end.lineage()
        trained_here = {
            node for node in nodes if node.delivered and node.turn.label == end.turn.label
        } - trained
        fork: Fork | None = None
        if result:
            placed.add(result[-1].nodes)
            first = next((node for node in nodes if node not in placed.nodes), None)
            fork = _fork(first, placed.closest_sibling(first)) if first else "label_changed"
        result.append(Branch(nodes, trained_here, fork))
        trained |= trained_here
    return result


def summarize(session: Session) -> SessionSummary:
    seal = session.seal
    error = session.call_error
    ends = row_ends(session)
    turns = sorted((node.turn for node in session.nodes), key=lambda turn: turn.started_at)
    labels = {node.turn.label for node in ends} or {MAIN_LABEL}
    summary = SessionSummary(
        session_id=session.id,
        group_id=session.spec.group_id,
        status=seal.status if seal else "open",
        cause=seal.cause if seal else None,
        reward=None,
        turns=len(turns),
        rows=len(ends),
        sampled_tokens=session.sampled_tokens,
        total_tokens=sum(node.length for node in ends),
        versions=list(dict.fromkeys(span.version for turn in turns for span in turn.versions)),
        unused_labels=sorted((session.rewards.rewards or {}).keys() - labels),
        malformed_turns=sum(turn.reply.malformed_call for turn in turns),
        truncated_turns=sum(turn.finish_reason == "length" for turn in turns),
        calls=session.requests,
        cause_message=error.message if error and seal and seal.cause == error.cause else None,
    )
    return rewarded_summary(summary, session.rewards)


def rewarded_summary(summary: SessionSummary, rewards: RewardRecord) -> SessionSummary:
    """Return a summary with `rewards` applied, which must be all that the session has been given."""
    turns = {number: value for number, value in (rewards.turn_rewards or {}).items() if value is not None}
    ratings = {number: value for number, value in (rewards.ratings or {}).items() if value is not None}
    return structs.replace(
        summary,
        group_id=summary.group_id if rewards.group_id is None else rewards.group_id,
        status=rewards.status or summary.status,
        cause=rewards.cause if rewards.status else summary.cause,
        reward=total(rewards.reward, [*turns.values(), *ratings.values()]),
        turn_rewards=turns,
        ratings=ratings,
    )


def _is_extended(session: Session, node: Node) -> bool:
    children = session.children.get(node.turn.index, ())
    return any(not child.turn.standalone and child.turn.label == node.turn.label for child in children)


class _Placed:
    """Indexes the turns in the rows so far, by their parent and by the messages that they add."""

    def __init__(self) -> None:
        self.nodes: set[Node] = set()
        # The first turn with these messages, keyed by its template inputs and by None for any.
        self._first: dict[tuple[int, object], Node] = {}

    def add(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node not in self.nodes:
                self.nodes.add(node)
                key = _prefix_keys(node)[-1]
                self._first.setdefault((key, None), node)
                self._first.setdefault((key, node.inputs.meaning), node)

    def closest_sibling(self, node: Node) -> Node | None:
        """Find a sibling whose messages are a prefix of this turn's, preferably with the same inputs."""
        keys = _prefix_keys(node)
        for inputs in (node.inputs.meaning, None):
            if siblings := [self._first[key, inputs] for key in keys if (key, inputs) in self._first]:
                return min(siblings, key=lambda sibling: sibling.turn.index)
        return None


def _prefix_keys(node: Node) -> list[int]:
    """Hash a turn's parent with each prefix of its messages, the empty prefix first."""
    keys = [hash(("parent", node.turn.parent))]
    for message in node.turn.messages:
        calls = tuple(call.name for call in message.tool_calls)
        content = message.content.strip() if message.role == "assistant" else message.content
        keys.append(hash((keys[-1], message.role, content, message.name, message.images, calls)))
    return keys


def _fork(node: Node, sibling: Node | None) -> Fork:
    """Return why a turn is in none of the earlier rows, judged by the sibling that is most like it."""
    messages = node.turn.messages
    if sibling and replay_all(messages[: len(sibling.turn.messages)], sibling.turn.messages):
        (tools, arguments), (other_tools, other_arguments) = node.inputs.meaning, sibling.inputs.meaning
        if tools != other_tools:
            return "tools_changed"
        if arguments != other_arguments:
            return "template_arguments_changed"
        rest = messages[len(sibling.turn.messages) :]
        if not rest:
            return "resample"
        return "edited_reply" if rest[0].role == "assistant" else "edited_history"
    if node.parent is None:
        has_reply = any(message.role == "assistant" for message in messages)
        return "edited_history" if has_reply else "new_conversation"
    if node.turn.label != node.parent.turn.label:
        return "label_changed"
    return "template_rewrote_history" if node.turn.standalone else "edited_history"
