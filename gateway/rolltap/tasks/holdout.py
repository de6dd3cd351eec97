"""The tasks to train on, and those that are held out to validate on."""

import hashlib
import logging
from dataclasses import replace

import orjson

from rolltap.errors import SetupError
from rolltap.tasks import fields
from rolltap.tasks.loading import is_benchmark, load_tasks
from rolltap.tasks.task import Task, TaskSet

logger = logging.getLogger("rolltap")

_MOST_BY_DEFAULT = 100


def training_tasks(
    source: str, val_source: str | None, val_size: int | None, limit: int | None, seed: int
) -> tuple[TaskSet, TaskSet]:
    """Validation takes `val_source`, else a benchmark's test split, else a tenth of the file."""
    tasks = load_tasks(source, split="train", limit=limit, seed=seed)
    if val_size == 0:
        if val_source is not None:
            raise SetupError("--val-size 0 turns validation off. Leave out that or --val-tasks.")
        return tasks, replace(tasks, tasks=[])
    if val_source is not None:
        held = load_tasks(val_source, limit=val_size, seed=seed)
    elif is_benchmark(source):
        held = load_tasks(source, limit=val_size or _MOST_BY_DEFAULT, seed=seed)
    else:
        # By content, so that every seed and every order of the rows holds out the same tasks.
        distinct = sorted({_content(task): task for task in tasks.tasks}.items())
        size = val_size or min(len(distinct) // 10, _MOST_BY_DEFAULT)
        held = replace(tasks, tasks=[task for _, task in distinct[:size]])

    taken = {_content(task) for task in held.tasks}
    kept = [task for task in tasks.tasks if _content(task) not in taken]
    if not kept:
        raise SetupError(
            "Every task is held out for validation. Lower --val-size, or give other --val-tasks."
        )
    if (val_source or is_benchmark(source)) and (shared := len(tasks.tasks) - len(kept)):
        logger.warning("%d training tasks are also validation tasks, and are left out of training.", shared)
    return replace(tasks, tasks=kept), held


def _content(task: Task) -> bytes:
    names = {fields.fold(name) for name in fields.ID}
    content = {name: value for name, value in task.fields.items() if fields.fold(name) not in names}
    return hashlib.sha256(orjson.dumps(content or task.fields, option=orjson.OPT_SORT_KEYS)).digest()
