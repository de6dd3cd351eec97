"""Turns what an agent returned into a reward."""

import asyncio
import copy
import inspect
import math
import numbers
from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from rolltap.errors import RolltapError, SetupError
from rolltap.rewards import graders
from rolltap.rewards.code import Program, RunCommand
from rolltap.rewards.scoring_pool import CannotGrade
from rolltap.tasks import answers
from rolltap.tasks.fields import BadField
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils import plugins
from rolltap.utils.json import Json

# For tasks that arrive one at a time. Each gets the grader that fits it, so their order cannot matter.
BY_TASK = "fitting"
NO_REWARD = 'The agent returned no reward. Return {"reward": ...}, or pass --evaluator.'
_PROBLEMS_SHOWN = 10

Grader = Callable[[Json, object], Awaitable[float]]
Function = TypeVar("Function", bound=Callable[..., Any])


class RewardError(RolltapError):
    """The rollout has no usable reward. That is never the same as a reward of 0."""

    code = "invalid_reward"


class _Check(Protocol):
    async def score(self, reply: str) -> float: ...


_TEXT_GRADERS: dict[str, Callable[[Json], _Check]] = {
    "math": graders.Math,
    "choice": graders.MultipleChoice,
    "exact": graders.Exact,
    "f1": graders.F1,
    "countdown": graders.Countdown,
    "reasoning-gym": graders.Gym,
}


def evaluator(function: Function) -> Function:
    """Mark a function of `(task, result)`, sync or async, as an evaluator. It returns a finite reward.

    `task` has the task's fields, and `result` is whatever the agent returned.
    """
    _check_signature(function, getattr(function, "__name__", repr(function)))
    return function


def checked_reward(value: object) -> float:
    """A finite number. True and False count as 1 and 0, so that a comparison can be returned as it is."""
    if value is None:
        raise RewardError("The reward is missing. Return a number, and 0 for a wrong answer.")
    if not isinstance(value, numbers.Real | Decimal | np.bool_):
        raise RewardError(f"The reward must be a number, not the {type(value).__name__} {value!r:.80}.")
    try:
        reward = float(value)
    except (OverflowError, ValueError):
        raise RewardError("The reward does not fit a float. Return a finite number.") from None
    if not math.isfinite(reward):
        raise RewardError(f"The reward is {reward}. Return a finite number.")
    return reward


def choose_grader(tasks: TaskSet, name: str | None, sandbox: RunCommand | None) -> Grader | None:
    """The grader that `--evaluator` names, or else the tasks' own. Every task is checked against it first."""
    name = name or tasks.grader
    if name is None:
        return None
    if ":" in name:
        return _own(name)
    make = _fitting if name == BY_TASK else _built_in(name, sandbox)
    if name != BY_TASK:
        _check_tasks(tasks, name, make)

    async def grade(task: Json, result: object) -> float:
        try:
            check = make(task)
            if (reply := answers.reply_text(result)) is None:
                raise RewardError(
                    f"The agent returned {result!r:.120}, which holds no answer. "
                    'Return a string or {"answer": ...}.'
                )
            return await check.score(answers.without_thinking(reply))
        except (BadField, CannotGrade) as error:
            raise RewardError(f"The {name} grader failed: {error}") from error

    return grade


def _check_tasks(tasks: TaskSet, name: str, make: Callable[[Json], _Check]) -> None:
    problems = []
    for task in tasks.tasks:
        try:
            make(task.fields)
            if tasks.from_file:
                answers.check_as_saved(task.fields, name)
        except BadField as error:
            problems.append(f"{task.origin}: the {name} grader cannot check this task: {error}")
    if problems:
        more = [f"And {len(problems) - _PROBLEMS_SHOWN} more."] if problems[_PROBLEMS_SHOWN:] else []
        raise SetupError("\n".join(problems[:_PROBLEMS_SHOWN] + more))


def _fitting(fields: Json) -> _Check:
    name = answers.fitting_grader([Task("", fields, "The task")])
    if name is None:
        raise RewardError(NO_REWARD)
    answers.check_as_saved(fields, name)
    return _TEXT_GRADERS[name](fields)


def _built_in(name: str, sandbox: RunCommand | None) -> Callable[[Json], _Check]:
    if name == "code":
        if sandbox is None:
            raise SetupError(
                "These tasks are graded by running the model's code, which needs a sandbox. "
                "Pass `--sandbox ARN`, a URL, or `local`."
            )
        return partial(Program, sandbox=sandbox)
    if name not in _TEXT_GRADERS:
        raise SetupError(
            f"There is no grader {name!r}. Choose from {', '.join(_TEXT_GRADERS)} and code, "
            "or name your own as module:function."
        )
    if name == "reasoning-gym":
        graders.Gym.require_library()
    return _TEXT_GRADERS[name]


def _own(spec: str) -> Grader:
    function = _check_signature(plugins.load_object(spec), spec)

    async def grade(task: Json, result: object) -> float:
        try:
            # A copy, because the other attempts at this task share its fields.
            value = await plugins.call(function, copy.deepcopy(task), result)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # The boundary with the user's program, which may raise anything.
            raise RewardError(f"The evaluator {spec} raised {plugins.describe(error)}") from error
        return checked_reward(value)

    return grade


def _check_signature(function: object, name: str) -> Callable[..., Any]:
    problem = SetupError(f"The evaluator {name} must be a function of two arguments: (task, result).")
    if not callable(function):
        raise problem
    try:
        inspect.signature(function).bind("task", "result")
    except (TypeError, ValueError):
        raise problem from None
    return function
