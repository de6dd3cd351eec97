"""Describes a Python function to the model, and checks the arguments that the model gives it."""

import inspect
import re
import typing
from collections.abc import Callable
from typing import Annotated, Any

import docstring_parser
import pydantic

from rolltap.errors import SetupError
from rolltap.rollouts.agents.environment import tool_schema
from rolltap.utils.json import Json

# Providers refuse any other name.
_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_PROBLEMS_SHOWN = 5


class BadArguments(Exception):
    """The message tells the model what to correct."""


class Signature:
    """Raises SetupError for a function that a model could not call."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        if not _NAME.fullmatch(name):
            raise SetupError(
                f"A tool cannot be called {name!r}. Name it with up to 64 letters, digits and _."
            )
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise _unusable(name, "it yields. Have it return its result")
        # A partial has its function's hints and docstring.
        described = getattr(function, "func", function)
        docstring = docstring_parser.parse(inspect.getdoc(described) or "")
        notes = {entry.arg_name: entry.description for entry in docstring.params}
        try:
            fixed = getattr(function, "keywords", {})
            parameters = inspect.signature(function, eval_str=True).parameters.values()
            self._parameters = [parameter for parameter in parameters if parameter.name not in fixed]
            # The fields are numbered, since a parameter may have a name that pydantic keeps for itself.
            fields: dict[str, Any] = {
                f"p{index}": _field(name, parameter, notes.get(parameter.name))
                for index, parameter in enumerate(self._parameters)
            }
            self._model = pydantic.create_model(
                name, __config__=pydantic.ConfigDict(extra="forbid"), **fields
            )
            schema = self._model.model_json_schema()
        except (
            NameError,
            AttributeError,
            TypeError,
            ValueError,
            SyntaxError,
            pydantic.PydanticUserError,
        ) as error:
            cause = re.split(r"\. |\n", str(error))[0].rstrip(".")
            raise _unusable(name, f"{cause}. Give its parameters types that JSON can hold") from None
        schema.pop("additionalProperties", None)
        self.schema = tool_schema(name, (docstring.description or "").strip(), simplified(schema))

    def bind(self, arguments: Json) -> tuple[list[object], Json]:
        """Return the positional and keyword arguments of a call. Raises BadArguments."""
        try:
            values = self._model.model_validate(arguments)
        except pydantic.ValidationError as error:
            problems = [f"`{'.'.join(map(str, entry['loc']))}`: {entry['msg']}." for entry in error.errors()]
            raise BadArguments(" ".join(problems[:_PROBLEMS_SHOWN])) from None
        positional, keywords = [], {}
        for parameter, (_, value) in zip(self._parameters, values, strict=True):
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[parameter.name] = value
        return positional, keywords


def simplified(schema: Json) -> Json:
    """Return a JSON schema without titles, references or nullable unions, which templates may not show."""
    definitions = schema.get("$defs", {})
    is_recursive = False

    def visit(node: Any, within: frozenset[str]) -> Any:
        nonlocal is_recursive
        if not isinstance(node, dict):
            return node
        node = {key: value for key, value in node.items() if key not in ("title", "$defs")}
        if (name := str(node.get("$ref", "")).removeprefix("#/$defs/")) in definitions:
            if name not in within:
                del node["$ref"]
                return visit(definitions[name] | node, within | {name})
            is_recursive = True
        if node.get("default", ...) is None and (options := node.get("anyOf", []))[1:] == [{"type": "null"}]:
            del node["anyOf"], node["default"]
            return visit(options[0] | node, within)
        if isinstance(properties := node.get("properties"), dict):
            node["properties"] = {key: visit(value, within) for key, value in properties.items()}
        for key in node.keys() & {"items", "additionalProperties", "anyOf", "oneOf", "allOf", "prefixItems"}:
            value = node[key]
            node[key] = (
                [visit(item, within) for item in value] if isinstance(value, list) else visit(value, within)
            )
        return node

    plain: Json = visit(schema, frozenset())
    return plain | ({"$defs": definitions} if is_recursive else {})


def _field(tool: str, parameter: inspect.Parameter, note: str | None) -> tuple[object, object]:
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise _unusable(tool, f"it takes {parameter}. Name each of its parameters")
    hint, default = parameter.annotation, parameter.default
    if hint is parameter.empty:
        raise _unusable(tool, f"`{parameter.name}` has no type. Write it like `{parameter.name}: str`")
    if typing.get_origin(hint) is Annotated:
        note = next((extra for extra in hint.__metadata__ if isinstance(extra, str)), note)
    details: dict[str, Any] = {"description": note} if note else {}
    field = pydantic.Field(alias=parameter.name, **details)
    return Annotated[hint, field], ... if default is parameter.empty else default


def _unusable(name: str, problem: str) -> SetupError:
    return SetupError(f"`{name}` cannot be a tool: {problem}, or start its name with _ if it is none.")
