"""Reads tasks that offer tools, and are graded by the calls that the model makes. No tool is run."""

from rolltap.tasks import fields
from rolltap.tasks.fields import BadField, find_list
from rolltap.utils.json import Json

TOOLS = ("tools",)
EXPECTED_CALLS = ("expected_calls",)


def offered_tools(task: Json) -> list[Json]:
    """Return the tools of a task with `expected_calls`, as Chat Completions takes them. Others have none."""
    if not fields.has(task, EXPECTED_CALLS):
        return []
    listed = find_list(task, TOOLS) or []
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in listed]
    if not functions or not all(map(_is_function, functions)):
        raise BadField('it needs `tools`, a list such as [{"name": "add", "parameters": {...}}].')
    return [{"type": "function", "function": function} for function in functions]


def _is_function(function: object) -> bool:
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return False
    parameters = function.get("parameters", {})
    return isinstance(parameters, dict) and isinstance(parameters.get("properties", {}), dict)
