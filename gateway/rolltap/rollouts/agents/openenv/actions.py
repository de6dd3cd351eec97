"""Translates between OpenEnv's actions and observations, and the tools and texts that a model knows."""

import json
from typing import Any, NamedTuple

from rolltap.rollouts.agents.environment import tool_schema
from rolltap.utils.json import Json

ACTION_TOOL = "act"
# A server whose action has one of these titles offers MCP tools.
_MCP_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")


class Actions(NamedTuple):
    tools: list[Json]
    are_mcp: bool

    @property
    def names(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.tools]

    def of_call(self, name: str, arguments: Json) -> Json:
        if self.are_mcp:
            return {"type": "call_tool", "tool_name": name, "arguments": arguments}
        # The model is not offered `metadata`, which a server may trust as its client's own.
        return {key: value for key, value in arguments.items() if key != "metadata"}


def offers_mcp(schema: Json) -> bool:
    return schema.get("title") in _MCP_ACTIONS


def schema_actions(schema: Json) -> Actions:
    """Return one tool, whose parameters are the action's fields."""
    properties = {
        name: {key: value for key, value in field.items() if key != "title"}
        for name, field in schema.get("properties", {}).items()
        if name != "metadata"
    }
    parameters = {"type": "object", "properties": properties}
    parameters |= {key: schema[key] for key in ("required", "$defs") if key in schema}
    description = schema.get("description") or "Take one action in the environment."
    return Actions([tool_schema(ACTION_TOOL, description, parameters)], are_mcp=False)


def mcp_actions(tools: list[Json]) -> Actions:
    schemas = [tool_schema(tool["name"], tool["description"], tool["input_schema"]) for tool in tools]
    return Actions(schemas, are_mcp=True)


def observation_text(reply: Json) -> str:
    """Return what the model reads. That is the `metadata` only if the observation has nothing else."""
    observation = dict(reply.get("observation") or {})
    metadata = observation.pop("metadata", None) or reply.get("metadata")
    if "tool_name" in observation and observation.keys() <= {"tool_name", "result", "error"}:
        error = observation.get("error")
        return f"Error: {error.get('message')}" if error else _result_text(observation.get("result"))
    shown = {name: value for name, value in observation.items() if value not in (None, "")} or metadata or {}
    if len(shown) == 1 and isinstance(text := next(iter(shown.values())), str):
        return text
    return "\n".join(
        f"{name}:\n{value}" if isinstance(value, str) and "\n" in value else f"{name}: {_text(value)}"
        for name, value in shown.items()
    )


def error_text(error: Json) -> str:
    problems = [
        f"{'.'.join(map(str, problem.get('loc', ())))}: {problem.get('msg')}"
        for problem in error.get("errors") or ()
    ]
    return f"Error: {'; '.join(problems) or error.get('message')}"


def _result_text(result: Any) -> str:
    if isinstance(result, dict) and isinstance(parts := result.get("content"), list):
        return "\n".join(
            part["text"] if "text" in part else f"[The {part.get('type')} is left out.]" for part in parts
        )
    return _text(result)


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
