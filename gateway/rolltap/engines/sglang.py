"""This engine samples from SGLang's `/generate`, on a server or behind a router."""

import asyncio
import re
import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import structs

from rolltap.engines.base import PROBE, Chunk, EngineInfo, Generation, MasksRefused
from rolltap.engines.http import DONE, EngineClient, bursts, rank_of
from rolltap.engines.parameters import sglang_parameters
from rolltap.engines.policy import UNNAMED, NamedPolicy, PolicyFinder
from rolltap.engines.sglang_info import ModelInfo, ServerInfo, holdings_of
from rolltap.engines.sglang_replies import ReplyReader, decode_output
from rolltap.errors import ContextOverflow, EngineError, EngineUnavailable, RolltapError, UnsupportedParameter
from rolltap.sampling import Sampling
from rolltap.vision.image_files import to_data_url

T = TypeVar("T")

_BIASED_TOKEN = 77
_PROBE_SECONDS = 10
# Each of SGLang's refusals and aborts over masks has one of these phrases.
_ABOUT_MASKS = re.compile(r"sampling[ _-](mask|support)", re.IGNORECASE)
_LORA_FLAGS = (
    "--enable-lora --lora-paths policy={folder}, or let Rolltap load it: --enable-lora, --max-lora-rank, "
    "--lora-target-modules with the adapter's modules, and an --admin-api-key that you give here as "
    "--engine-admin-key"
)
_DROPS_FIELDS = (
    "drops the field that carries it, as sglang-router 0.3 does. "
    "Give the gateway each SGLang server as an --engine of its own"
)


class SGLang:
    def __init__(
        self, url: str, key: str | None = None, policy: NamedPolicy = UNNAMED, admin_key: str | None = None
    ) -> None:
        self._client = EngineClient("SGLang", url, key)
        self._admin = EngineClient("SGLang", url, admin_key) if admin_key else self._client
        self.name = self._client.name
        self._finder = PolicyFinder(
            policy,
            self.name,
            partial(self._client.load_adapter, self._admin, "/load_lora_adapter"),
            _LORA_FLAGS,
        )
        self._adapter: str | None = None
        self._adapter_answers = False
        self._server = ServerInfo()
        self._described = False
        self._probing = asyncio.Lock()
        self._probed_window: int | None = None
        self._applies_bias: bool | None = None
        self._routing_width: int | None = None
        self._running = 0
        # The version is tracked, since some releases name only the current weights, and not each token's.
        self._has_spans = False
        self._version: str | None = None
        self._version_lookup: asyncio.Task[None] | None = None
        self._updating = False

    async def describe(self) -> EngineInfo:
        server = await self._info("server_info", ServerInfo) or ServerInfo()
        if fault := server.fault():
            raise EngineError(f"{self.name} {fault}.")
        model = await self._info("model_info", ModelInfo) or ModelInfo()
        served = await self._client.models()
        holdings = holdings_of(server, model, served)
        policy = await self._finder.find(holdings)
        self._adapter = policy.adapter
        self._server = server
        if policy.adapter and holdings.adapters is None:
            await self._probe_adapter()
        self._described = True
        self._version = holdings.version
        window = server.window or served.window
        # Speculation keeps slots back for its drafts, and no route says how many.
        if window is None or server.speculative_algorithm or not server.known:
            window = min(filter(None, (window, await self._probe_window())), default=None)
        return EngineInfo(
            window,
            "temperature",
            server.max_prompt,
            # A stop string crashes some releases if they have no tokenizer.
            stop_strings=server.known and not server.skip_tokenizer_init,
            images=model.has_image_understanding,
            seeds=server.seeds,
            ranks=server.ranks,
            warnings=policy.warnings,
            model=policy.name,
            version=holdings.version,
            mismatch=policy.mismatch,
            assumes_logprob_mode=True,
            mask_top_k=server.mask_top_k,
            repeats_masks=bool(server.mask_top_k) and not server.incremental_streaming_output,
        )

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        if not self._described:
            await self.describe()
        await self._check_support(generation)
        if not self._has_spans:
            await self._look_up_version()
            # A stream's events show which weights took over after an abort.
            if self._updating and not generation.sampling.json_schema:
                generation = structs.replace(generation, stream=True)
        self._running += 1
        try:
            async with aclosing(self._generate(generation)) as chunks:
                async for chunk in chunks:
                    self._updating = chunk.finish == "abort"
                    yield chunk
        finally:
            self._running -= 1

    async def aclose(self) -> None:
        if self._version_lookup:
            self._version_lookup.cancel()
        await self._admin.aclose()
        await self._client.aclose()

    async def _generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        # SGLang remembers an abort that arrives early, so a request ID is never used twice.
        rid = secrets.token_hex(16)
        reader = ReplyReader(generation, self._version, self._routing_width)
        body = self._body(generation, rid)
        if generation.images:
            body |= await asyncio.to_thread(_with_images, generation)
        headers = {"X-SMG-Routing-Key": generation.session_id}
        running = True
        generation.progress.interrupt = abort = partial(self._admin.notify, "/abort_request", {"rid": rid})
        try:
            async with self._client.request("/generate", body, headers) as response:
                if response.status != 200:
                    running = False
                    raise await self._client.rejection(response, generation)
                if generation.stream:
                    read = partial(self._chunks, generation, reader)
                    async for chunk in bursts(response, read, generation.stream_interval):
                        running = chunk.finish is None
                        yield chunk
                    return
                data = await response.read()
                running = False
            yield self._chunk(data, generation, reader)
        except RolltapError as error:
            if "return_sampling_mask" in body and _ABOUT_MASKS.search(str(error)):
                raise MasksRefused(str(error)) from None
            raise
        finally:
            generation.progress.interrupt = None
            if running:
                abort()

    def _body(self, generation: Generation, rid: str) -> dict[str, object]:
        params = sglang_parameters(generation)
        if generation.stream:
            params["stream_interval"] = generation.stream_interval
        body: dict[str, object] = {
            "rid": rid,
            "input_ids": generation.prompt,
            "sampling_params": params,
            "return_logprob": True,
            "top_logprobs_num": generation.alternatives,
            "stream": generation.stream,
        }
        if generation.experts_from is not None:
            body |= {"return_routed_experts": True, "routed_experts_start_len": generation.experts_from}
        if generation.wants_masks and 0 < params["top_k"] <= (self._server.mask_top_k or 0):
            body["return_sampling_mask"] = True
        if adapter := generation.adapter or self._adapter:
            body["lora_path"] = adapter
        if self._server.ranks > 1:
            body["routed_dp_rank"] = rank_of(generation.session_id, self._server.ranks)
        return body

    def _chunks(self, generation: Generation, reader: ReplyReader, events: list[bytes]) -> list[Chunk]:
        outputs = [event for event in events if event != DONE]
        if reader.cumulative:
            outputs = outputs[-1:]
        return [self._chunk(output, generation, reader) for output in outputs]

    def _chunk(self, data: bytes, generation: Generation, reader: ReplyReader) -> Chunk:
        try:
            output = decode_output(data)
            if failure := output.failure():
                raise self._client.refusal(failure.code, failure, generation)
            chunk = reader.read(output)
        except (msgspec.DecodeError, ValueError) as error:
            raise EngineError(f"The reply of {self.name} was not recorded: {error}.") from None
        self._version = reader.version
        self._has_spans |= reader.has_spans
        return chunk

    async def _info(self, route: str, kind: type[T]) -> T | None:
        """Read an info route.

        Fall back to its older name, which is all that routers and older releases have.
        """
        get = self._client.get
        return await get(f"/{route}", kind) or await get(f"/get_{route}", kind)

    async def _look_up_version(self) -> None:
        """Ask for the weight version if no generation is running.

        Weights change between training steps, when no reply would show it. A step's first calls share one
        look-up.
        """

        async def look_up() -> None:
            with suppress(EngineError):
                model = await self._info("model_info", ModelInfo)
                if model and model.weight_version:
                    self._version = str(model.weight_version)
            self._version_lookup = None

        if not self._running and self._version_lookup is None:
            self._version_lookup = asyncio.create_task(look_up())
        if self._version_lookup is not None:
            await asyncio.shield(self._version_lookup)

    async def _check_support(self, generation: Generation) -> None:
        """Refuse parameters that the server would accept and then ignore."""
        sampling = generation.sampling
        server = self._server
        if sampling.min_p and server.speculative_algorithm and server.before_1_0:
            raise UnsupportedParameter("min_p", f"{self.name} ignores it under speculative decoding")
        if (sampling.logit_bias or generation.schema_escape) and not await self._probe_bias():
            if sampling.logit_bias:
                reason = f"it is also how `tool_choice: none` is kept, and {self.name} {_DROPS_FIELDS}"
                raise UnsupportedParameter("logit_bias", reason)
            raise UnsupportedParameter("response_format", f"beside tools, {self.name} {_DROPS_FIELDS}")
        if generation.experts_from is not None and self._routing_width is None:
            await self._probe_routing()

    async def _probe(self, generation: Generation) -> Chunk:
        async with aclosing(self._generate(generation)) as chunks:
            chunk = await anext(chunks, None)
        if chunk is None or chunk.finish == "abort":
            raise EngineUnavailable(f"{self.name} aborted a request for one token. Retry the call.")
        return chunk

    async def _probe_window(self) -> int | None:
        """Find the context window by asking for an endless reply, whose refusal names it.

        The request is streamed, so that its refusal does not trip a router's circuit breaker.
        """
        if self._probed_window is None:
            endless = structs.replace(PROBE, sampling=Sampling(max_tokens=2**30), stream=True)
            try:
                async with asyncio.timeout(_PROBE_SECONDS):
                    await self._probe(endless)
            except ContextOverflow as overflow:
                self._probed_window = overflow.limit
            except TimeoutError:
                # The engine is paused. The sampler lowers the window later if a call is refused.
                return None
        return self._probed_window

    async def _probe_adapter(self) -> None:
        """Check the adapter by sampling a token from it, since a router does not list adapters."""
        if self._adapter_answers:
            return
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                await self._probe(structs.replace(PROBE, stream=True))
        except TimeoutError:
            # The router is paused. Its workers will refuse any call for an adapter that they lack.
            return
        except EngineUnavailable:
            raise
        except EngineError as error:
            raise EngineError(
                f"Cannot sample from the adapter {self._adapter!r}. {error} Load it on every worker, "
                "or correct --engine-model."
            ) from None
        self._adapter_answers = True

    async def _probe_bias(self) -> bool:
        """Return whether `logit_bias` takes effect, by testing that a strong bias forces its token."""
        async with self._probing:
            if self._applies_bias is None:
                sampling = PROBE.sampling.under(Sampling(logit_bias={_BIASED_TOKEN: 100}))
                chunk = await self._probe(structs.replace(PROBE, sampling=sampling))
                self._applies_bias = chunk.ids == [_BIASED_TOKEN]
        return self._applies_bias

    async def _probe_routing(self) -> None:
        """Measure how many routing values each token has, from the flat list for a prompt of known length."""
        if self._server.disaggregation_mode == "decode":
            raise EngineError(f"{self.name} only decodes, so it has no expert routing for the prompt.")
        async with self._probing:
            if self._routing_width is None:
                experts = (await self._probe(structs.replace(PROBE, experts_from=0))).experts
                if experts is None or experts.size % len(PROBE.prompt):
                    raise EngineError(
                        f"{self.name} does not return expert routing. SGLang needs a mixture-of-experts "
                        "model and --enable-return-routed-experts, and sglang-router 0.3 drops the field."
                    )
                self._routing_width = experts.size // len(PROBE.prompt)


def _with_images(generation: Generation) -> dict[str, object]:
    # Given expanded placeholders, SGLang would decode the prompt and encode it again, losing the sampled IDs.
    ids = generation.unexpanded()
    detokenize = generation.detokenize
    return {
        **({"input_ids": None, "text": detokenize(ids)} if detokenize else {"input_ids": ids}),
        "image_data": [to_data_url(image.data) for image in generation.images],
        "return_prompt_token_ids": True,
    }
