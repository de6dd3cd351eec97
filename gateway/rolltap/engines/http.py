"""This module sends requests to an engine's server, and reads its errors and event streams."""

import asyncio
import re
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Self, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec
import orjson
from aiohttp.http import HttpProcessingError
from xxhash import xxh3_64_intdigest

from rolltap.engines.base import Chunk, Generation, join_chunks
from rolltap.engines.parameters import adjusted
from rolltap.errors import (
    ContextOverflow,
    EngineBusy,
    EngineError,
    EngineUnavailable,
    InvalidRequest,
    RolltapError,
    SetupError,
    UnsupportedParameter,
)
from rolltap.utils.http import client_session

T = TypeVar("T")

_BRIEF_SECONDS = 10
_CONTEXT_LIMIT = re.compile(r"(?:maximum (?:context|allowed|model)|model's context) length\D*(\d+)")
# This finds SGLang's count of the prompt's tokens, which includes slots reserved for speculation.
_COUNTED_PROMPT = re.compile(r"(\d+) tokens(?: from the input messages|\) is longer)")
# A stream's last event has this data.
DONE = b"[DONE]"

_GATHER_SECONDS = 0.1
# After a larger read, more may be waiting, and a pause would hold the engine back.
_SMALL_READ_BYTES = 1 << 16


class Failure(msgspec.Struct):
    message: str = ""
    code: int | str | None = None
    param: str | None = None


class _Failed(msgspec.Struct):
    error: Failure


class _Model(msgspec.Struct):
    id: str = ""
    root: str | None = None
    max_model_len: int | None = None
    # A LoRA adapter names its base model here.
    parent: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


@dataclass(frozen=True)
class ServedModels:
    """This holds the models and adapters that an engine lists at `/v1/models`."""

    window: int | None
    base_names: list[str]
    # vLLM gives the base model's path here, and SGLang only its name again.
    base_root: str | None
    # The path of each LoRA adapter, by its name.
    adapters: dict[str, str | None]


def rank_of(session_id: str, ranks: int) -> int:
    """Return the data-parallel rank that caches a session's prefix. Every process gets the same answer."""
    return xxh3_64_intdigest(session_id.encode()) % ranks


class EngineClient:
    """This client calls one engine's server, and turns its failures into Rolltap's errors."""

    def __init__(self, kind: str, url: str, key: str | None = None) -> None:
        try:
            address = urlsplit(url.rstrip("/").removesuffix("/v1"))
            has_server = address.scheme in ("http", "https") and address.hostname and address.port != 0
            if address.query or not has_server:
                raise ValueError
        except ValueError:
            raise SetupError(
                f"{url!r} is not an engine's URL. Give one like http://127.0.0.1:30000."
            ) from None
        if key is not None and address.username is not None:
            raise SetupError(f"{url} is given both a key and a user name in its URL. Give only one.")
        self.name = f"{kind} at {address._replace(netloc=address.netloc.rpartition('@')[2]).geturl()}"
        self._url = address.geturl()
        self._key = key
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {key}"} if key else {}
        )
        # A client session belongs to an event loop, so the first request creates it.
        self._http: aiohttp.ClientSession | None = None
        self._background_posts: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def request(
        self, path: str, body: object = None, headers: dict[str, str] | None = None, *, brief: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST a JSON body, or GET if there is none. A `brief` request times out after a few seconds."""
        data = None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
        self._http = self._http or client_session(headers=self._headers)
        try:
            async with (
                asyncio.timeout(_BRIEF_SECONDS) if brief else nullcontext(),
                self._http.request(
                    "GET" if data is None else "POST",
                    self._url + path,
                    data=data,
                    headers=headers,
                    allow_redirects=False,
                ) as response,
            ):
                if response.status == 401:
                    problem = "wants an API key" if self._key is None else "refused the API key"
                    raise EngineError(f"{self.name} {problem}. Give its --api-key as --engine-key.")
                yield response
        except (OSError, aiohttp.ClientError, HttpProcessingError) as error:
            # The error of an unreadable answer would quote the URL with its password.
            reason = getattr(error, "message", None) or str(error) or type(error).__name__
            raise EngineUnavailable(
                f"Cannot reach {self.name}: {reason}. Check that it is running."
            ) from None

    async def get(self, path: str, kind: type[T]) -> T | None:
        """GET a route and decode its JSON. Return None if the server does not answer it in that form."""
        async with self.request(path, brief=True) as response:
            if response.status >= 500:
                raise EngineUnavailable(f"{self.name} is not ready: {path} answered {response.status}.")
            if response.status == 200:
                with suppress(msgspec.DecodeError):
                    return msgspec.json.decode(await response.read(), type=kind)
        return None

    async def models(self) -> ServedModels:
        models = (await self.get("/v1/models", _Models) or _Models([])).data
        bases = [model for model in models if model.parent is None]
        return ServedModels(
            models[0].max_model_len if models else None,
            [model.id for model in bases],
            bases[0].root if bases else None,
            {model.id: model.root for model in models if model.parent is not None},
        )

    async def load_adapter(self, admin: Self, route: str, name: str, folder: str) -> str | None:
        """Ask the server to load a LoRA adapter. Return its objection, or None if the adapter is loaded.

        `admin` has the key for that route, which the server may refuse on its others.
        """
        try:
            async with admin.request(route, {"lora_name": name, "lora_path": folder}) as response:
                status, answer = response.status, (await response.read())[:300].decode(errors="replace")
        except EngineUnavailable:
            raise
        except EngineError:
            return "it refused the key"
        # Another worker of this gateway may have loaded it first.
        if status == 200 or name in (await self.models()).adapters:
            return None
        return f"{status} {admin.without_key(answer)}"

    def notify(self, path: str, body: object) -> None:
        """POST a body in the background, and ignore the answer and any failure."""

        async def post() -> None:
            with suppress(EngineError):
                async with self.request(path, body, brief=True) as response:
                    await response.read()

        task = asyncio.create_task(post())
        self._background_posts.add(task)
        task.add_done_callback(self._background_posts.discard)

    async def rejection(self, response: aiohttp.ClientResponse, generation: Generation) -> RolltapError:
        """Read an unsuccessful response, and return the error to raise for it."""
        body = await response.read()
        try:
            failure = msgspec.json.decode(body, type=_Failed).error
        except msgspec.DecodeError:
            failure = Failure(body[:500].decode(errors="replace"))
        return self.refusal(response.status, failure, generation)

    def refusal(self, status: int | str | None, failure: Failure, generation: Generation) -> RolltapError:
        """Return the error to raise for a failure that the engine reported in a response or a stream."""
        message = self.without_key(failure.message)
        if status == 400 and (error := _callers_fault(message, failure.param, generation)):
            return error
        text = f"{self.name} answered {status}: {message}"
        # A router reports no workers while its circuit breaker is open, by default for a minute.
        if status == 429 or failure.code == "no_available_workers":
            return EngineBusy(text)
        return EngineUnavailable(text) if status in (502, 503, 504) else EngineError(text)

    async def aclose(self) -> None:
        await asyncio.gather(*self._background_posts)
        if self._http:
            await self._http.close()
            self._http = None

    def without_key(self, message: str) -> str:
        # A proxy's error page may quote the request's headers.
        return message.replace(self._key, "[key]") if self._key else message


def _callers_fault(message: str, param: str | None, generation: Generation) -> InvalidRequest | None:
    """Return an error that blames the agent, if a 400 is about something that the agent asked for."""
    length = len(generation.prompt)
    if limit := _CONTEXT_LIMIT.search(message):
        counted = _COUNTED_PROMPT.search(message)
        reserved = max(int(counted[1]) - length, 0) if counted else 0
        return ContextOverflow(length, int(limit[1]) - reserved)
    # Only the start is searched, because the rest of a message may quote the whole request.
    words = re.findall(r"\w+", param or message[:200])
    if name := next((name for name in adjusted(generation.sampling) if name in words), None):
        return UnsupportedParameter(name, f"the engine says: {message[:200].rstrip('.')}")
    if generation.sampling.json_schema and "LoRA" not in message:
        return InvalidRequest(f"The engine refused the schema: {message}", param="response_format")
    return None


async def bursts(
    response: aiohttp.ClientResponse, read: Callable[[list[bytes]], list[Chunk]], interval: int
) -> AsyncIterator[Chunk]:
    """Yield one chunk for each batch of events that arrive together.

    `read` decodes a batch into chunks, up to the one that finishes the generation.
    """
    first = True
    finished = False
    async for events in _event_batches(response):
        if finished or not (chunks := read(events)):
            continue
        burst = join_chunks(chunks)
        finished = burst.finish is not None
        yield burst
        # Routers and older engines ignore the interval. Their events gather in the socket's buffer.
        ignores_interval = not first and 0 < len(burst.ids) < interval * len(events)
        if ignores_interval and interval > 1 and not finished and sum(map(len, events)) < _SMALL_READ_BYTES:
            await _pause(response)
        first = False


async def _pause(response: aiohttp.ClientResponse) -> None:
    """Stop reading for a while. What arrives meanwhile waits in the kernel's buffer, at no CPU cost here."""
    if response.connection and (transport := response.connection.transport):
        transport.pause_reading()
        try:
            await asyncio.sleep(_GATHER_SECONDS)
        finally:
            if not transport.is_closing():
                transport.resume_reading()


async def _event_batches(response: aiohttp.ClientResponse) -> AsyncIterator[list[bytes]]:
    """Yield the data of the events that each read completes. A line may have any length."""
    partial: list[bytes] = []
    async for data in response.content.iter_any():
        *lines, rest = data.split(b"\n")
        if lines and partial:
            lines[0] = b"".join([*partial, lines[0]])
            partial.clear()
        if rest:
            partial.append(rest)
        if events := [line[5:].strip() for line in lines if line.startswith(b"data:")]:
            yield events
