"""Makes batches of a store's scored rollouts, either pass after pass or as their rewards arrive."""

import asyncio
import json
import logging
import threading
from collections import Counter, defaultdict, deque
from dataclasses import replace
from functools import cache, partial
from statistics import fmean
from typing import Any, Self

import numpy as np
import pyarrow as pa

from rolltap.errors import ImageNotFound, SetupError
from rolltap.sampling import CUT_OFFS, ON_POLICY
from rolltap.store.lessons import Lesson
from rolltap.store.reader import join
from rolltap.store.rows import NO_TOKENIZER
from rolltap.store.runs import Run
from rolltap.templates.loading import tokenizer_digest
from rolltap.train_config import UNLIMITED, FromStore, TrainConfig
from rolltap.utils.retry import through_outages
from rolltap_trainers.groups import rollouts_of
from rolltap_trainers.metrics import Metrics, sampling_metrics
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.returns import RunningBaseline
from rolltap_trainers.rows import with_images
from rolltap_trainers.selection import Objective, Selection, weigh
from rolltap_trainers.sources.base import Batch, reasons
from rolltap_trainers.sources.index import Index, IndexEntry
from rolltap_trainers.sources.ledger import Ledger

logger = logging.getLogger("rolltap")

_POLL_SECONDS = 1
# A group's due members are compared with at most this many of its others, the latest.
_BASELINE_MEMBERS = 256
_OVERRIDES = {name: {name: value} for name, value in ON_POLICY.items()} | {
    name: {"temperature": 1} for name in ("greedy", "temperature")
}

# The rollouts of a group, by session ID.
_Members = dict[str, IndexEntry]


class StoreSource:
    """Gives `--from` its batches. Each has whole groups, and about `groups * group_size` samples.

    A sample is a rollout, or one rated reply of a conversation that has only ratings.

    Args:
        learned: The lessons that the weights have had, oldest first. They replace what the run's log says.
    """

    def __init__(
        self,
        config: TrainConfig[Any],
        source: FromStore,
        reporter: Reporter,
        run: Run,
        first_step: int,
        learned: list[Lesson] | None = None,
    ) -> None:
        self._config = config
        self._store = source.path
        self._reporter = reporter
        self._size = config.groups * config.group_size
        self._objective = Objective.of(config)
        self._baseline = RunningBaseline()
        untrained = self._objective.untrained_labels
        self._index = Index(
            source.path, source.from_runs, source.splits, untrained, exact_only=not source.keep_inexact
        )
        # A cancelled read goes on in its thread, so reads take turns, and leave what they find in a queue.
        self._reading = threading.Lock()
        self._changed: deque[IndexEntry] = deque()
        self._ledger = Ledger(run, first_step, learned)
        self._groups: dict[object, _Members] = defaultdict(dict)
        self._group_of: dict[str, object] = {}
        # A lesson is due if it has been learned no more than this many times.
        self._pass = 0
        # The groups to learn from next, as their members with only the due lessons. Batches take the last.
        self._waiting: dict[object, list[IndexEntry]] = {}
        self._reported_inexact: set[str] = set()

    @property
    def lessons(self) -> list[Lesson]:
        """Return all the lessons so far, oldest first, including those that the source started with."""
        return list(self._ledger.lessons)

    async def start(self) -> Self:
        """Index the store and print what it holds. Unless the run follows it, it must have a rollout."""
        entries = await self._refresh()
        left_out = Counter(
            entry.skip_reason or "inexact" for entry in entries if entry.skip_reason or not entry.lessons
        )
        usable = len(entries) - left_out.total()
        note = f" Left out: {reasons(left_out)}." if left_out else ""
        advice = self._inexact_advice(entries)
        if not (usable or self._config.follows):
            advice = advice or "See docs/recorded.md, and check --model, --from-run and --from-split."
            raise SetupError(f"{self._store} has no rollout to learn from.{note} {advice}")
        self._reporter.say(f"{usable} scored rollouts in {self._store}.{note}")
        if advice:
            self._reporter.say(advice)
        if not self._config.follows:
            self._waiting.clear()
        return self

    async def take(self, step: int) -> Batch | None:
        """Return the next batch. A call that is cancelled loses nothing, and counts nothing as learned."""
        while taken := await self._next_groups():
            due = [entry for members in taken.values() for entry in members]
            others = [entry for key, members in taken.items() for entry in self._others(key, members)]
            if batch := await through_outages(partial(self._batch, due, others)):
                self._ledger.add([lesson for entry in due for lesson in entry.lessons])
                for key in taken:
                    del self._waiting[key]
                return batch
        return None

    async def _next_groups(self) -> dict[object, list[IndexEntry]]:
        if self._config.follows:
            await self._await_rewards()
        elif not self._waiting:
            self._next_pass()
        taken: dict[object, list[IndexEntry]] = {}
        size = 0
        for key, members in reversed(self._waiting.items()):
            if size >= self._size:
                break
            taken[key] = members
            size += len(_sample_rewards(members))
        return taken

    async def _await_rewards(self) -> None:
        while True:
            if advice := self._inexact_advice(await self._refresh()):
                self._reporter.say(advice)
            ready = sum(len(_sample_rewards(members)) for members in self._waiting.values())
            if ready >= self._size:
                return
            self._reporter.phase("waiting for rewards", self._size, ready)
            await asyncio.sleep(_POLL_SECONDS)

    def _next_pass(self) -> None:
        """Queue the lessons that have had the fewest passes, in an order that a resumed run repeats."""
        groups = {key: group for key, group in self._groups.items() if group}
        entries = (entry for group in groups.values() for entry in group.values())
        self._pass = min(
            (self._ledger.passes(lesson) for entry in entries for lesson in entry.lessons), default=0
        )
        if self._pass and self._config.steps == UNLIMITED:
            return
        keys = sorted(groups, key=lambda key: min(groups[key]))
        order = np.random.default_rng([self._config.seed, self._pass]).permutation(len(keys))
        shuffled = [keys[position] for position in order]
        self._waiting = {key: due for key in shuffled if (due := self._due(groups[key]))}

    async def _refresh(self) -> list[IndexEntry]:
        """Read the store's new and newly rewarded rollouts, queue their groups, and return them.

        The newest are learned from first, so a learner that falls behind stays close to the served weights.
        """
        await through_outages(lambda: asyncio.to_thread(self._read_changes))
        changed = [self._changed.popleft() for _ in range(len(self._changed))]
        entries = sorted(map(self._with_tokenizer_checked, changed), key=lambda entry: entry.finished_at)
        touched = []
        for entry in entries:
            if (key := self._group_of.pop(entry.session_id, None)) is not None:
                del self._groups[key][entry.session_id]
                touched.append(key)
            if not entry.skip_reason:
                self._group_of[entry.session_id] = entry.group
                self._groups[entry.group][entry.session_id] = entry
                touched.append(entry.group)
        for key in reversed(dict.fromkeys(reversed(touched))):
            self._queue(key)
        return entries

    def _read_changes(self) -> None:
        with self._reading:
            self._changed.extend(self._index.refresh())

    def _load(self, entries: list[IndexEntry]) -> pa.Table:
        with self._reading:
            return join(self._index.load(entries))

    def _queue(self, key: object) -> None:
        """Make a group the next to be taken, if it is complete and has a lesson that is due."""
        self._waiting.pop(key, None)
        members = self._groups[key].values()
        is_alone = any(not entry.has_group for entry in members)
        # An inexact member has no lesson, and still counts in the baseline.
        size = sum(len(_sample_rewards([entry])) or 1 for entry in members)
        if (is_alone or size >= self._config.group_size) and (due := self._due(self._groups[key])):
            self._waiting[key] = due

    def _due(self, group: _Members) -> list[IndexEntry]:
        """Return the members that have lessons due, each with only those."""
        return [
            entry._replace(lessons=due)
            for entry in group.values()
            if (due := tuple(lesson for lesson in entry.lessons if self._ledger.passes(lesson) <= self._pass))
        ]

    def _others(self, key: object, due: list[IndexEntry]) -> list[IndexEntry]:
        """Return the members of a group that are only a part of its baseline."""
        due_ids = {entry.session_id for entry in due}
        others = [entry for name, entry in self._groups[key].items() if name not in due_ids]
        return others[-_BASELINE_MEMBERS:]

    def _inexact_advice(self, entries: list[IndexEntry]) -> str | None:
        """Say what to do about the parameters that have cost lessons, once for each parameter."""
        names = {name for entry in entries if not entry.skip_reason for name in entry.inexact}
        names -= self._reported_inexact
        self._reported_inexact |= names
        return _inexact_advice(sorted(names)) if names else None

    def _with_tokenizer_checked(self, entry: IndexEntry) -> IndexEntry:
        if entry.tokenizer == NO_TOKENIZER:
            return entry._replace(skip_reason="a provider's, which only --loss sft can use")
        if entry.tokenizer != tokenizer_digest(self._config.model):
            _warn_of_tokenizer(self._config.model)
            return entry._replace(skip_reason="of another tokenizer")
        return entry

    async def _batch(self, due: list[IndexEntry], others: list[IndexEntry]) -> Batch | None:
        """Return a batch of these rollouts, or None if some have been pruned or forgotten."""
        entries = due + others
        table = await asyncio.to_thread(self._load, entries)
        if self._drop_missing(entries, table):
            return None
        rollouts = [
            replace(rollout, rows=[row.with_inexact_marked() for row in rollout.rows])
            for rollout in rollouts_of(table)
        ]
        samples = {(entry.session_id, lesson.turn) for entry in due for lesson in entry.lessons}
        selection = Selection.of(weigh(rollouts, self._objective, baseline=self._baseline, only=samples))
        inexact = Counter(
            name
            for rollout in rollouts
            for row in rollout.rows
            for name in {turn.inexact_parameter for turn in row.trained_turns()} - {None}
        )
        metrics: Metrics = {
            "reward": fmean(_sample_rewards(due)),
            "rows_cut": selection.cut,
            **sampling_metrics(rollouts, None, pool=True),
            **{f"inexact/{name}": count for name, count in inexact.items()},
        }
        try:
            return Batch(await with_images(selection.rows, self._store), metrics, selection.dropped)
        except ImageNotFound:
            if self._drop_missing(entries, await asyncio.to_thread(self._load, entries)):
                return None
            raise

    def _drop_missing(self, entries: list[IndexEntry], table: pa.Table) -> bool:
        """Let go of the rollouts that have no rows any more, and return whether there were any."""
        missing = {entry.session_id for entry in entries}.difference(table["session_id"].to_pylist())
        for session_id in missing:
            key = self._group_of.pop(session_id)
            del self._groups[key][session_id]
            if left := [entry for entry in self._waiting.get(key, ()) if entry.session_id != session_id]:
                self._waiting[key] = left
            else:
                self._waiting.pop(key, None)
        return bool(missing)


def _sample_rewards(entries: list[IndexEntry]) -> list[float]:
    """Return the reward of each sample that these rollouts' lessons make."""
    rewards = []
    for entry in entries:
        ratings = [lesson.rewards[0] or 0.0 for lesson in entry.lessons]
        rewards += ratings if entry.is_only_rated else [entry.reward]
    return rewards


def _inexact_advice(parameters: list[str]) -> str:
    cures = []
    if masked := [name for name in parameters if name in CUT_OFFS]:
        cures.append(
            "give `rolltap serve` SGLang 1.0.1 or later directly as --engine, "
            f"which records what {' and '.join(masked)} cut off"
        )
    if overrides := {key: value for name in parameters for key, value in _OVERRIDES.get(name, {}).items()}:
        cures.append(f"run `rolltap serve --sampling-overrides '{json.dumps(overrides)}'`")
    if constraints := [name for name in parameters if name not in _OVERRIDES]:
        cures.append(f"have the app leave out {' and '.join(constraints)}")
    return (
        f"Nothing can be learned from the replies that were sampled with {', '.join(parameters)}. "
        f"For new replies, {', or '.join(cures)}. Or pass --keep-inexact, which is biased."
    )


@cache
def _warn_of_tokenizer(model: str) -> None:
    logger.warning("Rollouts that were recorded with another tokenizer than that of %s are left out.", model)
