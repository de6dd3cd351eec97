"""Finds out what a chat template does by rendering small conversations and reading them back."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from rolltap.chat import Message, Setup, same_message
from rolltap.errors import SetupError
from rolltap.templates.escaping import Escaper
from rolltap.templates.formats import REASONING_FORMATS, TOOL_FORMATS, Sections, ToolFormat
from rolltap.templates.grammar import Grammar, ShippedReader
from rolltap.templates.jinja import Jinja, TemplateRefusal
from rolltap.templates.parser import parse
from rolltap.templates.renderer import Renderer
from rolltap.templates.samples import (
    ANSWER,
    ASK,
    ASK_AGAIN,
    AWKWARD_CALL,
    BARE_TOOL,
    CALL,
    ITEM,
    LATE_RULES,
    PLAIN,
    RESULT,
    RULES,
    SHOW,
    THOUGHT,
    TOOL_NAME,
    TOOLS,
    exchange,
)
from rolltap.templates.traits import Traits
from rolltap.templates.vocabulary import Vocabulary

_ROUND = [ASK, CALL, RESULT]


@dataclass(frozen=True)
class Findings:
    renderer: Renderer
    grammar: Grammar
    # Why requests with tools are refused. None if they are taken.
    no_tools: str | None


def probe(
    jinja: Jinja,
    vocabulary: Vocabulary,
    eos_ids: frozenset[int],
    forced: ToolFormat | None,
    shipped: ShippedReader | None,
) -> Findings:
    prober = _Prober(jinja, vocabulary, eos_ids)
    prober.find_roles()
    prober.find_reasoning(shipped)
    no_tools = prober.find_calls(forced, shipped)
    prober.find_window()
    grammar = prober.grammar
    # A section's markers frame the turn, and no text may stand for one.
    forms = [] if grammar.sections else filter(None, (grammar.reasoning, grammar.calls))
    markers = {token for form in forms for token in vocabulary.added_in(*form.markers)}
    escaper = Escaper(vocabulary, prober.delimiters(), markers)
    return Findings(Renderer(jinja, vocabulary, prober.traits, escaper), grammar, no_tools)


def as_sampled(
    renderer: Renderer, grammar: Grammar, before: list[Message], reply: Message, setup: Setup
) -> tuple[str, list[int]]:
    """The end of the prompt, and the IDs that a model would sample to write a reply as its template does."""
    prompt, whole = (
        renderer.escaper.encode(text.rpartition(before[-1].content)[2])
        for text in (renderer.render(before, setup), renderer.render([*before, reply], setup, prompt=False))
    )
    shared = next((i for i, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
    end = next((i + 1 for i in range(shared, len(whole)) if whole[i] in grammar.stop_ids), len(whole))
    return grammar.vocabulary.decode(whole[:shared]), whole[shared:end]


def parses_back(
    renderer: Renderer, grammar: Grammar, before: list[Message], reply: Message, setup: Setup
) -> bool:
    try:
        prompt_end, ids = as_sampled(renderer, grammar, before, reply, setup)
    except TemplateRefusal:
        return False
    return same_message(reply, parse(grammar, setup, prompt_end, ids))


def _unusable(reason: str) -> SetupError:
    return SetupError(f"The chat template cannot be used: {reason}. Pass another with --chat-template FILE.")


class _Prober:
    def __init__(self, jinja: Jinja, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> None:
        self.jinja = jinja
        self.vocabulary = vocabulary
        self.eos_ids = eos_ids
        self.escaper = Escaper(vocabulary, set(), set())
        self.traits = Traits()
        self.grammar = Grammar(vocabulary)

    @property
    def renderer(self) -> Renderer:
        return Renderer(self.jinja, self.vocabulary, self.traits, self.escaper)

    def note(self, **traits: Any) -> None:
        self.traits = replace(self.traits, **traits)

    def find_roles(self) -> None:
        chat = [ASK, ANSWER, ASK_AGAIN]
        self.note(parts=not self._shows(chat))
        if not self._shows(chat):
            self.note(parts=False)
            try:
                self.renderer.render([ASK], PLAIN)
            except TemplateRefusal as error:
                raise _unusable(f"it fails on a single user message ({error})") from None
            raise _unusable("it leaves out the text of user or assistant messages")
        late = [RULES, ASK, ANSWER, LATE_RULES, ASK_AGAIN]
        self.note(
            leading_system=self._shows([RULES, *chat]),
            # Where the next message's opener ends a reply, the model will have sampled the user's.
            later_system=self._shows(late)
            and self._shows([RULES, LATE_RULES, ASK])
            and self._tokens_after_answer(late)[:1] == self._tokens_after_answer(chat)[:1],
            repeated_user=self._shows([ASK, ASK_AGAIN]),
        )

    def find_reasoning(self, shipped: ShippedReader | None) -> None:
        thinking_call, _ = exchange(ITEM, reasoning=THOUGHT.reasoning)
        sample = ANSWER
        for key in ("thinking", "reasoning", "reasoning_content"):
            before = self.traits
            self.note(reasoning_key=key)
            if THOUGHT.reasoning in self._render([ASK, THOUGHT], prompt=False):
                sample = THOUGHT
            elif THOUGHT.reasoning not in self._render([ASK, thinking_call, RESULT], TOOLS):
                self.traits = before
        # Some templates never render reasoning, but name its markers in a prefill or an instruction.
        grammars = [
            Grammar(self.vocabulary, form)
            for form in REASONING_FORMATS
            if (all if isinstance(form, Sections) else any)(
                text in self.jinja.source for text in form.markers
            )
        ]
        grammars += [
            Grammar(self.vocabulary),
            *([Grammar(self.vocabulary, shipped=shipped)] if shipped else []),
        ]
        for self.grammar in grammars:
            self._find_ending()
            if self._parses_back([ASK], sample, PLAIN):
                return
        raise _unusable("it writes replies or reasoning in a format that Rolltap cannot parse")

    def find_calls(self, forced: ToolFormat | None, shipped: ShippedReader | None) -> str | None:
        """Returns why the template cannot take tools, if it cannot."""
        plain = self.traits, self.grammar
        self.note(whole_tools=not self._render([ASK], BARE_TOOL))
        shown = TOOL_NAME in self._render([ASK], TOOLS)
        self.note(text_arguments=ITEM not in self._render(_ROUND, TOOLS))
        rendered = ITEM in self._render(_ROUND, TOOLS)
        sections = self.grammar.sections
        formats = [forced] if forced else [sections.calls] if sections else TOOL_FORMATS

        fitting = [
            form for form in formats if self._takes(form, shown, inline=not rendered, forced=bool(forced))
        ]
        exact = (
            form
            for form in fitting
            if self._takes(form, shown, inline=not rendered) and self._parses_back([ASK], AWKWARD_CALL, TOOLS)
        )
        if form := next(exact, None) or next(iter(fitting), None):
            self._takes(form, shown, inline=not rendered, forced=True)
            # Some templates get the markers wrong in every round of calls but the first.
            sound = self._parses_back(_ROUND, CALL, TOOLS)
            if not (sound or self._takes(form, shown, inline=True, forced=True) or forced):
                self.traits, self.grammar = plain
                return "this model's chat template opens a reply to a tool result unlike its own prompt"
        elif not (shown and rendered and shipped and self._takes_shipped(shipped)):
            self.traits, self.grammar = plain
            if rendered and shown:
                return "this model's chat template writes tool calls in a format that Rolltap cannot parse"
            if shown:
                return "this model's chat template does not show how tools are called and answered"
            return "this model's chat template does not show tools to the model"

        self.note(parallel_calls=self._render([ASK, *exchange(ITEM, ITEM)], TOOLS).count(ITEM) == 2)
        both = exchange(ITEM, content=ANSWER.content, reasoning=THOUGHT.reasoning)
        self.note(content_beside_reasoning=bool(self._render([ASK, *both], TOOLS)))
        return None

    def find_window(self) -> None:
        chat = [RULES, ASK, THOUGHT, ASK_AGAIN, ANSWER, LATE_RULES, ASK, THOUGHT, ASK_AGAIN]
        samples = [(chat, PLAIN), (chat[1:], PLAIN)]
        if self.grammar.calls or self.grammar.shipped:
            loop = [RULES, *_ROUND, CALL, RESULT, THOUGHT, ASK_AGAIN, *exchange(ITEM, ITEM), ASK]
            samples.append((loop, TOOLS))
        whole = self._tails(samples)
        for needs_tools in (False, True):
            self.note(window=True, window_needs_tools=needs_tools)
            if self._tails(samples) == whole:
                return
        self.note(window=False)

    def delimiters(self) -> set[str]:
        """The added tokens that the template writes around messages, and for images."""
        texts = (
            self._render([RULES, ASK, ANSWER, ASK_AGAIN]),
            self._render(_ROUND, TOOLS),
            self._render([SHOW]),
        )
        return set(self.vocabulary.added_in(*texts))

    def _find_ending(self) -> None:
        added, sections = self.vocabulary.added, self.grammar.sections
        between = self._tokens_after_answer([ASK, ANSWER, ASK_AGAIN])
        if not between:
            raise _unusable("no special token of this tokenizer ends an assistant turn in it")
        # A last reply may end with another token than earlier ones do, or with none.
        final = self._tokens_after_answer([ASK, ANSWER], prompt=False)
        common = [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(between, final, strict=False))]
        length = next((i for i, token in enumerate(common, 1) if added[token] in self.eos_ids), None)
        ending = common[: length or (len(common) if sections else 1)] or between[:1]
        stops = {ending[-1], *(() if common else final[:1])} - {sections.closer if sections else ""}
        stop_ids = self.eos_ids | {added[token] for token in stops}
        self.note(ending=tuple(ending) if final else (), enders=stop_ids if final else frozenset())
        self.grammar = replace(self.grammar, stop_ids=stop_ids)

    def _takes(self, form: ToolFormat, shown: bool, *, inline: bool, forced: bool = False) -> bool:
        """Assume a format, and say whether a round of calls works with it."""
        if (inline or not shown) and not form.write:
            return False
        known = [cue in self.jinja.source or cue in self.vocabulary.added for cue in form.cues]
        if inline and not forced and not (known and all(known)):
            return False
        self.note(calls=form, inline_calls=inline, describe_tools=not shown)
        self.grammar = replace(self.grammar, calls=form, shipped=None)
        return self._find_call_ending() and (forced or self._parses_back([ASK], CALL, TOOLS))

    def _takes_shipped(self, shipped: ShippedReader) -> bool:
        self.note(calls=None, inline_calls=False, describe_tools=False)
        self.grammar = replace(self.grammar, calls=None, shipped=shipped)
        return self._find_call_ending() and self._parses_back([ASK], CALL, TOOLS)

    def _find_call_ending(self) -> bool:
        self._find_ending()
        text = self._render(_ROUND, TOOLS)
        start, result = text.find(ITEM), text.find(RESULT.content)
        tokens = self.vocabulary.added_in(text[start:result]) if 0 <= start < result else []
        own = self.vocabulary.added_in(*self.grammar.calls.markers) if self.grammar.calls else []
        if (closer := next((token for token in tokens if token not in own), None)) is None:
            return False
        if closer not in self.traits.ending:
            closers = {self.vocabulary.added[closer]}
            self.grammar = replace(self.grammar, stop_ids=self.grammar.stop_ids | closers)
            self.note(enders=self.traits.enders - closers)
        return True

    def _render(self, messages: list[Message], setup: Setup = PLAIN, *, prompt: bool = True) -> str:
        try:
            return self.renderer.render(messages, setup, prompt=prompt)
        except TemplateRefusal:
            return ""

    def _shows(self, messages: list[Message]) -> bool:
        """Whether the template renders the text of every message, in order."""
        text = self._render(messages)
        positions = [text.find(message.content) for message in messages]
        return -1 not in positions and positions == sorted(positions)

    def _tokens_after_answer(self, messages: list[Message], *, prompt: bool = True) -> list[str]:
        after = self._render(messages, prompt=prompt).partition(ANSWER.content)[2]
        return self.vocabulary.added_in(after.partition("Probe")[0])

    def _parses_back(self, before: list[Message], reply: Message, setup: Setup) -> bool:
        return parses_back(self.renderer, self.grammar, before, reply, setup)

    def _tails(self, samples: list[tuple[list[Message], Setup]]) -> list[str | None]:
        renderer = self.renderer
        tails: list[str | None] = []
        for messages, setup in samples:
            replies = [index for index, message in enumerate(messages) if message.role == "assistant"]
            for reply in replies:
                for end in [index for index in (*replies, len(messages)) if index > reply][:2]:
                    try:
                        tails.append(renderer.tail(messages[:end], reply + 1, setup))
                    except TemplateRefusal:
                        tails.append(None)
        return tails
