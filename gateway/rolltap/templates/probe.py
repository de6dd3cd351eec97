"""Finds out what a chat template does by rendering small conversations and reading them back."""

from dataclasses import dataclass, replace

import msgspec

from rolltap.chat import Message, Setup, ToolCall, same_message
from rolltap.errors import SetupError
from rolltap.templates.escaping import Escaper
from rolltap.templates.formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, ReasoningFormat
from rolltap.templates.jinja import Jinja, TemplateRefusal
from rolltap.templates.parser import Grammar
from rolltap.templates.renderer import Renderer, Traits
from rolltap.templates.vocabulary import Vocabulary

_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "How many."},
        "item": {"type": "string", "description": "Which item."},
    },
    "required": ["item"],
}
_TOOL = {"name": "probe_tool", "description": "Weighs items.", "parameters": _PARAMETERS}
_TOOLS = Setup(msgspec.json.encode([{"type": "function", "function": _TOOL}]).decode())
_PLAIN = Setup()

_RULES, _LATE_RULES = Message("system", "ProbeRules"), Message("system", "ProbeLateRules")
_ASK, _ASK_AGAIN = Message("user", "ProbeAsk"), Message("user", "ProbeAgain")
_ANSWER = Message("assistant", "ProbeAnswer")
_THOUGHT = Message("assistant", "ProbeAnswer", reasoning="ProbeThought")


def _exchange(*call_ids: str) -> list[Message]:
    calls = tuple(ToolCall(id, "probe_tool", '{"count": 2, "item": "ProbeItem"}') for id in call_ids)
    results = [Message("tool", "ProbeResult", tool_call_id=id) for id in call_ids]
    return [Message("assistant", tool_calls=calls), *results]


_CALL, _RESULT = _exchange("probe0001")


@dataclass(frozen=True)
class Findings:
    renderer: Renderer
    grammar: Grammar
    # Why requests with tools are refused. None if they are taken.
    no_tools: str | None


def probe(jinja: Jinja, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> Findings:
    prober = _Prober(jinja, vocabulary, eos_ids)
    prober.find_roles()
    prober.find_closer()
    prober.find_reasoning()
    no_tools = prober.find_calls()
    prober.find_window()
    grammar = prober.grammar()
    escaper = Escaper(vocabulary, prober.delimiters(), grammar.markers & vocabulary.added.keys())
    return Findings(Renderer(jinja, prober.traits, escaper), grammar, no_tools)


def _unusable(reason: str) -> SetupError:
    return SetupError(f"The chat template cannot be used: {reason}. Pass another with --chat-template FILE.")


class _Prober:
    def __init__(self, jinja: Jinja, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> None:
        self.jinja = jinja
        self.vocabulary = vocabulary
        self.eos_ids = eos_ids
        self.escaper = Escaper(vocabulary, set(), set())
        self.traits = Traits()
        self.reasoning: ReasoningFormat | None = None
        self.calls: CallFormat | None = None

    def grammar(self) -> Grammar:
        closers = {self.vocabulary.added[closer] for closer in self.traits.closers}
        return Grammar(self.vocabulary, self.reasoning, self.calls, self.eos_ids | closers)

    def find_roles(self) -> None:
        try:
            Renderer(self.jinja, self.traits, self.escaper).render([_ASK], _PLAIN)
        except TemplateRefusal as error:
            raise _unusable(f"it fails on a single user message ({error})") from None
        if not self._shows([_ASK, _ANSWER, _ASK_AGAIN]):
            raise _unusable("it leaves out the text of user or assistant messages")
        self.traits = replace(
            self.traits,
            leading_system=self._shows([_RULES, _ASK]),
            later_system=self._shows([_RULES, _ASK, _ANSWER, _LATE_RULES, _ASK_AGAIN])
            and self._shows([_RULES, _LATE_RULES, _ASK]),
            repeated_user=self._shows([_ASK, _ASK_AGAIN]),
        )

    def find_closer(self) -> None:
        between = self._between([_ASK, _ANSWER, _ASK_AGAIN], _PLAIN, _ANSWER.content, _ASK_AGAIN.content)
        if not self._add_closer(between):
            raise _unusable("no special token of this tokenizer ends an assistant turn in it")

    def find_reasoning(self) -> None:
        rendered = False
        for key in ("reasoning_content", "reasoning", "thinking"):
            self.traits = replace(self.traits, reasoning_key=key)
            if rendered := _THOUGHT.reasoning in self._render([_ASK, _THOUGHT], prompt=False):
                break
        # Some templates never render reasoning, but name its markers in a prefill or an instruction.
        named = [
            form
            for form in REASONING_FORMATS
            if form.opener in self.jinja.source or form.closer in self.jinja.source
        ]
        for self.reasoning in (*named, None):
            if self._parses_back(_THOUGHT if rendered else _ANSWER, _PLAIN):
                return
        raise _unusable("it writes replies or reasoning in a format that Rolltap cannot parse")

    def find_calls(self) -> str | None:
        offer = self._render([_ASK], _TOOLS)
        if "probe_tool" not in offer:
            return "this model's chat template does not show tools to the model"
        history = [_ASK, _CALL, _RESULT]
        rendered = "ProbeItem" in self._render(history, _TOOLS)
        before = self.traits
        for self.calls in CALL_FORMATS:
            if not rendered and not (self.calls.write and self.calls.opener in offer):
                continue
            self.traits = replace(before, inline_calls=None if rendered else self.calls)
            between = self._between(history, _TOOLS, "ProbeItem", _RESULT.content)
            if self._add_closer(between.partition(self.calls.closer)[2]) and self._parses_back(_CALL, _TOOLS):
                return None
        self.traits, self.calls = before, None
        return "this model's chat template writes tool calls in a format that Rolltap cannot parse"

    def find_window(self) -> None:
        chat = [_RULES, _ASK, _THOUGHT, _ASK_AGAIN, _ANSWER, _LATE_RULES, _ASK, _THOUGHT, _ASK_AGAIN]
        samples = [(chat, _PLAIN), (chat[1:], _PLAIN)]
        if self.calls:
            loop = [_RULES, _ASK, _CALL, _RESULT, *_exchange("probe0002"), _THOUGHT, _ASK_AGAIN]
            samples += [(loop, _TOOLS), ([*loop, *_exchange("probe0003", "probe0004"), _ASK], _TOOLS)]
        whole = self._tails(samples, self.traits)
        for needs_tools in (False, True):
            traits = replace(self.traits, window=True, window_needs_tools=needs_tools)
            if self._tails(samples, traits) == whole:
                self.traits = traits
                return

    def delimiters(self) -> set[str]:
        """The added tokens that the template writes around messages."""
        text = self._render([_RULES, _ASK, _ANSWER, _ASK_AGAIN]) + self._render(
            [_ASK, _CALL, _RESULT], _TOOLS
        )
        return set(self._added_tokens(text))

    def _render(self, messages: list[Message], setup: Setup = _PLAIN, *, prompt: bool = True) -> str:
        try:
            return Renderer(self.jinja, self.traits, self.escaper).render(messages, setup, prompt=prompt)
        except TemplateRefusal:
            return ""

    def _shows(self, messages: list[Message]) -> bool:
        """Whether the template renders the text of every message, in order."""
        text = self._render(messages)
        positions = [text.find(message.content) for message in messages]
        return -1 not in positions and positions == sorted(positions)

    def _between(self, messages: list[Message], setup: Setup, first: str, second: str) -> str:
        between, found, _ = self._render(messages, setup).partition(first)[2].partition(second)
        return between if found else ""

    def _added_tokens(self, text: str) -> list[str]:
        tokens = [
            self.vocabulary.decode([part]) for part in self.vocabulary.split(text) if isinstance(part, int)
        ]
        return [token for token in tokens if token.strip()]

    def _add_closer(self, between: str) -> bool:
        """Take the first added token between a reply and the next message as a closer."""
        tokens = self._added_tokens(between)
        if tokens and tokens[0] not in self.traits.closers:
            self.traits = replace(self.traits, closers=(*self.traits.closers, tokens[0]))
        return bool(tokens)

    def _parses_back(self, reply: Message, setup: Setup) -> bool:
        """Whether what the template writes for a reply reads back as that reply."""
        question = _ASK.content
        prompt = self.vocabulary.encode(self._render([_ASK], setup).partition(question)[2])
        whole = self.vocabulary.encode(
            self._render([_ASK, reply], setup, prompt=False).partition(question)[2]
        )
        shared = next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
        grammar = self.grammar()
        end = next((i for i in range(shared, len(whole)) if whole[i] in grammar.stop_ids), len(whole))
        thinking = grammar.opens_reasoning(self.vocabulary.decode(whole[:shared]))
        parsed = grammar.parse(whole[shared:end], setup.schemas, thinking=thinking)
        return same_message(reply, parsed)

    def _tails(self, samples: list[tuple[list[Message], Setup]], traits: Traits) -> list[str | None]:
        renderer = Renderer(self.jinja, traits, self.escaper)
        tails: list[str | None] = []
        for messages, setup in samples:
            replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
            for reply in replies:
                for end in (index for index in (*replies, len(messages)) if index > reply):
                    try:
                        tails.append(renderer.tail(messages[:end], reply + 1, setup))
                    except TemplateRefusal:
                        tails.append(None)
        return tails
