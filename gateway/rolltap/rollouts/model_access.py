"""How an agent reaches a model: through a gateway session, or directly from a provider."""

import time
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar
from urllib.parse import quote

from msgspec import structs

from rolltap.client import GatewayClient, gateway_status
from rolltap.errors import InvalidReward, ReplyNotFound, RewardError, RolltapError, SetupError
from rolltap.rewards.conversations import Conversation, conversation_of
from rolltap.rollouts.agents.base import AgentConfig
from rolltap.rollouts.attempts import Attempt
from rolltap.sessions.records import Outcome, SessionSummary
from rolltap.sessions.rewards import Reward
from rolltap.utils.json import Json
from rolltap.utils.retry import backoff, retry

T = TypeVar("T")

# A gateway that restarts carries on with its sessions, so it is given this long to come back.
RESTART_SECONDS = 60


class ModelAccess(Protocol):
    # Whether agents call a provider, with no gateway in between.
    direct: bool

    async def open(self, session_id: str, attempt: Attempt) -> AgentConfig: ...

    async def summary(self, session_id: str) -> SessionSummary | None:
        """None if the session is not known."""

    async def finish(self, session_id: str, outcome: Outcome) -> SessionSummary | None:
        """Raises RewardError, as `reward` does, for rewards that do not fit the session's turns."""

    async def reward(self, session_id: str, reward: Reward) -> None: ...

    async def conversation(self, session_id: str) -> Conversation: ...

    async def paused_seconds(self) -> float:
        """How long the engine has been paused in all."""

    def is_outage(self, status: int) -> bool:
        """Whether a call that ended so was failed by the model's side. 0 is no answer at all."""


def agent_params(attempt: Attempt) -> Json:
    """The parameters that every OpenAI client takes as keywords."""
    return {k: v for k, v in (attempt.sampling or {}).items() if k in ("temperature", "top_p", "max_tokens")}


class GatewayAccess:
    direct = False

    def __init__(
        self, gateway: GatewayClient, model_id: str, advertise_url: str | None, budgets: Json
    ) -> None:
        self.url = (advertise_url or gateway.url).rstrip("/").removesuffix("/v1")
        if not self.url.startswith(("http://", "https://")):
            raise SetupError(f"--advertise-url must be a URL like http://10.0.0.5:8100, not {self.url!r}.")
        self._gateway = gateway
        self.model_id = model_id
        self._budgets = budgets
        self._paused = 0.0
        self._asked_at = 0.0
        self._down_since: float | None = None

    @classmethod
    async def connect(
        cls, gateway: GatewayClient, advertise_url: str | None = None, budgets: Json | None = None
    ) -> "GatewayAccess":
        try:
            status = await gateway_status(gateway, "/readyz")
        except RolltapError as error:
            raise SetupError(str(error)) from None
        return cls(gateway, status["model"], advertise_url, budgets or {})

    async def open(self, session_id: str, attempt: Attempt) -> AgentConfig:
        handle = await self._with_retries(
            lambda: self._gateway.open_session(
                session_id,
                group_id=attempt.group_id,
                run_id=attempt.run_id,
                task_id=attempt.task.id,
                attempt=attempt.index,
                split=attempt.split,
                step=attempt.step,
                sampling_overrides=attempt.sampling,
                vary_seed=True,
                **self._budgets,
            )
        )
        assert handle is not None
        base_url = f"{self.url}/sessions/{quote(handle.api_key)}/v1"
        return AgentConfig(base_url, handle.api_key, self.model_id, agent_params(attempt))

    async def summary(self, session_id: str) -> SessionSummary | None:
        return await self._with_retries(lambda: self._gateway.get_session(session_id))

    async def finish(self, session_id: str, outcome: Outcome) -> SessionSummary | None:
        summary = await self._with_retries(
            lambda: self._gateway.finish_session(session_id, **structs.asdict(outcome))
        )
        # A session that has expired, or was finished earlier, keeps that outcome.
        return summary or await self.summary(session_id)

    async def reward(self, session_id: str, reward: Reward) -> None:
        if not await self._with_retries(
            lambda: self._gateway.reward_session(session_id, **structs.asdict(reward))
        ):
            raise RewardError(f"The gateway no longer has the session {session_id}.")

    async def conversation(self, session_id: str) -> Conversation:
        rows = await self._with_retries(lambda: self._gateway.rows(session_id))
        if rows is None:
            raise RewardError(f"The gateway no longer has the session {session_id}.")
        return conversation_of(rows)

    async def flush(self) -> None:
        await self._with_retries(self._gateway.flush)

    async def paused_seconds(self) -> float:
        if time.monotonic() - self._asked_at > 0.5:
            self._asked_at = time.monotonic()
            status = await self._with_retries(lambda: gateway_status(self._gateway, "/healthz"))
            self._paused = status["paused_seconds"] if status else self._paused
        return self._paused

    def is_outage(self, status: int) -> bool:
        # The gateway itself knows whether a 429, or a call that the agent gave up on, was its fault.
        return status == 0 or status >= 500

    async def _with_retries(self, request: Callable[[], Awaitable[T]]) -> T | None:
        """Make a request, waiting out a restart. None if its session is unknown or has ended otherwise."""
        try:
            answer = await retry(request, RolltapError, backoff(0.25, 5), when=self._may_be_restarting)
        except RolltapError as error:
            if error.code in ("session_not_found", "session_conflict", "rows_pruned"):
                return None
            if error.code in (InvalidReward.code, ReplyNotFound.code):
                raise RewardError(str(error)) from None
            raise SetupError(str(error)) from None
        self._down_since = None
        return answer

    def _may_be_restarting(self, error: RolltapError) -> bool:
        if error.status < 500:
            return False
        self._down_since = self._down_since or time.monotonic()
        return time.monotonic() - self._down_since <= RESTART_SECONDS
