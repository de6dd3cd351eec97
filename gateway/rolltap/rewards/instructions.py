"""Holds the `ifeval` grader, which passes a reply that follows every one of a task's instructions."""

import asyncio
import inspect
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import msgspec

from rolltap.errors import missing_extra
from rolltap.rewards.instruction_checks import CHECKS, known_languages
from rolltap.tasks.fields import BadField, find_list
from rolltap.utils.json import Json

INSTRUCTIONS = ("instruction_id_list",)


class Instructions:
    def __init__(self, task: Json) -> None:
        names = find_list(task, INSTRUCTIONS)
        arguments = find_list(task, ("kwargs",)) or []
        if (
            not names
            or len(names) != len(arguments)
            or not all(isinstance(given, dict) for given in arguments)
        ):
            raise BadField(
                "it needs `instruction_id_list`, and `kwargs` with an object for each instruction."
            )
        self.checks = list(map(_check, names, arguments))

    @staticmethod
    def require_library() -> None:
        if find_spec("langdetect") is None:
            raise missing_extra("benchmarks", "The ifeval grader")

    async def score(self, reply: str) -> float:
        # Saying nothing would follow every instruction that only forbids something.
        if not re.search(r"[^\W_]", reply):
            return 0.0
        # Detecting a language takes many milliseconds.
        return float(await asyncio.to_thread(lambda: all(check(reply.strip()) for check in self.checks)))


def _check(name: object, arguments: Json) -> Callable[[str], bool]:
    if not isinstance(name, str) or name not in CHECKS:
        raise BadField(
            f"{name!r:.60} is none of IFEval's {len(CHECKS)} instructions. Correct it, or delete it."
        )
    _, *parameters = inspect.signature(CHECKS[name]).parameters.values()
    given = {key: value for key, value in arguments.items() if value is not None}
    if given.keys() != {parameter.name for parameter in parameters}:
        wanted = ", ".join(parameter.name for parameter in parameters) or "no arguments"
        raise BadField(
            f"{name} takes {wanted}, and its `kwargs` has {', '.join(given) or 'none'}. Correct that."
        )
    for parameter in parameters:
        try:
            given[parameter.name] = msgspec.convert(given[parameter.name], parameter.annotation, strict=False)
        except msgspec.ValidationError as error:
            raise BadField(f"the `{parameter.name}` of {name} is wrong: {error}. Correct it.") from None
    if "language" in given and given["language"] not in known_languages():
        raise BadField(f"its language {given['language']!r:.20} cannot be detected. Give a code such as de.")
    return partial(CHECKS[name], **given)
