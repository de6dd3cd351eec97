"""What every trainer needs of Rolltap: a gateway, a driver, and the rows that rollouts leave."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

import msgspec
import pyarrow as pa
from msgspec import Meta, Struct

from rolltap.agentcore.rate_limits import Rates
from rolltap.client import GatewayClient
from rolltap.config import History, Settings
from rolltap.engines.base import Engine
from rolltap.errors import RolltapError, SetupError, StoreUnavailable
from rolltap.rollouts import defaults
from rolltap.rollouts.agents import check_tasks, open_agent
from rolltap.rollouts.attempts import Attempt, Rollout
from rolltap.rollouts.driver import Driver
from rolltap.rollouts.model_access import GatewayAccess
from rolltap.rollouts.run_log import Ledger
from rolltap.rollouts.runner import check_reachable, listener, scoring_for
from rolltap.server.gateway import Gateway
from rolltap.store.objects import local_folder
from rolltap.store.reader import read
from rolltap.tasks.task import TaskSet
from rolltap.utils.json import Json
from rolltap.utils.retry import backoff
from rolltap_trainers.rows import check_tokenizer

logger = logging.getLogger("rolltap")

T = TypeVar("T")

# Agents may ask for anything, and a trainer's logprobs assume none of it.
ON_POLICY: Json = {
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}


class RolloutConfig(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The keys that every shim takes. They mean what `rolltap train`'s flags do."""

    agent: str | None = None
    evaluator: str | None = None
    # The built-in grader for results with no reward. By default, the one that fits the tasks.
    grader: str | None = None
    sandbox: str | None = None
    failure_reward: float = 0.0
    s3_bucket: str | None = None
    advertise_url: str | None = None
    # A running gateway to use, instead of starting one.
    gateway: str | None = None
    store: str = str(Settings.store)
    journal: str | None = None
    host: str = Settings.host
    port: int = 0
    admin_key: str | None = None
    history: History = Settings.history
    chat_template: str | None = None
    tool_format: str | None = None
    fetch_images: bool = False
    max_context: int | None = None
    turn_budget: int | None = None
    skip_labels: tuple[str, ...] = ()
    max_length: Annotated[int, Meta(ge=2)] | None = None
    run_id: str | None = None
    # What agents are told that the model is called.
    model_id: str | None = None
    concurrency: Annotated[int, Meta(ge=1)] = defaults.TRAINING_CONCURRENCY
    timeout: Annotated[float, Meta(gt=0)] = defaults.TIMEOUT
    start_rate: float = Rates.start
    poll_rate: float = Rates.poll
    stop_rate: float = Rates.stop

    @property
    def folder(self) -> Path:
        """Where runs keep their records and checkpoints."""
        return local_folder(self.store, self.journal)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: str) -> Self:
        try:
            return msgspec.convert(dict(values), cls, strict=False)
        except msgspec.ValidationError as error:
            raise SetupError(f"{source}: {error}. The keys are {', '.join(cls.__struct_fields__)}.") from None


class Bridge:
    """Use it from the event loop that started it."""

    gateway: GatewayClient
    driver: Driver

    def __init__(self, config: RolloutConfig, model: str) -> None:
        self.config = config
        self._model = model
        self._stack = AsyncExitStack()

    @classmethod
    async def start(
        cls,
        config: RolloutConfig,
        model: str,
        engine: str | Engine | None,
        tasks: TaskSet,
        ledger: Ledger | None = None,
        **gateway_settings: Any,
    ) -> Self:
        """`tasks` are checked now. A shim that gets its tasks one by one gives the first."""
        self = cls(config, model)
        async with AsyncExitStack() as stack:
            agent = open_agent(
                config.agent, Rates(config.start_rate, config.poll_rate, config.stop_rate), config.s3_bucket
            )
            check_tasks(agent, tasks.tasks)
            graded = replace(tasks, grader=config.grader or tasks.grader)
            scoring = await stack.enter_async_context(
                scoring_for(
                    graded, config.evaluator, config.sandbox, config.failure_reward, config.start_rate
                )
            )
            self.gateway = await stack.enter_async_context(
                await asyncio.to_thread(self._reach, engine, gateway_settings)
            )
            access = await GatewayAccess.connect(
                self.gateway, config.advertise_url, {"turn_budget": config.turn_budget}
            )
            access.model_id = config.model_id or access.model_id
            check_reachable(agent, access.url)
            self.driver = Driver(
                agent, access, scoring, concurrency=config.concurrency, timeout=config.timeout, ledger=ledger
            )
            await stack.enter_async_context(aclosing(self.driver))
            self._stack = stack.pop_all()
        return self

    async def rollout(self, attempt: Attempt) -> tuple[Rollout, pa.Table]:
        """Run one attempt, and fetch its rows. Cancelling it stops the agent."""
        rollout = await self.driver.rollout(attempt)
        return rollout, await self._fetch(rollout)

    async def batch(
        self, attempts: Sequence[Attempt], on_rollout: Callable[[Rollout], None] | None = None
    ) -> tuple[list[Rollout], pa.Table]:
        """Run many attempts, and read their rows from the shards."""
        rollouts = await self.driver.run(attempts, on_rollout)
        steps = {attempt.step for attempt in attempts if attempt.step is not None}
        if self.config.gateway or any(attempt.step is None for attempt in attempts):
            return rollouts, pa.concat_tables(await asyncio.gather(*map(self._fetch, rollouts)))
        await _through_outages(self.gateway.flush)
        # By step, and not by the shards' names, which a merge may replace at any moment.
        rows = partial(read, self.config.store, step=steps, session_id=[one.session_id for one in rollouts])
        return rollouts, await _through_outages(lambda: asyncio.to_thread(rows))

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _fetch(self, rollout: Rollout) -> pa.Table:
        table = await _through_outages(lambda: self.gateway.rows(rollout.session_id))
        # A gateway of our own has the model's tokenizer by construction.
        if self.config.gateway:
            check_tokenizer(table, self._model)
        return table

    def _reach(self, engine: str | Engine | None, settings: Json) -> GatewayClient:
        config = self.config
        if config.gateway:
            return GatewayClient(config.gateway, admin_key=config.admin_key)
        passed = (
            "store",
            "journal",
            "history",
            "chat_template",
            "tool_format",
            "fetch_images",
            "max_context",
        )
        own = {name: getattr(config, name) for name in passed}
        own |= listener(config.host, config.port, config.admin_key, config.advertise_url)
        return Gateway(
            self._model, engine=engine, idle_timeout=Settings.idle_timeout + config.timeout, **own | settings
        )


async def _through_outages(request: Callable[[], Awaitable[T]]) -> T:
    """The rows are safe while the store is down, so a run waits for them."""
    delays = backoff(0.25, 30)
    while True:
        try:
            return await request()
        except RolltapError as error:
            if error.code != StoreUnavailable.code:
                raise
            logger.warning("Waiting for the store: %s", error)
        await asyncio.sleep(next(delays))
