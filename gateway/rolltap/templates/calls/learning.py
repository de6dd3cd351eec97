"""Derives a format from how a template writes calls whose names, keys and values can be found again."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, get_args

from rolltap.templates.calls.framed import Framed
from rolltap.templates.calls.shapes import (
    ARGUMENTS,
    JsonArguments,
    JsonObject,
    KeyPath,
    Literals,
    Named,
    Shape,
)
from rolltap.templates.calls.tagged import Quoting, Tagged
from rolltap.templates.markers import ID, KEY, NAME, shared_end, shared_start
from rolltap.templates.probe.samples import CALL_ID, ITEM, ITEM_KEY, NOTE, NOTE_KEY, TOOL_NAME
from rolltap.utils.json import Json

# From each call's arguments to the text of a reply that makes those calls. Empty if the template refuses.
Write = Callable[[list[Json]], str]

_STRINGS = {ITEM_KEY: ITEM, NOTE_KEY: NOTE}
_NUMBER = 7319
_COUNTER = re.compile(r"(?<![\w])\d(?![\w])")
_VALUES = re.compile(f"{NAME}(.*?){ITEM_KEY}(.*?){ITEM}(.*?){NOTE_KEY}(.*?){NOTE}", re.DOTALL)
_LITERAL = re.compile(r"\s*([=:])\s*(\S*)")


class _Found(NamedTuple):
    """One call in a text, with the shapes that it may have."""

    start: int
    end: int
    shapes: list[Shape]


def learn(write: Write, instructions: str) -> list[Framed]:
    """The formats that would write so, likeliest first. They differ in how they quote strings."""
    one, two = (_with_placeholders(write([_STRINGS] * count)) for count in (1, 2))
    one, two = _with_counters(one, two)
    found = _find(one, 0, _with_placeholders(write([_STRINGS | {ITEM_KEY: _NUMBER}])))
    if found is None:
        return []
    before, after = one[: found.start], one[found.end :]
    first = _find(two, 0, "")
    second = first and _find(two, first.end, "")
    between = two[first.end : second.start] if first and second else after + before
    forms = [Framed(before, shape, between, after) for shape in found.shapes]
    return [replace(form, lead=_lead(form, instructions)) for form in forms]


def _with_placeholders(text: str) -> str:
    return re.sub(rf"{CALL_ID}\d{{4}}", ID, text.replace(TOOL_NAME, NAME))


def _with_counters(one: str, two: str) -> tuple[str, str]:
    """A template may number the calls itself."""
    if len(set(_COUNTER.findall(two))) > len(set(_COUNTER.findall(one))):
        return _COUNTER.sub(ID, one), _COUNTER.sub(ID, two)
    return one, two


def _find(text: str, start: int, with_number: str) -> _Found | None:
    return _json_object(text, start) or _named(text, start, with_number)


def _objects(text: str, start: int, end: int) -> Iterator[tuple[int, int, Json]]:
    """The JSON objects that open in this part of the text, outermost first."""
    # A number's placeholder stands without quotes. Digits of the same length keep every position.
    valid = re.sub(f'(?<!"){ID}(?!")', "1" * len(ID), text)
    for brace in re.compile(r"\{").finditer(valid, start, end):
        with suppress(ValueError):
            value, stop = json.JSONDecoder().raw_decode(valid, brace.start())
            yield brace.start(), stop, value


def _paths(value: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    yield path, value
    for key, inner in value.items() if isinstance(value, dict) else ():
        yield from _paths(inner, (*path, key))


def _json_object(text: str, start: int) -> _Found | None:
    for begin, end, value in _objects(text, start, text.find(NAME, start)):
        fields = list(_paths(value))
        name_at, arguments_at, id_at = (
            next((path for path, field in fields if field == wanted), ()) for wanted in (NAME, _STRINGS, ID)
        )
        if not arguments_at or not (name_at or value.keys() == {NAME}):
            continue
        arguments = rf'"?\{{\s*\\?"{ITEM_KEY}.*?{NOTE}\\?"\s*\}}(?:"(?=\s*[,}}]))?'
        written = re.sub(arguments, ARGUMENTS, text[begin:end], count=1, flags=re.DOTALL)
        return _Found(begin, end, [JsonObject(written, name_at, arguments_at, id_at or ("id",))])
    return None


def _named(text: str, start: int, with_number: str) -> _Found | None:
    found = _VALUES.search(text, start)
    if found is None:
        return None
    # An ID before the name is part of the call.
    begin = text.find(ID, start, found.start())
    begin = found.start() if begin < 0 else begin
    for brace, end, value in _objects(text, found.start(), found.end(1)):
        if value == _STRINGS:
            return _Found(begin, end, [Named(text[begin:brace], JsonArguments())])
    return _literals(text, begin, found) or _tagged(text, begin, found, with_number)


def _literals(text: str, begin: int, found: re.Match[str]) -> _Found | None:
    head = text[begin : found.end(1)].rstrip()
    brackets = {"(": "()", "{": "{}"}.get(head[-1])
    assignment = _LITERAL.fullmatch(found[2])
    if not (brackets and assignment):
        return None
    assign, quote = assignment.groups()
    closing = re.compile(rf"{re.escape(quote)}[\s,]*{re.escape(brackets[1])}").match(text, found.end())
    if not closing or found[3].removeprefix(quote).strip() not in (",", ""):
        return None
    if quote.strip("'\""):
        kinds = [Literals(brackets, assign, quote)]
    else:
        kinds = [Literals(brackets, assign), Literals(brackets, assign, escaped=False)]
    return _Found(begin, closing.end(), [Named(head[:-1], kind) for kind in kinds])


def _tagged(text: str, begin: int, found: re.Match[str], with_number: str) -> _Found | None:
    head = text[begin : found.end(1)]
    before_value = found[2]
    between = found[3].replace(ITEM_KEY, KEY)
    rest = text[found.end() :].replace(NOTE_KEY, KEY, between.count(KEY))
    after_value = between[: shared_start(between, rest)].rstrip()
    following = between[len(after_value) :]
    key_start = shared_end(following, found[1])
    before_key = following[key_start:]
    if not (after_value.strip() and before_value.strip()):
        return None
    end = found.end() + len(rest[: shared_start(rest, after_value)].replace(KEY, NOTE_KEY))
    head = head[: shared_end(head, before_key)] if before_key else head

    tagged = Tagged(before_key, before_value, after_value, following[:key_start])
    number = re.search(f"{ITEM_KEY}(.*?){_NUMBER}", with_number, re.DOTALL)
    before_number = number[1] if number else before_value
    if before_value == before_number + '"':
        kinds = [replace(tagged, before_value=before_number, after_value=after_value[1:], quoting="json")]
    else:
        attributes = re.findall(r' \w+="\w+"', before_value)
        attribute = next((one for one in attributes if one not in before_number), "")
        quotings = [quoting for quoting in get_args(Quoting) if quoting != "json"]
        kinds = [replace(tagged, string_attribute=attribute, quoting=quoting) for quoting in quotings]
    return _Found(begin, end, [Named(head, kind) for kind in kinds])


def _lead(form: Framed, instructions: str) -> str:
    if form.opener or not isinstance(form.shape, JsonObject) or not form.shape.name_at:
        return ""
    example = re.search(rf'\b([A-Za-z_]{{3,}})\[\{{"{re.escape(form.shape.name_at[0])}"', instructions)
    return example[1] if example else ""
