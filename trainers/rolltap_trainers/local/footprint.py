"""Estimates the bytes that a model takes on a GPU, from its config alone."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rolltap.engines.embedded import models
from rolltap.engines.embedded.attention import choose_attention

# One chunk of logits exists in several copies while its gradient is computed.
_LOGITS_BYTES = 450_000_000
RECURRENT_LAYERS = ("linear_attention", "mamba")


@dataclass(frozen=True)
class Shape:
    """Holds the sizes of a model that decide its memory. A width counts the values for one token."""

    parameters: int
    # The parameters of the embeddings and of the output layer.
    token_parameters: int
    # The parameters that a LoRA has for each unit of its rank. `read` takes it to be of all linear layers.
    lora_parameters: int
    layers: int
    recurrent_layers: int
    heads: int
    width: int
    query_width: int
    key_width: int
    # With experts, this covers those that one token goes through.
    mlp_width: int
    window: int | None
    # The values that a layer keeps for each pair of tokens: every head's score without a fused kernel, or
    # else a sliding window's mask.
    pair_values: int
    is_quantised: bool
    # The parameters of fused experts, and whether the LoRA changes them.
    expert_parameters: int = 0
    adapts_experts: bool = False

    @classmethod
    def read(cls, name: str) -> "Shape":
        """Build the model, or an adapter's base, on the meta device, which needs no weights."""
        model = models.load_empty(name)
        choose_attention(model, torch.bfloat16)
        return cls._of(model)

    @classmethod
    def _of(cls, model: Any) -> "Shape":
        config = model.config.get_text_config()
        # Some configs refuse to give a size that differs between layers as an attribute.
        values = config.to_dict()

        def size(*names: str) -> int:
            sizes = (values.get(config.attribute_map.get(name, name)) for name in names)
            return next((max(value) if isinstance(value, list) else value for value in sizes if value), 0)

        width, heads = size("hidden_size"), size("num_attention_heads") or 1
        head_width = size("head_dim") or width // heads
        mlp_width = size("intermediate_size", "ffn_dim") or 4 * width
        if experts := size("num_experts_per_tok"):
            # Each expert also gets a copy of the token, and returns one.
            mlp_width = experts * ((size("moe_intermediate_size") or mlp_width) + width // 2)
            mlp_width += size("shared_expert_intermediate_size", "shared_intermediate_size")
        is_eager = config._attn_implementation == "eager"
        head = model.get_output_embeddings()
        linear = [module for module in model.modules() if isinstance(module, torch.nn.Linear | Conv1D)]
        return cls(
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            token_parameters=sum(map(torch.numel, {model.get_input_embeddings().weight, head.weight})),
            lora_parameters=sum(sum(module.weight.shape) for module in linear if module is not head),
            layers=size("num_hidden_layers") or 1,
            recurrent_layers=sum(kind in RECURRENT_LAYERS for kind in values.get("layer_types") or ()),
            heads=heads,
            width=width,
            query_width=heads * head_width,
            key_width=(size("num_key_value_heads") or heads) * head_width,
            mlp_width=mlp_width,
            window=size("max_position_embeddings") or None,
            pair_values=size("num_attention_heads") if is_eager else int(size("sliding_window") > 0),
            is_quantised=hasattr(model.config, "quantization_config"),
            expert_parameters=sum(
                value.numel() for name, value in model.named_parameters() if ".experts." in name
            ),
        )

    def with_lora(self, lora_parameters: int) -> "Shape":
        """Return the shape, as `read` gave it, with a LoRA of this many parameters for each unit of rank."""
        # Only a LoRA of fused experts has more than one of all the linear layers.
        adapts_experts = bool(self.expert_parameters) and lora_parameters > self.lora_parameters
        return replace(self, lora_parameters=lora_parameters, adapts_experts=adapts_experts)

    @property
    def cache_bytes(self) -> int:
        """Return the size of one token's keys and values in an engine's 16-bit cache."""
        return 4 * self.key_width * max(self.layers - self.recurrent_layers, 1)


@dataclass(frozen=True)
class Footprint:
    """Counts the tensors that the learner has on each of its GPUs."""

    shape: Shape
    lora_rank: int
    gpus: int = 1
    # The bytes of a value in a pass: 2 for bfloat16, and 4 on a GPU that lacks it.
    value_bytes: int = 2
    has_reference: bool = False
    has_embedded_engine: bool = False
    # Whether each GPU holds the whole model and optimiser, and not a shard.
    replicates: bool = False

    @property
    def resting(self) -> int:
        """Return the bytes that stay between updates: the weights, their copies and Adam's two moments."""
        frozen_copy = self.shape.parameters * self.value_bytes
        # A LoRA's base is also its reference, and unless it is sharded the embedded engine shares it.
        sharded = 12 * self._trained + (frozen_copy if self.lora_rank or self.has_reference else 0)
        engine_has_copy = self.has_embedded_engine and (self._shards > 1 or not self.lora_rank)
        return sharded // self._shards + (frozen_copy if engine_has_copy else 0)

    def peak(self, tokens: int, *, checkpointing: bool) -> int:
        """Return the most bytes at any time in an update whose micro-batches have this many tokens."""
        gradients = 4 * self._trained // self._shards
        activations = self._activations(tokens, checkpointing) * self.value_bytes // 2
        return (
            self.resting
            + gradients
            + self._weights_in_use
            + self._merged_experts(checkpointing)
            + activations
        )

    def _merged_experts(self, checkpointing: bool) -> int:
        """Return the bytes of the copies in which PEFT adds a LoRA to fused experts, with a gradient."""
        if not (self.lora_rank and self.shape.adapts_experts):
            return 0
        layers = self.shape.layers
        return (
            ((1 if checkpointing else layers) + 1) * self.shape.expert_parameters // layers * self.value_bytes
        )

    @property
    def _shards(self) -> int:
        return 1 if self.replicates else self.gpus

    @property
    def _trained(self) -> int:
        return self.lora_rank * self.shape.lora_parameters if self.lora_rank else self.shape.parameters

    @property
    def _weights_in_use(self) -> int:
        """Return the bytes of the weights that a pass casts to 16 bits, or gathers from the other GPUs."""
        shape = self.shape
        if self._shards == 1:
            return 2 * self._trained
        layer = (shape.parameters - shape.token_parameters) // shape.layers
        # FSDP gathers the next layer while one runs. A gathered gradient is reduced in float32.
        return (shape.token_parameters + 2 * layer) * (self.value_bytes + (0 if self.lora_rank else 6))

    def _activations(self, tokens: int, checkpointing: bool) -> int:
        """Return the bytes of a 16-bit pass at the start of its backward half."""
        shape = self.shape
        attention_width = shape.query_width + shape.key_width
        # Each norm keeps its input in float32. The MLP keeps four tensors, and attention its three inputs
        # and its output.
        layer = 12 * shape.width + 8 * attention_width + 8 * shape.mlp_width
        layer_input = 2 * shape.width
        if not self.lora_rank:
            # Trained norms keep their outputs too, and autocast leaves the residual stream in float32.
            layer += 14 * shape.width + 4 * attention_width
            layer_input *= 2
        scores = 2 * shape.pair_values * tokens
        # Without its own kernel, a recurrent layer keeps float32 states for every chunk of a row.
        states = 110 * shape.width if shape.recurrent_layers else 0
        if checkpointing:
            kept = shape.layers * layer_input + layer + max(scores, states)
        else:
            kept = shape.layers * layer + shape.recurrent_layers * states
            kept += (shape.layers - shape.recurrent_layers) * scores
        # The gradients inside one layer are never alive beside the logits.
        gradients = tokens * (4 * shape.mlp_width + 2 * scores)
        return tokens * (kept + 6 * shape.width) + max(gradients, _LOGITS_BYTES)
