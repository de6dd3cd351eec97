"""This module runs a model with caches. It prefills new prompts, then steps all sequences as a batch."""

import inspect
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import transformers

from rolltap.chat import ImageSpan, ShownImage
from rolltap.engines.embedded.layers import Layer, stack, take_layers, to_cache, view_layers
from rolltap.engines.embedded.memory import Cost, tensor_bytes
from rolltap.engines.embedded.prefixes import Ids, ImageState, Prefix, PrefixCache, common_prefix_length
from rolltap.vision.processor import image_inputs, pop_rope_delta

_PromptKey = tuple[bytes, tuple[ImageSpan, ...]]

_PREFILL_TOKENS = 2048
# Keeping a recurrent state where two prompts part costs a pass, which fewer tokens than this do not repay.
_MIN_FORK_TOKENS = 32
_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}
# The tests show that these keep all that they remember in their cache, and can go on from it with any number
# of tokens. That is known only from this release of transformers on.
HYBRID_TYPES = ("granitemoehybrid", "lfm2", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_next")
_HYBRID_RELEASE = (5, 19)


class Prompt(NamedTuple):
    ids: Ids
    images: tuple[ShownImage, ...]

    @property
    def spans(self) -> tuple[ImageSpan, ...]:
        return tuple(ImageSpan(image.digest, image.start, image.end) for image in self.images)


class _Prefilled(NamedTuple):
    logits: torch.Tensor
    image_state: ImageState
    layers: list[Layer]


class Batch(Protocol):
    @property
    def nbytes(self) -> int:
        """Return the memory that the batch's caches and kept prefixes take now."""

    def limit_prefixes(self, most_bytes: int) -> None:
        """Keep no more than this many bytes of prefixes."""

    def add(self, prompts: list[Prompt]) -> torch.Tensor:
        """Add sequences at the end, and return the logits of their first tokens."""

    def step(self, tokens: list[int]) -> torch.Tensor:
        """Give each sequence one more token, and return the logits of the next ones."""

    def keep(self, rows: list[int]) -> None:
        """Keep the sequences in these rows, and drop the rest."""


def new_batch(model: Any) -> Batch:
    # A pass that failed may have left its images' offset in the model.
    pop_rope_delta(model)
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    # In some releases of transformers, a recurrent model's config does not list its kinds of layer.
    hides_state = not kinds and getattr(model, "_is_stateful", False)
    if kinds <= _ATTENTION_LAYERS and not hides_state:
        return PaddedBatch(model)
    release = tuple(map(int, transformers.__version__.split(".")[:2]))
    is_known = config.model_type in HYBRID_TYPES and release >= _HYBRID_RELEASE
    return HybridBatch(model) if is_known and kinds & _ATTENTION_LAYERS else SeparateCaches(model)


def measure_cost(model: Any) -> Cost:
    """Pass one token through the model, to see what it keeps of a sequence."""
    output = _forward(model, [[0]], None)
    return Cost.of(output[_cache_name(model)], output.logits.shape[-1])


def _forward(model: Any, ids: Any, cache: Any, **inputs: torch.Tensor) -> Any:
    tokens = torch.tensor(ids, dtype=torch.long, device=model.device)
    return model(input_ids=tokens, use_cache=True, logits_to_keep=1, **inputs, **{_cache_name(model): cache})


def _positions(model: Any, start: int, count: int) -> torch.Tensor:
    return torch.arange(start, start + count, device=model.device)[None]


def _cache_name(model: Any) -> str:
    """Return the model's name for its cache argument and output, which changed within transformers 5."""
    parameters = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")


def _cut(layers: list[Layer], rows: slice | list[int], positions: slice) -> list[Layer]:
    return [layer.cut(rows, positions) for layer in layers]


class PaddedBatch:
    """This batch holds sequences of different lengths in one cache, padded on the left."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._prefixes = PrefixCache()
        self._sequences: list[list[int]] = []
        self._image_states: list[ImageState] = []
        self._cache: Any = None
        self._joining: list[list[Layer]] = []

    @property
    def nbytes(self) -> int:
        layers = [] if self._cache is None else view_layers(self._cache)
        return self._prefixes.nbytes + sum(layer.nbytes for layer in layers)

    def limit_prefixes(self, most_bytes: int) -> None:
        self._prefixes.limit(most_bytes)

    def add(self, prompts: list[Prompt]) -> torch.Tensor:
        # A group's rollouts have one prompt, which is computed once.
        keys = [(prompt.ids.tobytes(), prompt.spans) for prompt in prompts]
        prefilled = self._prefill_all(dict(zip(keys, prompts, strict=True)))
        for key, prompt in zip(keys, prompts, strict=True):
            self._joining.append(prefilled[key].layers)
            self._image_states.append(prefilled[key].image_state)
            self._sequences.append(prompt.ids.tolist())
        return torch.stack([prefilled[key].logits for key in keys])

    def step(self, tokens: list[int]) -> torch.Tensor:
        self._join()
        device = self._model.device
        positions = torch.tensor([[len(sequence)] for sequence in self._sequences], device=device)
        width = max(map(len, self._sequences))
        mask = (torch.arange(width + 1, device=device) >= width - positions).long()
        ids = [[token] for token in tokens]
        rope_deltas = torch.tensor(
            [[image_state.rope_delta] for image_state in self._image_states], device=device
        )
        logits: torch.Tensor = _forward(
            self._model, ids, self._cache, attention_mask=mask, position_ids=positions + rope_deltas
        ).logits
        for sequence, token in zip(self._sequences, tokens, strict=True):
            sequence.append(token)
        return logits[:, -1]

    def keep(self, rows: list[int]) -> None:
        self._join()
        for row, sequence in enumerate(self._sequences):
            if row not in rows:
                layers = _cut(view_layers(self._cache), [row], slice(-len(sequence), None))
                self._prefixes.add(Prefix(np.array(sequence, np.int32), self._image_states[row], layers))
        self._sequences = [self._sequences[row] for row in rows]
        self._image_states = [self._image_states[row] for row in rows]
        width = max(map(len, self._sequences), default=0)
        kept = (layer.cut(rows, slice(-width, None)) for layer in take_layers(self._cache))
        self._cache = to_cache(kept) if rows else None

    def _prefill_all(self, waiting: dict[_PromptKey, Prompt]) -> dict[_PromptKey, _Prefilled]:
        prefilled = {}
        while waiting:
            together_keys = self._next_together(waiting)
            together = [waiting.pop(key) for key in together_keys]
            for key, prompt, result in zip(together_keys, together, self._prefill(together), strict=True):
                self._prefixes.add(Prefix(prompt.ids, result.image_state, result.layers))
                prefilled[key] = result
        return prefilled

    def _next_together(self, waiting: dict[_PromptKey, Prompt]) -> list[_PromptKey]:
        """Choose the prompts with the most uncached tokens, as many as fit in one pass.

        A prompt with images is prefilled alone.
        """
        if with_images := [key for key, prompt in waiting.items() if prompt.images]:
            return with_images[:1]
        uncached = {key: self._uncached_tokens(prompt) for key, prompt in waiting.items()}
        order = sorted(uncached, key=uncached.__getitem__, reverse=True)
        longest = uncached[order[0]]
        ids = [waiting[key].ids for key in order]
        uncached_start = min(common_prefix_length(ids[0], other) for other in ids) - (len(ids[0]) - longest)
        if uncached_start * 2 > longest:
            # These prompts mostly share a start, such as instructions. One computes it for the rest.
            return order[:1]
        alike = [key for key in order if uncached[key] * 2 > longest]
        return alike[: max(_PREFILL_TOKENS // longest, 1)]

    def _uncached_tokens(self, prompt: Prompt) -> int:
        return len(prompt.ids) - self._prefixes.longest(prompt.ids[:-1], ())[0]

    def _prefill_alone(self, prompt: Prompt) -> _Prefilled:
        shared, image_state, layers = self._prefixes.longest(prompt.ids[:-1], prompt.spans)
        if image_state.images != prompt.spans:
            return self._read_images(prompt)
        return self._extend(prompt.ids, shared, image_state, layers)

    def _read_images(self, prompt: Prompt) -> _Prefilled:
        model = self._model
        cache = self._empty_cache()
        logits = _forward(model, prompt.ids[None], cache, **image_inputs(model, *prompt)).logits
        return _Prefilled(logits[0, -1], ImageState(prompt.spans, pop_rope_delta(model)), view_layers(cache))

    def _extend(self, ids: Ids, shared: int, image_state: ImageState, layers: list[Layer]) -> _Prefilled:
        """Compute the tokens after the first `shared`, which `layers` hold."""
        cache = to_cache(_cut(layers, slice(None), slice(shared))) if shared else self._empty_cache()
        for start in range(shared, len(ids), _PREFILL_TOKENS):
            part = ids[None, start : start + _PREFILL_TOKENS]
            positions = _positions(self._model, start + image_state.rope_delta, part.size)
            logits = _forward(self._model, part, cache, position_ids=positions).logits
        return _Prefilled(logits[0, -1], image_state, view_layers(cache))

    def _empty_cache(self) -> Any:
        # Without the config, a layer with a sliding window keeps all its positions, like the others.
        return transformers.DynamicCache()

    def _prefill(self, prompts: list[Prompt]) -> list[_Prefilled]:
        """Prefill several prompts in one pass.

        Each computes the same number of final tokens, so that no padding lies between those and its cache.
        """
        if len(prompts) == 1:
            return [self._prefill_alone(prompts[0])]
        device = self._model.device
        prefixes = [self._prefixes.longest(prompt.ids[:-1], ()) for prompt in prompts]
        lengths = [len(prompt.ids) for prompt in prompts]
        count = max(length - shared for length, (shared, _, _) in zip(lengths, prefixes, strict=True))
        width = max(lengths)
        cache = self._empty_cache()
        if width > count:
            # A prompt with nothing cached takes an empty slice of another's cache.
            any_layers = next(layers for _, _, layers in prefixes if layers)
            cached = [
                _cut(layers or any_layers, slice(None), slice(max(length - count, 0)))
                for length, (_, _, layers) in zip(lengths, prefixes, strict=True)
            ]
            cache = to_cache(stack(parts, width - count) for parts in zip(*cached, strict=True))
        ids = np.stack([np.pad(prompt.ids, (width - len(prompt.ids), 0))[-count:] for prompt in prompts])
        positions = torch.arange(-width, 0, device=device) + torch.tensor(lengths, device=device)[:, None]
        inputs = {
            "attention_mask": (positions >= 0).long(),
            "position_ids": positions[:, -count:].clamp(min=0),
        }
        logits = _forward(self._model, ids, cache, **inputs).logits
        layers = view_layers(cache)
        return [
            _Prefilled(logits[row, -1], ImageState(), _cut(layers, [row], slice(-length, None)))
            for row, length in enumerate(lengths)
        ]

    def _join(self) -> None:
        """Merge the newly prefilled sequences into the batch's cache."""
        if self._joining:
            running = [] if self._cache is None else [take_layers(self._cache)]
            width = max(map(len, self._sequences))
            by_layer = zip(*running, *self._joining, strict=True)
            self._cache = to_cache(stack(parts, width) for parts in by_layer)
            self._joining = []


class HybridBatch(PaddedBatch):
    """This batch is for a model with both attention and recurrent layers.

    A recurrent state cannot skip padding or be cut. So each prompt is prefilled alone, from a state that was
    kept at one of its prefixes. After that the states all have one shape, and step together.
    """

    def _prefill_all(self, waiting: dict[_PromptKey, Prompt]) -> dict[_PromptKey, _Prefilled]:
        others = [prompt.ids for prompt in waiting.values()]
        return {key: self._recall(prompt) or self._compute(prompt, others) for key, prompt in waiting.items()}

    def _recall(self, prompt: Prompt) -> _Prefilled | None:
        for entry in self._prefixes.entries:
            if entry.logits is not None and entry.reach(prompt.ids, prompt.spans) == len(prompt.ids):
                return _Prefilled(entry.logits, entry.image_state, entry.layers)
        return None

    def _compute(self, prompt: Prompt, others: list[Ids]) -> _Prefilled:
        """Prefill a prompt. Keep the state at its end, and wherever it parts from another sequence."""
        ids = prompt.ids
        shared, image_state, layers = self._prefixes.longest(ids[:-1], prompt.spans)
        if image_state.images != prompt.spans:
            return self._remember(ids, self._read_images(prompt))
        known = others + [entry.ids for entry in self._prefixes.entries]
        for fork in sorted({common_prefix_length(ids, other) for other in known}):
            if shared + _MIN_FORK_TOKENS <= fork < len(ids):
                layers = self._remember(
                    ids[:fork], self._extend(ids[:fork], shared, image_state, layers)
                ).layers
                shared = fork
        return self._remember(ids, self._extend(ids, shared, image_state, layers))

    def _remember(self, ids: Ids, result: _Prefilled) -> _Prefilled:
        self._prefixes.add(Prefix(ids, result.image_state, result.layers, result.logits))
        return result

    def _empty_cache(self) -> Any:
        return transformers.DynamicCache(config=self._model.config)


class SeparateCaches:
    """This batch steps each sequence on its own, for a model whose cache we do not know how to stack."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._caches: list[Any] = []
        self._next_positions: list[int] = []
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters

    @property
    def nbytes(self) -> int:
        return tensor_bytes(self._caches)

    def limit_prefixes(self, most_bytes: int) -> None:
        """Do nothing, since this batch keeps no prefixes."""

    def add(self, prompts: list[Prompt]) -> torch.Tensor:
        logits = []
        for ids, images in prompts:
            output = _forward(self._model, ids[None], None, **image_inputs(self._model, ids, images))
            self._next_positions.append(len(ids) + pop_rope_delta(self._model))
            self._caches.append(output[_cache_name(self._model)])
            logits.append(output.logits[0, -1])
        return torch.stack(logits)

    def step(self, tokens: list[int]) -> torch.Tensor:
        logits = []
        for token, cache, position in zip(tokens, self._caches, self._next_positions, strict=True):
            inputs = {"position_ids": _positions(self._model, position, 1)} if self._takes_positions else {}
            logits.append(_forward(self._model, [[token]], cache, **inputs).logits[0, -1])
        self._next_positions = [position + 1 for position in self._next_positions]
        return torch.stack(logits)

    def keep(self, rows: list[int]) -> None:
        self._caches = [self._caches[row] for row in rows]
        self._next_positions = [self._next_positions[row] for row in rows]
