"""Runs one turn: builds the prompt, samples, parses the reply and journals it."""

import asyncio
import time
from dataclasses import dataclass

import msgspec
import numpy as np
from msgspec import structs

from rolltap.chat import ChatRequest, Choice, Delta, FinishReason, ImageSpan, Message, Reply, TokenLogprob
from rolltap.config import GatewayConfig
from rolltap.engines.base import Chunk, Generation
from rolltap.engines.sampler import Sample, Sampler
from rolltap.errors import ContextOverflow, InvalidRequest, UnsupportedParameter
from rolltap.sampling import NEUTRAL, Alternatives, History
from rolltap.server.calls import Call, LiveSession
from rolltap.server.metrics import GatewayMetrics
from rolltap.server.registry import SessionRegistry
from rolltap.server.releases import ServedReleases
from rolltap.sessions.lost_time import MIN_STALL_SECONDS, Wait
from rolltap.sessions.matching import Match
from rolltap.sessions.records import PackedMasks, Recorded, Turn, packed, packed_experts
from rolltap.sessions.session import Node, Session
from rolltap.templates.template import Prompt, Template
from rolltap.vision.requests import Images

# Beyond this much new text, rendering and encoding would hold up other sessions.
_OFF_LOOP_CHARACTERS = 20_000
# Longer text that cannot fit the window is refused unread, since encoding takes many times its size.
_ALWAYS_ENCODED_CHARACTERS = 1_000_000
_MAX_CHARACTERS_PER_TOKEN = 32
# A template writes about this many characters around a message or a call.
_MARKUP_CHARACTERS = 20
_SPECULATED_TOKENS = 16
# Nobody watches a rollout's stream, so its start comes in one piece and the rest in bursts, which cost less.
_UNWATCHED_TOKENS = 2048
_BURST_TOKENS = 512
_PROMPT_TOKENS_AT_ONCE = 2_000_000
# Each choice's turn keeps its parameters, schema and stop strings included.
_MAX_SAMPLING_BYTES = 4_000_000


@dataclass(frozen=True, slots=True)
class _SampledChoice:
    sample: Sample
    message: Message
    stop_string: str | None
    prefilled: tuple[int, int]

    @property
    def finish_reason(self) -> FinishReason:
        if self.sample.truncated:
            return "length"
        return "tool_calls" if self.message.tool_calls else "stop"

    @property
    def masks(self) -> PackedMasks | None:
        masks = self.sample.masks
        return PackedMasks.of(masks) if len(masks) == len(self.sample.ids) else None


def _characters(message: Message) -> int:
    texts = [message.content, message.reasoning, message.name, message.tool_call_id]
    for call in message.tool_calls:
        texts += [call.id, call.name, call.arguments]
    return sum(map(len, texts)) + _MARKUP_CHARACTERS * (1 + len(message.tool_calls))


class TurnRunner:
    def __init__(
        self,
        template: Template,
        sampler: Sampler,
        registry: SessionRegistry,
        images: Images,
        metrics: GatewayMetrics,
        config: GatewayConfig,
        releases: ServedReleases | None,
    ) -> None:
        self._releases = releases
        self._template = template
        self._sampler = sampler
        self._registry = registry
        self._images = images
        self._metrics = metrics
        self._config = config
        self._app_overrides = config.app_sampling
        # The longest that a call has waited for tokens, and got them.
        self.longest_wait = 0.0

    async def resolve(self, request: ChatRequest) -> ChatRequest:
        """Store a request's images and name them by digest, so that its messages can be matched."""
        if any(message.images for message in request.messages):
            return await self._images.resolve(request)
        return request

    async def run(self, session: LiveSession, call: Call, request: ChatRequest, match: Match) -> None:
        started_at = time.time()
        parent = match.parent
        prompt = await self._prompt(session, request, match)
        generation = await self._generation(session, call, request, prompt, parent)
        before = len(generation.prompt) - len(prompt.ids)
        images = tuple(span.moved(before) for span in prompt.images)
        processor = (await self._images.vision()).processor.settings if images else None

        asked_at = time.perf_counter()
        call.waiting_since = self._sampler.clock.now()
        answers = await self._sample_all(call, request, prompt, generation)
        seconds, sampled, read = call.worst_wait
        if seconds:
            session.lost_time.note_wait(Wait(seconds, sampled + session.tokens_beside(call), read))
        in_engine = time.perf_counter() - asked_at
        mode = await self._sampler.logprob_mode()

        turns = [
            Turn(
                index=len(session.nodes) + choice,
                parent=parent.turn.index if parent else None,
                inputs=None if parent or choice else request.inputs,
                messages=[] if choice else request.messages[match.start :],
                reply=answer.message,
                label=call.label,
                prompt=b"" if choice else generation.prompt[before:].tobytes(),
                standalone=prompt.standalone,
                sampled=packed("i", answer.sample.ids),
                logprobs=packed("f", answer.sample.logprobs),
                alternatives=answer.sample.alternatives or None,
                versions=answer.sample.versions,
                finish_reason=answer.finish_reason,
                stop_string=answer.stop_string,
                sampling=msgspec.json.encode(answer.sample.sampling).decode(),
                logprob_mode=mode if answer.sample.sampling.temperature else "raw",
                started_at=started_at,
                seconds=time.time() - started_at,
                request=call.request,
                reply_id=call.id,
                rendered=prompt.rendered,
                images=images,
                processor=processor,
                shares_request=choice > 0,
                given=answer.prefilled,
                masks=answer.masks,
                **packed_experts(answer.sample.experts),
            )
            for choice, answer in enumerate(answers)
        ]
        self._registry.record(session, Recorded(session.id, turns))
        if self._releases:
            for turn in turns:
                self._releases.note_reply(session, request.messages, turn.reply)
        self.deliver(call, request, session.nodes[-len(turns) :], streamed=True)
        self._metrics.recorded(
            turns, len(generation.prompt), time.perf_counter() - call.received_at, in_engine
        )

    async def count(self, session: Session | None, request: ChatRequest, match: Match) -> int:
        """Count the tokens that the model would read for this request."""
        prompt = await self._prompt(session, request, match)
        return len(prompt.ids) + (match.parent.length if match.parent and not prompt.standalone else 0)

    def deliver(self, call: Call, request: ChatRequest, nodes: list[Node], *, streamed: bool) -> None:
        """Emit recorded turns as a call's reply, after their text if that has not been `streamed`."""
        choices = []
        for index, node in enumerate(nodes):
            turn = node.turn
            reply = node.turn.continuation
            logprobs = None
            if request.logprobs is not None:
                ids, values = np.frombuffer(turn.sampled, "<i4"), np.frombuffer(turn.logprobs, "<f4")
                logprobs = self._logprobs(ids.tolist(), values.tolist(), turn.alternatives)
            if request.stream and not streamed:
                call.stream(Delta(index, reply.content, reply.reasoning, logprobs))
            choices.append(Choice(reply, turn.finish_reason, logprobs, turn.stop_string))
        call.turns = [node.turn.index for node in nodes]
        prompt_tokens = nodes[0].length - nodes[0].turn.sampled_count
        call.answer(Reply(choices, prompt_tokens, sum(node.turn.sampled_count for node in nodes)))

    def _history(self, session: Session | None) -> History:
        """Choose a session's history policy. An app's users get what a plain server would show."""
        if session is None or session.opened.anonymous:
            return self._config.history or "template"
        return session.spec.history or self._config.history or "append"

    async def _prompt(self, session: Session | None, request: ChatRequest, match: Match) -> Prompt:
        appending = self._history(session) == "append"
        build = self._template.build_appended if appending else self._template.build_rerendered
        parent = match.parent.turn if match.parent else None
        rendered = request.messages[
            match.start if appending and self._template.renderer.traits.window else 0 :
        ]
        size = sum(map(_characters, [*rendered, request.prefill] if request.prefill else rendered))
        if not (parent and appending):
            size += len(request.inputs.tools_json)
        if size > _ALWAYS_ENCODED_CHARACTERS:
            window = (await self._sampler.limits()).window
            if size > window * _MAX_CHARACTERS_PER_TOKEN:
                raise ContextOverflow(size // _MAX_CHARACTERS_PER_TOKEN + 1, window)
        if any(message.images for message in request.messages[match.start if appending else 0 :]):
            vision = await self._images.vision()
            return await asyncio.to_thread(vision.prompt, build, request, parent, match.start)
        # Template arguments take time to prepare, but may never reach the prompt.
        if size + len(request.inputs.arguments_json) > _OFF_LOOP_CHARACTERS:
            return await asyncio.to_thread(build, request, parent, match.start)
        return build(request, parent, match.start)

    async def _generation(
        self, session: LiveSession, call: Call, request: ChatRequest, prompt: Prompt, parent: Node | None
    ) -> Generation:
        """Build the engine's request from the parent's IDs and the new ones, within every limit."""
        parent = None if prompt.standalone else parent
        ids = np.frombuffer(b"".join([*(parent.tokens() if parent else ()), packed("i", prompt.ids)]), "<i4")
        before = len(ids) - len(prompt.ids)
        limits = await self._sampler.limits()
        spec = session.spec
        room = limits.room(len(ids))
        for_apps = None if spec.is_rollout else self._app_overrides
        sampling = NEUTRAL.under(spec.sampling_defaults, request.sampling, for_apps, spec.sampling_overrides)
        if len(msgspec.json.encode(sampling)) * request.n > _MAX_SAMPLING_BYTES:
            raise InvalidRequest(
                f"The sampling parameters, times `n`, take more than {_MAX_SAMPLING_BYTES:,} bytes. "
                "Shorten the schema, the stop strings or the logit bias."
            )
        if sampling.seed is not None and limits.engine.seeds == "ignored":
            call.ignored.append("seed")
        if sampling.seed is not None and spec.vary_seed:
            sampling = structs.replace(sampling, seed=session.next_seed(sampling.seed))
        experts_from = max(before - 1, 0) if self._config.routed_experts else None
        interval = spec.stream_interval or self._config.stream_interval
        # Only an engine on a server has events to save.
        is_unwatched = request.stream and spec.is_rollout and not interval and self._config.engine
        generation = Generation(
            session.id,
            ids,
            sampling,
            frozenset(),
            experts_from=experts_from,
            stream_interval=interval or (_BURST_TOKENS if spec.is_rollout else 1),
            unwatched_tokens=_UNWATCHED_TOKENS if is_unwatched else 0,
            wants_masks=not spec.is_rollout,
            progress=call.progress,
        )
        if shown := (*(parent.images if parent else ()), *(span.moved(before) for span in prompt.images)):
            generation = await self._with_images(generation, shown)
        call.prompt_tokens = len(ids)
        # A session's limit never raises the agent's own.
        wanted = min(room, sampling.max_tokens or room, request.sampling.max_tokens or room)
        max_tokens = await session.reserve(call, request.n, wanted)
        generation = structs.replace(generation, sampling=structs.replace(sampling, max_tokens=max_tokens))
        if self._releases:
            generation = self._releases.assign(session, request.messages, generation)
        return constrain(self._template, generation, request)

    async def _with_images(self, generation: Generation, spans: tuple[ImageSpan, ...]) -> Generation:
        if not (await self._sampler.limits()).engine.images:
            raise UnsupportedParameter(
                "image",
                f"Rolltap cannot give images to {self._sampler.engine.name}. Use SGLang with a vision "
                "model, or the embedded engine",
            )
        images = await self._images.load(generation.prompt, spans)
        processor = (await self._images.vision()).processor
        tiled = any(processor.is_tiled(generation.prompt[span.start : span.end]) for span in spans)
        detokenize = self._template.vocabulary.decode if tiled else None
        return structs.replace(generation, images=images, detokenize=detokenize)

    async def _sample_all(
        self, call: Call, request: ChatRequest, prompt: Prompt, generation: Generation
    ) -> list[_SampledChoice]:
        if request.n == 1:
            return [await self._sample(call, request, prompt, generation, 0)]
        # Each choice sends the engine its own copy of the prompt.
        slots = asyncio.Semaphore(max(_PROMPT_TOKENS_AT_ONCE // len(generation.prompt), 1))

        async def sample(choice: int) -> _SampledChoice:
            async with slots:
                return await self._sample(call, request, prompt, generation, choice)

        tasks = [asyncio.create_task(sample(choice)) for choice in range(request.n)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _sample(
        self, call: Call, request: ChatRequest, prompt: Prompt, generation: Generation, choice: int
    ) -> _SampledChoice:
        sampling = generation.sampling
        if choice and sampling.seed is not None:
            sampling = structs.replace(sampling, seed=(sampling.seed + choice) % 2**63)
            generation = structs.replace(generation, sampling=sampling)
        parser = self._template.parser(request, prompt, sampling.stop or ())

        def send(logprobs: list[TokenLogprob] | None) -> None:
            content, reasoning = parser.take()
            if content or reasoning or logprobs:
                call.stream(Delta(choice, content, reasoning, logprobs))

        def consume(chunk: Chunk) -> int | None:
            # A first piece counts as the bursts that it stands for, so that a stall is noticed as soon.
            bursts = len(chunk.ids) / generation.stream_interval if generation.unwatched_tokens else 1
            self._note_tokens(call, chunk, max(bursts, 1))
            count = parser.feed(chunk.ids)
            if request.stream:
                call.streamed_tokens += count
                if request.logprobs is not None:
                    send(self._logprobs(chunk.ids[:count], chunk.logprobs, chunk.alternatives))
                elif chunk.finish in (None, "abort"):
                    # The last burst goes out with the reply.
                    send(None)
            return count if parser.stopped else None

        def overruled(ids: list[int]) -> bool:
            return not parser.stopped and self._looks_stopped(generation, ids)

        sample = await self._sampler.sample(generation, consume, overruled)
        if sample.resumes:
            self._metrics.resumes.inc(sample.resumes)
        if generation.images:
            await self._images.check_reply(sample.ids)
        message = parser.finish(truncated=sample.truncated)
        if request.stream:
            send(None)
        return _SampledChoice(sample, message, parser.stop_string, parser.given)

    def _looks_stopped(self, generation: Generation, ids: list[int]) -> bool:
        """Check whether a reply ends as if the engine had found a stop string, or a call's closing marker."""
        if ids[-1] in generation.stop_ids:
            return ids[-1] == generation.tentative_stop_id
        stops = generation.sampling.stop or ()
        # A speculative step may have run on past it.
        length = max((len(stop.encode()) for stop in stops), default=0) + _SPECULATED_TOKENS
        end = self._template.vocabulary.decode(ids[-length:])
        return any(stop in end for stop in stops)

    def _note_tokens(self, call: Call, chunk: Chunk, bursts: float) -> None:
        now = self._sampler.clock.now()
        wait = Wait(now - (call.waiting_since or now), len(chunk.ids), call.prompt_tokens or 0)
        if wait.seconds > MIN_STALL_SECONDS:
            call.worst_wait = max(call.worst_wait, wait, key=Wait.unexplained)
        # A wait that was cut short, or that nobody sat through, is no measure of what is usual.
        if chunk.finish != "abort" and call.listeners:
            self.longest_wait = max(self.longest_wait, wait.seconds / bursts)
        call.waiting_since = now

    def _logprobs(
        self, ids: list[int], values: list[float], others: list[Alternatives] | None
    ) -> list[TokenLogprob]:
        pieces = self._template.vocabulary.pieces
        rounded: list[float] = np.array(values, np.float32).tolist()
        return [
            TokenLogprob(
                pieces[id],
                rounded[position],
                [(pieces[other], value) for other, value in others[position]] if others else [],
            )
            for position, id in enumerate(ids)
        ]


def constrain(template: Template, generation: Generation, request: ChatRequest) -> Generation:
    """Add what ends the turn, and what `tool_choice` and `parallel_tool_calls` ask of sampling."""
    output = template.output_format
    added = template.vocabulary.added
    sampling = generation.sampling
    choice = request.tool_choice
    escape = None
    if (calls := output.calls) and request.inputs.tools:
        if choice.mode == "none" and calls.opener in added:
            bias = (sampling.logit_bias or {}) | {added[calls.opener]: -100.0}
            sampling = structs.replace(sampling, logit_bias=bias)
        elif choice.mode == "required":
            sampling = structs.replace(sampling, json_schema=None)
        elif choice.mode == "auto" and sampling.json_schema:
            escape = calls.opener or calls.begin(None)
    one_call = template.ends_at_one_call(request)
    closer = added.get(calls.closer) if calls and one_call else None
    # A closing marker that has no token of its own is found by the parser alone.
    parser_stops = one_call and closer is None
    return structs.replace(
        generation,
        sampling=sampling,
        stop_ids=output.stop_ids if closer is None else output.stop_ids | {closer},
        tentative_stop_id=None if closer in output.stop_ids else closer,
        stream=request.stream or parser_stops,
        unwatched_tokens=0 if parser_stops else generation.unwatched_tokens,
        alternatives=request.logprobs or 0,
        schema_escape=escape,
    )
