"""Stops a run whose rollouts show that its set-up is wrong, or that too many are lost to outages."""

from collections import deque
from collections.abc import Iterable

from rolltap.errors import CallsAstray, SetupError, TooManyExclusions
from rolltap.rollouts.agents.base import Agent, MayCapture
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.report import SILENT_CAUSES, likely_reason
from rolltap.sessions.records import NO_MODEL_CALL, PROVIDER_REFUSED, SCORED, SECOND_MODEL

_MAX_CONSECUTIVE_FAILURES = 10
# A training run is judged by this many of its latest rollouts.
RECENT_ROLLOUTS = 200


class Progress:
    def __init__(self, agent: Agent) -> None:
        self._is_captured = isinstance(agent, MayCapture) and agent.is_captured
        self._failure_streak = 0
        self._any_called = False
        self._any_silent = False

    def check_setup(self, rollout: RolloutSummary) -> None:
        """Raise if this rollout shows a fault that every other would meet."""
        if rollout.cause == SECOND_MODEL:
            raise SetupError(rollout.error or "The agent calls a second model. Give --policy-name.")
        if rollout.cause == PROVIDER_REFUSED:
            raise SetupError(
                f"{(rollout.error or 'The provider refused a call').rstrip('.')}. Check its URL, the model's "
                "name, the parameters, the key and the account. The same command then resumes the run."
            )
        self._any_called |= bool(rollout.turns)
        self._any_silent |= rollout.cause == NO_MODEL_CALL and rollout.error is None
        if self._is_captured and self._any_called and self._any_silent:
            raise CallsAstray(
                "Some rollouts gave a result without a call to the policy, while others called it."
            )

    def note(self, rollout: RolloutSummary, running: int) -> None:
        """Stop a run in which nothing works. Failures end first, so the streak must exceed those running."""
        if rollout.broke_scoring:
            return
        succeeded = rollout.status in SCORED and (rollout.status != "failed" or rollout.turns != 0)
        self._failure_streak = 0 if succeeded else self._failure_streak + 1
        if self._failure_streak < max(_MAX_CONSECUTIVE_FAILURES, running):
            return
        streak, self._failure_streak = self._failure_streak, 0
        hint = likely_reason(rollout) if rollout.cause in SILENT_CAUSES else ""
        if rollout.cause == NO_MODEL_CALL and rollout.error is None:
            raise SetupError(f"{streak} rollouts never called the gateway. {hint}")
        raise TooManyExclusions(
            f"{streak} rollouts in a row came to nothing, the last with {rollout.cause}: "
            f"{rollout.error or 'no details'} {hint}".strip(),
            rollout.cause,
        )


class Exclusions:
    """Stops a training run that loses too many of its latest rollouts. One alone may be chance."""

    def __init__(self, max_share: float) -> None:
        self._max_share = max_share
        self._recent: deque[RolloutSummary] = deque(maxlen=RECENT_ROLLOUTS)

    def clear(self) -> None:
        self._recent.clear()

    def add(self, rollouts: list[RolloutSummary], at_least: int = 0) -> None:
        """Count rollouts that have ended. Their share is taken of `at_least` rollouts or more."""
        self._recent = deque([*self._recent, *rollouts], maxlen=max(RECENT_ROLLOUTS, len(rollouts)))
        if len(_excluded(self._recent)) > 1:
            require_few_exclusions(list(self._recent), self._max_share, at_least)


def require_few_exclusions(rollouts: list[RolloutSummary], max_share: float, at_least: int = 0) -> None:
    excluded = _excluded(rollouts)
    if len(excluded) > max_share * max(len(rollouts), at_least):
        last = excluded[-1]
        raise TooManyExclusions(
            f"{len(excluded)} of {len(rollouts)} rollouts were excluded, which is over --max-excluded "
            f"({max_share:g}), so the rewards of the others cannot be trusted. The last had {last.cause}: "
            f"{(last.error or 'no details')[:300].rstrip('.')}. Mend that, and run the same command again.",
            last.cause,
        )


def _excluded(rollouts: Iterable[RolloutSummary]) -> list[RolloutSummary]:
    return [rollout for rollout in rollouts if rollout.status not in SCORED]
