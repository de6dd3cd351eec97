"""Recognises the copies of held-out tasks, which another set may store in another shape."""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import orjson

from rolltap.errors import SetupError
from rolltap.tasks import chats, fields, harbor
from rolltap.tasks.environments import VERIFIERS, environment_of
from rolltap.tasks.likeness import NUMBERING, Likeness, Setting, decisive
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils.json import Json

_NAMES = (*fields.ID, harbor.FOLDER_FIELD)
# A question with more answers than this is a prompt that different tasks share, such as "Guess the word.".
_MOST_ANSWERS = 2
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
        row = _without(row, NUMBERING)
        if isinstance(extra := row.get(fields.EXTRA_INFO), dict):
            row[fields.EXTRA_INFO] = _without(extra, (*_NAMES, *NUMBERING))
    return _digest(row or task.fields)


def rank_of(task: Task) -> bytes:
    """Return the digest by which tasks are held out. It never changes, so that stored runs can resume."""
    row = task.fields | task.padded
    return _digest(_without(row, _NAMES) or row)


class _Settings:
    """The settings of some tasks, indexed so that thousands of tasks can share a prompt."""

    def __init__(self, settings: Iterable[Setting]) -> None:
        self._by_names: dict[frozenset[str], list[Setting]] = defaultdict(list)
        for setting in settings:
            self._by_names[frozenset(setting)].append(setting)
        self._values: dict[tuple[frozenset[str], tuple[str, ...]], set[tuple[bytes, ...]]] = {}

    def agree_with(self, setting: Setting) -> bool:
        """Say whether one of them has the same value in every field that both have."""
        for names, settings in self._by_names.items():
            shared = tuple(sorted(names.intersection(setting)))
            if (names, shared) not in self._values:
                self._values[names, shared] = {tuple(one[name] for name in shared) for one in settings}
            if tuple(setting[name] for name in shared) in self._values[names, shared]:
                return True
        return False


class _HeldOut:
    def __init__(self, tasks: list[Task]) -> None:
        self._contents = set(map(content_of, tasks))
        self._by_question = _by_question(tasks)
        self._by_answer: dict[str, dict[str, Likeness]] = defaultdict(dict)
        for question, alike in self._by_question.items():
            for held in alike:
                if held.answer:
                    self._by_answer[held.answer][question] = held

    def copies_in(self, tasks: list[Task]) -> set[str]:
        """Return the IDs of the tasks that are held out, in this form or in another."""
        copies = {task.id for task in tasks if content_of(task) in self._contents}
        for question, alike in _by_question(tasks).items():
            questions = {question} & self._by_question.keys()
            for answer in {one.answer for one in alike}:
                with_same_answer = self._by_answer.get(answer, {})
                questions.update(text for text, held in with_same_answer.items() if held.overlaps(alike[0]))
            for text in questions:
                copies.update(one.task.id for one in _copies(alike, self._by_question[text]))
        return copies


def _by_question(tasks: list[Task]) -> dict[str, list[Likeness]]:
    groups = defaultdict(list)
    for likeness in map(Likeness, tasks):
        if likeness.question:
            groups[likeness.question].append(likeness)
    return groups


def _copies(alike: list[Likeness], held: list[Likeness]) -> list[Likeness]:
    """Return the copies among tasks that ask what some held-out tasks ask."""
    by_secret = defaultdict(list)
    for one in held:
        by_secret[one.secret].append(one.setting)
    settings = {secret: _Settings(group) for secret, group in by_secret.items()}
    is_lone = _have_one_setting(alike) and _have_one_setting(held)
    is_prompt = len({one.secret for one in (*alike, *held)}) > _MOST_ANSWERS
    if is_lone and not is_prompt:
        # One question may have been answered in two ways.
        settings = dict.fromkeys((one.secret for one in alike), _Settings(one.setting for one in held))

    def is_copy(one: Likeness) -> bool:
        # Where nothing shows that tasks share the question, an unknown field may be just a set's own note.
        has_notes = is_lone and (
            (bool(one.answer) and one.answer == held[0].answer)
            or one.task.fields.keys() != held[0].task.fields.keys()
        )
        setting = decisive(one.setting) if has_notes else one.setting
        return one.secret in settings and settings[one.secret].agree_with(setting)

    return list(filter(is_copy, alike))


def _have_one_setting(alike: list[Likeness]) -> bool:
    """Say whether no field has two values among these tasks."""
    seen: Setting = {}
    return all(seen.setdefault(name, value) == value for one in alike for name, value in one.setting.items())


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


def _without(row: Json, names: fields.Names) -> Json:
    return {name: value for name, value in row.items() if not fields.is_among(name, names)}


def _digest(row: Json) -> bytes:
    return hashlib.sha256(orjson.dumps(row, option=orjson.OPT_SORT_KEYS)).digest()
