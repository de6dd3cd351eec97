"""Loads the model to train, with a new adapter or the one that it has."""

import math
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, load_peft_weights

from rolltap.config import DEFAULT_LORA_RANK
from rolltap.engines.embedded import models
from rolltap.engines.embedded.adapter import Adapter
from rolltap.engines.embedded.attention import choose_attention
from rolltap.errors import SetupError
from rolltap.train_config import Local, TrainConfig
from rolltap.utils.adapters import VISION_MODULES, is_adapter, merge_command, supported_config, weights_file
from rolltap_trainers.local.families import served_modules


def lora_rank(config: TrainConfig[Local]) -> int:
    """Return the rank to train, or 0 for the full weights. An existing adapter keeps its rank."""
    if not is_adapter(config.model):
        return DEFAULT_LORA_RANK if config.lora_rank is None else config.lora_rank
    adapter = supported_config(config.model)
    if config.lora_rank == 0:
        return 0
    merge = f"start from its merged weights: {merge_command(config.model)}"
    if adapter.peft_type != "LORA":
        raise SetupError(
            f"{config.model} is of type {adapter.peft_type}, and only a LoRA can be trained further. "
            f"Pass --lora-rank 0, or {merge}"
        )
    rank = adapter.r or LoraConfig.r
    if config.lora_rank not in (None, rank):
        raise SetupError(f"{config.model} has rank {rank}. Leave out --lora-rank, or {merge}")
    return rank


def load_model(config: TrainConfig[Local], compute_dtype: torch.dtype) -> tuple[Any, Adapter | None]:
    """Return the model, and the adapter in it unless the full weights are trained.

    Full weights may still be in the precision of their files.
    """
    rank = lora_rank(config)
    # The ranks must agree on any weight that the files lack.
    torch.manual_seed(config.seed)
    if rank or is_adapter(config.model):
        # A merge would be rounded in 16 bits. PEFT keeps its own weights in float32.
        model = models.load_base(config.model, compute_dtype if rank else torch.float32)
    else:
        model = models.load_mapped(config.model)
    choose_attention(model, compute_dtype)
    if is_adapter(config.model):
        adapter = Adapter.load(model, config.model, trainable=rank > 0)
        if rank:
            return model, adapter
        adapter.merge()
        model.requires_grad_()
    if not rank:
        return model, None
    torch.manual_seed(config.seed)
    return model, Adapter.create(model, new_lora(config))


def new_lora(config: TrainConfig[Local]) -> LoraConfig:
    """Return the settings of a new adapter, which changes only modules that the run's engine applies."""
    return _lora(config.model, lora_rank(config), served_by(config))


def served_by(config: TrainConfig[Local]) -> str | None:
    """Return the type of the run's servers, or None if it has none."""
    server = config.driver.server
    return server.engine_type if server.engine else None


def lora_parameters(model: str, engine_type: str | None) -> int:
    """Return the parameters that a run's adapter trains for each unit of its rank. No base weights load."""
    if is_adapter(model):
        adapter = supported_config(model)
        trained = ("lora_", *(adapter.modules_to_save or ()))
        weights = load_peft_weights(str(weights_file(model).parent), device="cpu")
        values = sum(value.numel() for name, value in weights.items() if any(map(name.count, trained)))
        return math.ceil(values / (adapter.r or LoraConfig.r))
    # Only PEFT knows what a name such as all-linear means for a model with experts.
    with torch.device("meta"):
        adapted = get_peft_model(models.load_empty(model), _lora(model, 1, engine_type))
    return sum(parameter.numel() for parameter in adapted.parameters() if parameter.requires_grad)


def _lora(model: str, rank: int, engine_type: str | None) -> LoraConfig:
    lora = partial(LoraConfig, task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank)
    if engine_type is None:
        return lora(target_modules="all-linear")
    has_vision = hasattr(models.load_config(model), "vision_config")
    # The towers' modules can have the same names as the language model's.
    towers = f"{VISION_MODULES}|.*audio.*" if has_vision else None
    return lora(target_modules=served_modules(model, engine_type), exclude_modules=towers)
