"""Works out which of a model's modules a server can adapt, and refuses one that it would serve wrongly."""

from collections import defaultdict
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rolltap.config import GatewayConfig
from rolltap.engines.embedded import models
from rolltap.engines.servable import adapted_modules
from rolltap.errors import SetupError
from rolltap.utils.adapters import base_model, is_adapter, merge_command

# SGLang fuses the modules of each group into one, so it takes all of a group or none.
_ATTENTION_INPUTS = (("q_proj", "k_proj", "v_proj"), ("qkv_proj",))
_MLP = (("gate_proj", "up_proj"), ("gate_up_proj",), ("down_proj",))
_SGLANG_GROUPS = {"self_attn": (*_ATTENTION_INPUTS, ("o_proj",)), "mlp": _MLP}
# SGLang runs these types with its code for Llama, which has no sliding window.
_WINDOW_IGNORED = ("mistral", "ministral", "phi3")

# This maps a module's own name, such as q_proj, to each module of that name by its path.
_Linears = dict[str, dict[str, torch.nn.Linear | Conv1D]]


def served_modules(model: str, engine_type: str) -> list[str]:
    """Return the names of the modules whose LoRA the server applies. PEFT and the server both get this list.

    The model's weights are not read. An adapter that has any other module is refused.
    """
    linears = _linears_outside_experts(models.load_empty(model).get_decoder())
    served = list(linears) if engine_type == "vllm" else _served_by_sglang(linears)
    if not served:
        raise SetupError(
            f"The server cannot apply a LoRA to the attention layers of {base_model(model)}. "
            "Leave out --engine, or train the full weights on SGLang with --lora-rank 0."
        )
    if is_adapter(model) and (unserved := adapted_modules(model) - set(served)):
        raise SetupError(
            f"The adapter {model} changes {', '.join(sorted(unserved))}, and a server is sent only "
            f"{', '.join(served)}. Leave out --engine, or give the merged model to the server and to "
            f"--model: {merge_command(model)}"
        )
    return served


def check_family(server: GatewayConfig, lora_rank: int) -> None:
    """Refuse a model that the server would not sample as it is trained. Rank 0 stands for whole weights."""
    config = models.load_config(server.model)
    name = base_model(server.model)
    if lora_rank:
        served_modules(server.model, server.engine_type)
    elif getattr(config, "quantization_config", None):
        raise SetupError(
            f"{name} is quantised, so a server that holds it cannot take trained weights in their place. "
            "Give an unquantised copy to the server and to --model, or train a LoRA."
        )
    text = config.get_text_config()
    if server.engine_type == "sglang" and text.model_type in _WINDOW_IGNORED:
        window = text.sliding_window
        if window and window < (server.max_context or text.max_position_embeddings):
            raise SetupError(
                f"SGLang ignores the sliding window of {name}, so after {window} tokens it would sample "
                f"another model than the one that is trained. Pass --max-context {window}."
            )


def _linears_outside_experts(decoder: Any) -> _Linears:
    """Return the language model's linear modules, less the MLPs and routers of a mixture of experts.

    PEFT and SGLang both take an MLP's names to mean the experts too, and lay those out differently.
    """
    modules = dict(decoder.named_modules())
    mixtures = tuple(f"{path}." for path, module in modules.items() if hasattr(module, "experts"))
    left_out = {name for group in _MLP for name in group} if mixtures else set()
    linears: _Linears = defaultdict(dict)
    for path, module in modules.items():
        name = path.rpartition(".")[2]
        is_linear = isinstance(module, torch.nn.Linear | Conv1D)
        if is_linear and not path.startswith(mixtures) and name not in left_out:
            linears[name][path] = module
    return dict(linears)


def _served_by_sglang(linears: _Linears) -> list[str]:
    """Return the modules that SGLang adapts, or none if those lack the attention's inputs."""

    def is_served(block: str, name: str) -> bool:
        modules = linears.get(name, {})
        # SGLang sizes every layer's adapter alike.
        shapes = {module.weight.shape for module in modules.values()}
        return len(shapes) == 1 and all(path.endswith(f".{block}.{name}") for path in modules)

    groups = [
        group
        for block, candidates in _SGLANG_GROUPS.items()
        for group in candidates
        if all(is_served(block, name) for name in group)
    ]
    if set(groups).isdisjoint(_ATTENTION_INPUTS):
        return []
    return [name for group in groups for name in group]
