"""Reads whole replies with transformers' parser, by the `response_template` that a tokenizer ships."""

import msgspec

from rolltap.chat import Json, Message, Setup
from rolltap.templates.calls.base import Call
from rolltap.templates.grammar import ShippedReader, issue


class _Function(msgspec.Struct):
    name: str
    arguments: Json = {}


class _Call(msgspec.Struct):
    function: _Function


class _Parsed(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: list[_Call] | None = None


def shipped_reader(response_template: Json | None) -> ShippedReader | None:
    if not response_template:
        return None
    try:
        from transformers.utils.chat_parsing import parse_response
    except ImportError:
        return None
    return lambda text, prompt, tools: parse_response(text, response_template, prefix=prompt, tools=tools)


def read_shipped(reader: ShippedReader, text: str, prompt: str, setup: Setup, *, truncated: bool) -> Message:
    try:
        parsed = msgspec.convert(reader(text, prompt, setup.tools), _Parsed)
        calls = [
            issue(Call(call.function.name, call.function.arguments), {}) for call in parsed.tool_calls or ()
        ]
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        return Message("assistant", text, malformed_call=bool(setup.tools))
    if calls and (truncated or not setup.tools):
        return Message("assistant", text, malformed_call=bool(setup.tools))
    return Message(
        "assistant", parsed.content or "", parsed.reasoning_content or parsed.thinking or "", tuple(calls)
    )
