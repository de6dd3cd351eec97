"""Samples each step's rollouts, up to `max_staleness` steps before the step learns from them."""

import asyncio
import logging
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rolltap.config import NO_ESTIMATOR
from rolltap.errors import SetupError, TooManyExclusions
from rolltap.rollouts import estimates
from rolltap.rollouts.attempts import Attempt, RolloutSummary, in_groups, lowest_reward
from rolltap.rollouts.progress import Exclusions
from rolltap.rollouts.report import Report, require_calls, summarize_rollouts
from rolltap.rollouts.runner import Runner
from rolltap.sampling import ON_POLICY
from rolltap.sessions.records import Reward
from rolltap.tasks.task import MixedSet, Task, TrainingTasks, by_set
from rolltap.templates.loading import check_tokenizer
from rolltap.train_config import TrainConfig
from rolltap_trainers.groups import Rollout, rollouts_of
from rolltap_trainers.metrics import Metrics, sampling_metrics
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.rows import rows_of, with_images
from rolltap_trainers.runs import TrainingRun
from rolltap_trainers.selection import Objective, Selection, weigh
from rolltap_trainers.sources.base import Batch
from rolltap_trainers.sources.draw_log import LoggedDraws, outcomes_of
from rolltap_trainers.sources.draws import Draw, Pick, Streak, with_passed_over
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
    # This is None in a run that learns from records, and samples only to validate.
    draws: LoggedDraws | None

    def __post_init__(self) -> None:
        # While this is off, no step starts early, so one with no stale token soon comes.
        self.runs_ahead = True
        self._objective = Objective.of(self.config)
        # Until some step has had rows, rollouts that never call the model mean that the set-up is wrong.
        self._has_worked = False
        self._start_id = self.run.id
        self._exclusions = Exclusions(self.config.driver.max_excluded)
        self._sampling: dict[int, asyncio.Task[tuple[Batch, dict[str, Streak]]]] = {}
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
        assert self.draws is not None
        config = self.config
        lead = config.sampling.max_staleness if self.runs_ahead else 0
        for coming_step in range(step, min(step + lead + 1, config.steps)):
            if coming_step not in self._sampling:
                draw = self.draws.of_step(coming_step)
                self._sampling[coming_step] = asyncio.create_task(self._sample(coming_step, draw))
        self._awaited_step = step
        self.reporter.phase("sampling", config.groups * config.group_size, self._ended[step])
        batch, outcomes = await self._sampling[step]
        del self._sampling[step], self._ended[step]
        await asyncio.to_thread(self.draws.record, step, outcomes)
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
        report = self._report(summaries, tasks)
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
            **{f"val_reward/{name}": part.mean_reward for name, part in report.sets.items()},
        }

    async def cancel(self) -> None:
        """Stop the rollouts of every step that is being sampled, and wait until they have ended."""
        for task in self._sampling.values():
            task.cancel()
        await asyncio.gather(*self._sampling.values(), return_exceptions=True)
        self._sampling.clear()
        self._ended.clear()

    async def _sample(self, step: int, draw: Draw) -> tuple[Batch, dict[str, Streak]]:
        """Return a step's batch, and how the group of each of its tasks came out."""
        config = self.config
        picks = draw.picks
        taken: list[Pick] = []
        oldest_version = step - config.sampling.max_staleness
        summaries: list[RolloutSummary] = []
        rollouts: list[Rollout] = []

        def note_progress(_: RolloutSummary) -> None:
            self._ended[step] += 1
            if step == self._awaited_step:
                self.reporter.advance()

        for _ in range(1 + config.sampling.refill):
            taken += picks
            tasks = [pick.task for pick in picks]
            attempts = self._attempts(tasks, config.group_size, "train", config.sampling.temperature, step)
            ended, rows = await self.runner.batch(attempts, note_progress)
            summaries += ended
            check_tokenizer(rows, config.model)
            rollouts += await asyncio.to_thread(rollouts_of, rows)
            weighed = await asyncio.to_thread(weigh, rollouts, self._objective, oldest_version=oldest_version)
            selection = Selection.of(weighed)
            sessions = {row.session_id for row in selection.rows}
            trained_tasks = {summary.task_id for summary in summaries if summary.session_id in sessions}
            if not (picks := draw.replacements(taken, trained_tasks)):
                break
        metrics = self._describe(taken, summaries) | sampling_metrics(rollouts, step)
        metrics["rows_cut"] = selection.cut
        if step == 0 and config.estimator != NO_ESTIMATOR:
            self._require_room(rollouts)
        self._has_worked |= bool(selection.rows)
        batch = Batch(await with_images(selection.rows, self.runner.gateway), metrics, selection.dropped)
        batch = await self.teacher.teach(batch) if self.teacher else batch
        return batch, outcomes_of(summaries, weighed, config.group_size)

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

    def _describe(self, picks: list[Pick], summaries: list[RolloutSummary]) -> Metrics:
        report = self._report(summaries, [pick.task for pick in picks])
        return {
            **_reward_metrics(picks, summaries, report),
            "reward_with_exclusions": report.mean_reward_with_exclusions if report.excluded else None,
            "sampled_tokens": report.sampled_tokens,
            "truncated_share": fmean(summary.status == "truncated" for summary in summaries),
            "malformed_share": report.malformed_share,
            **{f"{problem.status}/{problem.cause}": problem.count for problem in report.problems},
            **{f"unused_label/{label}": count for label, count in report.unused_labels.items()},
        }

    def _report(self, summaries: list[RolloutSummary], tasks: list[Task]) -> Report:
        """Summarise ended rollouts. Raise if they show a wrong set-up, or if too many are excluded."""
        report = summarize_rollouts(summaries, failure_reward=self.config.driver.failure_reward, tasks=tasks)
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


def _reward_metrics(picks: list[Pick], summaries: list[RolloutSummary], report: Report) -> Metrics:
    """Return the mean reward, overall and by set, as even draws would have given it."""
    scored = defaultdict(list)
    for summary in summaries:
        if summary.is_scored:
            scored[summary.task_id].append(summary.reward or 0.0)
    drawn = estimates.task_means(scored)
    rewards: dict[str, float] = {}
    sets: dict[str, MixedSet] = {}
    metrics: Metrics = {}
    for part, tasks in by_set([pick.task for pick in picks]).items():
        own = {task.id: drawn[task.id] for task in tasks if task.id in drawn}
        if own:
            own = with_passed_over([pick for pick in picks if pick.task.set == part], own)
            rewards |= own
        if own and part:
            sets |= dict.fromkeys(own, part)
            metrics[f"reward/{part.name}"] = estimates.overall(own, {})
    if len(rewards) > len(drawn):
        metrics |= {"drawn_reward": report.mean_reward, "passed_over": len(rewards) - len(drawn)}
    return {"reward": estimates.overall(rewards, sets) if rewards else None} | metrics
