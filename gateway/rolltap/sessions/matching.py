"""Finds the deepest recorded turn that a request's messages replay."""

from typing import NamedTuple

from rolltap.chat import Message, Setup
from rolltap.sessions.rewrites import replays, retells, same_setup
from rolltap.sessions.session import Node, Session, Trail


class Match(NamedTuple):
    parent: Node | None
    # The index of the first message after the parent's reply.
    start: int

    def rank(self) -> tuple[int, bool, bool, float]:
        """Deepest first. Among turns that read alike: delivered, not yet continued, latest."""
        node = self.parent
        if node is None:
            return 0, False, False, 0
        return self.start, node.delivered, not node.continuations, node.turn.started_at + node.turn.seconds


def find_parent(
    session: Session, messages: list[Message], setup: Setup, *, by_call_id: bool = False
) -> Match:
    roots = [node for node in session.children.get(None, ()) if same_setup(node.setup, setup)]
    ends = [Match(None, 0)]
    resumed = _resumed(session, messages, by_call_id) if roots else []
    pending = resumed or _replayed(roots, messages, 0, by_call_id)
    while pending:
        node, start = pending.pop()
        if deeper := _replayed(session.children.get(node.turn.index, []), messages, start, by_call_id):
            pending += deeper
        else:
            ends.append(Match(node, start))
    match = max(reversed(ends), key=Match.rank)
    if match.parent:
        session.last_match = Trail(messages[: match.start], match.parent, by_call_id)
    return match


def _resumed(session: Session, messages: list[Message], by_call_id: bool) -> list[tuple[Node, int]]:
    """Where no turn has a sibling there is only one way down, so the search can go on from its last end."""
    trail = session.last_match
    if trail is None or trail.by_call_id != by_call_id or len(session.children) < len(session.nodes):
        return []
    return [(trail.node, len(trail.messages))] if messages[: len(trail.messages)] == trail.messages else []


def replay_all(echoes: list[Message], recorded: list[Message]) -> bool:
    # Decoded messages are shared between requests, so the first test is mostly one of identity.
    return echoes == recorded or (len(echoes) == len(recorded) and all(map(replays, echoes, recorded)))


def has_issued_ids(echo: Message, node: Node) -> bool:
    issued = node.turn.reply.tool_calls
    return bool(issued and echo.tool_calls) and echo.tool_calls[0].id == issued[0].id


def _replayed(
    siblings: list[Node], messages: list[Message], start: int, by_call_id: bool
) -> list[tuple[Node, int]]:
    """The siblings whose messages and reply come next, each with the position after its reply."""
    found = []
    for node in siblings:
        end = start + len(node.turn.messages)
        if end >= len(messages) or not replay_all(messages[start:end], node.turn.messages):
            continue
        echo = messages[end]
        if echo is node.turn.reply:
            # The request named this very turn, and its history was read from the record.
            return [(node, end + 1)]
        if (
            echo is node.echo
            or replays(echo, node.turn.reply)
            or retells(echo, node.turn, by_call_id=by_call_id)
        ):
            node.echo = echo
            found.append((node, end + 1))
    if len(found) > 1:
        return [(node, end) for node, end in found if has_issued_ids(messages[end - 1], node)] or found
    return found
