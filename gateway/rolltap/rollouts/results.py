"""Keeps a run's tasks and what its agents returned, so that its rollouts can be scored again."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec import Struct

from rolltap.store.runs import Run
from rolltap.tasks.task import Task
from rolltap.utils.json import Json
from rolltap.utils.json_lines import JsonLines

_MAX_CHARACTERS = 1 << 24


class _Task(Struct, tag="task"):
    id: str
    split: str
    fields: Json


class _Result(Struct, tag="result"):
    session_id: str
    result: object


class _Lost(Struct, tag="lost"):
    """This stands for a result that was too large to keep, or had a value such as NaN."""

    session_id: str


def _log(run: Run) -> JsonLines[_Task | _Result | _Lost]:
    return run.log("results", _Task | _Result | _Lost)


class ResultLog:
    def __init__(self, run: Run) -> None:
        self._log = _log(run)
        self._tasks: set[tuple[str, str]] = set()

    def save(
        self, session_id: str, task: Task, split: str, result: object, redact: Callable[[str], str]
    ) -> None:
        """Keep a result, unless it is huge or JSON would not give it back as it is."""
        if (split, task.id) not in self._tasks:
            self._log.append(_Task(task.id, split, task.fields))
            self._tasks.add((split, task.id))
        # The agent's code chooses a result's types, but the policy can choose its size and its values.
        try:
            if text := _exact_json(result):
                # Only the result is redacted, since a session's ID may be its key.
                self._log.append(_Result(session_id, msgspec.Raw(redact(text))))
        except TypeError:
            pass
        except (ValueError, OverflowError, RecursionError):
            self._log.append(_Lost(session_id))


def _exact_json(result: object) -> str | None:
    """Return a result as JSON, or None if that would change its types. Raises ValueError if it is lost."""
    text = msgspec.json.encode(result, enc_hook=_plain).decode()
    if len(text) > _MAX_CHARACTERS:
        raise ValueError("The result is too large.")
    if msgspec.json.decode(text) == result:
        return text
    # This raises for NaN, which msgspec has written as null.
    json.dumps(result, allow_nan=False, skipkeys=True, default=_plain)
    return None


def _plain(value: object) -> object:
    """Convert numpy's numbers to Python's."""
    if hasattr(value, "item"):
        return value.item()
    raise TypeError


@dataclass
class Saved:
    # The tasks' fields, by split and ID.
    tasks: dict[tuple[str, str], Json] = field(default_factory=dict)
    # The agents' results, by session ID.
    results: dict[str, object] = field(default_factory=dict)
    # These sessions' results could not be kept, and no reply can stand for them.
    lost: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, run: Run) -> "Saved":
        self = cls()
        # Release 0.1 left torn lines in place. They belong to no rollout that has ended.
        for line in _log(run).read(skip_damaged=True):
            if isinstance(line, _Task):
                self.tasks[line.split, line.id] = line.fields
            elif isinstance(line, _Lost):
                self.lost.add(line.session_id)
            else:
                self.results[line.session_id] = line.result
        return self
