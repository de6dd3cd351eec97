"""`rolltap train --backend verl`: writes verl's data, agent loop file and command, and launches it."""

import json
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

from rolltap.errors import missing_extra
from rolltap.tasks.task import Task
from rolltap_trainers import recipes
from rolltap_trainers.plan import Plan
from rolltap_trainers.runs import run_identity

REFUSED = recipes.OWN_LOOP_FLAGS


def run(plan: Plan) -> None:
    if not plan.dry_run and find_spec("verl") is None:
        raise missing_extra("verl", "Training with --backend verl")
    identity = run_identity(plan, "verl")
    folder = recipes.recipe_folder(plan, "verl", identity)
    loop = {
        "name": "rolltap",
        "_target_": "rolltap_trainers.verl.agent_loop.RolltapAgentLoop",
        "rolltap": recipes.shim_keys(plan, folder),
    }
    files = {
        "agent_loop.yaml": yaml.safe_dump([loop], sort_keys=False).replace("${", "\\${"),
        "train.jsonl": _data(plan.tasks.tasks, "train"),
        # verl wants the file even when it is told not to validate.
        "validation.jsonl": _data(plan.val_tasks.tasks or plan.tasks.tasks[:1], "validation"),
    }
    overrides = [shlex.quote(f"{name}={_hydra(value)}") for name, value in _overrides(plan, folder).items()]
    lines = [f"{shlex.quote(sys.executable)} -m rolltap_trainers.verl", *overrides]
    recipes.Recipe(folder, files, recipes.script("", lines), identity).launch(plan.dry_run)


def _data(tasks: list[Task], split: str) -> str:
    # The payload is text, because verl's loader would force the tasks' fields into one schema.
    return recipes.json_lines(
        [
            {
                "data_source": "rolltap",
                "prompt": [{"role": "user", "content": task.id}],
                "payload": json.dumps(task.fields),
                "reward_model": {"ground_truth": ""},
                "extra_info": {"index": index, "task_id": task.id, "split": split},
            }
            for index, task in enumerate(tasks)
        ]
    )


def _hydra(value: object) -> str:
    if isinstance(value, str | Path):
        return "'" + str(value).replace("'", "\\'").replace("${", "\\${") + "'"
    return json.dumps(value)


def _overrides(plan: Plan, folder: Path) -> dict[str, object]:
    context, rank = recipes.context_length(plan), plan.lora_rank or 0
    validating = bool(plan.val_tasks.tasks)
    loggers = ["console", *["tensorboard"] * plan.tensorboard, *["wandb"] * bool(plan.wandb_project)]
    sections: dict[str, dict[str, object]] = {
        "+rolltap": {"estimator": recipes.anywhere(plan.estimator), "keep_uniform": plan.keep_uniform},
        "algorithm": {
            "adv_estimator": "grpo",
            # The recorded logprobs are PPO's old policy.
            "rollout_correction.bypass_mode": True,
        },
        "data": {
            "train_files": folder / "train.jsonl",
            "val_files": folder / "validation.jsonl",
            "train_batch_size": plan.groups,
            "max_prompt_length": context,
            "max_response_length": plan.max_tokens,
            "seed": plan.seed,
        },
        "actor_rollout_ref.model": {
            "path": recipes.model_path(plan),
            "lora_rank": rank,
            "lora_alpha": 2 * rank or 16,
            "enable_gradient_checkpointing": plan.gradient_checkpointing,
        },
        "actor_rollout_ref.actor": {
            "optim.lr": plan.rate(lora=rank > 0),
            "optim.weight_decay": 0,
            "ppo_mini_batch_size": plan.groups,
            "use_dynamic_bsz": True,
            # verl cannot take a row that is longer than this.
            "ppo_max_token_len_per_gpu": max(plan.micro_batch_tokens, plan.rollouts.max_length or context),
            "clip_ratio_low": plan.clip,
            "clip_ratio_high": plan.clip,
            # verl's third clip, which plain PPO does not have.
            "clip_ratio_c": 10**9,
            "use_kl_loss": plan.kl > 0,
            "kl_loss_coef": plan.kl,
            "loss_agg_mode": "token-sum",
            "checkpoint.save_contents": ["model", "optimizer", "extra", "hf_model"],
        },
        "actor_rollout_ref.rollout": {
            "name": "sglang",
            "load_format": "safetensors",
            # Without a tokenizer the engine has no stop strings and no grammars.
            "skip_tokenizer_init": False,
            "calculate_log_probs": True,
            "n": plan.group_size,
            "temperature": plan.temperature,
            "max_model_len": context,
            "tensor_model_parallel_size": 1,
            "val_kwargs.temperature": plan.val_temperature,
            "val_kwargs.do_sample": plan.val_temperature > 0,
            "agent.num_workers": 1,
            "agent.default_agent_loop": "rolltap",
            "agent.agent_loop_config_path": folder / "agent_loop.yaml",
        },
        "trainer": {
            "use_v1": True,
            "v1.sampler.sync_refill_failed_groups": True,
            "n_gpus_per_node": plan.gpus,
            "total_training_steps": plan.steps,
            "total_epochs": plan.steps,
            "val_before_train": validating,
            "test_freq": plan.val_every if validating else -1,
            "save_freq": plan.save_every,
            "max_actor_ckpt_to_keep": 2,
            "default_local_dir": (plan.output or folder / "checkpoints").absolute(),
            "logger": loggers,
            "project_name": plan.wandb_project or "rolltap",
            "experiment_name": folder.name,
        },
    }
    return {f"{section}.{name}": value for section, keys in sections.items() for name, value in keys.items()}
