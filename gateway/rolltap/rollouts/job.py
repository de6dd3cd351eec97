"""The seam between the driver and a place where agents run."""

import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from http import HTTPStatus
from typing import Any, Protocol

from rolltap.chat import Json
from rolltap.errors import RolltapError


class RolloutFailure(RolltapError):
    """One rollout went wrong. A SetupError, by contrast, stops the run."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.code = cause


class AgentFailure(RolloutFailure):
    """The agent's own doing: the rollout is `failed`, and scored."""

    def __init__(
        self, cause: str, message: str, *, model_status: int | None = None, timed_out: bool = False
    ) -> None:
        """The keywords are what its exception showed: how a call to the model ended, and any time limit."""
        super().__init__(cause, message)
        self.model_status = model_status
        self.timed_out = timed_out or model_status == HTTPStatus.REQUEST_TIMEOUT


class InfrastructureFailure(RolloutFailure):
    """Not the agent's doing: the rollout is `excluded`."""


@dataclass(frozen=True)
class AgentConfig:
    """How an agent reaches its model. Remote agents get the same as `payload["_config"]`."""

    base_url: str = field(repr=False)
    api_key: str = field(repr=False)
    model_id: str
    sampling_params: Json

    def __getitem__(self, name: str) -> Any:
        return asdict(self)[name]


@dataclass
class Job:
    # Names the rollout everywhere: its gateway session, its runtime session and its invocation.
    id: str
    run_id: str
    payload: Json
    config: AgentConfig
    # Whether the agent is known to have called its model in this rollout.
    has_called: Callable[[], Awaitable[bool]]
    # When the deadline began to run. None while the job is waiting for its turn to start.
    began: float | None = None
    # Whether the agent is known to have got the job.
    accepted: bool = False
    # Set before the driver cancels it.
    cut_short: bool = False
    # Seconds for which it has blocked the driver's event loop.
    blocked: float = 0
    # A fault of its sandbox that it has not got past.
    outage: InfrastructureFailure | None = None

    def begin(self) -> None:
        self.began = time.monotonic()


# The job of the agent that is running, for the sandbox client that it may use.
current_job: ContextVar[Job | None] = ContextVar("rolltap_job", default=None)


class Agent(Protocol):
    async def run(self, job: Job) -> object:
        """Run the agent to its result. Raises RolloutFailure or SetupError."""

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        """Release what a job holds, however it ended. A `leftover` was begun by an earlier process."""

    async def aclose(self) -> None: ...
