"""This module decodes a Responses request, and checks its parameters."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from rolltap.chat import ChatRequest, Message, TemplateInputs, ToolChoice
from rolltap.errors import InvalidRequest, UnsupportedParameter
from rolltap.protocols.base import Context, decode_json, json_text
from rolltap.protocols.parameters import (
    ANY_OBJECT,
    checked_sampling,
    checked_tool_choice,
    continuing,
    refuse,
    results_in_order,
    users_named,
    with_arguments,
)
from rolltap.protocols.responses.items import after_response, decode_input
from rolltap.protocols.responses.tools import ToolSet, shown_name
from rolltap.sampling import Sampling
from rolltap.utils.json import Json

_REFUSED = {
    "background": "a response cannot be fetched later; stream it instead",
    "conversation": "use `previous_response_id`, or send the whole conversation in `input`",
    "prompt": "Rolltap stores no prompts; send the text as `instructions`",
    "context_management": "Rolltap does not rewrite history; compact it in the agent",
    "moderation": "Rolltap has no moderation model; leave it out",
    "top_logprobs": "ask for logprobs through Chat Completions",
}
# A response repeats these fields of its request.
_REPEATED = "instructions max_output_tokens metadata previous_response_id temperature top_p".split()


class _NamedTool(Struct):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class _Format(Struct):
    type: Literal["text", "json_object", "json_schema"]
    schema: Json | None = None


class _Text(Struct):
    format: _Format | None = None
    verbosity: str | None = None


class _Reasoning(Struct):
    effort: str | None = None


class _Request(Struct):
    input: Raw = Raw(b"null")
    model: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Raw] | None = None
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    include: list[str] | None = None
    truncation: str | None = None
    metadata: Json | None = None
    user: Any = None
    safety_identifier: Any = None
    stream: bool | None = None
    max_output_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    # Sampling checks the ranges of these. From `top_k` on they are not OpenAI's, but vLLM's.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    # These are refused.
    background: Any = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    moderation: Any = None
    top_logprobs: Any = None


_REQUEST = msgspec.json.Decoder(_Request)
_SAMPLING_FIELDS = [name for name in Sampling.__struct_fields__ if name in _Request.__struct_fields__]


def decode_request(body: bytes, context: Context) -> tuple[ChatRequest, ToolSet, Json]:
    """Return the decoded request, its tools, and the fields that its response must repeat."""
    wire = decode_json(body, _REQUEST)
    refuse(wire, _REFUSED)
    if wire.truncation == "auto":
        raise UnsupportedParameter("truncation", _REFUSED["context_management"])
    if "message.output_text.logprobs" in (wire.include or ()):
        raise UnsupportedParameter("include", _REFUSED["top_logprobs"])
    if wire.text and wire.text.verbosity not in (None, "medium"):
        context.ignored.append("text.verbosity")
    messages, more_tools = decode_input(wire.input)
    tools = ToolSet((wire.tools or []) + more_tools, context)
    request = ChatRequest(
        messages=_conversation(wire, messages, context),
        inputs=with_arguments(tools.inputs, wire.chat_template_kwargs),
        sampling=_sampling(wire),
        tool_choice=_tool_choice(wire, tools.inputs),
        reasoning_effort=context.effort(
            wire.reasoning.effort if wire.reasoning else None, "reasoning.effort"
        ),
        stream=bool(wire.stream),
        users=users_named(wire.user, wire.safety_identifier),
        model=wire.model,
    )
    if wire.continue_final_message:
        request = continuing(request, "continue_final_message")
    repeated = {name: getattr(wire, name) for name in _REPEATED} | {
        "model": context.model,
        "tools": wire.tools or [],
        "tool_choice": wire.tool_choice or "auto",
        "parallel_tool_calls": request.tool_choice.parallel,
    }
    return request, tools, repeated


def _conversation(wire: _Request, messages: list[Message], context: Context) -> list[Message]:
    if wire.previous_response_id:
        messages = after_response(wire.previous_response_id, messages, context)
    else:
        messages = results_in_order(messages, "input")
    if wire.instructions:
        messages.insert(0, Message("system", wire.instructions))
    if not messages:
        raise InvalidRequest("`input` is empty. Send a text, or at least one item.", param="input")
    return messages


def _sampling(wire: _Request) -> Sampling:
    fields = {name: getattr(wire, name) for name in _SAMPLING_FIELDS} | {"max_tokens": wire.max_output_tokens}
    text_format = wire.text.format if wire.text else None
    if text_format and text_format.type == "json_object":
        fields["json_schema"] = ANY_OBJECT
    elif text_format and text_format.type == "json_schema":
        if text_format.schema is None:
            raise InvalidRequest("`text.format` needs its `schema`.", param="text.format")
        fields["json_schema"] = json_text(text_format.schema)
    return checked_sampling(fields)


def _tool_choice(wire: _Request, inputs: TemplateInputs) -> ToolChoice:
    choice = wire.tool_choice or "auto"
    parallel = wire.parallel_tool_calls is not False
    if isinstance(choice, _NamedTool):
        name = shown_name(choice.namespace, choice.name)
        return checked_tool_choice("required", name, inputs, parallel=parallel)
    return checked_tool_choice(choice, None, inputs, parallel=parallel)
