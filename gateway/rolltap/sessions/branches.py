"""Cuts a session's tree into rows: which turns each holds and trains, and why it stands apart."""

from dataclasses import dataclass
from typing import Literal

from rolltap.chat import same_json
from rolltap.sessions.matching import replay_all
from rolltap.sessions.records import MAIN_LABEL, SessionSummary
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
    """The turns that no later one extends under the same label."""
    return [node for node in session.nodes if not _is_extended(session, node)]


def branches(session: Session) -> list[Branch]:
    ends = row_ends(session)
    # A shared turn is trained in the first row that holds it, so the rows that matter most go first.
    ends.sort(key=lambda node: (not node.delivered, node.turn.label != MAIN_LABEL))
    found: list[Branch] = []
    placed: set[Node] = set()
    trained: set[Node] = set()
    for end in ends:
        nodes = end.lineage()
        own = {node for node in nodes if node.delivered and node.turn.label == end.turn.label} - trained
        first = next((node for node in nodes if node not in placed), None)
        fork = None if not found else _fork(session, first, placed) if first else "label_changed"
        found.append(Branch(nodes, own, fork))
        placed.update(nodes)
        trained |= own
    return found


def summarize(session: Session) -> SessionSummary:
    seal, ends = session.seal, row_ends(session)
    turns = sorted((node.turn for node in session.nodes), key=lambda turn: turn.started_at)
    return SessionSummary(
        session_id=session.id,
        group_id=session.spec.group_id,
        status=seal.status if seal else "open",
        cause=seal.cause if seal else None,
        reward=session.outcome.reward,
        turns=len(turns),
        rows=len(ends),
        sampled_tokens=session.sampled_tokens,
        total_tokens=sum(node.length for node in ends),
        versions=list(dict.fromkeys(span.version for turn in turns for span in turn.versions)),
    )


def _is_extended(session: Session, node: Node) -> bool:
    children = session.children.get(node.turn.index, ())
    return any(not child.turn.standalone and child.turn.label == node.turn.label for child in children)


def _fork(session: Session, node: Node, placed: set[Node]) -> Fork:
    """Why a turn is in none of the earlier rows, judged by the sibling in them that is most like it."""
    siblings = [other for other in session.children[node.turn.parent] if other in placed]
    messages = node.turn.messages
    for other in sorted(siblings, key=lambda other: other.setup != node.setup):
        if not replay_all(messages[: len(other.turn.messages)], other.turn.messages):
            continue
        if not same_json(node.setup.tools, other.setup.tools):
            return "tools_changed"
        if not same_json(node.setup.arguments, other.setup.arguments):
            return "template_arguments_changed"
        rest = messages[len(other.turn.messages) :]
        if not rest:
            return "resample"
        return "edited_reply" if rest[0].role == "assistant" else "edited_history"
    if node.parent is None:
        return "edited_history" if any(m.role == "assistant" for m in messages) else "new_conversation"
    if node.turn.label != node.parent.turn.label:
        return "label_changed"
    return "template_rewrote_history" if node.turn.standalone else "edited_history"
