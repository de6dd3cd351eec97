"""Compares two runs by the mean of each task's difference in reward, and its interval."""

from collections import defaultdict
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from rolltap.errors import SetupError
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.estimates import bootstrap_interval
from rolltap.rollouts.results import Saved
from rolltap.rollouts.run_log import logged_rollouts, result_step
from rolltap.rollouts.stored_sessions import StoredSessions
from rolltap.sessions.records import SCORED, SessionSummary
from rolltap.store.catalog import Catalog
from rolltap.store.runs import Run
from rolltap.utils.json import Json


class RunRewards(NamedTuple):
    # Each task's mean reward.
    means: dict[str, float]
    # Each task's fields, where the run saved them.
    tasks: dict[str, Json]


class Change(Struct):
    task_id: str
    a: float
    b: float


class Comparison(Struct):
    """A comparison pairs two runs by the tasks that both scored."""

    tasks: int
    mean_a: float
    mean_b: float
    # B's mean minus A's.
    difference: float
    interval_95: tuple[float, float] | None
    # The tasks whose reward changed, the largest fall first.
    changed: list[Change]
    only_in_a: int
    only_in_b: int


def run_rewards(store: str, journal: str | None, run_id: str) -> RunRewards:
    """Return a run's latest rewards. A training run stands for its result's validation, or its last."""
    run = Run(Path(journal or store), run_id)
    sessions = []
    if Catalog(store).exists():
        with closing(StoredSessions(store, journal, [run_id])) as stored:
            sessions = stored.all()
    if validations := [session for session in sessions if session.names["split"] == "validation"]:
        steps = {session.receipt.step or 0 for session in validations}
        step = result if (result := result_step(run)) in steps else max(steps)
        sessions = [session for session in validations if (session.receipt.step or 0) == step]
    elif any(session.receipt.step is not None for session in sessions):
        raise SetupError(
            f"{run_id} is a training run with no validation. Evaluate its model, and compare that."
        )
    outcomes: list[tuple[str | None, SessionSummary | RolloutSummary]] = [
        # Ratings stand for a rollout only if it has no reward.
        (
            session.names["task_id"],
            session.rewarded.summary if session.summary.reward is None else session.summary,
        )
        for session in sessions
    ]
    by_task = defaultdict(list)
    # With --gateway, the rows are in that gateway's store.
    for task_id, outcome in outcomes or [(rollout.task_id, rollout) for rollout in logged_rollouts(run)]:
        if task_id is not None and outcome.status in SCORED and outcome.reward is not None:
            by_task[task_id].append(outcome.reward)
    if not by_task and run.folder.is_dir():
        raise SetupError(f"The run {run_id} has no scored tasks. Evaluate its model, and compare that.")
    if not by_task:
        names = ", ".join(other.id for other in Run.all(Path(journal or store))) or "none"
        raise SetupError(f"{store} has no scored tasks of a run {run_id!r}. Its runs are: {names}.")
    splits = {session.names["split"] for session in sessions}
    tasks = {
        name: fields for (split, name), fields in Saved.of(run).tasks.items() if split in splits or not splits
    }
    return RunRewards({name: fmean(values) for name, values in by_task.items()}, tasks)


def compare_runs(a: RunRewards, b: RunRewards) -> Comparison:
    shared = sorted(a.means.keys() & b.means.keys())
    if not shared:
        raise SetupError("The runs have no scored task in common. Evaluate both on the same tasks.")
    for name in shared:
        if name in a.tasks and name in b.tasks and a.tasks[name] != b.tasks[name]:
            raise SetupError(
                f"The task {name!r} is not the same in both runs. Evaluate both on the same tasks."
            )
    pairs = [Change(name, a.means[name], b.means[name]) for name in shared]
    differences = np.array([pair.b - pair.a for pair in pairs])
    return Comparison(
        tasks=len(shared),
        mean_a=fmean(pair.a for pair in pairs),
        mean_b=fmean(pair.b for pair in pairs),
        difference=float(differences.mean()),
        interval_95=bootstrap_interval(dict(zip(shared, differences, strict=True)), {}),
        changed=sorted((pair for pair in pairs if pair.a != pair.b), key=lambda pair: pair.b - pair.a),
        only_in_a=len(a.means) - len(shared),
        only_in_b=len(b.means) - len(shared),
    )
