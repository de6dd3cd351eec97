"""Turns what an agent returned or raised into its session's outcome."""

import logging
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from numbers import Real

import numpy as np
from msgspec import structs

from rolltap.errors import AgentFailure, RewardError, RolloutFailure, RolltapError
from rolltap.rewards import values
from rolltap.rewards.conversations import Conversation
from rolltap.rewards.evaluators import NO_REWARD, Evaluator
from rolltap.rollouts.agents.base import AgentConfig
from rolltap.sessions.records import Outcome
from rolltap.sessions.rewards import REASON, Reward
from rolltap.utils import plugins
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

_ERROR_CHARACTERS = 2000

# Fetches a rollout's conversation, which only some evaluators want.
Fetch = Callable[[], Awaitable[Conversation]]


@dataclass(frozen=True)
class Scoring:
    grader: Evaluator | None = None
    # Whether the grader was asked for by name, and so outranks the rewards that the agent reports.
    grader_first: bool = False
    failure_reward: float = 0.0
    # False where a teacher gives the signal.
    needs_reward: bool = True

    @property
    def by_group(self) -> bool:
        return self.grader is not None and self.grader.by_group

    async def of_result(self, task: Json, result: object, conversation: Fetch) -> Outcome:
        """It has no reward yet if the grader scores whole groups."""
        with _unreadable_as_invalid():
            return await self._outcome(task, result, conversation)

    async def evaluate(self, task: Json, results: list[object], conversations: list[Fetch]) -> list[Reward]:
        """The grader's rewards for one rollout, or for a group's if it scores those."""
        grader = self.grader
        assert grader is not None
        seen = [await fetch() if grader.reads_conversation else None for fetch in conversations]
        with _unreadable_as_invalid():
            if not grader.by_group:
                return [values.evaluated(await grader(task, results[0], seen[0]))]
            returned = await grader(task, list(results), seen)
            if not isinstance(returned, list | tuple | np.ndarray) or len(returned) != len(results):
                raise RewardError(
                    f"The evaluator must return a list of {len(results)} rewards, not {returned!r:.80}."
                )
            return [values.evaluated(value) for value in returned]

    def of_failure(
        self, failure: RolloutFailure, config: AgentConfig, scored: Outcome | None = None
    ) -> Outcome:
        """`scored` is the outcome of what a failed agent left behind."""
        metadata = {"error": without_key(values.as_text(failure), config)[:_ERROR_CHARACTERS]}
        if isinstance(failure, AgentFailure):
            scored = scored or Outcome(self.failure_reward)
            metadata |= scored.metadata or {}
            return structs.replace(scored, status="failed", cause=failure.code, metadata=metadata)
        return Outcome(status="excluded", cause=failure.code, metadata=metadata)

    async def _outcome(self, task: Json, result: object, conversation: Fetch) -> Outcome:
        fields: Mapping[object, object] = {}
        if isinstance(result, Mapping):
            fields = result
        elif isinstance(result, Real):
            fields = {"reward": result}
        own_metrics = values.metrics(fields.get("metrics"))
        metadata: Json = {} if own_metrics is None else {"metrics": own_metrics}
        if isinstance(status := fields.get("status"), str) and status == "excluded":
            cause = values.as_text(fields.get("cause") or "agent_excluded")[:_ERROR_CHARACTERS]
            return Outcome(status="excluded", cause=cause, metadata=metadata or None)

        if self.grader_first:
            for name in ("rewards", "turn_rewards"):
                if isinstance(fields.get(name), Mapping | list):
                    _warn_of_outranked(name)
            [given] = [Reward()] if self.by_group else await self.evaluate(task, [result], [conversation])
        else:
            given = await self._own_reward(task, result, fields)
        if given.metrics:
            metadata["metrics"] = (own_metrics or {}) | given.metrics
        if given.reason is not None:
            metadata[REASON] = given.reason
        return Outcome(
            given.reward, given.rewards, metadata=metadata or None, turn_rewards=given.turn_rewards
        )

    async def _own_reward(self, task: Json, result: object, fields: Mapping[object, object]) -> Reward:
        """The agent's, and the tasks' grader where that gives none."""
        turn_rewards = values.turn_rewards(fields.get("turn_rewards"))
        reward = None
        if "reward" in fields:
            reward = values.checked_reward(fields["reward"])
        elif turn_rewards:
            reward = 0.0
        elif self.grader:
            reward = values.checked_reward(await self.grader(task, result))
        elif self.needs_reward:
            raise RewardError(NO_REWARD)
        return Reward(reward, values.label_rewards(fields.get("rewards")), turn_rewards)


def without_key(text: str, config: AgentConfig) -> str:
    # A very short key is a placeholder, and would match ordinary words.
    return text.replace(config.api_key, "***") if len(config.api_key) > 7 else text


@contextmanager
def _unreadable_as_invalid() -> Iterator[None]:
    try:
        yield
    except RolltapError:
        raise
    except Exception as error:  # noqa: BLE001 - the boundary with the user's values, which may be anything.
        raise RewardError(f"The agent's result cannot be read: {plugins.describe(error)}") from None


@cache
def _warn_of_outranked(name: str) -> None:
    logger.warning("The agent returns `%s`. --evaluator outranks them, so they are not used.", name)
