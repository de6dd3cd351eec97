"""Runs the model over KV caches: one prompt at a time, then all running sequences in one batch."""

import inspect
from collections import deque
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad
from transformers import DynamicCache

from rolltap.chat import ImageSpan, ShownImage
from rolltap.vision.processor import image_inputs, pop_rope_delta, uses_rope_delta

# For each layer, keys and values shaped (sequences, heads, positions, size).
Layers = list[tuple[torch.Tensor, torch.Tensor]]
Ids = NDArray[np.int32]

_PREFILL_TOKENS = 1024
_PREFIX_CACHE_BYTES = 2 << 30
_PREFIX_CACHE_SIZE = 256


class _ImageState(NamedTuple):
    """What a sequence's cache depends on beside its IDs, which are alike for all images of one size."""

    images: tuple[ImageSpan, ...] = ()
    # Added to the position of each token after them.
    rope_delta: int = 0


class Batch(Protocol):
    def add(self, prompt: Ids, images: tuple[ShownImage, ...]) -> torch.Tensor:
        """Add a sequence at the end, and return the logits of its first token."""

    def step(self, tokens: list[int]) -> torch.Tensor:
        """Give each sequence one more token, and return the logits of the next ones."""

    def keep(self, rows: list[int]) -> None:
        """Drop every other sequence."""


def new_batch(model: Any) -> Batch:
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or []
    attention_only = set(kinds) <= {"attention", "full_attention", "sliding_attention"}
    return PaddedBatch(model) if attention_only else SeparateCaches(model)


def _forward(model: Any, ids: Any, cache: Any, **inputs: torch.Tensor) -> Any:
    tokens = torch.tensor(ids, dtype=torch.long, device=model.device)
    return model(input_ids=tokens, use_cache=True, logits_to_keep=1, **inputs, **{_cache_name(model): cache})


def _positions(model: Any, start: int, count: int) -> dict[str, torch.Tensor]:
    """Other models count their positions from the cache."""
    if not uses_rope_delta(model):
        return {}
    return {"position_ids": torch.arange(start, start + count, device=model.device)[None]}


def _cache_name(model: Any) -> str:
    """transformers renamed the argument, and the output's field with it, within its version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _to_cache(layers: Layers) -> Any:
    cache = DynamicCache()
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache


def _to_layers(cache: Any) -> Layers:
    return [(layer.keys, layer.values) for layer in cache.layers]


def _cut(layers: Layers, rows: slice | list[int], positions: slice) -> Layers:
    return [(keys[rows][:, :, positions], values[rows][:, :, positions]) for keys, values in layers]


class _KVPrefixCache:
    """Recent sequences' caches, so that the next turn and the rest of a group skip what they share."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Ids, _ImageState, Layers, int]] = deque(maxlen=_PREFIX_CACHE_SIZE)

    def add(self, ids: Ids, image_state: _ImageState, layers: Layers) -> None:
        # An entry that is a prefix of the new one is redundant.
        kept = [e for e in self._entries if e[1] != image_state or not np.array_equal(e[0], ids[: len(e[0])])]
        size = sum(keys.nbytes + values.nbytes for keys, values in layers)
        self._entries.clear()
        self._entries += [*kept, (ids, image_state, layers, size)]
        while sum(size for *_, size in self._entries) > _PREFIX_CACHE_BYTES:
            self._entries.popleft()

    def longest(self, ids: Ids, images: tuple[ImageSpan, ...]) -> tuple[int, _ImageState, Layers]:
        """A prefix that holds all of the images, or none at all: models read them in a first pass only."""
        best: tuple[int, _ImageState, Layers] = (0, _ImageState(), [])
        for known, image_state, layers, _ in self._entries:
            length = min(len(known), len(ids))
            shared = int(np.argmin(np.append(known[:length] == ids[:length], False)))
            if (
                shared > best[0]
                and image_state.images == images
                and all(image.end <= shared for image in images)
            ):
                best = (shared, image_state, layers)
        return best[0], best[1], _cut(best[2], slice(None), slice(best[0]))


class PaddedBatch:
    """Sequences of different lengths in one cache, padded on the left."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._prefixes = _KVPrefixCache()
        self._sequences: list[list[int]] = []
        self._image_states: list[_ImageState] = []
        self._cache: Any = None
        self._joining: list[Layers] = []

    def add(self, prompt: Ids, images: tuple[ShownImage, ...]) -> torch.Tensor:
        model = self._model
        spans = tuple(ImageSpan(image.digest, image.start, image.end) for image in images)
        shared, image_state, layers = self._prefixes.longest(prompt[:-1], spans)
        cache = _to_cache(layers)
        if image_state.images != spans:
            logits: torch.Tensor = _forward(
                model, prompt[None], cache, **image_inputs(model, prompt, images)
            ).logits
            shared = len(prompt)
            image_state = _ImageState(spans, pop_rope_delta(model))
        for start in range(shared, len(prompt), _PREFILL_TOKENS):
            part = prompt[None, start : start + _PREFILL_TOKENS]
            logits = _forward(
                model, part, cache, **_positions(model, start + image_state.rope_delta, part.size)
            ).logits
        self._joining.append(_to_layers(cache))
        self._prefixes.add(prompt, image_state, self._joining[-1])
        self._image_states.append(image_state)
        self._sequences.append(prompt.tolist())
        return logits[0, -1]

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
        layers = _to_layers(self._cache)
        for row, sequence in enumerate(self._sequences):
            if row not in rows:
                self._prefixes.add(
                    np.array(sequence, np.int32),
                    self._image_states[row],
                    _cut(layers, [row], slice(-len(sequence), None)),
                )
        self._sequences = [self._sequences[row] for row in rows]
        self._image_states = [self._image_states[row] for row in rows]
        width = max(map(len, self._sequences), default=0)
        self._cache = _to_cache(_cut(layers, rows, slice(-width, None))) if rows else None

    def _join(self) -> None:
        if not self._joining:
            return
        parts = ([_to_layers(self._cache)] if self._cache is not None else []) + self._joining
        width = max(map(len, self._sequences))

        def stack(tensors: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat([pad(tensor, (0, 0, width - tensor.shape[2], 0)) for tensor in tensors])

        by_layer = zip(*parts, strict=True)
        self._cache = _to_cache(
            [(stack([k for k, _ in layer]), stack([v for _, v in layer])) for layer in by_layer]
        )
        self._joining = []


class SeparateCaches:
    """For models with recurrent state, which cannot be padded or cut: each sequence steps on its own."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._caches: list[Any] = []
        self._next_positions: list[int] = []

    def add(self, prompt: Ids, images: tuple[ShownImage, ...]) -> torch.Tensor:
        output = _forward(self._model, prompt[None], None, **image_inputs(self._model, prompt, images))
        self._next_positions.append(len(prompt) + pop_rope_delta(self._model))
        self._caches.append(output[_cache_name(self._model)])
        logits: torch.Tensor = output.logits[0, -1]
        return logits

    def step(self, tokens: list[int]) -> torch.Tensor:
        model = self._model
        rows = zip(tokens, self._caches, self._next_positions, strict=True)
        self._next_positions = [at + 1 for at in self._next_positions]
        outputs = [_forward(model, [[token]], cache, **_positions(model, at, 1)) for token, cache, at in rows]
        return torch.stack([output.logits[0, -1] for output in outputs])

    def keep(self, rows: list[int]) -> None:
        self._caches = [self._caches[row] for row in rows]
        self._next_positions = [self._next_positions[row] for row in rows]
