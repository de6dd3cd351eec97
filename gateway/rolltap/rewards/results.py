"""Reads what an agent returned, and keeps the policy's answer apart from what the agent's code reports."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Self

from rolltap.rewards.values import REWARD_FIELDS, Number, as_text, parse_reward
from rolltap.sessions.records import Reward
from rolltap.sessions.rewards import values_of

logger = logging.getLogger("rolltap")

REPORT_FIELDS = (*REWARD_FIELDS, "status", "cause")
SCORE_FIELDS = frozenset(("reward", "rewards", "turn_rewards"))
_CAUSE_CHARACTERS = 200
# With these fields a report can raise a score or avoid one. They are found as JSON, YAML or TOML writes keys.
_CLAIM = re.compile(r"""(?im)(?:^|["'{,])(reward|rewards|turn_rewards|status)["']?\n*[:=]\n*""")
# YAML reads each of these as a list, a dict, a truth value or a number, and JSON reads it otherwise or not.
_NOT_JSON = re.compile(r"(?i)[\[{!&]|-\D|[+.]\d|true\b|yes\b|on\b|0[xob\d]|\d+[_:]\d")
_ESCAPE = re.compile(r"\\+u([0-9a-fA-F]{4})|\\+[nrt]?|\s+")
_VALUE_CHARACTERS = 200
_decode_start = json.JSONDecoder().raw_decode


@dataclass(frozen=True)
class AgentResult:
    # The result as it was returned. Graders and evaluators read the answer from it.
    value: object
    # What the agent's own code reports. Its status is `excluded` or None.
    report: Reward

    @classmethod
    def parse(cls, value: object, *, is_graded: bool, is_outranked: bool) -> Self:
        """Read what any agent host returns. Raises RewardError if its report is malformed.

        Args:
            is_graded: Something else scores the answer, so a bare number is an answer and no reward.
            is_outranked: An evaluator gives all the rewards, so the agent's own are not read.
        """
        if not isinstance(value, Mapping):
            is_reward = isinstance(value, Number) and not is_graded
            if isinstance(value, float | bool) and is_graded and not is_outranked:
                _warn_of_number()
            return cls(value, parse_reward(value) if is_reward else Reward())
        if isinstance(status := value.get("status"), str) and status == "excluded":
            cause = as_text(value.get("cause") or "agent_excluded")[:_CAUSE_CHARACTERS]
            metrics = parse_reward({"metrics": value.get("metrics")}).metrics
            return cls(value, Reward(metrics=metrics, status="excluded", cause=cause))
        names = ["metrics"]
        if is_outranked:
            for name in value.keys() & {"rewards", "turn_rewards"}:
                _warn_of_outranked(name)
        else:
            # Without a reward, a `reason` is part of the answer.
            names += ["rewards", "turn_rewards", *(["reward", "reason"] if "reward" in value else [])]
        return cls(value, parse_reward({name: value[name] for name in names if name in value}))

    @property
    def claims_something(self) -> bool:
        """Say whether the policy would gain by having written the report."""
        return self.report.status is not None or any(value > 0 for value in values_of(self.report))

    def is_quoted_from(self, replies: Iterable[str]) -> bool:
        """Say whether a part of the report is in the policy's replies, as after `json.loads(reply)`."""
        if not isinstance(self.value, Mapping):
            return False
        names = {"status"} if self.report.status else self.value.keys() & SCORE_FIELDS
        for reply in replies:
            text = _ESCAPE.sub(_unescaped, reply)
            for claim in _CLAIM.finditer(text):
                written = text[claim.end() : claim.end() + _VALUE_CHARACTERS].replace("'", '"')
                if (name := claim[1].lower()) in names and _may_spell(written, self.value[name]):
                    return True
        return False


def is_spelled_in(text: str, replies: Iterable[str]) -> bool:
    """Say whether the policy's replies hold a text that has no white space, however they escape it."""
    return any(text in _ESCAPE.sub(_unescaped, reply) for reply in replies)


def _unescaped(match: re.Match[str]) -> str:
    """Return an escape's character. Of white space, only a line break is kept."""
    if match[1]:
        return chr(int(match[1], 16))
    return "\n" if "\n" in match[0] or match[0].endswith("n") else ""


def _may_spell(text: str, value: object) -> bool:
    """Say whether a text begins with this value, or with one that cannot be compared."""
    if isinstance(value, str):
        return text.lstrip('"').lower().startswith(value.lower())
    try:
        written, end = _decode_start(text)
    except (ValueError, RecursionError):
        return bool(_NOT_JSON.match(text))
    # With its space removed, the first item of a YAML list reads as a negative number.
    is_item = isinstance(value, list) and text[0] == "-"
    if end == _VALUE_CHARACTERS or is_item or (text[0].isdigit() and _NOT_JSON.match(text)):
        return True
    return isinstance(value, type(written) | Number) and bool(written == value)


@cache
def _warn_of_number() -> None:
    logger.warning('The agent returns a number, which is graded as its answer. A reward is {"reward": ...}.')


@cache
def _warn_of_outranked(name: str) -> None:
    logger.warning("The agent returns `%s`. --evaluator outranks them, so they are not used.", name)
