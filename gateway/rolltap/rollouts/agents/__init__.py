"""Chooses the agent host for a value of `--agent`."""

from collections.abc import Callable, Sequence
from typing import Any

from rolltap.agentcore.client import RuntimeClient, is_remote, open_endpoint
from rolltap.agentcore.rate_limits import Rates
from rolltap.errors import SetupError
from rolltap.rollouts.agents.base import Agent
from rolltap.rollouts.agents.builtin import OneTurnAgent
from rolltap.rollouts.agents.function import FunctionAgent
from rolltap.rollouts.agents.remote import RESERVED_FIELDS, RemoteAgent
from rolltap.tasks.task import Task, prompt_messages
from rolltap.utils.plugins import load_object


def open_agent(
    spec: str | Callable[..., Any] | None, rates: Rates | None = None, s3_bucket: str | None = None
) -> Agent:
    """An ARN, a URL, `module:function`, a function, or None for the built-in agent."""
    if isinstance(spec, str) and is_remote(spec):
        return RemoteAgent(RuntimeClient(open_endpoint(spec), rates or Rates()), s3_bucket)
    if s3_bucket is not None:
        raise SetupError("--s3-bucket is for agents given by ARN or URL. Leave it out.")
    if spec is None:
        return OneTurnAgent()
    function: Any = load_object(spec) if isinstance(spec, str) else spec
    return FunctionAgent(function)


def check_tasks(agent: Agent, tasks: Sequence[Task]) -> None:
    """Name a task that this agent cannot take, before any rollout starts."""
    for task in tasks:
        if isinstance(agent, OneTurnAgent):
            prompt_messages(task)
        elif isinstance(agent, RemoteAgent) and (taken := RESERVED_FIELDS.intersection(task.fields)):
            raise SetupError(
                f"{task.origin}: the driver fills in `{min(taken)}`. Rename or remove that field."
            )
