"""Implements `rolltap.train`, and what the `train` command shares with it."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Unpack

from rolltap.api.given import Given
from rolltap.api.keywords import TrainKeywords
from rolltap.api.saved_model import add_saved_model
from rolltap.errors import SetupError, missing_extra
from rolltap.store.catalog import Catalog
from rolltap.store.objects import local_folder
from rolltap.store.runs import Run, new_run_id
from rolltap.tasks.mixing import training_sets, validation_sets
from rolltap.tasks.sources import TaskSources, weighted_sources
from rolltap.tasks.task import TaskSet, TrainingTasks, by_set
from rolltap.train_config import (
    BACKENDS,
    UNLIMITED,
    Backend,
    FromExamples,
    FromStore,
    FromTasks,
    Local,
    RecipeBackend,
    Source,
    TrainConfig,
)
from rolltap.utils.files import raise_file_limit
from rolltap.utils.interrupts import run_to_the_end
from rolltap.utils.user_modules import forget_edited

logger = logging.getLogger("rolltap")

# These settings concern rewards, so they have no effect on supervised training.
_REWARD_SETTINGS = {"estimator", "discount", "by_label", "keep_uniform", "clip", "clip_high"}


def train(tasks: TaskSources | None = None, **settings: Unpack[TrainKeywords]) -> Run:
    """Train a model, as `rolltap train` does, and return the run. It also works in a notebook.

    Args:
        tasks: A list of dicts, a task file, a benchmark's name or a folder of Harbor tasks. For several
            sets, give a list of those, each alone or in a pair with its weight, or a dict of weights.
        settings: The command's flags, with underscores, and `from_` for --from. `agent`, `evaluator`,
            `estimator` and `loss` may be functions, and `val_tasks` takes what `tasks` does.

    Raises:
        SetupError: A setting, a task or the agent cannot be used as it is.
        TransientError: An engine, a teacher or the store stayed down. The same call resumes the run.
    """
    keys: dict[str, Any] = {name.removesuffix("_"): value for name, value in settings.items()}
    val_tasks = None
    if not isinstance(keys.get("val_tasks"), str | os.PathLike | None):
        val_tasks, keys["val_tasks"] = keys["val_tasks"], "(a list)"
    forget_edited()
    return train_given(tasks, Given("train", keys), val_tasks)


def train_given(
    tasks: TaskSources | None,
    given: Given,
    val_tasks: TaskSources | None = None,
    launch: Callable[[list[str]], object] | None = None,
) -> Run:
    """Train with the settings that a user gave, and return the run.

    Args:
        val_tasks: The tasks to validate on, if they are a list and so cannot be a setting.
        launch: Runs verl's or slime's command. By default, that runs as a child process.
    """
    from rolltap_trainers import estimators, loop, recipes

    config = train_config(given, has_tasks=tasks is not None)
    name = config.backend.backend_name
    try:
        backend = import_module(f"rolltap_trainers.{name}.train")
    except ModuleNotFoundError:
        raise missing_extra(name, f"Training with --backend {name}") from None
    estimators.resolve(config.estimator)
    tasks = given.argument if tasks is None else tasks
    task_sets = _load(config, tasks, (config.val_tasks or None) if val_tasks is None else val_tasks)
    if isinstance(config.source, FromTasks):
        config = config.update(groups=_groups(config.groups, task_sets.train, "groups" in given.values))
    raise_file_limit()
    if isinstance(config.backend, RecipeBackend):
        return recipes.launch(config, task_sets, backend.recipe, launch)
    learner = backend.open_learner(config)
    if isinstance(config.backend, Local) and config.backend.dry_run:
        print(learner.plan.summary)
        server = config.driver.server
        return Run(local_folder(server.store, server.journal), config.driver.run_id or new_run_id("train"))
    return run_to_the_end(loop.train(config, task_sets, learner))


def train_config(given: Given, *, has_tasks: bool) -> TrainConfig[Any]:
    """Choose the source and the backend, and refuse the settings that belong to another."""
    values = given.values
    given.choose_agent()
    add_saved_model(values, for_training=True)
    if not values.get("model"):
        raise SetupError(
            "Say which model to train: --model. `rolltap model setup` saves one that is no provider's."
        )
    # Training changes an engine's weights, and the default engine may be serving other work.
    if "engine" not in given.explicit and values.pop("engine", None):
        logger.warning("The default engine is not used: `rolltap train` takes --engine only as a flag.")
    if has_tasks and "path" in given.explicit:
        raise SetupError(
            "Give TASKS or --from, not both. With --from, --val-tasks names tasks to validate on."
        )
    if has_tasks:
        values.pop("path", None)
    if values.get("val_size") == 0:
        given.leave_out(["val_tasks"], "with --val-size 0, which turns validation off")
    if not values.get("dry_run"):
        given.leave_out(["gpu_memory"], "without --dry-run")
    backend = _backend(given)
    source = _from_records(given) if "path" in values else _from_tasks(given)
    return TrainConfig.from_values(values, backend=backend, source=source)


def _backend(given: Given) -> Backend:
    name = given.values.get("backend_name", "local")
    every_name = {setting for backend in BACKENDS.values() for setting in backend.names()}
    given.refuse(every_name - BACKENDS[name].names(), f"--backend {name}")
    return BACKENDS[name]


def _from_tasks(given: Given) -> Source:
    given.leave_out(FromStore().names() | FromExamples().names(), "without --from")
    if "teacher" in given.values:
        given.leave_out(["refill"], "with --teacher")
    else:
        given.leave_out(["teacher_key", "teacher_weight"], "without --teacher")
    return FromTasks()


def _from_records(given: Given) -> Source:
    values = given.values
    given.leave_out(FromTasks().names(), "with --from")
    values.setdefault("steps", UNLIMITED)
    is_sft = values.get("loss") == "sft"
    if not Path(values["path"]).is_file():
        Catalog.existing(values["path"])
    elif is_sft:
        given.leave_out(FromExamples().names() - {"path"}, "on a file of chats")
    else:
        raise SetupError(
            f"{values['path']} is a file, and has no logprobs. Give a store, or for chats --loss sft."
        )
    if is_sft:
        given.leave_out(_REWARD_SETTINGS | (FromStore().names() - FromExamples().names()), "with --loss sft")
        return FromExamples()
    given.leave_out(FromExamples().names() - FromStore().names(), "without --loss sft")
    if not values.get("follow"):
        given.leave_out(["canary_share"], "without --follow")
    elif "val_tasks" in values:
        given.leave_out(["canary_share"], "with --val-tasks")
    if "val_tasks" not in values and values.get("val_size") != 0:
        given.leave_out(["val_size", "val_every", "val_temperature"], "with --from and no --val-tasks")
    return FromStore()


def _groups(groups: int, tasks: TaskSet, is_chosen: bool) -> int:
    """Return how many tasks a step takes. It takes none twice, so the default is lowered for a small set."""
    sets = by_set(tasks.tasks)
    total = sum(part.weight for part in sets if part)
    for part, members in sets.items():
        # The margin keeps a rounding error from costing a whole task.
        most = math.floor(len(members) * total / part.weight + 1e-9) if part else len(members)
        if groups > most and is_chosen and part:
            raise SetupError(
                f"A step takes {groups * part.weight / total:.3g} tasks of {part.name}, which has "
                f"{len(members)} to train on. Lower --groups to {most}, or that set's weight."
            )
        if groups > most and is_chosen:
            raise SetupError(
                f"A step takes {groups} tasks, and there are {most} to train on. Lower --groups."
            )
        groups = min(groups, most)
    return groups


def _refuse_several(config: TrainConfig[Any], *sources: TaskSources | None) -> None:
    """Refuse several sets where their weights would not be honoured."""
    if all(source is None or len(weighted_sources(source)) == 1 for source in sources):
        return
    if isinstance(config.backend, RecipeBackend):
        raise SetupError(
            f"{config.backend.backend_name} draws its own tasks, and cannot weigh several sets. "
            "Put the tasks into one file, or use --backend local or tinker."
        )
    if config.follows:
        raise SetupError("With --follow, a release is judged on one set. Give --val-tasks once.")


def _load(
    config: TrainConfig[Any], tasks: TaskSources | None, val_tasks: TaskSources | None
) -> TrainingTasks:
    """Load the tasks to train and to validate on. A run that learns from records has none to train on."""
    _refuse_several(config, tasks, val_tasks)
    if isinstance(config.source, FromTasks):
        if tasks is None:
            raise SetupError("Say what to learn from: TASKS, or a store with --from.")
        return training_sets(tasks, val_tasks, config.val_size, config.source.limit, config.seed)
    validation = TaskSet("", "validation", [], None)
    if val_tasks is not None:
        validation = validation_sets(val_tasks, config.val_size, config.seed)
    return TrainingTasks(replace(validation, tasks=[]), validation)
