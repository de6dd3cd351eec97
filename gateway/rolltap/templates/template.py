"""A `Template` is a model's probed chat template. It builds each turn's prompt, and its reply's parser."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec
from msgspec import structs

from rolltap.chat import MAX_MESSAGES, ChatRequest, ImageSpan, TemplateInputs
from rolltap.errors import InvalidRequest, UnsupportedParameter
from rolltap.sessions.records import Rendered, Turn
from rolltap.sessions.rewrites import same_message
from rolltap.templates.calls.base import CallFormat
from rolltap.templates.jinja import Jinja, TemplateRefusal
from rolltap.templates.output_format import ShippedReader
from rolltap.templates.parser import Parser, parse
from rolltap.templates.prefix_cache import PrefixCache
from rolltap.templates.probe import probe
from rolltap.templates.vocabulary import Vocabulary
from rolltap.utils.json import Json

_END_CHARACTERS = 200

# This function puts each image's placeholders into the rendered text.
Expand = Callable[[str], str]


@dataclass(frozen=True, slots=True)
class Prompt:
    # The IDs that follow the parent's stored IDs, or the whole prompt if `standalone` is set.
    ids: list[int]
    standalone: bool
    # The end of the rendered text, which shows whether the model starts inside its reasoning.
    end: str
    # The end of `ids`, if the gateway has written the start of the reply to honour the request.
    prefill: list[int]
    rendered: Rendered | None = None
    # The images, with their positions in `ids`.
    images: tuple[ImageSpan, ...] = ()


class Template:
    def __init__(
        self,
        jinja: Jinja,
        vocabulary: Vocabulary,
        eos_ids: frozenset[int],
        tool_format: CallFormat | None = None,
        shipped: ShippedReader | None = None,
        defaults: Json | None = None,
    ) -> None:
        # A model's defaults may have been saved for another template, and then have no effect.
        self.defaults = {name: value for name, value in (defaults or {}).items() if name in jinja.variables}
        self.vocabulary = vocabulary
        self.renderer, self.output_format, self.no_tools = probe(
            jinja, vocabulary, eos_ids, tool_format, shipped
        )
        self.digest = hashlib.sha256(jinja.source.encode()).hexdigest()
        self._prefix_cache = PrefixCache(vocabulary, self.renderer.escaper)
        self._ending = [vocabulary.added[token] for token in self.renderer.traits.ending]

    def admit(self, request: ChatRequest) -> ChatRequest:
        """Refuse what this model cannot do, and turn `reasoning_effort` into a template argument."""
        if len(request.messages) > MAX_MESSAGES:
            raise InvalidRequest(
                f"There are more than {MAX_MESSAGES:,} messages. Compact the history.", param="messages"
            )
        if self.no_tools and (
            request.inputs.tools or any(message.tool_calls for message in request.messages)
        ):
            raise UnsupportedParameter("tools", self.no_tools)
        if request.prefill and (request.tool_choice.mode == "required" or request.sampling.json_schema):
            param = "tool_choice" if request.tool_choice.mode == "required" else "response_format"
            raise UnsupportedParameter(param, "it cannot shape a reply whose start is given")
        for token_id in request.sampling.logit_bias or ():
            if not 0 <= token_id < self.vocabulary.size:
                raise InvalidRequest(f"{token_id} is not a token ID of this model.", param="logit_bias")
        effort = request.reasoning_effort
        variables = self.renderer.jinja.variables
        switch: dict[str, object]
        if effort is not None and "reasoning_effort" in variables:
            switch = {"reasoning_effort": effort}
        elif effort == "none" and "enable_thinking" in variables:
            switch = {"enable_thinking": False}
        elif effort in (None, "medium") or (effort == "none" and self.output_format.reasoning is None):
            return request
        else:
            raise UnsupportedParameter("reasoning_effort", "this model's chat template has no such setting")
        arguments = msgspec.json.encode(switch | request.inputs.arguments).decode()
        return structs.replace(request, inputs=TemplateInputs(request.inputs.tools_json, arguments))

    def build_appended(
        self, request: ChatRequest, parent: Turn | None, start: int, expand: Expand = str
    ) -> Prompt:
        """Build the prompt for `--history append`: the parent's IDs, then only `messages[start:]`."""
        if parent is None:
            text = self.renderer.render(request.messages, request.inputs, request.prefill)
        else:
            text = self.renderer.tail(request.messages, start, request.inputs, request.prefill)
        return self._prompt(request, expand(text), parent)

    def build_rerendered(
        self, request: ChatRequest, parent: Turn | None, start: int, expand: Expand = str
    ) -> Prompt:
        """Build the prompt for `--history template`.

        It keeps the parent's IDs only if a full render agrees.
        """
        text = self.renderer.render(request.messages, request.inputs, request.prefill)
        end = self._end_of_unchanged(text, parent, request, start) if parent else None
        rendered = Rendered.of(text.removesuffix(self._prefilled_content(request)))
        if end is None:
            return self._prompt(request, expand(text), None, rendered)
        return self._prompt(request, expand(text[end:]), parent, rendered)

    def parser(self, request: ChatRequest, prompt: Prompt, stops: Sequence[str]) -> Parser:
        inputs = TemplateInputs() if request.tool_choice.mode == "none" else request.inputs
        parser = Parser(
            self.output_format, inputs, prompt.end, stops, one_call=self.ends_at_one_call(request)
        )
        if request.prefill:
            content_ids = self.renderer.escaper.encode(self._prefilled_content(request))
            parser.resume(request.prefill.reasoning, content_ids)
        elif prompt.prefill:
            parser.prime(prompt.prefill)
        return parser

    def ends_at_one_call(self, request: ChatRequest) -> bool:
        """Return whether the gateway must end the reply after its first tool call."""
        choice = request.tool_choice
        calls = self.output_format.calls
        single = choice.mode != "none" and (choice.name or not choice.parallel)
        return bool(single and request.inputs.tools and calls and calls.closer)

    def _prefilled_content(self, request: ChatRequest) -> str:
        """Return the content with which the request begins the reply, escaped as it is for rendering."""
        return self.renderer.escaper.escape(request.prefill.content, "assistant") if request.prefill else ""

    def _end_of_unchanged(self, text: str, parent: Turn, request: ChatRequest, start: int) -> int | None:
        """Return where the parent's reply ends in a full render, or None if the text so far has changed."""
        previous = parent.rendered
        if (
            previous is None
            or parent.stop_string
            or Rendered.of(earlier := text[: previous.length]) != previous
        ):
            return None
        try:
            tail = self.renderer.tail(request.messages, start, request.inputs, request.prefill)
        except TemplateRefusal:
            return None
        if not text.endswith(tail, previous.length):
            return None
        end = len(text) - len(tail)
        ids = self.renderer.escaper.encode(text[previous.length : end])
        rendered_reply = parse(self.output_format, request.inputs, earlier[-_END_CHARACTERS:], ids)
        return end if same_message(rendered_reply, parent.reply) else None

    def _prompt(
        self, request: ChatRequest, text: str, parent: Turn | None, rendered: Rendered | None = None
    ) -> Prompt:
        if parent is None:
            ids = self._prefix_cache.encode(
                text, next((message.content for message in request.messages if message.role != "system"), "")
            )
        else:
            ids = self.renderer.escaper.encode(text)
            del ids[: self._already_sampled(parent, ids)]
        end = text.removesuffix(self._prefilled_content(request).lstrip())[-_END_CHARACTERS:]
        prefill = self._prefill(request, end)
        return Prompt(ids + prefill, parent is None, end, prefill, rendered)

    def _already_sampled(self, parent: Turn, tail: list[int]) -> int:
        """Count the tokens at a tail's start that close the parent's reply and that the model has sampled."""
        if (
            self._ending
            and self._ending[-1] in tail
            and any(map(parent.ends_with, self.renderer.traits.ending_ids))
        ):
            # There may be space between the tokens of an ending.
            start = tail[: tail.index(self._ending[-1]) + 1]
            if [token for token in start if self.vocabulary.pieces[token].strip()] == self._ending:
                return len(start)
        return int(parent.ends_with(tail[0]))

    def _prefill(self, request: ChatRequest, prompt_end: str) -> list[int]:
        """Return the IDs with which the gateway begins the reply, to force a call or suit a schema."""
        output = self.output_format
        text = ""
        if request.tool_choice.mode == "required":
            text = self._forced_call(request)
        elif output.sections and request.sampling.json_schema:
            if request.inputs.tools and request.tool_choice.mode == "auto":
                raise UnsupportedParameter("response_format", "this model cannot have both it and tools")
            text = output.sections.answer
        # A forced call or a grammar leaves no room for the reasoning that the template has opened.
        if output.thinking and (text or request.sampling.json_schema) and output.opens_reasoning(prompt_end):
            text = f"\n{output.thinking.closer}\n\n{text}"
        return self.renderer.escaper.encode(text) if text else []

    def _forced_call(self, request: ChatRequest) -> str:
        calls = self.output_format.calls
        names = list(request.inputs.schemas)
        if calls:
            start = calls.begin(self.renderer.escaper.escape(request.tool_choice.name, "tool"))
            if start is None and len(names) == 1:
                start = calls.begin(self.renderer.escaper.escape(names[0], "tool")) or calls.begin(None)
            if start is not None:
                return start
        raise UnsupportedParameter("tool_choice", "this model's format cannot be made to begin such a call")
