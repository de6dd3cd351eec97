"""The fields that Rolltap itself reads from a task, under the names that people give them."""

import json
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

from rolltap.utils.json import Json

Names = tuple[str, ...]

# The first name that a task fills in wins.
ID = ("id", "task_id")
MESSAGES = ("messages",)
PROMPT = ("prompt", "question", "problem", "instruction", "query", "input")
SYSTEM = ("system", "system_prompt")
ANSWER = ("answer", "ground_truth", "expected_answer", "expected_output", "expected", "reference", "target")
CHOICES = ("choices", "options")
IMAGES = ("images", "image")


class BadField(ValueError):
    """Raised where the task's origin is not known. The caller puts it in front."""


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """`Task ID`, `taskId` and `task_id` are one name."""
    return re.sub(r"[\s_-]", "", name).casefold()


def is_among(name: str, names: Names) -> bool:
    return fold(name) in map(fold, names)


def is_known(name: str) -> bool:
    return is_among(name, ID + MESSAGES + PROMPT + SYSTEM + ANSWER + CHOICES)


def has(fields: Json, names: Names) -> bool:
    return any(is_among(key, names) and _filled(value) for key, value in fields.items())


def find(fields: Json, names: Names) -> Any:
    """The first value under one of the names that is neither null nor blank."""
    for name in names:
        found = {key: value for key, value in fields.items() if fold(key) == fold(name) and _filled(value)}
        if len(found) > 1 and name not in found:
            raise BadField(f"{' and '.join(map(repr, found))} both stand for `{name}`. Rename one.")
        if found:
            return found.get(name, next(iter(found.values())))
    return None


def find_text(fields: Json, names: Names) -> str | None:
    value = find(fields, names)
    if isinstance(value, list | dict):
        raise BadField(f"`{names[0]}` must be text or a number, not {value!r:.60}.")
    return None if value is None else as_text(value)


def find_list(fields: Json, names: Names) -> list[Any] | None:
    """A list, which in a CSV cell is written as JSON."""
    value = find(fields, names)
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = value
    if value is not None and not isinstance(parsed, list):
        raise BadField(f'`{names[0]}` must be a JSON list, such as ["a", "b"], not {value!r:.60}.')
    return parsed if isinstance(parsed, list) else None


def choices(fields: Json) -> list[str]:
    options = find_list(fields, CHOICES) or []
    if len(options) > 26 or not all(isinstance(option, str | int | float) for option in options):
        raise BadField("`choices` must be a list of at most 26 texts.")
    return [as_text(option) for option in options]


def as_text(value: object) -> str:
    """Numbers are written out: 18.0 is "18", and 1e-07 holds no `e` to be taken for Euler's number."""
    return format(Decimal(str(value)).normalize(), "f") if isinstance(value, float) else str(value)


def _filled(value: object) -> bool:
    return bool(value.strip()) if isinstance(value, str) else value is not None
