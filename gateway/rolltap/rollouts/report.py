"""Sums up a set of rollouts: mean reward, confidence interval, pass@k, pass^k and statuses."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import msgspec
from msgspec import Struct, structs

from rolltap.errors import SetupError
from rolltap.rewards.grading import graders_used
from rolltap.rollouts import estimates
from rolltap.rollouts.attempts import RolloutSummary, lowest_reward
from rolltap.sessions.records import MODEL_UNREACHABLE, NO_MODEL_CALL, SCORED, Reward
from rolltap.store.runs import Run
from rolltap.tasks.task import MixedSet, Task, TaskSet, by_set
from rolltap.utils.json import Json

SILENT_CAUSES = (NO_MODEL_CALL, MODEL_UNREACHABLE)


class Problem(Struct):
    status: str
    cause: str
    count: int
    example: str | None


class TaskResult(Struct):
    """A task's result holds the rollouts of all its attempts."""

    task_id: str
    task: Json
    # This is None if none of the task's rollouts was scored.
    mean_reward: float | None
    rollouts: list[RolloutSummary]
    # These are what the agent returned. None stands for a failure, or a result that is not plain JSON.
    outputs: list[object]
    # This names the task's set, in a run that has several.
    set: str | None = None


class Figures(Struct, kw_only=True):
    """These figures are reported for a whole run, and for each of its task sets."""

    tasks: int
    rollouts: int
    scored: int
    excluded: int = 0
    # This is the mean over tasks of each task's mean, so that exclusions do not weight the tasks.
    # Several sets count by their weights.
    mean_reward: float | None
    interval_95: tuple[float, float] | None
    pass_at_k: dict[int, float]
    # This is pass^k, the chance that all of k attempts pass.
    pass_hat_k: dict[int, float] = {}
    # An evaluation counts its tasks here, by the grader or evaluator that scores them.
    graders: dict[str, int] = {}


class SetReport(Figures, kw_only=True):
    """A set's report holds the figures of one of a run's several task sets."""

    weight: float


class Report(Figures, kw_only=True):
    """A report holds the figures of an evaluation."""

    sampled_tokens: int | None
    total_tokens: int | None
    problems: list[Problem]
    # A rollout is silent if its agent ran but never called the gateway.
    silent: int
    silent_reason: str | None
    # For each label, this counts the rollouts that gave it a reward and made no call under it.
    unused_labels: dict[str, int] = {}
    # This share of turns had a tool call that was cut short or unreadable. It is None without turns.
    malformed_share: float | None = None
    # This would be the mean reward if each excluded rollout had failed.
    mean_reward_with_exclusions: float | None = None
    # This many attempts were run a second time, because their first rollout was excluded.
    retried: int = 0
    # A run with several task sets has each one's figures here, by its name.
    sets: dict[str, SetReport] = {}
    # The rest are set for an evaluation, and not for a training step.
    run_id: str | None = None
    store: str | None = None
    model: str | None = None
    # The engine reports these two about the weights that it holds.
    engine_model: str | None = None
    engine_version: str | None = None
    run: Run | None = None
    # The results are in the tasks' order.
    results: list[TaskResult] = []

    def as_json(self) -> str:
        """Return the figures and each task's results, without the tasks' fields and the agents' outputs."""
        fields = structs.asdict(self)
        del fields["run"]
        fields["results"] = [
            {
                "task_id": result.task_id,
                "set": result.set,
                "mean_reward": result.mean_reward,
                "rollouts": list(map(structs.asdict, result.rollouts)),
            }
            for result in self.results
        ]
        return msgspec.json.encode({"run_id": self.run_id} | fields).decode()

    def __repr__(self) -> str:
        return f"Report(mean_reward={self.mean_reward}, scored={self.scored}, run_id={self.run_id!r})"


def task_results(tasks: list[Task], rollouts: list[RolloutSummary], outputs: Json) -> list[TaskResult]:
    """Sort rollouts by their tasks. `outputs` has what the agents returned, by session."""
    by_task: dict[str, list[RolloutSummary]] = defaultdict(list)
    for rollout in sorted(rollouts, key=lambda rollout: rollout.attempt):
        by_task[rollout.task_id].append(rollout)
    results = []
    for task in tasks:
        group = by_task[task.id]
        rewards = [rollout.reward or 0 for rollout in group if rollout.is_scored]
        returned = [outputs.get(rollout.session_id) for rollout in group]
        mean = fmean(rewards) if rewards else None
        set_name = task.set.name if task.set else None
        results.append(TaskResult(task.id, task.fields, mean, group, returned, set_name))
    return results


def count_graders(tasks: TaskSet, evaluators: Sequence[str], results: list[TaskResult]) -> dict[str, int]:
    """Count the tasks by what scores them. A task's own grader is not used if the agent gives the reward."""
    if evaluators:
        return {str(name): count for spec in evaluators for name, count in graders_used(tasks, spec).items()}
    rewarded = {
        result.task_id
        for result in results
        if any(isinstance(output, Mapping) and "reward" in output for output in result.outputs)
    }
    graded = [task for task in tasks.tasks if task.id not in rewarded]
    return graders_used(replace(tasks, tasks=graded), None)


def summarize_rollouts(
    rollouts: Sequence[RolloutSummary],
    pass_threshold: float = 1.0,
    failure_reward: float | None = None,
    tasks: Sequence[Task] = (),
) -> Report:
    """Return the rollouts' figures. If their `tasks` are of several sets, each counts by its weight."""
    sets = {task.id: task.set for task in tasks if task.set}
    by_task: dict[str, list[float]] = defaultdict(list)
    by_cause: dict[tuple[str, str], list[RolloutSummary]] = defaultdict(list)
    for rollout in rollouts:
        if rollout.is_scored and rollout.reward is not None:
            by_task[rollout.task_id].append(rollout.reward)
        if rollout.status != "completed":
            by_cause[rollout.status, rollout.cause or "max_tokens"].append(rollout)
    silent = [rollout for rollout in rollouts if rollout.turns == 0 and rollout.cause in SILENT_CAUSES]
    with_tokens = [rollout for rollout in rollouts if rollout.sampled_tokens is not None]
    turns = sum(rollout.turns or 0 for rollout in with_tokens)
    return Report(
        tasks=len({rollout.task_id for rollout in rollouts}),
        rollouts=len(rollouts),
        scored=sum(map(len, by_task.values())),
        mean_reward=estimates.overall(estimates.task_means(by_task), sets) if by_task else None,
        interval_95=estimates.interval_95(by_task, sets),
        pass_at_k=estimates.pass_at_k(by_task, pass_threshold, sets),
        pass_hat_k=estimates.pass_hat_k(by_task, pass_threshold, sets),
        sampled_tokens=sum(rollout.sampled_tokens or 0 for rollout in with_tokens) if with_tokens else None,
        total_tokens=sum(rollout.total_tokens or 0 for rollout in with_tokens) if with_tokens else None,
        problems=[Problem(*key, len(alike), alike[0].error) for key, alike in sorted(by_cause.items())],
        silent=len(silent),
        silent_reason=likely_reason(silent[0]) if silent else None,
        unused_labels=dict(Counter(label for rollout in rollouts for label in rollout.unused_labels)),
        malformed_share=sum(rollout.malformed_turns for rollout in with_tokens) / turns if turns else None,
        excluded=sum(rollout.status not in SCORED for rollout in rollouts),
        mean_reward_with_exclusions=_mean_with_exclusions(rollouts, failure_reward, sets),
        retried=sum(rollout.is_retry for rollout in rollouts),
        sets={part.name: _set_report(part, sets, rollouts, pass_threshold) for part in by_set(tasks) if part},
    )


def _set_report(
    part: MixedSet, sets: estimates.Sets, rollouts: Sequence[RolloutSummary], pass_threshold: float
) -> SetReport:
    own = [rollout for rollout in rollouts if sets[rollout.task_id] == part]
    figures = structs.asdict(summarize_rollouts(own, pass_threshold))
    return SetReport(weight=part.weight, **{name: figures[name] for name in Figures.__struct_fields__})


def without_rewards(report: Report) -> Report:
    """Return a report with no figures of rewards, for a run whose failures have no known worth."""
    blank: Json = {"mean_reward": None, "interval_95": None, "pass_at_k": {}, "pass_hat_k": {}}
    return structs.replace(
        report,
        mean_reward_with_exclusions=None,
        sets={name: structs.replace(part, **blank) for name, part in report.sets.items()},
        results=[structs.replace(result, mean_reward=None) for result in report.results],
        **blank,
    )


def require_calls(report: Report) -> None:
    """Fail if the agents never called the gateway: their rewards were then earned with another model."""
    if report.silent and not report.scored:
        raise SetupError(f"No rollout called the gateway. {report.silent_reason}")


def likely_reason(rollout: RolloutSummary) -> str:
    """Return the likely reason why an agent never called the gateway."""
    if rollout.cause == MODEL_UNREACHABLE:
        return "The agent may be unable to reach the gateway: check --advertise-url, --host and any firewall."
    if rollout.error is not None:
        return "The agent failed before it got a reply from the gateway."
    return (
        "The agent probably uses a model client of its own: give it `base_url` and `api_key` from its "
        "config, or have it take only the task and leave its client's address unset. Check any --policy-name."
    )


def _mean_with_exclusions(
    rollouts: Sequence[RolloutSummary], failure_reward: float | None, sets: estimates.Sets
) -> float | None:
    groups: dict[str, list[RolloutSummary]] = defaultdict(list)
    for rollout in rollouts:
        if rollout.is_scored or rollout.status not in SCORED:
            groups[rollout.task_id].append(rollout)
    overall = lowest_reward(rollouts) or Reward(0.0)
    means = {}
    for task_id, group in groups.items():
        penalty = (lowest_reward(group) or overall).reward if failure_reward is None else failure_reward
        means[task_id] = fmean((rollout.reward if rollout.is_scored else penalty) or 0 for rollout in group)
    return estimates.overall(means, sets) if means else None
