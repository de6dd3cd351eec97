"""Checks what an agent or an evaluator gives as rewards."""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal

import numpy as np

from rolltap.errors import RewardError
from rolltap.sessions.records import TurnRewards
from rolltap.sessions.rewards import Reward

_FIELDS = ("reward", "rewards", "turn_rewards", "metrics", "reason")


def checked_reward(value: object) -> float:
    """A finite number. True and False count as 1 and 0, so that a comparison can be returned as it is."""
    if value is None:
        raise RewardError("The reward is missing. Return a number, and 0 for a wrong answer.")
    if not isinstance(value, numbers.Real | Decimal | np.bool_):
        raise RewardError(f"The reward must be a number, not the {type(value).__name__} {value!r:.80}.")
    try:
        reward = float(value)
    except (OverflowError, ValueError):
        raise RewardError("The reward does not fit a float. Return a finite number.") from None
    if not math.isfinite(reward):
        raise RewardError(f"The reward is {reward}. Return a finite number.")
    return reward


def evaluated(value: object) -> Reward:
    """What an evaluator returned: a number, or a dict."""
    if not isinstance(value, Mapping):
        return Reward(checked_reward(value))
    if unknown := [name for name in value if name not in _FIELDS]:
        raise RewardError(f"An evaluator's dict takes {', '.join(_FIELDS)}, and not {unknown[0]!r:.80}.")
    for name in ("rewards", "metrics"):
        if not isinstance(value.get(name), Mapping | None):
            raise RewardError(f"`{name}` must be a dict, not {value[name]!r:.80}.")
    turns = turn_rewards(value.get("turn_rewards"))
    return Reward(
        0.0 if turns and "reward" not in value else checked_reward(value.get("reward")),
        label_rewards(value.get("rewards")),
        turns,
        reason=None if value.get("reason") is None else as_text(value["reason"]),
        metrics=metrics(value.get("metrics")),
    )


def label_rewards(given: object) -> dict[str, float] | None:
    if not isinstance(given, Mapping):
        return None
    return {as_text(label): checked_reward(reward) for label, reward in given.items()}


def turn_rewards(given: object) -> TurnRewards | None:
    """None if it rewards no turn."""
    if given is None:
        return None
    if not isinstance(given, Mapping | list | tuple | np.ndarray):
        raise RewardError(f"`turn_rewards` must be a list or a dict, not {given!r:.80}.")
    values = given.values() if isinstance(given, Mapping) else given
    checked = [None if value is None else checked_reward(value) for value in values]
    if all(value is None for value in checked):
        return None
    return dict(zip(map(as_text, given), checked, strict=True)) if isinstance(given, Mapping) else checked


def metrics(given: object) -> dict[str, float | str] | None:
    if not isinstance(given, Mapping):
        return None
    return {as_text(name): _metric(value) for name, value in given.items()}


def as_text(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def _metric(value: object) -> float | str:
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else as_text(value)
