"""A training run's folder in the store: its identity, its starts and its checkpoints."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rolltap.errors import SetupError
from rolltap.rollouts.ledger import Ledger, fingerprint, interrupted_run, new_run_id
from rolltap_trainers.plan import Plan

_CHECKPOINTS_KEPT = 2


def run_fingerprint(plan: Plan, backend: str) -> str:
    """Names what decides the weights. The number of steps is left out, so that a run can be extended."""
    data = (plan.model, plan.rollouts.agent, plan.rollouts.evaluator, plan.seed, plan.groups, plan.group_size)
    objective = (plan.lora_rank, plan.learning_rate, plan.estimator, plan.temperature, plan.clip, plan.kl)
    return fingerprint(plan.tasks.tasks, backend, data, objective)


class Run:
    def __init__(self, plan: Plan, backend: str) -> None:
        store, digest = plan.rollouts.folder, run_fingerprint(plan, backend)
        self.name = plan.run_id or interrupted_run(store, digest) or new_run_id("train")
        self.ledger = Ledger(store, self.name, digest)
        self.folder = self.ledger.path.parent
        self.output = plan.output or self.folder / "model"
        # A resumed run samples some steps again, and their groups must not mix with the first ones.
        with (self.folder / "starts").open("a") as starts:
            starts.write(".")
            self.start_id = self.name if starts.tell() == 1 else f"{self.name}.{starts.tell()}"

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
