"""Runs the agent's part of a trial. Harbor calls it in place of its own agent's `setup` and `run`."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any

from rolltap.agentcore.sandbox import on_outage
from rolltap.errors import AgentFailure, InfrastructureFailure, RolloutFailure, SetupError, TransientError
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.agents.function import FunctionAgent
from rolltap.rollouts.agents.sandboxes import RolloutSandbox
from rolltap.rollouts.harbor import tampering
from rolltap.rollouts.harbor.blame import Blame
from rolltap.rollouts.harbor.guards import Guards
from rolltap.rollouts.harbor.sandbox import HarborSandbox
from rolltap.sessions.records import AGENT_ERROR, MODEL_UNREACHABLE, TIMEOUT
from rolltap.tasks.harbor import FOLDER_FIELD
from rolltap.utils.plugins import describe


class AgentPhase:
    """Runs the agent and keeps its failure, which Harbor would judge by its text and might not test."""

    def __init__(
        self,
        trial: Any,
        job: Job,
        function: FunctionAgent | None,
        guards: Guards,
        blame: Blame,
        *,
        calls_model: bool,
        timeouts: Sequence[float],
    ) -> None:
        self._trial = trial
        self._job = job
        self._function = function
        self._guards = guards
        self._blame = blame
        self._calls_model = calls_model
        self._timeouts = timeouts
        self._own_setup = trial.agent.setup
        self._own_run = trial.agent.run
        # The agent's set-up started these processes, such as its terminal. This is None once they end.
        self._set_up: frozenset[int] | None = None
        self._steps = 0
        self.result: object = None
        # This is the agent's first failure after which the tests could still run.
        self.failure: AgentFailure | None = None
        # This error ended the trial before its tests.
        self.fatal: RolloutFailure | SetupError | TransientError | None = None

    async def setup(self, environment: Any) -> None:
        self._set_up = frozenset()
        if self._function is None:
            before = await tampering.snapshot(environment)
            await self._own_setup(environment=environment)
            self._set_up = (await tampering.snapshot(environment)).pids - before.pids

    async def run(self, instruction: str, environment: Any, context: Any) -> None:
        try:
            await self._run_step(instruction.removeprefix("\ufeff"), environment, context)
        except (RolloutFailure, SetupError, TransientError) as failure:
            self.fatal = failure
        except Exception as error:  # noqa: BLE001 - the boundary with Harbor, which would go on to the tests.
            self.fatal = await self._blame.of(f"The sandbox failed: {describe(error)}")
        if self.fatal or self._function:
            # Harbor would look for the usage in the agent's logs, where the policy may have put anything.
            context.model_usage = {}
        if self.fatal:
            # The tests of a sandbox that was not cleared prove nothing. The error also ends the steps.
            self._trial.config.verifier.disable = True
            raise self.fatal

    async def _run_step(self, instruction: str, environment: Any, context: Any) -> None:
        task, logs = self._trial.task, self._trial.paths.trial_dir
        if self._set_up is None:
            await self.setup(environment)
        if not self._steps:
            await self._guards.hide_history(task, environment, logs)
        before = await tampering.snapshot(environment)
        fields = {name: value for name, value in self._job.payload.items() if name != FOLDER_FIELD}
        job = replace(
            self._job, payload=fields | {"prompt": instruction}, timeout=self._timeouts[self._steps]
        )
        self._steps += 1
        timed_out = False
        try:
            if self._function is None:
                await job.supervise(partial(self._run_own, instruction, environment, context), job)
            else:
                await self._run_function(self._function, environment, job)
        except AgentFailure as failure:
            self.failure = self.failure or failure
            timed_out = failure.code == TIMEOUT
        set_up = self._set_up or frozenset()
        if await self._guards.clear(task, environment, logs, before, set_up, timed_out=timed_out):
            self._set_up = None

    async def _run_function(self, function: FunctionAgent, environment: Any, job: Job) -> None:
        async def start() -> HarborSandbox:
            return HarborSandbox(environment, self._blame, job.set_outage)

        async with aclosing(RolloutSandbox(start)) as sandbox:
            job.config = job.config.with_sandbox(sandbox)
            try:
                self.result = await job.supervise(partial(_run_unnoted, function), job)
            finally:
                await asyncio.shield(function.stop(job.id))

    async def _run_own(self, instruction: str, environment: Any, context: Any, job: Job) -> None:
        leave_outages_to_blame()
        job.accepted = True
        job.begin()
        try:
            await self._own_run(instruction=instruction, environment=environment, context=context)
        except Exception as error:  # noqa: BLE001 - the boundary with Harbor's agent.
            # Its output ends with the reason.
            message = f"{type(error).__name__}: {str(error)[-1500:]}"
            if self._calls_model and not await job.has_called():
                raise InfrastructureFailure(MODEL_UNREACHABLE, message) from None
            raise AgentFailure(AGENT_ERROR, message) from None


def leave_outages_to_blame() -> None:
    """Keep an AgentCore sandbox from noting as an outage what the policy may have done to it."""
    on_outage.set(lambda failure: None)


async def _run_unnoted(function: FunctionAgent, job: Job) -> object:
    leave_outages_to_blame()
    return await function.run(job)
