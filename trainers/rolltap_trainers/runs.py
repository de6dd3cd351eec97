"""A training run's folder in the store: its identity, its starts and its checkpoints."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import structs

from rolltap.errors import SetupError
from rolltap.rollouts.defaults import PLACE_AND_PACE
from rolltap.rollouts.fingerprint import Identity, identify
from rolltap.rollouts.run_log import Ledger, interrupted_run, new_run_id
from rolltap.store.catalog import Catalog, abandon
from rolltap_trainers.plan import Plan

_CHECKPOINTS_KEPT = 2
# These may change when a run resumes. The number of steps is among them, so that a run can be extended.
_NO_EFFECT_ON_WEIGHTS = PLACE_AND_PACE | set(
    "tasks val_tasks rollouts output dry_run gpus tinker_url steps micro_batch_tokens gradient_checkpointing "
    "val_every val_temperature save_every tensorboard wandb_project".split()
)


def run_identity(plan: Plan, backend: str) -> Identity:
    """Names what decides the weights."""
    data = (plan.model, plan.rollouts.agent, plan.rollouts.evaluator, plan.seed, plan.groups, plan.group_size)
    objective = (plan.lora_rank, plan.learning_rate, plan.estimator, plan.temperature, plan.clip, plan.kl)
    flags = structs.asdict(plan.rollouts) | vars(plan) | {"backend": backend}
    deciding = {name: value for name, value in flags.items() if name not in _NO_EFFECT_ON_WEIGHTS}
    return identify(plan.tasks.tasks, (backend, data, objective), deciding)


class Run:
    def __init__(self, plan: Plan, backend: str) -> None:
        folder, identity = plan.rollouts.folder, run_identity(plan, backend)
        self.name = plan.run_id or interrupted_run(folder, identity, "train") or new_run_id("train")
        self.ledger = Ledger(folder, self.name, identity)
        self.folder = self.ledger.path.parent
        self.output = plan.output or self.folder / "model"
        self._store = plan.rollouts.store
        # A resumed run samples some steps again, and their groups must not mix with the first ones.
        with (self.folder / "starts").open("a") as starts:
            starts.write(".")
            self.start_id = self.name if starts.tell() == 1 else f"{self.name}.{starts.tell()}"

    def abandon_after(self, step: int) -> None:
        """Note in the store that what was sampled since these weights trains nothing that is kept."""
        abandon(Catalog(self._store).objects, self.name, self.ledger.sessions_after(step))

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
            if path.is_file():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
        draft.rename(draft.with_name(f"step-{step:06d}"))
        for old in self._checkpoints()[:-_CHECKPOINTS_KEPT]:
            shutil.rmtree(old)

    def close(self) -> None:
        self.ledger.close()

    def _checkpoints(self) -> list[Path]:
        return sorted(self.folder.glob("checkpoints/step-*"))
