"""Loads what `--evaluator` names: a built-in grader, a judge or a function of the user's."""

import asyncio
import copy
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar, overload

import pyarrow as pa

from rolltap.agentcore.evidence import causes, is_outage
from rolltap.config import JudgeConfig
from rolltap.errors import InfrastructureFailure, RewardError, SetupError, Unavailable
from rolltap.rewards import judges
from rolltap.rewards.code import RunCommand
from rolltap.rewards.conversations import Transcript, conversation_of
from rolltap.rewards.grading import BY_TASK, NO_REWARD, built_in_grader, require_fitting
from rolltap.rewards.trl_functions import TrlFunction, completion_of, has_trl_signature
from rolltap.rewards.values import REWARD_FIELDS
from rolltap.tasks.environments import environment_of
from rolltap.tasks.task import TaskSet
from rolltap.utils import plugins
from rolltap.utils.json import Json
from rolltap.utils.weights import split_weight

# `evaluator` marks a group evaluator with this attribute.
_BY_GROUP = "_rolltap_by_group"
_IS_EVALUATOR = "_rolltap_evaluator"

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Evaluator:
    # This takes a task, a result, and what `read` returned, if it is set. By group, the last two are lists.
    score: Callable[..., Awaitable[object]]
    # This takes from a session's rows what `score` needs, such as the conversation.
    read: Callable[[pa.Table], object] | None = None
    by_group: bool = False
    # A built-in evaluator keeps its own time limits, and tells its outages from its failures.
    is_built_in: bool = False
    # An evaluator that blocks runs on a thread.
    blocks: bool = False
    # This says whether the evaluator can score a task.
    fits: Callable[[Json], bool] = lambda task: True
    # This says whether it scores a task by the rewards in the agent's result.
    relays: Callable[[Json], bool] = lambda task: False

    async def __call__(self, task: Json, result: object, from_rows: object = None) -> object:
        return await self.score(task, result, *([from_rows] if self.read else []))


class Part(NamedTuple):
    """A part is one evaluator of a sum. Its name is that of its metric."""

    name: str
    weight: float
    evaluator: Evaluator


@dataclass(frozen=True)
class WeightedSum:
    """Several evaluators score each rollout, and their weighted rewards are added."""

    parts: list[Part]

    @property
    def by_group(self) -> bool:
        return any(part.evaluator.by_group for part in self.parts)

    def fits(self, task: Json) -> bool:
        return any(part.evaluator.fits(task) for part in self.parts)

    def relays(self, task: Json) -> bool:
        return any(part.evaluator.relays(task) for part in self.parts)


@overload
def evaluator(function: Function, *, group: bool = False) -> Function: ...
@overload
def evaluator(*, group: bool = False) -> Callable[[Function], Function]: ...
def evaluator(function: Callable[..., Any] | None = None, *, group: bool = False) -> Callable[..., Any]:
    """Mark a function of `(task, result)`, sync or async, as an evaluator.

    `task` has the task's fields, and `result` is whatever the agent returned. A parameter called
    `conversation` gets the messages. It returns a finite reward, or a dict with `reward`, `rewards`,
    `turn_rewards`, `metrics` and `reason`. A reward function of TRL's, `(completions, **kwargs)`, also works.

    Args:
        group: The function takes all of a task's `results`, and may take its `conversations`. It returns a
            reward for each.
    """
    if function is None:
        return partial(evaluator, group=group)
    if not has_trl_signature(function):
        _conversation_parameter(function, getattr(function, "__name__", repr(function)), group)
    if group:
        setattr(function, _BY_GROUP, True)
    # A bound method takes no attribute.
    with suppress(AttributeError):
        setattr(function, _IS_EVALUATOR, True)
    return function


def is_marked_evaluator(function: object) -> bool:
    return getattr(function, _IS_EVALUATOR, False) is True


def choose_evaluators(
    tasks: TaskSet, entries: Sequence[str], sandbox: RunCommand | None, judge: JudgeConfig
) -> Evaluator | WeightedSum | None:
    """Return what scores a run: the values of `--evaluator`, or without any, the tasks' own grader."""
    weighted = list(map(split_weight, entries))
    if {spec for spec, _ in weighted} == {BY_TASK}:
        require_fitting(tasks)
    if [weight for _, weight in weighted] in ([], [1]):
        return choose_grader(tasks, weighted[0][0] if weighted else None, sandbox, judge)
    parts = []
    uses: Counter[str] = Counter()
    for spec, weight in weighted:
        name = _metric_name(spec)
        uses[name] += 1
        name += f"_{uses[name]}" if uses[name] > 1 else ""
        parts.append(Part(name, weight, _load(tasks, spec, sandbox, judge)))
    return WeightedSum(parts)


def choose_grader(
    tasks: TaskSet, name: str | None, sandbox: RunCommand | None, judge: JudgeConfig | None = None
) -> Evaluator | None:
    """Return the evaluator of this name, or else the tasks' grader. Every task is checked against it."""
    judge = judge or JudgeConfig()
    if judge.rubric and name is None:
        raise SetupError("--rubric is for a judge. Add --evaluator rubric, or --evaluator ranking.")
    if name is None and tasks.grader == BY_TASK:
        # The agent's own rewards count in any case, so only the graders are needed.
        return _built_in(tasks, BY_TASK, sandbox)
    name = name or tasks.grader
    return None if name is None else _load(tasks, name, sandbox, judge)


def _load(tasks: TaskSet, name: str, sandbox: RunCommand | None, judge: JudgeConfig) -> Evaluator:
    if name == "rubric":
        return Evaluator(judges.RubricJudge(judge).score, conversation_of, is_built_in=True)
    if name == "ranking":
        return Evaluator(judges.RankingJudge(judge).score, conversation_of, by_group=True, is_built_in=True)
    if ":" in name:
        return _users_function(name, tasks)
    grader = _built_in(tasks, name, sandbox)
    return _with_environments(grader) if name == BY_TASK else grader


def _built_in(tasks: TaskSet, name: str, sandbox: RunCommand | None) -> Evaluator:
    grade, fits = built_in_grader(tasks, name, sandbox)
    return Evaluator(grade, Transcript, is_built_in=True, fits=fits)


def _with_environments(grader: Evaluator) -> Evaluator:
    """Return an evaluator that gives an environment's task the rewards that it gets without --evaluator."""

    def relays(task: Json) -> bool:
        return environment_of(task) is not None

    async def score(task: Json, result: object, transcript: Transcript) -> object:
        if not relays(task):
            return await grader(task, result, transcript)
        fields = result if isinstance(result, Mapping) else {}
        rewards = {name: fields[name] for name in REWARD_FIELDS if name in fields and name != "metrics"}
        if "reward" not in rewards and grader.fits(task):
            rewards["reward"] = await grader(task, result, transcript)
        if not rewards:
            raise RewardError(NO_REWARD)
        return rewards

    return replace(grader, score=score, fits=lambda task: relays(task) or grader.fits(task), relays=relays)


def _metric_name(spec: str) -> str:
    if not isinstance(spec, plugins.FunctionSpec):
        return spec.rpartition(":")[2]
    function = spec.function.func if isinstance(spec.function, partial) else spec.function
    return getattr(function, "__name__", type(function).__name__)


def _users_function(spec: str, tasks: TaskSet) -> Evaluator:
    function: Any = plugins.load_object(spec)
    by_group = getattr(function, _BY_GROUP, False)
    with_score = partial(Evaluator, by_group=by_group, blocks=not inspect.iscoroutinefunction(function))
    if has_trl_signature(function):
        trl_function = TrlFunction(function, spec, tasks)

        async def score_completions(task: Json, result: object, completions: Any) -> object:
            with _blaming(spec):
                rewards = await trl_function.score(task, completions if by_group else [completions])
            return rewards if by_group else rewards[0]

        return with_score(score_completions, completion_of)
    parameter = _conversation_parameter(function, spec, by_group)

    async def score(task: Json, result: object, conversation: object = None) -> object:
        bound = partial(function, **{parameter: conversation}) if parameter else function
        with _blaming(spec):
            # The other attempts at this task share its fields, so the function gets a copy.
            return await plugins.call(bound, copy.deepcopy(task), result)

    return with_score(score, conversation_of if parameter else None)


@contextmanager
def _blaming(spec: str) -> Iterator[None]:
    """Turn whatever the user's function raises into an outage or a failure of the rollout."""
    try:
        yield
    except asyncio.CancelledError:
        raise
    except BaseException as error:  # This is the boundary with the user's program, which may raise anything.
        message = f"The evaluator {spec} raised {plugins.describe(error)}"
        is_down = is_outage(error, None) or any(
            isinstance(cause, InfrastructureFailure) for cause in causes(error)
        )
        raise (Unavailable if is_down else RewardError)(message) from error


def _conversation_parameter(function: Any, name: str, by_group: bool) -> str | None:
    """Return the name of the parameter that takes the conversation, if any. Refuse other signatures."""
    results, wanted = ("results", "conversations") if by_group else ("result", "conversation")
    try:
        signature = inspect.signature(function)
        asked = {wanted: None} if wanted in list(signature.parameters)[2:] else {}
        signature.bind("task", "result", **asked)
    except (TypeError, ValueError):
        raise SetupError(
            f"The evaluator {name} must be a function of two arguments: (task, {results}). "
            f"A third must be called `{wanted}`. A reward function of TRL's takes (completions, **kwargs)."
        ) from None
    return wanted if asked else None
