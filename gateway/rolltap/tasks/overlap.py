"""Keeps a task that one set holds out from being trained through another, which may store it differently."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rolltap.errors import SetupError
from rolltap.tasks import fields, references
from rolltap.tasks.answers import marked
from rolltap.tasks.holdout import content_of
from rolltap.tasks.questions import question_messages
from rolltap.tasks.task import CODE, MATH, SHORT, TAGGED, Task, TaskSet

_INSTRUCTION = re.compile("|".join(map(re.escape, (MATH, SHORT, TAGGED, CODE))))
# A shorter question may be part of another by chance.
_SHORTEST_PART = 30
logger = logging.getLogger("rolltap")


def without_held_out(sets: Sequence[TaskSet], held_out: Sequence[TaskSet]) -> list[TaskSet]:
    """Return the sets without the copies of held-out tasks, and without those that ask the same question."""
    held = [task for task_set in held_out for task in task_set.tasks]
    if not held:
        return list(sets)
    index = _HeldOut(held)
    return [_without(task_set, index.copies_in(task_set.tasks)) for task_set in sets]


class _HeldOut:
    def __init__(self, tasks: list[Task]) -> None:
        self._contents = set(map(content_of, tasks))
        self._questions: set[str] = set()
        self._by_answer: dict[str, set[str]] = defaultdict(set)
        for task in tasks:
            if question := _question(task):
                self._questions.add(question)
                if answer := _answer(task):
                    self._by_answer[answer].add(question)

    def copies_in(self, tasks: list[Task]) -> set[str]:
        """Return the IDs of the tasks that are held out, in this form or in another."""
        copies = set()
        alike = defaultdict(list)
        for task in tasks:
            question = _question(task)
            with_same_answer = self._by_answer.get(_answer(task), ())
            if content_of(task) in self._contents or any(
                _overlap(question, held) for held in with_same_answer
            ):
                copies.add(task.id)
            if question in self._questions:
                alike[question].append(task)
        # Different tasks can share a question, such as "Fix the bug.". Then that alone tells nothing.
        for group in alike.values():
            if len(set(map(content_of, group))) == 1:
                copies.update(task.id for task in group)
        return copies


def _overlap(a: str, b: str) -> bool:
    """Say whether two questions are the same, but for an instruction that one of them adds."""
    return a == b or (min(len(a), len(b)) >= _SHORTEST_PART and (a in b or b in a))


def _without(task_set: TaskSet, copies: set[str]) -> TaskSet:
    if len(copies) == len(task_set.tasks):
        raise SetupError(
            f"Every task of {task_set.name} is held out for validation. "
            "Leave that set out, lower --val-size, or give other --val-tasks."
        )
    if copies:
        logger.warning(
            "%d tasks of %s are also validation tasks, and are left out of training.",
            len(copies),
            task_set.name,
        )
    return replace(task_set, tasks=[task for task in task_set.tasks if task.id not in copies])


def _question(task: Task) -> str:
    """Return what a task asks, without spacing, case or a benchmark's instruction. It is "" if unknown."""
    try:
        messages = question_messages(task.fields)
    except fields.BadField:
        # Only the task's own agent knows what it asks.
        return ""
    contents = [message.get("content") for message in messages if message["role"] != "system"]
    text = "".join(content if isinstance(content, str) else repr(content) for content in contents)
    return "".join(_INSTRUCTION.sub("", text).split()).casefold()


def _answer(task: Task) -> str:
    with fields.located(task.origin):
        answer = fields.find(references.standard_fields(task.fields), fields.ANSWER)
    text = "" if answer is None else fields.as_text(answer)
    return re.sub(r"[\s,]", "", marked(text) or text)
