"""The interface that an agent host implements."""

import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, cast, runtime_checkable

from rolltap.errors import RolloutFailure, SetupError
from rolltap.rollouts.agents.sandboxes import RolloutSandbox
from rolltap.sessions.lost_time import LostTime
from rolltap.store.runs import Run
from rolltap.utils.json import Json


@dataclass(frozen=True)
class AgentConfig:
    """Tells an agent how to reach its model. Remote agents get the same as `payload["_config"]`."""

    base_url: str = field(repr=False)
    api_key: str = field(repr=False)
    model_id: str
    sampling_params: Json

    @property
    def model(self) -> str:
        return self.model_id

    @property
    def sandbox(self) -> RolloutSandbox:
        """The rollout's sandbox. It is not a field, since the fields travel as JSON."""
        if "_sandbox" not in vars(self):
            raise SetupError("This rollout has no sandbox. Pass --sandbox, or use Harbor tasks.")
        return cast(RolloutSandbox, vars(self)["_sandbox"])

    def with_sandbox(self, sandbox: RolloutSandbox) -> "AgentConfig":
        config = replace(self)
        vars(config)["_sandbox"] = sandbox
        return config

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name) if name in ("model", "sandbox") else asdict(self)[name]


class ModelOutage(NamedTuple):
    """The failure of a function's last call to another model than the policy."""

    failure: RolloutFailure
    # If no SDK made the call, a tool may have sent it to an address that the policy chose.
    is_from_sdk: bool


Work = Callable[["Job"], Coroutine[Any, Any, object]]


@dataclass
class Job:
    # Names the rollout everywhere: its gateway session, its runtime session and its invocation.
    id: str
    run_id: str
    payload: Json
    config: AgentConfig
    # Whether the agent is known to have called its model in this rollout.
    has_called: Callable[[], Awaitable[bool]]
    # Runs a part of the job as the driver runs the whole: under a deadline, and with failures attributed.
    supervise: Callable[[Work, "Job"], Awaitable[object]]
    # The seconds that it has, from `begin`.
    timeout: float
    # When the deadline began to run. None while the job is queued.
    began: float | None = None
    # Whether the agent is known to have got the job.
    accepted: bool = False
    # Whether the driver is cancelling the job.
    cut_short: bool = False
    # Seconds for which it has blocked the driver's event loop.
    blocked: float = 0
    # An outage of its sandbox, which stands even if the agent hides it.
    outage: RolloutFailure | None = None
    # Kept apart, so that neither a working sandbox nor a working model clears the other's outage.
    model_outage: ModelOutage | None = None
    # The time that other models' outages took, which the gateway does not see.
    lost_time: LostTime = field(default_factory=LostTime)
    # While this is above zero, the deadline does not end the job.
    holds: int = 0

    def begin(self) -> None:
        self.began = time.monotonic()

    @contextmanager
    def uncut(self) -> Iterator[None]:
        """Let work that has a time limit of its own finish, even past the deadline. Its time still counts."""
        self.holds += 1
        try:
            yield
        finally:
            self.holds -= 1

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Stop the deadline for work that is not the policy's. That work needs a time limit of its own."""
        since, began = time.monotonic(), self.began
        try:
            with self.uncut():
                yield
        finally:
            self.began = None if began is None else began + time.monotonic() - since

    def add_blocked(self, seconds: float) -> None:
        self.blocked += seconds

    def set_outage(self, outage: RolloutFailure | None) -> None:
        self.outage = outage


class Agent(Protocol):
    async def run(self, job: Job) -> object:
        """Run the agent to its result. Raises RolloutFailure or SetupError."""

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        """Release what a job holds, however it ended. A `leftover` was begun by an earlier process."""

    async def aclose(self) -> None: ...


# Where an agent's calls come from: this machine, a container on it, or another machine.
Place = Literal["here", "container", "elsewhere"]


@runtime_checkable
class Placed(Protocol):
    """A host whose agents may not share this machine's loopback."""

    place: Place


@runtime_checkable
class MayNeedNoModel(Protocol):
    """A host some of whose agents only check a task, so that making no call is no sign of a wrong set-up."""

    needs_model: bool


@runtime_checkable
class MayCapture(Protocol):
    """A host that may have to work out by itself which rollout each call belongs to."""

    is_captured: bool


def output_folder(store: Path, job: Job) -> Path:
    """Return the folder that keeps what a rollout's agent printed."""
    return Run(store, job.run_id).folder / "rollouts" / job.id
