"""`rolltap train`, and `rolltap merge-adapter` for its result."""

import logging
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Protocol, cast

import typer

from rolltap.cli.model import with_saved_model
from rolltap.cli.options import (
    OptionalTasks,
    is_given,
    on_command_line,
    raise_file_limit,
    with_one_agent,
    with_settings,
)
from rolltap.cli.sources import with_source
from rolltap.config import NO_ESTIMATOR, TrainConfig
from rolltap.errors import SetupError, missing_extra
from rolltap.utils.adapters import is_adapter
from rolltap.utils.settings import UsedBy

if TYPE_CHECKING:
    from rolltap.tasks.task import TrainingTasks

logger = logging.getLogger("rolltap")


class Backend(Protocol):
    """The module `rolltap_trainers.NAME.train`."""

    # The settings that it cannot honour. Giving one is an error.
    REFUSED: frozenset[str]
    # The values of --loss that it has. `module:function` stands for the user's own.
    LOSSES: tuple[str, ...]

    def run(self, config: TrainConfig, tasks: "TrainingTasks") -> None: ...


@with_settings(TrainConfig(), UsedBy.TRAIN)
def train(context: typer.Context, config: TrainConfig, tasks: OptionalTasks = None) -> None:
    """Train a model on an agent's rollouts, or on those in a store. An interrupted run resumes."""
    from rolltap_trainers.estimators import resolve

    config = with_saved_model(with_one_agent(context, config))
    if not config.model:
        raise SetupError(
            "Say which model to train: --model. `rolltap model setup` saves one that is no provider's."
        )
    try:
        backend = cast(Backend, import_module(f"rolltap_trainers.{config.backend}.train"))
    except ModuleNotFoundError:
        raise missing_extra(config.backend, f"Training with --backend {config.backend}") from None
    for parameter in context.command.params:
        if parameter.name in backend.REFUSED and is_given(context, parameter.name):
            raise SetupError(f"--backend {config.backend} cannot honour {parameter.opts[0]}. Leave it out.")
    config = _with_chosen_engine(context, config)
    config = with_source(context, config)
    resolve(config.estimator)
    _check_loss(config, backend.LOSSES)
    if config.loss == "cispo" and is_given(context, "clip"):
        raise SetupError("--loss cispo has no lower clip. Give --clip-high in place of --clip.")
    if config.refill and config.keep_uniform:
        raise SetupError("--refill replaces the groups that --keep-uniform keeps. Give only one.")
    if config.backend != "local" and is_adapter(config.model):
        raise SetupError(
            f"--backend {config.backend} cannot start from an adapter. Merge it first: "
            f"rolltap merge-adapter {config.model} OUTPUT"
        )
    raise_file_limit()
    if config.source is not None:
        backend.run(config, _validation_only(config))
    else:
        backend.run(*_with_tasks(context, config, tasks))


def _validation_only(config: TrainConfig) -> "TrainingTasks":
    from rolltap.tasks.loading import load_tasks
    from rolltap.tasks.task import TaskSet, TrainingTasks

    tasks = TaskSet("", "validation", [], None)
    if config.val_tasks:
        tasks = load_tasks(config.val_tasks, limit=config.val_size, seed=config.seed)
    return TrainingTasks(replace(tasks, tasks=[]), tasks)


def _with_tasks(
    context: typer.Context, config: TrainConfig, tasks: str | None
) -> "tuple[TrainConfig, TrainingTasks]":
    from rolltap.tasks.loading import training_tasks

    if tasks is None:
        raise SetupError("Say what to learn from: TASKS, or a store with --from.")
    compares = config.estimator not in ("reinforce", NO_ESTIMATOR) and ":" not in config.estimator
    if config.group_size == 1 and compares:
        raise SetupError(f"{config.estimator} compares the rollouts of a group. Give --group-size 2 or more.")
    loaded = training_tasks(tasks, config.val_tasks, config.val_size, config.limit, config.seed)
    count = len(loaded.train.tasks)
    if config.groups > count and is_given(context, "groups"):
        raise SetupError(
            f"A step takes {config.groups} tasks, and there are {count} to train on. Lower --groups."
        )
    if config.minibatches > min(config.groups, count):
        raise SetupError("A minibatch needs at least one group. Lower --minibatches, or raise --groups.")
    return config.update(groups=min(config.groups, count)), loaded


def _with_chosen_engine(context: typer.Context, config: TrainConfig) -> TrainConfig:
    """Training changes an engine's weights, and a default may name one that is there for other work."""
    if not config.driver.server.engine:
        return config
    if not on_command_line(context, "engine"):
        logger.warning("The default engine is not used: `rolltap train` takes --engine only as a flag.")
        return config.update(engine=())
    if config.backend != "local":
        raise SetupError(f"--backend {config.backend} has engines of its own. Leave out --engine.")
    return config


def _check_loss(config: TrainConfig, losses: tuple[str, ...]) -> None:
    if ("module:function" if ":" in config.loss else config.loss) not in losses:
        raise SetupError(
            f"--backend {config.backend} has no loss {config.loss!r}. Choose from: {', '.join(losses)}."
        )


def merge_adapter(
    adapter: Annotated[str, typer.Argument(help="The folder of a LoRA adapter, or of a checkpoint.")],
    output: Annotated[Path, typer.Argument(help="A new folder for the merged model.")],
    float32: Annotated[bool, typer.Option("--float32", help="Do not round to the base's precision.")] = False,
) -> None:
    """Merge a LoRA adapter into its base model, for engines and trainers that take whole models."""
    try:
        from rolltap.engines.embedded.models import save_merged
    except ModuleNotFoundError:
        raise missing_extra("local", "Merging an adapter") from None
    if not is_adapter(adapter):
        raise SetupError(f"{adapter} has no adapter_config.json. Give the folder that `rolltap train` wrote.")
    try:
        output.mkdir(parents=True, exist_ok=True)
        if any(output.iterdir()):
            raise SetupError(f"{output} is not empty. Choose another folder.")
        save_merged(adapter, output, float32=float32)
    except OSError as error:
        raise SetupError(f"Cannot write to {output}: {error}. Choose another folder.") from None
    print(f"Merged model: {output}")
