"""Manages a training run's folder and its checkpoints."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rolltap.errors import SetupError, StoreUnavailable
from rolltap.rollouts.identity import identify
from rolltap.rollouts.run_log import RunLog, run_to_start
from rolltap.store.catalog import Catalog, abandon
from rolltap.store.objects import local_folder
from rolltap.store.runs import Run
from rolltap.tasks.task import TrainingTasks, set_weights
from rolltap.train_config import UNLIMITED, TrainConfig
from rolltap.utils.files import sync
from rolltap.utils.settings import UsedBy

_CHECKPOINTS_KEPT = 2


class TrainingRun(Run):
    """Finds or creates the run that has these settings, and locks it until it is closed."""

    def __init__(self, config: TrainConfig[Any], tasks: TrainingTasks) -> None:
        server = config.driver.server
        settings = list(config.settings(UsedBy.TRAIN))
        identity = identify(tasks.train.tasks, settings)
        store = local_folder(server.store, server.journal)
        run = run_to_start(store, config.driver.run_id, identity, "train")
        super().__init__(run.store, run.id)
        self._catalog = Catalog(server.store)
        self.output = Path(config.output or self.folder / "model").absolute()
        self.rollouts = RunLog(self, identity)
        self.tasks_name = tasks.train.name or None
        self._sets = [set_weights(task_set.tasks) for task_set in tasks]
        self._settings = [
            setting._replace(value=None) if (setting.name, setting.value) == ("steps", UNLIMITED) else setting
            for setting in settings
        ]

    def prepare(self) -> None:
        """Write `config.json`, and check before any training that the output folder can be used."""
        self.write_config(self.tasks_name, self._settings, *self._sets)
        try:
            self.output.mkdir(parents=True, exist_ok=True)
            if not self._checkpoints() and any(self.output.iterdir()):
                raise SetupError(f"{self.output} is not empty. Choose another --output.")
        except OSError as error:
            raise SetupError(f"Cannot write to {self.output}: {error}. Choose another --output.") from None

    def new_start_id(self) -> str:
        """Return a new prefix for group IDs, so that a step that is sampled again gets groups of its own."""
        # The file gains one byte at each start, so its length is this start's number.
        with writing_to(self.folder), (self.folder / "starts").open("a") as starts:
            starts.write(".")
            return self.id if starts.tell() == 1 else f"{self.id}.{starts.tell()}"

    def abandon_after(self, step: int, spared: Collection[str] = ()) -> None:
        """Mark as abandoned the sessions that the weights at this step had not learned from.

        The run's ID then no longer selects them. The sessions in `spared` are left as they are.
        """
        with writing_to(self.folder):
            abandon(self._catalog.objects, self.id, set(self.rollouts.sessions_after(step)) - set(spared))

    def latest_checkpoint(self) -> tuple[Path | None, int]:
        """Return the newest complete checkpoint and its number of steps, or `(None, 0)`."""
        folders = self._checkpoints()
        return (folders[-1], int(folders[-1].name.removeprefix("step-"))) if folders else (None, 0)

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        """Yield a folder to fill, which becomes this step's checkpoint only if the block succeeds."""
        draft = self.folder / "checkpoints" / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        with writing_to(draft):
            draft.mkdir(parents=True)
            yield draft
            for path in draft.rglob("*"):
                sync(path)
            draft.rename(draft.with_name(f"step-{step:06d}"))
        for old_checkpoint in self._checkpoints()[:-_CHECKPOINTS_KEPT]:
            shutil.rmtree(old_checkpoint)

    def close(self) -> None:
        self.rollouts.close()

    def _checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("checkpoints/step-*"))


@contextmanager
def writing_to(folder: Path | str, *errors: type[Exception]) -> Iterator[None]:
    """Turn a failed write into a StoreUnavailable. `errors` are what a library raises instead of OSError."""
    failures: tuple[type[Exception], ...] = (OSError, *errors)
    try:
        yield
    except failures as error:
        raise StoreUnavailable(f"Cannot write to {folder}: {error}. Free some room, and run again.") from None
