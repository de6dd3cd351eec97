"""Draws rows of coloured shapes into pictures/, and writes a question about each into tasks.jsonl."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COUNT = 240
COLOURS = ["red", "green", "blue", "yellow", "purple", "black"]
# Pillow draws a circle as a polygon with many sides.
SIDES = {"circle": 64, "square": 4, "triangle": 3}
NUMBERS = ["zero", "one", "two", "three", "four", "five", "six"]
# SmolVLM cuts a strip of this shape into 4 tiles, and a square into 16.
WIDTH, HEIGHT = 512, 128
dice = random.Random(0)


def draw(figures: list[tuple[str, str]], path: Path) -> None:
    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    for place, (colour, shape) in enumerate(figures):
        centre = ((place + 0.5) * WIDTH / len(figures), dice.randint(44, HEIGHT - 44))
        ImageDraw.Draw(picture).regular_polygon((centre, dice.randint(28, 38)), SIDES[shape], fill=colour)
    picture.save(path)


def question_about(figures: list[tuple[str, str]]) -> tuple[str, list[str]]:
    """Return a question, and the ways to write its answer."""
    colour, shape = dice.choice(figures)
    count = sum(other == shape for _, other in figures)
    return dice.choice(
        [
            ("How many shapes are there?", [str(len(figures)), NUMBERS[len(figures)]]),
            (f"How many {shape}s are there?", [str(count), NUMBERS[count]]),
            (f"Is the {colour} shape a circle, a square or a triangle?", [shape]),
        ]
    )


Path("pictures").mkdir(exist_ok=True)
with Path("tasks.jsonl").open("w") as tasks:
    for number in range(COUNT):
        figures = [(colour, dice.choice(list(SIDES))) for colour in dice.sample(COLOURS, dice.randint(2, 6))]
        draw(figures, path := Path(f"pictures/{number:03}.png"))
        question, (answer, *aliases) = question_about(figures)
        task = {"image": str(path), "question": f"{question} Answer with one word."}
        print(json.dumps(task | {"answer": answer, "aliases": aliases, "grader": "exact"}), file=tasks)
