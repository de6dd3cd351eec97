"""Keeps the weights that have validated best, across resumes, and makes them the run's result."""

import asyncio
import hashlib
import logging
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, structs

from rolltap.errors import SetupError
from rolltap.rollouts.identity import identify
from rolltap.store.evidence import HeldOut
from rolltap.tasks.task import Task
from rolltap.utils.files import sync
from rolltap_trainers.rows import Row
from rolltap_trainers.runs import TrainingRun, writing_to

logger = logging.getLogger("rolltap")

# This writes the learner's current weights into a folder, and returns the path or URL that loads them.
Export = Callable[[Path], Awaitable[str]]


def validation_digest(tasks: list[Task], temperature: float, held_out: list[Row]) -> str:
    """Return a digest of what a run validates on. Scores compare only while a resume leaves it the same."""
    digest = hashlib.sha256(msgspec.json.encode([identify(tasks, ()), float(temperature)]))
    for tokens in sorted(row.token_ids.tobytes() for row in held_out):
        digest.update(tokens)
    return digest.hexdigest()


class _Record(Struct):
    validation: str
    # The first step that was validated in this way.
    since: int = 0
    # The step whose weights are kept, and their URL if a service holds them.
    step: int | None = None
    url: str | None = None


class _Score(NamedTuple):
    """A higher score is a better one."""

    merit: float
    text: str


class Result(NamedTuple):
    step: int
    # The path or URL that loads the model.
    model: str
    # Sentences on how the result validated, beside the run's start and end.
    notes: list[str]


class BestWeights:
    """Chooses among a run's trained weights by the validations in its metrics. The later step wins a tie."""

    def __init__(self, run: TrainingRun, validation: str, export: Export) -> None:
        self._run = run
        self._validation = validation
        self._export = export
        self._log = run.log("best", _Record)
        self._record = self._log.first() or _Record(validation)
        step = self._record.step
        if step is not None and self._record.validation == validation and not self._folder(step).is_dir():
            raise SetupError(
                f"The best weights so far, of step {step}, are gone from {self._folder(step)}, and worse "
                "ones might replace the result. Copy them there, or to go on without them, delete "
                f"{self._log.path}."
            )

    def note_validation(self, step: int) -> None:
        """Start the comparison afresh at this step, if the run has resumed with another validation."""
        if self._record.validation != self._validation:
            kept = self._record.step
            logger.warning(
                "The validation has changed, so the result is chosen from step %d on.%s",
                step,
                f" The best weights before that stay in {self._folder(kept)}." if kept else "",
            )
            self._record = _Record(self._validation, since=step)
        self._log.replace([self._record])

    def should_keep(self, step: int) -> bool:
        """Say whether this step has validated as well as the kept weights, and is not yet kept itself."""
        scores = self._scores()
        kept = self._kept(scores)
        return step in scores and (
            kept is None or (kept != step and scores[step].merit >= scores[kept].merit)
        )

    async def keep(self, step: int) -> None:
        """Keep the learner's current weights, which are this step's, in place of the earlier best."""
        folder, earlier = self._folder(step), self._record.step
        shutil.rmtree(folder, ignore_errors=True)
        with writing_to(folder):
            folder.mkdir(parents=True)
            model = await self._export(folder)
            for path in folder.rglob("*"):
                await asyncio.to_thread(sync, path)
        self._record = structs.replace(self._record, step=step, url=None if model == str(folder) else model)
        self._log.replace([self._record])
        if earlier is not None and earlier != step:
            shutil.rmtree(self._folder(earlier), ignore_errors=True)

    async def output(self, last_step: int) -> Result:
        """Write the best weights to the run's output. The learner holds those of the last step."""
        scores, output = self._scores(), self._run.output
        if last_step not in scores:
            return Result(last_step, await self._export(output), [])
        step = self._kept(scores)
        if step is None or scores[last_step].merit >= scores[step].merit:
            step, model = last_step, await self._export(output)
        else:
            with writing_to(output):
                # An earlier result's single file would outrank this one's shards.
                for earlier in output.glob("model*.safetensors*"):
                    earlier.unlink()
                await asyncio.to_thread(shutil.copytree, self._folder(step), output, dirs_exist_ok=True)
            model = self._record.url or str(output)
        notes = _notes(scores, step, last_step)
        if since := self._record.since:
            notes.append(f"The validation changed at step {since}, so earlier scores do not count.")
        return Result(step, model, notes)

    def _scores(self) -> dict[int, _Score]:
        """Return each comparable validation's score by its step: its reward, or else minus its loss."""
        lines = [line for line in self._run.metrics if line["step"] >= self._record.since]
        rewards = {line["step"]: HeldOut.of(line) for line in lines if line.get("val_reward") is not None}
        penalty = min((held_out.penalty for held_out in rewards.values()), default=0)
        return {step: _reward_score(held_out, penalty) for step, held_out in rewards.items()} or {
            line["step"]: _Score(-loss, f"held-out loss {loss:.4f}")
            for line in lines
            if (loss := line.get("val_loss")) is not None
        }

    def _kept(self, scores: dict[int, _Score]) -> int | None:
        """Return the step of the kept weights, unless their score is gone."""
        step = self._record.step
        return step if step in scores else None

    def _folder(self, step: int) -> Path:
        return self._run.folder / "best" / f"step-{step:06d}"


def _reward_score(held_out: HeldOut, penalty: float) -> _Score:
    reward = held_out.at_worst(penalty)
    lost = 1 - (1 - held_out.failed) * (1 - held_out.excluded)
    counting = f", counting {penalty:g} for the {lost:.0%} that failed or were excluded" if lost else ""
    return _Score(reward, f"held-out reward {reward:.3f}{counting}")


def _notes(scores: dict[int, _Score], step: int, last_step: int) -> list[str]:
    result, last, first = scores[step], scores[last_step], scores.get(0)
    notes = [f"The result is step {step}, with {result.text}."]
    if step != last_step:
        notes.append(f"The last step, {last_step}, has {last.text}.")
    if first and last.merit < first.merit:
        notes.append(f"The run ended worse than it began: step 0 has {first.text}.")
    if first and result.merit < first.merit:
        notes.append("The model that it began with validates better than the result.")
    return notes
