"""Finds the session of a request whose key names none, by the replies that it replays."""

from rolltap.chat import Message, Setup
from rolltap.sessions.matching import find_parent, has_issued_ids
from rolltap.sessions.rewrites import readings, without_note, without_tags
from rolltap.sessions.session import Node, Session


def _fingerprint(question: Message, reply: Message) -> int:
    return hash((question.content, reply.content.strip(), *(call.name for call in reply.tool_calls)))


def _keys(node: Node) -> set[int | bytes | str]:
    turn = node.turn
    question = turn.messages[-1] if turn.messages or node.parent is None else node.parent.turn.reply
    return {turn.request, turn.reply_id, *(_fingerprint(question, reply) for reply in readings(turn))}


def _has_all(node: Node, messages: list[Message]) -> bool:
    """Whether a turn's conversation holds all that the users and tools of these messages said."""
    said = {message.content for message in node.conversation()}
    return all(message.content in said for message in messages if message.role in ("user", "tool"))


class Conversations:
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
        """The latest session to have answered this very request, with nothing after it."""
        turns = reversed(self._turns.get(request, {}).items())
        return next((session for node, session in turns if not node.continuations), None)

    def answered_as(self, reply_id: str) -> Session | None:
        return next(iter(self._turns.get(reply_id, {}).values()), None)

    def continued(self, messages: list[Message], setup: Setup) -> Session | None:
        """The session that gave the latest of these replies. Its earlier history may have been edited."""
        for index in range(len(messages) - 1, 0, -1):
            if messages[index].role != "assistant":
                continue
            echo = without_note(messages[index])
            keys = (_fingerprint(messages[index - 1], one) for one in (echo, without_tags(echo)))
            turns = next(filter(None, map(self._turns.get, keys)), {})
            issuers = [session for node, session in turns.items() if has_issued_ids(echo, node)]
            # Strangers can end alike, as when both thank a tool for the same result.
            sessions = issuers or [
                session for node, session in turns.items() if _has_all(node, messages[:index])
            ]
            if sessions:
                return max(
                    reversed(sessions), key=lambda session: find_parent(session, messages, setup).rank()
                )
        return None
