"""Rewards each solver for its own answer, and the judge for picking a right one."""

import re
from typing import Any

import rolltap
from agent import JUDGE, SOLVERS

MARKER = re.compile(r"answer\W*?(?::|is\b)", re.IGNORECASE)
NUMBER = re.compile(r"-?\d+(?:,\d{3})*(?:\.\d+)?")


def stated_number(reply: str) -> float | None:
    """Return the number that follows `Answer:`, or None if there is none or there are several."""
    marker = MARKER.search(reply)
    texts = NUMBER.findall(reply, marker.end()) if marker else []
    numbers = {float(text.replace(",", "")) for text in texts}
    return numbers.pop() if len(numbers) == 1 else None


@rolltap.evaluator
def each_role(task: dict[str, Any], replies: dict[str, str]) -> dict[str, Any]:
    rewards = {label: float(stated_number(replies[label]) == task["answer"]) for label in SOLVERS}
    picked = dict(enumerate(SOLVERS, 1)).get(stated_number(replies[JUDGE]))
    rewards[JUDGE] = rewards[picked] if picked else 0.0
    # The rollout's reward is that of the picked solution. The metrics chart each role's progress.
    return {"reward": rewards[JUDGE], "rewards": rewards, "metrics": rewards}
