"""Reads a session's rows as the conversations that an evaluator sees."""

from collections.abc import Iterable

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.errors import InfrastructureFailure
from rolltap.sessions.records import JUDGE_LABEL, MAIN_LABEL, SIDE_LABEL, UNRECORDED_CALLS, UNTRAINED_LABELS
from rolltap.utils.json import Json

_COLUMNS = ("label", "messages", "tools", "turns", "replies")


class Conversation(list[Json]):
    """A conversation is a list of Chat Completions messages. Each reply has its number as `turn`."""

    def __init__(
        self, messages: Iterable[Json] = (), label: str = MAIN_LABEL, tools: Iterable[Json] = ()
    ) -> None:
        super().__init__(messages)
        self.label = label
        self.tools = list(tools)
        # These are all the session's conversations, in the order in which they ended.
        self.branches: list[Conversation] = []


def policy_rows(table: pa.Table, without: frozenset[str] = UNTRAINED_LABELS) -> pa.Table:
    """Return a session's rows without those of side calls, judges and simulated users."""
    return table.filter(pc.invert(pc.is_in(table["label"], pa.array(sorted(without)))))


def cut_off_turns(table: pa.Table) -> set[int]:
    """Return the numbers of a session's turns that the length limit cut off."""
    return {
        reply["number"]
        for row in table.select({"turns", "replies"}.intersection(table.column_names)).to_pylist()
        for turn, reply in zip(row["turns"], row.get("replies") or (), strict=False)
        if turn["finish_reason"] == "length"
    }


def cut_off_replies(table: pa.Table) -> list[str]:
    """Return the texts of the replies that end a session's rows, where the length limit cut them off."""
    return [
        str(msgspec.json.decode(messages.as_py())[-1]["content"])
        for turns, messages in zip(table["turns"].to_pylist(), table["messages"], strict=True)
        if turns and turns[-1]["finish_reason"] == "length"
    ]


class Transcript:
    """A transcript gives a built-in grader what it needs of a session's rows, and reads only that."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table

    def cut_off(self) -> list[str]:
        return cut_off_replies(self._table)

    def shows_thinking_tags(self) -> bool:
        """Say whether a reply's `</think>` is plain text, because its real thinking is kept apart from it."""
        return any(
            "</think>" in str(message["content"])
            # The gateway reads all thinking out of the tokens. A provider may leave it in the content.
            and (len(token_ids.values) or message.get("reasoning_content"))
            for token_ids, messages in zip(self._table["token_ids"], self._table["messages"], strict=True)
            for message in msgspec.json.decode(messages.as_py())[-1:]
        )

    def replies(self) -> list[Json]:
        """Return the policy's messages in the main conversation."""
        conversation = conversation_of(self._table)
        is_policys = conversation.label not in UNTRAINED_LABELS
        return [message for message in conversation if "turn" in message and is_policys]


def replies_of(table: pa.Table) -> list[str]:
    """Return the texts and tool arguments that the policy wrote in one session's rows."""
    texts = []
    # The policy writes side calls too, and a provider's reply that could not be recorded is kept as one.
    for row in policy_rows(table, UNTRAINED_LABELS - {SIDE_LABEL}).select(["messages"]).to_pylist():
        for message in msgspec.json.decode(row["messages"]):
            if message["role"] == "assistant":
                texts.append(str(message["content"]))
                texts += [call["function"]["arguments"] for call in message.get("tool_calls", ())]
    return texts


def conversation_of(table: pa.Table) -> Conversation:
    """Return the main conversation in one session's rows, or the last one if there are several."""
    metrics = msgspec.json.decode(table["metadata"][0].as_py()).get("metrics")
    if isinstance(metrics, dict) and metrics.get(UNRECORDED_CALLS):
        raise InfrastructureFailure(
            UNRECORDED_CALLS,
            "Some of its calls to the provider were not recorded, so its conversation is not whole.",
        )
    rows = [
        row
        for row in table.select([name for name in _COLUMNS if name in table.column_names]).to_pylist()
        if row["turns"]
    ]
    replies = {reply["number"]: reply for row in rows for reply in row.get("replies") or ()}
    received = [
        row
        for row in rows
        if row["turns"][-1]["finish_reason"] != "abandoned" and row["label"] != JUDGE_LABEL
    ]
    # Where the template rewrites history, one conversation goes on in another row.
    continued = {(row["label"], row["replies"][0]["parent"]) for row in received if row.get("replies")}
    branches = []
    for row in sorted(received, key=lambda row: row["turns"][-1]["started_at"]):
        number = row["replies"][-1]["number"] if row.get("replies") else None
        if number is not None and (row["label"], number) in continued:
            continue
        messages = msgspec.json.decode(row["messages"])
        while number is not None:
            messages[replies[number]["message"]]["turn"] = number
            number = replies[number]["parent"]
        branches.append(Conversation(messages, row["label"], msgspec.json.decode(row["tools"])))
    main = [branch for branch in branches if branch.label == MAIN_LABEL] or branches or [Conversation()]
    main[-1].branches = branches
    return main[-1]
