"""Loads one or several task sets for a run. Several become one list, in which each task knows its set."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rolltap.errors import SetupError, without_credentials
from rolltap.sessions.ids import id_in_mix
from rolltap.tasks.fitting import BY_TASK
from rolltap.tasks.harbor import are_harbor_tasks
from rolltap.tasks.loading import load_tasks, training_tasks, validation_tasks
from rolltap.tasks.naming_graders import keeping_graders, own_graders, with_grader
from rolltap.tasks.overlap import without_held_out
from rolltap.tasks.sources import TaskSources, Weighted, weighted_sources
from rolltap.tasks.task import MixedSet, Task, TaskSet, TrainingTasks


def load_sets(
    sources: TaskSources, *, split: str | None = None, limit: int | None = None, seed: int = 0
) -> TaskSet:
    """Return the first `limit` tasks of each set."""
    given = weighted_sources(sources)
    sets = [load_tasks(source, split=split, limit=limit, seed=seed) for source, _ in given]
    return sets[0] if len(sets) == 1 else _mixed(given, sets)


def validation_sets(sources: TaskSources, size: int | None, seed: int) -> TaskSet:
    """Return `size` tasks of each set to validate on, or all of them if no size is given."""
    given = weighted_sources(sources)
    sets = [validation_tasks(source, size, seed) for source, _ in given]
    return sets[0] if len(sets) == 1 else _mixed(given, sets)


def training_sets(
    sources: TaskSources, val_sources: TaskSources | None, val_size: int | None, limit: int | None, seed: int
) -> TrainingTasks:
    """Load tasks to train and to validate on. Without `val_sources`, each set holds out tasks of its own."""
    given = weighted_sources(sources)
    val_given = [] if val_sources is None else weighted_sources(val_sources)
    if len(given) == 1 and len(val_given) < 2:
        return training_tasks(
            given[0].source, val_given[0].source if val_given else None, val_size, limit, seed
        )
    pairs = [training_tasks(source, None, 0 if val_given else val_size, limit, seed) for source, _ in given]
    held_out = [validation_tasks(source, val_size, seed) for source, _ in val_given]
    held_out = held_out or [pair.validation for pair in pairs]
    trained = without_held_out([pair.train for pair in pairs], held_out)
    train = trained[0] if len(trained) == 1 else _mixed(given, trained)
    validation = _mixed(val_given or given, held_out)
    are_harbor_tasks(train.tasks + validation.tasks)
    # A run takes its grader from its training tasks.
    if train.grader != validation.grader and validation.tasks:
        train = replace(train, tasks=keeping_graders(train), grader=BY_TASK)
    return TrainingTasks(train, validation)


def sets_by_id(task_ids: Iterable[str], weights: Mapping[str, float]) -> dict[str, MixedSet]:
    """Return the set of each task of a stored run, from the weights that its config has by name."""
    sets = [MixedSet(name, weights[name]) for name in sorted(weights, key=len)]
    return {
        task_id: part for task_id in task_ids for part in sets if task_id.startswith(id_in_mix(part.name, ""))
    }


def _mixed(given: Sequence[Weighted], sets: Sequence[TaskSet]) -> TaskSet:
    tasks: dict[str, Task] = {}
    titles = []
    for name, (source, weight), task_set in zip(_names(given, sets), given, sets, strict=True):
        titles.append(name if weight == 1 else f"{name}={weight:g}")
        part = MixedSet(name, weight, task_set.grader, task_set.from_file)
        for task, grader in zip(task_set.tasks, own_graders(task_set), strict=True):
            task = replace(with_grader(task, grader), id=id_in_mix(name, task.id), set=part)
            if not isinstance(source, str | os.PathLike):
                task = replace(task, origin=f"{name}, {task.origin}")
            if (first := tasks.setdefault(task.id, task)) is not task:
                raise SetupError(
                    f"{task.origin}: the ID {task.id!r} is also that of {first.origin}. Change one."
                )
    are_harbor_tasks(list(tasks.values()))
    graders = {task_set.grader for task_set in sets}
    grader = graders.pop() if len(graders) == 1 else BY_TASK
    return TaskSet(" ".join(titles), sets[0].split, list(tasks.values()), grader)


def _names(given: Sequence[Weighted], sets: Sequence[TaskSet]) -> list[str]:
    """Return each set's own name. Where that is shared, a file goes by its path and a list by its place."""
    uses = Counter(task_set.name for task_set in sets)
    names: list[str] = []
    for place, ((source, _), task_set) in enumerate(zip(given, sets, strict=True), 1):
        name = task_set.name
        if uses[name] > 1 and not isinstance(source, str | os.PathLike):
            name = f"{name}-{place}"
        elif uses[name] > 1 and isinstance(source, str | os.PathLike) and Path(source).exists():
            name = os.path.relpath(source)
        elif uses[name] > 1 and task_set.from_file:
            name = str(source)
        # The name goes into the IDs, and an environment's is a URL.
        name = without_credentials(name)
        if name in names:
            raise SetupError(f"{name} is given twice. Give it once, with a weight: {name}=2.")
        names.append(name)
    return names
