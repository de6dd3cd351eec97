"""This module defines the interface that an inference engine implements."""

from collections.abc import AsyncGenerator, Callable
from typing import Literal, Protocol

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from rolltap.chat import ShownImage
from rolltap.engines.progress import Progress
from rolltap.errors import EngineError
from rolltap.sampling import Alternatives, LogprobMode, Sampling, SamplingMask, VersionSpan

# "required" means that the engine gives the same seed to every request that has none.
SeedSupport = Literal["applied", "required", "ignored", "unknown"]


class EngineInfo(Struct, frozen=True):
    """This describes an engine's limits and abilities, and the weights that it holds."""

    # The most tokens that a prompt and its reply may have together, or None if the engine does not say.
    window: int | None
    logprob_mode: LogprobMode
    # The longest prompt that the engine accepts, if that is shorter than the window implies.
    max_prompt: int | None = None
    # Whether the engine stops at a stop string. If not, the gateway streams the reply and stops it.
    stop_strings: bool = False
    images: bool = False
    seeds: SeedSupport = "applied"
    # The engine raises any lower temperature to this value, unless that temperature is zero.
    min_temperature: float = 0
    # The number of data-parallel ranks. Each has its own prefix cache.
    ranks: int = 1
    # Possible problems with the engine's setup, each with its fix.
    warnings: tuple[str, ...] = ()
    # The engine's name or path for the model that it samples, and its version of those weights.
    model: str | None = None
    version: str | None = None
    # An error message with a fix, if the weights are not the named model's. A gateway may still serve them.
    mismatch: str | None = None
    # The largest top-k with which the engine returns sampling masks. None if it needs no top-k, or has none.
    mask_top_k: int | None = None
    # Whether each event of a stream repeats the masks of all the earlier ones.
    repeats_masks: bool = False
    # Whether `logprob_mode` is only the usual one, which the server's settings may have changed.
    assumes_logprob_mode: bool = False


class MasksRefused(EngineError):
    """The engine refused or ended a generation because it asked for sampling masks."""


class Generation(Struct, frozen=True):
    """A generation is one request to an engine: a prompt, and how to sample from it."""

    session_id: str
    prompt: NDArray[np.int32]
    sampling: Sampling
    stop_ids: frozenset[int]
    # Unless it streams, the engine answers with a single chunk.
    stream: bool = False
    alternatives: int = 0
    # A reply that begins with this text is free of the JSON schema, so that it can call a tool.
    schema_escape: str | None = None
    # If set, the engine returns the experts that each token was routed to, from this position on.
    experts_from: int | None = None
    images: tuple[ShownImage, ...] = ()
    # This turns IDs into text. It is set for tiled images, which SGLang can place only in a text prompt.
    detokenize: Callable[[list[int]], str] | None = None
    # In a stream, the first token comes at once and the rest in bursts of about this many.
    stream_interval: int = 1
    # Nobody waits for this many of a stream's first tokens, so the sampler may ask for them in one piece.
    unwatched_tokens: int = 0
    # One of the `stop_ids` that may turn out not to end the reply, just as a stop string may.
    tentative_stop_id: int | None = None
    # The name of a LoRA adapter on the server, which overrides the one that the engine was set up with.
    adapter: str | None = None
    # The version of the weights that `adapter` chooses, which outranks the engine's own account.
    version: str | None = None
    # Whether to return each token's sampling mask, if the sampling has a cut-off and the engine can.
    wants_masks: bool = False
    progress: Progress = field(default_factory=Progress)

    def unexpanded(self) -> list[int]:
        """Return the prompt with each image's stand-in, for an engine that runs the processor itself."""
        ids: list[int] = self.prompt.tolist()
        for image in reversed(self.images):
            ids[image.start : image.end] = image.stand_in
        return ids


# The gateway sends this request for one token to measure what an engine does not report.
PROBE = Generation(
    "rolltap-probe", np.arange(1, 5, dtype=np.int32), Sampling(temperature=0, max_tokens=1), frozenset()
)


class Chunk(Struct, frozen=True):
    """A chunk holds the tokens sampled since the previous chunk, including any stop token."""

    ids: list[int]
    logprobs: list[float]
    alternatives: list[Alternatives] = []
    # `abort` means that the engine stopped early and may be asked to go on.
    finish: Literal["stop", "length", "abort"] | None = None
    # The weight versions of all the tokens in this generation so far. The list is empty if unknown.
    versions: list[VersionSpan] = []
    # The last chunk has the expert routing, shaped (positions, layers * top-k). It runs from `experts_from`
    # and leaves out the last token, which the model has not read.
    experts: NDArray[np.integer] | None = None
    # There is one mask for each token, or none at all.
    masks: list[SamplingMask] = []


def join_chunks(chunks: list[Chunk]) -> Chunk:
    """Join consecutive chunks of one generation into a single chunk."""
    if len(chunks) == 1:
        return chunks[0]
    return Chunk(
        [token for chunk in chunks for token in chunk.ids],
        [logprob for chunk in chunks for logprob in chunk.logprobs],
        [row for chunk in chunks for row in chunk.alternatives],
        chunks[-1].finish,
        next((chunk.versions for chunk in reversed(chunks) if chunk.versions), []),
        chunks[-1].experts,
        [mask for chunk in chunks for mask in chunk.masks],
    )


class Engine(Protocol):
    @property
    def name(self) -> str:
        """Return the name by which error messages refer to the engine."""

    async def describe(self) -> EngineInfo:
        """Return the engine's limits and abilities.

        Raise EngineUnavailable if it is down, and EngineError if no command can use it.
        """

    def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        """Yield chunks until one has a `finish`. Closing the generator earlier aborts the generation."""

    async def aclose(self) -> None: ...
