"""Samples each step's rollouts, up to `max_staleness` steps before the step learns from them."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from rolltap.config import NO_ESTIMATOR
from rolltap.errors import SetupError, TooManyExclusions
from rolltap.rollouts.attempts import Attempt, RolloutSummary, in_groups, lowest_reward
from rolltap.rollouts.progress import Exclusions
from rolltap.rollouts.report import Report, require_calls, summarize_rollouts
from rolltap.rollouts.runner import Runner
from rolltap.sampling import ON_POLICY
from rolltap.sessions.records import Reward
from rolltap.tasks.task import Task, TrainingTasks
from rolltap.templates.loading import check_tokenizer
from rolltap.train_config import TrainConfig
from rolltap_trainers.groups import Rollout, rollouts_of
from rolltap_trainers.metrics import Metrics, sampling_metrics
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.rows import rows_of, with_images
from rolltap_trainers.runs import TrainingRun
from rolltap_trainers.selection import Objective, Selection, weigh
from rolltap_trainers.sources.base import Batch
from rolltap_trainers.teacher import Teacher

logger = logging.getLogger("rolltap")


@dataclass
class RolloutSource:
    """Runs the agent on tasks, to make the batches of a run and to validate it.

    A step's rollouts start as soon as the oldest version that the step may learn from is published, and the
    step waits for all of them. So no rollout is too stale, and short ones do not crowd out long ones.
    """

    config: TrainConfig[Any]
    tasks: TrainingTasks
    runner: Runner
    reporter: Reporter
    run: TrainingRun
    teacher: Teacher | None
    is_seeded: bool

    def __post_init__(self) -> None:
        # While this is off, no step starts early, so one with no stale token soon comes.
        self.runs_ahead = True
        self._objective = Objective.of(self.config)
        # Until some step has had rows, rollouts that never call the model mean that the set-up is wrong.
        self._has_worked = False
        self._start_id = self.run.id
        self._exclusions = Exclusions(self.config.driver.max_excluded)
        self._sampling: dict[int, asyncio.Task[Batch]] = {}
        # The rollouts of the latest validation.
        self.validated: list[RolloutSummary] = []
        # The progress bar shows how many rollouts of the awaited step have ended.
        self._ended: Counter[int] = Counter()
        self._awaited_step: int | None = None

    async def start_at(self, step: int) -> None:
        """Abandon whatever was sampled for this step and later ones, so that they are sampled anew.

        A validation that has ended is kept, because its metrics are in the log.
        """
        await self.cancel()
        spared = [summary.session_id for summary in self.validated]
        await asyncio.to_thread(self.run.abandon_after, step, spared)
        self._exclusions.clear()
        self._start_id = self.run.new_start_id()
        self._has_worked |= step > 0

    async def take(self, step: int) -> Batch:
        config = self.config
        lead = config.sampling.max_staleness if self.runs_ahead else 0
        for coming_step in range(step, min(step + lead + 1, config.steps)):
            if coming_step not in self._sampling:
                self._sampling[coming_step] = asyncio.create_task(self._sample(coming_step))
        self._awaited_step = step
        self.reporter.phase("sampling", config.groups * config.group_size, self._ended[step])
        batch = await self._sampling[step]
        del self._sampling[step], self._ended[step]
        return batch

    async def validate(self, step: int) -> Metrics:
        """Run each validation task once on the current weights, and return the metrics."""
        tasks = self.tasks.validation.tasks
        attempts = self._attempts(tasks, 1, "validation", self.config.val_temperature, step)
        if not attempts:
            return {}
        self.reporter.phase("validating", len(attempts))
        summaries, rows = await self.runner.batch(attempts, lambda _: self.reporter.advance())
        if any(row.is_older_than(step) for row in await asyncio.to_thread(rows_of, rows)):
            raise TooManyExclusions(
                f"The engine validated other weights than those of step {step}, as it does after a restart. "
                "Check that it stays up, and that nothing else updates it.",
                "engine_restarted",
            )
        report = self._report(summaries)
        penalty = self.config.driver.failure_reward
        if penalty is None:
            penalty = (lowest_reward(summaries) or Reward(0.0)).reward or 0.0
        self.validated = summaries
        return {
            "val_reward": report.mean_reward,
            "val_scored": report.scored,
            "val_failed": sum(
                summary.status == "failed" and summary.reward == penalty for summary in summaries
            ),
            "val_failure_reward": penalty,
            "val_excluded": report.excluded,
            "val_reward_with_exclusions": report.mean_reward_with_exclusions if report.excluded else None,
        }

    async def cancel(self) -> None:
        """Stop the rollouts of every step that is being sampled, and wait until they have ended."""
        for task in self._sampling.values():
            task.cancel()
        await asyncio.gather(*self._sampling.values(), return_exceptions=True)
        self._sampling.clear()
        self._ended.clear()

    async def _sample(self, step: int) -> Batch:
        config = self.config
        tasks = _tasks_of(config, self.tasks.train.tasks, step)
        spare = _spare_tasks(config, self.tasks.train.tasks, tasks, step)
        oldest_version = step - config.sampling.max_staleness
        summaries: list[RolloutSummary] = []
        rollouts: list[Rollout] = []

        def note_progress(_: RolloutSummary) -> None:
            self._ended[step] += 1
            if step == self._awaited_step:
                self.reporter.advance()

        for _ in range(1 + config.sampling.refill):
            attempts = self._attempts(tasks, config.group_size, "train", config.sampling.temperature, step)
            ended, rows = await self.runner.batch(attempts, note_progress)
            summaries += ended
            check_tokenizer(rows, config.model)
            rollouts += await asyncio.to_thread(rollouts_of, rows)
            weighed = await asyncio.to_thread(weigh, rollouts, self._objective, oldest_version=oldest_version)
            selection = Selection.of(weighed)
            sessions = {row.session_id for row in selection.rows}
            trained_tasks = {summary.task_id for summary in summaries if summary.session_id in sessions}
            missing = config.groups - len(trained_tasks)
            tasks = spare[:missing]
            del spare[:missing]
            if not tasks:
                break
        metrics = self._describe(summaries) | sampling_metrics(rollouts, step) | {"rows_cut": selection.cut}
        if step == 0 and config.estimator != NO_ESTIMATOR:
            self._require_room(rollouts)
        self._has_worked |= bool(selection.rows)
        batch = Batch(await with_images(selection.rows, self.runner.gateway), metrics, selection.dropped)
        return await self.teacher.teach(batch) if self.teacher else batch

    def _require_room(self, rollouts: list[Rollout]) -> None:
        """Stop the run if the default --max-tokens cuts off most rollouts. A chosen limit gets a warning."""
        limit = self.config.max_tokens
        cut = {
            row.session_id
            for rollout in rollouts
            for row in rollout.rows
            for turn in row.turns
            if turn.finish_reason == "length" and turn.tokens.stop - turn.tokens.start == limit
        }
        if 2 * len(cut) <= len(rollouts):
            return
        message = (
            f"{len(cut)} of the first {len(rollouts)} rollouts were cut off at {limit} tokens, so their "
            "rewards are mostly about length. Raise --max-tokens, or if the model thinks, turn that off: "
            """--chat-template-kwargs '{"enable_thinking": false}'."""
        )
        if limit == TrainConfig.max_tokens:
            raise SetupError(f"{message} To train on cut replies, give any other --max-tokens.")
        logger.warning(message)

    def _describe(self, summaries: list[RolloutSummary]) -> Metrics:
        report = self._report(summaries)
        return {
            "reward": report.mean_reward,
            "reward_with_exclusions": report.mean_reward_with_exclusions if report.excluded else None,
            "sampled_tokens": report.sampled_tokens,
            "truncated_share": fmean(summary.status == "truncated" for summary in summaries),
            "malformed_share": report.malformed_share,
            **{f"{problem.status}/{problem.cause}": problem.count for problem in report.problems},
            **{f"unused_label/{label}": count for label, count in report.unused_labels.items()},
        }

    def _report(self, summaries: list[RolloutSummary]) -> Report:
        """Summarise ended rollouts. Raise if they show a wrong set-up, or if too many are excluded."""
        report = summarize_rollouts(summaries, failure_reward=self.config.driver.failure_reward)
        if not self._has_worked:
            require_calls(report)
        self._exclusions.add(summaries)
        return report

    def _attempts(
        self, tasks: list[Task], size: int, split: str, temperature: float, step: int
    ) -> list[Attempt]:
        sampling = ON_POLICY | {"temperature": temperature, "max_tokens": self.config.max_tokens}
        if self.is_seeded:
            sampling["seed"] = self.config.seed % 2**63
        return in_groups(tasks, size, self.run.id, split, sampling, step, self._start_id)


def _tasks_of(config: TrainConfig[Any], tasks: list[Task], step: int) -> list[Task]:
    """Return a step's tasks. They depend only on the seed and the step, so a resumed run gets the same."""
    epoch, part = divmod(step, max(len(tasks) // config.groups, 1))
    order = np.random.default_rng([config.seed, epoch]).permutation(len(tasks))
    return [tasks[index] for index in order[part * config.groups : (part + 1) * config.groups]]


def _spare_tasks(config: TrainConfig[Any], tasks: list[Task], taken: list[Task], step: int) -> list[Task]:
    """Return tasks that the step has not taken, as many as --refill could need."""
    count = min(config.groups * (config.sampling.refill + 1), len(tasks))
    drawn = np.random.default_rng([config.seed, step, 1]).choice(len(tasks), count, replace=False)
    taken_ids = {task.id for task in taken}
    return [tasks[index] for index in drawn if tasks[index].id not in taken_ids]
