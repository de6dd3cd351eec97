"""Builds slime's data, configuration and command, for `rolltap train --backend slime`."""

import logging
import shlex
from pathlib import Path

import yaml

from rolltap.errors import SetupError
from rolltap.tasks.task import TaskSet, TrainingTasks
from rolltap.utils.plugins import absolute_spec
from rolltap_trainers import recipes
from rolltap_trainers.recipes import Recipe, RecipeConfig
from rolltap_trainers.slime.importance import TIS_HOOK

logger = logging.getLogger("rolltap")

_PREAMBLE = """\
: "${SLIME_DIR:?Set SLIME_DIR to a checkout of slime}"
: "${MODEL_TYPE:?Set MODEL_TYPE to a name in its scripts/models, such as qwen3-0.6B}"
# slime's image installs only a part of Megatron as a package.
: "${MEGATRON_DIR:=$HOME/Megatron-LM}"
if [ -d "$MEGATRON_DIR/megatron" ]; then
    export PYTHONPATH=$MEGATRON_DIR:$PYTHONPATH
elif ! python3 -c 'import megatron.training' 2>/dev/null; then
    echo "Set MEGATRON_DIR to a checkout of Megatron-LM." >&2
    exit 1
fi
source "$SLIME_DIR/scripts/models/$MODEL_TYPE.sh"
export CUDA_DEVICE_MAX_CONNECTIONS=1
"""
_COMMAND = 'python3 -m rolltap_trainers.slime "$SLIME_DIR/train.py" "${MODEL_ARGS[@]}"'


def recipe(config: RecipeConfig, tasks: TrainingTasks, folder: Path) -> Recipe:
    if not (config.backend.dry_run or Path(config.model).is_dir()):
        raise SetupError(f"slime needs the model in a folder: hf download {config.model} --local-dir FOLDER")
    if config.backend.kl:
        logger.warning(
            "slime averages the KL term over all of a step's rollouts, and other backends over those that "
            "are trained. With uniform groups or excluded rollouts, --kl weighs less here by their share."
        )
    keys = {
        "rolltap": recipes.shim_keys(config, tasks, folder),
        "rolltap_estimator": absolute_spec(config.estimator),
        "rolltap_keep_uniform": config.keep_uniform,
    }
    files = {"config.yaml": yaml.safe_dump(keys), "train.jsonl": _data(tasks.train)}
    if tasks.validation.tasks:
        files["validation.jsonl"] = _data(tasks.validation)
    lines = [_COMMAND, *map(shlex.join, _flags(config, tasks, folder))]
    return Recipe(files, recipes.script(_PREAMBLE, lines), _output(config, folder))


def _output(config: RecipeConfig, folder: Path) -> Path:
    return Path(config.output or folder / "model").absolute()


def _data(tasks: TaskSet) -> str:
    return recipes.json_lines(
        [
            {"prompt": task.id, "metadata": {"task_id": task.id, "payload": task.fields}}
            for task in tasks.tasks
        ]
    )


def _flags(config: RecipeConfig, tasks: TrainingTasks, folder: Path) -> list[list[str]]:
    model = recipes.model_path(config.model)
    low, high = config.clip_range
    checkpoints = folder / "checkpoints"
    flags: dict[str, object] = {
        "custom-generate-function-path": "rolltap_trainers.slime.generate",
        "custom-reward-post-process-path": "rolltap_trainers.slime.normalize_rewards",
        "custom-config-path": folder / "config.yaml",
        "router-policy": "manual",
        "hf-checkpoint": model,
        "ref-load": model,
        "load": checkpoints,
        "save": checkpoints,
        "save-interval": config.save_every,
        "save-hf": _output(config, folder) / "{rollout_id}",
        "prompt-data": folder / "train.jsonl",
        "input-key": "prompt",
        "rollout-shuffle": True,
        "seed": config.seed,
        "rollout-seed": config.seed,
        "num-rollout": config.steps,
        "rollout-batch-size": config.groups,
        "n-samples-per-prompt": config.group_size,
        "num-steps-per-rollout": config.minibatches,
        "rollout-temperature": config.sampling.temperature,
        "rollout-max-response-len": config.max_tokens,
        "sglang-context-length": recipes.context_length(config),
        "advantage-estimator": config.loss if config.loss in ("cispo", "gspo") else "grpo",
        # slime takes every loss's ratios against its own logprobs, which leaves the sampler's gap to this.
        "use-tis": True,
        "custom-tis-function-path": TIS_HOOK,
        "eps-clip": round(1 - low, 12),
        "eps-clip-high": round(high - 1, 12),
        "lr": config.effective_learning_rate(lora=False),
        "lr-decay-style": "constant",
        "weight-decay": 0,
        "attention-dropout": 0,
        "hidden-dropout": 0,
        "use-dynamic-batch-size": True,
        "max-tokens-per-gpu": config.backend.micro_batch_tokens,
        # Recomputing activations saves memory, as a row may be several times as long as a micro-batch.
        "recompute-granularity": "full",
        "recompute-method": "uniform",
        "recompute-num-layers": 1,
        "colocate": True,
        "actor-num-gpus-per-node": config.backend.gpus,
        "num-gpus-per-node": config.backend.gpus,
        "rollout-num-gpus-per-engine": 1,
        "sglang-mem-fraction-static": 0.6,
    }
    if config.sampling.refill:
        flags["dynamic-sampling-filter-path"] = "rolltap_trainers.slime.keep_group"
    if config.backend.kl:
        flags |= {"use-kl-loss": True, "kl-loss-type": "low_var_kl", "kl-loss-coef": config.backend.kl}
    if config.wandb_project:
        flags |= {"use-wandb": True, "wandb-project": config.wandb_project, "wandb-group": folder.name}
    if config.tensorboard:
        flags |= {"use-tensorboard": True, "tb-project-name": "rolltap", "tb-experiment-name": folder.name}
    validation = []
    if tasks.validation.tasks:
        flags |= {"eval-interval": config.val_every, "eval-temperature": config.val_temperature}
        validation = [["--eval-prompt-data", "validation", str(folder / "validation.jsonl")]]
    return [
        [f"--{name}"] if value is True else [f"--{name}", str(value)] for name, value in flags.items()
    ] + validation
