"""This module reads a request to a provider and its response, whole or streamed, as messages and a reply."""

from collections import defaultdict
from typing import Any, NamedTuple

import msgspec

from rolltap.chat import ChatRequest, Message
from rolltap.errors import InvalidRequest
from rolltap.protocols.base import Context, WireFormat
from rolltap.protocols.chat_completions import ChatCompletions
from rolltap.protocols.messages import Messages
from rolltap.protocols.messages.content import decode_messages
from rolltap.protocols.responses import Responses
from rolltap.utils.json import Json

PATHS = ("/chat/completions", "/messages", "/responses")
_QUESTION = {"role": "user", "content": "?"}
# With these reasons, the provider ended a reply before the model did.
_CUT_OFF = ("length", "content_filter", "max_tokens", "model_context_window_exceeded", "refusal")


class Exchange(NamedTuple):
    request: ChatRequest
    reply: Message
    reply_id: str
    truncated: bool


class Exchanges:
    """This reads one session's calls to a provider. It decodes each reply as a client would send it back."""

    def __init__(self) -> None:
        # Each response's input and output items are kept, because `previous_response_id` refers to them.
        self._items: dict[str, list[Json]] = {}

    def read(self, path: str, body: Json, response: bytes) -> Exchange:
        """Decode a request and its response. Raise InvalidRequest if Rolltap's messages cannot hold them."""
        readers = dict(zip(PATHS, (self._chat, self._messages, self._responses), strict=True))
        try:
            lines = [line[5:] for line in response.splitlines() if line.startswith(b"data:") and b"{" in line]
            events = list(map(msgspec.json.decode, lines if body.get("stream") else [response]))
            exchange = next(readers[end] for end in PATHS if path.endswith(end))(body, events)
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError, ValueError) as error:
            raise InvalidRequest(f"It is not in the API's form ({type(error).__name__}: {error}).") from None
        if exchange.request.prefill or any(message.images for message in exchange.request.messages):
            raise InvalidRequest("It has an image, or the start of the reply.")
        return exchange

    def _chat(self, body: Json, events: list[Json]) -> Exchange:
        if (body.get("n") or 1) > 1:
            raise InvalidRequest("It asks for several choices.")
        choices = [choice for event in events for choice in event.get("choices") or ()]
        message = (
            _assemble_chat_message([choice.get("delta") or {} for choice in choices])
            if body.get("stream")
            else choices[0]["message"]
        )
        [*_, finish] = [choice["finish_reason"] for choice in choices if choice.get("finish_reason")]
        reply = _decoded(ChatCompletions(), {"messages": [_QUESTION, message]})
        request = _decoded(ChatCompletions(), body, "messages", "tools")
        return Exchange(request, reply.messages[-1], events[-1].get("id") or "", finish in _CUT_OFF)

    def _messages(self, body: Json, events: list[Json]) -> Exchange:
        answer = _assemble_anthropic_message(events) if body.get("stream") else events[0]
        message = {"role": "assistant", "content": answer["content"]}
        [reply] = decode_messages(msgspec.Raw(b"null"), [msgspec.Raw(msgspec.json.encode(message))])
        request = _decoded(Messages(), body, "messages", "system", "tools", "max_tokens")
        return Exchange(request, reply, answer["id"], answer["stop_reason"] in _CUT_OFF)

    def _responses(self, body: Json, events: list[Json]) -> Exchange:
        answer = events[-1]["response"] if body.get("stream") else events[0]
        items = (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )
        if previous := body.get("previous_response_id"):
            items = self._items[previous] + items
        self._items[answer["id"]] = items + answer["output"]
        request = _decoded(Responses(), body | {"input": items}, "input", "instructions", "tools")
        [_, reply] = _decoded(Responses(), {"input": [_QUESTION, *answer["output"]]}).messages
        return Exchange(request, reply, answer["id"], answer.get("status") == "incomplete")


def _decoded(wire: WireFormat, body: Json, *names: str) -> ChatRequest:
    """Decode a body, or only the fields in `names`, since providers take parameters that Rolltap refuses."""
    fields = {name: body[name] for name in names or body if name in body}
    return wire.decode(msgspec.json.encode(fields), Context("", {}, lambda _: True, lambda _: None))[0]


def _assemble_chat_message(deltas: list[Json]) -> Json:
    """Assemble a Chat Completions message from the deltas of its stream."""
    texts = {
        name: "".join(delta.get(name) or "" for delta in deltas)
        for name in ("content", "reasoning_content", "reasoning")
    }
    calls: dict[int, Json] = defaultdict(
        lambda: {"type": "function", "function": {"name": "", "arguments": ""}}
    )
    for part in (part for delta in deltas for part in delta.get("tool_calls") or ()):
        call = calls[part.get("index", len(calls))]
        call["id"] = part.get("id") or call.get("id")
        for name in ("name", "arguments"):
            call["function"][name] += (part.get("function") or {}).get(name) or ""
    return {"role": "assistant", "tool_calls": list(calls.values())} | texts


def _assemble_anthropic_message(events: list[Json]) -> Json:
    """Assemble an Anthropic message from the events of its stream."""
    blocks: dict[int, dict[str, Any]] = {}
    for event in events:
        if event["type"] == "content_block_start":
            blocks[event["index"]] = event["content_block"]
        elif event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            for name in event["delta"].keys() & {"text", "thinking", "partial_json"}:
                block[name] = block.get(name, "") + event["delta"][name]
    for block in blocks.values():
        if arguments := block.pop("partial_json", ""):
            block["input"] = msgspec.json.decode(arguments)
    [*_, end] = [event["delta"] for event in events if event["type"] == "message_delta"]
    return {
        "id": events[0]["message"]["id"],
        "content": list(blocks.values()),
        "stop_reason": end["stop_reason"],
    }
