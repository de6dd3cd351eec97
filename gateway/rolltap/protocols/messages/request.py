"""This module decodes a Messages request, and checks its parameters and tools."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from rolltap.chat import ChatRequest, TemplateInputs, ToolChoice
from rolltap.errors import InvalidRequest, UnsupportedParameter
from rolltap.protocols.base import Context, Memo, decode_json, json_text
from rolltap.protocols.messages.content import decode_messages
from rolltap.protocols.parameters import (
    checked_sampling,
    checked_tool_choice,
    continuing,
    function_tool,
    refuse,
    users_named,
    with_arguments,
)
from rolltap.utils.json import Json

_REFUSED = {
    "mcp_servers": "Rolltap runs no tools; call the servers from the agent",
    "container": "Rolltap runs no code; run it from the agent",
    "compaction": "Rolltap does not rewrite history; compact it in the agent",
    "thread": "send the whole conversation in `messages`",
    "resumption": "send the whole conversation in `messages`",
}


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Struct):
    effort: str | None = None
    format: _Format | None = None


class _Edit(Struct):
    type: str
    keep: Any = None


class _ContextManagement(Struct):
    edits: list[_Edit] = []


class _Request(Struct):
    messages: list[Raw]
    model: str | None = None
    system: Raw = Raw(b"null")
    tools: Raw = Raw(b"null")
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: _Format | None = None
    context_management: _ContextManagement | None = None
    chat_template_kwargs: Json | None = None
    stream: bool | None = None
    metadata: Any = None
    stop_sequences: list[Annotated[str, Meta(min_length=1)]] | None = None
    # Sampling checks the ranges of these.
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    # These are refused.
    mcp_servers: Any = None
    container: Any = None
    compaction: Any = None
    thread: Any = None
    resumption: Any = None


_REQUEST = msgspec.json.Decoder(_Request)
_TOOLS = msgspec.json.Decoder(list[_Tool] | None)


def decode_request(body: bytes, context: Context) -> tuple[ChatRequest, bool]:
    """Return the decoded request, and whether the client asks to see the thinking."""
    wire = decode_json(body, _REQUEST)
    refuse(wire, _REFUSED)
    _check_edits(wire, context)
    output = wire.output_config or _OutputConfig()
    output_format = output.format or wire.output_format
    thinks = wire.thinking is not None and wire.thinking.type != "disabled"
    if wire.thinking and wire.thinking.budget_tokens:
        context.ignored.append("thinking.budget_tokens")
    if wire.thinking and not thinks:
        effort = context.effort("none", "thinking")
    else:
        effort = context.effort(output.effort, "output_config.effort")
    arguments = ({"enable_thinking": True} if thinks else {}) | (wire.chat_template_kwargs or {})
    inputs = with_arguments(_known_inputs.get(wire.tools), arguments)
    sampling = {name: getattr(wire, name) for name in ("max_tokens", "temperature", "top_p", "top_k")}
    sampling |= {
        "stop": wire.stop_sequences,
        "json_schema": output_format and json_text(output_format.schema),
    }
    request = ChatRequest(
        messages=decode_messages(wire.system, wire.messages),
        inputs=inputs,
        sampling=checked_sampling(sampling),
        tool_choice=_tool_choice(wire.tool_choice or _ToolChoice(), inputs),
        reasoning_effort=effort,
        stream=bool(wire.stream),
        users=users_named(wire.metadata.get("user_id")) if isinstance(wire.metadata, dict) else (),
        model=wire.model,
    )
    if request.messages[-1].role == "assistant":
        request = continuing(request, "messages")
    return request, thinks


def _check_edits(wire: _Request, context: Context) -> None:
    for edit in wire.context_management.edits if wire.context_management else ():
        if not edit.type.startswith("clear_thinking"):
            raise UnsupportedParameter("context_management", _REFUSED["compaction"])
        if edit.keep not in ("all", {"type": "all"}):
            context.ignored.append("context_management")


def _tool_choice(choice: _ToolChoice, inputs: TemplateInputs) -> ToolChoice:
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "auto" or choice.type == "none":
        return ToolChoice(choice.type, None, parallel)
    name = (choice.name or "") if choice.type == "tool" else None
    return checked_tool_choice("required", name, inputs, parallel=parallel)


def _inputs(raw: Raw) -> TemplateInputs:
    tools = decode_json(raw, _TOOLS, "tools")
    shown = []
    for index, tool in enumerate(tools or ()):
        if tool.type not in (None, "custom"):
            raise UnsupportedParameter(
                f"tools[{index}].type",
                f"{tool.type!r} is one of Anthropic's own tools; define yours with an `input_schema`",
            )
        if not tool.name or tool.input_schema is None:
            raise InvalidRequest("A tool needs its `name` and `input_schema`.", param=f"tools[{index}]")
        examples = [f"Example input: {json_text(example)}" for example in tool.input_examples or ()]
        description = "\n".join(filter(None, [tool.description, *examples]))
        shown.append(function_tool(tool.name, description, tool.input_schema))
    return TemplateInputs(json_text(shown))


_known_inputs = Memo(_inputs)
