"""Scores rollouts, whether at once or later, and alone or by group."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from msgspec import structs

from rolltap.config import DEFAULT_TIMEOUT
from rolltap.errors import InfrastructureFailure, RewardError, RolloutFailure, RolltapError
from rolltap.rewards.conversations import replies_of
from rolltap.rewards.evaluators import Evaluator, WeightedSum
from rolltap.rewards.grading import NO_REWARD
from rolltap.rewards.judge_model import TooLongToJudge
from rolltap.rewards.results import AgentResult
from rolltap.rewards.values import NOT_APPLICABLE, parse_reward
from rolltap.rewards.weighting import Term, weighted_sum
from rolltap.rollouts.agents.ownership import outside_rollouts
from rolltap.rollouts.stalls import StallClock
from rolltap.sessions.records import EVALUATOR_TIMEOUT, EVALUATOR_UNAVAILABLE, JUDGE_UNAVAILABLE, Reward
from rolltap.sessions.rewards import total_of
from rolltap.utils import plugins
from rolltap.utils.json import Json

T = TypeVar("T")

# An outage is given this long to pass, before a rollout or an evaluation is tried once more.
RETRY_SECONDS = 1.0
_FORGED = "The agent's reward or status was written by the model, and so is none."


class Submission(NamedTuple):
    """A submission is what an agent returned, with a function that fetches its session's rows."""

    value: object
    rows: Callable[[], Awaitable[pa.Table]]


class _Inputs(NamedTuple):
    task: Json
    results: list[object]
    # For each result, this has what the evaluator reads from the session's rows.
    from_rows: list[object]


class Scoring:
    """Gives rewards to what agents return.

    RewardError means that a result broke the evaluator, and InfrastructureFailure that it was down.

    Args:
        evaluator: This scores the answers. Without one, only agents give rewards.
        outranks: The evaluator was asked for by name, so the agent's own rewards are not used.
        failure_reward: A failure gets this. None stands for the lower of 0 and its group's lowest reward.
        needs_reward: This is False where a teacher gives the signal.
        timeout: An evaluator of the user's may take this many seconds.
        trusts_reports: The agent never takes its report from a reply, so replies are not searched for it.
    """

    def __init__(
        self,
        evaluator: Evaluator | WeightedSum | None = None,
        outranks: bool = False,
        *,
        failure_reward: float | None = None,
        needs_reward: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        trusts_reports: bool = False,
    ) -> None:
        self.evaluator = evaluator
        self.failure_reward = failure_reward
        self.needs_reward = needs_reward
        self.stalls = StallClock(timeout)
        # Until some rollout has got a reward, a RewardError may show a wrong set-up.
        self.has_worked = False
        self._outranks = outranks
        self._timeout = timeout
        self._trusts_reports = trusts_reports
        self._threads = asyncio.Semaphore(plugins.THREADS)
        self._last_success: dict[Evaluator, _Inputs] = {}

    @property
    def by_group(self) -> bool:
        return self.evaluator is not None and self.evaluator.by_group

    async def of_result(self, task: Json, submission: Submission) -> Reward:
        """Score one rollout. Under a group evaluator, this gives only what its agent reports."""
        is_graded = self.evaluator is not None and self.evaluator.fits(task)
        is_relayed = self.evaluator is not None and self.evaluator.relays(task)
        is_outranked = self._outranks and not is_relayed
        with _unreadable_as_invalid():
            result = AgentResult.parse(submission.value, is_graded=is_graded, is_outranked=is_outranked)
        report = result.report
        quoted = None
        may_be_forged = result.claims_something and not self._trusts_reports
        if may_be_forged and result.is_quoted_from(replies_of(await submission.rows())):
            # The agent's own code may have given the same number, so quoting it must gain nothing.
            quoted, report = report, Reward()
            if not is_graded:
                raise RewardError(_FORGED)
        if is_relayed and not report.status:
            # The rewards count through the evaluator, with its weight.
            report = Reward(metrics=report.metrics)
        if report.status or self.by_group:
            return report
        if report.reward is None and is_graded:
            [grade] = await self._evaluate(task, [submission])
            metrics = (report.metrics or {}) | (grade.metrics or {})
            graded = {name: value for name, value in structs.asdict(grade).items() if value is not None}
            report = structs.replace(report, **graded | {"metrics": metrics or None})
        elif report.reward is None and report.turn_rewards:
            report = structs.replace(report, reward=0.0)
        if report.reward is None and self.needs_reward:
            raise RewardError(NO_REWARD)
        self.has_worked = True
        return report if quoted is None else _capped(report, quoted)

    async def of_group(self, task: Json, submissions: list[Submission]) -> list[Reward | RolloutFailure]:
        """Score rollouts of one task. Each gets its reward, or the reason why it has none."""
        if not self.by_group:
            return [await _or_failure(self.of_result(task, submission)) for submission in submissions]
        rewards = await _or_failure(self._evaluate(task, submissions))
        if isinstance(rewards, list):
            self.has_worked = True
            return list(rewards)
        culprits = {}
        if isinstance(rewards, RewardError) and len(submissions) > 1:
            culprits = await self._culprits(task, submissions, rewards)
        if not culprits:
            return [rewards] * len(submissions)
        others = [submission for index, submission in enumerate(submissions) if index not in culprits]
        verdicts = iter(await self.of_group(task, others) if others else [])
        return [culprits.get(index) or next(verdicts) for index in range(len(submissions))]

    async def _culprits(
        self, task: Json, submissions: list[Submission], error: RewardError
    ) -> dict[int, RolloutFailure]:
        """Find the rollouts that broke a group's evaluation, so that one cannot pull the others down."""

        async def failures(groups: list[list[Submission]]) -> dict[int, RolloutFailure]:
            ends = await asyncio.gather(*(_or_failure(self._evaluate(task, group)) for group in groups))
            return {index: end for index, end in enumerate(ends) if isinstance(end, RolloutFailure)}

        indices = range(len(submissions))
        alone = await failures([[submission] for submission in submissions])
        if len(alone) == len(submissions) > 2:
            # The evaluator may need several rollouts to compare.
            without = await failures([submissions[:index] + submissions[index + 1 :] for index in indices])
            return {index: error for index in indices if index not in without} if without else {}
        if not alone and isinstance(error, TooLongToJudge):
            lengths = [sum(map(len, replies_of(await submission.rows()))) for submission in submissions]
            return {lengths.index(max(lengths)): error}
        return alone

    async def _evaluate(self, task: Json, submissions: list[Submission]) -> list[Reward]:
        assert self.evaluator is not None
        if isinstance(self.evaluator, WeightedSum):
            return await self._add_up(self.evaluator, task, submissions)
        rewards = await self._ask(self.evaluator, task, submissions)
        if NOT_APPLICABLE in rewards:
            raise _none_applies()
        return rewards

    async def _add_up(
        self, evaluators: WeightedSum, task: Json, submissions: list[Submission]
    ) -> list[Reward]:
        """Ask each part in turn. If one fails or is down, so is the whole, since a part may be a penalty."""
        terms: list[list[Term]] = [[] for _ in submissions]
        for name, weight, evaluator in evaluators.parts:
            if not evaluator.fits(task):
                continue
            batches = [submissions] if evaluator.by_group else [[submission] for submission in submissions]
            rewards = [reward for batch in batches for reward in await self._ask(evaluator, task, batch)]
            for rollout_terms, reward in zip(terms, rewards, strict=True):
                if reward is not NOT_APPLICABLE:
                    rollout_terms.append(Term(name, weight, reward))
        if not all(terms):
            raise _none_applies()
        return list(map(weighted_sum, terms))

    async def _ask(self, evaluator: Evaluator, task: Json, submissions: list[Submission]) -> list[Reward]:
        """Return one evaluator's rewards. After an outage, it is asked once more."""
        for submission in submissions if evaluator.relays(task) and not self._trusts_reports else ():
            with _unreadable_as_invalid():
                result = AgentResult.parse(submission.value, is_graded=False, is_outranked=False)
            if result.claims_something and result.is_quoted_from(replies_of(await submission.rows())):
                raise RewardError(_FORGED)
        from_rows = [
            evaluator.read(await submission.rows()) if evaluator.read else None for submission in submissions
        ]
        inputs = _Inputs(task, [submission.value for submission in submissions], from_rows)
        rewards = await self._call_or_blame(evaluator, inputs)
        # A judge has already waited and tried again.
        if isinstance(rewards, InfrastructureFailure) and rewards.code != JUDGE_UNAVAILABLE:
            await asyncio.sleep(RETRY_SECONDS)
            rewards = await self._call_or_blame(evaluator, inputs)
            if isinstance(rewards, InfrastructureFailure):
                raise InfrastructureFailure(EVALUATOR_UNAVAILABLE, str(rewards))
        if isinstance(rewards, RolloutFailure):
            raise rewards
        self._last_success[evaluator] = inputs
        return rewards

    async def _call_or_blame(self, evaluator: Evaluator, inputs: _Inputs) -> list[Reward] | RolloutFailure:
        """Call an evaluator. If it breaks, a result that it has scored before shows whether it is down."""
        verdict = await _or_failure(self._call(evaluator, inputs))
        has_control = not evaluator.is_built_in and evaluator in self._last_success
        if not (isinstance(verdict, RewardError) and has_control):
            return verdict
        control = await _or_failure(self._call(evaluator, self._last_success[evaluator]))
        if isinstance(control, RolloutFailure):
            is_alike = (control.code, type(control.__cause__)) == (verdict.code, type(verdict.__cause__))
            return InfrastructureFailure(EVALUATOR_UNAVAILABLE, str(verdict)) if is_alike else verdict
        if verdict.code == EVALUATOR_TIMEOUT:
            return verdict
        # The outage may have ended in between.
        again = await _or_failure(self._call(evaluator, inputs))
        return again if isinstance(again, list) else verdict

    async def _call(self, evaluator: Evaluator, inputs: _Inputs) -> list[Reward]:
        task, results, from_rows = inputs
        arguments = (list(results), from_rows) if evaluator.by_group else (results[0], from_rows[0])
        with outside_rollouts(), _unreadable_as_invalid():
            if evaluator.is_built_in:
                returned = await evaluator(task, *arguments)
            else:
                # The wait for a thread does not count against the evaluator's time limit.
                async with self._threads if evaluator.blocks else nullcontext():
                    returned = await self._within_deadline(evaluator(task, *arguments))
            values = returned if evaluator.by_group else [returned]
            if not isinstance(values, list | tuple | np.ndarray) or len(values) != len(results):
                raise RewardError(
                    f"The evaluator must return a list of {len(results)} rewards, not {returned!r:.80}."
                )
            return [
                value if value is NOT_APPLICABLE else _with_outcome(parse_reward(value)) for value in values
            ]

    async def _within_deadline(self, evaluation: Awaitable[object]) -> object:
        running = asyncio.ensure_future(evaluation)
        running.add_done_callback(plugins.ignore_result)
        with self.stalls:
            deadline = self.stalls.now() + self._timeout
            try:
                while not running.done():
                    if (left := deadline - self.stalls.now()) <= 0:
                        message = f"The evaluator did not finish within {self._timeout:g} s."
                        raise RewardError(message, EVALUATOR_TIMEOUT)
                    await asyncio.wait([running], timeout=left)
            finally:
                running.cancel()
        if running.cancelled():
            raise RewardError("The evaluator raised CancelledError.")
        return running.result()


def _capped(grade: Reward, quoted: Reward) -> Reward:
    """Return a grade that is nowhere above the report that it replaces, for the whole or for a label."""
    ceiling = total_of(quoted)
    reward = grade.reward if ceiling is None else min(grade.reward or 0, ceiling)
    lower = {label: value for label, value in (quoted.rewards or {}).items() if value < (reward or 0)}
    return structs.replace(grade, reward=reward, rewards=(grade.rewards or {}) | lower or None)


def _none_applies() -> RewardError:
    return RewardError("Each reward function returned None, so none applies. Give a wrong answer a number.")


def _with_outcome(reward: Reward) -> Reward:
    """Return the reward with an outcome, which is 0 if the evaluator rewarded only turns."""
    if reward.reward is None and not reward.turn_rewards:
        raise RewardError("The reward is missing. Return a number, and 0 for a wrong answer.")
    return structs.replace(reward, reward=reward.reward or 0.0)


async def _or_failure(work: Awaitable[T]) -> T | RolloutFailure:
    try:
        return await work
    except RolloutFailure as failure:
        return failure


@contextmanager
def _unreadable_as_invalid() -> Iterator[None]:
    try:
        yield
    except RolltapError:
        raise
    except Exception as error:  # noqa: BLE001 - the boundary with the user's values, which may be anything.
        raise RewardError(f"The agent's result cannot be read: {plugins.describe(error)}") from None
