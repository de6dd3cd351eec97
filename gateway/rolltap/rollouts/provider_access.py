"""How an agent reaches a provider: through a recorder, if it runs where it can reach one."""

from collections.abc import Iterator
from contextlib import contextmanager

from rolltap.config import GatewayConfig
from rolltap.errors import (
    InvalidReward,
    ReplyNotFound,
    RewardError,
    SessionConflict,
    SessionNotFound,
    SetupError,
)
from rolltap.rewards.conversations import Conversation, conversation_of
from rolltap.rollouts.agents.base import AgentConfig, Place
from rolltap.rollouts.attempts import Attempt
from rolltap.rollouts.model_access import agent_params
from rolltap.server.recorder import Recorder
from rolltap.sessions.records import Outcome, SessionSpec, SessionSummary
from rolltap.sessions.rewards import Reward


class ProviderAccess:
    """Any OpenAI-compatible API. Its sessions have messages and rewards, and no tokens."""

    direct = True

    def __init__(self, base_url: str, api_key: str, config: GatewayConfig, place: Place) -> None:
        if not base_url.startswith(("http://", "https://")):
            raise SetupError(f"--base-url must be a URL like https://api.openai.com/v1, not {base_url!r}.")
        self.url = base_url
        self.model_id = config.model
        self._api_key = api_key
        self._is_recorded = place != "elsewhere"
        # A container has a loopback of its own.
        self._recorder = Recorder(base_url, config, "0.0.0.0" if place == "container" else "127.0.0.1")

    async def open(self, session_id: str, attempt: Attempt) -> AgentConfig:
        spec = SessionSpec(
            session_id,
            attempt.group_id,
            attempt.run_id,
            attempt.task.id,
            attempt.index,
            attempt.split,
            attempt.step,
        )
        url = await self._recorder.open(spec)
        return AgentConfig(
            url if self._is_recorded else self.url, self._api_key, self.model_id, agent_params(attempt)
        )

    async def summary(self, session_id: str) -> SessionSummary | None:
        try:
            return await self._recorder.summary(session_id)
        except SessionNotFound:
            return None

    async def finish(self, session_id: str, outcome: Outcome) -> SessionSummary | None:
        with _refusals():
            try:
                return await self._recorder.finish(session_id, outcome)
            except (SessionNotFound, SessionConflict):
                return await self.summary(session_id)

    async def reward(self, session_id: str, reward: Reward) -> None:
        with _refusals():
            await self._recorder.reward(session_id, reward)

    async def conversation(self, session_id: str) -> Conversation:
        if not self._is_recorded:
            raise SetupError(
                "The evaluator reads conversations, and an agent elsewhere calls its provider unseen. "
                "Run the agent here, or evaluate through a gateway."
            )
        with _refusals():
            return conversation_of(await self._recorder.rows(session_id))

    async def flush(self) -> None:
        await self._recorder.flush()

    async def paused_seconds(self) -> float:
        return 0

    def is_outage(self, status: int) -> bool:
        return status in (0, 408, 429) or status >= 500

    async def aclose(self) -> None:
        await self._recorder.aclose()


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except (InvalidReward, ReplyNotFound, SessionNotFound) as error:
        raise RewardError(str(error)) from None
