"""Chooses a built-in grader for each task, and checks the tasks against it before a run."""

from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Protocol

from rolltap.agentcore.rate_limits import Rates
from rolltap.agentcore.sandbox import SandboxClient
from rolltap.errors import RewardError, SetupError
from rolltap.rewards import graders
from rolltap.rewards.calls import Calls
from rolltap.rewards.code import SETUP_FIELDS, TEST_FIELDS, Program, RunCommand
from rolltap.rewards.conversations import Transcript
from rolltap.rewards.instructions import INSTRUCTIONS, Instructions
from rolltap.rewards.results import REPORT_FIELDS
from rolltap.rewards.scoring_pool import CannotGrade
from rolltap.tasks import answers, fields, fitting, hiding, references
from rolltap.tasks.environments import environment_of
from rolltap.tasks.fields import BadField
from rolltap.tasks.task import TaskSet
from rolltap.utils.containers import container_engine
from rolltap.utils.json import Json

BY_TASK = fitting.BY_TASK
NO_REWARD = (
    'The agent gave no reward. Return {"reward": ...}, which a program writes to $ROLLTAP_RESULT_FD, '
    "or pass --evaluator."
)
# A grader's answer can also be read from these fields.
_OTHER_ANSWERS: dict[str | None, fields.Names] = {
    "code": (*TEST_FIELDS, *SETUP_FIELDS, "challenge_test_list"),
    "reasoning-gym": ("puzzle",),
}
_PROBLEMS_SHOWN = 10


class _Check(Protocol):
    async def score(self, reply: str) -> float: ...


_TEXT_GRADERS: dict[str, Callable[[Json], _Check]] = {
    "math": graders.Math,
    "choice": graders.MultipleChoice,
    "exact": graders.Exact,
    "f1": graders.F1,
    "countdown": graders.Countdown,
    "reasoning-gym": graders.Gym,
    "ifeval": Instructions,
}


def built_in_grader(
    tasks: TaskSet, name: str, sandbox: RunCommand | None
) -> tuple[Callable[..., Awaitable[float]], Callable[[Json], bool]]:
    """Return a function that grades a task's result, and one that says whether it can grade a task.

    The first also takes the rollout's transcript, which has its tool calls and its cut-off replies.
    """
    if name != BY_TASK:
        _require_grader(name, sandbox)
    is_unchecked = _come_one_by_one(tasks, name)
    for part in () if is_unchecked else tasks.parts():
        _check_tasks(part, name, sandbox)

    async def grade(task: Json, result: object, transcript: Transcript | None = None) -> float:
        chosen = name
        try:
            if name == BY_TASK:
                chosen = _fitting(task, sandbox)
            check = _make_check(task, chosen, sandbox, as_saved=is_unchecked)
            cut_off = transcript.cut_off() if transcript else []
            if isinstance(check, Calls):
                return check.score(transcript.replies()) if transcript and not cut_off else 0.0
            if (reply := _reply_in(result)) is None:
                return 0.0
            # Instructions concern the whole reply, so no part of a cut-off one counts.
            if isinstance(check, Instructions):
                is_all_shown = transcript and transcript.shows_thinking_tags()
                shown = reply if is_all_shown else answers.after_thinking(reply)
                return 0.0 if cut_off else await check.score(shown)
            # An answer that the agent's own code took out of such a reply stands as it is.
            if any(text.strip() and reply.rstrip().endswith(text.strip()) for text in cut_off):
                reply = answers.before_cut(reply)
            return await check.score(answers.without_thinking(reply))
        except (BadField, CannotGrade) as error:
            raise RewardError(f"The {chosen} grader failed: {error}") from error

    return grade, lambda task: name != BY_TASK or _grader_of(task) is not None


def graders_used(tasks: TaskSet, name: str | None) -> dict[str, int]:
    """Count the tasks by their grader. `name` is that of `--evaluator`, or None for the tasks' own."""
    names = [
        "the environment" if name == BY_TASK and environment_of(task.fields) else grader
        for task, grader in zip(tasks.tasks, _graders(tasks, name), strict=True)
    ]
    return dict(Counter(filter(None, names)).most_common())


def require_fitting(tasks: TaskSet) -> None:
    """Refuse tasks with neither a grader nor an environment, for a run that only `fitting` scores."""
    if _come_one_by_one(tasks, BY_TASK):
        return
    _refuse(
        [
            f"{task.origin}: no grader fits this task, and --evaluator {BY_TASK} does not use the agent's "
            "own reward. Give the task an `answer`, or name another evaluator."
            for task, name in zip(tasks.tasks, _graders(tasks, BY_TASK), strict=True)
            if name is None and not environment_of(task.fields)
        ]
    )


def require_gradable(tasks: TaskSet) -> None:
    """Refuse tasks that no built-in grader could score, for a run in which nothing else gives a reward."""
    if _come_one_by_one(tasks, tasks.grader):
        return
    problems = []
    for task, name in zip(tasks.tasks, _graders(tasks, None), strict=True):
        try:
            if name is None:
                raise BadField(_why_ungradable(task.fields))
            if task.set.from_file if task.set else tasks.from_file:
                fitting.check_as_saved(references.standard_fields(task.fields), name)
        except BadField as error:
            problems.append(f"{task.origin}: nothing could score this task: {error}")
    _refuse(problems)


def runs_code(tasks: TaskSet, evaluators: Sequence[str]) -> bool:
    """Say whether the code grader is among these evaluators or, if there are none, the tasks' graders."""
    names: Sequence[str | None] = evaluators or (tasks.grader,)
    return any(name == "code" or "code" in _graders(tasks, name) for name in names)


def sandboxes_for(
    tasks: TaskSet, evaluators: Sequence[str], target: str | None, start_rate: float = Rates.start
) -> SandboxClient | None:
    """Return the client for `--sandbox`. Without that flag, the code grader gets Docker or Podman."""
    if target is None and runs_code(tasks, evaluators):
        target = container_engine()
    return None if target is None else SandboxClient(target, start_rate=start_rate)


def graders_for(graders: Collection[str | None], task: Json) -> set[str | None]:
    """Return the names of those graders that score this task, with the task's own in place of `BY_TASK`."""
    return {_grader_of(task) if name == BY_TASK else name for name in graders} - {None}


def without_answers(graders: Collection[str | None], task: Json) -> Json:
    """Return a task without its reference reply, or anything by which these graders would score it."""
    names = graders_for(graders, task)
    if not names:
        # The program gives the reward itself, and may need the answer for that.
        return hiding.without_reply(task)
    return hiding.without_solutions(
        task, tuple(field for name in names for field in _OTHER_ANSWERS.get(name, ()))
    )


def _come_one_by_one(tasks: TaskSet, name: str | None) -> bool:
    """Say whether these are only a trainer's first task, which must not decide whether the run starts."""
    is_alone = len(tasks.tasks) < 2 and not any(task.set for task in tasks.tasks)
    return name == BY_TASK and not tasks.from_file and is_alone


def _graders(tasks: TaskSet, name: str | None) -> list[str | None]:
    name = name or tasks.grader
    return fitting.graders_of(tasks.tasks) if name == BY_TASK else [name] * len(tasks.tasks)


def _grader_of(task: Json) -> str | None:
    with fields.located("The task"):
        return fitting.grader_of(task)


def _why_ungradable(task: Json) -> str:
    task = references.standard_fields(task)
    if fitting.has_tests(task):
        return "it has tests, which run only if you ask. Pass --evaluator code, or set its `grader` to code."
    if fields.has(task, INSTRUCTIONS):
        return "it has IFEval's instructions. Pass --evaluator ifeval, or set its `grader` to ifeval."
    if isinstance(fields.find(task, fields.ANSWER), list | dict):
        return "its answer is a list or an object. Give one `answer`, with any `aliases`, or an --evaluator."
    if references.reference_reply(task) is not None:
        return "its reference reply marks no final answer. Add an `answer`, or pass an --evaluator."
    return (
        f"it has no answer to compare with (its fields are {', '.join(task)}). "
        "Fill in `answer`, or pass an --evaluator."
    )


def _reply_in(result: object) -> str | None:
    """Return the text of a result, or None if it has no answer. Raise if its shape may hide one."""
    reply = answers.reply_text(result)
    if reply is None and result is not None:
        names = {fields.fold(str(name)) for name in result} if isinstance(result, dict) else {""}
        if names.isdisjoint(answers.RESULT_KEYS) and not names <= set(map(fields.fold, REPORT_FIELDS)):
            raise RewardError(
                f"The agent returned {result!r:.120}, which holds no answer. "
                'Return a string or {"answer": ...}.'
            )
    return reply


def _check_tasks(tasks: TaskSet, name: str, sandbox: RunCommand | None) -> None:
    # The agent may give the reward for a task with no grader. But a blank among answers is a mistake.
    has_answers = any(fields.has(task.fields, fields.ANSWER) for task in tasks.tasks)
    names = _graders(tasks, name)
    for known in set(names).intersection(fitting.GRADERS):
        _require_grader(str(known), sandbox)
    problems = []
    for task, chosen in zip(tasks.tasks, names, strict=True):
        if chosen is None:
            if has_answers and _is_blank(task.fields):
                problems.append(f"{task.origin}: {_why_ungradable(task.fields)}")
        elif chosen not in fitting.GRADERS:
            problems.append(f"{task.origin}: {_unknown_in_field(chosen)}")
        else:
            try:
                _make_check(task.fields, chosen, sandbox, as_saved=tasks.from_file)
            except BadField as error:
                problems.append(f"{task.origin}: the {chosen} grader cannot check this task: {error}")
    _refuse(problems)


def _is_blank(task: Json) -> bool:
    return not fields.has(references.standard_fields(task), fields.ANSWER) and not fitting.has_tests(task)


def _refuse(problems: list[str]) -> None:
    if problems:
        more = [f"And {len(problems) - _PROBLEMS_SHOWN} more."] if problems[_PROBLEMS_SHOWN:] else []
        raise SetupError("\n".join(problems[:_PROBLEMS_SHOWN] + more))


def _fitting(task: Json, sandbox: RunCommand | None) -> str:
    name = fitting.grader_of(task)
    if name is None:
        raise RewardError(NO_REWARD)
    if name not in fitting.GRADERS:
        raise SetupError(f"A task cannot be graded: {_unknown_in_field(name)}")
    _require_grader(name, sandbox)
    return name


def _unknown_in_field(name: str) -> str:
    return (
        f"its `grader` is {name!r:.40}, which is none of {', '.join(fitting.GRADERS)}. "
        "Correct it, rename the field, or pass an --evaluator."
    )


def _require_grader(name: str, sandbox: RunCommand | None) -> None:
    if name not in fitting.GRADERS:
        raise SetupError(
            f"There is no grader {name!r}. Choose from {', '.join(fitting.GRADERS)}, rubric and "
            "ranking, or name your own as module:function."
        )
    if name == "code" and sandbox is None:
        raise SetupError(
            "These tasks are graded by running the model's code, which needs a sandbox. "
            "Pass --sandbox docker, podman, an ARN or a URL."
        )
    if name == "reasoning-gym":
        graders.Gym.require_library()
    if name == "ifeval":
        Instructions.require_library()


def _make_check(task: Json, name: str, sandbox: RunCommand | None, *, as_saved: bool) -> _Check | Calls:
    task = references.standard_fields(task, keep_working=name == "math")
    if as_saved:
        fitting.check_as_saved(task, name)
    if name == "calls":
        return Calls(task)
    return Program(task, sandbox) if name == "code" and sandbox else _TEXT_GRADERS[name](task)
