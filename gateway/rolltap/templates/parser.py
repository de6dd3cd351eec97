"""The one parser of sampled tokens. A whole reply is a stream of one chunk."""

import secrets
from collections.abc import Sequence
from enum import Enum, auto

from rolltap.chat import Json, Message, ToolCall
from rolltap.templates.detokenizer import Detokenizer, Marks, StopScanner, find_first
from rolltap.templates.formats import CallFormat, ReasoningFormat
from rolltap.templates.vocabulary import Vocabulary


class _State(Enum):
    START = auto()
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()


class Grammar:
    """One model's output formats, tied to its vocabulary."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        reasoning: ReasoningFormat | None,
        calls: CallFormat | None,
        stop_ids: frozenset[int],
    ) -> None:
        self.vocabulary = vocabulary
        self.reasoning = reasoning
        self.calls = calls
        self.stop_ids = stop_ids
        self.markers = {text for form in (reasoning, calls) if form for text in (form.opener, form.closer)}
        self.marks = Marks(vocabulary, self.markers)
        self.silent = vocabulary.special | stop_ids

    def opens_reasoning(self, prompt: str) -> bool:
        """Whether a prompt leaves the model inside its reasoning."""
        return self.reasoning is not None and prompt[-64:].rstrip().endswith(self.reasoning.opener)

    def parse(self, ids: Sequence[int], schemas: dict[str, Json], *, thinking: bool) -> Message:
        parser = Parser(self, schemas, thinking=thinking)
        parser.feed(ids)
        return parser.finish(truncated=False)


class _Channel:
    """Text that goes out in deltas. Space at its edges is held back, as it may belong to a marker."""

    def __init__(self, *, trim_start: bool) -> None:
        self.parts: list[str] = []
        self.trim_start = trim_start
        self._space = ""
        self._taken = 0

    def add(self, text: str) -> None:
        if self.trim_start and not self.parts:
            text = text.lstrip()
        if body := text.rstrip():
            self.parts.append((self._space if self.parts or not self.trim_start else "") + body)
            self._space = ""
        self._space += text[len(body) :]

    def keep_space(self) -> None:
        if self._space and (self.parts or not self.trim_start):
            self.parts.append(self._space)

    def take(self) -> str:
        fresh, self._taken = self.parts[self._taken :], len(self.parts)
        return "".join(fresh)


class Parser:
    def __init__(
        self, grammar: Grammar, schemas: dict[str, Json], *, thinking: bool, stops: Sequence[str] = ()
    ) -> None:
        """With no `schemas` there are no tools to call, and the text of a call is content."""
        self._grammar = grammar
        self._schemas = schemas
        self._detokenizer = Detokenizer(grammar.vocabulary, grammar.marks, grammar.silent)
        self._scanner = StopScanner(stops, grammar.marks) if stops else None
        self._exits: dict[_State, dict[str, _State]] = {state: {} for state in _State}
        hide = grammar.marks.hide
        if grammar.reasoning:
            self._exits[_State.START][hide(grammar.reasoning.opener)] = _State.REASONING
            self._exits[_State.START][hide(grammar.reasoning.closer)] = _State.CONTENT
            self._exits[_State.REASONING][hide(grammar.reasoning.closer)] = _State.CONTENT
        if grammar.calls and schemas:
            self._exits[_State.CONTENT][hide(grammar.calls.opener)] = _State.CALL
            self._exits[_State.CALL][hide(grammar.calls.closer)] = _State.CONTENT
        self._state = _State.REASONING if thinking else _State.START
        self._held = ""
        self._content = _Channel(trim_start=thinking)
        self._reasoning = _Channel(trim_start=True)
        self._body: list[str] = []
        self._calls: list[ToolCall] = []
        self._malformed = False

    @property
    def stop_string(self) -> str | None:
        return self._scanner.matched if self._scanner else None

    def prime(self, ids: Sequence[int]) -> None:
        """Read the part of the reply that the prompt prefilled. Stop strings do not apply to it."""
        self._advance(self._detokenizer.feed(ids))

    def feed(self, ids: Sequence[int]) -> int:
        """Read sampled IDs. Returns how many belong to the reply: all, unless a stop string ends it."""
        if self._scanner is None:
            self.prime(ids)
            return len(ids)
        for count, token_id in enumerate(ids, 1):
            self._advance(self._scanner.feed(self._detokenizer.feed((token_id,))))
            if self._scanner.matched:
                return count
        return len(ids)

    def take(self) -> tuple[str, str]:
        """The content and the reasoning that are settled and not yet taken."""
        return self._content.take(), self._reasoning.take()

    def finish(self, *, truncated: bool) -> Message:
        if not self.stop_string:
            self._advance((self._scanner.flush() if self._scanner else "") + self._detokenizer.flush())
        self._write(self._held)
        if self._state is _State.CALL:
            self._end_call(closed=False, truncated=truncated)
        if not self._calls:
            self._content.keep_space()
        return Message(
            "assistant",
            content="".join(self._content.parts),
            reasoning="".join(self._reasoning.parts),
            tool_calls=tuple(self._calls),
            malformed_call=self._malformed,
        )

    def _advance(self, text: str) -> None:
        text = self._held + text
        while True:
            exits = self._exits[self._state]
            position, marker = find_first(text, exits)
            if self._state is _State.START and text[:position].strip():
                # Reasoning only ever opens a reply.
                self._state = _State.CONTENT
                continue
            self._write(text[:position])
            if marker is None:
                self._held = text[position:]
                return
            if self._state is _State.CALL:
                self._end_call(closed=True, truncated=False)
            elif exits[marker] is not _State.CALL:
                self._content.trim_start = True
            self._state, text = exits[marker], text[position + len(marker) :]

    def _write(self, text: str) -> None:
        text = self._grammar.marks.spell(text)
        if self._state is _State.CALL:
            self._body.append(text)
        elif self._state is _State.REASONING:
            self._reasoning.add(text)
        else:
            self._content.add(text)

    def _end_call(self, *, closed: bool, truncated: bool) -> None:
        form = self._grammar.calls
        assert form is not None
        body, self._body = "".join(self._body), []
        calls = None if truncated else form.read(body, self._schemas)
        if calls is None:
            self._malformed = True
            self._content.add(form.opener + body + (form.closer if closed else ""))
        else:
            self._content.trim_start = True
            self._calls += [ToolCall(f"call_{secrets.token_hex(12)}", *call) for call in calls]
