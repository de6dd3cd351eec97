"""Attends over a prefix tree, so that each token sees the earlier tokens of its own row and no others."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward

from rolltap_trainers.local.footprint import RECURRENT_LAYERS
from rolltap_trainers.local.prefixes import PrefixTree

# In these language models, only attention mixes tokens, and each layer passes on its window, cap and sinks.
# A comparison on short rows could not show that of another model, whose windows may be long.
MODEL_TYPES = (
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "gpt_oss",
    "granite",
    "granitemoe",
    "granitemoehybrid",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "olmo3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_vl_moe_text",
    "qwen3_vl_text",
    "smollm3",
)
_IMPLEMENTATION = "rolltap_prefix_tree"
# A mask, or a tensor of attention scores, has at most about this many entries.
_SCORES_AT_ONCE = 1 << 25


def can_share_prefixes(model: Any) -> bool:
    config = model.config.get_text_config()
    # Granite 4 has one type for its models with and without recurrent layers.
    is_recurrent = any(kind in RECURRENT_LAYERS for kind in getattr(config, "layer_types", None) or ())
    return config.model_type in MODEL_TYPES and not is_recurrent


@contextmanager
def attending_over(tree: PrefixTree | None, model: Any) -> Iterator[None]:
    """Make the model take `prefix_tree` as an argument, unless there is no tree.

    Checkpointed layers run again in the backward pass, so that pass must be made in this context too.
    """
    config = model.config.get_text_config()
    usual = config._attn_implementation
    if tree is not None:
        config._attn_implementation = _IMPLEMENTATION
    try:
        yield
    finally:
        if tree is not None:
            config._attn_implementation = usual


@dataclass(frozen=True)
class _Layer:
    """Computes one layer's attention for one branch. Tensors are shaped (1, heads, tokens, head size)."""

    module: torch.nn.Module
    scaling: float
    window: int | None
    cap: float | None
    sinks: torch.Tensor | None

    @property
    def needs_scores(self) -> bool:
        """Say whether the scores must be computed here, since torch's kernels have no cap and no sinks."""
        return self.cap is not None or self.sinks is not None

    def attend(
        self, query: torch.Tensor, keys: list[torch.Tensor], values: list[torch.Tensor]
    ) -> Iterator[torch.Tensor]:
        """Yield the branch's output in parts. The keys and values are its context's, and then its own."""
        total = sum(key.shape[2] for key in keys)
        shared = total - query.shape[2]
        if not self.needs_scores and total <= (self.window or total) and 2 * shared <= total:
            # The fastest kernels take no mask. Blank queries for the context waste a quarter at most.
            padded = torch.nn.functional.pad(query, (0, 0, shared, 0))
            yield self._fused(padded, torch.cat(keys, 2), torch.cat(values, 2), None)[:, shared:]
            return
        size = max(_SCORES_AT_ONCE // (total * (query.shape[1] if self.needs_scores else 1)), 1)
        for index, block in enumerate(query.split(size, 2)):
            # Otherwise each branch would keep a mask and a copy of the context for the backward pass.
            start = shared + index * size
            yield checkpoint(
                self._masked, block, keys, values, start, use_reentrant=False, preserve_rng_state=False
            )

    def _masked(
        self, query: torch.Tensor, keys: list[torch.Tensor], values: list[torch.Tensor], start: int
    ) -> torch.Tensor:
        """Attend for the queries whose positions begin at `start`."""
        end = start + query.shape[2]
        window = self.window or end
        first = max(start - window + 1, 0)
        key, value = (torch.cat(parts, 2)[:, :, first:end] for parts in (keys, values))
        mask = torch.ones(end - start, end - first, dtype=torch.bool, device=query.device)
        mask = mask.tril(start - first).triu(start - first - window + 1)[None, None]
        return (self._scored if self.needs_scores else self._fused)(query, key, value, mask)

    def _fused(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
    ) -> torch.Tensor:
        output: torch.Tensor
        output, _ = sdpa_attention_forward(self.module, query, key, value, mask, scaling=self.scaling)
        return output

    def _scored(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor
    ) -> torch.Tensor:
        key, value = (repeat_kv(tensor, query.shape[1] // tensor.shape[1]) for tensor in (key, value))
        scores = (query @ key.mT).float() * self.scaling
        if self.cap is not None:
            scores = (scores / self.cap).tanh() * self.cap
        scores = scores.masked_fill(~mask, -torch.inf)
        if self.sinks is not None:
            # A sink takes a share of the attention, and has no value.
            sinks = self.sinks.float()[None, :, None, None].expand(-1, -1, query.shape[2], -1)
            scores = torch.cat([scores, sinks], -1)
        weights = scores.softmax(-1)[..., : key.shape[2]]
        return (weights.to(value.dtype) @ value).transpose(1, 2)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    _mask: None,
    *,
    prefix_tree: PrefixTree,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: object,
) -> tuple[torch.Tensor, None]:
    """Return the attention's output, shaped (1, tokens, heads, head size), as transformers asks of it."""
    layer = _Layer(module, scaling, sliding_window, softcap, s_aux)
    lengths = [branch.length for branch in prefix_tree.branches]
    queries, keys, values = (tensor.split(lengths, 2) for tensor in (query, key, value))
    outputs: list[torch.Tensor] = []
    for index, branch in enumerate(prefix_tree.branches):
        path = (*branch.context, (index, branch.length))
        outputs += layer.attend(
            queries[index],
            [keys[part][:, :, :count] for part, count in path],
            [values[part][:, :, :count] for part, count in path],
        )
    return torch.cat(outputs, 1), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
