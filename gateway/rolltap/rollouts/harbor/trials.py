"""Runs each rollout as a Harbor trial: start the sandbox, run the agent in it, then run the task's tests."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial

from rolltap.config import DriverConfig
from rolltap.errors import AgentFailure, InfrastructureFailure, RewardError, SetupError
from rolltap.rollouts.agents import is_function
from rolltap.rollouts.agents.base import Job, Place, output_folder
from rolltap.rollouts.agents.capture import load_agent
from rolltap.rollouts.agents.children import ChildProcesses
from rolltap.rollouts.agents.function import FunctionAgent
from rolltap.rollouts.harbor.own_agents import OwnAgent
from rolltap.rollouts.harbor.phases import AgentPhase
from rolltap.rollouts.harbor.providers import open_provider
from rolltap.tasks.harbor import FOLDER_FIELD, HARBOR_PREFIX, load_folders
from rolltap.tasks.task import Task
from rolltap.utils.interrupts import interrupted
from rolltap.utils.json import Json
from rolltap.utils.plugins import describe

# The driver times the agent, since its clock leaves out the engine's pauses.
_NO_LIMIT = 10**8
_CAUSES = {
    "VerifierTimeoutError": "evaluator_timeout",
    "RewardFileNotFoundError": RewardError.code,
    "RewardFileEmptyError": RewardError.code,
    "VerifierOutputParseError": RewardError.code,
}


class HarborAgent:
    def __init__(self, config: DriverConfig, tasks: Sequence[Task], store: Path) -> None:
        self._config = config
        self._store = store
        folders = [Path(str(task.fields[FOLDER_FIELD])) for task in tasks]
        # Those that a task file names have not been checked yet.
        load_folders(
            [folder for folder, task in zip(folders, tasks, strict=True) if "digest" not in task.fields]
        )
        self._function = _function(config)
        self._own = OwnAgent.named(
            "nop" if self._function else (config.agent or "").removeprefix(HARBOR_PREFIX)
        )
        self.needs_model = self._function is not None or self._own.api_format is not None
        self._provider = open_provider(config, folders)
        self.place: Place = self._provider.place if self._own.is_installed else "here"
        self._trials: dict[str, tuple[asyncio.Task[object], ChildProcesses]] = {}

    async def run(self, job: Job) -> object:
        children = ChildProcesses()
        # In a task of its own, which `stop` ends and waits for.
        trial = asyncio.create_task(self._run_trial(job, children))
        self._trials[job.id] = (trial, children)
        return await asyncio.shield(trial)

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        trial, children = self._trials.pop(job_id, (None, None))
        if trial and children and not trial.done():
            trial.cancel()
            if self._provider.place == "container":
                # A `compose up` that went on could start a container after the removal.
                children.kill()
        if trial:
            await asyncio.gather(trial, return_exceptions=True)
        await self._provider.remove(job_id)

    async def aclose(self) -> None:
        await self._provider.aclose()

    async def _run_trial(self, job: Job, children: ChildProcesses) -> object:
        children.track()
        try:
            trial = await Trial.create(self._trial_config(job))
        except (OSError, ValueError, RuntimeError) as error:
            raise InfrastructureFailure("sandbox_unavailable", f"Harbor refuses the task: {error}") from None
        calls_model = self._own.api_format is not None
        phase = AgentPhase(
            trial, job, self._function, calls_model=calls_model, keep_processes=self._config.keep_processes
        )
        trial.agent.setup = phase.setup
        trial.agent.run = phase.run
        try:
            ended = await trial.run()
        except Exception as error:  # noqa: BLE001 - the boundary with Harbor, whose own recovery has failed.
            raise InfrastructureFailure("sandbox_unavailable", describe(error)) from None
        if interrupted.is_set():
            # Ctrl-C has reached Harbor's commands too, so the tests may have been cut short.
            raise InfrastructureFailure("interrupted", "The run was stopped.")
        return self._result(ended, phase)

    def _trial_config(self, job: Job) -> Any:
        access = job.config
        if self._own.is_installed:
            access = replace(access, base_url=self._provider.reachable(access.base_url))
        folder = output_folder(self._store, job)
        return TrialConfig(
            task={"path": job.payload[FOLDER_FIELD]},
            trial_name=folder.name,
            trials_dir=folder.parent,
            agent=self._own.settings(access) | {"override_timeout_sec": _NO_LIMIT},
            environment=self._provider.settings(job.id),
        )

    def _result(self, ended: Any, phase: AgentPhase) -> Json:
        for failure in phase.failures:
            if not isinstance(failure, AgentFailure):
                raise failure
        if problem := next(
            filter(None, (one.exception_info for one in [ended, *(ended.step_results or [])])), None
        ):
            kind = problem.exception_type
            if kind == SetupError.__name__:
                raise SetupError(problem.exception_message)
            message = f"{kind}: {problem.exception_message[-1500:]}"
            raise InfrastructureFailure(_CAUSES.get(kind, "sandbox_unavailable"), message)
        result = self._scored(phase.result, ended.verifier_result.rewards if ended.verifier_result else None)
        if phase.failures:
            failure = AgentFailure(phase.failures[0].code, str(phase.failures[0]))
            failure.result = result
            raise failure
        return result

    def _scored(self, returned: object, rewards: object) -> Json:
        """What the agent returned, with the tests' reward in place of any of its own."""
        named = dict(rewards) if isinstance(rewards, Mapping) else {}
        own: Json = dict(returned) if isinstance(returned, Mapping) else {"answer": returned}
        result = {name: value for name, value in own.items() if name not in ("reward", "rewards")}
        if "reward" in named or len(named) == 1:
            result["reward"] = named.pop("reward" if "reward" in named else next(iter(named)))
        elif self._config.evaluator is None:
            raise InfrastructureFailure(
                RewardError.code,
                f"The tests gave {sorted(named)}, and no `reward`. Combine them with --evaluator.",
            )
        if named:
            result["metrics"] = {**result.get("metrics", {}), **named}
        return result


def _function(config: DriverConfig) -> FunctionAgent | None:
    """The user's own agent. None for one of Harbor's."""
    spec = config.agent or ""
    if spec.startswith(HARBOR_PREFIX):
        return None
    if is_function(spec):
        function: Any = load_agent(spec)
        if (agent := FunctionAgent(function)).takes_config:
            return agent
    raise SetupError(
        "An agent for Harbor tasks must act in their sandbox. Pass --agent harbor:NAME, such as "
        "harbor:terminus-2, or a function of (task, config) that uses `config.sandbox`."
    )
