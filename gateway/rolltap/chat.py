"""Defines the neutral chat types that every wire format translates to and from."""

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

import msgspec
from msgspec import Struct
from xxhash import xxh3_128_digest

from rolltap.sampling import Sampling
from rolltap.utils.json import MAX_NESTING, Json, too_deep

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "length", "tool_calls"]

MAX_MESSAGES = 20_000


class ToolCall(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: str

    def parsed(self) -> Json | None:
        """Return the arguments as a dict, or None if they are not a JSON object."""
        try:
            value = msgspec.json.decode(self.arguments.strip() or "{}")
        except (msgspec.DecodeError, RecursionError):
            return None
        is_shallow = len(self.arguments) < 2 * MAX_NESTING or not too_deep(value)
        return value if isinstance(value, dict) and is_shallow else None

    def as_json(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Image(Struct, frozen=True, omit_defaults=True):
    """An image comes with a `url`, which the `digest` of its bytes replaces before matching."""

    url: str = ""
    digest: str = ""  # SHA-256, in hex
    # This many characters of the message's content come before the image.
    at: int = 0


class ImageSpan(Struct, frozen=True):
    """A span gives an image's place in a sequence: the tokens from `start` up to, but not with, `end`."""

    digest: str
    start: int
    end: int

    def moved(self, by: int) -> "ImageSpan":
        return ImageSpan(self.digest, self.start + by, self.end + by)


class ShownImage(ImageSpan, frozen=True):
    """A shown image has its bytes too, so that it can be sent to an engine or a trainer."""

    data: bytes
    # An engine that expands placeholders itself is sent these tokens in place of the span.
    stand_in: list[int] = []


class Message(Struct, frozen=True, omit_defaults=True, weakref=True):
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    name: str = ""
    # The content holds the text of a tool call that was cut short or could not be parsed.
    malformed_call: bool = False
    images: tuple[Image, ...] = ()

    def parts(self) -> list[str | Image]:
        """Return the message's texts and images, in their order."""
        parts: list[str | Image] = []
        start = 0
        for image in self.images:
            parts += [self.content[start : image.at], image]
            start = image.at
        return [part for part in (*parts, self.content[start:]) if part]

    def as_json(self) -> Json:
        """Return the message in Chat Completions' shape, with each image named by its digest."""
        content = list(map(_part_json, self.parts())) if self.images else self.content
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.as_json() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
            "malformed_call": self.malformed_call,
        }
        filled = {name: value for name, value in optional.items() if value}
        return {"role": self.role, "content": content} | filled


def _part_json(part: str | Image) -> Json:
    return (
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "digest": part.digest}
    )


def join_parts(parts: Iterable[str | Image]) -> tuple[str, tuple[Image, ...]]:
    """Join parts into a message's content and images.

    A newline goes between two texts, and nothing around an image.
    """
    content = ""
    separator = ""
    images = []
    for part in parts:
        if isinstance(part, Image):
            images.append(Image(part.url, part.digest, len(content)))
            separator = ""
        elif part:
            content += separator + part
            separator = "\n"
    return content, tuple(images)


def _number(text: str) -> int | float:
    value = float(text)
    return int(value) if value.is_integer() else value


_decode_numbers_alike = msgspec.json.Decoder(float_hook=_number).decode


def _json_digest(text: str) -> bytes:
    return xxh3_128_digest(msgspec.json.encode(_decode_numbers_alike(text), order="sorted"))


class TemplateInputs(Struct, frozen=True, omit_defaults=True, weakref=True, dict=True):
    """Holds, as JSON text, the tools and the arguments that a chat template takes besides the messages."""

    tools_json: str = "[]"
    arguments_json: str = "{}"

    @cached_property
    def tools(self) -> list[Json]:
        return msgspec.json.decode(self.tools_json, type=list[Json])

    @cached_property
    def arguments(self) -> Json:
        return msgspec.json.decode(self.arguments_json, type=Json)

    @cached_property
    def meaning(self) -> tuple[bytes, bytes]:
        """Return digests of the tools and the arguments that ignore spacing, key order and `2.0` for `2`."""
        return _json_digest(self.tools_json), _json_digest(self.arguments_json)

    @cached_property
    def schemas(self) -> dict[str, Json]:
        """Return each tool's parameter schema, by the tool's name."""
        return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self.tools}


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    parallel: bool = True


class ChatRequest(Struct, frozen=True):
    messages: list[Message]
    inputs: TemplateInputs = TemplateInputs()
    sampling: Sampling = Sampling()
    tool_choice: ToolChoice = ToolChoice()
    reasoning_effort: str | None = None
    n: int = 1
    # None asks for no logprobs. A number asks for them, with that many alternatives to each sampled token.
    logprobs: int | None = None
    stream: bool = False
    # The prefill is the start of the reply, which the model is to continue. It is not among the messages.
    prefill: Message | None = None
    # The names that the app gives its user. Only their keyed hashes are stored.
    users: tuple[str, ...] = ()
    # If this is false, nothing of the call reaches the disk.
    is_recorded: bool = True
    # The name by which the request calls the model.
    model: str | None = None


class TokenLogprob(Struct, frozen=True):
    piece: bytes
    logprob: float
    alternatives: list[tuple[bytes, float]]


class Delta(Struct, frozen=True):
    """A delta is the next part of one streamed choice."""

    choice: int
    content: str
    reasoning: str
    logprobs: list[TokenLogprob] | None


class Choice(Struct, frozen=True):
    message: Message
    finish_reason: FinishReason
    logprobs: list[TokenLogprob] | None
    stop_string: str | None


class Reply(Struct, frozen=True):
    """A reply is a call's whole answer, once it is in the journal. Unlike a delta, it has tool calls."""

    choices: list[Choice]
    prompt_tokens: int
    completion_tokens: int
