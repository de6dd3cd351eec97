"""Sums up how a version of the weights has fared, in a validation or in an app's conversations."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from rolltap.sessions.records import SCORED, SessionSummary
from rolltap.store.catalog import Catalog, Position
from rolltap.store.cursor import Cursor
from rolltap.store.reward_log import LateRewards
from rolltap.store.shards import Receipt


class Observation(NamedTuple):
    """An observation is one conversation or rollout. Its faults are shares of its replies."""

    reward: float | None
    malformed: float
    cut_off: float
    unrated: float

    @classmethod
    def of(cls, summary: SessionSummary) -> "Observation":
        """Count a conversation once, however many of its replies were rated."""
        turns, ratings = summary.turns, summary.ratings
        outcome = summary.reward if summary.status in SCORED else None
        # A later failure takes nothing from the ratings of the replies that did arrive.
        reward = fmean(ratings.values()) if ratings else outcome
        unrated = 1 - len(ratings) / turns if ratings else float(reward is None)
        return cls(reward, summary.malformed_turns / turns, summary.truncated_turns / turns, unrated)


class Measure(Struct, frozen=True):
    count: int = 0
    mean: float = 0
    variance: float = 0

    @classmethod
    def of(cls, values: list[float]) -> "Measure":
        return cls(len(values), float(np.mean(values)), float(np.var(values))) if values else cls()

    def lead_over(self, other: "Measure") -> float:
        """Return by how many standard errors this mean is higher."""
        if not (self.count and other.count):
            return 0
        gap, total = self.mean - other.mean, self.count + other.count
        share = self.count / total
        pooled = share * self.variance + (1 - share) * other.variance + share * (1 - share) * gap**2
        # Means of equal values may differ by rounding.
        if math.isclose(self.mean, other.mean) or not pooled:
            return 0
        # Pooled, one rare fault in a small sample would look certain. Apart, so would a sample with none.
        apart = self.variance / self.count + other.variance / other.count
        return gap / math.sqrt(max(pooled * (1 / self.count + 1 / other.count), apart))


class Evidence(Struct, frozen=True):
    reward: Measure = Measure()
    malformed: Measure = Measure()
    cut_off: Measure = Measure()
    unrated: Measure = Measure()
    # The share of calls that failed or that their users stopped. Only a trial counts these.
    unanswered: Measure = Measure()

    @classmethod
    def of(cls, observations: Iterable[Observation]) -> "Evidence":
        columns = zip(*observations, strict=True)
        return cls(*(Measure.of([value for value in column if value is not None]) for column in columns))

    @property
    def faults(self) -> dict[str, Measure]:
        of_replies = {"malformed": self.malformed, "cut-off": self.cut_off, "unrated": self.unrated}
        return ({"failed or stopped": self.unanswered} if self.unanswered.count else {}) | of_replies


class HeldOut(Struct, frozen=True):
    """A validation's result, in a form that compares fairly with another's."""

    # The mean over the rollouts that were scored.
    reward: float
    # The share of those that failed, and what each of them got: at most the lowest reward that was earned.
    failed: float = 0
    penalty: float = 0
    # The share of all the rollouts that were excluded.
    excluded: float = 0

    def with_penalty(self, penalty: float) -> float:
        """Return the reward if failures got this, since failing must not beat another validation's worst."""
        return self.reward + self.failed * (penalty - self.penalty)

    def at_worst(self, penalty: float) -> float:
        """Return `with_penalty`, with the excluded rollouts counted as failures too."""
        return (1 - self.excluded) * self.with_penalty(penalty) + self.excluded * penalty

    @classmethod
    def of(cls, metrics: Mapping[str, Any]) -> "HeldOut":
        """Read a validation's metrics. Those of stored runs may have only the reward."""
        scored, excluded = metrics.get("val_scored") or 1, metrics.get("val_excluded", 0)
        failed, penalty = metrics.get("val_failed", 0), metrics.get("val_failure_reward", 0)
        return cls(metrics["val_reward"], failed / scored, penalty, excluded / (scored + excluded))


def served_version(receipt: Receipt) -> str | None:
    """Return the one version that answered an app's conversation, or None if it says nothing about one."""
    summary = receipt.summary
    counts = summary.status != "open" and not receipt.is_rollout and len(summary.versions) == 1
    return summary.versions[0] if counts else None


class AppTraffic:
    """Follows an app's ended conversations and their ratings.

    Args:
        position: Start after these shards. None starts with the store's first.
        since: Leave out the conversations that began before this time.
    """

    def __init__(self, catalog: Catalog, position: Position | None = None, since: float = 0) -> None:
        self._catalog = catalog
        self._cursor = Cursor(catalog, position)
        self._since = since
        self._late = LateRewards(catalog.objects, [None])
        self._receipts: dict[str, Receipt] = {}
        self._changed: set[str] = set()
        self._observed: dict[str, dict[str, Observation]] = defaultdict(dict)

    def evidence(self) -> dict[str, Evidence]:
        """Read what is new, and return the evidence for each version by its name in the rows."""
        for _, _, receipts in self._cursor.advance(lambda shard: self._catalog.peek(shard).receipts()):
            for receipt in receipts:
                if receipt.opened_at >= self._since and served_version(receipt):
                    self._receipts[receipt.summary.session_id] = receipt
                    self._changed.add(receipt.summary.session_id)
        self._changed |= self._late.refresh(self._since)
        for session_id in self._changed & self._receipts.keys():
            receipt = self._receipts[session_id].rewarded(self._late.of(session_id))
            self._observed[receipt.summary.versions[0] or ""][session_id] = Observation.of(receipt.summary)
        self._changed.clear()
        return {version: Evidence.of(observed.values()) for version, observed in self._observed.items()}
