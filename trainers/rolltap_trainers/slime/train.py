"""`rolltap train --backend slime`: writes slime's data, configuration and command, and launches it."""

import logging
import shlex
from pathlib import Path

import yaml

from rolltap.errors import SetupError
from rolltap.tasks.task import TaskSet
from rolltap_trainers import recipes
from rolltap_trainers.plan import Plan
from rolltap_trainers.runs import run_identity

logger = logging.getLogger("rolltap")

REFUSED = recipes.OWN_LOOP_FLAGS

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


def run(plan: Plan) -> None:
    if plan.lora_rank:
        raise SetupError("--backend slime trains the full weights. Leave out --lora-rank.")
    if not (plan.dry_run or Path(plan.model).is_dir()):
        raise SetupError(f"slime needs the model in a folder: hf download {plan.model} --local-dir FOLDER")
    identity = run_identity(plan, "slime")
    folder = recipes.recipe_folder(plan, "slime", identity)
    if plan.kl:
        logger.warning(
            "slime averages the KL term over all of a step's rollouts, and other backends over those that "
            "are trained. With uniform groups or excluded rollouts, --kl weighs less here by their share."
        )
    config = {
        "rolltap": recipes.shim_keys(plan, folder),
        "rolltap_estimator": recipes.anywhere(plan.estimator),
        "rolltap_keep_uniform": plan.keep_uniform,
    }
    files = {"config.yaml": yaml.safe_dump(config), "train.jsonl": _data(plan.tasks)}
    if plan.val_tasks.tasks:
        files["validation.jsonl"] = _data(plan.val_tasks)
    lines = [_COMMAND, *map(shlex.join, _flags(plan, folder))]
    recipes.Recipe(folder, files, recipes.script(_PREAMBLE, lines), identity).launch(plan.dry_run)


def _data(tasks: TaskSet) -> str:
    return recipes.json_lines(
        [
            {"prompt": task.id, "metadata": {"task_id": task.id, "payload": task.fields}}
            for task in tasks.tasks
        ]
    )


def _flags(plan: Plan, folder: Path) -> list[list[str]]:
    model, checkpoints = recipes.model_path(plan), folder / "checkpoints"
    flags: dict[str, object] = {
        "custom-generate-function-path": "rolltap_trainers.slime.generate",
        "custom-reward-post-process-path": "rolltap_trainers.slime.normalize_rewards",
        "custom-config-path": folder / "config.yaml",
        "router-policy": "manual",
        "hf-checkpoint": model,
        "ref-load": model,
        "load": checkpoints,
        "save": checkpoints,
        "save-interval": plan.save_every,
        "save-hf": (plan.output or folder / "model").absolute() / "{rollout_id}",
        "prompt-data": folder / "train.jsonl",
        "input-key": "prompt",
        "rollout-shuffle": True,
        "seed": plan.seed,
        "rollout-seed": plan.seed,
        "num-rollout": plan.steps,
        "rollout-batch-size": plan.groups,
        "n-samples-per-prompt": plan.group_size,
        "num-steps-per-rollout": 1,
        "rollout-temperature": plan.temperature,
        "rollout-max-response-len": plan.max_tokens,
        "sglang-context-length": recipes.context_length(plan),
        "advantage-estimator": "grpo",
        "use-rollout-logprobs": True,
        "eps-clip": plan.clip,
        "lr": plan.rate(lora=False),
        "lr-decay-style": "constant",
        "weight-decay": 0,
        "attention-dropout": 0,
        "hidden-dropout": 0,
        "use-dynamic-batch-size": True,
        "max-tokens-per-gpu": plan.micro_batch_tokens,
        # A row may be several times as long as a micro-batch.
        "recompute-granularity": "full",
        "recompute-method": "uniform",
        "recompute-num-layers": 1,
        "colocate": True,
        "actor-num-gpus-per-node": plan.gpus,
        "num-gpus-per-node": plan.gpus,
        "rollout-num-gpus-per-engine": 1,
        "sglang-mem-fraction-static": 0.6,
    }
    if plan.kl:
        flags |= {"use-kl-loss": True, "kl-loss-type": "low_var_kl", "kl-loss-coef": plan.kl}
    if plan.wandb_project:
        flags |= {"use-wandb": True, "wandb-project": plan.wandb_project, "wandb-group": folder.name}
    if plan.tensorboard:
        flags |= {"use-tensorboard": True, "tb-project-name": "rolltap", "tb-experiment-name": folder.name}
    validation = []
    if plan.val_tasks.tasks:
        flags |= {"eval-interval": plan.val_every, "eval-temperature": plan.val_temperature}
        validation = [["--eval-prompt-data", "validation", str(folder / "validation.jsonl")]]
    return [
        [f"--{name}"] if value is True else [f"--{name}", str(value)] for name, value in flags.items()
    ] + validation
