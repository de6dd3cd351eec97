"""One model's output formats, tied to its vocabulary."""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import msgspec

from rolltap.chat import Message, TemplateInputs, ToolCall
from rolltap.templates.calls.base import CallFormat, ParsedCall, Schemas
from rolltap.templates.detokenizer import Marks
from rolltap.templates.formats import ReasoningFormat, Sections
from rolltap.templates.markers import ID_PATTERN, is_tag
from rolltap.templates.vocabulary import Vocabulary, any_of
from rolltap.utils.json import Json

# From a reply's text, the end of its prompt and the tools, to a message in transformers' shape.
ShippedReader = Callable[[str, str, list[Json]], Json]

_TAG = re.compile(ID_PATTERN)
_TAGGED_ID = re.compile(rf"call_[0-9a-f]{{24}}_({_TAG.pattern})")


@dataclass(frozen=True, eq=False)
class OutputFormat:
    vocabulary: Vocabulary
    reasoning: ReasoningFormat | Sections | None = None
    calls: CallFormat | None = None
    stop_ids: frozenset[int] = frozenset()
    # The tokenizer's own `response_template`, where no format of ours fits.
    shipped: ShippedReader | None = None
    # Tags that stand around an answer, or words that open one, and are no part of it.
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
        """Whether a prompt leaves the model inside its reasoning."""
        return self.thinking is not None and prompt[-64:].rstrip().endswith(self.thinking.opener)

    def stops_at(self, token: str) -> bool:
        return self.vocabulary.added[token] in self.stop_ids

    def hides_a_call(self, content: str, reasoning: str, schemas: Schemas) -> bool:
        """Whether what was read as text looks meant as a call."""
        if self.sections:
            # One section has run on into the next.
            return any(opener in text for opener in self.sections.openers for text in (content, reasoning))
        return bool(content and self.calls and self.calls.resembles(content, schemas))

    def split(self, body: str, schemas: Schemas, *, said: bool, truncated: bool) -> list[str | ToolCall]:
        """Cut marked text into calls and other text. `said` is whether any content came before it."""
        text, hidden = self.marks.shield(body)
        parts: list[str | ToolCall] = []
        at = 0
        for start, end, calls in self._blocks(text, hidden, schemas, said=said, truncated=truncated):
            parts += [text[at:start], *calls]
            at = end
        parts.append(text[at:])
        return [self._as_content(part, hidden) if isinstance(part, str) else part for part in parts if part]

    def last_calls(self, body: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """The calls with which a marked text ends, and all that comes before them."""
        text, hidden = self.marks.shield(body)
        last: list[ToolCall] = []
        for start, end, calls in [*self._blocks(text, hidden, schemas, said=True, truncated=False)][::-1]:
            if text[end:].strip():
                break
            text = text[:start]
            last = calls + last
        return _undisguised(text, hidden), last

    def _blocks(
        self, text: str, hidden: dict[str, str], schemas: Schemas, *, said: bool, truncated: bool
    ) -> Iterator[tuple[int, int, list[ToolCall]]]:
        """The span and the calls of each block that can be read."""
        form = self.calls
        at = 0
        assert form is not None
        while at < len(text) and (trigger := self._trigger.search(text, at)):
            start = trigger.start()
            try:
                read, at = form.read(text, start, schemas, truncated=truncated)
                calls = [issue(call, hidden) for call in read]
            except (ValueError, msgspec.DecodeError, RecursionError):
                at = form.skip(text, start, schemas)
                continue
            # With no marker, what stands within an answer is a call only if it names a tool.
            marked = form.opener or self.sections or not (said or start)
            if marked or all(call.name in schemas for call in calls):
                yield start, at, calls

    @cached_property
    def _trigger(self) -> re.Pattern[str]:
        assert self.calls is not None
        return re.compile(r"\A" if self.sections else any_of(list(self.calls.triggers)))

    def _as_content(self, text: str, hidden: dict[str, str]) -> str:
        for wrapper in filter(is_tag, self.wrappers):
            text = text.replace(wrapper, "")
        return _undisguised(text, hidden)


def _undisguised(text: str, hidden: dict[str, str]) -> str:
    for disguise, marker in hidden.items():
        text = text.replace(disguise, marker)
    return text


def issue(call: ParsedCall, hidden: dict[str, str]) -> ToolCall:
    """Give a call an ID. It carries the model's own tag, which templates repeat beside the result."""
    arguments = call.arguments
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    for disguise, marker in hidden.items():
        text = text.replace(disguise, json.dumps(marker, ensure_ascii=False)[1:-1])
    tag = f"_{call.tag}" if _TAG.fullmatch(call.tag) else ""
    issued = ToolCall(f"call_{secrets.token_hex(12)}{tag}", call.name, text or "{}")
    if not call.name or issued.parsed() is None or any(disguise in call.name for disguise in hidden):
        raise ValueError("a call needs a name, and an object as its arguments")
    return issued


def tag_of(call_id: str) -> str | None:
    """The model's tag for a call, if its ID is one that carries a tag."""
    found = _TAGGED_ID.fullmatch(call_id)
    return found[1] if found else None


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


def read_shipped(
    reader: ShippedReader, text: str, prompt: str, inputs: TemplateInputs, *, truncated: bool
) -> Message:
    try:
        parsed = msgspec.convert(reader(text, prompt, inputs.tools), _Parsed)
        calls = [
            issue(ParsedCall(call.function.name, call.function.arguments), {})
            for call in parsed.tool_calls or ()
        ]
    except (ValueError, LookupError, TypeError, RecursionError, msgspec.ValidationError):
        return Message("assistant", text, malformed_call=bool(inputs.tools))
    if calls and (truncated or not inputs.tools):
        return Message("assistant", text, malformed_call=bool(inputs.tools))
    return Message(
        "assistant", parsed.content or "", parsed.reasoning_content or parsed.thinking or "", tuple(calls)
    )
