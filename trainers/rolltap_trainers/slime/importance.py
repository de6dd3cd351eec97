"""Corrects slime's loss for the gap between the sampler and the trainer."""

from argparse import Namespace
from typing import Any

from rolltap_trainers.shim import CONSTRAINED

TIS_HOOK = "rolltap_trainers.slime.weigh_tokens"


def weigh_tokens(
    args: Namespace,
    *,
    pg_loss: Any,
    train_log_probs: list[Any],
    rollout_log_probs: list[Any],
    loss_masks: list[Any],
    **_: Any,
) -> tuple[Any, list[Any], dict[str, Any]]:
    """Apply truncated importance sampling. This is the `--custom-tis-function-path`.

    Unlike slime's own function, it gives the weight 1 to a token that was sampled under a constraint.
    """
    import torch

    recorded = torch.cat(rollout_log_probs)
    ratios = (torch.cat(train_log_probs).detach() - recorded).exp().masked_fill(recorded == CONSTRAINED, 1)
    weights = ratios.clamp(args.tis_clip_low, args.tis_clip)
    metrics = {"tis": ratios, "tis_clipfrac": (weights != ratios).float(), "tis_abs": (ratios - 1).abs()}
    return pg_loss * weights, loss_masks, metrics
