"""What the commands that run rollouts share: their options, and putting a driver together from them."""

import asyncio
import logging
import os
import secrets
import signal
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from rolltap.cli.options import option, raise_file_limit
from rolltap.errors import SetupError

if TYPE_CHECKING:
    from rolltap.rollouts.job import Agent
    from rolltap.rollouts.scoring import Scoring
    from rolltap.tasks.grading import RunCommand
    from rolltap.tasks.task import TaskSet

logger = logging.getLogger("rolltap")

T = TypeVar("T")
AGENT, MODEL, PACE = "Agent and reward", "Model", "Pace"

AgentSpec = Annotated[
    str | None,
    option(
        "agent",
        "module:function, a URL or an AgentCore ARN. By default, a one-turn agent.",
        rich_help_panel=AGENT,
    ),
]
Evaluator = Annotated[
    str | None,
    option(
        "evaluator",
        "A built-in grader's name, or module:function. It outranks the agent's reward.",
        rich_help_panel=AGENT,
    ),
]
SandboxSpec = Annotated[
    str | None,
    option(
        "sandbox",
        "Where generated code is graded: an ARN, a URL, or `local` (not isolated).",
        rich_help_panel=AGENT,
    ),
]
FailureReward = Annotated[
    float, option("failure-reward", "The reward of an agent that fails or times out.", rich_help_panel=AGENT)
]
S3Bucket = Annotated[
    str | None, option("s3-bucket", "For agents that leave their results in S3.", rich_help_panel=AGENT)
]
AdvertiseUrl = Annotated[
    str | None, option("advertise-url", "The gateway's address as agents reach it.", rich_help_panel=AGENT)
]
Host = Annotated[str, option("host", "Where this command's own gateway listens.", rich_help_panel=MODEL)]
Port = Annotated[
    int,
    option(
        "port",
        "That gateway's port. By default, that of --advertise-url, or a free one.",
        min=0,
        max=65535,
        rich_help_panel=MODEL,
    ),
]
AdminKey = Annotated[
    str | None,
    option("admin-key", "The gateway's admin key. Made up if one is needed.", rich_help_panel=MODEL),
]
MaxTokens = Annotated[
    int | None, option("max-tokens", "The most tokens in one reply.", min=1, rich_help_panel=MODEL)
]
TurnBudget = Annotated[
    int | None, option("turn-budget", "The most model calls in one rollout.", min=1, rich_help_panel=MODEL)
]
Concurrency = Annotated[int, option("concurrency", "The most rollouts at once.", min=1, rich_help_panel=PACE)]
Timeout = Annotated[
    float, option("timeout", "Seconds that an agent has for a rollout.", min=0.001, rich_help_panel=PACE)
]
StartRate = Annotated[float, option("start-rate", "Runtime sessions started a second.", rich_help_panel=PACE)]
PollRate = Annotated[float, option("poll-rate", "Polls a second.", rich_help_panel=PACE)]
StopRate = Annotated[float, option("stop-rate", "Runtime sessions stopped a second.", rich_help_panel=PACE)]


def run_to_the_end(main: Coroutine[Any, Any, T]) -> T:
    """Run a command. Ctrl-C or SIGTERM cancels it and lets it clean up; a second one does not wait."""

    async def guarded() -> T:
        task, loop = asyncio.current_task(), asyncio.get_running_loop()
        assert task is not None

        def interrupt() -> None:
            if task.cancelling():
                os._exit(130)
            logger.warning("Stopping the rollouts that are running. Interrupt again to leave them.")
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, interrupt)
        return await main

    import uvloop

    raise_file_limit()
    with suppress(asyncio.CancelledError):
        return uvloop.run(guarded())
    raise SystemExit(130)


def listener(host: str, port: int, admin_key: str | None, advertise_url: str | None) -> dict[str, Any]:
    """The settings with which a command's own gateway listens."""
    from urllib.parse import urlsplit

    from rolltap.rollouts.pacing import is_loopback

    if advertise_url and not port:
        try:
            port = urlsplit(advertise_url).port or 0
        except ValueError:
            port = 0
        if not port:
            raise SetupError(
                "--advertise-url has no port. Give --port, so that its traffic can reach the gateway."
            )
    private = host == "::1" or is_loopback(f"//{host}")
    exposed = advertise_url is not None or not private
    return {
        "host": host,
        "port": port,
        "admin_key": admin_key or (secrets.token_urlsafe() if exposed else None),
    }


def check_reachable(agent: "Agent", model_url: str) -> None:
    from rolltap.rollouts.pacing import is_loopback
    from rolltap.rollouts.remote import RemoteAgent

    if (
        isinstance(agent, RemoteAgent)
        and is_loopback(model_url)
        and not is_loopback(agent.runtime.endpoint.url)
    ):
        raise SetupError(
            f"The agent runs on another machine, and cannot reach its model at {model_url}. "
            "Pass --advertise-url with an address that it can reach, and --host 0.0.0.0."
        )


@asynccontextmanager
async def scoring_for(
    tasks: "TaskSet", evaluator: str | None, sandbox: str | None, failure_reward: float
) -> AsyncIterator["Scoring"]:
    from rolltap.rollouts.grading_sandbox import command_runner
    from rolltap.rollouts.scoring import Scoring
    from rolltap.tasks.grading import checked_reward, choose_grader

    async with AsyncExitStack() as stack:
        run_command: RunCommand | None = None
        if sandbox is not None:
            run_command = await stack.enter_async_context(command_runner(sandbox))
        yield Scoring(
            choose_grader(tasks, evaluator, run_command),
            evaluator is not None,
            checked_reward(failure_reward),
        )
