"""The parts around a driver that `rolltap eval` and the trainers put together alike."""

import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

from rolltap.errors import SetupError
from rolltap.rewards.code import RunCommand, command_runner
from rolltap.rewards.evaluators import checked_reward, choose_grader
from rolltap.rollouts.agents.base import Agent
from rolltap.rollouts.agents.remote import RemoteAgent
from rolltap.rollouts.outcomes import Scoring
from rolltap.tasks.task import TaskSet
from rolltap.utils.http import is_loopback, is_loopback_url


def listener(host: str, port: int, admin_key: str | None, advertise_url: str | None) -> dict[str, Any]:
    """The settings with which a command's own gateway listens."""

    if advertise_url and not port:
        try:
            port = urlsplit(advertise_url).port or 0
        except ValueError:
            port = 0
        if not port:
            raise SetupError(
                "--advertise-url has no port. Give --port, so that its traffic can reach the gateway."
            )
    exposed = advertise_url is not None or not is_loopback(host)
    return {
        "host": host,
        "port": port,
        "admin_key": admin_key or (secrets.token_urlsafe() if exposed else None),
    }


def check_reachable(agent: Agent, model_url: str) -> None:

    if (
        isinstance(agent, RemoteAgent)
        and is_loopback_url(model_url)
        and not is_loopback_url(agent.runtime.endpoint.url)
    ):
        raise SetupError(
            f"The agent runs on another machine, and cannot reach its model at {model_url}. "
            "Pass --advertise-url with an address that it can reach, and --host 0.0.0.0."
        )


@asynccontextmanager
async def scoring_for(
    tasks: TaskSet, evaluator: str | None, sandbox: str | None, failure_reward: float, start_rate: float
) -> AsyncIterator[Scoring]:

    async with AsyncExitStack() as stack:
        run_command: RunCommand | None = None
        if sandbox is not None:
            run_command = await stack.enter_async_context(command_runner(sandbox, start_rate))
        yield Scoring(
            choose_grader(tasks, evaluator, run_command),
            evaluator is not None,
            checked_reward(failure_reward),
        )
