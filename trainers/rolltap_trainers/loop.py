"""The training loop of the backends that Rolltap drives itself: sample, select, update, validate, save."""

import asyncio
import time
from collections import Counter
from collections.abc import Coroutine
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from rolltap.config import TrainConfig
from rolltap.engines.base import Engine
from rolltap.errors import SetupError
from rolltap.rollouts.attempts import Attempt, Rollout, in_groups
from rolltap.rollouts.report import Report, require_calls, summarize_rollouts
from rolltap.rollouts.run_log import Done, Stepped
from rolltap.rollouts.runner import Runner
from rolltap.sampling import ON_POLICY
from rolltap.tasks.task import Task, TrainingTasks
from rolltap_trainers.metrics import Metrics, Reporter
from rolltap_trainers.rows import Row, with_images
from rolltap_trainers.runs import TrainingRun
from rolltap_trainers.selection import select

_STEPS_TO_FIND_A_SIGNAL = 10


class Learner(Protocol):
    """Holds the weights. The engine's policy version is the number of the step that it is sampling for."""

    @property
    def engine(self) -> Engine: ...

    async def begin(self, checkpoint: Path | None, step: int) -> None:
        """Take up the weights and optimiser that `save` left, or fresh ones, and tell the engine."""

    async def update(self, rows: list[Row], step: int) -> Metrics:
        """Learn from the rows, if there are any, and give the engine version `step + 1`.

        With rows, the metrics include `logprob_gap` and `logprob_gap_max`.
        """

    async def save(self, checkpoint: Path) -> None: ...

    async def export(self, output: Path) -> str:
        """Leave the result in a folder, and say where it is."""


async def train(config: TrainConfig, tasks: TrainingTasks, learner: Learner) -> None:
    async with AsyncExitStack() as stack:
        run = stack.enter_context(closing(TrainingRun(config, tasks)))
        run.claim_output()
        checkpoint, first = run.latest_checkpoint()
        await learner.begin(checkpoint, first)
        every_task = replace(tasks.train, tasks=tasks.train.tasks + tasks.validation.tasks)
        runner = await Runner.start(config.driver, every_task, learner.engine, lambda model: run.log)
        await stack.enter_async_context(aclosing(runner))
        await runner.driver.recover()
        await asyncio.to_thread(run.abandon_after, first)
        reporter = stack.enter_context(closing(Reporter(config, run, first)))
        await _Loop(config, tasks, learner, runner, reporter, run, first).run()
        reporter.say(f"Trained model: {await learner.export(run.output)}")
        run.log.write(Done())


class _Loop:
    """Step N samples from the weights of N updates. Its rows, version and metrics have that number."""

    def __init__(
        self,
        config: TrainConfig,
        tasks: TrainingTasks,
        learner: Learner,
        runner: Runner,
        reporter: Reporter,
        run: TrainingRun,
        first: int,
    ) -> None:
        self._config = config
        self._tasks = tasks
        self._learner = learner
        self._runner = runner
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
            while self._step < config.steps:
                if self._step == first or self._step % config.val_every == 0:
                    await self._validate()
                began = time.monotonic()
                rows, metrics = await self._sample()
                await _uninterrupted(self._learn(rows, metrics, began))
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

    async def _sample(self) -> tuple[list[Row], Metrics]:
        config = self._config
        attempts = self._attempts(
            _tasks_of(config, self._tasks.train.tasks, self._step),
            config.group_size,
            "train",
            config.temperature,
        )
        rollouts, table = await self._runner.batch(
            attempts, self._reporter.counter("sampling", len(attempts))
        )
        report = self._report(rollouts)
        selection = select(
            table,
            config.estimator,
            model=config.model,
            by_label=config.by_label,
            keep_uniform=config.keep_uniform,
            skip_labels=config.driver.skip_labels,
            oldest_version=self._step,
            max_length=config.driver.max_length,
        )
        self._dropped += selection.dropped
        metrics: Metrics = {
            "reward": report.mean_reward,
            "rows": len(selection.rows),
            "rows_cut": selection.cut,
            "sampled_tokens": report.sampled_tokens,
            "malformed_share": report.malformed_share,
            **{f"dropped/{reason}": count for reason, count in selection.dropped.items()},
            **{f"{problem.status}/{problem.cause}": problem.count for problem in report.problems},
            **{f"unused_label/{label}": count for label, count in report.unused_labels.items()},
        }
        if not selection.rows:
            metrics["skipped"] = _reasons(selection.dropped)
        return await with_images(selection.rows, self._runner.gateway), metrics

    async def _learn(self, rows: list[Row], metrics: Metrics, began: float) -> None:
        self._reporter.counter("learning", None)
        metrics |= await self._learner.update(rows, self._step)
        self._reporter.record(self._step, metrics | {"seconds": time.monotonic() - began})
        self._trained |= bool(rows)
        self._step += 1
        self._run.log.write(Stepped(self._step))

    async def _validate(self) -> None:
        config = self._config
        if attempts := self._attempts(self._tasks.validation.tasks, 1, "validation", config.val_temperature):
            progress = self._reporter.counter("validating", len(attempts))
            report = self._report(await self._runner.driver.run(attempts, progress))
            self._reporter.record(self._step, {"val_reward": report.mean_reward, "val_scored": report.scored})

    async def _save(self) -> None:
        if self._trained and self._step > self._saved:
            with self._run.new_checkpoint(self._step) as folder:
                await self._learner.save(folder)
            self._saved = self._step

    def _attempts(self, tasks: list[Task], size: int, split: str, temperature: float) -> list[Attempt]:
        sampling = ON_POLICY | {"temperature": temperature, "max_tokens": self._config.max_tokens}
        return in_groups(tasks, size, self._run.name, split, sampling, self._step, self._run.start_id)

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


def _tasks_of(config: TrainConfig, tasks: list[Task], step: int) -> list[Task]:
    """A step's tasks follow from the seed alone, so a resumed run goes on as it would have."""
    epoch, turn = divmod(step, max(len(tasks) // config.groups, 1))
    order = np.random.default_rng([config.seed, epoch]).permutation(len(tasks))
    return [tasks[index] for index in order[turn * config.groups : (turn + 1) * config.groups]]
