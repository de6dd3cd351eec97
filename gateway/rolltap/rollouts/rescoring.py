"""Gives a store's rollouts new rewards, without running their agents. `rolltap score` runs on it."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import structs

from rolltap.config import ScoreConfig
from rolltap.errors import InvalidReward, SetupError
from rolltap.rewards.code import command_runner
from rolltap.rewards.evaluators import choose_evaluators
from rolltap.rewards.grading import runs_code, sandboxes_for
from rolltap.rollouts import estimates
from rolltap.rollouts.attempts import RolloutSummary, lowest_reward
from rolltap.rollouts.late_scoring import LateScoring, never_worked
from rolltap.rollouts.scoring import Scoring
from rolltap.rollouts.stored_sessions import StoredSession, StoredSessions
from rolltap.sessions.records import SCORED, UNTRAINED_LABELS
from rolltap.sessions.rewards import REASON
from rolltap.sessions.session import awaits_reward
from rolltap.store.rows import group_key
from rolltap.store.runs import Run
from rolltap.tasks.environments import environment_of
from rolltap.tasks.fitting import GRADERS
from rolltap.tasks.mixing import load_sets, sets_by_id
from rolltap.tasks.task import MixedSet, Task, TaskSet
from rolltap.utils.json import Json
from rolltap.utils.weights import unweighted

_MAX_CONSECUTIVE_OUTAGES = 10
_RUNS_SHOWN = 10
_LOST = "Its result was not kept, since it was too large or held a value that JSON lacks, such as NaN."


@dataclass
class Rescored:
    # This has each scored rollout's old and new reward.
    rewards: dict[str, tuple[float | None, float]] = field(default_factory=dict)
    # This is None if every rollout has failed, and nothing says what a failure is worth.
    mean_reward: float | None = None
    # In that mean, several sets count by their weights.
    is_weighted: bool = False
    # This many rollouts had no saved result, and were scored by their last reply.
    by_last_reply: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    # This many broke the evaluator, and so have failed.
    failed: int = 0
    # This many keep their old reward, because the evaluator was down.
    unavailable: int = 0
    last_error: str = ""


class _ScoredGroup(NamedTuple):
    sessions: list[StoredSession]
    rollouts: list[RolloutSummary]

    def as_stored(self) -> list[RolloutSummary]:
        """Return the rollouts, each with its old reward if the evaluator was down for it."""
        return [
            session.rollout() if _met_outage(rollout) else rollout
            for session, rollout in zip(self.sessions, self.rollouts, strict=True)
        ]


class Rescoring:
    def __init__(self, store: str, config: ScoreConfig) -> None:
        self._store = store
        self._config = config
        self._tasks_from_flag = cache(self._load_tasks)
        self._settings_of = cache(self._load_settings)
        self._outage_streak = 0
        self.counts = Rescored()

    async def run(self, on_progress: Callable[[int, int], None]) -> None:
        """Score the store. `on_progress` is told how many groups are done, and how many there are."""
        config = self._config
        async with AsyncExitStack() as stack:
            sessions = stack.enter_context(
                closing(StoredSessions(self._store, config.journal, config.run_id))
            )
            self.counts.left_out += Counter({"in shards that another tool rewrote": sessions.unreadable})
            groups = self._groups(sessions)
            self._require_choice([session for group in groups for session in group if self._is_due(session)])
            tasks = self._task_set(groups)
            names = unweighted(config.evaluator)
            sandboxes = sandboxes_for(tasks, names, config.sandbox) if runs_code(tasks, names) else None
            run_command = command_runner(await stack.enter_async_context(sandboxes)) if sandboxes else None
            evaluator = choose_evaluators(tasks, config.evaluator, run_command, config.judge)
            scoring = Scoring(
                evaluator,
                True,
                failure_reward=config.failure_reward,
                timeout=config.timeout,
                trusts_reports=self._are_built_in_episodes(groups),
            )
            late = LateScoring(sessions, scoring)
            waiting = iter(groups)
            scored: list[_ScoredGroup] = []

            async def work() -> None:
                for group in waiting:
                    scored.append(_ScoredGroup(group, await self._score(late, group, scoring.by_group)))
                    on_progress(len(scored), len(groups))

            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(config.concurrency):
                        workers.create_task(work())
                await self._penalise(late, scored, has_worked=bool(sessions.changes))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            finally:
                self.counts.rewards = sessions.changes
                if not self._has_only_unknown_rewards(scored):
                    self._take_mean(sessions)

    def _has_only_unknown_rewards(self, groups: list[_ScoredGroup]) -> bool:
        """Say whether there are only failures, whose 0 might beat every honest attempt, as `eval` does."""
        config = self._config
        settings = (self._settings_of(group.sessions[0].names["run_id"]) for group in groups)
        return (
            bool(groups)
            and lowest_reward(rollout for group in groups for rollout in group.as_stored()) is None
            and config.failure_reward is None
            and any(run.get("failure_reward") is None for run in settings)
            and not set(unweighted(config.evaluator)) <= set(GRADERS)
        )

    def _take_mean(self, sessions: StoredSessions) -> None:
        """Work out the new mean. Within a run's split, several sets count by their weights, as in `eval`."""
        splits: dict[object, list[StoredSession]] = defaultdict(list)
        for session in sessions.all():
            if session.summary.session_id in sessions.changes:
                splits[session.names["run_id"], session.names["split"]].append(session)
        total = 0.0
        for split in splits.values():
            by_task: dict[str, list[float]] = defaultdict(list)
            for session in split:
                by_task[session.names["task_id"] or ""].append(session.summary.reward or 0.0)
            sets = sets_by_id(by_task, self._weights_of(split[0]))
            if len(sets) == len(by_task):
                total += len(split) * estimates.overall(estimates.task_means(by_task), sets)
                self.counts.is_weighted |= len(set(sets.values())) > 1
            else:
                total += sum(reward for rewards in by_task.values() for reward in rewards)
        self.counts.mean_reward = total / len(sessions.changes) if sessions.changes else None

    def _are_built_in_episodes(self, groups: list[list[StoredSession]]) -> bool:
        """Say whether these runs had environments, and only the built-in agent reported their rewards."""
        firsts = [group[0] for group in groups]
        runs = [self._settings_of(session.names["run_id"]) for session in firsts]
        if not all(run and not (run.get("agent") or run.get("agent_command")) for run in runs):
            return False
        saved = {session.names["run_id"]: session.saved for session in firsts}
        return any(environment_of(task) for run in saved.values() for task in run.tasks.values())

    def _groups(self, sessions: StoredSessions) -> list[list[StoredSession]]:
        groups: dict[object, list[StoredSession]] = defaultdict(list)
        for session in sessions.all():
            if reason := _skip_reason(session):
                self.counts.left_out[reason] += 1
            else:
                groups[group_key(session.names)].append(session)
        wanted = []
        for group in groups.values():
            if any(map(self._is_due, group)):
                wanted.append(group)
            else:
                self.counts.left_out["scored already"] += len(group)
        return wanted

    def _is_due(self, session: StoredSession) -> bool:
        summary = session.summary
        is_scored = summary.status in SCORED and (summary.reward is not None or session.is_rated)
        return not (self._config.unscored and is_scored)

    def _require_choice(self, sessions: list[StoredSession]) -> None:
        """Refuse to score several runs, or conversations that users have rated, unless that was asked for."""
        if self._config.run_id or self._config.all_runs:
            return
        runs = Counter(session.names["run_id"] for session in sessions)
        conversations = [session for session in sessions if session.names["run_id"] is None]
        rewarded = sum(session.summary.reward is not None for session in conversations)
        rated = sum(session.is_rated for session in conversations)
        if len(runs) > 1 or rewarded or rated:
            more = ", and more" if len(runs) > _RUNS_SHOWN else ""
            shown = [f"{name or 'no run'} ({count})" for name, count in runs.most_common(_RUNS_SHOWN)]
            ratings = f", and replace the ratings of {rewarded} conversations" if rewarded else ""
            ratings += f", and add a reward to the rated replies of {rated} conversations" if rated else ""
            raise SetupError(
                f"This would score the rollouts of {', '.join(shown)}{more}{ratings}. "
                "Nothing was changed. Choose with --run-id, or pass --all."
            )

    async def _score(
        self, late: LateScoring, group: list[StoredSession], by_group: bool
    ) -> list[RolloutSummary]:
        rollouts = []
        for session in group:
            rollout = session.rollout()
            if by_group or self._is_due(session):
                rollout = structs.replace(rollout, reward=None)
                if session.can_be_scored:
                    late.results[rollout.session_id] = session.result()
                    self.counts.by_last_reply += not session.has_result
                elif session.has_lost_result and rollout.status != "failed":
                    # The policy can bring this about, so keeping the old reward could beat a wrong answer.
                    rollout = structs.replace(
                        rollout, status="excluded", cause=InvalidReward.code, error=_LOST
                    )
            else:
                self.counts.left_out["scored already"] += 1
            rollouts.append(rollout)
        if by_group:
            rollouts = await late.score(self._task(group[0]), rollouts)
        else:
            # An app's sessions can be of one group, and each have a task of its own.
            pairs = zip(group, rollouts, strict=True)
            rollouts = [(await late.score(self._task(session), [rollout]))[0] for session, rollout in pairs]
        self._note_outages(rollouts)
        return rollouts

    def _note_outages(self, group: list[RolloutSummary]) -> None:
        down = [rollout for rollout in group if _met_outage(rollout)]
        self.counts.unavailable += len(down)
        self._outage_streak = self._outage_streak + 1 if down else 0
        if down:
            self.counts.last_error = down[-1].error or ""
        if self._outage_streak >= max(_MAX_CONSECUTIVE_OUTAGES, self._config.concurrency):
            raise SetupError(f"{self._outage_streak} evaluations in a row failed: {self.counts.last_error}")

    async def _penalise(self, late: LateScoring, groups: list[_ScoredGroup], *, has_worked: bool) -> None:
        """Give the failures their rewards. Nothing is written unless the evaluator has given some reward."""
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        broken = [rollout for rollout in rollouts if rollout.broke_scoring]
        if broken and not has_worked:
            raise never_worked(broken[0])
        if self.counts.unavailable and not has_worked:
            return
        self.counts.failed = len(broken)
        if broken and not self.counts.last_error:
            self.counts.last_error = broken[0].error or ""
        lowest = lowest_reward(rollout for group in groups for rollout in group.as_stored())
        for group in groups:
            run_default = self._settings_of(group.sessions[0].names["run_id"]).get("failure_reward")
            await late.penalise(group.rollouts, lowest_reward(group.as_stored()) or lowest, run_default)

    def _load_settings(self, run_id: str | None) -> Json:
        folder = Path(self._config.journal or self._store)
        return Run(folder, run_id).config if run_id else {}

    def _weights_of(self, session: StoredSession) -> dict[str, float]:
        settings = self._settings_of(session.names["run_id"])
        trained, held_out = dict(settings.get("sets") or {}), dict(settings.get("val_sets") or {})
        return held_out | trained if session.names["split"] == "train" else trained | held_out

    def _set_of(self, session: StoredSession) -> MixedSet | None:
        task_id = session.names["task_id"] or ""
        return sets_by_id([task_id], self._weights_of(session)).get(task_id)

    def _task_set(self, groups: list[list[StoredSession]]) -> TaskSet:
        """Return the tasks to be scored, so that they are checked against the evaluator before any write."""
        tasks = {}
        for session in (session for group in groups for session in group):
            if self._is_due(session) and session.can_be_scored:
                fields, session_id = self._task(session), session.summary.session_id
                # The attempts at a task share one dict.
                tasks[id(fields)] = Task(
                    session_id, fields, f"The session {session_id}", set=self._set_of(session)
                )
        return TaskSet("", "", list(tasks.values()), None)

    def _task(self, session: StoredSession) -> Json:
        """Return a session's task: as its run saved it, or from --tasks, or else its metadata."""
        task_id = session.names["task_id"]
        if (fields := session.saved.tasks.get((session.names["split"], task_id))) is not None:
            return fields
        if not self._config.tasks or task_id is None:
            metadata = msgspec.json.decode(session.rows["metadata"][0].as_py())
            return {
                name: value for name, value in metadata.items() if name not in (REASON, "metrics", "error")
            }
        tasks = self._tasks_from_flag(session.names["split"] == "test")
        if task_id not in tasks:
            names = " ".join(self._config.tasks)
            raise SetupError(f"{names} has no task {task_id!r}. Choose its rollouts with --run-id.")
        return tasks[task_id]

    def _load_tasks(self, is_test: bool) -> dict[str, Json]:
        tasks = load_sets(self._config.tasks, split="test" if is_test else "train").tasks
        return {task.id: task.fields for task in tasks}


def _met_outage(rollout: RolloutSummary) -> bool:
    return rollout.status not in SCORED and not rollout.broke_scoring


def _skip_reason(session: StoredSession) -> str | None:
    summary = session.summary
    if not (summary.status in SCORED or awaits_reward(summary.status, summary.cause)):
        return "excluded"
    if UNTRAINED_LABELS.issuperset(session.rows["label"].to_pylist()):
        return "with no call of the policy's"
    # A rollout that failed keeps no result, and still needs a reward that is no higher than its group's.
    has_verdict = session.can_be_scored or session.has_lost_result or summary.status == "failed"
    return None if has_verdict else "without a reply"
