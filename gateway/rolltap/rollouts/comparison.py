"""Compares two runs by the mean of each task's difference in reward, and its interval."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from itertools import chain
from pathlib import Path
from statistics import fmean
from types import MappingProxyType
from typing import NamedTuple

from msgspec import Struct

from rolltap.errors import SetupError
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.estimates import Sets, bootstrap_interval, overall
from rolltap.rollouts.results import Saved
from rolltap.rollouts.run_log import logged_rollouts, result_step
from rolltap.rollouts.stored_sessions import StoredSessions
from rolltap.sessions.ids import id_in_mix
from rolltap.sessions.records import SCORED, SessionSummary
from rolltap.store.catalog import Catalog
from rolltap.store.runs import Run
from rolltap.tasks.mixing import sets_by_id
from rolltap.utils.json import Json


class TaskRewards(NamedTuple):
    settled: list[float]
    # Without --failure-reward, these rewards of failures depend on the rollouts beside them.
    floating: list[float]


class RunRewards(NamedTuple):
    # Each mapping is by the task's ID.
    means: dict[str, float]
    # These are the tasks' fields, if the run saved them.
    tasks: dict[str, Json]
    # This is empty unless the run has several sets.
    sets: Sets = MappingProxyType({})
    # This names the tasks, in a run that has one set.
    name: str = ""
    # The means are taken over these rewards.
    rewards: Mapping[str, TaskRewards] = MappingProxyType({})

    def beside(self, other: "RunRewards") -> "RunRewards":
        """Return the means with no failure above a negative reward that the other run has for its task."""
        means = dict(self.means)
        for task_id in self.rewards.keys() & other.rewards.keys():
            settled, floating = self.rewards[task_id]
            if (lowest := min(chain(*other.rewards[task_id]))) < 0:
                means[task_id] = fmean([*settled, *(min(reward, lowest) for reward in floating)])
        return self._replace(means=means)

    def as_set_of(self, other: "RunRewards") -> "RunRewards":
        """Return the rewards of a single set under the IDs that its tasks have in a run with several."""
        if self.sets or not other.sets:
            return self
        # A training run does not record the name of its --val-tasks, so the tasks themselves must tell.
        names = sorted({part.name for part in other.sets.values()}, key=lambda name: name != self.name)
        matches = [
            name for name in names if any(id_in_mix(name, task_id) in other.means for task_id in self.means)
        ]
        if not matches:
            return self
        return RunRewards(
            {id_in_mix(matches[0], task_id): mean for task_id, mean in self.means.items()},
            {id_in_mix(matches[0], task_id): fields for task_id, fields in self.tasks.items()},
            rewards={id_in_mix(matches[0], task_id): rewards for task_id, rewards in self.rewards.items()},
        )


class Change(Struct):
    task_id: str
    a: float
    b: float


class Comparison(Struct):
    """A comparison pairs two runs by the tasks that both scored."""

    tasks: int
    mean_a: float
    mean_b: float
    # This is B's mean minus A's.
    difference: float
    interval_95: tuple[float, float] | None
    # These tasks' rewards changed. The largest fall comes first.
    changed: list[Change]
    only_in_a: int
    only_in_b: int
    # Runs with several task sets have each one's comparison here. The figures above weigh those.
    sets: dict[str, "Comparison"] = {}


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
    config = run.config
    by_task: dict[str, TaskRewards] = defaultdict(lambda: TaskRewards([], []))
    # With --gateway, the rows are in that gateway's store.
    for task_id, outcome in outcomes or [(rollout.task_id, rollout) for rollout in logged_rollouts(run)]:
        if task_id is not None and outcome.status in SCORED and outcome.reward is not None:
            settled, floating = by_task[task_id]
            is_floating = outcome.status == "failed" and config.get("failure_reward") is None
            (floating if is_floating else settled).append(outcome.reward)
    if not by_task and run.folder.is_dir():
        raise SetupError(f"The run {run_id} has no scored tasks. Evaluate its model, and compare that.")
    if not by_task:
        names = ", ".join(other.id for other in Run.all(Path(journal or store))) or "none"
        raise SetupError(f"{store} has no scored tasks of a run {run_id!r}. Its runs are: {names}.")
    splits = {session.names["split"] for session in sessions}
    tasks = {
        name: fields for (split, name), fields in Saved.of(run).tasks.items() if split in splits or not splits
    }
    sets = sets_by_id(by_task, config.get("val_sets") or config.get("sets") or {})
    means = {name: fmean(chain(*values)) for name, values in by_task.items()}
    return RunRewards(means, tasks, sets, config.get("tasks") or "", dict(by_task))


def compare_runs(a: RunRewards, b: RunRewards) -> Comparison:
    a, b = a.as_set_of(b), b.as_set_of(a)
    a, b = a.beside(b), b.beside(a)
    shared = sorted(a.means.keys() & b.means.keys())
    if not shared:
        raise SetupError("The runs have no scored task in common. Evaluate both on the same tasks.")
    for name in shared:
        if name in a.tasks and name in b.tasks and _as_asked(a.tasks[name]) != _as_asked(b.tasks[name]):
            raise SetupError(
                f"The task {name!r} is not the same in both runs. Evaluate both on the same tasks."
            )
    # Both runs are weighed alike, by A's weights, so that a change of weights is not taken for a gain.
    sets = {**b.sets, **a.sets}
    comparison = _paired(a.means, b.means, sets)
    for set_name in dict.fromkeys(sets[name].name for name in shared if name in sets):
        in_a, in_b = (
            {name: mean for name, mean in run.means.items() if name in sets and sets[name].name == set_name}
            for run in (a, b)
        )
        comparison.sets[set_name] = _paired(in_a, in_b, {})
    return comparison


def _paired(a: dict[str, float], b: dict[str, float], sets: Sets) -> Comparison:
    pairs = [Change(name, a[name], b[name]) for name in sorted(a.keys() & b.keys())]
    differences = {pair.task_id: pair.b - pair.a for pair in pairs}
    return Comparison(
        tasks=len(pairs),
        mean_a=overall({pair.task_id: pair.a for pair in pairs}, sets),
        mean_b=overall({pair.task_id: pair.b for pair in pairs}, sets),
        difference=overall(differences, sets),
        interval_95=bootstrap_interval(differences, sets),
        changed=sorted((pair for pair in pairs if pair.a != pair.b), key=lambda pair: pair.b - pair.a),
        only_in_a=len(a) - len(pairs),
        only_in_b=len(b) - len(pairs),
    )


def _as_asked(task: Json) -> Json:
    """Return a task without the grader's name, which a run with several sets adds."""
    return {name: value for name, value in task.items() if name != "grader"}
