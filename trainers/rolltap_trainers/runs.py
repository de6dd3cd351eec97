"""A training run's folder in the store: its identity, its starts and its checkpoints."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rolltap.config import TrainConfig
from rolltap.errors import SetupError
from rolltap.rollouts.fingerprint import Identity, identify
from rolltap.rollouts.run_log import RunLog, interrupted_run, new_run_id
from rolltap.store.catalog import Catalog, abandon
from rolltap.store.objects import local_folder
from rolltap.tasks.task import TrainingTasks
from rolltap.utils.files import sync
from rolltap.utils.settings import UsedBy

_CHECKPOINTS_KEPT = 2


def run_identity(config: TrainConfig, tasks: TrainingTasks) -> Identity:
    """Names what decides the weights."""
    data = (
        config.model,
        config.driver.agent,
        config.driver.evaluator,
        config.seed,
        config.groups,
        config.group_size,
    )
    objective = (
        config.lora_rank,
        config.learning_rate,
        config.estimator,
        config.temperature,
        config.clip,
        config.kl,
    )
    source = [] if config.source is None else [config.absolute().source]
    return identify(
        tasks.train.tasks, (config.backend, data, objective, *source), config.settings(UsedBy.TRAIN)
    )


class TrainingRun:
    def __init__(self, config: TrainConfig, tasks: TrainingTasks) -> None:
        folder = local_folder(config.driver.server.store, config.driver.server.journal)
        identity = run_identity(config, tasks)
        self.name = config.driver.run_id or interrupted_run(folder, identity, "train") or new_run_id("train")
        self.log = RunLog(folder, self.name, identity)
        self.folder = self.log.path.parent
        self.output = config.output or self.folder / "model"
        self._store = config.driver.server.store
        # A resumed run samples some steps again, and their groups must not mix with the first ones.
        # The file gains one byte at each start, so its length is this start's number.
        with (self.folder / "starts").open("a") as starts:
            starts.write(".")
            self.start_id = self.name if starts.tell() == 1 else f"{self.name}.{starts.tell()}"

    def abandon_after(self, step: int) -> None:
        """Mark the sessions sampled after this checkpoint as abandoned: no kept weights learned from them."""
        abandon(Catalog(self._store).objects, self.name, self.log.sessions_after(step))

    def claim_output(self) -> None:
        """Find out now, and not after the training, if the result has no place to go."""
        try:
            self.output.mkdir(parents=True, exist_ok=True)
            if not self._checkpoints() and any(self.output.iterdir()):
                raise SetupError(f"{self.output} is not empty. Choose another --output.")
        except OSError as error:
            raise SetupError(f"Cannot write to {self.output}: {error}. Choose another --output.") from None

    def latest_checkpoint(self) -> tuple[Path | None, int]:
        """The last whole checkpoint, and how many steps it holds."""
        found = self._checkpoints()
        return (found[-1], int(found[-1].name.removeprefix("step-"))) if found else (None, 0)

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        """A folder to fill. It becomes a checkpoint only once it is whole."""
        draft = self.folder / "checkpoints" / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        yield draft
        for path in draft.rglob("*"):
            sync(path)
        draft.rename(draft.with_name(f"step-{step:06d}"))
        for old in self._checkpoints()[:-_CHECKPOINTS_KEPT]:
            shutil.rmtree(old)

    def close(self) -> None:
        self.log.close()

    def _checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("checkpoints/step-*"))
