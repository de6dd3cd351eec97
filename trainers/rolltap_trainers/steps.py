"""Takes the steps of a training run: take a batch, update, validate and save."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

from rolltap.engines.base import Engine
from rolltap.errors import RolltapError, SetupError, TooManyExclusions
from rolltap.rollouts.run_log import Stepped
from rolltap.train_config import TrainConfig
from rolltap.utils.interrupts import uninterrupted
from rolltap.utils.retry import through_outages
from rolltap_trainers.best import BestWeights, Result, validation_digest
from rolltap_trainers.gap import GapCheck
from rolltap_trainers.metrics import Metrics
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.rows import Row
from rolltap_trainers.runs import TrainingRun
from rolltap_trainers.selection import minibatches
from rolltap_trainers.sources.base import Batch, BatchSource, reasons
from rolltap_trainers.sources.examples import ExampleSource
from rolltap_trainers.sources.rollouts import RolloutSource

logger = logging.getLogger("rolltap")

T = TypeVar("T")

_STEPS_TO_FIND_A_SIGNAL = 10
# An engine that accepts weights and then fails to sample this many times is not coming back.
_MAX_RESAMPLES = 3
_NOT_FINITE = "gradient_not_finite"
_ADVICE = {
    _NOT_FINITE: "Check the loss and the model for values that are not numbers.",
    "inexact": "Record the app with sampling masks or with --sampling-overrides, or pass --keep-inexact.",
    "uniform_group": "Each group's rewards were equal: check the reward, "
    "try easier tasks, or raise --group-size.",
}


class Learner(Protocol):
    """Holds and updates a model's weights. Their policy version is the number of steps taken so far."""

    # Whether the same seed makes the learner's engine sample the same tokens.
    is_seeded: bool

    @property
    def engine(self) -> Engine: ...

    @property
    def optimizer_steps(self) -> int:
        """Return how many minibatches have changed the weights since `begin`."""

    async def begin(self, run_folder: Path, checkpoint: Path | None) -> None:
        """Load the weights and the optimiser's state from a checkpoint, or start afresh if there is none."""

    async def update(self, minibatches: list[list[Row]]) -> Metrics:
        """Take one optimiser step on each minibatch. The engine goes on sampling from its old weights."""

    async def publish(self, version: str) -> None:
        """Send the current weights to the engine as this version. The loop retries a TransientError."""

    async def save(self, checkpoint: Path) -> None:
        """Write into this folder what `begin` needs in order to resume."""

    async def export(self, output: Path) -> str:
        """Write the current weights into this folder as a model, and return the path or URL that loads it.

        Training may go on afterwards, and the folder may be copied.
        """

    async def aclose(self) -> None: ...


class SupervisedLearner(Learner, Protocol):
    """A learner that supports `--loss sft` can also measure its loss on held-out rows."""

    async def loss(self, rows: list[Row]) -> float:
        """Return the mean negative logprob of these rows' trained tokens."""


@dataclass
class Loop:
    """Takes the steps of a run. Step N learns from version N, or from up to `max_staleness` before it."""

    config: TrainConfig[Any]
    learner: Learner
    source: BatchSource
    # The sampler is None if the run samples no rollouts, either to train or to validate.
    sampler: RolloutSource | None
    reporter: Reporter
    training_run: TrainingRun
    step: int

    def __post_init__(self) -> None:
        self._saved_step = self.step
        self._validated_step: int | None = None
        # No checkpoint is saved until something has been learned.
        self._has_trained = self.step > 0
        self._dropped: Counter[str] = Counter()
        self._gaps = GapCheck(self.config)
        held_out = self.source.held_out if isinstance(self.source, ExampleSource) else []
        tasks = self.sampler.tasks.validation.tasks if self.sampler else []
        validation = validation_digest(tasks, self.config.val_temperature, held_out)
        self.best = BestWeights(self.training_run, validation, self.learner.export)

    async def run(self) -> None:
        try:
            await self._take_steps()
        except BaseException:
            await self._save_before_stopping()
            raise

    async def result(self) -> Result:
        """Write the run's result to its output."""
        return await self.best.output(self.step)

    async def _take_steps(self) -> None:
        config = self.config
        while self.step < config.steps:
            if self._validated_step is None or self.step % config.val_every == 0:
                await self._validate()
                await uninterrupted(self._keep_if_best())
            began = time.monotonic()
            batch = await self._through_engine_outages(self.source.take)
            if batch is None:
                break
            await self._learn(batch, began)
            if self.step >= _STEPS_TO_FIND_A_SIGNAL:
                self._require_signal()
            if self.step % config.save_every == 0:
                await uninterrupted(self._save())
        self._require_signal()
        await uninterrupted(self._save())
        await self._validate()

    async def _learn(self, batch: Batch, began: float) -> None:
        step = self.step
        metrics: Metrics = {**batch.metrics, "rows": len(batch.rows)}
        metrics |= {f"dropped/{reason}": count for reason, count in batch.dropped.items()}
        sampled = learned = time.monotonic()
        self.reporter.phase("learning")
        try:
            # An interrupt waits for the update, so that the weights and the step's number agree.
            await uninterrupted(self._update(batch, metrics))
            learned = time.monotonic()
            await self._publish()
        finally:
            ended = time.monotonic()
            tokens = metrics.get("sampled_tokens", sum(row.trained_tokens for row in batch.rows))
            metrics |= {
                "tokens_per_second": float(tokens or 0) / (ended - began),
                "seconds": ended - began,
                "sampling_seconds": sampled - began,
                "learning_seconds": learned - sampled,
                "sync_seconds": ended - learned,
            }
            if self.step > step:
                self.reporter.record(step, metrics)

    async def _update(self, batch: Batch, metrics: Metrics) -> None:
        if not batch.rows:
            metrics["skipped"] = reasons(batch.dropped)
            self._count_step(batch)
            return
        earlier_steps = self.learner.optimizer_steps
        try:
            metrics |= await self.learner.update(minibatches(batch.rows, self.config.minibatches))
        except BaseException:
            # The weights keep the minibatches before an error, so a resume must not learn from them again.
            if done := self.learner.optimizer_steps - earlier_steps:
                logger.warning("Step %d ends after %d of its minibatches.", self.step, done)
                metrics["minibatches"] = done
                self._count_step(batch)
            raise
        try:
            self._check_gap(batch, metrics)
        finally:
            self._count_step(batch)

    def _count_step(self, batch: Batch) -> None:
        self._dropped += batch.dropped
        if self.learner.optimizer_steps:
            self._has_trained = True
        elif batch.rows:
            self._dropped[_NOT_FINITE] += len(batch.rows)
        self.step += 1
        self.training_run.rollouts.write(Stepped(self.step))

    async def _publish(self) -> None:
        await through_outages(lambda: self.learner.publish(str(self.step)))

    async def _through_engine_outages(self, sample: Callable[[int], Awaitable[T]]) -> T:
        """Call `sample` for this step, and call it again if an outage of the engine spoils its rollouts.

        A restarted engine has lost the trained weights, so they are published again first.
        """
        for _ in range(_MAX_RESAMPLES):
            try:
                return await sample(self.step)
            except TooManyExclusions as error:
                if self.sampler is None or not (error.cause or "").startswith("engine_"):
                    raise
            logger.warning(
                "The engine failed during step %d, which is sampled again once it is back.", self.step
            )
            await self.sampler.start_at(self.step)
            await self._publish()
        return await sample(self.step)

    def _check_gap(self, batch: Batch, metrics: Metrics) -> None:
        # A store's rows may come from any weights, whatever versions they have.
        if isinstance(self.source, RolloutSource):
            self._gaps.check(self.step, batch.rows, metrics)
            self.source.runs_ahead = not self._gaps.needs_fresh_step

    async def _validate(self) -> None:
        if self._validated_step == self.step:
            return
        self._validated_step = self.step
        metrics: Metrics = {}
        if isinstance(self.source, ExampleSource) and self.source.held_out:
            metrics["val_loss"] = await cast(SupervisedLearner, self.learner).loss(self.source.held_out)
        if self.sampler:
            metrics |= await self._through_engine_outages(self.sampler.validate)
        if metrics:
            self.best.note_validation(self.step)
            self.reporter.record(self.step, metrics)

    async def _keep_if_best(self) -> None:
        if self._has_trained and self.best.should_keep(self.step):
            # With a checkpoint at the same step, no resume can go back to before the kept weights.
            await self._save()
            await self.best.keep(self.step)

    async def _save(self) -> None:
        if self._has_trained and self.step > self._saved_step:
            with self.training_run.new_checkpoint(self.step) as folder:
                await self._write_checkpoint(folder)
            self._saved_step = self.step

    async def _write_checkpoint(self, folder: Path) -> None:
        await self.learner.save(folder)

    async def _save_before_stopping(self) -> None:
        if self.sampler:
            await self.sampler.cancel()
        try:
            # An update from another model's samples is wrong, so a resume must start from before it.
            if not self._gaps.has_failed:
                await self._save()
            await asyncio.to_thread(self.training_run.abandon_after, self._saved_step)
        except RolltapError as error:
            # This is only logged, so that the caller gets the error that stopped the run.
            logger.error("The steps after %d could not be saved. %s", self._saved_step, error)
        self._announce_stop()

    def _announce_stop(self) -> None:
        if self._saved_step:
            self.reporter.say(f"Saved at step {self._saved_step}. The same command resumes from there.")

    def _require_signal(self) -> None:
        """Stop the run if no step has had a row to train, and say why the rows were left out."""
        if self._has_trained:
            return
        advice = next((text for reason, text in _ADVICE.items() if reason in self._dropped), None)
        raise SetupError(
            f"Nothing was trained in {self.step} steps. The rows were left out as "
            f"{reasons(self._dropped)}. {advice or 'docs/training.md explains each reason.'}"
        )
