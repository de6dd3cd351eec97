"""Loads benchmarks from the Hugging Face hub."""

import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_64_intdigest

from rolltap.errors import SetupError, missing_extra
from rolltap.tasks.hub_rows import NoAnswer, Shape
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")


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
        rows, files = self._rows(stored)
        for index, row in rows:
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
            tasks.append(Task(f"{self.name}-{split}-{index}", fields, origin, files=files))
            if len(tasks) == limit:
                break
        if not tasks:
            raise SetupError(f"{self.source} has no row with an answer. Export it to a task file instead.")
        if unanswered:
            logger.warning("%d rows of %s have no answer, and are left out.", unanswered, self.source)
        return TaskSet(self.name, split, tasks, self.grader)

    def _rows(self, split: str) -> tuple[Iterator[tuple[int, Json]], tuple[Path, ...]]:
        """Return the rows, each with its index in the data set, and the folders in which they are cached."""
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
        folders = (
            download_folder(self.source),
            *{Path(file["filename"]).parent for file in rows.cache_files},
        )
        if not self.is_sorted:
            return enumerate(rows), folders
        order = fixed_order(len(rows))
        return zip(order, rows.select(order), strict=True), folders


def download_folder(source: str) -> Path:
    """Return the folder in which the hub's client keeps a data set's files."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"datasets--{source.replace('/', '--')}")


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
