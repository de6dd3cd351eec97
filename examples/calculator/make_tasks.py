"""Writes tasks.jsonl: word problems of two steps, whose numbers are too large to work out unaided."""

import json
import random
from pathlib import Path

THINGS = "apples bolts books bricks candles coins eggs nails pens plates seeds stamps tiles towels".split()

# Each kind of problem is a question and its answer.
KINDS = [
    (
        "A shop has {c} {things}, and gets {a} boxes of {b} more. How many has it now?",
        lambda a, b, c: c + a * b,
    ),
    (
        "A van holds {a} boxes of {b} {things}. How many {things} do {c} vans hold?",
        lambda a, b, c: a * b * c,
    ),
    (
        "A shop buys {a} {things} at ${b} each, and pays ${c} for delivery. What does it pay in all?",
        lambda a, b, c: a * b + c,
    ),
    (
        "A shop buys {a} {things} at ${b} each, and sells them all for ${c}00. What is its profit?",
        lambda a, b, c: c * 100 - a * b,
    ),
    (
        "A shop sells {a} {things} at ${c} each. Each cost it ${b}. What is its profit?",
        lambda a, b, c: a * (c - b),
    ),
    (
        "A mill makes {a} {things} a day for {b} days, and {c} are lost. How many are left?",
        lambda a, b, c: a * b - c,
    ),
]


def tasks(count: int, seed: int = 0) -> list[dict[str, object]]:
    dice = random.Random(seed)
    made = []
    for index in range(count):
        question, answer = KINDS[index % len(KINDS)]
        a, b, c = dice.randint(113, 499), dice.randint(23, 97), dice.randint(501, 987)
        prompt = question.format(a=a, b=b, c=c, things=dice.choice(THINGS))
        made.append({"prompt": prompt, "answer": answer(a, b, c)})
    return made


if __name__ == "__main__":
    Path("tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks(600)))
