"""A model's probed chat template: builds each turn's prompt, and the parser for its reply."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec import structs

from rolltap.chat import ChatRequest, Setup, same_message
from rolltap.errors import InvalidRequest, UnsupportedParameter
from rolltap.sessions.records import Rendered, Turn
from rolltap.templates.jinja import Jinja
from rolltap.templates.parser import Parser
from rolltap.templates.probe import probe
from rolltap.templates.vocabulary import Vocabulary


@dataclass(frozen=True, slots=True)
class Prompt:
    # What follows the parent's stored IDs. With `standalone`, the whole prompt.
    ids: list[int]
    standalone: bool
    # Whether the template leaves the model inside its reasoning.
    thinking: bool
    # The last of `ids`: the start of the reply, written by the gateway to honour the request.
    prefill: list[int]
    rendered: Rendered | None = None


class Template:
    def __init__(self, jinja: Jinja, vocabulary: Vocabulary, eos_ids: frozenset[int]) -> None:
        findings = probe(jinja, vocabulary, eos_ids)
        self.vocabulary = vocabulary
        self.renderer = findings.renderer
        self.grammar = findings.grammar
        self.no_tools = findings.no_tools
        self.digest = hashlib.sha256(jinja.source.encode()).hexdigest()

    def admit(self, request: ChatRequest) -> ChatRequest:
        """Refuse what this model cannot do, and turn `reasoning_effort` into a template argument."""
        if self.no_tools and (request.setup.tools or any(m.tool_calls for m in request.messages)):
            raise UnsupportedParameter("tools", self.no_tools)
        for token_id in request.sampling.logit_bias or ():
            if not 0 <= token_id < self.vocabulary.size:
                raise InvalidRequest(f"{token_id} is not a token ID of this model.", param="logit_bias")
        effort, variables = request.reasoning_effort, self.renderer.jinja.variables
        switch: dict[str, object]
        if effort is not None and "reasoning_effort" in variables:
            switch = {"reasoning_effort": effort}
        elif effort == "none" and "enable_thinking" in variables:
            switch = {"enable_thinking": False}
        elif effort in (None, "medium") or (effort == "none" and self.grammar.reasoning is None):
            return request
        else:
            raise UnsupportedParameter("reasoning_effort", "this model's chat template has no such setting")
        arguments = msgspec.json.encode(switch | request.setup.arguments).decode()
        return structs.replace(request, setup=Setup(request.setup.tools_json, arguments))

    def append(self, request: ChatRequest, parent: Turn | None, start: int) -> Prompt:
        """The prompt under `--history append`: the parent's IDs, then only `messages[start:]`."""
        if parent is None:
            return self._prompt(request, self.renderer.render(request.messages, request.setup), None)
        return self._prompt(request, self.renderer.tail(request.messages, start, request.setup), parent)

    def follow(self, request: ChatRequest, parent: Turn | None, start: int) -> Prompt:
        """The prompt under `--history template`: the parent's IDs only where a full render agrees."""
        text = self.renderer.render(request.messages, request.setup)
        end = self._end_of_unchanged(text, parent, request) if parent else None
        if end is None:
            return self._prompt(request, text, None, Rendered.of(text))
        return self._prompt(request, text[end:], parent, Rendered.of(text))

    def parser(self, request: ChatRequest, prompt: Prompt, stops: Sequence[str]) -> Parser:
        schemas = {} if request.tool_choice.mode == "none" else request.setup.schemas
        parser = Parser(self.grammar, schemas, thinking=prompt.thinking, stops=stops)
        parser.prime(prompt.prefill)
        return parser

    def _end_of_unchanged(self, text: str, parent: Turn, request: ChatRequest) -> int | None:
        """Where the parent's reply ends in a full render, if all up to there reads as it was sampled."""
        seen = parent.rendered
        if seen is None or parent.stop_string or Rendered.of(earlier := text[: seen.length]) != seen:
            return None
        end = self.renderer.find_closer(text, seen.length)
        if end is None:
            return None
        ids = self.renderer.escaper.encode(text[seen.length : end])
        shown = self.grammar.parse(ids, request.setup.schemas, thinking=self.grammar.opens_reasoning(earlier))
        return end if same_message(shown, parent.reply) else None

    def _prompt(
        self, request: ChatRequest, text: str, parent: Turn | None, rendered: Rendered | None = None
    ) -> Prompt:
        ids = self.renderer.escaper.encode(text)
        # A tail starts with the token that closes the parent's reply, which the model may have sampled.
        if parent is not None and parent.ends_with(ids[0]):
            del ids[0]
        thinking = self.grammar.opens_reasoning(text)
        prefill = self._prefill(request, thinking)
        return Prompt(ids + prefill, parent is None, thinking, prefill, rendered)

    def _prefill(self, request: ChatRequest, thinking: bool) -> list[int]:
        calls, reasoning = self.grammar.calls, self.grammar.reasoning
        text = ""
        if calls and request.tool_choice.mode == "required":
            text = calls.opener + calls.begin(self.renderer.escaper.escape(request.tool_choice.name, "tool"))
        # A forced call or a grammar leaves no room for the reasoning that the template has opened.
        if thinking and reasoning and (text or request.sampling.json_schema):
            text = f"\n{reasoning.closer}\n\n{text}"
        return self.renderer.escaper.encode(text) if text else []
