"""One model's output formats, tied to its vocabulary."""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import msgspec

from rolltap.chat import Json, ToolCall
from rolltap.templates.detokenizer import Marks
from rolltap.templates.formats import ReasoningFormat, Sections, ToolFormat
from rolltap.templates.readers import Call, Schemas
from rolltap.templates.vocabulary import Vocabulary

# From a reply's text, the end of its prompt and the tools, to a message in transformers' shape.
ShippedReader = Callable[[str, str, list[Json]], Json]

_TAG = re.compile(r"[A-Za-z0-9]{1,9}")
_TAGGED_ID = re.compile(rf"call_[0-9a-f]{{24}}_({_TAG.pattern})")


@dataclass(frozen=True, eq=False)
class Grammar:
    vocabulary: Vocabulary
    reasoning: ReasoningFormat | Sections | None = None
    calls: ToolFormat | None = None
    stop_ids: frozenset[int] = frozenset()
    # The tokenizer's own `response_template`, where no format of ours fits.
    shipped: ShippedReader | None = None

    @cached_property
    def sections(self) -> Sections | None:
        return self.reasoning if isinstance(self.reasoning, Sections) else None

    @cached_property
    def thinking(self) -> ReasoningFormat | None:
        return self.reasoning if isinstance(self.reasoning, ReasoningFormat) else None

    @cached_property
    def marks(self) -> Marks:
        forms = filter(None, (self.reasoning, self.calls))
        return Marks(self.vocabulary, [marker for form in forms for marker in form.markers])

    @cached_property
    def unspoken(self) -> frozenset[int]:
        return self.stop_ids.union(self.marks.by_id, () if self.shipped else self.vocabulary.special)

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether a prompt leaves the model inside its reasoning."""
        return self.thinking is not None and prompt[-64:].rstrip().endswith(self.thinking.opener)

    def read_calls(self, body: str, schemas: Schemas) -> list[ToolCall]:
        """The calls in the text between a format's markers. None at all if any is malformed."""
        assert self.calls is not None
        text, hidden = self.marks.shield(body)
        try:
            return [issue(Call(*call), hidden) for call in self.calls.read(text, schemas)]
        except (ValueError, msgspec.DecodeError, RecursionError):
            return []


def issue(call: Call, hidden: dict[str, str]) -> ToolCall:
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


def tag_of(call_id: str, position: int) -> str:
    """The model's tag for a call, or its position if the ID is not one that carries a tag."""
    found = _TAGGED_ID.fullmatch(call_id)
    return found[1] if found else str(position)
