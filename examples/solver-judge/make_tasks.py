"""Writes tasks.jsonl: word problems of two steps."""

import json
import random
from pathlib import Path

COUNT = 240
dice = random.Random(0)


def problem() -> tuple[str, int]:
    """Return a question and its answer. The numbers are small, so that a small model is sometimes right."""
    few, some, many = dice.randint(2, 5), dice.randint(6, 12), dice.randint(13, 30)
    return dice.choice(
        [
            (
                f"A hall has {few} rows of {many} seats, and {some} are taken. How many are free?",
                few * many - some,
            ),
            (
                f"Ida has {many} cards, and buys {few} packs of {some}. How many has she now?",
                many + few * some,
            ),
            (
                f"A bus has {many} people. {some} get off and {few} get on. How many are on it?",
                many - some + few,
            ),
            (
                f"Joe buys {few} pens at ${some} each, and a bag at ${many}. What does he pay?",
                few * some + many,
            ),
        ]
    )


problems: dict[str, int] = {}
while len(problems) < COUNT:
    problems.update([problem()])
lines = [json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in problems.items()]
Path("tasks.jsonl").write_text("".join(lines))
