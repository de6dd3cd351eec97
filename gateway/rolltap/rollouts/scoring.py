"""From what an agent returned or raised to how its session finishes."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real

from rolltap.chat import Json
from rolltap.rollouts.job import AgentConfig, AgentFailure, InfrastructureFailure, RolloutFailure
from rolltap.sessions.records import Outcome
from rolltap.tasks.grading import Grader, RewardError, checked_reward

# How the OpenAI and Anthropic SDKs say that they got no answer. The gateway cannot have noted that.
_NO_CONNECTION = re.compile(r"APIConnectionError|(^|: )Connection error\.")
_ERROR_CHARACTERS = 2000


@dataclass(frozen=True)
class Scoring:
    grader: Grader | None = None
    # Whether the grader was asked for by name, and so outranks a reward that the agent reports.
    grader_first: bool = False
    failure_reward: float = 0.0

    async def of_result(self, task: Json, result: object) -> Outcome:
        fields = (
            result if isinstance(result, Mapping) else {"reward": result} if isinstance(result, Real) else {}
        )
        try:
            if self.grader and (self.grader_first or "reward" not in fields):
                reward = await self.grader(task, result)
            elif "reward" in fields:
                reward = checked_reward(fields["reward"])
            else:
                raise RewardError(
                    'The agent returned no reward. Return {"reward": ...}, or pass --evaluator.'
                )
            labelled = fields.get("rewards")
            rewards = (
                {str(k): checked_reward(v) for k, v in labelled.items()}
                if isinstance(labelled, Mapping)
                else None
            )
        except RewardError as error:
            raise InfrastructureFailure(error.code, str(error)) from None
        metrics = fields.get("metrics")
        metadata = (
            {"metrics": {str(k): _metric(v) for k, v in metrics.items()}}
            if isinstance(metrics, Mapping)
            else None
        )
        return Outcome(reward, rewards, metadata=metadata)

    def of_failure(self, failure: RolloutFailure, config: AgentConfig) -> Outcome:
        text = str(failure).encode(errors="backslashreplace").decode()
        metadata = {"error": without_key(text, config)[:_ERROR_CHARACTERS]}
        if isinstance(failure, AgentFailure) and _NO_CONNECTION.search(text):
            return Outcome(status="excluded", cause="model_unreachable", metadata=metadata)
        if isinstance(failure, AgentFailure):
            return Outcome(self.failure_reward, status="failed", cause=failure.code, metadata=metadata)
        return Outcome(status="excluded", cause=failure.code, metadata=metadata)


def without_key(text: str, config: AgentConfig) -> str:
    # A very short key is a placeholder, and would match ordinary words.
    return text.replace(config.api_key, "***") if len(config.api_key) > 7 else text


def _metric(value: object) -> float | str:
    return float(value) if isinstance(value, Real) and math.isfinite(value) else str(value)
