"""vLLM's `/inference/v1/generate`, or `/v1/completions` on a server that does not have it."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rolltap.engines.base import Chunk, EngineInfo, Generation
from rolltap.engines.http import Connection, Failure, error_message, server_events
from rolltap.engines.parameters import vllm_parameters
from rolltap.errors import EngineError
from rolltap.sampling import Alternatives, VersionSpan

_GENERATE, _COMPLETIONS = "/inference/v1/generate", "/v1/completions"


class _Logprob(Struct):
    token_id: int
    logprob: float
    top_logprobs: list["_Logprob"] = []


class _Logprobs(Struct):
    # Generate fills the first. Completions fills the others, and names a token "token_id:7".
    content: list[_Logprob] | None = None
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []

    def entries(self) -> list[_Logprob]:
        if self.content is not None:
            return self.content
        rows = zip(self.tokens, self.token_logprobs, self.top_logprobs, strict=True)
        return [
            _Logprob(_id(token), value, [_Logprob(_id(name), other) for name, other in top.items()])
            for token, value, top in rows
        ]


class _Choice(Struct):
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None
    finish_reason: Literal["stop", "length", "abort"] | None = None
    weight_versions: list[VersionSpan] | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None


class _Output(Struct):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Failure | None = None


class _NoGenerateRoute(Exception):
    """The server was started without --enable-scale-out."""


_decode_output = msgspec.json.Decoder(_Output).decode


class VLLM:
    def __init__(self, url: str) -> None:
        self._connection = Connection("vLLM", url)
        self.name = self._connection.name
        self._route = _GENERATE

    async def describe(self) -> EngineInfo:
        return EngineInfo(await self._connection.listed_window(), "raw", stop_strings=True)

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        while True:
            try:
                async with aclosing(self._generate(generation, self._route)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return
            except _NoGenerateRoute:
                self._route = _COMPLETIONS

    async def aclose(self) -> None:
        await self._connection.aclose()

    async def _generate(self, generation: Generation, route: str) -> AsyncGenerator[Chunk, None]:
        request_id, running = secrets.token_hex(16), True
        body = _body(generation, route) | {"request_id": request_id, "stream": generation.stream}
        try:
            async with self._connection.request(
                route, body, {"X-Session-ID": generation.session_id}
            ) as reply:
                if reply.status != 200:
                    running = False
                    if reply.status == 404 and route == _GENERATE:
                        raise _NoGenerateRoute
                    raise self._connection.refusal(reply.status, await error_message(reply), generation)
                if generation.stream:
                    async for event in server_events(reply):
                        chunk = self._chunk(event, generation)
                        running = running and chunk.finish is None
                        yield chunk
                    return
                data, running = await reply.read(), False
            yield self._chunk(data, generation)
        finally:
            # Completions has no abort route, and stops when its connection closes.
            if running and route == _GENERATE:
                names = {"request_ids": [f"generate-tokens-{request_id}"]}
                self._connection.notify("/inference/v1/abort_requests", names)

    def _chunk(self, data: bytes, generation: Generation) -> Chunk:
        try:
            output = _decode_output(data)
            if output.error is not None:
                raise self._connection.refusal(output.error.code, output.error.message, generation)
            if output.usage and output.usage.prompt_tokens not in (None, len(generation.prompt)):
                raise ValueError(
                    f"it read {output.usage.prompt_tokens} of the {len(generation.prompt)} prompt tokens"
                )
            if len(output.choices) != 1:
                raise ValueError(f"it has {len(output.choices)} choices")
            choice = output.choices[0]
            entries = choice.logprobs.entries() if choice.logprobs else []
            if (ids := choice.token_ids or []) != [entry.token_id for entry in entries]:
                raise ValueError("its logprobs are missing, or do not line up with its token IDs")
        except (msgspec.DecodeError, ValueError) as error:
            raise EngineError(f"The reply of {self.name} was not recorded: {error}.") from None
        top = [_top(entry, generation.alternatives) for entry in entries] if generation.alternatives else []
        logprobs = [entry.logprob for entry in entries]
        return Chunk(ids, logprobs, top, choice.finish_reason, choice.weight_versions or [])


def _id(token: str) -> int:
    if not token.startswith("token_id:"):
        raise ValueError("its logprobs name no token IDs")
    return int(token.removeprefix("token_id:"))


def _top(entry: _Logprob, count: int) -> Alternatives:
    """vLLM lists the sampled token too, however unlikely it is."""
    pairs = {other.token_id: other.logprob for other in entry.top_logprobs}
    return sorted(pairs.items(), key=lambda pair: -pair[1])[:count]


def _body(generation: Generation, route: str) -> dict[str, Any]:
    params = vllm_parameters(generation) | {"logprobs": generation.alternatives}
    ids = generation.spelling.of(generation.prompt)
    if route == _GENERATE:
        return {"token_ids": ids, "sampling_params": params}
    return params | {
        "prompt": ids,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
