"""Runs a vision model over a sequence with images in it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rolltap.chat import ShownImage
from rolltap.processor import load_processor


def image_inputs(model: Any, ids: NDArray[np.int32], images: Sequence[ShownImage]) -> dict[str, torch.Tensor]:
    if not images:
        return {}
    tensors = load_processor(model.name_or_path).inputs(ids, images)
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in tensors.items()
    }


def shifts_positions(model: Any) -> bool:
    """Qwen-VL and its like give an image fewer positions than it has tokens."""
    return hasattr(model.base_model, "rope_deltas")


def take_shift(model: Any) -> int:
    """By how much the last pass's images moved later positions. The model would apply it to any sequence."""
    if not shifts_positions(model):
        return 0
    deltas, model.base_model.rope_deltas = model.base_model.rope_deltas, None
    return 0 if deltas is None else int(deltas.flatten()[0])
