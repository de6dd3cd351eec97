"""This engine samples from vLLM's `/inference/v1/generate`, or from `/v1/completions` if that is missing."""

import re
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rolltap.engines.base import Chunk, EngineInfo, Generation
from rolltap.engines.http import DONE, EngineClient, Failure, bursts, rank_of
from rolltap.engines.parameters import VLLM_MIN_TEMPERATURE, vllm_parameters
from rolltap.engines.policy import UNNAMED, Holdings, NamedPolicy, PolicyFinder
from rolltap.errors import EngineError
from rolltap.sampling import Alternatives, VersionSpan

_GENERATE = "/inference/v1/generate"
_COMPLETIONS = "/v1/completions"
_LORA_FLAGS = (
    "--enable-lora --lora-modules policy={folder}, or let Rolltap load it: --enable-lora and "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
)
_RANK = re.compile(rb'^vllm:num_requests_running\{[^}]*\bengine="(\d+)"', re.MULTILINE)


class _Logprob(Struct):
    logprob: float
    # Before vLLM 0.32, only `token` gives the ID, as in "token_id:7".
    token_id: int | None = None
    token: str = ""
    top_logprobs: list["_Logprob"] = []

    @property
    def id(self) -> int:
        if self.token_id is not None:
            return self.token_id
        if not self.token.startswith("token_id:"):
            raise ValueError("its logprobs name no token IDs")
        return int(self.token.removeprefix("token_id:"))


class _Logprobs(Struct):
    # The generate route fills `content`, and the completions route fills the other fields.
    content: list[_Logprob] | None = None
    tokens: list[str] = []
    token_logprobs: list[float] = []
    top_logprobs: list[dict[str, float]] = []

    def entries(self) -> list[_Logprob]:
        if self.content is not None:
            return self.content
        rows = zip(self.tokens, self.token_logprobs, self.top_logprobs, strict=True)
        return [
            _Logprob(value, None, token, [_Logprob(other, None, name) for name, other in top.items()])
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


class _WeightInfo(Struct):
    weight_version: str | None = None


class _NoGenerateRoute(Exception):
    """The server was started without --enable-scale-out."""


_decode_output = msgspec.json.Decoder(_Output).decode


class VLLM:
    def __init__(self, url: str, key: str | None = None, policy: NamedPolicy = UNNAMED) -> None:
        self._client = EngineClient("vLLM", url, key)
        self.name = self._client.name
        self._finder = PolicyFinder(
            policy,
            self.name,
            partial(self._client.load_adapter, self._client, "/v1/load_lora_adapter"),
            _LORA_FLAGS,
        )
        self._adapter: str | None = None
        self._must_find_policy = policy != UNNAMED
        self._route = _GENERATE
        self._ranks = 1

    async def describe(self) -> EngineInfo:
        served = await self._client.models()
        # Only a server that can take new weights has this route.
        version = (await self._client.get("/weight_info", _WeightInfo) or _WeightInfo()).weight_version
        policy = await self._finder.find(
            Holdings(served.base_names, served.base_root, served.adapters, version=version)
        )
        self._adapter = policy.adapter
        self._must_find_policy = False
        self._ranks = await self._count_ranks()
        return EngineInfo(
            served.window,
            "raw",
            stop_strings=True,
            min_temperature=VLLM_MIN_TEMPERATURE,
            ranks=self._ranks,
            warnings=policy.warnings,
            model=policy.name,
            version=version,
            mismatch=policy.mismatch,
            assumes_logprob_mode=True,
        )

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        if self._must_find_policy:
            await self.describe()
        while True:
            try:
                async with aclosing(self._generate(generation, self._route)) as chunks:
                    async for chunk in chunks:
                        yield chunk
                return
            except _NoGenerateRoute:
                self._route = _COMPLETIONS

    async def aclose(self) -> None:
        await self._client.aclose()

    async def _count_ranks(self) -> int:
        """Count the data-parallel ranks, which only vLLM's metrics show.

        Return 1 if they are not numbered from zero, because something else then balances them.
        """
        async with self._client.request("/metrics", brief=True) as reply:
            ranks = set(map(int, _RANK.findall(await reply.read())))
        return len(ranks) if ranks and ranks == set(range(len(ranks))) else 1

    async def _generate(self, generation: Generation, route: str) -> AsyncGenerator[Chunk, None]:
        request_id = secrets.token_hex(16)
        running = True
        body = _body(generation, route) | {"request_id": request_id, "stream": generation.stream}
        if model := generation.adapter or self._adapter:
            body["model"] = model
        headers = {"X-Session-ID": generation.session_id}
        if self._ranks > 1:
            headers["X-data-parallel-rank"] = str(rank_of(generation.session_id, self._ranks))
        try:
            async with self._client.request(route, body, headers) as reply:
                if reply.status != 200:
                    running = False
                    error = await self._client.rejection(reply, generation)
                    # A 404 is also the answer for an adapter that is not loaded.
                    no_route = reply.status in (403, 404) and "does not exist" not in str(error)
                    raise _NoGenerateRoute if no_route and route == _GENERATE else error
                if generation.stream:
                    read = partial(self._chunks, generation)
                    async for chunk in bursts(reply, read, generation.stream_interval):
                        running = chunk.finish is None
                        yield chunk
                    return
                data = await reply.read()
                running = False
            yield self._chunk(data, generation)
        finally:
            # Completions has no abort route, and stops when its connection closes.
            if running and route == _GENERATE:
                names = {"request_ids": [f"generate-tokens-{request_id}"]}
                self._client.notify("/inference/v1/abort_requests", names)

    def _chunks(self, generation: Generation, events: list[bytes]) -> list[Chunk]:
        chunks = []
        for event in events:
            # Some releases leave out a last event that has no tokens, as an abort's has.
            chunks.append(Chunk([], [], finish="abort") if event == DONE else self._chunk(event, generation))
            if chunks[-1].finish:
                break
        return chunks

    def _chunk(self, data: bytes, generation: Generation) -> Chunk:
        try:
            output = _decode_output(data)
            if output.error is not None:
                raise self._client.refusal(output.error.code, output.error, generation)
            if output.usage and output.usage.prompt_tokens not in (None, len(generation.prompt)):
                raise ValueError(
                    f"it read {output.usage.prompt_tokens} of the {len(generation.prompt)} prompt tokens"
                )
            # With --enable-force-include-usage, a stream ends with its usage alone.
            if generation.stream and output.usage and not output.choices:
                return Chunk([], [])
            if len(output.choices) != 1:
                raise ValueError(f"it has {len(output.choices)} choices")
            choice = output.choices[0]
            entries = choice.logprobs.entries() if choice.logprobs else []
            if (ids := choice.token_ids or []) != [entry.id for entry in entries]:
                raise ValueError("its logprobs are missing, or do not line up with its token IDs")
            count = generation.alternatives
            top = [_top(entry, count) for entry in entries] if count else []
        except (msgspec.DecodeError, ValueError) as error:
            raise EngineError(f"The reply of {self.name} was not recorded: {error}.") from None
        logprobs = [entry.logprob for entry in entries]
        return Chunk(ids, logprobs, top, choice.finish_reason, choice.weight_versions or [])


def _top(entry: _Logprob, count: int) -> Alternatives:
    """Return the `count` likeliest tokens. vLLM also lists the sampled token, however unlikely it is."""
    pairs = {other.id: other.logprob for other in entry.top_logprobs}
    return sorted(pairs.items(), key=lambda pair: -pair[1])[:count]


def _body(generation: Generation, route: str) -> dict[str, Any]:
    params = vllm_parameters(generation) | {"logprobs": generation.alternatives}
    if generation.stream:
        params["stream_interval"] = generation.stream_interval
    if route == _GENERATE:
        return {"token_ids": generation.prompt, "sampling_params": params}
    return params | {
        "prompt": generation.prompt,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
    }
