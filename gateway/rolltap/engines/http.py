"""Requests to an engine's server, and what its refusals mean."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec
import orjson

from rolltap.engines.base import Generation
from rolltap.engines.transport import Exchange, Transport
from rolltap.errors import (
    ContextOverflow,
    EngineError,
    EngineUnavailable,
    InvalidRequest,
    RolltapError,
    SetupError,
)

T = TypeVar("T")

_BRIEF_SECONDS = 10
_CONTEXT_LIMIT = re.compile(r"maximum (?:context|allowed|model) length\D*(\d+)")


class Failure(msgspec.Struct):
    message: str = ""
    code: int | str | None = None


class _Failed(msgspec.Struct):
    error: Failure


class _Model(msgspec.Struct):
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class Connection:
    def __init__(self, kind: str, url: str) -> None:
        try:
            address = urlsplit(url.rstrip("/").removesuffix("/v1"))
            if address.scheme not in ("http", "https") or not address.hostname or address.query:
                raise ValueError
            self._transport = Transport(address)
        except ValueError:
            raise SetupError(
                f"{url!r} is not an engine's URL. Give one like http://127.0.0.1:30000."
            ) from None
        self.name = f"{kind} at {address._replace(netloc=address.netloc.rpartition('@')[2]).geturl()}"
        self._notices: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def request(
        self, path: str, body: object = None, headers: dict[str, str] | None = None, *, brief: bool = False
    ) -> AsyncIterator[Exchange]:
        """POST a JSON body, or GET without one."""
        data = None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        try:
            async with asyncio.timeout(_BRIEF_SECONDS) if brief else nullcontext():
                response = await self._transport.request(path, data, headers or {})
                # A long prompt is not kept for as long as its reply streams.
                del data
                try:
                    yield response
                finally:
                    self._transport.release(response)
        except OSError as error:
            reason = str(error) or type(error).__name__
            raise EngineUnavailable(
                f"Cannot reach {self.name}: {reason}. Check that it is running."
            ) from None

    async def get(self, path: str, kind: type[T]) -> T | None:
        """None if the server has no such route."""
        async with self.request(path, brief=True) as response:
            if response.status >= 500:
                raise EngineUnavailable(f"{self.name} is not ready: {path} answered {response.status}.")
            with suppress(msgspec.DecodeError):
                return (
                    msgspec.json.decode(await response.read(), type=kind) if response.status == 200 else None
                )
        return None

    async def listed_window(self) -> int | None:
        models = await self.get("/v1/models", _Models)
        return models.data[0].max_model_len if models and models.data else None

    def notify(self, path: str, body: object) -> None:
        """POST in the background, whatever comes of it."""

        async def post() -> None:
            with suppress(EngineUnavailable):
                async with self.request(path, body, brief=True) as response:
                    await response.read()

        task = asyncio.create_task(post())
        self._notices.add(task)
        task.add_done_callback(self._notices.discard)

    def refusal(self, status: int | str | None, message: str, generation: Generation) -> RolltapError:
        if status == 400 and (limit := _CONTEXT_LIMIT.search(message)):
            return ContextOverflow(len(generation.prompt), int(limit[1]))
        if status == 400 and generation.sampling.json_schema:
            return InvalidRequest(f"The engine refused the schema: {message}", param="response_format")
        kind = EngineUnavailable if status in (429, 502, 503, 504) else EngineError
        return kind(f"{self.name} answered {status}: {message}")

    async def aclose(self) -> None:
        await asyncio.gather(*self._notices)
        self._transport.close()


async def error_message(response: Exchange) -> str:
    body = await response.read()
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(body, type=_Failed).error.message
    return body[:500].decode(errors="replace")


async def server_events(response: Exchange) -> AsyncIterator[bytes]:
    """The data of each server-sent event, however long its line."""
    partial: list[bytes] = []
    async for data in response.chunks():
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"".join([*partial, lines[0]])
            partial.clear()
        partial.append(rest)
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
                yield event
