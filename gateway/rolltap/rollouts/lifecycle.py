"""Opens a rollout's session, runs its agent, scores the result, finishes the session and stops the agent."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from functools import partial
from typing import Any, TypeVar

from msgspec import structs

from rolltap.errors import (
    AgentFailure,
    InfrastructureFailure,
    RewardError,
    RolloutFailure,
    RolltapError,
    SetupError,
)
from rolltap.rewards.values import as_text
from rolltap.rollouts.agents.base import Agent, Job, MayNeedNoModel
from rolltap.rollouts.attempts import Attempt, RolloutSummary
from rolltap.rollouts.disks import full_disk
from rolltap.rollouts.model_access import ForeignOutcome, GatewayAccess
from rolltap.rollouts.results import ResultLog
from rolltap.rollouts.run_log import Began, Ended, Line, RunLog, Stopped
from rolltap.rollouts.scoring import Scoring, Submission
from rolltap.rollouts.supervisor import Supervisor
from rolltap.sessions.records import AGENT_FAILURE, EVALUATOR_TIMEOUT, SCORED, Outcome, SessionSummary
from rolltap.utils.http import without_key
from rolltap.utils.interrupts import uninterrupted

logger = logging.getLogger("rolltap")

T = TypeVar("T")
INTERRUPTED = Outcome(status="excluded", cause="interrupted")
_ERROR_CHARACTERS = 2000


class Lifecycle:
    """Runs single rollouts. It puts into `results` those that a group evaluator is still to score."""

    def __init__(
        self,
        agent: Agent,
        access: GatewayAccess,
        scoring: Scoring,
        results: dict[str, object],
        timeout: float,
        log: RunLog | None,
    ) -> None:
        self.running = 0
        self._agent = agent
        self._access = access
        self._scoring = scoring
        self._results = results
        self._timeout = timeout
        self._log = log
        self._needs_model = not isinstance(agent, MayNeedNoModel) or agent.needs_model
        self._supervisor = Supervisor(access, scoring.stalls)
        self._saved = ResultLog(log.run) if log else None
        self._cleanups: set[asyncio.Task[Any]] = set()

    async def run(self, session_id: str, attempt: Attempt, *, is_retry: bool = False) -> RolloutSummary:
        began = Began(session_id, attempt.task.id, attempt.index, attempt.step)
        since = time.monotonic()
        outcome = INTERRUPTED
        self._write(began)
        self.running += 1
        try:
            outcome = await self._outcome(session_id, attempt)
        finally:
            self.running -= 1
            cleanup = self._spawn(self._clean_up(began, outcome, since, is_retry))
            await uninterrupted(asyncio.wait([cleanup]))
        return cleanup.result()

    async def recover(self) -> list[RolloutSummary]:
        """Stop and finish the rollouts that an earlier process left running."""
        assert self._log is not None
        stops = asyncio.gather(*(self._stop(name, leftover=True) for name in self._log.unstopped))
        ended = await asyncio.gather(*(self._finish(began, INTERRUPTED) for began in self._log.unended))
        await stops
        return ended

    async def aclose(self) -> None:
        while self._cleanups:
            await asyncio.wait(self._cleanups)
        await self._agent.aclose()

    async def _outcome(self, session_id: str, attempt: Attempt) -> Outcome:
        config = await self._access.open(session_id, attempt, requires_calls=self._needs_model)
        has_called = partial(self._access.has_called, session_id)
        job = Job(
            session_id,
            attempt.run_id,
            attempt.task.fields,
            config,
            has_called,
            self._supervisor.run,
            self._timeout,
        )
        try:
            with self._scoring.stalls:
                return await self._run_and_score(job, attempt)
        except RolloutFailure as failure:
            return self._failure_outcome(failure, config.api_key)
        except SetupError as error:
            raise type(error)(without_key(str(error), config.api_key)) from None

    async def _run_and_score(self, job: Job, attempt: Attempt) -> Outcome:
        try:
            value = await self._supervisor.run(self._agent.run, job)
        except AgentFailure as failure:
            if failure.result is None:
                raise
            scored = await self._score(job, attempt, failure.result)
            if scored.status == "excluded":
                return structs.replace(
                    scored, metadata=(scored.metadata or {}) | {AGENT_FAILURE: failure.code}
                )
            failed = self._failure_outcome(failure, job.config.api_key)
            return structs.replace(scored, status=failed.status, cause=failed.cause, metadata=failed.metadata)
        return await self._score(job, attempt, value)

    async def _score(self, job: Job, attempt: Attempt, value: object) -> Outcome:
        key = job.config.api_key
        if self._saved:
            self._saved.save(job.id, attempt.task, attempt.split, value, partial(without_key, key=key))
        try:
            submission = Submission(value, partial(self._access.rows, job.id))
            reward = await self._scoring.of_result(job.payload, submission)
        except RolloutFailure as failure:
            return self._failure_outcome(failure, key)
        if self._scoring.by_group and reward.status is None:
            self._results[job.id] = value
        return Outcome(**structs.asdict(reward))

    def _failure_outcome(self, failure: RolloutFailure, key: str = "") -> Outcome:
        """Return a failure's outcome, with the highest reward that it can get. Its group may lower that."""
        metadata = {"error": without_key(as_text(failure), key)[:_ERROR_CHARACTERS]}
        is_policys = isinstance(failure, AgentFailure) or (
            isinstance(failure, RewardError) and self._scoring.has_worked
        )
        if not is_policys:
            return Outcome(status="excluded", cause=failure.code, metadata=metadata)
        return Outcome(
            self._scoring.failure_reward or 0.0, status="failed", cause=failure.code, metadata=metadata
        )

    async def _clean_up(self, began: Began, outcome: Outcome, since: float, is_retry: bool) -> RolloutSummary:
        stop = self._spawn(self._stop(began.session_id))
        try:
            outcome = await self._unless_disk_is_full(outcome, stop)
            return await self._finish(began, outcome, time.monotonic() - since, is_retry)
        finally:
            await stop

    async def _unless_disk_is_full(self, outcome: Outcome, stop: asyncio.Task[None]) -> Outcome:
        """Exclude a failure if a disk is full even after `stop` has removed what the rollout wrote."""
        run_folder = self._log.run.folder if self._log else None
        has_failed = outcome.status == "failed" or outcome.cause in (RewardError.code, EVALUATOR_TIMEOUT)
        if not (has_failed and full_disk(run_folder)):
            return outcome
        await asyncio.wait([stop])
        if (folder := full_disk(run_folder)) is None:
            return outcome
        message = f"The disk of {folder} is full. {(outcome.metadata or {}).get('error', '')}"
        return self._failure_outcome(InfrastructureFailure("disk_full", message.strip()))

    async def _finish(
        self, began: Began, outcome: Outcome, seconds: float = 0, is_retry: bool = False
    ) -> RolloutSummary:
        session_id = began.session_id
        try:
            summary = await self._access.finish(session_id, outcome, may_have_ended=outcome is INTERRUPTED)
        except RewardError as refusal:
            outcome = self._failure_outcome(refusal)
            summary = await self._access.finish(session_id, outcome)
        except ForeignOutcome as error:
            # Whoever wrote that outcome, the policy must not gain by it.
            outcome = self._failure_outcome(AgentFailure(error.code, str(error)))
            await self._access.overrule(session_id, outcome)
            self._write(Ended(_rollout(began, outcome, None)))
            raise
        rollout = structs.replace(
            _rollout(began, outcome, summary), seconds=round(seconds, 3), is_retry=is_retry
        )
        if not (self._access.has_tokens and self._needs_model):
            rollout = structs.replace(rollout, sampled_tokens=None, total_tokens=None)
        if rollout.status not in SCORED:
            self._results.pop(session_id, None)
        self._write(Ended(rollout))
        return rollout

    async def _stop(self, session_id: str, *, leftover: bool = False) -> None:
        try:
            await self._agent.stop(session_id, leftover=leftover)
        except InfrastructureFailure as error:
            logger.warning("The runtime session %s may still be running: %s", session_id, error)
        else:
            self._write(Stopped(session_id))

    def _write(self, line: Line) -> None:
        if self._log is not None:
            self._log.write(line)

    def _spawn(self, cleanup: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(cleanup)
        self._cleanups.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._cleanups.discard(task)
        # A broken set-up fails every cleanup alike, and the run reports it once.
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, RolltapError):
            logger.error("Winding up a rollout failed", exc_info=error)


def _rollout(began: Began, outcome: Outcome, summary: SessionSummary | None) -> RolloutSummary:
    rollout = partial(RolloutSummary, began.session_id, began.task_id, began.attempt)
    error = (outcome.metadata or {}).get("error")
    if summary is None or summary.status == "open":
        return rollout(outcome.status or "excluded", outcome.reward, outcome.cause, error)
    return rollout(
        summary.status,
        summary.reward if summary.status in SCORED else None,
        summary.cause,
        summary.cause_message or error,
        summary.turns,
        summary.sampled_tokens,
        summary.total_tokens,
        unused_labels=tuple(summary.unused_labels),
        malformed_turns=summary.malformed_turns,
        rewards=outcome.rewards,
    )
