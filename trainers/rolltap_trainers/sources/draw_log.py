"""Keeps what a run's draws depend on, so that a resumed run draws the tasks that it would have drawn."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from rolltap.errors import SetupError
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.tasks.task import Task
from rolltap.train_config import TrainConfig
from rolltap.utils.files import sync
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.rows import Row
from rolltap_trainers.runs import TrainingRun, writing_to
from rolltap_trainers.sources.draws import Draw, Draws, Streak, outcome_of
from rolltap_trainers.sources.evaluated import read_evaluations

_UNUSED_SHOWN = 3


class _Start(Struct, tag="start"):
    evaluations: list[str]
    streaks: dict[str, Streak]


class _Step(Struct, tag="step"):
    step: int
    outcomes: dict[str, Streak]


class LoggedDraws:
    """Draws a run's tasks. With --curriculum it logs each step's outcomes, which a resume replays."""

    def __init__(
        self, config: TrainConfig[Any], tasks: list[Task], run: TrainingRun, step: int, reporter: Reporter
    ) -> None:
        self._log = run.log("draws", _Start | _Step)
        self._is_curriculum = config.sampling.curriculum
        start, steps = _Start([], {}), [_Step(number, {}) for number in range(step)]
        if self._is_curriculum:
            start, steps = self._logged(step) or (_first_line(config, tasks, run, reporter), [])
            self._log.replace([start, *steps])
        source = config.sampling
        self._draws = Draws(
            tasks,
            config.groups,
            config.seed,
            refill=source.refill,
            lag=source.max_staleness,
            start=start.streaks,
        )
        for line in steps:
            self._draws.record(line.step, line.outcomes)

    def of_step(self, step: int) -> Draw:
        return self._draws.of_step(step)

    def record(self, step: int, outcomes: dict[str, Streak]) -> None:
        if self._is_curriculum:
            self._log.append(_Step(step, outcomes))
            # No checkpoint may outlast the lines of its steps, even in a power cut.
            with writing_to(self._log.path):
                sync(self._log.path)
        self._draws.record(step, outcomes if self._is_curriculum else {})

    def _logged(self, step: int) -> tuple[_Start, list[_Step]] | None:
        """Return the log's first line and those of the steps before this one, or None at the first start."""
        lines = self._log.read()
        if not (lines or step):
            return None
        steps = lines[1 : step + 1]
        numbers = [line.step for line in steps if isinstance(line, _Step)]
        if not (lines and isinstance(lines[0], _Start) and numbers == list(range(step))):
            raise SetupError(
                f"{self._log.path} lacks some of the first {step} steps, so the run would draw other tasks. "
                "Restore it, or start afresh with another --run-id."
            )
        return lines[0], steps


def outcomes_of(summaries: Sequence[RolloutSummary], rows: list[Row], group_size: int) -> dict[str, Streak]:
    """Return how each task's group came out. It is uniform only if no turn of any label has an advantage.

    `rows` are as `weigh` returns them, in which an excluded or stale rollout has been compared with none.
    """
    trained = {row.session_id for row in rows if not row.skip_reason}
    compared = trained | {row.session_id for row in rows if row.is_uniform}
    groups = defaultdict(list)
    for summary in summaries:
        if summary.session_id in compared:
            groups[summary.task_id].append(summary)
    outcomes = {}
    for name, group in groups.items():
        rewards = [summary.reward or 0.0 for summary in group]
        if any(summary.session_id in trained for summary in group):
            outcomes[name] = Streak()
        elif (outcome := outcome_of(rewards, True, group_size)) is not None:
            outcomes[name] = outcome
    return outcomes


def _first_line(config: TrainConfig[Any], tasks: list[Task], run: TrainingRun, reporter: Reporter) -> _Start:
    evaluated = read_evaluations(config, run, tasks)
    streaks, evaluations = evaluated.streaks, evaluated.used
    uniform = {name: streak for name, streak in streaks.items() if streak.groups}
    if evaluations:
        reporter.say(
            f"In {', '.join(evaluations)}, {len(uniform)} of {len(streaks)} training tasks had equal "
            "rewards. Those are drawn less often."
        )
    else:
        reporter.say(
            "No evaluation in the store shows which of these tasks teach, so the first pass draws them all."
        )
    for name, reason in list(evaluated.unused.items())[:_UNUSED_SHOWN]:
        reporter.say(f"{name} is not used: {reason}.")
    if (more := len(evaluated.unused) - _UNUSED_SHOWN) > 0:
        reporter.say(f"Earlier evaluations that are not used either: {more}.")
    return _Start(evaluations, uniform)
