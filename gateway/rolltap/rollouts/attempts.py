"""Defines the driver's input, an attempt at a task, and its output, a rollout's summary."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct

from rolltap.sessions.records import SCORED, SCORING_FAILURES, Reward, Status
from rolltap.tasks.task import Task
from rolltap.utils.json import Json


@dataclass(frozen=True)
class Attempt:
    task: Task
    run_id: str
    group_id: str
    index: int = 0
    split: str = "train"
    step: int | None = None
    # These sampling parameters override the agent's.
    sampling: Json | None = None
    # This is False if the attempt is run only for its score.
    is_trained: bool = True


class RolloutSummary(Struct, frozen=True, omit_defaults=True):
    session_id: str
    task_id: str
    attempt: int
    status: Status
    reward: float | None = None
    cause: str | None = None
    # This is the error's message.
    error: str | None = None
    turns: int | None = None
    # These are None with a provider, which gives no tokens.
    sampled_tokens: int | None = None
    total_tokens: int | None = None
    seconds: float = 0
    # The rollout gave these labels a reward, and made no call under them.
    unused_labels: tuple[str, ...] = ()
    # This many turns have a tool call that was cut short or could not be parsed.
    malformed_turns: int = 0
    # These are the rewards by label.
    rewards: dict[str, float] | None = None
    # A retry takes the place of a rollout that was excluded.
    is_retry: bool = False

    @property
    def is_scored(self) -> bool:
        """Say whether the rollout is scored, as opposed to excluded or without a reward."""
        return self.status in SCORED and self.reward is not None

    @property
    def broke_scoring(self) -> bool:
        """Say whether scoring broke on the rollout, which has not been counted as a failure yet."""
        return self.status == "excluded" and self.cause in SCORING_FAILURES


def lowest_reward(rollouts: Iterable[RolloutSummary]) -> Reward | None:
    """Return what a failure beside these rollouts gets, or None if none of them has earned a reward.

    It is the lower of 0 and their lowest reward, for the whole and for each label.
    """
    earned = [rollout for rollout in rollouts if rollout.is_scored and rollout.status != "failed"]
    lowest = min([0.0, *(rollout.reward or 0 for rollout in earned)])
    by_label: dict[str, float] = {}
    for rollout in earned:
        for label, reward in (rollout.rewards or {}).items():
            if reward < by_label.get(label, lowest):
                by_label[label] = reward
    return Reward(lowest, by_label or None) if earned else None


def in_groups(
    tasks: Iterable[Task],
    size: int,
    run_id: str,
    split: str,
    sampling: Json | None,
    step: int | None = None,
    start_id: str | None = None,
) -> list[Attempt]:
    """Return `size` attempts at each task. They are adjacent, so that they share the prefix cache.

    `start_id` keeps the groups of a step that is sampled again apart from the first ones.
    """
    prefix = run_id if step is None else f"{start_id or run_id}/{split}/{step}"
    is_trained = step is not None and split == "train"
    return [
        Attempt(task, run_id, f"{prefix}/{task.id}", index, split, step, sampling, is_trained)
        for task in tasks
        for index in range(size)
    ]
