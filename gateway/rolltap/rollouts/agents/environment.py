"""Defines the environments that the built-in agent acts in, such as Python tools, MCP servers and a user."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Protocol

from rolltap.rollouts.agents.base import Job
from rolltap.tasks.task import Task
from rolltap.utils.json import Json

# The policy broke a tool or its server, which is a failure. The other cause is an outage.
TOOL_BROKEN = "tool_broken"
TOOLS_UNAVAILABLE = "tools_unavailable"


@dataclass(frozen=True)
class Step:
    """An environment's response to a tool call or to a reply."""

    observation: str
    # This is added to the reward of the turn that made the call.
    reward: float | None = None
    done: bool = False
    # The policy has answered, and it is the environment that goes on. The rollout could be scored here.
    could_end: bool = False


class Environment:
    """Serves one rollout. A subclass overrides what it has.

    Any method may raise AgentFailure, which is scored, or InfrastructureFailure, which is not. What the model
    should read and recover from, such as a tool's error, is an observation.
    """

    # These are in the form of Chat Completions' `tools`.
    tools: Sequence[Json] = ()

    async def opening(self, messages: list[Json]) -> list[Json]:
        """Return the messages of the first call, given those that the task and earlier environments wrote."""
        return messages

    async def call(self, name: str, arguments: Json) -> Step:
        """Run one of `tools`. The arguments are the policy's, and may not fit the tool's schema."""
        raise NotImplementedError

    async def answer(self, reply: str) -> Step | None:
        """Respond to a reply that calls no tool. If no environment does, the rollout ends."""
        return None

    async def finish(self) -> Json:
        """Return JSON fields for the agent's result, such as `state` and `reward`, unless it has failed."""
        return {}


class EnvironmentSource(Protocol):
    """Makes a fresh environment for each rollout. A subclass inherits the defaults."""

    # Whether its environments give rewards, so that the tasks need no grader.
    gives_rewards: bool = False

    def opens(self, task: Json) -> bool:
        """Say whether its environment can write the first message, so that this task needs no prompt."""
        return False

    async def prepare(self, tasks: Sequence[Task]) -> Sequence[str]:
        """Check the set-up before any rollout, and return its tools' names. Raises SetupError."""
        return ()

    def open(self, job: Job) -> AbstractAsyncContextManager[Environment]:
        """Return a rollout's environment. One task enters and leaves it, however the rollout ends."""

    async def clean_up(self, job_id: str) -> None:
        """End what a job of an earlier process, which was killed, may have left running."""
        return

    async def aclose(self) -> None:
        """Release what its environments share."""
        return


def tool_schema(name: str, description: str, parameters: Json) -> Json:
    # pydantic sorts the keys, and small models call tools better with `type` first, as they were trained.
    parameters = {"type": "object"} | parameters
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }
