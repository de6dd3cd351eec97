"""Rewards each solver for its own answer, and the judge for picking a right one."""

import re
from typing import Any

import rolltap
from agent import JUDGE, SOLVERS

MARKER = re.compile(r"answer\W*?(?::|is\b)", re.IGNORECASE)
NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"
# Only formatting and the problems' own units may stand beside the number. Any other word could change it.
MARKUP = r"(?:[\s*`:${}]|\\boxed|\\[$()\[\]])*"
STATEMENT = re.compile(rf"{MARKUP}({NUMBER})(?: (?:seats|cards|people|dollars))?{MARKUP}(?:\.{MARKUP})?")


def stated_number(reply: str) -> float | None:
    """Return the number that follows `Answer:`, or None if there is none or anything else is there too."""
    _, *statements = MARKER.split(reply.replace("\N{MINUS SIGN}", "-"))
    matches = [STATEMENT.fullmatch(statement) for statement in statements]
    numbers = {float(match[1].replace(",", "")) if match else None for match in matches}
    return numbers.pop() if len(numbers) == 1 else None


@rolltap.evaluator
def each_role(task: dict[str, Any], replies: dict[str, str]) -> dict[str, Any]:
    rewards = {label: float(stated_number(replies[label]) == task["answer"]) for label in SOLVERS}
    picked = dict(enumerate(SOLVERS, 1)).get(stated_number(replies[JUDGE]))
    rewards[JUDGE] = rewards[picked] if picked else 0.0
    # The rollout's reward is that of the picked solution. The metrics chart each role's progress.
    return {"reward": rewards[JUDGE], "rewards": rewards, "metrics": rewards}
