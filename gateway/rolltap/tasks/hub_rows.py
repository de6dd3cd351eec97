"""Turns the rows of the hub's data sets into the fields of tasks."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_uppercase
from typing import ClassVar, Protocol

from rolltap.tasks import task
from rolltap.tasks.fields import as_text
from rolltap.tasks.images import from_cell
from rolltap.tasks.questions import with_choices
from rolltap.utils.json import Json


class NoAnswer(Exception):
    """A row is published without the answer that it would be graded by."""


class Shape(Protocol):
    """A shape turns a data set's row into a task's fields."""

    grader: ClassVar[str]

    def fields(self, row: Json, rng: random.Random) -> Json: ...


@dataclass(frozen=True)
class MathRows:
    question: tuple[str, ...] = ("problem",)
    answer: str = "answer"
    grader: ClassVar[str] = "math"

    def fields(self, row: Json, rng: random.Random) -> Json:
        question = " ".join(row[column].strip() for column in self.question)
        if row[self.answer] is None:
            raise ValueError("no answer")
        answer = as_text(row[self.answer]).rpartition("####")[2].strip()
        return {"prompt": f"{question}\n\n{task.MATH}", "question": question, "answer": answer}


@dataclass(frozen=True)
class CompetitionRows:
    """These rows are competition problems. `answer` returns a row's answer, which a few of them lack."""

    answer: Callable[[Json], str | None]
    grader: ClassVar[str] = "math"

    def fields(self, row: Json, rng: random.Random) -> Json:
        # The grader would take an answer of several lines for a worked solution.
        if not (answer := " ".join((self.answer(row) or "").split())):
            raise NoAnswer
        # Some answers are words, which on their own would get another grader.
        return MathRows().fields(row | {"answer": answer}, rng) | {"grader": self.grader}


class InstructionRows:
    """These rows are IFEval's. The hub pads each instruction's arguments with those of all the others."""

    grader: ClassVar[str] = "ifeval"

    def fields(self, row: Json, rng: random.Random) -> Json:
        return {
            "prompt": row["prompt"],
            "instruction_id_list": list(row["instruction_id_list"]),
            "kwargs": [
                {name: value for name, value in arguments.items() if value is not None}
                for arguments in row["kwargs"]
            ],
            "grader": self.grader,
        }


class DiagramRows:
    """These rows are maths problems with `images`, which `datasets` decodes with PIL."""

    grader: ClassVar[str] = "math"

    def fields(self, row: Json, rng: random.Random) -> Json:
        return MathRows().fields(row, rng) | {"images": from_cell(row["images"])}


@dataclass(frozen=True)
class ChoiceRows:
    """These rows have options. `options` returns them, and the index of the right one."""

    question: str
    options: Callable[[Json], tuple[list[str], int]]
    shuffle: bool = False
    grader: ClassVar[str] = "choice"

    def fields(self, row: Json, rng: random.Random) -> Json:
        question = row[self.question].strip()
        options, right = self.options(row)
        order = rng.sample(range(len(options)), len(options)) if self.shuffle else list(range(len(options)))
        choices = [options[index].strip() for index in order]
        return {
            "prompt": with_choices(question, choices),
            "question": question,
            "choices": choices,
            "answer": ascii_uppercase[order.index(right)],
        }


@dataclass(frozen=True)
class TriviaRows:
    """These rows have several answers. `answers` returns every accepted answer, the usual one first."""

    answers: Callable[[Json], list[str]]
    grader: ClassVar[str] = "exact"

    def fields(self, row: Json, rng: random.Random) -> Json:
        question = row["question"].strip()
        answer, *aliases = self.answers(row)
        prompt = f"{question}\n\n{task.SHORT}"
        return {"prompt": prompt, "question": question, "answer": answer, "aliases": aliases}


class PassageRows:
    grader: ClassVar[str] = "f1"

    def fields(self, row: Json, rng: random.Random) -> Json:
        pages = zip(row["context"]["title"], row["context"]["sentences"], strict=True)
        context = "\n\n".join(f"{title}: {''.join(sentences)}" for title, sentences in pages)
        prompt = f"{context}\n\nQuestion: {row['question']}\n\n{task.SHORT}"
        return {"prompt": prompt, "question": row["question"], "answer": row["answer"]}


class CountdownRows:
    grader: ClassVar[str] = "countdown"

    def fields(self, row: Json, rng: random.Random) -> Json:
        numbers = list(row["nums"])
        target = row["target"]
        prompt = (
            f"Write an expression that equals {target}. Use each of {', '.join(map(str, numbers))} "
            f"exactly once, with +, -, *, / and parentheses.\n\n{task.TAGGED}"
        )
        return {"prompt": prompt, "nums": numbers, "target": target, "answer": str(target)}


class HumanEvalRows:
    grader: ClassVar[str] = "code"

    def fields(self, row: Json, rng: random.Random) -> Json:
        return {
            "prompt": f"Complete this function.\n\n```python\n{row['prompt'].strip()}\n```\n\n{task.CODE}",
            "preamble": row["prompt"],
            "tests": row["test"],
            "entry_point": row["entry_point"],
            "answer": row["prompt"] + row["canonical_solution"],
        }


class MbppRows:
    grader: ClassVar[str] = "code"

    def fields(self, row: Json, rng: random.Random) -> Json:
        # The tests are the only place that names the function.
        tests = "\n".join(row["test_list"])
        return {
            "prompt": f"{row['text']} It must pass these tests:\n\n```python\n{tests}\n```\n\n{task.CODE}",
            "tests": f"{row['test_setup_code']}\n{tests}",
            "answer": row["code"],
        }
