"""`rolltap train`."""

from importlib import import_module
from typing import TYPE_CHECKING, Protocol, cast

import typer

from rolltap.cli.options import Tasks, is_given, raise_file_limit, with_settings
from rolltap.config import TrainConfig
from rolltap.errors import SetupError, missing_extra
from rolltap.utils.settings import UsedBy

if TYPE_CHECKING:
    from rolltap.tasks.task import TrainingTasks


class Backend(Protocol):
    """The module `rolltap_trainers.NAME.train`."""

    # The settings that it cannot honour. Giving one is an error.
    REFUSED: frozenset[str]

    def run(self, config: TrainConfig, tasks: "TrainingTasks") -> None: ...


@with_settings(TrainConfig(), UsedBy.TRAIN, required="model")
def train(context: typer.Context, tasks: Tasks, config: TrainConfig) -> None:
    """Train a model on an agent's rollouts. An interrupted run resumes."""
    from rolltap.tasks.loading import training_tasks
    from rolltap_trainers.estimators import resolve

    try:
        backend = cast(Backend, import_module(f"rolltap_trainers.{config.backend}.train"))
    except ModuleNotFoundError:
        raise missing_extra(config.backend, f"Training with --backend {config.backend}") from None
    for parameter in context.command.params:
        if parameter.name in backend.REFUSED and is_given(context, parameter.name):
            raise SetupError(f"--backend {config.backend} cannot honour {parameter.opts[0]}. Leave it out.")
    resolve(config.estimator)
    if config.group_size == 1 and config.estimator != "reinforce" and ":" not in config.estimator:
        raise SetupError(f"{config.estimator} compares the rollouts of a group. Give --group-size 2 or more.")

    loaded = training_tasks(tasks, config.val_tasks, config.val_size, config.limit, config.seed)
    count = len(loaded.train.tasks)
    if config.groups > count and is_given(context, "groups"):
        raise SetupError(
            f"A step takes {config.groups} tasks, and there are {count} to train on. Lower --groups."
        )
    raise_file_limit()
    backend.run(config.update(groups=min(config.groups, count)), loaded)
