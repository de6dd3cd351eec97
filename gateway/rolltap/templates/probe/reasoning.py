"""Finds the markers that a template writes around reasoning, and around an answer."""

import re
from collections.abc import Iterator
from dataclasses import replace

from rolltap.chat import Setup
from rolltap.templates.formats import REASONING_FORMATS, SECTIONS, ReasoningFormat, Sections
from rolltap.templates.markers import first_marker, is_distinct, is_tag, markers_in, shared_start
from rolltap.templates.output_format import Grammar, ShippedReader
from rolltap.templates.probe.prober import Prober, unusable
from rolltap.templates.probe.samples import (
    ANSWER,
    ASK,
    ASK_AGAIN,
    PLAIN,
    RESULT,
    THINKING,
    THINKING_CALL,
    THOUGHT,
    TOOLS,
)


def find_reasoning(prober: Prober, shipped: ShippedReader | None) -> None:
    _find_key(prober)
    grammars = [Grammar(prober.vocabulary, form) for form in (*_candidates(prober), None)]
    if shipped:
        grammars.append(Grammar(prober.vocabulary, shipped=shipped))
    for prober.grammar in grammars:
        prober.find_ending()
        if _reads_answers(prober):
            return
        prober.grammar = replace(prober.grammar, wrappers=wrappers(prober, PLAIN))
        if prober.grammar.wrappers and _reads_answers(prober):
            return
    raise unusable("it writes replies or reasoning in a format that Rolltap cannot parse")


def _reads_answers(prober: Prober) -> bool:
    setups = [setup for setup in (PLAIN, THINKING) if setup is PLAIN or prober.render([ASK], setup)]
    return all(prober.parses_back([ASK], reply, setup) for reply in (ANSWER, THOUGHT) for setup in setups)


def _find_key(prober: Prober) -> None:
    """The field in which the template takes a message's reasoning."""
    for key in ("thinking", "reasoning", "reasoning_content"):
        before = prober.traits
        prober.note(reasoning_key=key)
        if not any(THOUGHT.reasoning in text for _, text in _with_reasoning(prober)):
            prober.traits = before


def _with_reasoning(prober: Prober) -> Iterator[tuple[Setup, str]]:
    """Some templates write reasoning only if it is switched on, or only beside calls."""
    yield PLAIN, prober.after_question([THOUGHT])
    yield THINKING, prober.after_question([THOUGHT], THINKING)
    yield TOOLS, prober.after_question([THINKING_CALL, RESULT], TOOLS, prompt=True)


def _candidates(prober: Prober) -> Iterator[ReasoningFormat | Sections]:
    source = prober.jinja.source
    yield from (form for form in SECTIONS if all(marker in source for marker in form.markers))
    for setup, text in _with_reasoning(prober):
        before, thought, after = text.partition(THOUGHT.reasoning)
        if thought:
            opener, closer = _opener(prober, before, setup), first_marker(after.partition(ANSWER.content)[0])
            if is_distinct(opener) and is_distinct(closer):
                yield ReasoningFormat(opener, closer)
    yield from (form for form in REASONING_FORMATS if any(marker in source for marker in form.markers))
    for setup in (PLAIN, THINKING):
        # A prompt that leaves a tag open, whose closing tag is known to the template or its tokenizer.
        if tag := re.search(r"([<\[])([^<>\[\]/\s]+[>\]])\s*\Z", _prefill(prober, setup)):
            closer = f"{tag[1]}/{tag[2]}"
            if closer in source or closer in prober.vocabulary.added:
                yield ReasoningFormat(tag[1] + tag[2], closer)


def _header(prober: Prober, setup: Setup) -> str:
    """What comes before an answer in the middle of a conversation."""
    return prober.after_question([ANSWER, ASK_AGAIN], setup, prompt=True).partition(ANSWER.content)[0]


def _prefill(prober: Prober, setup: Setup) -> str:
    """What a prompt has beyond that."""
    prompt = prober.after_question([], setup, prompt=True)
    return prompt[shared_start(prompt, _header(prober, setup)) :]


def _opener(prober: Prober, before: str, setup: Setup) -> str:
    prompt = prober.after_question([], setup, prompt=True)
    start = min(shared_start(before, prompt), shared_start(before, _header(prober, setup)))
    if own := before[start:].strip() or _prefill(prober, setup).strip():
        return own
    # It writes the markers around no reasoning too. The opener runs from the last tag.
    tags = list(filter(is_tag, markers_in(before)))
    return before[before.rindex(tags[-1]) :].strip() if tags else ""


def wrappers(prober: Prober, setup: Setup) -> tuple[str, ...]:
    """The markers around an answer that are neither the reasoning's nor the turn's."""
    grammar, text = prober.grammar, prober.after_question([ANSWER], setup)
    if grammar.sections or grammar.shipped:
        return ()
    before, _, after = text.partition(ANSWER.content)
    before = before[shared_start(before, prober.after_question([], setup, prompt=True)) :]
    ends = [found.start() for found in prober.vocabulary.find_added(after) if grammar.stops_at(found[0])]
    markers = [*markers_in(before), *filter(is_tag, markers_in(after[: min(ends, default=len(after))]))]
    own = "".join(grammar.thinking.markers) if grammar.thinking else ""
    return tuple(marker for marker in markers if is_distinct(marker) and marker not in own)
