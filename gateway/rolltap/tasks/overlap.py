"""Recognises the copies of held-out tasks, which another set may store in another shape."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import orjson

from rolltap.errors import SetupError
from rolltap.tasks import chats, fields, harbor, hiding, references
from rolltap.tasks.answers import marked
from rolltap.tasks.environments import VERIFIERS, environment_of
from rolltap.tasks.questions import question_messages
from rolltap.tasks.task import CODE, MATH, SHORT, TAGGED, Task, TaskSet
from rolltap.utils.json import Json

_NAMES = (*fields.ID, harbor.FOLDER_FIELD)
_NUMBERING = ("index", "idx", "uuid", "split")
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
    return [_without_copies(task_set, index.copies_in(task_set.tasks)) for task_set in sets]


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


def rank_of(task: Task) -> bytes:
    """Return the digest by which tasks are held out. It never changes, so that stored runs can resume."""
    row = task.fields | task.padded
    return _digest(_without(row, _NAMES) or row)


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
        copies = {task.id for task in tasks if content_of(task) in self._contents}
        by_question = defaultdict(list)
        for task in tasks:
            by_question[_question(task)].append(task)
        for question, alike in by_question.items():
            with_same_answer = self._by_answer.get(_answer(alike[0]), ())
            is_held = question in self._questions or any(
                _overlap(question, held) for held in with_same_answer
            )
            # Different tasks can share a question, such as "Fix the bug.". Then that tells nothing.
            if is_held and len(set(map(_essence, alike))) == 1:
                copies.update(task.id for task in alike)
        return copies


def _overlap(a: str, b: str) -> bool:
    """Say whether two questions are the same, but for an instruction that one of them adds."""
    return a == b or (min(len(a), len(b)) >= _SHORTEST_PART and (a in b or b in a))


def _without_copies(task_set: TaskSet, copies: set[str]) -> TaskSet:
    if len(copies) == len(task_set.tasks):
        raise SetupError(
            f"Every task of {task_set.name} is held out for validation. "
            "Give other tasks to train on, lower --val-size, or give other --val-tasks."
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


def _essence(task: Task) -> tuple[bytes, str]:
    """Return what the rows of one task share, although each may have another worked solution."""
    # Without a known answer, a hidden field may be the task itself, such as the word to guess.
    if answer := _answer(task):
        with fields.located(task.origin):
            task = replace(task, fields=hiding.without_solutions(task.fields))
    return content_of(task), answer


def _without(row: Json, names: fields.Names) -> Json:
    return {name: value for name, value in row.items() if not fields.is_among(name, names)}


def _digest(row: Json) -> bytes:
    return hashlib.sha256(orjson.dumps(row, option=orjson.OPT_SORT_KEYS)).digest()
