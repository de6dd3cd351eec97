"""This module decodes a Chat Completions request, and checks its parameters."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from rolltap.chat import ChatRequest, TemplateInputs, ToolChoice
from rolltap.errors import InvalidRequest, UnsupportedParameter
from rolltap.protocols.base import Context, decode_json, json_text
from rolltap.protocols.chat_completions.messages import decode_messages, decode_tools
from rolltap.protocols.parameters import (
    ANY_OBJECT,
    checked_sampling,
    checked_tool_choice,
    continuing,
    users_named,
    with_arguments,
)
from rolltap.sampling import Sampling
from rolltap.utils.json import Json


class _Refused(Struct, kw_only=True):
    """These parameters of OpenAI, vLLM and SGLang would change sampling, so only their defaults are taken."""

    allowed_token_ids: Any = None
    audio: Any = None
    bad_words: Any = None
    best_of: Any = 1
    chat_template: Any = None
    custom_logit_processor: Any = None
    documents: Any = None
    ebnf: Any = None
    echo: Any = False
    function_call: Any = None
    functions: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    ignore_eos: Any = False
    include_stop_str_in_output: Any = False
    length_penalty: Any = 1
    logits_processors: Any = None
    lora_path: Any = None
    min_tokens: Any = 0
    modalities: Any = msgspec.field(default_factory=lambda: ["text"])
    no_stop_trim: Any = False
    regex: Any = None
    stop_regex: Any = None
    stop_token_ids: Any = None
    structured_outputs: Any = None
    thinking_token_budget: Any = None
    truncate_prompt_tokens: Any = None
    typical_p: Any = 1
    use_beam_search: Any = False
    verbosity: Any = "medium"
    web_search_options: Any = None


class _Name(Struct):
    name: str


class _NamedTool(Struct):
    type: Literal["function"]
    function: _Name


class _JsonSchema(Struct):
    schema: Json = {}


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None


class _StreamOptions(Struct):
    include_usage: bool | None = None


class _Request(_Refused, kw_only=True):
    messages: list[Raw]
    model: str | None = None
    user: Any = None
    safety_identifier: Any = None
    tools: Raw = Raw(b"null")
    tool_choice: Literal["auto", "none", "required"] | _NamedTool | None = None
    parallel_tool_calls: bool | None = None
    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    response_format: _ResponseFormat | None = None
    n: Annotated[int, Meta(ge=1, le=128)] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: str | list[str] | None = None
    # Sampling checks the ranges of these.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    max_tokens: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[str, float] | None = None


_REQUEST = msgspec.json.Decoder(_Request)
_DEFAULTS = msgspec.structs.asdict(_Refused())
_SAMPLING_FIELDS = [name for name in Sampling.__struct_fields__ if name in _Request.__struct_fields__]


def decode_request(body: bytes, context: Context) -> tuple[ChatRequest, bool]:
    """Return the decoded request, and whether its stream should end with the token usage."""
    wire = decode_json(body, _REQUEST)
    for name, default in _DEFAULTS.items():
        if (value := getattr(wire, name)) is not None and value != default and value != []:
            hint = "use `tools` and `tool_choice`" if name.startswith("function") else "leave it out"
            raise UnsupportedParameter(name, f"Rolltap does not support it; {hint}")
    if wire.add_generation_prompt is False and not wire.continue_final_message:
        raise UnsupportedParameter(
            "add_generation_prompt", "it can be false only with `continue_final_message`"
        )
    if wire.top_logprobs and not wire.logprobs:
        raise InvalidRequest("`top_logprobs` needs `logprobs` to be true.", param="top_logprobs")
    inputs = with_arguments(decode_tools(wire.tools), wire.chat_template_kwargs)
    request = ChatRequest(
        messages=decode_messages(wire.messages),
        inputs=inputs,
        sampling=_sampling(wire),
        tool_choice=_tool_choice(wire, inputs),
        reasoning_effort=context.effort(wire.reasoning_effort, "reasoning_effort"),
        n=wire.n or 1,
        logprobs=(wire.top_logprobs or 0) if wire.logprobs else None,
        stream=bool(wire.stream),
        users=users_named(wire.user, wire.safety_identifier),
        model=wire.model,
    )
    if wire.continue_final_message:
        request = continuing(request, "continue_final_message")
    return request, bool(wire.stream_options and wire.stream_options.include_usage)


def _sampling(wire: _Request) -> Sampling:
    fields = {name: getattr(wire, name) for name in _SAMPLING_FIELDS}
    fields["max_tokens"] = wire.max_completion_tokens or wire.max_tokens
    response_format = wire.response_format
    if response_format and response_format.type == "json_object":
        fields["json_schema"] = ANY_OBJECT
    elif response_format and response_format.type == "json_schema":
        if response_format.json_schema is None:
            raise InvalidRequest("`response_format` needs its `json_schema`.", param="response_format")
        fields["json_schema"] = json_text(response_format.json_schema.schema)
    return checked_sampling(fields)


def _tool_choice(wire: _Request, inputs: TemplateInputs) -> ToolChoice:
    choice = wire.tool_choice or "auto"
    parallel = wire.parallel_tool_calls is not False
    if isinstance(choice, _NamedTool):
        return checked_tool_choice("required", choice.function.name, inputs, parallel=parallel)
    return checked_tool_choice(choice, None, inputs, parallel=parallel)
