"""Defines tasks and sets of them, and gives the chat messages that ask a task."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from rolltap.tasks.fields import located
from rolltap.tasks.questions import question_messages, unsent_fields
from rolltap.utils.json import Json

MATH = "Work it out step by step, and put the final answer in \\boxed{}."
SHORT = 'End your reply with a line "Answer: ...", which holds the answer alone, in as few words as possible.'
TAGGED = "End your reply with the answer alone between <answer> and </answer>."
CODE = "Reply with the complete solution in one ```python block."

logger = logging.getLogger("rolltap")


@dataclass(frozen=True)
class MixedSet:
    """This describes one of the several task sets in a run."""

    name: str
    weight: float
    """Beside the others' weights, this gives the set's share of the draws and of the overall score."""
    grader: str | None = None
    from_file: bool = False


@dataclass(frozen=True)
class Task:
    id: str
    fields: Json
    """The fields are the agent's payload, and an evaluator's `task`."""
    origin: str
    """The origin says where a person finds the task, such as "tasks.csv, line 7"."""
    padded: Json = field(default_factory=dict, compare=False, repr=False)
    """These fields were stored with Arrow's nulls. The stored form decides which tasks are held out."""
    set: MixedSet | None = None
    """The task belongs to this set, in a run that has several. Its ID then starts with the set's name."""
    files: tuple[Path, ...] = field(default=(), compare=False, repr=False)
    """The task was read from these files and folders, so they hold its answer."""


@dataclass(frozen=True)
class TaskSet:
    name: str
    split: str
    tasks: list[Task]
    grader: str | None
    """This is the built-in grader of all the tasks, `BY_TASK` if they differ, or None if none has one."""
    from_file: bool = False
    """The tasks are the user's own, so their answers are checked for a spreadsheet's damage."""

    def parts(self) -> list["TaskSet"]:
        """Return each of the sets that were mixed into this one, or else only this one."""
        return [
            TaskSet(part.name, self.split, tasks, part.grader, part.from_file)
            if part
            else replace(self, tasks=tasks)
            for part, tasks in by_set(self.tasks).items()
        ] or [self]


class TrainingTasks(NamedTuple):
    train: TaskSet
    validation: TaskSet


def by_set(tasks: Sequence[Task]) -> dict[MixedSet | None, list[Task]]:
    """Sort tasks by their set, in order. The tasks of a run with only one set are all under None."""
    sets: dict[MixedSet | None, list[Task]] = {}
    for task in tasks:
        sets.setdefault(task.set, []).append(task)
    return sets


def set_weights(tasks: Sequence[Task]) -> dict[str, float]:
    """Return the weight of each of the tasks' sets by its name. It is empty for a run with one set."""
    return {task.set.name: task.set.weight for task in tasks if task.set}


def prompt_messages(task: Task) -> list[Json]:
    """Return the messages that the built-in one-turn agent sends."""
    with located(task.origin):
        return question_messages(task.fields)


def check_questions(tasks: Sequence[Task]) -> None:
    """Refuse a task that the built-in agent cannot ask, and warn of fields that it would leave out."""
    first_origins: dict[str, str] = {}
    for task in tasks:
        prompt_messages(task)
        with located(task.origin):
            for name in unsent_fields(task.fields):
                first_origins.setdefault(name, task.origin)
    if first_origins:
        logger.warning(
            "%s: the built-in agent does not send %s. If the model needs that, put it in `prompt`, or pass "
            "an --agent.",
            next(iter(first_origins.values())),
            ", ".join(f"`{name}`" for name in first_origins),
        )
