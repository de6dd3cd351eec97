"""The interface that an agent host implements."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from rolltap.errors import InfrastructureFailure
from rolltap.utils.json import Json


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
    # When the deadline began to run. None while the job is queued.
    began: float | None = None
    # Whether the agent is known to have got the job.
    accepted: bool = False
    # Set before the driver cancels it.
    cut_short: bool = False
    # Seconds for which it has blocked the driver's event loop.
    blocked: float = 0
    # An outage of its sandbox that no later command has recovered from.
    outage: InfrastructureFailure | None = None

    def begin(self) -> None:
        self.began = time.monotonic()

    def add_blocked(self, seconds: float) -> None:
        self.blocked += seconds

    def set_outage(self, outage: InfrastructureFailure | None) -> None:
        self.outage = outage


class Agent(Protocol):
    async def run(self, job: Job) -> object:
        """Run the agent to its result. Raises RolloutFailure or SetupError."""

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        """Release what a job holds, however it ended. A `leftover` was begun by an earlier process."""

    async def aclose(self) -> None: ...
