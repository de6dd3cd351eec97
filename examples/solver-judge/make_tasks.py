"""Writes tasks.jsonl: word problems of two or three steps."""

import json
import random
from pathlib import Path

COUNT = 240
dice = random.Random(0)


def problem() -> tuple[str, int]:
    few, some, many = dice.randint(3, 9), dice.randint(12, 49), dice.randint(51, 99)
    return dice.choice(
        [
            (
                f"A hall has {some} rows of {many} seats. {few} rows are closed. How many seats are open?",
                (some - few) * many,
            ),
            (
                f"A bus ticket costs {some} coins, and a train ticket {many}. "
                f"How many coins do {few} friends save by taking the bus there and back?",
                2 * few * (many - some),
            ),
            (
                f"Ida has {few} times as many cards as Joe, and together they have {(few + 1) * some}. "
                "How many more cards than Joe has Ida?",
                (few - 1) * some,
            ),
            (
                f"A tank holds {many} litres. Each minute {some} litres flow in, and {few} leak out. "
                "How many litres does it hold after a quarter of an hour?",
                many + 15 * (some - few),
            ),
        ]
    )


problems: dict[str, int] = {}
while len(problems) < COUNT:
    problems.update([problem()])
lines = [json.dumps({"question": question, "answer": answer}) + "\n" for question, answer in problems.items()]
Path("tasks.jsonl").write_text("".join(lines))
