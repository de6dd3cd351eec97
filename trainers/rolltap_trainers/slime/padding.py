"""Pads a batch, because slime can split micro-batches to fill its data-parallel ranks but never adds one."""

import copy
from argparse import Namespace
from typing import Any

import numpy as np

from rolltap_trainers.shim import masked_routing


def batch_multiple(args: Namespace) -> int:
    """A step whose number of samples is a multiple of this can always be scheduled."""
    pipeline = args.pipeline_model_parallel_size
    ranks_a_replica = args.tensor_model_parallel_size * pipeline * args.context_parallel_size
    multiple: int = args.actor_num_nodes * args.actor_num_gpus_per_node // ranks_a_replica
    if (args.virtual_pipeline_model_parallel_size or 1) > 1:
        multiple *= args.microbatch_group_size_per_vp_stage or pipeline
    return multiple if args.use_dynamic_batch_size else multiple * int(args.micro_batch_size)


def padding(args: Namespace, samples: list[Any]) -> list[Any]:
    """Masked samples for each optimiser step.

    Each joins a rollout of its step, so the number of rollouts and their token counts, which are the loss's
    denominators, stay as they are.
    """
    rollouts: dict[int, list[Any]] = {}
    for sample in samples:
        rollouts.setdefault(sample.rollout_id, []).append(sample)
    ordered, added = list(rollouts.values()), []
    for start in range(0, len(ordered), args.global_batch_size):
        step = ordered[start : start + args.global_batch_size]
        missing = -sum(map(len, step)) % batch_multiple(args)
        added += [_masked(args, step[number % len(step)][0]) for number in range(missing)]
    return added


def _masked(args: Namespace, sibling: Any) -> Any:
    sample = copy.copy(sibling)
    sample.tokens = [0, 0]
    sample.response = ""
    sample.response_length = 1
    sample.loss_mask = [0]
    sample.rollout_log_probs = [0.0]
    sample.remove_sample = True
    sample.weight_versions = []
    sample.multimodal_train_inputs = None
    if sibling.teacher_log_probs is not None:
        sample.teacher_log_probs = [0.0]
    if sibling.rollout_routed_experts is not None:
        sample.rollout_routed_experts = masked_routing(args.num_layers, args.moe_router_topk).astype(np.int32)
    return sample
