"""This module loads a model and any adapter with transformers, and writes whole models."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from rolltap.engines.embedded.attention import choose_attention
from rolltap.errors import SetupError
from rolltap.templates.loading import TEMPLATE_DEFAULTS_KEY, transformers_tokenizer
from rolltap.utils.adapters import base_model, is_adapter, supported_config
from rolltap.utils.json import Json
from rolltap.utils.text import read_text
from rolltap.vision.processor import copy_processor

# A merged model keeps its base's precision if rounding errs by at most this share of each weight's change.
_MOST_ROUNDING = 0.1


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_dtype() -> torch.dtype:
    """Return the precision that a forward pass runs in."""
    has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def load_model(name: str) -> Any:
    """Load a model for sampling: on a GPU in its saved precision, or else on the CPU in float32."""
    model = load_base(name, "auto" if torch.cuda.is_available() else torch.float32)
    choose_attention(model, model.dtype)
    if is_adapter(name):
        # PEFT is slow to import, and only an adapter needs it.
        from rolltap.engines.embedded.adapter import Adapter

        # The adapter stays unmerged, since merging in 16 bits would round much of it away.
        Adapter.load(model, name)
    return model.to(device())


def load_base(name: str, dtype: torch.dtype | str) -> Any:
    """Load a model on the CPU. For an adapter, load the model that it was trained on."""
    model_class = _model_class(load_config(name))
    with _reading_base(name) as (base, revision):
        return model_class.from_pretrained(base, revision=revision, dtype=dtype, trust_remote_code=False)


def load_mapped(name: str) -> Any:
    """Load a float32 model on the CPU, but leave each weight in the precision that it was saved in.

    The weights are then mapped from their files and take no RAM, except those that transformers rearranges.
    """
    if hasattr(load_config(name), "quantization_config"):
        return load_base(name, torch.float32)
    empty = load_empty(name)
    model_class: Any = type(empty)
    # dtype="auto" would round the buffers, and any weight that is saved wider than the config says.
    # A release of transformers that ignores this plan gives the same values in float32.
    members = {"_get_dtype_plan": lambda *_: {"*": None}, "__module__": model_class.__module__}
    mapping_class: Any = type(model_class.__name__, (model_class,), members)
    with _reading_base(name) as (base, revision):
        model = mapping_class.from_pretrained(
            base, revision=revision, config=empty.config, dtype=torch.float32
        )
    model.__class__ = model_class
    for buffer in model.buffers():
        buffer.data = buffer.to(torch.float32 if buffer.is_floating_point() else buffer.dtype, copy=True)
    return model


def load_config(name: str) -> Any:
    """Load the config of a model, or of an adapter's base."""
    with _reading_base(name) as (base, revision):
        return AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=False)


def load_empty(name: str) -> Any:
    """Build the modules that `load_base` would, with weights that have a shape and take no memory."""
    config = load_config(name)
    with _reading_base(name), torch.device("meta"):
        return _model_class(config).from_config(config, trust_remote_code=False)


def _model_class(config: Any) -> Any:
    has_vision = hasattr(config, "vision_config") and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if has_vision else AutoModelForCausalLM


@contextmanager
def _reading_base(name: str) -> Iterator[tuple[str, str | None]]:
    """Yield the base model's name and revision, and turn a failure to read it into an error for the user."""
    revision = supported_config(name).revision if is_adapter(name) else None
    name = base_model(name)
    if Path(name).exists():
        # An adapter that is trained on this model records the name, so it must work from any folder.
        name = str(Path(name).absolute())
    try:
        yield name, revision
    except (OSError, ValueError, ImportError) as error:
        # A quantised model asks for its own package with an ImportError.
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"Cannot load the weights of {name!r}. ({reason})") from None


def save_preprocessing(
    name: str, model: Any, output: Path, chat_template: str | None = None, defaults: Json | None = None
) -> None:
    """Write the tokenizer and any processor of `name`, so that `output` needs nothing else."""
    tokenizer = transformers_tokenizer(name)
    if chat_template:
        tokenizer.chat_template = read_text(Path(chat_template))
    if defaults is not None:
        tokenizer.init_kwargs[TEMPLATE_DEFAULTS_KEY] = defaults
    tokenizer.save_pretrained(output)
    if hasattr(model.config, "vision_config"):
        copy_processor(name, output)


def save_in_parts(
    model: Any, parts: Iterator[dict[str, torch.Tensor]], count: int, output: Path, dtype: torch.dtype
) -> None:
    """Write a model whose weights come in `count` parts of this `dtype`, and hold only one at a time."""
    saved_names = model.state_dict().keys()
    buffers = {name: value for name, value in model.named_buffers() if name in saved_names}
    index = output / SAFE_WEIGHTS_INDEX_NAME
    index.unlink(missing_ok=True)
    drafts = [output / f"draft-{number}" for number in range(count)]
    for draft in drafts:
        # This gives the weights the names and shapes of the original files, and removes any earlier shards.
        model.save_pretrained(output, state_dict=buffers | next(parts), max_shard_size="1000GB")
        buffers = {}
        if count > 1:
            (output / SAFE_WEIGHTS_NAME).replace(draft)
    if count > 1:
        files: dict[str, str] = {}
        size = sum(draft.stat().st_size for draft in drafts)
        for number, draft in enumerate(drafts, 1):
            shard = draft.replace(output / f"model-{number:05d}-of-{count:05d}.safetensors")
            with safe_open(shard, "pt") as file:
                files |= dict.fromkeys(file.keys(), shard.name)
        contents = {"metadata": {"total_size": size}, "weight_map": files}
        index.write_text(json.dumps(contents, indent=2), encoding="utf-8")
    # transformers has recorded the precision that the model has in memory.
    config = copy.deepcopy(model.config)
    for section in filter(None, (config, *(getattr(config, key) for key in config.sub_configs))):
        section.dtype = dtype
    config.save_pretrained(output)


def save_merged(adapter: str, output: Path, *, float32: bool | None = None) -> bool:
    """Write a whole model that has the adapter's change in its weights.

    Unless `float32` decides, widen it if the base's precision would blur the change, and say if it was.
    """
    from rolltap.engines.embedded.adapter import Adapter

    model = load_base(adapter, "auto")
    if getattr(model, "is_quantized", False):
        raise SetupError(
            f"Cannot merge into {base_model(adapter)}, which is quantised. Name the unquantised model as "
            f"base_model_name_or_path in {Path(adapter, 'adapter_config.json')}."
        )
    dtype = model.dtype
    # Widening makes new tensors, so these keep the base's values.
    base = model.state_dict() if float32 is None and dtype != torch.float32 else {}
    Adapter.load(model.float(), adapter).merge()
    merged = model.state_dict()
    is_widened = any(_rounding_blurs(base[name], merged[name]) for name in base.keys() & merged.keys())
    del base, merged
    model.to(torch.float32 if float32 or is_widened else dtype).save_pretrained(output)
    save_preprocessing(adapter, model, output)
    return is_widened


def _rounding_blurs(base: torch.Tensor, merged: torch.Tensor) -> bool:
    """Say whether the base's precision would lose a notable share of what merging changed in a weight."""
    if not base.is_floating_point():
        return False
    if base.shape != merged.shape:
        # The adapter has resized the embeddings.
        shared = tuple(map(slice, map(min, base.shape, merged.shape)))
        base, merged = base[shared], merged[shared]
    return bool((merged - merged.to(base.dtype)).norm() > _MOST_ROUNDING * (merged - base).norm())
