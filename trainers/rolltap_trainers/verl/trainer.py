"""Adapts verl's trainer to batches whose number of rows varies with how often the agent forks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import torch
import transfer_queue as tq
from tensordict import TensorDict
from verl.trainer.main_ppo import TaskRunnerV1
from verl.trainer.ppo.core_algos import kl_penalty
from verl.trainer.ppo.v1 import trainer_base
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import AggregationType, Metric
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import no_padding_2_padding

from rolltap.errors import RolltapError
from rolltap.utils.json import Json
from rolltap_trainers.selection import Objective, weigh
from rolltap_trainers.shim import CONSTRAINED, TrainerRow, rollouts_from
from rolltap_trainers.verl.agent_loop import ERROR_PARTITION


class RolloutTrainer(trainer_base.PPOTrainer):  # type: ignore[misc]
    """A mixin for any of verl's trainer modes, which takes a fixed number of optimiser steps on a batch.

    If the config's `rolltap` section names an estimator, it also uses Rolltap's advantages and loss weights.
    """

    _has_signal = True

    def _setup(self) -> None:
        super()._setup()
        workers = self.actor_rollout_wg
        workers.update_actor = partial(self._update_in_fixed_steps, workers.update_actor)
        if "estimator" in self.config.rolltap:
            actor = omega_conf_to_dataclass(self.config.actor_rollout_ref.actor)
            workers.set_loss_fn(partial(weighted_loss, actor))

    @property
    def _optimiser_steps(self) -> int:
        groups = self.config.data.train_batch_size // self.parameter_sync_step
        return max(int(groups // self.config.actor_rollout_ref.actor.ppo_mini_batch_size), 1)

    def _get_required_batch_multiple(self, dp_size: int) -> int:
        return dp_size * self._optimiser_steps

    def _update_in_fixed_steps(self, update: Callable[[Any], Any], batch: Any) -> Any:
        """Update the actor, with mini-batches whose size follows the batch's number of rows.

        verl would keep their size fixed, and take a further step on the rows that are left over.
        """
        batch.extra_info["mini_batch_size"] = len(batch) // self._optimiser_steps
        return update(batch)

    def _compute_advantage(self, batch: Any, metrics: Json) -> Any:
        batch = super()._compute_advantage(batch, metrics)
        objective = self.config.rolltap
        if "estimator" not in objective:
            return batch
        data = tq.kv_batch_get(batch.keys, batch.partition_id, select_fields=["response_mask", "rm_scores"])
        masks = data["response_mask"].unbind()
        trainer_rows = []
        for key, tag, scores, mask in zip(
            batch.keys, batch.tags, data["rm_scores"].unbind(), masks, strict=True
        ):
            group, attempt, _ = key.rsplit("_", 2)
            status = "excluded" if tag.get("is_padding") else "completed"
            trainer_rows.append(
                TrainerRow(f"{group}_{attempt}", group, float(scores.sum()), int(mask.sum()), status)
            )
        keep_uniform = objective.get("keep_uniform", False)
        rows = weigh(rollouts_from(trainer_rows), Objective(objective.estimator, keep_uniform=keep_uniform))
        metrics["rolltap/rows_trained"] = sum(row.weight > 0 for row in rows)
        self._has_signal = metrics["rolltap/rows_trained"] > 0
        advantages = _nested([mask * row.advantage for mask, row in zip(masks, rows, strict=True)])
        # Each mini-batch holds a fraction of the rollouts, so its weights are scaled up to make a mean.
        weights = torch.tensor([row.weight * self._optimiser_steps for row in rows], dtype=torch.float32)
        fields = {"advantages": advantages, "returns": advantages, "loss_weight": weights[:, None]}
        return tq.kv_batch_put(batch.keys, batch.partition_id, fields=TensorDict(fields, len(batch)))

    def _update_actor(self, batch: Any, metrics: Json) -> Any:
        # With no gradient, Adam would still move the weights by its momentum.
        return super()._update_actor(batch, metrics) if self._has_signal else batch

    def _add_prompts_to_generate(self, num_prompts: int) -> Any:
        _raise_reported_error()
        return super()._add_prompts_to_generate(num_prompts)

    def on_sample_end(self) -> None:
        _raise_reported_error()
        super().on_sample_end()

    def _validate(self) -> Any:
        try:
            return super()._validate()
        finally:
            _raise_reported_error()


def weighted_loss(config: Any, model_output: Json, data: Any, dp_group: Any = None) -> tuple[Any, Json]:
    """Compute verl's policy loss and KL term, summed over tokens with each row's `loss_weight`."""
    weights = torch.stack(data["loss_weight"].unbind())
    weighted = data.clone(recurse=False)
    weighted["advantages"] = _nested(
        [values * weight for values, weight in zip(data["advantages"].unbind(), weights, strict=True)]
    )
    logprobs = no_padding_2_padding(model_output["log_probs"], data)
    weighted["old_log_probs"] = _nested(
        [
            torch.where(old == CONSTRAINED, current[: len(old)].detach(), old)
            for old, current in zip(data["old_log_probs"].unbind(), logprobs, strict=True)
        ]
    )
    if "rollout_is_weights" in data:
        pairs = zip(data["rollout_is_weights"].unbind(), data["rollout_log_probs"].unbind(), strict=True)
        weighted["rollout_is_weights"] = _nested(
            [ratios.masked_fill(recorded == CONSTRAINED, 1) for ratios, recorded in pairs]
        )
    loss, metrics = ppo_loss(replace(config, use_kl_loss=False), model_output, weighted, dp_group)
    if config.use_kl_loss:
        padded = data.select("response_mask", "ref_log_prob").to_padded_tensor()
        divergence = kl_penalty(logprobs, padded["ref_log_prob"], config.kl_loss_type)
        # verl averages the ranks' gradients, so multiplying by their number gives a sum.
        kl = (divergence * padded["response_mask"] * weights).sum() * data["dp_size"]
        loss = loss + config.kl_loss_coef * kl
        metrics["kl_loss"] = Metric(value=kl, aggregation=AggregationType.SUM)
    return loss, metrics


def _nested(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def _raise_reported_error() -> None:
    """Raise the error that an agent loop has reported, if any. verl would only log it, and go on."""
    for tag in tq.kv_list(ERROR_PARTITION).get(ERROR_PARTITION, {}).values():
        raise RolltapError(tag["message"])


class _TaskRunner(TaskRunnerV1.__ray_actor_class__):  # type: ignore[misc]
    def run(self, config: Any) -> None:
        # verl compares the mode's name with "sync" in many places, so the name has to stay.
        mode = config.trainer.v1.trainer_mode
        bases = (RolloutTrainer, trainer_base.get_trainer_cls(mode))
        trainer_base.TRAINER_REGISTRY[mode] = type("RolltapTrainer", bases, {})
        super().run(config)


TaskRunner = ray.remote(_TaskRunner)
