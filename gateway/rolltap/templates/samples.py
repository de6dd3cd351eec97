"""The small conversations with which a template is probed."""

import json

from rolltap.chat import Image, Json, Message, Setup, ToolCall

TOOL_NAME, ITEM = "probe_tool", "ProbeItem"


def _setup(**function: object) -> Setup:
    return Setup(json.dumps([{"type": "function", "function": {"name": TOOL_NAME, **function}}]))


_PROPERTIES: Json = {
    "count": {"type": "integer", "description": "How many."},
    "item": {"type": "string", "description": "Which item."},
}
PLAIN = Setup()
TOOLS = _setup(
    description="Weighs items.",
    parameters={"type": "object", "properties": _PROPERTIES, "required": ["item"]},
)
BARE_TOOL = _setup()

RULES, LATE_RULES = Message("system", "ProbeRules"), Message("system", "ProbeLateRules")
ASK, ASK_AGAIN = Message("user", "ProbeAsk"), Message("user", "ProbeAgain")
SHOW = Message("user", "?", images=(Image(),))
ANSWER = Message("assistant", "ProbeAnswer")
THOUGHT = Message("assistant", "ProbeAnswer", reasoning="ProbeThought")


def exchange(*items: str, content: str = "", reasoning: str = "") -> list[Message]:
    """A reply with a call for each item, then their results."""
    calls = tuple(
        ToolCall(f"probe{index:04}", TOOL_NAME, json.dumps({"count": 2, "item": item}))
        for index, item in enumerate(items)
    )
    results = [Message("tool", "ProbeResult", tool_call_id=call.id) for call in calls]
    return [Message("assistant", content, reasoning, calls), *results]


CALL, RESULT = exchange(ITEM)
# Tells apart the formats that differ only in what they escape.
AWKWARD_CALL, _ = exchange('it\'s "C:\\new"\nand é')
