"""The driver's input, an attempt at a task, and its output, a rollout."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec import Struct

from rolltap.sessions.records import SCORED, Status
from rolltap.tasks.task import Task
from rolltap.utils.json import Json


@dataclass(frozen=True)
class Attempt:
    task: Task
    run_id: str
    group_id: str
    index: int = 0
    split: str = "train"
    step: int | None = None
    # Overrides what the agent asks for.
    sampling: Json | None = None


class Rollout(Struct, frozen=True, omit_defaults=True):
    session_id: str
    task_id: str
    attempt: int
    status: Status
    reward: float | None = None
    cause: str | None = None
    # What went wrong, in words.
    error: str | None = None
    # These are None with a provider, whose calls Rolltap does not see.
    turns: int | None = None
    sampled_tokens: int | None = None
    total_tokens: int | None = None
    seconds: float = 0
    # The labels that it gave a reward and never used.
    unused_labels: tuple[str, ...] = ()
    # Those of its turns with a tool call that was cut short or could not be parsed.
    malformed_turns: int = 0

    @property
    def counts(self) -> bool:
        """Whether it is scored, as opposed to excluded or without a reward."""
        return self.status in SCORED and self.reward is not None


def in_groups(
    tasks: Iterable[Task],
    size: int,
    run_id: str,
    split: str,
    sampling: Json | None,
    step: int | None = None,
    start_id: str | None = None,
) -> list[Attempt]:
    """`size` attempts at each task. They are adjacent, so that they share the engine's prefix cache.

    `start_id` keeps the groups of a step that is sampled again apart from the first ones.
    """
    prefix = run_id if step is None else f"{start_id or run_id}/{split}/{step}"
    return [
        Attempt(task, run_id, f"{prefix}/{task.id}", index, split, step, sampling)
        for task in tasks
        for index in range(size)
    ]
