"""The neutral chat types that every wire format translates to and from."""

from bisect import bisect, insort
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct
from xxhash import xxh3_128_digest

from rolltap.errors import InvalidRequest
from rolltap.sampling import Sampling

Role = Literal["system", "user", "assistant", "tool"]
FinishReason = Literal["stop", "length", "tool_calls"]
Json = dict[str, Any]

# Templates and matching walk JSON by recursion.
MAX_NESTING = 64
MAX_MESSAGES = 20_000


def too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)
        ]
    return True


class ToolCall(Struct, frozen=True, gc=False):
    id: str
    name: str
    arguments: str

    def parsed(self) -> Json | None:
        """The arguments as an object, or None if they are not one."""
        try:
            value = msgspec.json.decode(self.arguments.strip() or "{}")
        except (msgspec.DecodeError, RecursionError):
            return None
        shallow = len(self.arguments) < 2 * MAX_NESTING or not too_deep(value)
        return value if isinstance(value, dict) and shallow else None

    def as_json(self) -> Json:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Image(Struct, frozen=True, omit_defaults=True):
    """A request gives an image's `url`. Before any matching, that gives way to the `digest` of its bytes."""

    url: str = ""
    digest: str = ""  # SHA-256, in hex
    # How many characters of the message's content come before it.
    at: int = 0


class ImageSpan(Struct, frozen=True):
    """The half-open positions of the tokens that stand for an image."""

    digest: str
    start: int
    end: int

    def moved(self, by: int) -> "ImageSpan":
        return ImageSpan(self.digest, self.start + by, self.end + by)


class ShownImage(ImageSpan, frozen=True):
    """An image on its way to an engine or a trainer."""

    data: bytes
    # What an engine that expands placeholders itself is sent in place of the span.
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
        """The content, cut where its images are."""
        parts: list[str | Image] = []
        start = 0
        for image in self.images:
            parts += [self.content[start : image.at], image]
            start = image.at
        return [part for part in (*parts, self.content[start:]) if part]

    def as_json(self) -> Json:
        """The message in Chat Completions' shape, with each image named by its digest."""
        content = list(map(_part_json, self.parts())) if self.images else self.content
        optional = {
            "reasoning_content": self.reasoning,
            "tool_calls": [call.as_json() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
            "name": self.name,
            "malformed_call": self.malformed_call,
        }
        return {"role": self.role, "content": content} | {k: v for k, v in optional.items() if v}


def _part_json(part: str | Image) -> Json:
    return (
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "digest": part.digest}
    )


def join_parts(parts: Iterable[str | Image]) -> tuple[str, tuple[Image, ...]]:
    """A message's content and images. A newline goes between two texts, and nothing around an image."""
    content, separator = "", ""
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


def _meaning(text: str) -> bytes:
    return xxh3_128_digest(msgspec.json.encode(_decode_numbers_alike(text), order="sorted"))


class Setup(Struct, frozen=True, omit_defaults=True, weakref=True, dict=True):
    """What a template needs besides the messages, as JSON."""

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
        """Digests of the tools and the arguments, whatever their spacing, key order or `2.0` for `2`."""
        return _meaning(self.tools_json), _meaning(self.arguments_json)

    @cached_property
    def schemas(self) -> dict[str, Json]:
        """Each tool's parameter schema, by the tool's name."""
        return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in self.tools}


class ToolChoice(Struct, frozen=True):
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None
    parallel: bool = True


class ChatRequest(Struct, frozen=True):
    messages: list[Message]
    setup: Setup = Setup()
    sampling: Sampling = Sampling()
    tool_choice: ToolChoice = ToolChoice()
    reasoning_effort: str | None = None
    n: int = 1
    # None asks for no logprobs; a number, for that many alternatives beside each sampled token.
    logprobs: int | None = None
    stream: bool = False
    # The start of the reply, which the model is to continue. It is not among the messages.
    prefill: Message | None = None


class TokenLogprob(Struct, frozen=True):
    piece: bytes
    logprob: float
    alternatives: list[tuple[bytes, float]]


class Delta(Struct, frozen=True):
    """The next part of one streamed choice."""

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
    """A journaled answer. Tool calls are only ever delivered here, never in a delta."""

    choices: list[Choice]
    prompt_tokens: int
    completion_tokens: int


def same_json(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same_json(value, b[key]) for key, value in a.items())
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same_json, a, b))
    return a == b and isinstance(a, bool) == isinstance(b, bool)


def same_setup(a: Setup, b: Setup) -> bool:
    return a == b or a.meaning == b.meaning


def _same_call(a: ToolCall, b: ToolCall) -> bool:
    if a.name != b.name:
        return False
    return a.arguments == b.arguments or ((value := a.parsed()) is not None and same_json(value, b.parsed()))


def replays(echo: Message, recorded: Message) -> bool:
    """Whether a client's message means the same as a recorded one. It may have lost the reasoning."""
    if echo.role != recorded.role:
        return False
    if echo.role != "assistant":
        return (
            echo.content == recorded.content and echo.name == recorded.name and echo.images == recorded.images
        )
    return (
        echo.content.strip() == recorded.content.strip()
        and echo.reasoning.strip() in ("", recorded.reasoning.strip())
        and len(echo.tool_calls) == len(recorded.tool_calls)
        and all(map(_same_call, echo.tool_calls, recorded.tool_calls))
    )


def same_message(a: Message, b: Message) -> bool:
    return replays(a, b) and replays(b, a)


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
    """Put each set of tool results right after its calls and in their order, since templates pair them so."""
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
                unanswered, answered, first_result = list(enumerate(message.tool_calls)), [], len(ordered)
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
