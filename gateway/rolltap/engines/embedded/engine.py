"""Continuous batching on a thread of its own: requests join and leave between decoding steps."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from rolltap.engines.base import Chunk, EngineInfo, Generation
from rolltap.engines.embedded.caches import new_batch
from rolltap.engines.embedded.token_sampler import Grammars, TokenSampler
from rolltap.errors import EngineError, InvalidRequest, RolltapError, SetupError
from rolltap.sampling import Alternatives, VersionSpan

logger = logging.getLogger("rolltap")

MAX_BATCH = 64

T = TypeVar("T")


class _Sequence:
    """One generation, handed from the event loop to the engine's thread."""

    sampler: TokenSampler

    def __init__(self, generation: Generation) -> None:
        self.generation = generation
        self.outputs: asyncio.Queue[Chunk | RolltapError] = asyncio.Queue()
        self.done = False
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._alternatives: list[Alternatives] = []
        self._sent = 0
        self._loop = asyncio.get_running_loop()

    def advance(self, logits: torch.Tensor, version: str) -> None:
        try:
            token, logprob, alternatives = self.sampler.sample(logits)
        except InvalidRequest as error:
            return self.fail(error)
        self.ids.append(token)
        self._logprobs.append(logprob)
        if self.generation.alternatives:
            self._alternatives.append(alternatives)
        if token in self.generation.stop_ids:
            self.send("stop", version)
        elif len(self.ids) == self.generation.sampling.max_tokens:
            self.send("length", version)
        elif self.generation.stream and (len(self.ids) - 1) % self.generation.stream_interval == 0:
            self.send(None, version)

    def send(self, finish: Literal["stop", "length", "abort"] | None, version: str) -> None:
        fresh = slice(self._sent, None)
        self._sent = len(self.ids)
        spans = [VersionSpan(0, len(self.ids), version)]
        chunk = Chunk(self.ids[fresh], self._logprobs[fresh], self._alternatives[fresh], finish, spans)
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


def load_model(name: str, *, float32: bool = False) -> Any:
    """On CUDA in its saved precision if there is a GPU, else on the CPU in float32."""
    cuda = torch.cuda.is_available()
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        has_vision = hasattr(config, "vision_config") and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        model = (AutoModelForImageTextToText if has_vision else AutoModelForCausalLM).from_pretrained(
            name, dtype="auto" if cuda and not float32 else torch.float32, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"Cannot load the weights of {name!r}. ({reason})") from None
    return model.to("cuda" if cuda else "cpu")


class EmbeddedEngine:
    name = "the embedded engine"

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self._model = model.eval()
        self._config = model.config.get_text_config()
        self._grammars = Grammars(tokenizer, self._config.vocab_size)
        self._version = "0"
        self._waiting: queue.SimpleQueue[_Sequence | _Update | None] = queue.SimpleQueue()
        self._batch = new_batch(model)
        self._running: list[_Sequence] = []
        self._thread = threading.Thread(target=self._work, name="rolltap-engine", daemon=True)
        self._thread.start()

    @classmethod
    def load(cls, name: str) -> "EmbeddedEngine":
        try:
            model = load_model(name)
        except SetupError as error:
            raise SetupError(f"{error} To sample from a server, pass --engine URL.") from None
        return cls(model, AutoTokenizer.from_pretrained(name, trust_remote_code=False))

    async def update(self, change: Callable[[], T], version: str) -> T:
        """Let `change` alter the model between two steps. It aborts running generations, as SGLang does."""
        result: Future[T] = Future()
        self._waiting.put(_Update(change, version, result))
        return await asyncio.wrap_future(result)

    async def describe(self) -> EngineInfo:
        window = getattr(self._config, "max_position_embeddings", None)
        return EngineInfo(window, "temperature", images=hasattr(self._model.config, "vision_config"))

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        sequence = _Sequence(generation)
        self._waiting.put(sequence)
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
        self._waiting.put(None)
        await asyncio.to_thread(self._thread.join)

    @torch.inference_mode()
    def _work(self) -> None:
        while True:
            try:
                while len(self._running) < MAX_BATCH and not (self._running and self._waiting.empty()):
                    match self._waiting.get():
                        case None:
                            return
                        case _Update() as update:
                            self._update(update)
                        case _Sequence() as sequence:
                            self._admit(sequence)
                self._step()
            except Exception as error:  # The top of the thread: the requests fail, and the engine goes on.
                logger.exception("The embedded engine failed")
                for sequence in self._running:
                    sequence.fail(EngineError(f"The embedded engine failed: {error}"))
                self._running = []
                self._batch = new_batch(self._model)

    def _update(self, update: _Update) -> None:
        if not update.result.set_running_or_notify_cancel():
            return
        for sequence in self._running:
            if not sequence.done:
                sequence.send("abort", self._version)
        # What is cached was computed by the old weights.
        self._running = []
        self._batch = new_batch(self._model)
        self._version = update.version
        try:
            with torch.inference_mode(False):
                update.result.set_result(update.change())
        except Exception as error:  # noqa: BLE001 - the thread's boundary: the caller gets it.
            update.result.set_exception(error)

    def _admit(self, sequence: _Sequence) -> None:
        if sequence.done:
            return
        # The session's last turn may have just ended, and its KV cache is saved when it leaves the batch.
        self._drop_finished()
        self._running.append(sequence)
        try:
            sequence.sampler = TokenSampler(sequence.generation, self._grammars.matcher(sequence.generation))
        except InvalidRequest as error:
            return self._running.pop().fail(error)
        sequence.advance(
            self._batch.add(sequence.generation.prompt, sequence.generation.images), self._version
        )

    def _drop_finished(self) -> None:
        rows = [row for row, sequence in enumerate(self._running) if not sequence.done]
        if len(rows) < len(self._running):
            self._batch.keep(rows)
            self._running = [self._running[row] for row in rows]

    def _step(self) -> None:
        self._drop_finished()
        if self._running:
            logits = self._batch.step([sequence.ids[-1] for sequence in self._running]).cpu()
            for sequence, row in zip(self._running, logits, strict=True):
                if not sequence.done:
                    sequence.advance(row, self._version)
