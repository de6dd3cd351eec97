"""`rolltap train`."""

from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer

from rolltap.cli import options
from rolltap.cli import rollout_options as shared
from rolltap.cli.options import option
from rolltap.config import Settings
from rolltap.errors import SetupError, missing_extra
from rolltap.rollouts import defaults


def _learning(name: str, help: str, **details: Any) -> Any:
    return option(name, help, rich_help_panel="Learning", **details)


def _progress(name: str, help: str, **details: Any) -> Any:
    return option(name, help, rich_help_panel="Validation and progress", **details)


def train(
    context: typer.Context,
    tasks: Annotated[str, typer.Argument(help="A task file, or a name from `rolltap benchmarks`.")],
    model: options.Model,
    backend: Annotated[
        Literal["local", "tinker", "verl", "slime"], option("backend", "What updates the weights.")
    ] = "local",
    store: options.Store = str(Settings.store),
    journal: options.Journal = None,
    run_id: Annotated[str | None, option("run-id", "Names the run. An existing one is resumed.")] = None,
    output: Annotated[Path | None, option("output", "The folder for the result.")] = None,
    dry_run: Annotated[bool, option("dry-run", "Print verl's or slime's recipe, and stop.")] = False,
    limit: Annotated[int | None, option("limit", "Take only this many tasks.", min=1)] = None,
    seed: Annotated[int, option("seed", "For the tasks, their order, and LoRA's first weights.", min=0)] = 0,
    gpus: Annotated[int, option("gpus", "GPUs for verl or slime.", min=1)] = 1,
    tinker_url: Annotated[
        str | None, option("tinker-url", "A Tinker server other than the hosted one.")
    ] = None,
    agent: shared.AgentSpec = None,
    evaluator: shared.Evaluator = None,
    sandbox: shared.SandboxSpec = None,
    failure_reward: shared.FailureReward = 0.0,
    s3_bucket: shared.S3Bucket = None,
    advertise_url: shared.AdvertiseUrl = None,
    steps: Annotated[int, _learning("steps", "Weight updates.", min=1)] = 100,
    groups: Annotated[
        int, _learning("groups", "Tasks in a step; by default no more than there are.", min=1)
    ] = 8,
    group_size: Annotated[int, _learning("group-size", "Rollouts of each task.", min=1)] = 8,
    temperature: Annotated[
        float, _learning("temperature", "Overrides the agent's.", min=0.01, max=100)
    ] = 1.0,
    learning_rate: Annotated[
        float | None, _learning("learning-rate", "By default 1e-4 with LoRA, else 1e-6.", min=1e-12)
    ] = None,
    lora_rank: Annotated[
        int | None, _learning("lora-rank", "0 trains the full weights. By default 16; in verl, 0.", min=0)
    ] = None,
    estimator: Annotated[
        str, _learning("estimator", "grpo, grpo-no-std, rloo, reinforce, reinforce++ or module:function.")
    ] = "grpo",
    by_label: Annotated[bool, _learning("by-label", "Give each label its own baseline.")] = False,
    skip_labels: Annotated[
        list[str] | None, _learning("skip-label", "A label whose rows are not trained. Repeat it for more.")
    ] = None,
    keep_uniform: Annotated[bool, _learning("keep-uniform", "Keep groups whose rewards are equal.")] = False,
    clip: Annotated[float, _learning("clip", "How far a token's ratio may be from 1.", min=0, max=1)] = 0.2,
    kl: Annotated[float, _learning("kl", "The weight of the KL to the first weights.", min=0)] = 0.0,
    max_length: Annotated[
        int | None, _learning("max-length", "Train only a row's first so many tokens.", min=2)
    ] = None,
    micro_batch_tokens: Annotated[
        int, _learning("micro-batch-tokens", "Tokens in one backward pass.", min=1)
    ] = 4096,
    gradient_checkpointing: Annotated[
        bool, _learning("gradient-checkpointing", "Recompute activations, to save memory.")
    ] = False,
    val_tasks: Annotated[str | None, _progress("val-tasks", "A task file or a benchmark.")] = None,
    val_size: Annotated[int | None, _progress("val-size", "Tasks to validate on; 0 for none.", min=0)] = None,
    val_every: Annotated[int, _progress("val-every", "Steps between validations.", min=1)] = 10,
    val_temperature: Annotated[float, _progress("val-temperature", "0 is greedy.", min=0, max=100)] = 0.0,
    save_every: Annotated[int, _progress("save-every", "Steps between checkpoints.", min=1)] = 10,
    tensorboard: Annotated[bool, _progress("tensorboard", "Also log to TensorBoard.")] = False,
    wandb_project: Annotated[str | None, _progress("wandb-project", "Also log to this W&B project.")] = None,
    history: options.HistoryPolicy = Settings.history,
    chat_template: options.ChatTemplate = None,
    tool_format: options.ToolFormat = None,
    fetch_images: options.FetchImages = False,
    max_context: options.MaxContext = None,
    host: shared.Host = Settings.host,
    port: shared.Port = 0,
    admin_key: shared.AdminKey = None,
    max_tokens: shared.MaxTokens = 1024,
    turn_budget: shared.TurnBudget = None,
    concurrency: shared.Concurrency = defaults.TRAINING_CONCURRENCY,
    timeout: shared.Timeout = defaults.TIMEOUT,
    start_rate: shared.StartRate = defaults.START_RATE,
    poll_rate: shared.PollRate = defaults.POLL_RATE,
    stop_rate: shared.StopRate = defaults.STOP_RATE,
) -> None:
    """Train a model on an agent's rollouts. An interrupted run resumes."""
    values = dict(locals())
    from rolltap.tasks.loading import training_tasks
    from rolltap_trainers.bridge import RolloutConfig
    from rolltap_trainers.estimators import resolve
    from rolltap_trainers.plan import Backend, Plan

    try:
        trainer = cast(Backend, import_module(f"rolltap_trainers.{backend}.train"))
    except ModuleNotFoundError:
        raise missing_extra(backend, f"Training with --backend {backend}") from None
    for parameter in context.command.params:
        if parameter.name in trainer.REFUSED and shared.given(context, parameter.name):
            raise SetupError(f"--backend {backend} cannot honour {parameter.opts[0]}. Leave it out.")
    resolve(estimator)
    if group_size == 1 and estimator != "reinforce" and ":" not in estimator:
        raise SetupError(f"{estimator} compares the rollouts of a group. Give --group-size 2 or more.")

    values["tasks"], values["val_tasks"] = training_tasks(tasks, val_tasks, val_size, limit, seed)
    count = len(values["tasks"].tasks)
    if not shared.given(context, "groups"):
        values["groups"] = min(groups, count)
    elif groups > count:
        raise SetupError(f"A step takes {groups} tasks, and there are {count} to train on. Lower --groups.")
    keys = {name: values.get(name) for name in RolloutConfig.__struct_fields__}
    values["rollouts"] = RolloutConfig.parse(
        {
            name: str(value) if isinstance(value, Path) else value
            for name, value in keys.items()
            if value is not None
        },
        "The flags",
    )
    options.raise_file_limit()
    trainer.run(Plan(**{field.name: values[field.name] for field in fields(Plan)}))
