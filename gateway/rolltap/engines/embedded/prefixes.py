"""This module keeps recent caches, so that the next turn and the rest of a group skip their shared prefix."""

from collections import deque
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from rolltap.chat import ImageSpan
from rolltap.engines.embedded.layers import Layer

Ids = NDArray[np.int32]

_MOST_BYTES = 2 << 30
_MOST_PREFIXES = 256


class ImageState(NamedTuple):
    """A cache depends on its images as well as its IDs, since all images of one size have the same IDs."""

    images: tuple[ImageSpan, ...] = ()
    # This offset is added to the position of each token after the images.
    rope_delta: int = 0


@dataclass(frozen=True, eq=False)
class Prefix:
    """A prefix is one sequence's cache, without padding."""

    ids: Ids
    image_state: ImageState
    layers: list[Layer]
    # A recurrent model cannot read its last token again, so the logits that follow a prompt are kept.
    logits: torch.Tensor | None = None

    @cached_property
    def nbytes(self) -> int:
        return sum(layer.nbytes for layer in self.layers) + (0 if self.logits is None else self.logits.nbytes)

    @cached_property
    def _can_be_cut(self) -> bool:
        return not any(layer.is_recurrent for layer in self.layers)

    def reach(self, ids: Ids, images: tuple[ImageSpan, ...]) -> int:
        """Return how many of a sequence's first tokens this prefix can stand for.

        Those hold all the images or are none, because models read images only in their first pass.
        """
        shared = common_prefix_length(self.ids, ids)
        holds_images = self.image_state.images == images and all(image.end <= shared for image in images)
        return shared if holds_images and (self._can_be_cut or shared == len(self.ids)) else 0


def common_prefix_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class PrefixCache:
    def __init__(self) -> None:
        self.entries: deque[Prefix] = deque()
        self.nbytes = 0
        self._most_bytes = _MOST_BYTES

    def add(self, prefix: Prefix) -> None:
        if prefix.nbytes > self._most_bytes:
            return
        # An entry is redundant if the new one can stand for all of it.
        self.entries = deque(
            entry
            for entry in self.entries
            if entry.logits is not None or prefix.reach(entry.ids, entry.image_state.images) < len(entry.ids)
        )
        self.entries.append(prefix)
        self.nbytes = sum(entry.nbytes for entry in self.entries)
        self._evict()

    def limit(self, most_bytes: int) -> None:
        self._most_bytes = min(most_bytes, _MOST_BYTES)
        self._evict()

    def longest(self, ids: Ids, images: tuple[ImageSpan, ...]) -> tuple[int, ImageState, list[Layer]]:
        """Return the length of the longest cached prefix of `ids`, with its image state and layers."""
        best: tuple[int, ImageState, list[Layer]] = (0, ImageState(), [])
        for entry in self.entries:
            if (shared := entry.reach(ids, images)) > best[0]:
                best = (shared, entry.image_state, entry.layers)
        return best

    def _evict(self) -> None:
        while self.nbytes > self._most_bytes or len(self.entries) > _MOST_PREFIXES:
            self.nbytes -= self.entries.popleft().nbytes
