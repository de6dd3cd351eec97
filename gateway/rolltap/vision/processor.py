"""A vision model's processor: which tokens stand for an image, and which tensors go with them."""

import json
import threading
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rolltap.chat import ShownImage
from rolltap.errors import SetupError
from rolltap.utils.adapters import base_model
from rolltap.vision import image_files

# What processors return for each token, beside the IDs and the attention mask.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_loading = threading.Lock()


class Expansion(NamedTuple):
    """What takes the place of a template's marker."""

    text: str
    # From its first added token to its last. The white space around them merges with its neighbours.
    ids: list[int]


class Processor:
    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._added = set(inner.tokenizer.added_tokens_decoder)
        # A template writes one marker for an image. The model reads the pixels in place of the placeholders.
        self.marker = str(inner.image_token)
        self.marker_id: int = inner.tokenizer.convert_tokens_to_ids(self.marker)
        self.placeholder_id: int = getattr(inner, "image_token_id", None) or self.marker_id
        self.settings: str = json.dumps(json.loads(inner.to_json_string()))

    def expand(self, data: bytes) -> Expansion:
        ids = np.asarray(self._run([data], None)["input_ids"][0]).tolist()
        added = [at for at, token_id in enumerate(ids) if token_id in self._added]
        text = self._inner.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return Expansion(text, ids[added[0] : added[-1] + 1])

    def is_tiled(self, ids: NDArray[np.int32]) -> bool:
        """Whether an image's placeholders come in several runs."""
        places = np.flatnonzero(ids == self.placeholder_id)
        return bool(places[-1] - places[0] >= len(places))

    def stand_in(self, ids: NDArray[np.int32]) -> list[int]:
        """An image's tokens, for an engine that expands them itself: one placeholder, or else the marker."""
        if self.is_tiled(ids):
            return [self.marker_id]
        places = np.flatnonzero(ids == self.placeholder_id)
        return [*ids[: places[0] + 1].tolist(), *ids[places[-1] + 1 :].tolist()]

    def inputs(self, ids: NDArray[np.int32], images: Sequence[ShownImage]) -> dict[str, Any]:
        """A model's keywords beside `input_ids`, as torch tensors, for a batch of this one sequence."""
        tensors, places = self._tensors(ids, images)
        for name in tensors.keys() & _TOKEN_TYPES:
            types = tensors[name].new_zeros((1, len(ids)))
            for image, start in zip(images, places, strict=True):
                types[0, image.start : image.end] = tensors[name][0, start : start + image.end - image.start]
            tensors[name] = types
        return tensors

    def pixels(self, ids: NDArray[np.int32], images: Sequence[ShownImage]) -> dict[str, Any]:
        """Those of `inputs` that do not go token by token."""
        return {key: value for key, value in self._tensors(ids, images)[0].items() if key not in _TOKEN_TYPES}

    def _tensors(
        self, ids: NDArray[np.int32], images: Sequence[ShownImage]
    ) -> tuple[dict[str, Any], list[int]]:
        """The processor's output for the images alone, and where each is in it."""
        tensors = dict(self._run([image.data for image in images], "pt"))
        own = tensors.pop("input_ids")[0].numpy()
        tensors.pop("attention_mask", None)
        places = find_in_order(own, [ids[image.start : image.end].tolist() for image in images])
        if places is None or (own == self.placeholder_id).sum() != (ids == self.placeholder_id).sum():
            raise SetupError(
                "This model's processor gives these images other tokens than they were sampled with. "
                "Use the settings in the rows' `processor` column."
            )
        return tensors, places

    def _run(self, images: list[bytes], tensors: str | None) -> Any:
        output = self._inner(
            text=[self.marker * len(images)],
            images=[list(map(image_files.decode, images))],
            add_special_tokens=False,
            return_tensors=tensors,
        )
        if "cross_attention_mask" in output:
            raise ValueError("a model that reads images by cross-attention is not supported")
        return output


def find_in_order(ids: NDArray[np.int32], parts: list[list[int]]) -> list[int] | None:
    """Where each part starts, after the one before it. None if one is missing."""
    starts = []
    end = 0
    for part in parts:
        candidates = np.flatnonzero(ids[end:] == part[0]) + end
        start = next((int(at) for at in candidates if np.array_equal(ids[at : at + len(part)], part)), None)
        if start is None:
            return None
        starts.append(start)
        end = start + len(part)
    return starts


def copy_processor(model: str, folder: Path) -> None:
    """The files as they are. Saving a processor that was loaded without its video part would lose that."""
    from transformers.utils import cached_file

    for name in ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"):
        try:
            source = cached_file(base_model(model), name)
        except OSError:
            continue
        (folder / name).write_bytes(Path(str(source)).read_bytes())


def load_processor(model: str) -> Processor:
    """Takes seconds the first time. The message of its SetupError reads as a reason."""
    with _loading:
        processor = _load(base_model(model))
    if processor is None:
        raise SetupError(f"{model} takes text only: it has no image processor")
    return processor


@cache
def _load(model: str) -> Processor | None:
    from transformers import AutoProcessor

    try:
        try:
            inner = AutoProcessor.from_pretrained(model, trust_remote_code=False)
        except ImportError:
            inner = _without_video(model)
    except (ImportError, OSError, ValueError, TypeError, KeyError) as error:
        reason = str(error).strip().partition("\n")[0][:200]
        raise SetupError(
            f"the processor of {model} cannot be loaded ({reason}). It needs its preprocessor_config.json, "
            "and for some models `pip install torch torchvision` beside the gateway"
        ) from None
    if not hasattr(inner, "image_processor"):
        return None
    if not getattr(inner, "image_token", None):
        raise SetupError(f"the processor of {model} does not name the token that stands for an image")
    return Processor(inner)


def _without_video(model: str) -> Any:
    """Video processors all need torchvision, while most image processors can do with Pillow."""
    from transformers import PROCESSOR_MAPPING, AutoConfig

    whole = PROCESSOR_MAPPING[type(AutoConfig.from_pretrained(model, trust_remote_code=False))]
    parts = [name for name in whole.get_attributes() if name != "video_processor"]
    kind: Any = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda cls: parts)})
    return kind.from_pretrained(model, trust_remote_code=False)


def image_inputs(model: Any, ids: NDArray[np.int32], images: Sequence[ShownImage]) -> dict[str, Any]:
    """The tensors that a forward pass needs beside these IDs, on the model's device."""
    if not images:
        return {}
    tensors = load_processor(model.name_or_path).inputs(ids, images)
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        for name, value in tensors.items()
    }


def uses_rope_delta(model: Any) -> bool:
    """Qwen-VL and its like give an image fewer positions than it has tokens."""
    return hasattr(model.base_model, "rope_deltas")


def pop_rope_delta(model: Any) -> int:
    """By how much the last pass's images moved later positions. The model would apply it to any sequence."""
    if not uses_rope_delta(model):
        return 0
    deltas, model.base_model.rope_deltas = model.base_model.rope_deltas, None
    return 0 if deltas is None else int(deltas.flatten()[0])
