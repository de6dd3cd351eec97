"""Records which of a run's rollouts began, ended and were stopped. A resume reads this log."""

import logging
from pathlib import Path

from msgspec import Struct

from rolltap.errors import SetupError
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.identity import Identity
from rolltap.store.runs import Run, new_run_id
from rolltap.utils.json_lines import JsonLines

logger = logging.getLogger("rolltap")


class Began(Struct, tag="began"):
    session_id: str
    task_id: str
    attempt: int
    # This is its training step. With --max-staleness, it begins before earlier steps have ended.
    step: int | None = None


class Ended(Struct, tag="ended"):
    rollout: RolloutSummary


class Stopped(Struct, tag="stopped"):
    session_id: str


class Stepped(Struct, tag="stepped"):
    """The weights now hold this many steps."""

    step: int


class Done(Struct, tag="done", omit_defaults=True):
    """Every attempt has been run."""

    # A training run's result has the weights of this step.
    result_step: int | None = None


Line = Identity | Began | Ended | Stopped | Stepped | Done


class RunLog:
    """Writes a run's log, and locks the run for this process until it is closed."""

    def __init__(self, run: Run, identity: Identity) -> None:
        self.run = run
        self._log = _log(run)
        self.path = self._log.path
        run.create()
        if not self._log.lock():
            raise SetupError(f"The run {run.id} is going on in another process. Choose another --run-id.")
        try:
            lines = self._checked_lines(identity)
        except SetupError:
            self.close()
            raise
        began = {line.session_id: line for line in lines if isinstance(line, Began)}
        ended = _latest(lines)
        self.earlier = list(ended.values())
        self.unended = [line for session_id, line in began.items() if session_id not in ended]
        self.unstopped = began.keys() - {line.session_id for line in lines if isinstance(line, Stopped)}

    def write(self, line: Line) -> None:
        self._log.append(line)

    def sessions_after(self, step: int) -> list[str]:
        """Return the sessions that the weights had not learned from when they last held this many steps."""
        lines = self._log.read()
        marks = [index for index, line in enumerate(lines) if line == Stepped(step)]
        if step and not marks:
            # Some stored runs have no `Stepped` lines.
            return []
        mark = marks[-1] if marks else 0
        return [
            line.session_id
            for index, line in enumerate(lines)
            if isinstance(line, Began) and (index > mark or (line.step or 0) >= step)
        ]

    def close(self) -> None:
        self._log.unlock()

    def _checked_lines(self, identity: Identity) -> list[Line]:
        lines = self._log.read()
        if not lines:
            self.write(identity)
        elif isinstance(lines[0], Identity):
            identity.require_same(lines[0], self.run.id)
        else:
            raise SetupError(f"{self.path} has lost its first line. Start afresh with another --run-id.")
        return lines


def logged_rollouts(run: Run) -> list[RolloutSummary]:
    """Return the rollouts that have ended in a run, which may still be going on."""
    return list(_latest(_log(run).read()).values())


def first_identity(run: Run) -> Identity | None:
    """Return the identity with which a run began, or None if it has not begun or recorded none."""
    first = _log(run).first()
    return first if isinstance(first, Identity) and first.parts else None


def latest_first(store: Path) -> list[tuple[Run, Identity]]:
    """Return the runs that have an identity, starting with the one whose log was written last."""
    runs = [(run, identity) for run in Run.all(store) if (identity := first_identity(run))]
    return sorted(runs, key=lambda pair: -_log(pair[0]).path.stat().st_mtime)


def result_step(run: Run) -> int | None:
    """Return the step whose weights a finished training run has output."""
    lines = _log(run).read(skip_damaged=True)
    return lines[-1].result_step if lines and isinstance(lines[-1], Done) else None


def run_to_start(store: Path, run_id: str | None, identity: Identity, kind: str) -> Run:
    """Return the run that is named, or else the interrupted one with this identity, or else a new one."""
    if run_id:
        run = Run.named(store, run_id)
        if (earlier := first_identity(run)) and earlier.is_training != identity.is_training:
            other = "a training run" if earlier.is_training else "an evaluation"
            raise SetupError(f"The run {run_id} is {other}. Choose another --run-id.")
        return run
    near_miss = None
    for run, earlier in latest_first(store) if identity.is_complete else ():
        if not earlier.is_complete:
            continue
        log = _log(run)
        changes = identity.changes_from(earlier)
        is_alike = run.id.startswith(kind) and "the tasks" not in changes and not near_miss
        if (changes and not is_alike) or not log.lock():
            continue
        log.unlock()
        is_done = isinstance(log.read(skip_damaged=True)[-1], Done)
        if not changes:
            return Run(store, new_run_id(kind)) if is_done else run
        near_miss = run.id, changes, is_done
    if near_miss and not near_miss[2]:
        logger.warning(
            "This is a new run. The interrupted %s differs in %s.", near_miss[0], ", ".join(near_miss[1])
        )
    return Run(store, new_run_id(kind))


def _log(run: Run) -> JsonLines[Line]:
    return run.log("rollouts", Line)


def _latest(lines: list[Line]) -> dict[str, RolloutSummary]:
    """Return each rollout's latest summary. One that is scored after its end has a second line."""
    return {line.rollout.session_id: line.rollout for line in lines if isinstance(line, Ended)}
