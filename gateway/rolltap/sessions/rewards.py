"""Rewards as records: what a request gives, which turns it names, and how a later one outranks an earlier."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct, structs

from rolltap.errors import InvalidReward, ReplyNotFound
from rolltap.sessions.records import RewardRecord, SessionSummary, TurnRewards
from rolltap.utils.json import Json

# The key of a row's metadata that says why it got its reward.
REASON = "reward_reason"
_REPLY = re.compile(r"(?:chatcmpl-|msg_)([0-9a-f]{24})|resp_([0-9a-f]{24})[01]")


class Reward(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """The body of `POST /sessions/{id}/reward`. Only what it gives is changed."""

    reward: float | None = None
    rewards: dict[str, float] | None = None
    turn_rewards: TurnRewards | None = None
    group_id: str | None = None
    reason: str | None = None
    metrics: dict[str, float | str] | None = None

    def total(self) -> float | None:
        turns = self.turn_rewards or []
        return total(self.reward, turns.values() if isinstance(turns, dict) else turns)

    def in_place_of(self, earlier: SessionSummary | None) -> "Reward":
        """One that also takes back the session's earlier rewards for turns."""
        if not (earlier and earlier.turn_rewards) or isinstance(self.turn_rewards, list):
            return self
        taken_back: dict[str, float | None] = dict.fromkeys(map(str, earlier.turn_rewards))
        return structs.replace(self, turn_rewards=taken_back | (self.turn_rewards or {}))

    def record(self, session_id: str, turns: "Turns", at: float) -> RewardRecord:
        numbered = None if self.turn_rewards is None else turns.numbered(self.turn_rewards)
        return RewardRecord(
            session_id, at, self.reward, self.rewards, numbered, self.group_id, self.reason, self.metrics
        )


class Turns(NamedTuple):
    """What is needed to tell which of a session's turns a reward is for."""

    # Each turn's reply ID, by the turn's number.
    replies: list[str]
    # The turns that a list of rewards skips: those that no agent received, and side calls.
    unlisted: list[int]

    def numbered(self, given: TurnRewards) -> dict[int, float | None]:
        if isinstance(given, dict):
            return {self._number(name): reward for name, reward in given.items()}
        listed = [number for number in range(len(self.replies)) if number not in self.unlisted]
        if len(given) != len(listed):
            raise InvalidReward(
                f"`turn_rewards` has {len(given)} entries, and the session has {len(listed)} turns. "
                "Give one for each, with null for no reward, or name the turns by their replies' IDs."
            )
        return dict(zip(listed, given, strict=True))

    def _number(self, name: str) -> int:
        reply_id = reply_named(name) or name
        found = [number for number, own in enumerate(self.replies) if name == str(number) or own == reply_id]
        if not (found and name):
            raise ReplyNotFound(
                f"The session has no turn {name!r:.80}. Give the `id` of one of its replies, or a number "
                f"below {len(self.replies)}."
            )
        if len(found) > 1:
            raise InvalidReward(f"The reply {name} has several choices. Name one by its number: {found}.")
        return found[0]


def reply_named(name: str) -> str | None:
    """The gateway's own ID for a reply, from the one that any of the APIs shows."""
    found = _REPLY.fullmatch(name)
    return found and (found[1] or found[2])


def total(outcome_reward: float | None, turn_rewards: Iterable[float | None]) -> float | None:
    """None if there is no reward of either kind."""
    given = [reward for reward in (outcome_reward, *turn_rewards) if reward is not None]
    return math.fsum(given) if given else None


def outcome_reward(row: Json) -> float | None:
    """A row's reward without those of its turns. Shards of the first release have no column for it."""
    has_turn_rewards = any(reply["reward"] is not None for reply in row.get("replies") or ())
    reward: float | None = row["outcome_reward" if has_turn_rewards else "reward"]
    return reward


def rewarded_row(row: Json, record: RewardRecord) -> Json:
    """The columns that a record changes, but for `metadata`."""
    outcome = (record.rewards or {}).get(row["label"], record.reward)
    if outcome is None:
        outcome = outcome_reward(row)
    changes: Json = {"outcome_reward": outcome}
    replies = row.get("replies") or []
    if record.turn_rewards and replies:
        replies = [one | {"reward": record.turn_rewards.get(one["number"], one["reward"])} for one in replies]
        changes["replies"] = replies
    changes["reward"] = total(outcome, (reply["reward"] for reply in replies))
    if record.group_id is not None:
        changes["group_id"] = record.group_id
    if record.status is not None:
        changes |= {"status": record.status, "cause": record.cause}
    return changes


def rewarded_metadata(metadata: Json, record: RewardRecord) -> Json:
    """What a record's reward outdates goes: the reason for the last one, and the failure to get one."""
    outdated = {REASON: record.reward is not None, "error": record.status not in (None, "failed")}
    kept = {name: value for name, value in metadata.items() if not outdated.get(name)}
    if record.reason is not None:
        kept[REASON] = record.reason
    if record.metrics:
        earlier = kept.get("metrics")
        kept["metrics"] = (earlier if isinstance(earlier, dict) else {}) | record.metrics
    return kept
