"""Holds the `calls` grader, which compares the policy's tool calls with a task's `expected_calls`."""

import json
import re
from typing import NamedTuple

from rolltap.tasks.answers import after_thinking, without_thinking
from rolltap.tasks.calls import EXPECTED_CALLS, offered_tools
from rolltap.tasks.fields import BadField, find_list, parsed
from rolltap.utils.json import Json

# Among an argument's accepted values, this says that it may be left out.
_OPTIONAL = ""
# BFCL compares texts without these characters.
_IGNORED = re.compile(r"[ ,./_*^-]")
# A provider leaves a call that it cannot parse in the text, with no flag. Models' calls begin with these.
_CALL_MARKER = re.compile(
    r"<[/|\uff5c]?(?:minimax:)?(?:tool[_\u2581]call|function_calls>|function=|DSML|python_tag)|\[TOOL_CALLS\]"
)
_NAME_IN_JSON = re.compile(r'\{\s*"name"\s*:\s*"([^"]*)')


class _Call(NamedTuple):
    name: str
    arguments: object


class _Expected(NamedTuple):
    name: str
    # This has each argument's value or, unless it is exact, a list of the values that are accepted.
    arguments: Json
    is_exact: bool
    schema: Json

    def allows(self, call: _Call) -> bool:
        if call.name != self.name or not isinstance(call.arguments, dict):
            return False
        if self.is_exact:
            return _equal(call.arguments, self.arguments)
        return _fits(call.arguments, self.schema) and _accepted(call.arguments, self.arguments)


class Calls:
    def __init__(self, task: Json) -> None:
        if (listed := find_list(task, EXPECTED_CALLS)) is None:
            raise BadField("it has no `expected_calls`. Fill that in, with [] if no tool should be called.")
        functions = [tool["function"] for tool in offered_tools(task)]
        schemas = {function["name"]: function.get("parameters", {}) for function in functions}
        self.expected = [_expected(entry, schemas) for entry in listed]
        self._tool_names = set(schemas)

    def score(self, replies: list[Json]) -> float:
        """Return 1 if the policy's replies make the expected calls, in any order, and no other."""
        if any(map(self._has_broken_call, replies)):
            return 0.0
        made = [call["function"] for reply in replies for call in reply.get("tool_calls", ())]
        if len(made) != len(self.expected):
            return 0.0
        if not made:
            # Silence is no decision that none of the tools fits.
            return float(any(without_thinking(str(reply["content"] or "")).strip() for reply in replies))
        try:
            calls = [_Call(call["name"], json.loads(call["arguments"] or "{}")) for call in made]
        except (ValueError, RecursionError):
            return 0.0
        candidates = [
            [index for index, call in enumerate(calls) if expected.allows(call)] for expected in self.expected
        ]
        return float(_can_pair(candidates))

    def _has_broken_call(self, reply: Json) -> bool:
        text = after_thinking(str(reply.get("content") or ""))
        names_tool = not self._tool_names.isdisjoint(_NAME_IN_JSON.findall(text))
        return bool(reply.get("malformed_call") or names_tool or _CALL_MARKER.search(text))


def _expected(entry: object, schemas: dict[str, Json]) -> _Expected:
    call = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(call, dict) or not isinstance(name := call.get("name"), str):
        raise BadField('each of its `expected_calls` needs the form {"name": "add", "arguments": {"a": 1}}.')
    if name not in schemas:
        raise BadField(
            f"it expects a call of {name!r:.40}, which is not among its `tools`. Correct the name."
        )
    if unknown := call.keys() - {"name", "arguments", "accepted"}:
        raise BadField(f"its call of {name} has `{min(unknown)}`. Put the values under `arguments`.")
    is_exact = "accepted" not in call
    arguments = parsed(call.get("arguments", {}) if is_exact else call["accepted"])
    if not isinstance(arguments, dict) or not (is_exact or _has_lists(arguments)):
        raise BadField(
            f'its call of {name} needs `arguments` such as {{"a": 1}}, or `accepted` such as {{"a": [1, 2]}}.'
        )
    return _Expected(name, arguments, is_exact, schemas[name])


def _has_lists(arguments: Json) -> bool:
    return all(isinstance(values, list) for values in arguments.values())


def _equal(given: object, wanted: object) -> bool:
    """Compare as JSON does, where 1 is 1.0 but is not true."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_equal(given[name], wanted[name]) for name in given)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_equal, given, wanted))
    return given == wanted and isinstance(given, bool) == isinstance(wanted, bool)


def _fits(arguments: Json, schema: Json) -> bool:
    """Say whether the arguments are the tool's own, include the required ones, and have integers as such."""
    properties = schema.get("properties", {})
    if not set(schema.get("required", ())) <= arguments.keys() <= properties.keys():
        return False
    floats = [properties[name] for name, value in arguments.items() if isinstance(value, float)]
    return not any(isinstance(part, dict) and part.get("type") == "integer" for part in floats)


def _accepted(given: object, wanted: object) -> bool:
    """Compare as BFCL does. An object in `wanted` has a list of accepted values for each of its keys."""
    if isinstance(given, str) and isinstance(wanted, str):
        return _standard(given) == _standard(wanted)
    if isinstance(given, list) and isinstance(wanted, list):
        return len(given) == len(wanted) and all(map(_accepted, given, wanted))
    if not (isinstance(given, dict) and isinstance(wanted, dict) and _has_lists(wanted)):
        return _equal(given, wanted)
    return given.keys() <= wanted.keys() and all(
        any(_accepted(given[name], value) for value in values) if name in given else _OPTIONAL in values
        for name, values in wanted.items()
    )


def _standard(text: str) -> str:
    return _IGNORED.sub("", text).lower().replace("'", '"')


def _can_pair(candidates: list[list[int]]) -> bool:
    """Say whether each expected call can have one of its candidates to itself."""
    owners: dict[int, int] = {}

    def place(expected: int, tried: set[int]) -> bool:
        for call in candidates[expected]:
            if call not in tried:
                tried.add(call)
                if call not in owners or place(owners[call], tried):
                    owners[call] = expected
                    return True
        return False

    return all(place(expected, set()) for expected in range(len(candidates)))
