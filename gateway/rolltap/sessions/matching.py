"""Finds the turn that a request's messages replay, and its session if the request's key names none."""

from typing import NamedTuple

from rolltap.chat import Message, TemplateInputs
from rolltap.sessions.rewrites import (
    matches_rewritten,
    replays,
    same_inputs,
    variants,
    without_note,
    without_tags,
)
from rolltap.sessions.session import LastMatch, Node, Session


class Match(NamedTuple):
    parent: Node | None
    # The index of the first message after the parent's reply.
    start: int

    def rank(self) -> tuple[int, bool, bool, float]:
        """Rank a match by depth, then by whether its turn was delivered, is a leaf, and is recent."""
        node = self.parent
        if node is None:
            return 0, False, False, 0
        return self.start, node.delivered, not node.continuations, node.turn.started_at + node.turn.seconds


def find_parent(
    session: Session, messages: list[Message], inputs: TemplateInputs, *, by_call_id: bool = False
) -> Match:
    roots = [node for node in session.children.get(None, ()) if same_inputs(node.inputs, inputs)]
    ends = [Match(None, 0)]
    resumed = _resumed(session, messages, by_call_id) if roots else []
    pending = resumed or _next_turns(roots, messages, 0, by_call_id)
    while pending:
        node, start = pending.pop()
        if deeper := _next_turns(session.children.get(node.turn.index, []), messages, start, by_call_id):
            pending += deeper
        else:
            ends.append(Match(node, start))
    match = max(reversed(ends), key=Match.rank)
    if match.parent:
        session.last_match = LastMatch(messages[: match.start], match.parent, by_call_id)
    return match


def _resumed(session: Session, messages: list[Message], by_call_id: bool) -> list[tuple[Node, int]]:
    """Return the last match if the search can resume from it, which it can if no turn has a sibling."""
    last = session.last_match
    if last is None or last.by_call_id != by_call_id or len(session.children) < len(session.nodes):
        return []
    return [(last.node, len(last.messages))] if messages[: len(last.messages)] == last.messages else []


def replay_all(replayed: list[Message], recorded: list[Message]) -> bool:
    # Decoded messages are shared between requests, so the first test is mostly one of identity.
    return replayed == recorded or (len(replayed) == len(recorded) and all(map(replays, replayed, recorded)))


def has_issued_ids(replayed: Message, node: Node) -> bool:
    issued = node.turn.reply.tool_calls
    return bool(issued and replayed.tool_calls) and replayed.tool_calls[0].id == issued[0].id


def _next_turns(
    siblings: list[Node], messages: list[Message], start: int, by_call_id: bool
) -> list[tuple[Node, int]]:
    """Return the siblings whose messages and reply come next, each with the position after its reply."""
    matches = []
    for node in siblings:
        end = start + len(node.turn.messages)
        if end >= len(messages) or not replay_all(messages[start:end], node.turn.messages):
            continue
        replayed = messages[end]
        if replayed is node.turn.reply:
            # The request named this very turn, and its history was read from the record.
            return [(node, end + 1)]
        if (
            replayed is node.replayed
            or replays(replayed, node.turn.reply)
            or matches_rewritten(replayed, node.turn, by_call_id=by_call_id)
        ):
            node.replayed = replayed
            matches.append((node, end + 1))
    if len(matches) > 1:
        return [(node, end) for node, end in matches if has_issued_ids(messages[end - 1], node)] or matches
    return matches


def _fingerprint(question: Message, reply: Message) -> int:
    return hash((question.content, reply.content.strip(), *(call.name for call in reply.tool_calls)))


def _keys(node: Node) -> set[int | bytes | str]:
    turn = node.turn
    question = turn.messages[-1] if turn.messages or node.parent is None else node.parent.turn.reply
    return {turn.request, turn.reply_id, *(_fingerprint(question, reply) for reply in variants(turn))}


def _has_all(node: Node, messages: list[Message]) -> bool:
    """Check that a turn's conversation holds every user and tool message among these."""
    contents = {message.content for message in node.conversation()}
    return all(message.content in contents for message in messages if message.role in ("user", "tool"))


class Conversations:
    """An index of the sessions that have no key, by the replies that they gave."""

    def __init__(self) -> None:
        self._turns: dict[int | bytes | str, dict[Node, Session]] = {}

    def add(self, session: Session, nodes: list[Node]) -> None:
        for node in nodes:
            for key in _keys(node):
                self._turns.setdefault(key, {})[node] = session

    def remove(self, session: Session) -> None:
        for node in session.nodes:
            for key in _keys(node):
                del self._turns[key][node]
                if not self._turns[key]:
                    del self._turns[key]

    def answered(self, request: bytes | str) -> Session | None:
        """Return the latest session that answered this very request and has not continued from it."""
        turns = reversed(self._turns.get(request, {}).items())
        return next((session for node, session in turns if not node.continuations), None)

    def answered_as(self, reply_id: str) -> Session | None:
        return next(iter(self._turns.get(reply_id, {}).values()), None)

    def continued(
        self, messages: list[Message], inputs: TemplateInputs, users: tuple[str, ...] = ()
    ) -> Session | None:
        """Find the session that gave the latest of these replies.

        Its earlier history may have been edited.
        """
        for index in range(len(messages) - 1, 0, -1):
            if messages[index].role != "assistant":
                continue
            replayed = without_note(messages[index])
            keys = (_fingerprint(messages[index - 1], form) for form in (replayed, without_tags(replayed)))
            turns = next(filter(None, map(self._turns.get, keys)), {})
            issuers = [session for node, session in turns.items() if has_issued_ids(replayed, node)]
            # Unrelated conversations can end with the same reply, as after the same tool result.
            sessions = issuers or [
                session for node, session in turns.items() if _has_all(node, messages[:index])
            ]
            # Two users' conversations may have begun alike.
            if sessions := [session for session in sessions if session.users.intersection(users)] or sessions:
                return max(
                    reversed(sessions), key=lambda session: find_parent(session, messages, inputs).rank()
                )
        return None
