"""Turns rollouts into slime's samples and their rewards into advantages, and pads slime's batches."""

import asyncio
import copy
import logging
import pkgutil
from argparse import Namespace
from functools import cache
from itertools import compress
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from rolltap.errors import SetupError
from rolltap.rollouts.attempts import RolloutSummary, lowest_reward
from rolltap.sessions.records import MAIN_LABEL, Reward, Status
from rolltap.tasks.task import Task
from rolltap.vision.processor import load_processor
from rolltap_trainers.groups import Rollout, groups_of
from rolltap_trainers.rows import Row
from rolltap_trainers.selection import Objective, weigh
from rolltap_trainers.shim import (
    CONSTRAINED,
    RolloutResult,
    Shim,
    TrainerRow,
    expert_array,
    masked_routing,
    rollouts_from,
    task_of,
)
from rolltap_trainers.slime.config import estimator_of, read_config
from rolltap_trainers.slime.importance import TIS_HOOK

logger = logging.getLogger("rolltap")

_ABORT_POLL_SECONDS = 0.05
_EVAL_HOOK = f"{__name__}.drop_exclusions"

_shims: dict[str, Shim] = {}


class _Samples(list[Any]):
    """Holds a rollout's samples, with the `index` by which slime's fully asynchronous loop sorts results."""

    def __init__(self, samples: list[Any]) -> None:
        super().__init__(samples)
        self.index = samples[0].index  # type: ignore[method-assign]


async def generate(
    args: Namespace, sample: Any, sampling_params: dict[str, Any], evaluation: bool = False
) -> list[Any]:
    """Run one rollout, and return a sample for each row. This is the `--custom-generate-function-path`."""
    from slime.rollout import sample_hooks
    from slime.rollout.sglang_rollout import GenerateState

    state = GenerateState(args)
    if evaluation and args.custom_eval_rollout_log_function_path != _EVAL_HOOK:
        args.rolltap_next_eval_hook = args.custom_eval_rollout_log_function_path
        args.custom_eval_rollout_log_function_path = _EVAL_HOOK
    task = _task(args, sample)
    step = getattr(sample_hooks, "_current_rollout_id", None)
    group = f"{step}/{task.id}" if evaluation else sample.group_index
    index = 0 if evaluation else sample.index % args.n_samples_per_prompt
    running = asyncio.ensure_future(
        _shim(args).run_rollout(
            task, group, index, training=not evaluation, step=step, sampling=sampling_params
        )
    )
    try:
        # Once its batch is full, slime aborts its engines' requests and waits for every hook to return.
        # The gateway would resume those requests, so the rollout has to be cancelled.
        while not (running.done() or state.aborted):
            await asyncio.wait([running], timeout=_ABORT_POLL_SECONDS)
    finally:
        was_cancelled = running.cancel()
    if was_cancelled:
        sample.status = sample.Status.ABORTED
        return _Samples([sample])
    result = running.result()
    # slime's evaluation takes the mean over samples, so there each rollout gets only one.
    rows = result.rows_or_placeholder()[: 1 if evaluation else None]
    samples = [_sample(args, sample, result, row, state.tokenizer) for row in rows]
    for row_sample, row in zip(samples, rows, strict=True):
        if row.images and not evaluation:
            row_sample.multimodal_train_inputs = await asyncio.to_thread(_pixels, args, row)
    return _Samples(samples)


def normalize_rewards(args: Namespace, samples: list[Any]) -> tuple[list[float], list[float]]:
    """Return each sample's reward and its advantage. This is the `--custom-reward-post-process-path`.

    It also appends padding to `samples`: this is the one hook that every slime loop gives its whole batch.
    """
    _lower_failures(args, samples)
    keep_uniform = getattr(args, "rolltap_keep_uniform", None)
    # The shim has left out the labels that are not trained.
    objective = Objective(estimator_of(args), keep_uniform=keep_uniform is not False, untrained_labels=())
    rows = weigh(_rollouts(samples), objective)
    advantages = np.array([row.advantage for row in rows])
    if keep_uniform is not None:
        for sample, row in zip(samples, rows, strict=True):
            sample.remove_sample = not row.weight
        # slime's loss is a mean over all rollouts. This makes it a mean over the trained rollouts.
        trained = {sample.rollout_id for sample in samples if not sample.remove_sample}
        advantages *= len({sample.rollout_id for sample in samples}) / max(len(trained), 1)
    padding = _padding(args, samples)
    samples += padding
    return [float(sample.reward) for sample in samples], advantages.tolist() + [0.0] * len(padding)


def drop_exclusions(rollout_id: int, args: Namespace, data: dict[str, Any], metrics: Any) -> bool:
    """Take excluded rollouts out of slime's evaluation before the mean. `generate` installs this hook."""
    for name, columns in list(data.items()):
        is_scored = [sample.status.value != "aborted" for sample in columns["samples"]]
        data[name] = {column: list(compress(values, is_scored)) for column, values in columns.items()}
        if not any(is_scored):
            del data[name]
    if not (next_hook := getattr(args, "rolltap_next_eval_hook", None)):
        return False
    return bool(pkgutil.resolve_name(next_hook)(rollout_id, args, data, metrics))


def keep_group(args: Namespace, samples: list[list[Any]], **_: Any) -> bool:
    """Say whether a group's rewards differ. This is the `--dynamic-sampling-filter-path`."""
    group = [sample for rollout in samples for sample in rollout]
    _lower_failures(args, group)
    rows = weigh(_rollouts(group), Objective(untrained_labels=()))
    return any(row.advantage for row in rows)


def _shim(args: Namespace) -> Shim:
    from slime.utils.http_utils import get_host_info

    router = f"http://{args.sglang_router_ip}:{args.sglang_router_port}"
    if router not in _shims:
        config = read_config(args)
        # The router may not report a window.
        window = (
            config.server.max_context
            or args.rollout_max_context_len
            or getattr(args, "sglang_context_length", None)
        )
        settings = {"max_context": window, "routed_experts": args.use_rollout_routing_replay}
        _shims[router] = Shim(config, args.hf_checkpoint, router, lambda: get_host_info()[1], **settings)
    return _shims[router]


def _task(args: Namespace, sample: Any) -> Task:
    metadata = sample.metadata or {}
    if "payload" not in metadata and args.apply_chat_template:
        raise SetupError("Leave out slime's --apply-chat-template: the gateway applies it.")
    if "payload" not in metadata and any((sample.multimodal_inputs or {}).values()):
        raise SetupError("Leave out slime's --multimodal-keys: give a task's images in `metadata.payload`.")
    return task_of(metadata.get("payload"), sample.prompt, sample.label, metadata.get("task_id"))


def _sample(args: Namespace, request: Any, result: RolloutResult, row: Row, tokenizer: Any) -> Any:
    """Return a copy of the sample that slime asked to have generated, filled in from one row."""
    rollout = result.rollout
    start = row.prompt_length
    sample = copy.copy(request)
    sample.rollout_id = request.index
    sample.session_id = rollout.session_id
    sample.tokens = row.token_ids.tolist()
    sample.response_length = len(sample.tokens) - start
    sample.response = tokenizer.decode(sample.tokens[start:]) if result.rows else ""
    sample.loss_mask = row.loss_mask[start:].tolist()
    sample.rollout_log_probs = _logprobs(args, row)[start:].tolist()
    sample.weight_versions = [version for version in row.trained_versions() if version is not None]
    sample.reward = row.reward if rollout.is_scored else 0.0
    sample.remove_sample = not result.rows
    sample.status = request.Status(rollout.status if rollout.is_scored else "aborted")
    details = {"label": row.label, "cause": rollout.cause, "rows_cut": result.cut}
    sample.metadata = (request.metadata or {}) | {"rolltap": details}
    if args.use_rollout_routing_replay:
        sample.rollout_routed_experts = expert_array(row, args.num_layers, args.moe_router_topk).astype(
            np.int32
        )
    return sample


def _logprobs(args: Namespace, row: Row) -> NDArray[np.float32]:
    """Return a row's logprobs, with those of constrained tokens marked if `weigh_tokens` will read them."""
    uses_tis = getattr(args, "use_tis", False)
    if uses_tis and args.custom_tis_function_path == TIS_HOOK:
        return np.where(row.constrained(), np.float32(CONSTRAINED), row.logprobs)
    if row.constrained().any() and (uses_tis or getattr(args, "use_rollout_logprobs", False)):
        _warn_of_constraints()
    return row.logprobs


@cache
def _warn_of_constraints() -> None:
    logger.warning(
        "The agent samples under a grammar or a logit bias, which slime takes for a change of policy. "
        "Correct with --use-tis --custom-tis-function-path %s, or those turns will learn little.",
        TIS_HOOK,
    )


def _pixels(args: Namespace, row: Row) -> dict[str, Any]:
    """Return the tensors of a row's images. slime joins them along their first axis, for the model."""
    return load_processor(args.hf_checkpoint).pixels(row.token_ids, row.shown_images())


def _lower_failures(args: Namespace, samples: list[Any]) -> None:
    """Lower each failure's reward to its group's lowest, if that is below 0.

    The driver does so too, but slime may start some of a group's rollouts only after a failure has ended.
    """
    if (getattr(args, "rolltap", None) or {}).get("failure_reward") is not None:
        return
    for group in groups_of(_rollouts(samples)):
        lowest = lowest_reward(map(_summary, group.rollouts)) or Reward(0.0)
        for row in (row for rollout in group.rollouts if rollout.status == "failed" for row in rollout.rows):
            sample = samples[row.index]
            # A failed agent that has passed a task's tests keeps its reward.
            if sample.reward <= 0:
                sample.reward = min(sample.reward, (lowest.rewards or {}).get(row.label, lowest.reward or 0))


def _summary(rollout: Rollout) -> RolloutSummary:
    rewards = {row.label: row.reward for row in rollout.rows if row.reward is not None}
    return RolloutSummary(
        rollout.session_id, "", 0, cast(Status, rollout.status), rollout.reward, rewards=rewards
    )


def _rollouts(samples: list[Any]) -> list[Rollout]:
    return rollouts_from(
        TrainerRow(
            str(sample.index),
            str(sample.group_index),
            float(sample.reward),
            0 if sample.remove_sample else sum(sample.loss_mask),
            "excluded" if sample.status.value == "aborted" else sample.status.value,
            sample.metadata.get("rolltap", {}).get("label", MAIN_LABEL),
        )
        for sample in samples
    )


def _batch_multiple(args: Namespace) -> int:
    """Return a number such that slime can schedule any multiple of that many samples.

    slime splits micro-batches until every rank has one, but it never adds an empty micro-batch.
    """
    pipeline = args.pipeline_model_parallel_size
    ranks_per_replica = args.tensor_model_parallel_size * pipeline * args.context_parallel_size
    multiple: int = args.actor_num_nodes * args.actor_num_gpus_per_node // ranks_per_replica
    if (args.virtual_pipeline_model_parallel_size or 1) > 1:
        multiple *= args.microbatch_group_size_per_vp_stage or pipeline
    return multiple if args.use_dynamic_batch_size else multiple * int(args.micro_batch_size)


def _padding(args: Namespace, samples: list[Any]) -> list[Any]:
    """Return the masked samples that bring each optimiser step to a size that slime can schedule.

    Each of them joins a rollout of its step. So the number of rollouts and their token counts, which are the
    loss's denominators, stay as they are.
    """
    rollouts: dict[int, list[Any]] = {}
    for sample in samples:
        rollouts.setdefault(sample.rollout_id, []).append(sample)
    ordered = list(rollouts.values())
    padding = []
    for start in range(0, len(ordered), args.global_batch_size):
        step = ordered[start : start + args.global_batch_size]
        missing = -sum(map(len, step)) % _batch_multiple(args)
        padding += [_masked(args, step[number % len(step)][0]) for number in range(missing)]
    return padding


def _masked(args: Namespace, sibling: Any) -> Any:
    """Return a sample of two tokens that trains nothing, in the same rollout as `sibling`."""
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
