"""Turns a request's rewards into records, applies those to rows, and computes the turns' returns."""

import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from statistics import mean
from typing import NamedTuple

from msgspec import structs

from rolltap.config import MAX_REWARD
from rolltap.errors import InvalidReward, ReplyNotFound
from rolltap.sessions.records import Rating, Reward, RewardRecord, SessionSummary, TurnRewards
from rolltap.utils.json import Json

# The key of a row's metadata that says why it got its reward.
REASON = "reward_reason"
_REPLY = re.compile(r"(?:chatcmpl-|msg_)([0-9a-f]{24})|resp_([0-9a-f]{24})[01]")


def check_size(reward: Reward) -> None:
    """Refuse a number so large that sums and advantages would overflow."""
    for value in values_of(reward):
        if abs(value) > MAX_REWARD:
            raise InvalidReward(f"A reward must be within ±{MAX_REWARD:g}, and {value:g} is not. Scale it.")


def total_of(reward: Reward) -> float | None:
    return total(reward.reward, turn_values(reward))


def replacing(reward: Reward, earlier: SessionSummary | None) -> Reward:
    """Return a reward that also takes back the session's earlier rewards for turns."""
    if not (earlier and earlier.turn_rewards) or isinstance(reward.turn_rewards, list):
        return reward
    taken_back: dict[str, float | None] = dict.fromkeys(map(str, earlier.turn_rewards))
    return structs.replace(reward, turn_rewards=taken_back | (reward.turn_rewards or {}))


def record_of(
    reward: Reward, session_id: str, turns: "Turns", given_at: float, rating: Rating | None = None
) -> RewardRecord:
    numbered = None if reward.turn_rewards is None else turns.numbered(reward.turn_rewards)
    values = (reward.reward, reward.rewards, numbered, reward.group_id, reward.reason, reward.metrics)
    ratings = None if rating is None else {turns.rated_by(rating): rating.value}
    return RewardRecord(session_id, given_at, *values, ratings=ratings)


def turn_values(reward: Reward) -> list[float]:
    turns = reward.turn_rewards or []
    return [value for value in (turns.values() if isinstance(turns, dict) else turns) if value is not None]


def values_of(reward: Reward) -> list[float]:
    """Return every number that a reward gives: for the outcome, for labels and for turns."""
    outcome = [] if reward.reward is None else [reward.reward]
    return [*outcome, *(reward.rewards or {}).values(), *turn_values(reward)]


class Turns(NamedTuple):
    """Tells which of a session's turns a reward is for."""

    # Each turn's reply ID, by the turn's number.
    replies: list[str]
    # The turns that a list of rewards skips: those that no agent received, and those of untrained labels.
    unlisted: list[int]

    def numbered(self, rewards: TurnRewards) -> dict[int, float | None]:
        if isinstance(rewards, dict):
            numbers = defaultdict(list)
            for number, reply_id in enumerate(self.replies):
                for name in {str(number), reply_id}:
                    numbers[name].append(number)
            return {self._number(name, numbers): reward for name, reward in rewards.items()}
        listed = sorted(set(range(len(self.replies))).difference(self.unlisted))
        if len(rewards) != len(listed):
            raise InvalidReward(
                f"`turn_rewards` has {len(rewards)} entries, and the session has {len(listed)} turns. "
                "Give one for each, with null for no reward, or name the turns by their replies' IDs."
            )
        return dict(zip(listed, rewards, strict=True))

    def rated_by(self, rating: Rating) -> int:
        """Return the number of the turn that a rating is for."""
        choices = [number for number, reply_id in enumerate(self.replies) if reply_id == rating.reply_id]
        if not choices:
            raise ReplyNotFound("The session has no such reply. Check the ID.")
        if (rating.choice is None and len(choices) > 1) or (rating.choice or 0) >= len(choices):
            raise InvalidReward(
                f"Say which of the reply's choices is rated: give `choice`, from 0 to {len(choices) - 1}.",
                param="choice",
            )
        return choices[rating.choice or 0]

    def _number(self, name: str, numbers: dict[str, list[int]]) -> int:
        matches = numbers.get(reply_named(name) or name)
        if not (matches and name):
            raise ReplyNotFound(
                f"The session has no turn {name!r:.80}. Give the `id` of one of its replies, or a number "
                f"below {len(self.replies)}."
            )
        if len(matches) > 1:
            raise InvalidReward(f"The reply {name} has several choices. Name one by its number: {matches}.")
        return matches[0]


def reply_named(name: str) -> str | None:
    """Return the gateway's ID for a reply, given the ID that any of the APIs shows."""
    match = _REPLY.fullmatch(name)
    return match and (match[1] or match[2])


def total(outcome_reward: float | None, turn_rewards: Iterable[float | None]) -> float | None:
    """Add up the outcome's reward and the turns' rewards. Returns None if there is neither."""
    rewards = [reward for reward in (outcome_reward, *turn_rewards) if reward is not None]
    try:
        return math.fsum(rewards) if rewards else None
    except OverflowError:
        # A store may hold rewards beyond `MAX_REWARD`, and must still open.
        return math.copysign(sys.float_info.max, sum(rewards))


def outcome_reward(row: Json) -> float | None:
    """Return a row's reward without what its turns were given. The oldest shards have no column for it."""
    has_turn_rewards = any(reply["reward"] is not None for reply in row.get("replies") or ())
    reward: float | None = row["outcome_reward" if has_turn_rewards or row.get("ratings") else "reward"]
    return reward


def unrated_reward(row: Json) -> float | None:
    """Return the reward that a row would have if none of its replies were rated."""
    return total(outcome_reward(row), (reply["reward"] for reply in row.get("replies") or ()))


class RewardedTurn(NamedTuple):
    """Holds a turn's place in its session, and the rewards that make up its return."""

    number: int
    parent: int | None
    label: str
    reward: float | None
    rating: float | None
    outcome_reward: float | None


def turn_returns(turns: Iterable[RewardedTurn], discount: float = 1.0) -> dict[str, dict[int, float]]:
    """Return the returns of one session's turns, by label and by number.

    A return is the turn's reward, plus `discount` times the mean return of the turns that continue it under
    its label. A last turn's return is its reward plus the outcome's. A rating adds to its own turn's return
    alone. A turn with no rating, and no reward at or after it, has no return.
    """
    by_label: dict[str, dict[int, float]] = {}
    child_returns: dict[tuple[str, int | None], list[float | None]] = defaultdict(list)
    # A turn's number is above its parent's, so this order visits children first.
    for turn in sorted(turns, key=lambda turn: -turn.number):
        returns = by_label.setdefault(turn.label, {})
        future_return = turn.outcome_reward
        if children := child_returns.get((turn.label, turn.number)):
            scored = [value for value in children if value is not None]
            future_return = discount * mean(scored) if scored else None
        if turn.reward is not None or future_return is not None:
            returns[turn.number] = (turn.reward or 0.0) + (future_return or 0.0)
        child_returns[turn.label, turn.parent].append(returns.get(turn.number))
        if turn.rating is not None:
            returns[turn.number] = returns.get(turn.number, 0.0) + turn.rating
    return by_label


def rewarded_row(row: Json, record: RewardRecord, trained: Sequence[bool]) -> Json:
    """Return the columns of a row that a reward record changes, except for `metadata`.

    `trained` says which of its turns the row trains. It is read only if the row or the record has ratings.
    """
    outcome = (record.rewards or {}).get(row["label"], record.reward)
    if outcome is None:
        outcome = outcome_reward(row)
    changes: Json = {"outcome_reward": outcome}
    replies = row.get("replies") or []
    if record.turn_rewards and replies:
        rewards = record.turn_rewards
        replies = [reply | {"reward": rewards.get(reply["number"], reply["reward"])} for reply in replies]
        changes["replies"] = replies
    parts = [reply["reward"] for reply in replies]
    if record.ratings or row.get("ratings"):
        earlier = zip(replies, row.get("ratings") or [None] * len(replies), strict=True)
        ratings = [(record.ratings or {}).get(reply["number"], rating) for reply, rating in earlier]
        changes["ratings"] = ratings if any(rating is not None for rating in ratings) else None
        parts += compress(ratings, trained)
    changes["reward"] = total(outcome, parts)
    if record.group_id is not None:
        changes["group_id"] = record.group_id
    if record.status is not None:
        changes |= {"status": record.status, "cause": record.cause}
    return changes


def rewarded_metadata(metadata: Json, record: RewardRecord) -> Json:
    """Apply a reward to a row's metadata, and drop the old reason and scoring error that it outdates."""
    outdated = {REASON: record.reward is not None, "error": record.status in ("completed", "truncated")}
    updated = {name: value for name, value in metadata.items() if not outdated.get(name)}
    if record.reason is not None:
        updated[REASON] = record.reason
    if record.metrics:
        earlier = updated.get("metrics")
        updated["metrics"] = (earlier if isinstance(earlier, dict) else {}) | record.metrics
    return updated
