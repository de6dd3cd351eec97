"""The training loop of the backends that Rolltap drives itself: sample, select, update, validate, save."""

import time
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from rolltap.engines.base import Engine
from rolltap.rollouts.attempts import in_groups
from rolltap.rollouts.ledger import Done
from rolltap.rollouts.report import summarize_rollouts
from rolltap.tasks.task import Task
from rolltap_trainers.bridge import ON_POLICY, Bridge
from rolltap_trainers.metrics import Metrics, Reporter
from rolltap_trainers.plan import Plan
from rolltap_trainers.rows import Row, with_images
from rolltap_trainers.runs import Run
from rolltap_trainers.selection import select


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


async def train(plan: Plan, learner: Learner, backend: str) -> None:
    async with AsyncExitStack() as stack:
        run = stack.enter_context(closing(Run(plan, backend)))
        run.claim_output()
        checkpoint, first = run.latest_checkpoint()
        await learner.begin(checkpoint, first)
        every_task = replace(plan.tasks, tasks=plan.tasks.tasks + plan.val_tasks.tasks)
        bridge = await Bridge.start(plan.rollouts, plan.model, learner.engine, every_task, run.ledger)
        await stack.enter_async_context(aclosing(bridge))
        await bridge.driver.recover()
        reporter = stack.enter_context(closing(Reporter(plan, run, first)))

        if first == 0 and plan.val_tasks.tasks:
            reporter.record(0, await _validate(plan, bridge, reporter, run, 0))
        for step in range(first, plan.steps):
            metrics, done = await _step(plan, bridge, learner, reporter, run, step), step + 1
            if plan.val_tasks.tasks and (done % plan.val_every == 0 or done == plan.steps):
                metrics |= await _validate(plan, bridge, reporter, run, done)
            reporter.record(done, metrics)
            if done % plan.save_every == 0 or done == plan.steps:
                with run.new_checkpoint(done) as folder:
                    await learner.save(folder)

        reporter.say(f"Trained model: {await learner.export(run.output)}")
        run.ledger.write(Done())


async def _step(
    plan: Plan, bridge: Bridge, learner: Learner, reporter: Reporter, run: Run, step: int
) -> Metrics:
    began = time.monotonic()
    sampling = ON_POLICY | {"temperature": plan.temperature, "max_tokens": plan.max_tokens}
    attempts = in_groups(_tasks_of(plan, step), plan.group_size, run.start_id, "train", sampling, step)
    rollouts, table = await bridge.batch(attempts, reporter.counter("sampling", len(attempts)))
    selection = select(
        table,
        plan.estimator,
        model=plan.model,
        by_label=plan.by_label,
        keep_uniform=plan.keep_uniform,
        skip_labels=plan.rollouts.skip_labels,
        oldest_version=step,
        max_length=plan.rollouts.max_length,
    )
    reporter.counter("learning", None)
    report = summarize_rollouts(rollouts)
    metrics: Metrics = {
        "reward": report.mean_reward,
        "rows": len(selection.rows),
        "rows_cut": selection.cut,
        "sampled_tokens": report.sampled_tokens,
        **{f"dropped/{reason}": count for reason, count in selection.dropped.items()},
        **{f"{problem.status}/{problem.cause}": problem.count for problem in report.problems},
        **await learner.update(await with_images(selection.rows, bridge.gateway), step),
    }
    if not selection.rows:
        metrics["skipped"] = ", ".join(
            f"{reason} ({count})" for reason, count in selection.dropped.most_common()
        )
    return metrics | {"seconds": time.monotonic() - began}


async def _validate(plan: Plan, bridge: Bridge, reporter: Reporter, run: Run, step: int) -> Metrics:
    sampling = ON_POLICY | {"temperature": plan.val_temperature, "max_tokens": plan.max_tokens}
    attempts = in_groups(plan.val_tasks.tasks, 1, run.start_id, "validation", sampling, step)
    report = summarize_rollouts(
        await bridge.driver.run(attempts, reporter.counter("validating", len(attempts)))
    )
    return {"val_reward": report.mean_reward, "val_scored": report.scored}


def _tasks_of(plan: Plan, step: int) -> list[Task]:
    """A step's tasks follow from the seed alone, so a resumed run goes on as it would have."""
    tasks = plan.tasks.tasks
    epoch, turn = divmod(step, max(len(tasks) // plan.groups, 1))
    order = np.random.default_rng([plan.seed, epoch]).permutation(len(tasks))
    return [tasks[index] for index in order[turn * plan.groups : (turn + 1) * plan.groups]]
