"""Divides a GPU's memory between the learner and whatever samples beside it."""

from bisect import bisect_left
from dataclasses import dataclass, replace

from rolltap_trainers.local.footprint import Footprint
from rolltap_trainers.local.placement import GB, Cards, ServerFlags

# These allow for what torch does not count: a process's CUDA context, and the allocator's unused blocks.
_CONTEXT_BYTES = GB
_ALLOCATOR_FACTOR = 1.08
# SGLang works outside its static pool. By its own rule, it sets aside about this share of a GPU for that.
_SGLANG_WORKING_SHARE = 1 / 6
# By default, SGLang has room for this many adapters.
_SGLANG_ADAPTERS = 8
_MOST_TOKENS = 1 << 24
# A number of tokens that memory limits is rounded down to a multiple of this.
_TOKEN_STEP = 256


@dataclass(frozen=True)
class Budget:
    """Says what fits on the fullest of the learner's GPUs, and on a server's."""

    learner: Footprint
    cards: Cards
    # This is None unless the run starts SGLang.
    sglang: ServerFlags | None = None
    # Whether rollouts are sampled during an update, so that the engine needs its cache then too.
    overlaps: bool = False
    # The weights of a teacher that is loaded on the first GPU.
    teacher_bytes: int = 0

    @property
    def is_shared(self) -> bool:
        """Return whether SGLang runs on the learner's GPUs."""
        return self.sglang is not None and self.cards.count == self.learner.gpus

    @property
    def free(self) -> int:
        """Return the memory of the first GPU before the learner or SGLang takes any."""
        return self.cards.memory - self.cards.taken - self.teacher_bytes

    @property
    def server_weights(self) -> int:
        """Return the bytes of weights and adapters on each of SGLang's GPUs."""
        shape = self.learner.shape
        adapters = _SGLANG_ADAPTERS * self.learner.lora_rank * shape.lora_parameters
        return 2 * (shape.parameters + adapters) // self._shards

    @property
    def server_overhead(self) -> int:
        return _CONTEXT_BYTES + int(_SGLANG_WORKING_SHARE * self.cards.memory)

    @property
    def cache_bytes(self) -> int:
        """Return what one token takes of the engine's cache on each of its GPUs."""
        return self.learner.shape.cache_bytes // self._shards

    @property
    def layouts(self) -> list["Budget"]:
        """Return the budget for each way to lay the learner out: replicas, which are faster, then shards."""
        choices = (True, False) if self.learner.gpus > 1 else (False,)
        return [replace(self, learner=replace(self.learner, replicates=choice)) for choice in choices]

    def can_fit(self, tokens: int) -> bool:
        """Return whether a row of this length fits in any layout, with checkpointing."""
        return any(layout.fits(tokens, checkpointing=True) for layout in self.layouts)

    def learner_peak(self, tokens: int, checkpointing: bool) -> int:
        return _with_allowance(self.learner.peak(tokens, checkpointing=checkpointing))

    def cache(self, tokens: int, checkpointing: bool) -> int:
        """Return the bytes that are left for the engine's cache, beside micro-batches of this size."""
        if self.sglang and not self.is_shared:
            return self.cards.memory - self.server_weights - self.server_overhead
        if self.sglang and self.sglang.mem_fraction_static:
            return int(self.sglang.mem_fraction_static * self._found_by_server) - self.server_weights
        if self.overlaps:
            return self._room - self.learner_peak(tokens, checkpointing)
        return self._room - _with_allowance(self.learner.resting)

    def static_fraction(self, cache: int) -> float:
        """Return the --mem-fraction-static that gives SGLang a cache of this size on the learner's GPUs."""
        return (self.server_weights + cache) / self._found_by_server

    def fits(self, tokens: int, checkpointing: bool) -> bool:
        """Return whether a row of this length can be sampled and trained."""
        cache = self.cache(tokens, checkpointing)
        if (self.sglang or self.learner.has_embedded_engine) and cache < tokens * self.cache_bytes:
            return False
        if not self.is_shared:
            return self.learner_peak(tokens, checkpointing) <= self._room
        learning = self.learner_peak(tokens, checkpointing) + (cache if self.overlaps else 0)
        return max(learning, _with_allowance(self.learner.resting) + cache) <= self._room

    def most_tokens(self, checkpointing: bool) -> int:
        """Return the length of the longest row that fits, rounded down."""
        lengths = range(_TOKEN_STEP, _MOST_TOKENS, _TOKEN_STEP)
        return _TOKEN_STEP * bisect_left(lengths, True, key=lambda row: not self.fits(row, checkpointing))

    def fair_tokens(self, checkpointing: bool) -> int:
        """Return `most_tokens`, or fewer if the cache would then be left less than half its possible size."""
        lengths = range(_TOKEN_STEP, self.most_tokens(checkpointing) + 1, _TOKEN_STEP)
        half = self.cache(0, checkpointing) // 2 if self.is_shared else 0
        return _TOKEN_STEP * bisect_left(lengths, True, key=lambda row: self.cache(row, checkpointing) < half)

    @property
    def _found_by_server(self) -> int:
        """Return the most free memory that a server finds when it starts, of which it takes its fraction."""
        return self.free if self.cards.count == 1 else self.cards.memory

    @property
    def _shards(self) -> int:
        return self.sglang.shards if self.sglang else 1

    @property
    def _room(self) -> int:
        """Return what the learner and the cache beside it have between them."""
        return self.free - (self.server_weights + self.server_overhead if self.is_shared else 0)


def _with_allowance(tensor_bytes: int) -> int:
    return _CONTEXT_BYTES + int(_ALLOCATOR_FACTOR * tensor_bytes)
