"""Keeps the tasks for validation apart from those for training."""

import hashlib
import logging
from dataclasses import replace

import orjson

from rolltap.errors import SetupError
from rolltap.tasks import chats, fields, harbor
from rolltap.tasks.environments import VERIFIERS, environment_of
from rolltap.tasks.fitting import BY_TASK
from rolltap.tasks.naming_graders import keeping_graders
from rolltap.tasks.task import Task, TaskSet, TrainingTasks
from rolltap.utils.json import Json

DEFAULT_VAL_SIZE = 100
_NAMES = (*fields.ID, harbor.FOLDER_FIELD)
_NUMBERING = ("index", "idx", "uuid", "split")
logger = logging.getLogger("rolltap")


def hold_out(tasks: TaskSet, size: int | None) -> TrainingTasks:
    """Hold out `size` different tasks, or else a tenth. Their copies are not trained on either."""
    contents = [content_of(task) for task in tasks.tasks]
    distinct = dict(zip(contents, tasks.tasks, strict=True))
    if size is None:
        size = min(len(distinct) // 10, DEFAULT_VAL_SIZE)
        if not size:
            logger.warning(
                "There will be no validation: a tenth of the tasks is held out, and %s has only %d different "
                "ones. Give --val-size or --val-tasks, or --val-size 0 to train without it.",
                tasks.name,
                len(distinct),
            )
    if size >= len(distinct):
        raise SetupError(
            f"Every task is held out for validation: --val-size is {size}, and the number of different tasks "
            f"in {tasks.name} is {len(distinct)}. Lower --val-size, or give --val-tasks."
        )
    # The order is by content, so that every seed and every order of the rows holds out the same tasks.
    held = dict(sorted(distinct.items(), key=lambda pair: _rank(pair[1]))[:size])
    kept = [task for content, task in zip(contents, tasks.tasks, strict=True) if content not in held]
    return TrainingTasks(replace(tasks, tasks=kept), replace(tasks, tasks=list(held.values())))


def keep_apart(tasks: TaskSet, validation: TaskSet) -> TrainingTasks:
    """Pair two sets, and leave out of training the tasks that both have."""
    taken = {content_of(task) for task in validation.tasks}
    kept = [task for task in tasks.tasks if content_of(task) not in taken]
    if not kept:
        raise SetupError(
            "Every task is held out for validation. Lower --val-size, or give other --val-tasks."
        )
    if shared := len(tasks.tasks) - len(kept):
        logger.warning("%d training tasks are also validation tasks, and are left out of training.", shared)
    tasks = replace(tasks, tasks=kept)
    if tasks.grader is None or validation.grader in (None, tasks.grader):
        return TrainingTasks(tasks, validation)
    # A run takes its grader from its training tasks.
    return TrainingTasks(replace(_self_graded(tasks), grader=BY_TASK), _self_graded(validation))


def _self_graded(tasks: TaskSet) -> TaskSet:
    """Name a benchmark's grader in the tasks whose fields do not tell it. A file's come from its fields."""
    return tasks if tasks.from_file else replace(tasks, tasks=keeping_graders(tasks))


def content_of(task: Task) -> bytes:
    """Return a digest that a task's copies share, however they are numbered."""
    row = _without(task.fields, (*_NAMES, *fields.GRADER))
    if environment_of(row) == VERIFIERS:
        # Two splits of a taskset differ in their settings, and may still share a task.
        row[VERIFIERS] = row[VERIFIERS]["taskset"].get("id")
    # Without a question, a number may be all that tells an agent which task it has.
    if fields.has(row, chats.CHAT_FIELDS):
        row = _without(row, _NUMBERING)
        if isinstance(extra := row.get(fields.EXTRA_INFO), dict):
            row[fields.EXTRA_INFO] = _without(extra, (*_NAMES, *_NUMBERING))
    return _digest(row or task.fields)


def _rank(task: Task) -> bytes:
    """Return the digest by which tasks are held out. It never changes, so that stored runs can resume."""
    row = task.fields | task.padded
    return _digest(_without(row, _NAMES) or row)


def _without(row: Json, names: fields.Names) -> Json:
    return {name: value for name, value in row.items() if not fields.is_among(name, names)}


def _digest(row: Json) -> bytes:
    return hashlib.sha256(orjson.dumps(row, option=orjson.OPT_SORT_KEYS)).digest()
