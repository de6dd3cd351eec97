"""The engine batches continuously on its own thread: requests join and leave between decoding steps."""

import asyncio
import logging
import queue
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch

from rolltap.engines.base import Chunk, EngineInfo, Generation
from rolltap.engines.embedded.caches import Prompt, measure_cost, new_batch
from rolltap.engines.embedded.memory import BATCH_SHARE, PREFIX_SHARE, Cost, free_bytes, is_out_of_memory
from rolltap.engines.embedded.models import load_model
from rolltap.engines.embedded.token_sampler import Grammars, SampledToken, SamplingState, sample
from rolltap.errors import EngineError, InvalidRequest, RolltapError, SetupError, UnsupportedParameter
from rolltap.sampling import Alternatives, SamplingMask, VersionSpan
from rolltap.templates.loading import transformers_tokenizer
from rolltap.utils.adapters import is_adapter

logger = logging.getLogger("rolltap")

MAX_BATCH = 64
# A sequence joins if the batch has room to grow by this many tokens, or to each `max_tokens` if that is less.
# Room for more is not set aside, because most requests may fill the whole window and few do.
_RESERVED_TOKENS = 1024
# This often, the newest sequences go back to wait if the batch has no room for as many steps again.
_STEPS_BETWEEN_CHECKS = 32

T = TypeVar("T")


class _Sequence:
    """A sequence is one generation, handed from the event loop to the engine's thread."""

    state: SamplingState

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.outputs: asyncio.Queue[Chunk | RolltapError] = asyncio.Queue()
        self.done = False
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._alternatives: list[Alternatives] = []
        self._masks: list[SamplingMask] = []
        self._versions: list[VersionSpan] = []
        self._sent = 0
        self._loop = asyncio.get_running_loop()

    def length(self, steps: int = 0) -> int:
        """Return the most tokens that the prompt and reply can have after this many more steps."""
        sampled = len(self.ids) + steps
        return len(self.generation.prompt) + min(sampled, self.generation.sampling.max_tokens or sampled)

    def so_far(self) -> Prompt:
        ids = np.concatenate([self.generation.prompt, np.array(self.ids, np.int32)])
        return Prompt(ids, self.generation.images)

    def advance(self, token: SampledToken, version: str) -> None:
        try:
            self.state.accept(token)
        except InvalidRequest as error:
            return self.fail(error)
        start = len(self.ids)
        if self._versions and self._versions[-1].version == version:
            start = self._versions.pop().start
        self.ids.append(token.id)
        self._logprobs.append(token.logprob)
        self._versions.append(VersionSpan(start, len(self.ids), version))
        if self.generation.alternatives:
            self._alternatives.append(token.alternatives)
        if token.mask is not None:
            self._masks.append(token.mask)
        if token.id in self.generation.stop_ids:
            self._send("stop")
        elif len(self.ids) == self.generation.sampling.max_tokens:
            self._send("length")
        elif self.generation.stream and (len(self.ids) - 1) % self.generation.stream_interval == 0:
            self._send(None)

    def _send(self, finish: Literal["stop", "length"] | None) -> None:
        unsent = slice(self._sent, None)
        self._sent = len(self.ids)
        spans = list(self._versions)
        masks = self._masks[unsent] if len(self._masks) == len(self.ids) else []
        chunk = Chunk(
            self.ids[unsent], self._logprobs[unsent], self._alternatives[unsent], finish, spans, masks=masks
        )
        self._loop.call_soon_threadsafe(self.outputs.put_nowait, chunk)
        if finish:
            self.done = True

    def fail(self, error: RolltapError) -> None:
        self._loop.call_soon_threadsafe(self.outputs.put_nowait, error)
        self.done = True


class _Update(NamedTuple):
    change: Callable[[], Any]
    version: str
    result: Future[Any]


class EmbeddedEngine:
    name = "the embedded engine"

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model.eval()
        self._config = model.config.get_text_config()
        self._grammars = Grammars(tokenizer, self._config.vocab_size)
        self._version = "0"
        self._requests: queue.SimpleQueue[_Sequence | _Update | None] = queue.SimpleQueue()
        self._waiting: deque[_Sequence] = deque()
        self._batch = new_batch(model)
        self._running: list[_Sequence] = []
        # This halves when memory runs out, and rises by one for each sequence that ends.
        self._most_running = MAX_BATCH
        self._steps = 0
        self._thread = threading.Thread(target=self._work, name="rolltap-engine", daemon=True)
        self._thread.start()

    @classmethod
    def load(cls, name: str) -> "EmbeddedEngine":
        try:
            model = load_model(name)
        except SetupError as error:
            if is_adapter(name):
                raise
            raise SetupError(f"{error} To sample from a server, pass --engine URL.") from None
        return cls(model, transformers_tokenizer(name))

    async def update(self, change: Callable[[], T], version: str) -> T:
        """Let `change` alter the model between two steps. Running generations go on with the new weights."""
        result: Future[T] = Future()
        self._requests.put(_Update(change, version, result))
        return await asyncio.wrap_future(result)

    async def describe(self) -> EngineInfo:
        window = getattr(self._config, "max_position_embeddings", None)
        return EngineInfo(window, "temperature", images=hasattr(self._model.config, "vision_config"))

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        sequence = _Sequence(generation)
        self._requests.put(sequence)
        try:
            while True:
                chunk = await sequence.outputs.get()
                if isinstance(chunk, RolltapError):
                    raise chunk
                yield chunk
                if chunk.finish:
                    return
        finally:
            sequence.done = True

    async def aclose(self) -> None:
        self._requests.put(None)
        await asyncio.to_thread(self._thread.join)

    @torch.inference_mode()
    def _work(self) -> None:
        while True:
            try:
                while not (self._requests.empty() and (self._running or self._waiting)):
                    match self._requests.get():
                        case None:
                            return
                        case _Update() as update:
                            self._update(update)
                        case _Sequence() as sequence:
                            self._enqueue(sequence)
                # A session's last turn may have just ended, and its KV cache is saved when it leaves.
                self._drop_finished()
                if joining := self._admit():
                    self._advance(joining, self._batch.add([sequence.so_far() for sequence in joining]))
                elif self._running:
                    self._step()
            except Exception as error:  # The top of the thread: the engine goes on.
                if is_out_of_memory(error):
                    self._shrink()
                else:
                    logger.exception("The embedded engine failed")
                    self._fail_running(f"The embedded engine failed: {error}")
                self._restart()

    def _shrink(self) -> None:
        """Halve the batch. A sequence fails only if it runs out of memory when it starts again alone."""
        if len(self._running) == self._most_running == 1:
            self._fail_running(
                f"The embedded engine has too little memory for a sequence of {self._running[0].length():,} "
                "tokens. Use shorter prompts and replies or a smaller model, or pass --engine URL."
            )
        else:
            self._most_running = max(len(self._running) // 2, 1)
            logger.warning(
                "The embedded engine ran out of memory, and goes on with a batch of %d", self._most_running
            )

    def _fail_running(self, message: str) -> None:
        for sequence in self._running:
            sequence.fail(EngineError(message))

    def _restart(self) -> None:
        """Drop every cache. The running sequences wait to be prefilled again, ahead of the others."""
        self._waiting.extendleft(reversed(self._running))
        self._running = []
        self._batch = new_batch(self._model)

    def _update(self, update: _Update) -> None:
        if not update.result.set_running_or_notify_cancel():
            return
        # The old weights computed the caches.
        self._restart()
        self._version = update.version
        try:
            with torch.inference_mode(False):
                update.result.set_result(update.change())
        except Exception as error:  # noqa: BLE001 - the thread's boundary: the caller gets it.
            update.result.set_exception(error)

    def _enqueue(self, sequence: _Sequence) -> None:
        generation = sequence.generation
        # On CUDA, an index out of range would break the whole process.
        size = self._config.vocab_size
        if not all(0 <= token < size for token in generation.sampling.logit_bias or ()):
            return sequence.fail(UnsupportedParameter("logit_bias", f"the model has only {size} token IDs"))
        try:
            sequence.state = SamplingState(generation, self._grammars.matcher(generation))
        except InvalidRequest as error:
            return sequence.fail(error)
        self._waiting.append(sequence)

    def _drop_finished(self) -> None:
        rows = [row for row, sequence in enumerate(self._running) if not sequence.done]
        if len(rows) < len(self._running):
            self._batch.keep(rows)
            self._most_running = min(self._most_running + len(self._running) - len(rows), MAX_BATCH)
            self._running = [self._running[row] for row in rows]

    def _admit(self) -> list[_Sequence]:
        """Move as many waiting sequences as fit to the running ones, in their order, and return them."""
        if not self._waiting or len(self._running) >= self._most_running:
            return []
        room = self._room()
        joining: list[_Sequence] = []
        while self._waiting and len(self._running) < self._most_running:
            sequence = self._waiting[0]
            if not sequence.done:
                # A sequence that would be alone is always tried.
                batch = [*self._running, sequence]
                if self._running and self._needed(batch, _RESERVED_TOKENS, [*joining, sequence]) > room:
                    break
                self._running.append(sequence)
                joining.append(sequence)
            self._waiting.popleft()
        return joining

    def _step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CHECKS == 0:
            self._make_room()
        self._advance(self._running, self._batch.step([sequence.ids[-1] for sequence in self._running]))

    def _make_room(self) -> None:
        """Send the newest sequences back to wait, before RAM runs out and the system ends the process."""
        room = self._room()
        count = len(self._running)
        while count > 1 and self._needed(self._running[:count], _STEPS_BETWEEN_CHECKS, []) > room:
            count -= 1
        if count < len(self._running):
            self._batch.keep(list(range(count)))
            self._waiting.extendleft(reversed(self._running[count:]))
            del self._running[count:]

    def _room(self) -> float:
        """Share out the memory that is free or in our caches, and return the batch's share."""
        available = free_bytes(self._model.device) + self._batch.nbytes
        self._batch.limit_prefixes(int(available * PREFIX_SHARE))
        return available * BATCH_SHARE

    def _needed(self, sequences: list[_Sequence], steps: int, joining: list[_Sequence]) -> int:
        final_lengths = [sequence.length(steps) for sequence in sequences]
        return self._cost.of_batch(final_lengths, [sequence.length() for sequence in joining])

    @cached_property
    def _cost(self) -> Cost:
        return measure_cost(self._model)

    def _advance(self, sequences: list[_Sequence], logits: torch.Tensor) -> None:
        tokens = sample(logits, [sequence.state for sequence in sequences])
        for sequence, token in zip(sequences, tokens, strict=True):
            if not sequence.done:
                sequence.advance(token, self._version)
