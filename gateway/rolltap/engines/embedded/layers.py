"""This module takes a cache of transformers apart into layers, cuts and stacks them, and builds a new one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad
from transformers import DynamicCache, cache_utils


class Layer(NamedTuple):
    """This is what one layer remembers of some sequences. Its tensors are never changed in place.

    An attention layer has keys and values shaped (sequences, heads, positions, size). A recurrent layer has
    its convolution's last inputs and perhaps a state, which have a row for each sequence and no positions.
    """

    tensors: tuple[torch.Tensor, ...]
    is_recurrent: bool = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    def cut(self, rows: slice | list[int], positions: slice) -> "Layer":
        """Select rows and positions. A recurrent state stays as it is after the last position."""
        index = (rows,) if self.is_recurrent else (rows, slice(None), positions)
        return Layer(tuple(tensor[index] for tensor in self.tensors), self.is_recurrent)


def stack(parts: Sequence[Layer], width: int) -> Layer:
    """Stack one layer of several caches into a batch, with keys and values padded on the left to `width`."""
    is_recurrent = parts[0].is_recurrent

    def padded(tensor: torch.Tensor) -> torch.Tensor:
        if is_recurrent or tensor.shape[2] == width:
            return tensor
        return pad(tensor, (0, 0, width - tensor.shape[2], 0))

    alike = zip(*(part.tensors for part in parts), strict=True)
    return Layer(tuple(torch.cat([padded(tensor) for tensor in tensors]) for tensors in alike), is_recurrent)


def take_layers(cache: Any) -> Iterator[Layer]:
    """Remove a cache's layers one by one, so that building another cache from them does not need both."""
    while cache.layers:
        yield _to_layer(cache.layers.pop(0))


def view_layers(cache: Any) -> list[Layer]:
    """Return a cache's layers. Those that are recurrent are valid only until the model's next pass."""
    return [_to_layer(layer) for layer in cache.layers]


def to_cache(layers: Iterable[Layer]) -> Any:
    cache = DynamicCache()
    width = 0
    for index, (tensors, is_recurrent) in enumerate(layers):
        if is_recurrent:
            # These calls copy the tensors, which the model will update in place.
            cache.layers.append(cache_utils.LinearAttentionLayer())
            cache.update_conv_state(tensors[0], index)
            for state in tensors[1:]:
                cache.update_recurrent_state(state, index)
        else:
            # The model replaces keys and values and never changes them, so they need no copy.
            keys, values = tensors
            cache.update(keys[:, :, :0], values[:, :, :0], index)
            layer: Any = cache.layers[index]
            layer.keys, layer.values = keys, values
            width = keys.shape[2]
    for layer in cache.layers:
        # Later releases of transformers count a recurrent layer's tokens too.
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear.fill_(width)
    return cache


def _to_layer(layer: Any) -> Layer:
    if not hasattr(layer, "conv_states"):
        return Layer((layer.keys, layer.values))
    states = (layer.conv_states[0], layer.recurrent_states[0])
    return Layer(tuple(state for state in states if state is not None), is_recurrent=True)
