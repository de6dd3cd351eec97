"""Loads a model's weights with transformers, and a LoRA adapter's with PEFT."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from rolltap.errors import SetupError
from rolltap.templates.loading import transformers_tokenizer
from rolltap.utils.adapters import base_model, is_adapter
from rolltap.vision.processor import copy_processor


def device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def compute_dtype() -> torch.dtype:
    """What a forward pass runs in."""
    has_bfloat16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 else torch.float32


def load_model(name: str) -> Any:
    """For sampling: on CUDA in its saved precision if there is a GPU, else on the CPU in float32."""
    model = load_base(name, "auto" if torch.cuda.is_available() else torch.float32)
    if is_adapter(name):
        # It stays unmerged, since 16 bits would round much of it away.
        load_adapter(model, name)
    return model.to(device())


def load_base(name: str, dtype: torch.dtype | str) -> Any:
    """On the CPU. For an adapter, it is the model that the adapter was trained on."""
    name = base_model(name)
    if Path(name).exists():
        # An adapter that is saved from it records this name.
        name = str(Path(name).absolute())
    with _loading(name):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        has_vision = hasattr(config, "vision_config") and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        kind = AutoModelForImageTextToText if has_vision else AutoModelForCausalLM
        return kind.from_pretrained(name, dtype=dtype, trust_remote_code=False)


def load_adapter(model: Any, folder: str, *, trainable: bool = False) -> Any:
    """Adds the adapter to the model in place, and returns PEFT's wrapper."""
    from peft import PeftModel

    with _loading(folder):
        return PeftModel.from_pretrained(model, folder, is_trainable=trainable)


def save_preprocessing(name: str, model: Any, output: Path, chat_template: str | None = None) -> None:
    """Write the tokenizer and any processor of `name`, so that `output` needs nothing else."""
    tokenizer = transformers_tokenizer(name)
    if chat_template:
        tokenizer.chat_template = Path(chat_template).read_text("utf-8-sig")
    tokenizer.save_pretrained(output)
    if hasattr(model.config, "vision_config"):
        copy_processor(name, output)


def save_merged(adapter: str, output: Path, *, float32: bool) -> None:
    """Write a whole model that has the adapter's change in its weights."""
    base = load_base(adapter, "auto")
    dtype = torch.float32 if float32 else base.dtype
    merged = load_adapter(base.float(), adapter).merge_and_unload()
    merged.to(dtype).save_pretrained(output)
    save_preprocessing(adapter, merged, output)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise SetupError(f"Cannot load the weights of {name!r}. ({reason})") from None
