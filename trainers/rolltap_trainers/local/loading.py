"""Loads the model to train, with a new adapter or the one that it has."""

from functools import partial
from typing import Any

import torch
from peft import LoraConfig

from rolltap.config import DEFAULT_LORA_RANK
from rolltap.engines.embedded import models
from rolltap.engines.embedded.adapter import Adapter
from rolltap.engines.embedded.attention import choose_attention
from rolltap.errors import SetupError
from rolltap.train_config import Local, TrainConfig
from rolltap.utils.adapters import VISION_MODULES, is_adapter, merge_command, supported_config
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
    """Return the model, and the adapter in it unless the full weights are trained."""
    rank = lora_rank(config)
    # Small updates would be rounded away in 16 bits. PEFT keeps its own weights in float32.
    model = models.load_base(config.model, compute_dtype if rank else torch.float32)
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
    server = config.driver.server
    rank = lora_rank(config)
    lora = partial(LoraConfig, task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank)
    if not server.engine:
        return lora(target_modules="all-linear")
    has_vision = hasattr(models.load_config(config.model), "vision_config")
    # The towers' modules can have the same names as the language model's.
    towers = f"{VISION_MODULES}|.*audio.*" if has_vision else None
    return lora(target_modules=served_modules(config.model, server.engine_type), exclude_modules=towers)
