"""Assembles an agent, its scoring, a gateway and a driver. `eval`, `train` and the shims all run on it."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import Self

import pyarrow as pa

from rolltap.client import GatewayClient
from rolltap.config import DEFAULT_TIMEOUT, DriverConfig
from rolltap.engines.base import Engine
from rolltap.errors import SetupError
from rolltap.rewards.code import command_runner
from rolltap.rewards.evaluators import choose_evaluators
from rolltap.rewards.grading import require_gradable, sandboxes_for
from rolltap.rollouts.agents import check_tasks, choose_agent
from rolltap.rollouts.agents.base import Place, Placed
from rolltap.rollouts.agents.builtin import BuiltinAgent
from rolltap.rollouts.agents.router import EnvironmentRouter
from rolltap.rollouts.attempts import Attempt, RolloutSummary
from rolltap.rollouts.driver import Driver
from rolltap.rollouts.gateways import open_gateway
from rolltap.rollouts.model_access import GatewayAccess
from rolltap.rollouts.run_log import RunLog
from rolltap.rollouts.scoring import Scoring
from rolltap.store.reader import read
from rolltap.tasks.environments import environment_of
from rolltap.tasks.harbor import HARBOR_PREFIX, are_harbor_tasks
from rolltap.tasks.task import TaskSet
from rolltap.templates.loading import check_tokenizer
from rolltap.utils.http import is_loopback_url
from rolltap.utils.json import Json
from rolltap.utils.retry import through_outages
from rolltap.utils.weights import unweighted


class Runner:
    """A runner holds all that rollouts need. Use it only from the event loop that started it."""

    driver: Driver
    scoring: Scoring
    access: GatewayAccess
    gateway: GatewayClient

    def __init__(self, config: DriverConfig) -> None:
        self.config = config
        self._stack = AsyncExitStack()

    @classmethod
    async def start(
        cls,
        config: DriverConfig,
        tasks: TaskSet,
        engine: str | Engine | None = None,
        open_log: Callable[[str], RunLog] | None = None,
        *,
        needs_reward: bool = True,
        concurrency: int = 256,
    ) -> Self:
        """Check the set-up, and start whatever it needs.

        Args:
            tasks: These are checked against the agent and the grader. A shim gives only its first task.
            engine: The runner's own gateway samples from this, in place of the config's engine.
            open_log: This takes the model's name as the gateway reports it, and returns the run's log.
            needs_reward: This is False where a teacher gives the signal.
            concurrency: This many rollouts may run at once, unless the config gives a number.
        """
        self = cls(config)
        tasks = replace(tasks, grader=config.grader or tasks.grader)
        timeout = config.timeout or DEFAULT_TIMEOUT
        async with AsyncExitStack() as stack:
            sandboxes = None
            if not are_harbor_tasks(tasks.tasks):
                sandboxes = sandboxes_for(
                    tasks, unweighted(config.evaluator), config.sandbox, config.start_rate
                )
            run_command = command_runner(await stack.enter_async_context(sandboxes)) if sandboxes else None
            agent = choose_agent(config, tasks, sandboxes if config.sandbox else None)
            # Until the driver takes the agent over, a failure here must close it.
            unowned = await stack.enter_async_context(AsyncExitStack())
            unowned.push_async_callback(agent.aclose)
            await check_tasks(agent, tasks.tasks)
            self.scoring = Scoring(
                choose_evaluators(tasks, config.evaluator, run_command, config.judge),
                bool(config.evaluator),
                failure_reward=config.failure_reward,
                needs_reward=needs_reward,
                timeout=timeout,
                trusts_reports=isinstance(agent, BuiltinAgent | EnvironmentRouter),
            )
            has_reward = not isinstance(agent, BuiltinAgent | EnvironmentRouter) or agent.gives_rewards
            if needs_reward and not (config.evaluator or has_reward):
                graded = [task for task in tasks.tasks if not environment_of(task.fields)]
                require_gradable(replace(tasks, tasks=graded))
            place = agent.place if isinstance(agent, Placed) else "here"
            self.gateway = await stack.enter_async_context(open_gateway(config, engine, place))
            self.access = await GatewayAccess.connect(
                self.gateway, config.advertise_url, _session_settings(config)
            )
            self.access.model_id = config.model_id or self.access.model_id
            _check_reachable(place, self.access.url)
            log = open_log(self.access.model_id) if open_log else None
            self.driver = Driver(
                agent,
                self.access,
                self.scoring,
                concurrency=config.concurrency or concurrency,
                timeout=timeout,
                log=log,
            )
            unowned.pop_all()
            await stack.enter_async_context(aclosing(self.driver))
            self._stack = stack.pop_all()
        return self

    async def rollout(self, attempt: Attempt) -> tuple[RolloutSummary, pa.Table]:
        """Run one attempt, and fetch its rows. Cancelling it stops the agent."""
        rollout = await self.driver.rollout(attempt)
        return rollout, await self._fetch(rollout)

    async def batch(
        self, attempts: Sequence[Attempt], on_rollout: Callable[[RolloutSummary], None] = lambda rollout: None
    ) -> tuple[list[RolloutSummary], pa.Table]:
        """Run many attempts, and read their rows from the shards."""
        rollouts = await self.driver.run(attempts, on_rollout)
        steps = {attempt.step for attempt in attempts if attempt.step is not None}
        if self.config.gateway or any(attempt.step is None for attempt in attempts):
            return rollouts, pa.concat_tables(await asyncio.gather(*map(self._fetch, rollouts)))
        await through_outages(self.gateway.flush)
        session_ids = [rollout.session_id for rollout in rollouts]
        # Rows are found by step, because a merge may rename the shards at any moment.
        rows = partial(read, self.config.server.store, step=steps, session_id=session_ids)
        return rollouts, await through_outages(lambda: asyncio.to_thread(rows))

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _fetch(self, rollout: RolloutSummary) -> pa.Table:
        table = await through_outages(lambda: self.gateway.rows(rollout.session_id))
        # The runner's own gateway uses the model's tokenizer, so only an outside gateway needs the check.
        if self.config.gateway:
            check_tokenizer(table, self.config.server.model)
        return table


def _session_settings(config: DriverConfig) -> Json:
    # Rolltap's own agent and Harbor's call one model, whatever they name it.
    is_users = config.agent_command or (config.agent and not config.agent.startswith(HARBOR_PREFIX))
    names = list(config.policy_names) if is_users else None
    if config.policy_names and not is_users:
        raise SetupError("--policy-name is for an agent of your own that calls several models. Leave it out.")
    return {"turn_budget": config.turn_budget, "history": config.server.history, "policy_names": names}


def _check_reachable(place: Place, model_url: str) -> None:
    if place == "elsewhere" and is_loopback_url(model_url):
        raise SetupError(
            f"The agent runs on another machine, and cannot reach its model at {model_url}. "
            "Pass --advertise-url with an address that it can reach, and --host 0.0.0.0."
        )
