"""This module ties a model's reasoning and call formats to its vocabulary, and reads calls out of text."""

import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import msgspec

from rolltap.chat import Message, TemplateInputs, ToolCall
from rolltap.templates.calls.base import CallFormat, ParsedCall, Schemas
from rolltap.templates.calls.shapes import to_json
from rolltap.templates.detokenizer import Marks
from rolltap.templates.formats import ReasoningFormat, Sections
from rolltap.templates.markers import ID_PATTERN, is_tag
from rolltap.templates.vocabulary import Vocabulary, any_of
from rolltap.utils.json import Json

# This takes a reply's text, its prompt's end and the tools, and returns a message in transformers' form.
ShippedReader = Callable[[str, str, list[Json]], Json]

_TAG = re.compile(ID_PATTERN)
_TAGGED_ID = re.compile(rf"call_[0-9a-f]{{24}}_({_TAG.pattern})")


@dataclass(frozen=True, eq=False)
class OutputFormat:
    vocabulary: Vocabulary
    reasoning: ReasoningFormat | Sections | None = None
    calls: CallFormat | None = None
    stop_ids: frozenset[int] = frozenset()
    # A reader for the tokenizer's own `response_template`, used when none of Rolltap's formats fits.
    shipped: ShippedReader | None = None
    # The tags around an answer, or the words that open one, which are not part of the answer.
    wrappers: tuple[str, ...] = ()

    @cached_property
    def sections(self) -> Sections | None:
        return self.reasoning if isinstance(self.reasoning, Sections) else None

    @cached_property
    def thinking(self) -> ReasoningFormat | None:
        return self.reasoning if isinstance(self.reasoning, ReasoningFormat) else None

    @cached_property
    def marks(self) -> Marks:
        forms = filter(None, (self.reasoning, self.calls))
        return Marks(
            self.vocabulary, [*self.wrappers, *(marker for form in forms for marker in form.markers)]
        )

    @cached_property
    def skip_token_ids(self) -> frozenset[int]:
        return self.stop_ids.union(self.marks.by_id, () if self.shipped else self.vocabulary.special)

    def opens_reasoning(self, prompt: str) -> bool:
        """Return whether a prompt ends inside the model's reasoning."""
        return self.thinking is not None and prompt[-64:].rstrip().endswith(self.thinking.opener)

    def stops_at(self, token: str) -> bool:
        return self.vocabulary.added[token] in self.stop_ids

    def hides_a_call(self, content: str, reasoning: str, schemas: Schemas) -> bool:
        """Return whether the content or reasoning seems to hold a tool call that could not be parsed."""
        if self.sections:
            # An opener within the text means that one section has run on into the next.
            return any(opener in text for opener in self.sections.openers for text in (content, reasoning))
        return bool(content and self.calls and self.calls.resembles(content, schemas))

    def split(
        self, body: str, schemas: Schemas, *, has_content: bool, truncated: bool
    ) -> list[str | ToolCall]:
        """Split marked text into calls and other text.

        `has_content` says whether any content came before it.
        """
        text, disguises = self.marks.shield(body)
        parts: list[str | ToolCall] = []
        position = 0
        blocks = self._blocks(text, disguises, schemas, has_content=has_content, truncated=truncated)
        for start, end, calls in blocks:
            parts += [text[position:start], *calls]
            position = end
        parts.append(text[position:])
        return [
            self._as_content(part, disguises) if isinstance(part, str) else part for part in parts if part
        ]

    def last_calls(self, body: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """Return the text before the calls that end a marked text, and those calls."""
        text, disguises = self.marks.shield(body)
        last: list[ToolCall] = []
        blocks = list(self._blocks(text, disguises, schemas, has_content=True, truncated=False))
        for start, end, calls in reversed(blocks):
            if text[end:].strip():
                break
            text = text[:start]
            last = calls + last
        return _undisguised(text, disguises), last

    def _blocks(
        self, text: str, disguises: dict[str, str], schemas: Schemas, *, has_content: bool, truncated: bool
    ) -> Iterator[tuple[int, int, list[ToolCall]]]:
        """Yield the start, the end and the calls of each block of calls that can be parsed."""
        form = self.calls
        position = 0
        assert form is not None
        while position < len(text) and (trigger := self._trigger.search(text, position)):
            start = trigger.start()
            try:
                parsed, position = form.read(text, start, schemas, truncated=truncated)
                calls = [issue_call(call, disguises) for call in parsed]
            except (ValueError, msgspec.DecodeError, RecursionError):
                position = form.skip(text, start, schemas)
                continue
            # Without an opening marker, text within an answer is a call only if it names a known tool.
            marked = form.opener or self.sections or not (has_content or start)
            if marked or all(call.name in schemas for call in calls):
                yield start, position, calls

    @cached_property
    def _trigger(self) -> re.Pattern[str]:
        assert self.calls is not None
        return re.compile(r"\A" if self.sections else any_of(list(self.calls.triggers)))

    def _as_content(self, text: str, disguises: dict[str, str]) -> str:
        for wrapper in filter(is_tag, self.wrappers):
            text = text.replace(wrapper, "")
        return _undisguised(text, disguises)


def _undisguised(text: str, disguises: dict[str, str]) -> str:
    for disguise, marker in disguises.items():
        text = text.replace(disguise, marker)
    return text


def issue_call(call: ParsedCall, disguises: dict[str, str]) -> ToolCall:
    """Check a parsed call and give it an ID.

    The ID carries the model's own tag for the call, which templates repeat beside the result.
    """
    arguments = call.arguments
    text = arguments if isinstance(arguments, str) else to_json(arguments)
    for disguise, marker in disguises.items():
        text = text.replace(disguise, to_json(marker)[1:-1])
    tag = f"_{call.tag}" if _TAG.fullmatch(call.tag) else ""
    issued = ToolCall(f"call_{secrets.token_hex(12)}{tag}", call.name, text or "{}")
    if not call.name or issued.parsed() is None or any(disguise in call.name for disguise in disguises):
        raise ValueError("a call needs a name, and an object as its arguments")
    return issued


def tag_of(call_id: str) -> str | None:
    """Return the model's own tag from a call's ID, or None if the ID carries none."""
    match = _TAGGED_ID.fullmatch(call_id)
    return match[1] if match else None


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
    """Return a reader for a tokenizer's `response_template`, if it has one."""
    if not response_template:
        return None

    def read(text: str, prompt: str, tools: list[Json]) -> Json:
        # The import takes seconds, and most templates have a format that Rolltap reads itself.
        from transformers.utils.chat_parsing import parse_response

        parsed: Json = parse_response(text, response_template, prefix=prompt, tools=tools)
        return parsed

    return read


def read_shipped(
    reader: ShippedReader, text: str, prompt: str, inputs: TemplateInputs, *, truncated: bool
) -> Message:
    try:
        parsed = msgspec.convert(reader(text, prompt, inputs.tools), _Parsed)
        calls = [
            issue_call(ParsedCall(call.function.name, call.function.arguments), {})
            for call in parsed.tool_calls or ()
        ]
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        return Message("assistant", text, malformed_call=bool(inputs.tools))
    if calls and (truncated or not inputs.tools):
        return Message("assistant", text, malformed_call=bool(inputs.tools))
    return Message(
        "assistant", parsed.content or "", parsed.reasoning_content or parsed.thinking or "", tuple(calls)
    )
