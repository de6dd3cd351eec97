"""Loads benchmarks from the Hugging Face hub, and makes tasks of their rows."""

import logging
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from string import ascii_uppercase
from typing import ClassVar, Protocol

from xxhash import xxh3_64_intdigest

from rolltap.errors import SetupError, missing_extra
from rolltap.tasks import task
from rolltap.tasks.fields import as_text
from rolltap.tasks.images import from_cell
from rolltap.tasks.questions import with_choices
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")


class NoAnswer(Exception):
    """A row is published without the answer that it would be graded by."""


class Shape(Protocol):
    """A shape turns a data set's row into a task's fields."""

    grader: ClassVar[str]

    def fields(self, row: Json, rng: random.Random) -> Json: ...


@dataclass(frozen=True)
class Hub:
    name: str
    category: str
    source: str
    shape: Shape
    config: str | None = None
    test: str | None = "test"
    """This is the hub's name for the split that is evaluated on. Many sets with one split call it `train`."""
    train: str | None = None
    gated: bool = False
    is_sorted: bool = False
    """The rows are sorted by kind, so they are taken in a fixed random order, in which a limit is fair."""

    @property
    def grader(self) -> str:
        return self.shape.grader

    @property
    def splits(self) -> list[str]:
        return [split for split, stored in (("test", self.test), ("train", self.train)) if stored]

    def load(self, split: str, limit: int | None, seed: int) -> TaskSet:
        stored = self.train if split == "train" else self.test
        if stored is None:
            raise no_such_split(self.name, split)
        tasks: list[Task] = []
        unanswered = 0
        for index, row in self._rows(stored):
            origin = f"{self.source} ({stored}), row {index + 1}"
            try:
                fields = self.shape.fields(row, random.Random(f"{seed}/{index}"))
            except NoAnswer:
                unanswered += 1
                continue
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise SetupError(
                    f"{origin}: the row is not of the expected shape ({error!r}; its columns are "
                    f"{', '.join(row)}). The data set may have changed: export it to a task file instead."
                ) from error
            tasks.append(Task(f"{self.name}-{split}-{index}", fields, origin))
            if len(tasks) == limit:
                break
        if not tasks:
            raise SetupError(f"{self.source} has no row with an answer. Export it to a task file instead.")
        if unanswered:
            logger.warning("%d rows of %s have no answer, and are left out.", unanswered, self.source)
        return TaskSet(self.name, split, tasks, self.grader)

    def _rows(self, split: str) -> Iterator[tuple[int, Json]]:
        """Return the rows, each with its index in the data set."""
        try:
            import datasets
        except ImportError:
            raise missing_extra("benchmarks", f"The benchmark {self.name}") from None
        try:
            rows = datasets.load_dataset(self.source, self.config, split=split)
        except Exception as error:  # The request to the hub, whose errors share no base class.
            advice = (
                f"Accept its terms at https://huggingface.co/datasets/{self.source} and set HF_TOKEN."
                if self.gated
                else "Check the connection to huggingface.co, or use a gym/ benchmark, which needs none."
            )
            raise SetupError(f"Cannot load {self.source}: {str(error).rstrip('.')}. {advice}") from error
        if not self.is_sorted:
            return enumerate(rows)
        order = fixed_order(len(rows))
        return zip(order, rows.select(order), strict=True)


def fixed_order(count: int) -> list[int]:
    """Return the indices in a random order that never changes."""
    return sorted(range(count), key=lambda index: xxh3_64_intdigest(str(index).encode()))


def no_such_split(name: str, split: str) -> SetupError:
    if split == "train":
        return SetupError(
            f"{name} is for evaluation only: it has no training split. "
            "`rolltap benchmarks` shows those that have one."
        )
    return SetupError(f"{name} is for training: it has no test split. To evaluate on it, pass --split train.")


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
