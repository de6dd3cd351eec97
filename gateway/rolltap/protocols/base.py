"""What the server needs from a wire format, and what the formats share."""

import re
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar
from weakref import WeakValueDictionary

import msgspec
from xxhash import xxh3_128_digest

from rolltap.chat import ChatRequest, Delta, Reply
from rolltap.errors import InvalidRequest, RolltapError

T = TypeVar("T")


class Answer(Protocol):
    """Writes the response to one request."""

    def whole(self, reply: Reply) -> bytes: ...

    def streamed(self, event: Delta | Reply | RolltapError) -> bytes:
        """The server-sent events for a delta, or those that end the stream."""


class WireFormat(Protocol):
    def decode(self, body: bytes, model: str) -> tuple[ChatRequest, Answer]: ...

    def error(self, error: RolltapError) -> bytes: ...


class Memo(Generic[T]):
    """Decodes each piece of JSON once. Agents resend their whole history, and groups share a prompt.

    A value stays for as long as some session holds it, so the memo needs no bound of its own.
    """

    def __init__(self, decode: Callable[[msgspec.Raw], T]) -> None:
        self._decode = decode
        self._values: WeakValueDictionary[bytes, T] = WeakValueDictionary()

    def get(self, raw: msgspec.Raw) -> T:
        key = xxh3_128_digest(raw)
        value = self._values.get(key)
        if value is None:
            value = self._values[key] = self._decode(raw)
        return value


def decode_json(data: bytes | msgspec.Raw, decoder: msgspec.json.Decoder[T], where: str = "") -> T:
    """Decode part of a request, naming the field that is wrong."""
    try:
        return decoder.decode(data)
    except msgspec.ValidationError as error:
        reason, _, path = str(error).partition(" - at `")
        param = (where + re.sub(r"^.*\$|`$", "", path)).lstrip(".")
        raise InvalidRequest(
            f"Invalid {f'`{param}`' if param else 'request'}: {reason}.", param=param or None
        ) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequest(f"The request body is not valid JSON: {error}.") from None


def server_event(payload: object) -> bytes:
    return b"data: " + msgspec.json.encode(payload) + b"\n\n"
