"""Runs each rollout as a Harbor trial: start the sandbox, run the agent in it, then run the task's tests."""

import asyncio
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from harbor.models.task.task import Task as HarborTask
from harbor.models.trial.config import TrialConfig
from harbor.trial.trial import Trial

from rolltap.agentcore.sandbox import UNAVAILABLE
from rolltap.config import DriverConfig
from rolltap.errors import InfrastructureFailure, SetupError
from rolltap.rollouts.agents.base import Job, Place, output_folder
from rolltap.rollouts.agents.children import ChildProcesses, watch_processes
from rolltap.rollouts.agents.function import FunctionAgent
from rolltap.rollouts.agents.keys import is_function, load_agent
from rolltap.rollouts.harbor.blame import Blame
from rolltap.rollouts.harbor.endings import run_to_result
from rolltap.rollouts.harbor.guards import Guards
from rolltap.rollouts.harbor.own_agents import OwnAgent
from rolltap.rollouts.harbor.phases import AgentPhase, leave_outages_to_blame
from rolltap.rollouts.harbor.providers import open_provider
from rolltap.rollouts.harbor.room import Room, resources_of
from rolltap.rollouts.harbor.solutions import Solutions
from rolltap.tasks.harbor import FOLDER_FIELD, HARBOR_PREFIX, load_folder, load_folders, time_limits
from rolltap.tasks.harbor_variables import check_variables
from rolltap.tasks.task import Task

# The driver times the agent, since its clock leaves out the engine's pauses.
_NO_LIMIT = 10**8


class HarborAgent:
    def __init__(self, config: DriverConfig, tasks: Sequence[Task], store: Path) -> None:
        self._config = config
        self._store = store
        folders = [Path(str(task.fields[FOLDER_FIELD])) for task in tasks]
        # The folders that a task file names have not been checked yet.
        load_folders(
            [folder for folder, task in zip(folders, tasks, strict=True) if "digest" not in task.fields]
        )
        self._function = _function(config)
        self._own = OwnAgent.named(
            "nop" if self._function else (config.agent or "").removeprefix(HARBOR_PREFIX), config.agent_env
        )
        self.needs_model = self._function is not None or self._own.api_format is not None
        self._provider = open_provider(config)
        self.place: Place = self._provider.place if self._own.is_installed else "here"
        self._trials: dict[str, tuple[asyncio.Task[object], ChildProcesses]] = {}
        self._guards = Guards(Solutions(self._provider), keep_processes=config.keep_processes)
        capacity = self._provider.capacity
        self._room = Room(capacity) if capacity and config.concurrency is None else None
        self._admitted: dict[Path, Any] = {}
        for folder in dict.fromkeys(folders):
            self._admit(folder)

    async def run(self, job: Job) -> object:
        children = ChildProcesses()
        # The trial runs in a task of its own, which `stop` ends and waits for.
        trial = asyncio.create_task(self._run_trial(job, children))
        self._trials[job.id] = (trial, children)
        with watch_processes:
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
        if self._function:
            await self._function.aclose()
        await self._provider.aclose()

    def _admit(self, folder: Path) -> None:
        task = HarborTask(folder)
        check_variables(task, self._config.agent_env)
        self._provider.check(task)
        self._guards.name_repositories(task)
        self._admitted[folder] = task

    async def _task_of(self, job: Job) -> Any:
        """Return Harbor's task. One that a trainer's shim sends is checked when it is first seen."""
        if FOLDER_FIELD not in job.payload:
            raise SetupError(f"A task has no `{FOLDER_FIELD}`, while others do. Run them separately.")
        folder = Path(str(job.payload[FOLDER_FIELD]))
        if folder not in self._admitted:
            await asyncio.to_thread(load_folder, folder)
            await asyncio.to_thread(self._admit, folder)
        return self._admitted[folder]

    async def _run_trial(self, job: Job, children: ChildProcesses) -> object:
        children.track()
        leave_outages_to_blame()
        task = await self._task_of(job)
        # The job's deadline starts with its agent, so this wait is no part of it.
        async with self._room.holding(resources_of(task.config)) if self._room else nullcontext():
            try:
                trial = await Trial.create(self._trial_config(job, task))
            except (OSError, ValueError, RuntimeError) as error:
                raise InfrastructureFailure(UNAVAILABLE, f"Harbor refuses the task: {error}") from None
            limits = time_limits(trial.task.config, job.timeout)
            blame = Blame(job, self._provider)
            phase = AgentPhase(
                trial,
                job,
                self._function,
                self._guards,
                blame,
                calls_model=self._own.api_format is not None,
                timeouts=[self._config.timeout or limit for limit in limits],
            )
            trial.agent.setup = phase.setup
            trial.agent.run = phase.run
            return await run_to_result(trial, phase, blame, has_evaluator=bool(self._config.evaluator))

    def _trial_config(self, job: Job, task: Any) -> Any:
        access = job.config
        if self._own.is_installed:
            access = replace(access, base_url=self._provider.reachable(access.base_url))
        folder = output_folder(self._store, job)
        return TrialConfig(
            task={"path": job.payload[FOLDER_FIELD]},
            trial_name=folder.name,
            trials_dir=folder.parent,
            agent=self._own.settings(access, task) | {"override_timeout_sec": _NO_LIMIT},
            environment=self._provider.settings(job.id),
        )


def _function(config: DriverConfig) -> FunctionAgent | None:
    """Return the user's own agent, or None for one of Harbor's."""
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
