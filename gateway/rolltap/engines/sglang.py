"""SGLang's `/generate`."""

import asyncio
import base64
import secrets
from collections.abc import AsyncGenerator
from typing import Generic, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Raw, Struct

from rolltap.engines.base import Chunk, EngineInfo, Generation
from rolltap.engines.http import Connection, Failure, error_message, server_events
from rolltap.engines.parameters import sglang_parameters
from rolltap.errors import EngineError
from rolltap.pictures import to_data_url
from rolltap.sampling import Alternatives, VersionSpan

T = TypeVar("T")
_EMPTY = Raw(b"[]")


class _Logprob(Struct, array_like=True, gc=False):
    value: float
    token_id: int


class _Finish(Struct):
    type: Literal["stop", "length", "abort"]
    message: str | None = None
    status_code: int | None = None


class _Meta(Struct):
    completion_tokens: int | None = None
    prompt_tokens: int | None = None
    finish_reason: _Finish | None = None
    output_token_logprobs: Raw = _EMPTY
    output_top_logprobs: Raw = _EMPTY
    weight_version: str | int | None = None
    weight_versions: list[VersionSpan] | None = None
    routed_experts: str | None = None


class _Output(Struct):
    output_ids: Raw = _EMPTY
    prompt_token_ids: Raw = _EMPTY
    meta_info: _Meta | None = None
    error: Failure | None = None


class _ServerInfo(Struct):
    context_length: int | None = None
    max_req_len: int | None = None
    max_req_input_len: int | None = None
    weight_version: str | int | None = None


class _ModelInfo(Struct):
    has_image_understanding: bool = True


_decode_output = msgspec.json.Decoder(_Output).decode
_IDS = msgspec.json.Decoder(list[int])
_LOGPROBS = msgspec.json.Decoder(list[_Logprob])
_TOP = msgspec.json.Decoder(list[list[_Logprob]])


class _Column(Generic[T]):
    """One list in a stream's events. SGLang repeats all of it each time, unless started with a flag."""

    def __init__(self, decoder: msgspec.json.Decoder[list[T]]) -> None:
        self._decode = decoder.decode
        self._previous = b""

    def fresh(self, raw: Raw, count: int | None) -> list[T]:
        """The new items. A repeated list is checked against the last one, but not decoded again."""
        text, seen = bytes(raw), self._previous
        self._previous = text[:-1]
        if len(seen) > 1 and text.startswith(seen) and text[len(seen)] in b",]":
            items = self._decode(b"[" + text[len(seen) :].removeprefix(b","))
            # A delta can begin like the one before it by chance; then the count does not fit.
            if len(items) == count:
                return items
        return self._decode(text)


class _Reader:
    """Turns one generation's outputs into chunks."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation
        self._ids, self._logprobs, self._top = _Column(_IDS), _Column(_LOGPROBS), _Column(_TOP)
        self.count = 0

    def read(self, output: _Output, meta: _Meta) -> tuple[list[int], list[float], list[Alternatives]]:
        if self._generation.images and not self.count:
            self._check_expansion(output, meta)
        if meta.prompt_tokens not in (None, len(self._generation.prompt)):
            raise ValueError(
                f"it read {meta.prompt_tokens} of the {len(self._generation.prompt)} prompt tokens"
            )
        expected = None if meta.completion_tokens is None else meta.completion_tokens - self.count
        ids = self._ids.fresh(output.output_ids, expected)
        if len(ids) != expected and (expected is not None or self._generation.stream):
            raise ValueError(f"its token IDs do not add up to `completion_tokens` ({meta.completion_tokens})")
        try:
            entries = self._logprobs.fresh(meta.output_token_logprobs, expected)
        except msgspec.ValidationError as error:
            raise ValueError(f"its logprobs are missing or not numbers ({error})") from None
        if [entry.token_id for entry in entries] != ids:
            raise ValueError("its logprobs are missing, or do not line up with its token IDs")
        top = self._top.fresh(meta.output_top_logprobs, expected) if self._generation.alternatives else []
        self.count += len(ids)
        return (
            ids,
            [entry.value for entry in entries],
            [[(one.token_id, one.value) for one in row] for row in top],
        )

    def _check_expansion(self, output: _Output, meta: _Meta) -> None:
        """With images, SGLang builds the prompt anew. Older releases report only how long it came out."""
        prompt, read = self._generation.prompt, _IDS.decode(output.prompt_token_ids)
        length = len(read) or meta.prompt_tokens
        # A request that is aborted in the queue has read nothing.
        if length is None and not meta.completion_tokens:
            return
        if length != len(prompt):
            raise ValueError(
                f"with its images the prompt has {len(prompt)} tokens, and it read {length}. "
                "Give it the same model and processor settings as the gateway"
            )
        if read and not np.array_equal(read, prompt):
            raise ValueError("it changed the prompt's token IDs while it placed the images")
        if not read and self._generation.spell:
            raise ValueError("it does not say which token IDs it made of the prompt. Upgrade it")


class SGLang:
    def __init__(self, url: str) -> None:
        self._connection = Connection("SGLang", url)
        self.name = self._connection.name
        self._version: str | None = None

    async def describe(self) -> EngineInfo:
        # A router may serve only some of these, and older releases only the alias.
        info = await self._connection.get("/server_info", _ServerInfo) or await self._connection.get(
            "/get_server_info", _ServerInfo
        )
        info = info or _ServerInfo()
        self._note_version(info.weight_version)
        window = min(filter(None, (info.max_req_len, info.context_length)), default=None)
        window = window or await self._connection.listed_window()
        model = await self._connection.get("/model_info", _ModelInfo) or _ModelInfo()
        images = model.has_image_understanding
        return EngineInfo(window, "temperature", info.max_req_input_len, stop_strings=True, images=images)

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        # SGLang remembers an abort that arrives early, so a request ID is never used twice.
        rid, reader, version = secrets.token_hex(16), _Reader(generation), self._version
        body = _body(generation, rid)
        if generation.images:
            body |= await asyncio.to_thread(_with_images, generation)
        headers, running = {"X-SMG-Routing-Key": generation.session_id}, True
        try:
            async with self._connection.request("/generate", body, headers) as response:
                if response.status != 200:
                    running = False
                    raise self._connection.refusal(response.status, await error_message(response), generation)
                if generation.stream:
                    async for event in server_events(response):
                        chunk = self._chunk(event, generation, reader, version)
                        running = running and chunk.finish is None
                        yield chunk
                    return
                data, running = await response.read(), False
            yield self._chunk(data, generation, reader, version)
        finally:
            if running:
                self._connection.notify("/abort_request", {"rid": rid})

    async def aclose(self) -> None:
        await self._connection.aclose()

    def _chunk(
        self, data: bytes, generation: Generation, reader: _Reader, version_before: str | None
    ) -> Chunk:
        try:
            output = _decode_output(data)
            if output.error is not None:
                raise self._connection.refusal(output.error.code, output.error.message, generation)
            if (meta := output.meta_info) is None:
                raise ValueError("it has no `meta_info`")
            finish = meta.finish_reason
            if finish and finish.type == "abort" and finish.status_code:
                raise self._connection.refusal(finish.status_code, finish.message or "", generation)
            ids, logprobs, alternatives = reader.read(output, meta)
            routed = meta.routed_experts
            experts = np.frombuffer(base64.b64decode(routed), "<i4").astype(np.int16) if routed else None
        except (msgspec.DecodeError, ValueError) as error:
            raise EngineError(f"The reply of {self.name} was not recorded: {error}.") from None
        version = self._note_version(meta.weight_version)
        # Without spans, the current version speaks for every token only if it has not changed meanwhile.
        spans = meta.weight_versions or (
            [VersionSpan(0, reader.count, version)] if version == version_before else []
        )
        return Chunk(ids, logprobs, alternatives, finish.type if finish else None, spans, experts)

    def _note_version(self, version: str | int | None) -> str | None:
        self._version = None if version is None else str(version)
        return self._version


def _with_images(generation: Generation) -> dict[str, object]:
    # Given expanded placeholders, SGLang would decode the prompt and encode it again, losing the sampled IDs.
    ids, spell = generation.unexpanded(), generation.spell
    return {
        **({"input_ids": None, "text": spell(ids)} if spell else {"input_ids": ids}),
        "image_data": [to_data_url(image.data) for image in generation.images],
        "return_prompt_token_ids": True,
    }


def _body(generation: Generation, rid: str) -> dict[str, object]:
    routing = {"return_routed_experts": True, "routed_experts_start_len": generation.experts_from}
    return {
        **({} if generation.experts_from is None else routing),
        "rid": rid,
        "input_ids": generation.spelling.of(generation.prompt),
        "sampling_params": sglang_parameters(generation),
        "return_logprob": True,
        "top_logprobs_num": generation.alternatives,
        "stream": generation.stream,
    }
