"""From the text of tool calls to the calls. Each reader raises ValueError if the text is malformed."""

import html
import json
import re
from typing import NamedTuple

import msgspec

from rolltap.chat import Json
from rolltap.templates.arguments import typed_arguments
from rolltap.templates.literals import Cursor

# Each tool's parameter schema, by the tool's name.
Schemas = dict[str, Json]


class Call(NamedTuple):
    name: str
    # An object, or the JSON text of one.
    arguments: Json | str
    # The letters or digits by which the model named this call, in formats where it does.
    tag: str = ""


def _all(pattern: str, text: str) -> list[re.Match[str]]:
    """The matches that, with space between them, make up the whole of the text."""
    compiled, found, position = re.compile(rf"\s*+{pattern}", re.DOTALL), [], 0
    while match := compiled.match(text, position):
        found.append(match)
        position = match.end()
    if text[position:].strip():
        raise ValueError("there is other text among the calls")
    return found


def _one(pattern: str, text: str) -> re.Match[str]:
    [found] = _all(pattern + r"\s*\Z", text)
    return found


class _JsonCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()
    args: msgspec.Raw = msgspec.Raw()
    id: str | int | None = None

    def given(self) -> bytes:
        return bytes(self.arguments or self.parameters or self.args)

    def call(self) -> Call:
        text = self.given().decode() or "null"
        if text == "null" or text.startswith('"'):
            text = msgspec.json.decode(text) or "{}"
        return Call(self.name, text, str(self.id or ""))


_JSON_CALLS = msgspec.json.Decoder(_JsonCall | list[_JsonCall])


def json_object(body: str, schemas: Schemas) -> list[Call]:
    found = _JSON_CALLS.decode(body)
    return [call.call() for call in (found if isinstance(found, list) else [found])]


def bare_json(body: str, schemas: Schemas) -> list[Call]:
    found = msgspec.json.decode(body, type=_JsonCall)
    if not found.given() and found.name not in schemas:
        raise ValueError("it is an answer in JSON")
    return [found.call()]


def _typed(name: str, pairs: list[re.Match[str]], schemas: Schemas) -> Call:
    return Call(name, typed_arguments([(pair[1], pair[2]) for pair in pairs], schemas.get(name, {})))


def xml(body: str, schemas: Schemas) -> list[Call]:
    function = _one(r"<function=([^>\n]+)>(.*)</function>", body)
    # A value may spell the closing tag, so it ends only where another parameter or the end follows.
    pairs = _all(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*+(?:<parameter=|\Z))", function[2])
    return [_typed(function[1], pairs, schemas)]


def key_values(body: str, schemas: Schemas) -> list[Call]:
    call = _one(r"([\w.:-]++)(.*)", body)
    pair = r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*+(?:<arg_key>|\Z))"
    return [_typed(call[1], _all(pair, call[2]), schemas)]


def invocations(body: str, schemas: Schemas) -> list[Call]:
    """`invoke` elements that hold `parameter` elements, under any prefix."""
    calls = []
    for call in _all(r'<([^<>]{0,20}?)invoke name="([^"]*)">(.*?)</\1invoke>(?=\s*+(?:<\1invoke |\Z))', body):
        name, tag = html.unescape(call[2]), re.escape(call[1]) + "parameter"
        pairs = _all(
            rf'<{tag} name="([^"]*)"(?: string="(true|false)")?>(.*?)</{tag}>(?=\s*+(?:<{tag} |\Z))', call[3]
        )
        bare = [(html.unescape(pair[1]), pair[3]) for pair in pairs if not pair[2]]
        declared = {
            pair[1]: pair[3] if pair[2] == "true" else msgspec.json.decode(pair[3])
            for pair in pairs
            if pair[2]
        }
        calls.append(Call(name, typed_arguments(bare, schemas.get(name, {})) | declared))
    return calls


def _python(body: str, *, escaped: bool) -> list[Call]:
    cursor = Cursor(body)

    def call() -> Call:
        name = cursor.word()
        cursor.expect("(")
        return Call(name, cursor.pairs("=", cursor.value if escaped else cursor.unescaped_value, ")"))

    calls = cursor.items(call, "]") if cursor.accept("[") else []
    while not cursor.at_end():
        calls.append(call())
    return calls


def python(body: str, schemas: Schemas) -> list[Call]:
    return _python(body, escaped=True)


def unescaped_python(body: str, schemas: Schemas) -> list[Call]:
    return _python(body, escaped=False)


def gemma(body: str, schemas: Schemas) -> list[Call]:
    call = _one(r"call:([^{\s]+)\{(.*)", body)
    cursor = Cursor(call[2])
    arguments = cursor.pairs(":", cursor.value, "}")
    cursor.expect_end()
    return [Call(call[1], arguments)]


_MISTRAL_NAME = re.compile(r"\s*([^\[\s]+)\s*(?:\[CALL_ID\](\w+))?\[ARGS\]\s*")


def mistral(body: str, schemas: Schemas) -> list[Call]:
    calls = []
    while head := _MISTRAL_NAME.match(body):
        end = json.JSONDecoder().raw_decode(body, head.end())[1]
        calls.append(Call(head[1], body[head.end() : end], head[2] or ""))
        body = body[end:].lstrip().removeprefix("[TOOL_CALLS]")
    if body.strip():
        raise ValueError("there is other text among the calls")
    return calls


def fenced_deepseek(body: str, schemas: Schemas) -> list[Call]:
    pattern = r"<｜tool▁call▁begin｜>function<｜tool▁sep｜>(\S+)\s+```json(.*?)```\s*<｜tool▁call▁end｜>"
    return [Call(call[1], call[2].strip()) for call in _all(pattern, body)]


def deepseek(body: str, schemas: Schemas) -> list[Call]:
    pattern = r"<｜tool▁call▁begin｜>([^<\s]+)<｜tool▁sep｜>(.*?)<｜tool▁call▁end｜>"
    return [Call(call[1], call[2].strip()) for call in _all(pattern, body)]


def kimi(body: str, schemas: Schemas) -> list[Call]:
    pattern = (
        r"<\|tool_call_begin\|>\s*(?:functions\.)?([^<\s]+):(\d+)\s*"
        r"<\|tool_call_argument_begin\|>(.*?)<\|tool_call_end\|>"
    )
    return [Call(call[1], call[3].strip(), call[2]) for call in _all(pattern, body)]


# These three get a whole section, with its header.


def harmony(section: str, schemas: Schemas) -> list[Call]:
    header, arguments = section.split("<|message|>", 1)
    [name] = re.findall(r"to=(?:functions\.)?([^\s<]+)", header)
    return [Call(name, arguments.strip())]


def muse(section: str, schemas: Schemas) -> list[Call]:
    _, body = section.split("<|message|>", 1)
    return invocations(_one(r"<atem:function_calls>(.*)</atem:function_calls>", body)[1], schemas)


def inkling(section: str, schemas: Schemas) -> list[Call]:
    _, body = section.split("<|content_invoke_tool_json|>", 1)
    return json_object(body, schemas)
