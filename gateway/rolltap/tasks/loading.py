"""Loads tasks from a file, a folder, a benchmark's name or a list."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from rolltap.errors import SetupError
from rolltap.tasks import fields, harbor, holdout, openenv, verifiers
from rolltap.tasks.benchmarks import find_benchmark, no_such_benchmark
from rolltap.tasks.files import SUFFIXES, is_parquet, stored_rows
from rolltap.tasks.fitting import fitting_grader
from rolltap.tasks.images import inline
from rolltap.tasks.rows import tasks_from
from rolltap.tasks.task import Task, TaskSet, TrainingTasks
from rolltap.tasks.values import json_row

TaskSource: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def is_benchmark(source: TaskSource) -> bool:
    return isinstance(source, str) and find_benchmark(source) is not None


def load_tasks(
    source: TaskSource, *, split: str | None = None, limit: int | None = None, seed: int = 0
) -> TaskSet:
    """Return the first `limit` tasks. `seed` picks generated tasks, and the order of shuffled options."""
    if limit is not None and limit < 1:
        raise SetupError(f"The limit must be at least 1, not {limit}.")
    if seed < 0:
        raise SetupError(f"The seed must be 0 or more, not {seed}.")
    if isinstance(source, os.PathLike):
        return _path_set(Path(source).expanduser(), split, limit)
    if not isinstance(source, str):
        # A data set of the `datasets` library has features, and keeps its rows in Arrow.
        tasks = tasks_from(_listed_rows(source), from_arrow=hasattr(source, "features"))
        if not tasks:
            raise SetupError('There are no tasks. Give at least one, such as [{"prompt": "..."}].')
        return _users_set("tasks", split, tasks, limit, Path())
    if benchmark := find_benchmark(source):
        if split not in (None, "test", "train"):
            raise SetupError(f"{source} has no split {split!r}. A benchmark's splits are test and train.")
        return benchmark.load(split or "test", limit, seed)
    if source.startswith(harbor.HARBOR_PREFIX):
        return _harbor_set(source, split, harbor.download(source, limit), limit)
    if source.startswith(openenv.PREFIX):
        return openenv.load(source, split, limit, seed)
    if source.startswith(verifiers.PREFIX):
        return verifiers.load(source, split, limit)
    path = Path(source).expanduser()
    if path.exists() or path.suffix.lower() in SUFFIXES:
        return _path_set(path, split, limit)
    raise no_such_benchmark(source)


def training_tasks(
    source: TaskSource, val_source: TaskSource | None, val_size: int | None, limit: int | None, seed: int
) -> TrainingTasks:
    """Load tasks to train on, and to validate on: `val_source`, an environment's test split, or held out."""
    if val_size is not None and val_size < 0:
        raise SetupError(f"--val-size must be 0 or more, not {val_size}.")
    if val_source is None and val_size != 0 and _has_test_split(source):
        return _holding_out_first(source, val_size, limit, seed)
    tasks = load_tasks(source, split="train", limit=limit, seed=seed)
    if val_source is not None:
        return holdout.keep_apart(tasks, validation_tasks(val_source, val_size, seed))
    if val_size == 0:
        return TrainingTasks(tasks, replace(tasks, tasks=[]))
    if not openenv.has_test_split(source):
        return holdout.hold_out(tasks, val_size)
    if val_size is None:
        return holdout.keep_apart(tasks, load_tasks(source, limit=holdout.DEFAULT_VAL_SIZE, seed=seed))
    return holdout.keep_apart(tasks, validation_tasks(source, val_size, seed))


def _has_test_split(source: TaskSource) -> bool:
    benchmark = find_benchmark(source) if isinstance(source, str) else None
    return benchmark is not None and "test" in benchmark.splits


def _holding_out_first(source: TaskSource, size: int | None, limit: int | None, seed: int) -> TrainingTasks:
    """Validate on a benchmark's first training tasks, since a result chosen on its test split flatters it.

    They come on top of the `limit`, so that runs with different limits validate on the same tasks.
    """
    wanted = size or holdout.DEFAULT_VAL_SIZE
    # A limit that is below 1 is passed on as it is, to be refused.
    in_all = limit + wanted if limit and limit > 0 else limit
    tasks = load_tasks(source, split="train", limit=in_all, seed=seed)
    count = len(tasks.tasks)
    if size is None and count != in_all:
        wanted = min(wanted, max(count // 10, 1))
    if wanted >= count:
        raise SetupError(
            f"Every task is held out for validation: {tasks.name} has only {count} to train on. "
            "Lower --val-size, or give --val-tasks."
        )
    held, rest = tasks.tasks[:wanted], tasks.tasks[wanted:]
    return holdout.keep_apart(replace(tasks, tasks=rest[:limit]), replace(tasks, tasks=held))


def validation_tasks(source: TaskSource, size: int | None, seed: int) -> TaskSet:
    """Return exactly `size` tasks to validate on, or all that the source has if no size is given."""
    if size == 0:
        raise SetupError("--val-size 0 turns validation off. Leave out that or --val-tasks.")
    tasks = load_tasks(source, limit=size, seed=seed)
    if size is not None and len(tasks.tasks) < size:
        raise SetupError(
            f"--val-size is {size}, and {tasks.name} has only {len(tasks.tasks)} to validate on. "
            "Lower it, or leave it out."
        )
    return tasks


def _listed_rows(source: object) -> Iterator[tuple[str, object]]:
    if isinstance(source, Mapping | bytes) or not isinstance(source, Iterable):
        raise SetupError(
            f"Tasks are a name, a path or a list of dicts, not {source!r:.60}. "
            "Put a single task in a list, and choose one split of a data set."
        )
    for number, row in enumerate(source, 1):
        origin = f"task {number}"
        yield origin, json_row(origin, row) if isinstance(row, Mapping) else row


def _path_set(path: Path, split: str | None, limit: int | None) -> TaskSet:
    if path.is_dir():
        if folders := harbor.task_folders(path):
            return _harbor_set(path.resolve().name, split, folders, limit)
        raise SetupError(f"{path} is a folder with no Harbor tasks. Name one task file in it.")
    if not path.exists():
        raise SetupError(f"Cannot read {path}: there is no such file or folder. Check the path.")
    tasks = tasks_from(stored_rows(path), from_arrow=is_parquet(path))
    if not tasks:
        raise SetupError(f"{path} holds no tasks. Add one a line; a CSV file needs a header line first.")
    files = (path.absolute(),)
    return _users_set(path.stem, split, [replace(task, files=files) for task in tasks], limit, path.parent)


def _users_set(name: str, split: str | None, tasks: list[Task], limit: int | None, folder: Path) -> TaskSet:
    chosen = []
    for task in tasks[:limit]:
        with fields.located(task.origin):
            chosen.append(replace(task, fields=inline(task.fields, folder)))
    return TaskSet(name, split or "test", chosen, fitting_grader(tasks), from_file=True)


def _harbor_set(name: str, split: str | None, folders: list[Path], limit: int | None) -> TaskSet:
    tasks: dict[str, Task] = {}
    for task in harbor.load_folders(folders[:limit]):
        if (first := tasks.setdefault(task.id, task)) is not task:
            raise SetupError(
                f"{task.origin}: the name {task.id!r} is also that of {first.origin}. Change one."
            )
    if not tasks:
        raise SetupError(f"{name} holds no tasks.")
    return TaskSet(name, split or "test", list(tasks.values()), None)
