"""Lets tasks keep their set's grader in a run that has several graders."""

from dataclasses import replace

from rolltap.tasks import fields
from rolltap.tasks.fitting import BY_TASK, graders_of
from rolltap.tasks.task import Task, TaskSet


def own_graders(tasks: TaskSet) -> list[str | None]:
    return graders_of(tasks.tasks) if tasks.grader == BY_TASK else [tasks.grader] * len(tasks.tasks)


def keeping_graders(tasks: TaskSet) -> list[Task]:
    """Return the tasks so that each gets its set's grader, even where another would fit its answer."""
    graders = zip(tasks.tasks, own_graders(tasks), graders_of(tasks.tasks), strict=True)
    return [task if own == fitting else with_grader(task, own) for task, own, fitting in graders]


def with_grader(task: Task, grader: str | None) -> Task:
    """Name the grader in the task's fields, which are all that scoring sees, now or from the store."""
    if grader is None or fields.has(task.fields, fields.GRADER):
        return task
    return replace(task, fields=task.fields | {"grader": grader})
