"""The agent's part of a trial. Harbor calls it in place of its own agent's `setup` and `run`."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from harbor.models.trial.error_policy import policy_for

from rolltap.errors import AgentFailure, InfrastructureFailure, RolloutFailure, SetupError
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.agents.function import FunctionAgent
from rolltap.rollouts.agents.sandboxes import RolloutSandbox
from rolltap.rollouts.harbor import tampering
from rolltap.rollouts.harbor.sandbox import HarborSandbox
from rolltap.sessions.records import AGENT_ERROR
from rolltap.tasks.harbor import FOLDER_FIELD
from rolltap.utils.plugins import describe


class AgentPhase:
    """A failure is kept here. Harbor would judge it by the agent's own text, and might skip the tests."""

    def __init__(
        self, trial: Any, job: Job, function: FunctionAgent | None, *, calls_model: bool, keep_processes: bool
    ) -> None:
        self._job = job
        self._function = function
        self._calls_model = calls_model
        self._keep_processes = keep_processes
        self._own_setup = trial.agent.setup
        self._own_run = trial.agent.run
        task = trial.task.config
        limits = [step.agent.timeout_sec or task.agent.timeout_sec for step in task.steps or []]
        self._timeouts = [
            min(limit or job.timeout, job.timeout) for limit in limits or [task.agent.timeout_sec]
        ]
        # What the agent's set-up started, such as its terminal. None once that has been ended.
        self._set_up: frozenset[int] | None = None
        self._steps = 0
        self.result: object = None
        self.failures: list[RolloutFailure | SetupError] = []

    async def setup(self, environment: Any) -> None:
        self._set_up = frozenset()
        if self._function is None:
            before = await tampering.snapshot(environment)
            await self._own_setup(environment=environment)
            self._set_up = (await tampering.snapshot(environment)).pids - before.pids

    async def run(self, instruction: str, environment: Any, context: Any) -> None:
        try:
            await self._run_step(instruction.removeprefix("\ufeff"), environment, context)
        except (RolloutFailure, SetupError) as failure:
            self.failures.append(failure)
        except Exception as error:  # noqa: BLE001 - the boundary with Harbor, which would go on to the tests.
            self.failures.append(InfrastructureFailure("sandbox_unavailable", describe(error)))

    async def _run_step(self, instruction: str, environment: Any, context: Any) -> None:
        if self._set_up is None:
            await self.setup(environment)
        before = await tampering.snapshot(environment)
        before = before._replace(pids=before.pids - (self._set_up or frozenset()))
        fields = {name: value for name, value in self._job.payload.items() if name != FOLDER_FIELD}
        job = replace(
            self._job, payload=fields | {"prompt": instruction}, timeout=self._timeouts[self._steps]
        )
        self._steps += 1
        kill = not self._keep_processes
        try:
            if self._function is None:
                await job.supervise(partial(self._run_own, instruction, environment, context), job)
            else:
                await self._run_function(self._function, environment, job)
        except AgentFailure as failure:
            self.failures.append(failure)
            kill |= failure.code == "timeout"
        await tampering.clear(environment, before, kill=kill)
        if kill:
            self._set_up = None

    async def _run_function(self, function: FunctionAgent, environment: Any, job: Job) -> None:
        async def start() -> HarborSandbox:
            return HarborSandbox(environment)

        async with aclosing(RolloutSandbox(start)) as sandbox:
            job.config = job.config.with_sandbox(sandbox)
            try:
                self.result = await job.supervise(function.run, job)
            finally:
                await asyncio.shield(function.stop(job.id))

    async def _run_own(self, instruction: str, environment: Any, context: Any, job: Job) -> None:
        job.accepted = True
        job.begin()
        try:
            await self._own_run(instruction=instruction, environment=environment, context=context)
        except RolloutFailure:
            raise
        except Exception as error:  # noqa: BLE001 - the boundary with Harbor's agent.
            raise await self._failure(error, job) from None

    async def _failure(self, error: Exception, job: Job) -> RolloutFailure:
        # Its output ends with the reason.
        message = f"{type(error).__name__}: {str(error)[-1500:]}"
        policy = policy_for(type(error).__name__)
        if job.direct and not policy.has_valid_reward:
            # With a provider, Harbor's reading of the error is the only evidence.
            return InfrastructureFailure("model_unavailable", message)
        if self._calls_model and not job.direct and not await job.has_called():
            return InfrastructureFailure("model_unreachable", message)
        return AgentFailure(AGENT_ERROR, message)
