"""The one parser of sampled tokens. A whole reply is a stream of one chunk."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from rolltap.chat import Message, Setup, ToolCall
from rolltap.templates.detokenizer import Detokenizer, StopScanner, find_first
from rolltap.templates.formats import Part
from rolltap.templates.grammar import Grammar
from rolltap.templates.shipped import read_shipped

# `unread` holds the whole of a reply that the tokenizer's own parser will read.
_State = Part | Literal["start", "header", "unread"]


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


@lru_cache(maxsize=8)
def _exits(grammar: Grammar, *, with_tools: bool) -> dict[_State, dict[str, _State | None]]:
    """The markers that end each state, and the state that follows. None leaves that to the header."""
    exits: dict[_State, dict[str, _State | None]] = {}
    if sections := grammar.sections:
        exits = {part: {sections.closer: "header"} for part in ("reasoning", "content", "call")}
        exits["header"] = dict.fromkeys(sections.openers)
    if thinking := grammar.thinking:
        exits["start"] = {thinking.opener: "reasoning", thinking.closer: "content"}
        exits["reasoning"] = {thinking.closer: "content"}
    if (calls := grammar.calls) and calls.opener and with_tools:
        exits.setdefault("content", {})[calls.opener] = "call"
        exits["call"] = {calls.closer: "content"} if calls.closer else {}
    hide = grammar.marks.hide
    return {state: {hide(marker): to for marker, to in ways.items()} for state, ways in exits.items()}


class Parser:
    def __init__(self, grammar: Grammar, setup: Setup, prompt_end: str, stops: Sequence[str] = ()) -> None:
        """With no tools in the `setup`, the text of a call is content."""
        self._grammar = grammar
        self._setup = setup
        self._prompt_end = prompt_end
        self._detokenizer = Detokenizer(grammar.vocabulary, grammar.marks, grammar.unspoken)
        self._scanner = StopScanner(stops, grammar.marks) if stops else None
        self._exits = _exits(grammar, with_tools=bool(setup.tools))
        self._bare_calls = bool(
            setup.tools and grammar.calls and not (grammar.calls.opener or grammar.sections)
        )
        thinking = grammar.opens_reasoning(prompt_end)
        self._state: _State = "reasoning" if thinking else "header" if grammar.sections else "start"
        if grammar.shipped:
            self._state = "unread"
        self._held = ""
        self._content = _Channel(trim_start=thinking)
        self._reasoning = _Channel(trim_start=True)
        # The call or the header that is being read, with its marks.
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
        if self._state == "header":
            self._end_header(opened=False, truncated=truncated)
        if self._state == "call":
            self._end_call("", truncated=truncated)
        if self._state == "unread":
            self._end_unread(truncated=truncated)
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
            if self._bare_calls and self._nothing_said() and text.lstrip().startswith("{"):
                self._state = "call"
            exits = self._exits.get(self._state, {})
            position, marker = find_first(text, exits)
            if self._state == "start" and text[:position].strip():
                # Reasoning only ever opens a reply.
                self._state = "content"
                continue
            self._write(text[:position])
            if marker is None:
                self._held = text[position:]
                return
            self._cross(marker, exits[marker])
            text = text[position + len(marker) :]

    def _nothing_said(self) -> bool:
        return self._state in ("start", "content") and not self._content.parts

    def _write(self, text: str) -> None:
        if self._state == "reasoning":
            self._reasoning.add(self._grammar.marks.spell(text))
        elif self._state in ("start", "content"):
            self._content.add(self._grammar.marks.spell(text))
        else:
            self._body.append(text)

    def _cross(self, marker: str, state: _State | None) -> None:
        if state is None:
            self._body.append(marker)
            self._end_header(opened=True, truncated=False)
            return
        if self._state == "call":
            self._end_call("" if state == "header" else marker, truncated=False)
        elif state != "call":
            self._content.trim_start = True
        self._state = state

    def _end_header(self, *, opened: bool, truncated: bool) -> None:
        assert self._grammar.sections is not None
        header = self._grammar.marks.spell("".join(self._body))
        part = self._grammar.sections.route(header)
        if part is None:
            # The model has skipped the header, and what it wrote is the answer.
            self._content.add(header)
        if part == "call" and self._setup.tools and (opened or not truncated):
            self._state = "call"
            return
        self._state, self._body = "reasoning" if part == "reasoning" else "content", []
        channel = self._reasoning if part == "reasoning" else self._content
        if opened and channel.parts:
            channel.add("\n\n")

    def _end_call(self, closer: str, *, truncated: bool) -> None:
        assert self._grammar.calls is not None
        body, self._body = "".join(self._body), []
        if calls := not truncated and self._grammar.read_calls(body, self._setup.schemas):
            self._content.trim_start = True
            self._calls += calls
            return
        # Without an opener, only its keys tell a broken call from an answer in JSON.
        self._malformed |= not self._bare_calls or '"parameters"' in body
        self._content.add(self._grammar.calls.opener + self._grammar.marks.spell(body + closer))

    def _end_unread(self, *, truncated: bool) -> None:
        assert self._grammar.shipped is not None
        text = self._grammar.marks.spell("".join(self._body))
        read = read_shipped(self._grammar.shipped, text, self._prompt_end, self._setup, truncated=truncated)
        self._content.add(read.content)
        self._reasoning.add(read.reasoning)
        self._calls, self._malformed = list(read.tool_calls), read.malformed_call


def parse(grammar: Grammar, setup: Setup, prompt_end: str, ids: Sequence[int]) -> Message:
    parser = Parser(grammar, setup, prompt_end)
    parser.feed(ids)
    return parser.finish(truncated=False)
