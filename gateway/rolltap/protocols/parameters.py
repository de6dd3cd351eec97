"""This module checks the parameters that all wire formats have, whatever each calls them."""

from bisect import bisect, insort
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import structs

from rolltap.chat import ChatRequest, Message, TemplateInputs, ToolCall, ToolChoice
from rolltap.errors import InvalidRequest, UnsupportedParameter
from rolltap.protocols.base import decode_json, json_text
from rolltap.sampling import Sampling
from rolltap.utils.json import Json

ANY_OBJECT = '{"type":"object"}'

_SAMPLING = msgspec.json.Decoder(Sampling)


def checked_sampling(fields: Json) -> Sampling:
    stop = fields["stop"] or None
    return decode_json(
        msgspec.json.encode(fields | {"stop": [stop] if isinstance(stop, str) else stop}), _SAMPLING
    )


def checked_tool_choice(
    mode: Literal["auto", "none", "required"], name: str | None, inputs: TemplateInputs, *, parallel: bool
) -> ToolChoice:
    if name is not None and name not in inputs.schemas:
        raise InvalidRequest(f"`tool_choice` names {name!r}, which is not in `tools`.", param="tool_choice")
    if mode == "required" and not inputs.tools:
        raise InvalidRequest("`tool_choice` requires a call, but there are no `tools`.", param="tool_choice")
    return ToolChoice(mode, name, parallel)


def continuing(request: ChatRequest, param: str) -> ChatRequest:
    """Return the request with its last message as a prefill, which the reply continues."""
    *messages, last = request.messages
    if last.role != "assistant" or last.tool_calls or last.images or not messages:
        raise InvalidRequest(
            "Only an assistant's text can be continued, after at least one other message. "
            "End the conversation with that, or with a user's message or tool results.",
            param=param,
        )
    return structs.replace(
        request, messages=messages, prefill=last if last.content or last.reasoning else None
    )


def users_named(*values: object) -> tuple[str, ...]:
    """Return the users that a request's fields name. Some apps send a number."""
    return tuple(str(value) for value in values if isinstance(value, str | int) and value != "")


def users_in(body: Json) -> tuple[str, ...]:
    """Return the users that a request to any of the APIs names."""
    metadata = body.get("metadata")
    in_metadata = metadata.get("user_id") if isinstance(metadata, dict) else None
    return users_named(body.get("user"), body.get("safety_identifier"), in_metadata)


def refuse(wire: object, reasons: Mapping[str, str]) -> None:
    """Raise UnsupportedParameter if the request sets any of the fields in `reasons`."""
    for name, reason in reasons.items():
        if getattr(wire, name):
            raise UnsupportedParameter(name, reason)


def function_tool(name: str, description: str | None, parameters: Json | None) -> Json:
    """Return a tool in the form that chat templates take."""
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function}


def with_arguments(inputs: TemplateInputs, arguments: Json | None) -> TemplateInputs:
    return _with_arguments(inputs, json_text(arguments) if arguments else "{}")


# Sessions hold only the inputs with arguments. This cache keeps the plain inputs alive in their memo.
@lru_cache(maxsize=64)
def _with_arguments(inputs: TemplateInputs, arguments: str) -> TemplateInputs:
    return inputs if arguments == inputs.arguments_json else TemplateInputs(inputs.tools_json, arguments)


def results_in_order(messages: list[Message], param: str) -> list[Message]:
    """Apply `in_call_order`, but blame `param` for an error, since the API numbers its items differently."""
    try:
        return in_call_order(messages)
    except InvalidRequest as error:
        raise InvalidRequest(str(error), param=param) from None


def _is_in_call_order(messages: list[Message]) -> bool:
    calls: tuple[ToolCall, ...] = ()
    for message in messages:
        if message.role != "tool":
            calls = message.tool_calls
        elif calls and calls[0].id == message.tool_call_id:
            calls = calls[1:]
        else:
            return False
    return True


def in_call_order(messages: list[Message]) -> list[Message]:
    """Put tool results right after their calls and in the calls' order, since templates pair them so."""
    if _is_in_call_order(messages):
        return messages
    ordered: list[Message] = []
    unanswered: list[tuple[int, ToolCall]] = []
    answered: list[int] = []
    first_result = 0
    for index, message in enumerate(messages):
        if message.role != "tool":
            ordered.append(message)
            if message.role == "assistant":
                unanswered = list(enumerate(message.tool_calls))
                answered = []
                first_result = len(ordered)
            continue
        for slot, (position, call) in enumerate(unanswered):
            if message.tool_call_id in (call.id, ""):
                ordered.insert(first_result + bisect(answered, position), message)
                insort(answered, position)
                del unanswered[slot]
                break
        else:
            raise InvalidRequest(
                f"The tool result for {message.tool_call_id!r} answers no open call of the assistant message "
                "before it. Send one result for each call, with that call's ID.",
                param=f"messages[{index}].tool_call_id",
            )
    return ordered
