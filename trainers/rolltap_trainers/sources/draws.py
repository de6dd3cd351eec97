"""Draws each step's tasks: from each set by its weight, and less often where groups come out uniform.

Each set is walked in shuffled passes. A task's chance of being drawn in a pass halves with each uniform group
that it has had in a row, and a group with a signal restores it. Until one is uniform, every task is drawn.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from rolltap.tasks.task import MixedSet, Task, by_set

_DECAY = 0.5
# A task that cannot be solved today may be within reach later, so none is given up.
LOWEST_CHANCE = 0.05


class Streak(Struct, frozen=True, array_like=True):
    """A streak describes a task's latest uniform groups. A group with a signal is a streak of no groups."""

    # A group that lacks some of its rollouts counts as a fraction.
    groups: float = 0
    # The mean reward of the latest one.
    reward: float = 0

    @property
    def chance(self) -> float:
        return max(float(_DECAY**self.groups), LOWEST_CHANCE)


# This maps a task's ID to its streak.
Streaks = Mapping[str, Streak]


class Pick(NamedTuple):
    task: Task
    # The tasks that were passed over on the way to this one, each with the reward of its latest group.
    passed_over: dict[str, float]


@dataclass(frozen=True)
class Draw:
    """A draw holds a step's tasks, and the spare ones that --refill may take."""

    picks: list[Pick]
    spares: list[Pick]

    def replacements(self, taken: Sequence[Pick], trained: set[str]) -> list[Pick]:
        """Return spares in place of the groups that had nothing to train, each from its group's own set."""
        missing = Counter(pick.task.set for pick in self.picks)
        missing.subtract(pick.task.set for pick in taken if pick.task.id in trained)
        used = {pick.task.id for pick in taken}
        chosen = []
        for pick in self.spares:
            if missing[pick.task.set] > 0 and pick.task.id not in used:
                missing[pick.task.set] -= 1
                chosen.append(pick)
        return chosen


def with_passed_over(picks: Sequence[Pick], rewards: Mapping[str, float]) -> dict[str, float]:
    """Add to the drawn tasks' mean rewards those that the tasks that were passed over had last.

    The drawn tasks alone are mostly the partly solved ones, so their mean would hide progress.
    """
    passed_over = {name: reward for pick in picks for name, reward in pick.passed_over.items()}
    return passed_over | dict(rewards)


class Draws:
    """Draws the tasks of each step. They follow from the seed, the first streaks and earlier groups.

    Step N uses the groups of the steps before N - `lag`, which have ended whenever N is due to be sampled.
    So a draw never depends on timing.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        groups: int,
        seed: int,
        *,
        refill: int = 0,
        lag: int = 0,
        start: Streaks | None = None,
    ) -> None:
        self._groups = groups
        self._refill = refill
        self._lag = lag
        self._streaks = dict(start or {})
        self._walks = [
            _Walk(members, part, seed, index) for index, (part, members) in enumerate(by_set(tasks).items())
        ]
        self._next_step = 0
        self._draws: dict[int, Draw] = {}
        self._outcomes: dict[int, Streaks] = {}

    def of_step(self, step: int) -> Draw:
        """Return a step's draw, which stays the same until the step is recorded."""
        while self._next_step <= step:
            self._draws[self._next_step] = self._draw(self._next_step)
            self._next_step += 1
        return self._draws[step]

    def record(self, step: int, outcomes: Streaks) -> None:
        """Note how a step's groups came out, each as a streak of at most one group."""
        self.of_step(step)
        del self._draws[step]
        self._outcomes[step] = outcomes

    def _draw(self, step: int) -> Draw:
        if step > self._lag:
            for name, outcome in self._outcomes.pop(step - self._lag - 1).items():
                earlier = self._streaks.pop(name, Streak())
                if outcome.groups:
                    self._streaks[name] = Streak(earlier.groups + outcome.groups, outcome.reward)
        draw = Draw([], [])
        for walk, count in zip(self._walks, self._shares(), strict=True):
            picks = _picks(walk.onward(count), count, self._streaks, set())
            draw.picks.extend(picks)
            if self._refill and count:
                wanted = min(count * (self._refill + 1), len(walk.tasks))
                taken = {pick.task.id for pick in picks}
                draw.spares.extend(_picks(walk.aside(step, wanted), wanted - count, self._streaks, taken))
        return draw

    def _shares(self) -> list[int]:
        """Share a step's groups among the sets, so that their totals so far follow their weights closely."""
        counts = [0] * len(self._walks)
        for _ in range(self._groups):
            # A step has a task at most once, so a small set may get less than its share.
            with_room = [index for index, walk in enumerate(self._walks) if counts[index] < len(walk.tasks)]
            index = min(with_room, key=lambda index: self._walks[index].next_due)
            counts[index] += 1
            self._walks[index].drawn += 1
        return counts


@dataclass
class _Walk:
    """Goes through one set's tasks in shuffled passes. Each task comes with a random number from 0 to 1."""

    tasks: list[Task]
    part: MixedSet | None
    seed: int
    # The set's place among the run's sets.
    index: int
    drawn: int = 0
    _passes: int = 0
    _ahead: list[tuple[int, float]] = field(default_factory=list)

    @property
    def next_due(self) -> float:
        """Return how far the set is ahead of its weight. The lowest gets the next group (Sainte-Laguë)."""
        return (self.drawn + 0.5) / (self.part.weight if self.part else 1)

    def onward(self, count: int) -> Iterator[tuple[Task, float]]:
        """Go on from where the last step stopped, or start a pass if this one has fewer than `count` left."""
        if len(self._ahead) < count:
            self._ahead.clear()
        while True:
            if not self._ahead:
                random = self._random(self._passes)
                order = random.permutation(len(self.tasks)).tolist()
                self._ahead = list(zip(order, random.random(len(order)).tolist(), strict=True))[::-1]
                self._passes += 1
            position, number = self._ahead.pop()
            yield self.tasks[position], number

    def aside(self, step: int, count: int) -> Iterator[tuple[Task, float]]:
        """Yield random tasks for one step, without moving on in the pass."""
        random = self._random(step, 1)
        while True:
            for position in random.choice(len(self.tasks), count, replace=False):
                yield self.tasks[position], random.random()

    def _random(self, *key: int) -> np.random.Generator:
        # Stored runs resume with these seeds, which must not change.
        stream = (self.index,) if self.index else ()
        return np.random.default_rng(np.random.SeedSequence([self.seed, *key], spawn_key=stream))


def _picks(walk: Iterator[tuple[Task, float]], count: int, streaks: Streaks, taken: set[str]) -> list[Pick]:
    """Take `count` different tasks from a walk, each by its chance, and add their IDs to `taken`."""
    picks: list[Pick] = []
    passed_over: dict[str, float] = {}
    while len(picks) < count:
        task, number = next(walk)
        if task.id in taken:
            continue
        if (streak := streaks.get(task.id)) and number >= streak.chance:
            passed_over[task.id] = streak.reward
        else:
            picks.append(Pick(task, passed_over))
            taken.add(task.id)
            passed_over = {}
    return picks


def outcome_of(rewards: Sequence[float], is_uniform: bool, group_size: int) -> Streak | None:
    """Return what a task's scored rollouts add to its streak, or None if there are too few to compare."""
    if len(rewards) < 2:
        return None
    return Streak(len(rewards) / group_size, fmean(rewards)) if is_uniform else Streak()
