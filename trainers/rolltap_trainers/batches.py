"""Samples each step's rollouts, up to `max_staleness` steps before the step learns from them."""

import asyncio
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rolltap.config import TrainConfig
from rolltap.rollouts.attempts import Attempt, Rollout, in_groups
from rolltap.rollouts.runner import Runner
from rolltap.sampling import ON_POLICY
from rolltap.tasks.task import Task, TrainingTasks
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.runs import TrainingRun
from rolltap_trainers.selection import Selection, select


@dataclass(frozen=True)
class Batch:
    rollouts: list[Rollout]
    table: pa.Table
    selection: Selection


class Batches:
    """A step's rollouts start once the oldest version that it may learn from is out, and it waits for all.

    So none is ever too stale, and the long ones are not lost to the short ones.
    """

    def __init__(
        self,
        config: TrainConfig,
        tasks: TrainingTasks,
        runner: Runner,
        reporter: Reporter,
        run: TrainingRun,
        *,
        seeded: bool,
    ) -> None:
        self._config = config
        self._tasks = tasks
        self._runner = runner
        self._reporter = reporter
        self._run = run
        self._seeded = seeded
        self._sampling: dict[int, asyncio.Task[Batch]] = {}
        # By step, for the progress bar.
        self._ended: Counter[int] = Counter()
        self._awaited: int | None = None

    async def take(self, step: int) -> Batch:
        """Call it for each step in turn, once the engine has that step's version."""
        config = self._config
        for ahead in range(step, min(step + config.max_staleness + 1, config.steps)):
            if ahead not in self._sampling:
                self._sampling[ahead] = asyncio.create_task(self._sample(ahead))
        self._awaited = step
        self._reporter.phase("sampling", config.groups * config.group_size, self._ended[step])
        batch = await self._sampling[step]
        del self._sampling[step], self._ended[step]
        return batch

    async def validate(self, step: int) -> list[Rollout]:
        attempts = self._attempts(
            self._tasks.validation.tasks, 1, "validation", self._config.val_temperature, step
        )
        if not attempts:
            return []
        self._reporter.phase("validating", len(attempts))
        return await self._runner.driver.run(attempts, lambda _: self._reporter.advance())

    async def aclose(self) -> None:
        for task in self._sampling.values():
            task.cancel()
        await asyncio.gather(*self._sampling.values(), return_exceptions=True)

    async def _sample(self, step: int) -> Batch:
        config = self._config
        tasks = _tasks_of(config, self._tasks.train.tasks, step)
        spare = _spare_tasks(config, self._tasks.train.tasks, tasks, step)
        rollouts: list[Rollout] = []
        tables = []

        def note_progress(_: Rollout) -> None:
            self._ended[step] += 1
            if step == self._awaited:
                self._reporter.advance()

        for _ in range(1 + config.refill):
            attempts = self._attempts(tasks, config.group_size, "train", config.temperature, step)
            ended, rows = await self._runner.batch(attempts, note_progress)
            rollouts += ended
            tables.append(rows)
            table = pa.concat_tables(tables)
            selection = await asyncio.to_thread(self._select, table, step)
            trained = {row.session_id for row in selection.rows}
            missing = config.groups - len({one.task_id for one in rollouts if one.session_id in trained})
            tasks = spare[:missing]
            del spare[:missing]
            if not tasks:
                break
        return Batch(rollouts, table, selection)

    def _select(self, table: pa.Table, step: int) -> Selection:
        config = self._config
        return select(
            table,
            config.estimator,
            model=config.model,
            by_label=config.by_label,
            keep_uniform=config.keep_uniform,
            skip_labels=config.driver.skip_labels,
            oldest_version=step - config.max_staleness,
            max_length=config.driver.max_length,
        )

    def _attempts(
        self, tasks: list[Task], size: int, split: str, temperature: float, step: int
    ) -> list[Attempt]:
        sampling = ON_POLICY | {"temperature": temperature, "max_tokens": self._config.max_tokens}
        if self._seeded:
            sampling["seed"] = self._config.seed % 2**63
        return in_groups(tasks, size, self._run.name, split, sampling, step, self._run.start_id)


def _tasks_of(config: TrainConfig, tasks: list[Task], step: int) -> list[Task]:
    """A step's tasks follow from the seed alone, so a resumed run goes on as it would have."""
    epoch, turn = divmod(step, max(len(tasks) // config.groups, 1))
    order = np.random.default_rng([config.seed, epoch]).permutation(len(tasks))
    return [tasks[index] for index in order[turn * config.groups : (turn + 1) * config.groups]]


def _spare_tasks(config: TrainConfig, tasks: list[Task], taken: list[Task], step: int) -> list[Task]:
    """Other tasks, as many as refilling could need."""
    count = min(config.groups * (config.refill + 1), len(tasks))
    drawn = np.random.default_rng([config.seed, step, 1]).choice(len(tasks), count, replace=False)
    taken_ids = {task.id for task in taken}
    return [tasks[index] for index in drawn if tasks[index].id not in taken_ids]
