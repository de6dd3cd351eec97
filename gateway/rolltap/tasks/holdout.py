"""Keeps the tasks for validation apart from those for training."""

import logging
from dataclasses import replace

from rolltap.errors import SetupError
from rolltap.tasks.fitting import BY_TASK
from rolltap.tasks.naming_graders import keeping_graders
from rolltap.tasks.overlap import content_of, rank_of, without_held_out
from rolltap.tasks.task import TaskSet, TrainingTasks

DEFAULT_VAL_SIZE = 100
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
    held = dict(sorted(distinct.items(), key=lambda pair: rank_of(pair[1]))[:size])
    kept = [task for content, task in zip(contents, tasks.tasks, strict=True) if content not in held]
    validation = replace(tasks, tasks=list(held.values()))
    [train] = without_held_out([replace(tasks, tasks=kept)], [validation])
    return TrainingTasks(train, validation)


def keep_apart(tasks: TaskSet, validation: TaskSet) -> TrainingTasks:
    """Pair two sets, and leave out of training the tasks that both have, in whatever shape."""
    [tasks] = without_held_out([tasks], [validation])
    if tasks.grader is None or validation.grader in (None, tasks.grader):
        return TrainingTasks(tasks, validation)
    # A run takes its grader from its training tasks.
    return TrainingTasks(replace(_self_graded(tasks), grader=BY_TASK), _self_graded(validation))


def _self_graded(tasks: TaskSet) -> TaskSet:
    """Name a benchmark's grader in the tasks whose fields do not tell it. A file's come from its fields."""
    return tasks if tasks.from_file else replace(tasks, tasks=keeping_graders(tasks))
