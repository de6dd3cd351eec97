"""The ways in which models write reasoning and tool calls, as data for the parser."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from rolltap.chat import Json
from rolltap.templates.arguments import typed_arguments

# A tool's name, and its arguments as a JSON object.
Call = tuple[str, str]


@dataclass(frozen=True)
class ReasoningFormat:
    name: str
    opener: str
    closer: str


@dataclass(frozen=True)
class CallFormat:
    name: str
    opener: str
    closer: str
    # From the text between the markers and each tool's schema to the calls. None if it is malformed.
    read: Callable[[str, dict[str, Json]], list[Call] | None]
    # What follows the opener in any call, and in a call of the named tool: `tool_choice` prefills it.
    begin: Callable[[str | None], str]
    # The text between the markers, for templates that ask for this format but do not render it.
    write: Callable[[str, Json], str] | None = None


class _JsonCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw(b"{}")


def _read_json(body: str, schemas: dict[str, Json]) -> list[Call] | None:
    try:
        call = msgspec.json.decode(body, type=_JsonCall)
        text = bytes(call.arguments or call.parameters).decode()
        value = msgspec.json.decode(text)
        if value is None or isinstance(value, str):
            text = value or "{}"
            value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
    return [(call.name, text)] if call.name and isinstance(value, dict) else None


def _typed(name: str, texts: list[tuple[str, str]], schemas: dict[str, Json]) -> list[Call]:
    return [(name, json.dumps(typed_arguments(texts, schemas.get(name, {})), ensure_ascii=False))]


def _pairs(pattern: re.Pattern[str], text: str) -> list[tuple[str, str]] | None:
    """The (name, value) matches that make up the whole of the text."""
    pairs, position = [], 0
    while found := pattern.match(text, position):
        pairs.append((found[1], found[2]))
        position = found.end()
    return None if text[position:].strip() else pairs


_XML_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_XML_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)


def _read_xml(body: str, schemas: dict[str, Json]) -> list[Call] | None:
    function = _XML_FUNCTION.fullmatch(body.strip())
    if function is None or (texts := _pairs(_XML_PARAMETER, function[2])) is None:
        return None
    return _typed(function[1], texts, schemas)


_KEY_VALUE_NAME = re.compile(r"\s*([\w.:-]+)")
_KEY_VALUE = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)


def _read_key_values(body: str, schemas: dict[str, Json]) -> list[Call] | None:
    name = _KEY_VALUE_NAME.match(body)
    if name is None or (texts := _pairs(_KEY_VALUE, body[name.end() :])) is None:
        return None
    return _typed(name[1], texts, schemas)


REASONING_FORMATS = [ReasoningFormat("think", "<think>", "</think>")]

CALL_FORMATS = [
    CallFormat(
        "json",
        "<tool_call>",
        "</tool_call>",
        read=_read_json,
        begin=lambda name: '\n{"name":' + (f' {json.dumps(name)}, "arguments":' if name else ""),
        write=lambda name, value: f"\n{json.dumps({'name': name, 'arguments': value}, ensure_ascii=False)}\n",
    ),
    CallFormat(
        "xml",
        "<tool_call>",
        "</tool_call>",
        read=_read_xml,
        begin=lambda name: "\n<function" + (f"={name}>\n" if name else ""),
    ),
    CallFormat("glm", "<tool_call>", "</tool_call>", read=_read_key_values, begin=lambda name: name or ""),
]
