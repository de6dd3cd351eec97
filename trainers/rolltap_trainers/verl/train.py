"""Builds verl's data, agent loop file and command, for `rolltap train --backend verl`."""

import json
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import yaml

from rolltap.errors import missing_extra
from rolltap.tasks.task import Task, TrainingTasks
from rolltap.utils.plugins import absolute_spec
from rolltap_trainers import recipes
from rolltap_trainers.recipes import Recipe, RecipeConfig


def recipe(config: RecipeConfig, tasks: TrainingTasks, folder: Path) -> Recipe:
    if not config.backend.dry_run and find_spec("verl") is None:
        raise missing_extra("verl", "Training with --backend verl")
    loop = {
        "name": "rolltap",
        "_target_": "rolltap_trainers.verl.agent_loop.RolltapAgentLoop",
        "rolltap": recipes.shim_keys(config, tasks, folder),
    }
    files = {
        "agent_loop.yaml": yaml.safe_dump([loop], sort_keys=False).replace("${", "\\${"),
        "train.jsonl": _data(tasks.train.tasks, "train"),
        # verl wants the file even when it is told not to validate.
        "validation.jsonl": _data(tasks.validation.tasks or tasks.train.tasks[:1], "validation"),
    }
    overrides = [
        shlex.quote(f"{name}={_hydra(value)}") for name, value in _overrides(config, tasks, folder).items()
    ]
    lines = [f"{shlex.quote(sys.executable)} -m rolltap_trainers.verl", *overrides]
    return Recipe(files, recipes.script("", lines), _output(config, folder))


def _output(config: RecipeConfig, folder: Path) -> Path:
    return Path(config.output or folder / "checkpoints").absolute()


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
    """Write a value in the syntax of Hydra's overrides."""
    if isinstance(value, str | Path):
        return "'" + str(value).replace("'", "\\'").replace("${", "\\${") + "'"
    return json.dumps(value)


def _overrides(config: RecipeConfig, tasks: TrainingTasks, folder: Path) -> dict[str, object]:
    context = recipes.context_length(config)
    rank = config.lora_rank or 0
    low, high = config.clip_range
    validating = bool(tasks.validation.tasks)
    loggers = {"console": True, "tensorboard": config.tensorboard, "wandb": config.wandb_project}
    sections: dict[str, dict[str, object]] = {
        "+rolltap": {"estimator": absolute_spec(config.estimator), "keep_uniform": config.keep_uniform},
        "algorithm": {
            "adv_estimator": "grpo",
            # The recorded logprobs serve as the old policy. With `tis`, they only weight the loss.
            "rollout_correction.bypass_mode": config.loss != "tis",
            "rollout_correction.rollout_is": "token" if config.loss == "tis" else None,
            "filter_groups.enable": config.sampling.refill > 0,
        },
        "data": {
            "train_files": folder / "train.jsonl",
            "val_files": folder / "validation.jsonl",
            "train_batch_size": config.groups,
            "max_prompt_length": context,
            "max_response_length": config.max_tokens,
            "seed": config.seed,
        },
        "actor_rollout_ref.model": {
            "path": recipes.model_path(config.model),
            "lora_rank": rank,
            "lora_alpha": 2 * rank or 16,
            "enable_gradient_checkpointing": config.backend.gradient_checkpointing,
        },
        "actor_rollout_ref.actor": {
            "optim.lr": config.effective_learning_rate(lora=rank > 0),
            "optim.weight_decay": 0,
            "ppo_mini_batch_size": config.groups // config.minibatches,
            "policy_loss.loss_mode": config.loss if config.loss in ("cispo", "gspo") else "vanilla",
            "use_dynamic_bsz": True,
            # verl cannot take a row that is longer than this.
            "ppo_max_token_len_per_gpu": max(
                config.backend.micro_batch_tokens, config.driver.max_length or context
            ),
            "clip_ratio_low": round(1 - low, 12),
            "clip_ratio_high": round(high - 1, 12),
            # This turns off verl's dual clip, which plain PPO does not have.
            "clip_ratio_c": 10**9,
            "use_kl_loss": config.backend.kl > 0,
            "kl_loss_coef": config.backend.kl,
            "loss_agg_mode": "token-sum",
            "checkpoint.save_contents": ["model", "optimizer", "extra", "hf_model"],
        },
        "actor_rollout_ref.rollout": {
            "name": "sglang",
            "load_format": "safetensors",
            # Without a tokenizer the engine has no stop strings and no grammars.
            "skip_tokenizer_init": False,
            "calculate_log_probs": True,
            "n": config.group_size,
            "temperature": config.sampling.temperature,
            "max_model_len": context,
            "tensor_model_parallel_size": 1,
            "val_kwargs.temperature": config.val_temperature,
            "val_kwargs.do_sample": config.val_temperature > 0,
            "agent.num_workers": 1,
            "agent.default_agent_loop": "rolltap",
            "agent.agent_loop_config_path": folder / "agent_loop.yaml",
        },
        "trainer": {
            "use_v1": True,
            "v1.sampler.sync_refill_failed_groups": True,
            "n_gpus_per_node": config.backend.gpus,
            "total_training_steps": config.steps,
            "total_epochs": config.steps,
            "val_before_train": validating,
            "test_freq": config.val_every if validating else -1,
            "save_freq": config.save_every,
            "max_actor_ckpt_to_keep": 2,
            "default_local_dir": _output(config, folder),
            "logger": [name for name, is_on in loggers.items() if is_on],
            "project_name": config.wandb_project or "rolltap",
            "experiment_name": folder.name,
        },
    }
    return {f"{section}.{name}": value for section, keys in sections.items() for name, value in keys.items()}
