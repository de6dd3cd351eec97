"""The training loop of the backends that Rolltap drives itself: sample, select, update, validate, save."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from rolltap.config import TrainConfig
from rolltap.engines.base import Engine
from rolltap.errors import SetupError
from rolltap.rollouts.attempts import Rollout
from rolltap.rollouts.report import Report, require_calls, summarize_rollouts
from rolltap.rollouts.run_log import Done, Stepped
from rolltap.rollouts.runner import Runner
from rolltap.tasks.task import TrainingTasks
from rolltap_trainers.batches import Batch, Batches
from rolltap_trainers.metrics import Metrics, sampling_metrics
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.rows import Row, with_images
from rolltap_trainers.runs import TrainingRun
from rolltap_trainers.selection import minibatches

logger = logging.getLogger("rolltap")

_STEPS_TO_FIND_A_SIGNAL = 10
# 16-bit weights give some hundredths.
_SUSPICIOUS_GAP = 0.1


class Learner(Protocol):
    """Holds the weights. A policy version is the number of steps that they have taken."""

    # Whether its engine's samples repeat if they are seeded.
    is_seeded: bool

    @property
    def engine(self) -> Engine: ...

    async def begin(self, run_folder: Path, checkpoint: Path | None) -> None:
        """Take up the weights and optimiser that `save` left, or fresh ones."""

    async def update(self, minibatches: list[list[Row]]) -> Metrics:
        """Take an optimiser step on each, while the engine goes on sampling from the weights that it has."""

    async def publish(self, version: str) -> None:
        """Give the engine the weights, under this version."""

    async def save(self, checkpoint: Path) -> None: ...

    async def export(self, output: Path) -> str:
        """Leave the result in a folder, and say where it is."""

    async def aclose(self) -> None: ...


async def train(config: TrainConfig, tasks: TrainingTasks, learner: Learner) -> None:
    async with AsyncExitStack() as stack:
        run = stack.enter_context(closing(TrainingRun(config, tasks)))
        run.claim_output()
        checkpoint, first = run.latest_checkpoint()
        await stack.enter_async_context(aclosing(learner))
        await learner.begin(run.folder, checkpoint)
        await learner.publish(str(first))
        every_task = replace(tasks.train, tasks=tasks.train.tasks + tasks.validation.tasks)
        runner = await Runner.start(config.driver, every_task, learner.engine, lambda model: run.log)
        await stack.enter_async_context(aclosing(runner))
        await runner.driver.recover()
        await asyncio.to_thread(run.abandon_after, first)
        reporter = stack.enter_context(closing(Reporter(config, run, first)))
        batches = Batches(config, tasks, runner, reporter, run, seeded=learner.is_seeded)
        await _Loop(config, learner, runner, batches, reporter, run, first).run()
        reporter.say(f"Trained model: {await learner.export(run.output)}")
        run.log.write(Done())


class _Loop:
    """Step N learns from rollouts of version N, or of up to `max_staleness` versions before it."""

    def __init__(
        self,
        config: TrainConfig,
        learner: Learner,
        runner: Runner,
        batches: Batches,
        reporter: Reporter,
        run: TrainingRun,
        first: int,
    ) -> None:
        self._config = config
        self._learner = learner
        self._runner = runner
        self._batches = batches
        self._reporter = reporter
        self._run = run
        self._step = first
        self._saved = first
        # No checkpoint is saved until something has been learned.
        self._trained = first > 0
        self._dropped: Counter[str] = Counter()

    async def run(self) -> None:
        config = self._config
        first = self._step
        try:
            async with aclosing(self._batches):
                while self._step < config.steps:
                    if self._step == first or self._step % config.val_every == 0:
                        await self._validate()
                    began = time.monotonic()
                    batch = await self._batches.take(self._step)
                    await _uninterrupted(self._learn(batch, began))
                    self._require_signal()
                    if self._step % config.save_every == 0 or self._step == config.steps:
                        await _uninterrupted(self._save())
                await self._validate()
        except asyncio.CancelledError:
            await self._save()
            await asyncio.to_thread(self._run.abandon_after, self._saved)
            if self._saved:
                self._reporter.say(f"Saved at step {self._saved}. The same command resumes from there.")
            raise

    async def _learn(self, batch: Batch, began: float) -> None:
        metrics = await self._describe(batch)
        rows = await with_images(batch.selection.rows, self._runner.gateway)
        sampled = time.monotonic()
        self._reporter.phase("learning")
        if rows:
            metrics |= await self._learner.update(minibatches(rows, self._config.minibatches))
            self._check_gap(metrics)
        learned = time.monotonic()
        await self._learner.publish(str(self._step + 1))
        ended = time.monotonic()
        metrics |= {
            "tokens_per_second": sum(rollout.sampled_tokens or 0 for rollout in batch.rollouts)
            / (ended - began),
            "seconds": ended - began,
            "sampling_seconds": sampled - began,
            "learning_seconds": learned - sampled,
            "sync_seconds": ended - learned,
        }
        self._reporter.record(self._step, metrics)
        self._trained |= bool(rows)
        self._step += 1
        self._run.log.write(Stepped(self._step))

    async def _describe(self, batch: Batch) -> Metrics:
        report = self._report(batch.rollouts)
        selection = batch.selection
        self._dropped += selection.dropped
        truncated = sum(rollout.status == "truncated" for rollout in batch.rollouts)
        metrics: Metrics = {
            "reward": report.mean_reward,
            "rows": len(selection.rows),
            "rows_cut": selection.cut,
            "sampled_tokens": report.sampled_tokens,
            "truncated_share": truncated / len(batch.rollouts),
            "malformed_share": report.malformed_share,
            **await asyncio.to_thread(sampling_metrics, batch.table, self._step),
            **{f"dropped/{reason}": count for reason, count in selection.dropped.items()},
            **{f"{problem.status}/{problem.cause}": problem.count for problem in report.problems},
            **{f"unused_label/{label}": count for label, count in report.unused_labels.items()},
        }
        if not selection.rows:
            metrics["skipped"] = _reasons(selection.dropped)
        return metrics

    def _check_gap(self, metrics: Metrics) -> None:
        gap = metrics["logprob_gap"]
        if not self._trained and isinstance(gap, float) and gap > _SUSPICIOUS_GAP:
            logger.warning(
                "Before any update, the logprob gap is %.2f. Check that the engine serves %s.",
                gap,
                self._config.model,
            )

    async def _validate(self) -> None:
        if rollouts := await self._batches.validate(self._step):
            report = self._report(rollouts)
            self._reporter.record(self._step, {"val_reward": report.mean_reward, "val_scored": report.scored})

    async def _save(self) -> None:
        if self._trained and self._step > self._saved:
            with self._run.new_checkpoint(self._step) as folder:
                await self._learner.save(folder)
            self._saved = self._step

    def _report(self, rollouts: list[Rollout]) -> Report:
        report = summarize_rollouts(rollouts)
        if not self._trained:
            require_calls(report)
        return report

    def _require_signal(self) -> None:
        if not self._trained and self._step >= min(_STEPS_TO_FIND_A_SIGNAL, self._config.steps):
            advice = (
                "Each group's rewards were equal: check the reward, try easier tasks, or raise --group-size."
                if "uniform_group" in self._dropped
                else "docs/training.md explains each reason."
            )
            raise SetupError(
                f"Nothing was trained in {self._step} steps. The rows were left out as "
                f"{_reasons(self._dropped)}. {advice}"
            )


async def _uninterrupted(work: Coroutine[Any, Any, None]) -> None:
    """A cancellation waits for it, so that the weights and the step's number never disagree."""
    task = asyncio.create_task(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


def _reasons(dropped: Counter[str]) -> str:
    return ", ".join(f"{reason} ({count})" for reason, count in dropped.most_common())
