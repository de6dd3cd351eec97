"""Turns what an agent returned or raised into its session's outcome."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Real

from msgspec import structs

from rolltap.errors import AgentFailure, InfrastructureFailure, RolloutFailure, RolltapError
from rolltap.rewards.evaluators import NO_REWARD, Grader, RewardError, checked_reward
from rolltap.rollouts.agents.base import AgentConfig
from rolltap.sessions.records import Outcome
from rolltap.utils import plugins
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

_ERROR_CHARACTERS = 2000


@dataclass(frozen=True)
class Scoring:
    grader: Grader | None = None
    # Whether the grader was asked for by name, and so outranks the rewards that the agent reports.
    grader_first: bool = False
    failure_reward: float = 0.0

    async def of_result(self, task: Json, result: object) -> Outcome:
        try:
            return await self._outcome(task, result)
        except RewardError as error:
            raise InfrastructureFailure(error.code, str(error)) from None
        except RolltapError:
            raise
        except Exception as error:  # noqa: BLE001 - the boundary with the agent's result, which may be anything.
            message = f"The agent's result cannot be read: {plugins.describe(error)}"
            raise InfrastructureFailure(RewardError.code, message) from None

    def of_failure(
        self, failure: RolloutFailure, config: AgentConfig, scored: Outcome | None = None
    ) -> Outcome:
        """`scored` is the outcome of what a failed agent left behind."""
        metadata = {"error": without_key(_text(failure), config)[:_ERROR_CHARACTERS]}
        if isinstance(failure, AgentFailure):
            scored = scored or Outcome(self.failure_reward)
            metadata |= scored.metadata or {}
            return structs.replace(scored, status="failed", cause=failure.code, metadata=metadata)
        return Outcome(status="excluded", cause=failure.code, metadata=metadata)

    async def _outcome(self, task: Json, result: object) -> Outcome:
        fields: Mapping[object, object] = {}
        if isinstance(result, Mapping):
            fields = result
        elif isinstance(result, Real):
            fields = {"reward": result}
        metadata = None
        if isinstance(metrics := fields.get("metrics"), Mapping):
            metadata = {"metrics": {_text(name): _metric(value) for name, value in metrics.items()}}
        if isinstance(status := fields.get("status"), str) and status == "excluded":
            cause = _text(fields.get("cause") or "agent_excluded")[:_ERROR_CHARACTERS]
            return Outcome(status="excluded", cause=cause, metadata=metadata)

        if self.grader and (self.grader_first or "reward" not in fields):
            reward = await self.grader(task, result)
        elif "reward" in fields:
            reward = checked_reward(fields["reward"])
        else:
            raise RewardError(NO_REWARD)
        return Outcome(reward, self._label_rewards(fields.get("rewards")), metadata=metadata)

    def _label_rewards(self, given: object) -> dict[str, float] | None:
        if not isinstance(given, Mapping):
            return None
        if self.grader_first:
            _warn_of_outranked_labels()
            return None
        return {_text(label): checked_reward(reward) for label, reward in given.items()}


def without_key(text: str, config: AgentConfig) -> str:
    # A very short key is a placeholder, and would match ordinary words.
    return text.replace(config.api_key, "***") if len(config.api_key) > 7 else text


@cache
def _warn_of_outranked_labels() -> None:
    logger.warning("The agent returns `rewards` by label. --evaluator outranks them, so they are not used.")


def _text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _metric(value: object) -> float | str:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else _text(value)
