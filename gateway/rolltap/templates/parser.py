"""The one parser of sampled tokens. A whole reply is a stream of one chunk."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from rolltap.chat import Message, Setup, ToolCall
from rolltap.templates.detokenizer import Channel, Detokenizer, StopScanner, find_first
from rolltap.templates.formats import Part
from rolltap.templates.markers import is_tag
from rolltap.templates.output_format import Grammar, read_shipped

# `call` holds all from the first text that may begin a call, or one section, and is read when that ends.
# `mention` is a call within reasoning. It is made only if the reply ends before the reasoning does.
# `unread` holds the whole of a reply that the tokenizer's own parser will read.
_State = Part | Literal["start", "header", "mention", "unread"]
_UNSEEN = ("reasoning", "mention", "header")
# A string in a call may hold the closing marker, but a reply with this many and no call has gone wrong.
_MOST_CLOSERS = 8


@lru_cache(maxsize=8)
def _exits(grammar: Grammar, *, with_tools: bool) -> dict[_State, dict[str, _State | None]]:
    """The markers that end each state, and the state that follows. None leaves that to the header."""
    exits: dict[_State, dict[str, _State | None]] = {"content": dict.fromkeys(grammar.wrappers, "content")}
    if sections := grammar.sections:
        exits = {part: {sections.closer: "header"} for part in ("reasoning", "content", "call")}
        exits["header"] = {**dict.fromkeys(sections.openers), sections.closer: "header"}
    if thinking := grammar.thinking:
        exits["start"] = {thinking.opener: "reasoning", thinking.closer: "content"}
        exits["reasoning"] = {thinking.closer: "content"}
        exits["mention"] = {thinking.closer: "content"}
    if (calls := grammar.calls) and with_tools and not sections:
        exits["content"] |= dict.fromkeys(calls.triggers, "call")
        if thinking and calls.opener:
            exits["reasoning"] |= dict.fromkeys(calls.triggers, "mention")
    hide = grammar.marks.hide
    return {state: {hide(marker): to for marker, to in ways.items()} for state, ways in exits.items()}


class Parser:
    def __init__(
        self,
        grammar: Grammar,
        setup: Setup,
        prompt_end: str,
        stops: Sequence[str] = (),
        *,
        one_call: bool = False,
    ) -> None:
        """With no tools in the `setup`, a call's text is content. `one_call` ends the reply after one."""
        self._grammar = grammar
        self._setup = setup
        self._prompt_end = prompt_end
        self._detokenizer = Detokenizer(grammar.vocabulary, grammar.marks, grammar.unspoken)
        self._stops = stops
        self._scanner = StopScanner(stops, grammar.marks) if stops else None
        self._exits = _exits(grammar, with_tools=bool(setup.tools))
        self._last_closer = grammar.calls.closer if one_call and grammar.calls else ""
        self._closers_seen = 0
        thinking = grammar.opens_reasoning(prompt_end)
        self._state: _State = "reasoning" if thinking else "header" if grammar.sections else "start"
        if grammar.shipped:
            self._state = "unread"
        self._held = ""
        self._content = Channel(trim_start=thinking)
        self._reasoning = Channel(trim_start=True)
        # The calls or the header that are being read, with their marks.
        self._body: list[str] = []
        self._calls: list[ToolCall] = []
        self._malformed = False
        self.stop_string: str | None = None
        # Whether a stop string, or the one call, has ended the reply.
        self.stopped = False

    @property
    def given(self) -> tuple[int, int]:
        """How many characters of the finished reply's content, and of its reasoning, the request gave."""
        return self._content.given_length, self._reasoning.given_length

    def prime(self, ids: Sequence[int]) -> None:
        """Read the part of the reply that the prompt prefilled. Stop strings do not apply to it."""
        self._advance(self._detokenizer.feed(ids))

    def resume(self, reasoning: str, ids: Sequence[int]) -> None:
        """Go on from the start of a reply that the request gave: its reasoning, and its content's IDs."""
        if self._state == "header":
            self._state = "content"
        self._reasoning.add(reasoning)
        self.prime(ids)
        pending = self._grammar.marks.spell("".join(self._body) + self._held)
        self._content.mark_given("" if self._state in _UNSEEN else pending)
        self._reasoning.mark_given(pending if self._state in _UNSEEN else "")

    def feed(self, ids: Sequence[int]) -> int:
        """Read sampled IDs. Returns how many belong to the reply: all, unless it has `stopped`."""
        start = 0
        for end in self._possible_ends(ids):
            text = self._detokenizer.feed(ids[start:end])
            # A marker that is spelled out may end within a token.
            for part in text if self._scanner and (self._held or self._state == "start") else (text,):
                self._scan(part)
            if self._last_closer and self._state == "call":
                self.stopped = self.stopped or self._has_its_call()
            if self.stopped:
                return end
            start = end
        self.prime(ids[start:])
        return len(ids)

    def take(self) -> tuple[str, str]:
        """The content and the reasoning that are settled and not yet taken."""
        return self._content.take(), self._reasoning.take()

    def finish(self, *, truncated: bool) -> Message:
        if not self.stop_string:
            self._advance((self._scanner.flush() if self._scanner else "") + self._detokenizer.flush())
        self._write(self._held)
        if self._state == "header":
            self._end_header(opened=False)
        if self._state == "call":
            self._end_calls(truncated=truncated)
        if self._state == "mention":
            self._end_mention(truncated=truncated)
        if self._state == "unread":
            self._end_unread(truncated=truncated)
        if not self._calls:
            self._content.keep_space()
        content, reasoning = self._content.text, self._reasoning.text
        if self._setup.tools:
            self._malformed |= self._grammar.hides_a_call(content, reasoning, self._setup.schemas)
        return Message("assistant", content, reasoning, tuple(self._calls), malformed_call=self._malformed)

    def _possible_ends(self, ids: Sequence[int]) -> Sequence[int]:
        """After how many of these tokens the reply might stop."""
        if self._scanner:
            return range(1, len(ids) + 1)
        if not self._last_closer:
            return ()
        last, pieces = self._last_closer[-1].encode()[-1:], self._grammar.vocabulary.pieces
        return [count for count, token_id in enumerate(ids, 1) if last in pieces[token_id]]

    def _scan(self, text: str) -> None:
        """Stop strings apply to what the agent sees."""
        if self.stopped:
            return
        if self._scanner is None or self._state in _UNSEEN:
            self._advance(text)
            return
        if self._state == "content" and self._content.trims and not self._scanner.holds and not self._held:
            text = text.lstrip()
        self._advance(self._scanner.feed(text))
        if self._scanner.matched:
            self._stop_at(self._scanner.matched)
        elif self._state in _UNSEEN:
            self._advance(self._scanner.flush())

    def _stop_at(self, stop_string: str) -> None:
        self.stop_string = stop_string
        self.stopped = True

    def _has_its_call(self) -> bool:
        body = "".join(self._body)
        closers = body.count(self._grammar.marks.hide(self._last_closer))
        if closers == self._closers_seen:
            return False
        self._closers_seen = closers
        return closers >= _MOST_CLOSERS or any(isinstance(part, ToolCall) for part in self._split(body, True))

    def _advance(self, text: str) -> None:
        text, self._held = self._held + text, ""
        while text and not self.stopped:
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
            self._end_header(opened=True)
            return
        if self._state == "header":
            self._end_header(opened=False)
        if state in ("call", "mention"):
            self._body.append(marker)
        elif self._state == "call":
            self._end_calls(truncated=False)
        elif (
            self._state == "content" and self._content.parts and not is_tag(self._grammar.marks.spell(marker))
        ):
            # The words that open an answer are text within one.
            self._write(marker)
        else:
            self._content.trim_start = True
        if self._state == "mention":
            self._reasoning.add(self._grammar.marks.spell(self._take_body()))
        if self._state in _UNSEEN and state == "content":
            # A client that asks to stop at the end of the reasoning does mean that.
            spelled = self._grammar.marks.spell(marker)
            if stop_string := next((stop for stop in self._stops if stop.strip() == spelled), None):
                self._stop_at(stop_string)
        self._state = state

    def _take_body(self) -> str:
        body, self._body = "".join(self._body), []
        return body

    def _split(self, body: str, truncated: bool) -> list[str | ToolCall]:
        return self._grammar.split(
            body, self._setup.schemas, said=bool(self._content.parts), truncated=truncated
        )

    def _end_header(self, *, opened: bool) -> None:
        assert self._grammar.sections is not None
        header = self._grammar.marks.spell("".join(self._body))
        part = self._grammar.sections.route(header)
        if part is None:
            # The model has skipped the header, and what it wrote is the answer.
            self._content.add(header)
        # A header that never ends, and names a tool, has lost the marker that says so.
        names_a_tool = part is not None and not opened and any(name in header for name in self._setup.schemas)
        if (part == "call" and self._setup.tools) or names_a_tool:
            self._state = "call"
            return
        self._state, self._body = "reasoning" if part == "reasoning" else "content", []
        channel = self._reasoning if part == "reasoning" else self._content
        if opened and channel.parts:
            channel.add("\n\n")

    def _end_calls(self, *, truncated: bool) -> None:
        assert self._grammar.calls is not None
        body, closer = self._take_body(), self._grammar.calls.closer
        parts = self._split(body, truncated)
        if closer and (self.stop_string or "").strip() == closer:
            # The client's stop string has taken the call's closing marker.
            closed = self._split(body + self._grammar.marks.hide(closer), truncated)
            parts = closed if isinstance(closed[-1], ToolCall) else parts
        for part in parts:
            if isinstance(part, ToolCall):
                self._content.trim_start = True
                self._calls.append(part)
            else:
                self._content.add(part)
                self._malformed |= self._grammar.sections is not None

    def _end_mention(self, *, truncated: bool) -> None:
        """The reply has ended within its reasoning. Calls that it ended with were meant."""
        body = self._take_body()
        if truncated:
            self._reasoning.add(self._grammar.marks.spell(body))
            return
        reasoning, self._calls = self._grammar.last_calls(body, self._setup.schemas)
        self._reasoning.add(reasoning)
        self._malformed = bool(reasoning.strip())

    def _end_unread(self, *, truncated: bool) -> None:
        assert self._grammar.shipped is not None
        text = self._grammar.marks.spell(self._take_body())
        read = read_shipped(self._grammar.shipped, text, self._prompt_end, self._setup, truncated=truncated)
        self._content.add(read.content)
        self._reasoning.add(read.reasoning)
        self._calls, self._malformed = list(read.tool_calls), read.malformed_call


def parse(grammar: Grammar, setup: Setup, prompt_end: str, ids: Sequence[int]) -> Message:
    parser = Parser(grammar, setup, prompt_end)
    parser.feed(ids)
    return parser.finish(truncated=False)
