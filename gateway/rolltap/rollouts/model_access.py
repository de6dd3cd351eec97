"""Calls a gateway for the driver, which opens a session for each rollout and alone may end it."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import quote

import pyarrow as pa
from msgspec import structs

from rolltap.client import GatewayClient, gateway_status
from rolltap.errors import (
    InfrastructureFailure,
    InvalidReward,
    ReplyNotFound,
    RewardError,
    RolltapError,
    SetupError,
    TransientError,
)
from rolltap.rollouts.agents.base import AgentConfig
from rolltap.rollouts.attempts import Attempt
from rolltap.sessions.records import Outcome, Reward, SessionSummary
from rolltap.sessions.rewards import replacing, turn_values
from rolltap.utils.json import Json
from rolltap.utils.retry import backoff, retry

T = TypeVar("T")

# A gateway that restarts carries on with its sessions, so it is given this long to come back.
RESTART_SECONDS = 60
# The parameters that every OpenAI client takes as keywords.
_AGENT_PARAMETERS = ("temperature", "top_p", "max_tokens")


class ForeignOutcome(SetupError):
    code = "foreign_outcome"

    def __init__(self, session_id: str) -> None:
        super().__init__(
            f"Something other than the driver ended or rewarded the session {session_id}, so its reward "
            "cannot be trusted. Give the gateway an --admin-key that agents do not have, and have them "
            "return their rewards."
        )


class GatewayAccess:
    """Makes the driver's calls to a gateway. `status` is its `/readyz`, and `settings` go to each session."""

    def __init__(
        self, gateway: GatewayClient, status: Json, advertise_url: str | None, settings: Json
    ) -> None:
        self.url = (advertise_url or gateway.url).rstrip("/").removesuffix("/v1")
        if not self.url.startswith(("http://", "https://")):
            raise SetupError(f"--advertise-url must be a URL like http://10.0.0.5:8100, not {self.url!r}.")
        self.status = status
        self.model_id: str = status["model"]
        # A provider has no window to report, and gives no tokens.
        self.has_tokens = "max_context" in status
        self._gateway = gateway
        self._settings = settings
        self._paused = 0.0
        self._asked_at = 0.0
        self._down_since: float | None = None

    @classmethod
    async def connect(
        cls, gateway: GatewayClient, advertise_url: str | None = None, settings: Json | None = None
    ) -> "GatewayAccess":
        try:
            status = await gateway_status(gateway, "/readyz")
        except RolltapError as error:
            raise _for_the_run(error) from None
        return cls(gateway, status, advertise_url, settings or {})

    async def open(self, session_id: str, attempt: Attempt, *, requires_calls: bool) -> AgentConfig:
        # A score is of the model as it will be deployed.
        history = self._settings.get("history") or (None if attempt.is_trained else "template")
        settings: Json = self._settings | {"history": history}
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
                requires_calls=requires_calls,
                **settings,
            )
        )
        assert handle is not None
        base_url = f"{self.url}/sessions/{quote(handle.api_key)}/v1"
        sampling = attempt.sampling or {}
        parameters = {name: value for name, value in sampling.items() if name in _AGENT_PARAMETERS}
        return AgentConfig(base_url, handle.api_key, self.model_id, parameters)

    async def summary(self, session_id: str) -> SessionSummary | None:
        """Return a session's summary, or None if the gateway does not know it."""
        return await self._with_retries(lambda: self._gateway.get_session(session_id))

    async def has_called(self, session_id: str) -> bool:
        summary = await self.summary(session_id)
        return summary is not None and bool(summary.turns or summary.calls)

    async def finish(
        self, session_id: str, outcome: Outcome, *, may_have_ended: bool = False
    ) -> SessionSummary | None:
        """End a session. Raises RewardError, as `reward` does, for rewards that do not fit its turns.

        Args:
            may_have_ended: An earlier process may have ended it, or never have opened it.
        """
        summary = await self._with_retries(
            lambda: self._gateway.finish_session(session_id, **structs.asdict(outcome))
        )
        if summary is None:
            summary = await self.summary(session_id)
            if not (may_have_ended or (summary and summary.status == "expired")):
                raise ForeignOutcome(session_id)
        elif not self._gateway.has_admin_key and len(summary.turn_rewards) > len(turn_values(outcome)):
            raise ForeignOutcome(session_id)
        return summary

    async def overrule(self, session_id: str, outcome: Outcome) -> None:
        """Replace an outcome that is not the driver's, unless its session is gone."""
        reward = Reward(outcome.reward, status=outcome.status, cause=outcome.cause)
        with suppress(SetupError):
            await self.reward(session_id, replacing(reward, await self.summary(session_id)))

    async def reward(self, session_id: str, reward: Reward) -> None:
        if not await self._with_retries(
            lambda: self._gateway.reward_session(session_id, **structs.asdict(reward))
        ):
            raise SetupError(f"The gateway no longer has the session {session_id}. Start a new run.")

    async def rows(self, session_id: str) -> pa.Table:
        rows = await self._with_retries(lambda: self._gateway.rows(session_id))
        if rows is None:
            raise InfrastructureFailure(
                "session_lost", f"The gateway no longer has the session {session_id}."
            )
        return rows

    async def flush(self) -> None:
        await self._with_retries(self._gateway.flush)

    async def paused_seconds(self) -> float:
        """Return how long the engine has been paused in all."""
        if time.monotonic() - self._asked_at > 0.5:
            self._asked_at = time.monotonic()
            status = await self._with_retries(lambda: gateway_status(self._gateway, "/healthz"))
            self._paused = status["paused_seconds"] if status else self._paused
        return self._paused

    async def _with_retries(self, request: Callable[[], Awaitable[T]]) -> T | None:
        """Make a request, waiting out a restart. Return None if its session is unknown or has ended."""
        try:
            answer = await retry(request, RolltapError, backoff(0.25, 5), when=self._may_be_restarting)
        except RolltapError as error:
            if error.code in ("session_not_found", "session_conflict", "rows_pruned"):
                return None
            if error.code in (InvalidReward.code, ReplyNotFound.code):
                raise RewardError(str(error)) from None
            raise _for_the_run(error) from None
        self._down_since = None
        return answer

    def _may_be_restarting(self, error: RolltapError) -> bool:
        if error.status < 500:
            return False
        self._down_since = self._down_since or time.monotonic()
        return time.monotonic() - self._down_since <= RESTART_SECONDS


def _for_the_run(error: RolltapError) -> RolltapError:
    """Return a gateway's refusal as what ends a run: an outage, or else a fault of the set-up."""
    return error if isinstance(error, TransientError) else SetupError(str(error))
