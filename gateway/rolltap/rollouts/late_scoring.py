"""Scores rollouts whose sessions have ended: a whole group at once, or one whose evaluator had failed."""

from functools import partial
from pathlib import Path

from msgspec import structs

from rolltap.errors import InfrastructureFailure
from rolltap.rewards.values import as_text
from rolltap.rollouts.attempts import Rollout
from rolltap.rollouts.model_access import ModelAccess
from rolltap.rollouts.outcomes import Scoring
from rolltap.rollouts.results import Saved
from rolltap.rollouts.supervisor import Supervisor
from rolltap.sessions.records import SCORED, SCORING_CAUSES
from rolltap.sessions.rewards import Reward
from rolltap.utils.json import Json


class LateScoring:
    def __init__(self, access: ModelAccess, scoring: Scoring, supervisor: Supervisor) -> None:
        self._access = access
        self._scoring = scoring
        self._supervisor = supervisor
        # What the agents returned, by session, until it is scored.
        self.results: dict[str, object] = {}

    def restore(self, run_folder: Path) -> None:
        if self._scoring.grader_first:
            self.results = Saved.of(run_folder).results

    def awaits(self, rollout: Rollout) -> bool:
        return self._can_score(rollout) and not rollout.counts

    async def score(self, task: Json, rollouts: list[Rollout]) -> list[Rollout]:
        """The rollouts as they then stand. A group that has one to score is scored whole."""
        members = [one for one in rollouts if self._can_score(one)] if any(map(self.awaits, rollouts)) else []
        results = [self.results[one.session_id] for one in members]
        for rollout in rollouts:
            self.results.pop(rollout.session_id, None)
        if not members:
            return rollouts
        conversations = [partial(self._access.conversation, one.session_id) for one in members]
        try:
            rewards = await self._supervisor.score(self._scoring.evaluate(task, results, list(conversations)))
            scored = [await self._give(*pair) for pair in zip(members, rewards, strict=True)]
        except InfrastructureFailure as failure:
            scored = [_excluded(one, failure) for one in members if not one.counts]
        changed = {one.session_id: one for one in scored}
        return [changed.get(one.session_id, one) for one in rollouts]

    def _can_score(self, rollout: Rollout) -> bool:
        is_whole = rollout.status in SCORED or rollout.cause in SCORING_CAUSES
        return is_whole and rollout.session_id in self.results

    async def _give(self, rollout: Rollout, reward: Reward) -> Rollout:
        earlier = await self._access.summary(rollout.session_id) if rollout.counts else None
        try:
            await self._access.reward(rollout.session_id, reward.in_place_of(earlier))
        except InfrastructureFailure as failure:
            return _excluded(rollout, failure)
        if rollout.status not in SCORED:
            rollout = structs.replace(rollout, status="completed", cause=None, error=None)
        if summary := await self._access.summary(rollout.session_id):
            return structs.replace(rollout, status=summary.status, cause=summary.cause, reward=summary.reward)
        return structs.replace(rollout, reward=reward.total())


def _excluded(rollout: Rollout, failure: InfrastructureFailure) -> Rollout:
    return structs.replace(rollout, status="excluded", cause=failure.code, error=as_text(failure))
