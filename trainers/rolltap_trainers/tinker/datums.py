"""Rows as Tinker's datums."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tinker
from numpy.typing import NDArray

from rolltap.chat import ShownImage
from rolltap.pictures import plain_format
from rolltap_trainers.rows import Row


def model_input(ids: NDArray[np.int32], images: Sequence[ShownImage]) -> Any:
    """Tinker expands each image itself, and fails the request unless that gives `expected_tokens`."""
    chunks: list[Any] = []
    start = 0
    for image in images:
        chunks += [
            tinker.types.EncodedTextChunk(tokens=ids[start : image.start].tolist()),
            tinker.types.ImageChunk(
                data=image.data, format=plain_format(image.data), expected_tokens=image.end - image.start
            ),
        ]
        start = image.end
    chunks.append(tinker.types.EncodedTextChunk(tokens=ids[start:].tolist()))
    return tinker.ModelInput(chunks=[chunk for chunk in chunks if chunk.length])


def datum(row: Row, *, row_mean: bool = False) -> Any:
    """Position i predicts token i + 1, so every array loses its first entry, and the input its last.

    Hosted Tinker sums the tokens' losses. SkyRL's server can divide a row's by the sum of its `weights`:
    with `row_mean` they sum to 1, so that the division changes nothing.
    """
    mask = row.loss_mask[1:].astype(np.float32)
    inputs = {
        "target_tokens": row.token_ids[1:].astype(np.int64),
        "logprobs": row.logprobs[1:],
        "advantages": mask * np.float32(row.advantage * row.weight * (row.trained_tokens if row_mean else 1)),
    }
    if row_mean:
        inputs["weights"] = mask / np.float32(row.trained_tokens)
    return tinker.Datum(
        model_input=model_input(row.token_ids[:-1], row.shown_images()),
        loss_fn_inputs={name: tinker.TensorData.from_numpy(values) for name, values in inputs.items()},
    )
