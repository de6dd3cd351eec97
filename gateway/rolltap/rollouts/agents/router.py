"""Sends each task to the host of its environment, so that one run can have tasks of several kinds."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

from rolltap.config import DriverConfig, UserConfig
from rolltap.errors import SetupError
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.agents.builtin import BuiltinAgent
from rolltap.rollouts.agents.environment import EnvironmentSource
from rolltap.rollouts.agents.openenv.episodes import OpenEnvSource
from rolltap.rollouts.agents.verifiers.host import VerifiersAgent
from rolltap.tasks.environments import OPENENV, VERIFIERS, environment_of
from rolltap.tasks.task import Task


class EnvironmentRouter:
    """Routes tasks to hosts. `builtin` makes the built-in agent, with its tools and any environment."""

    def __init__(
        self, config: DriverConfig, builtin: Callable[[EnvironmentSource | None], BuiltinAgent]
    ) -> None:
        self._config = config
        plain = builtin(None)
        # This concerns only the tasks that have no environment.
        self.gives_rewards = plain.gives_rewards
        self._hosts: dict[str | None, BuiltinAgent | VerifiersAgent] = {
            None: plain,
            OPENENV: builtin(OpenEnvSource()),
            VERIFIERS: VerifiersAgent(config),
        }

    async def prepare(self, tasks: Sequence[Task]) -> None:
        by_kind = defaultdict(list)
        for task in tasks:
            by_kind[environment_of(task.fields)].append(task)
        config = self._config
        if config.tools and by_kind.keys() == {VERIFIERS}:
            raise SetupError("A verifiers environment brings its own tools. Leave out --tools.")
        if config.user != UserConfig() and by_kind.keys() == {OPENENV}:
            raise SetupError("An OpenEnv episode has no simulated user. Leave out --user-model.")
        if config.base_url and config.turn_budget and VERIFIERS in by_kind:
            raise SetupError("With --base-url, limit a verifiers role by its `max_turns`, not --turn-budget.")
        for kind, own in by_kind.items():
            await self._hosts[kind].prepare(own)

    async def run(self, job: Job) -> object:
        return await self._hosts[environment_of(job.payload)].run(job)

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        for host in self._hosts.values():
            await host.stop(job_id, leftover=leftover)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            for host in self._hosts.values():
                stack.push_async_callback(host.aclose)
