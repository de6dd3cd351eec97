"""Counts the calls of a trial that got no whole reply. Such a call leaves no turn, and often no session.

releases/calls/ADAPTER.GATEWAY.json   one gateway's counts during that candidate's trial, by version
"""

import secrets
from collections import defaultdict
from contextlib import suppress

import msgspec

from rolltap.store.evidence import Measure
from rolltap.store.objects import Objects

FOLDER = "releases/calls"

# For each version's name, the number of its calls, and of those that failed or were stopped.
_Counts = dict[str, tuple[int, int]]


class TrialCalls:
    """Counts one gateway's calls during one candidate's trial."""

    def __init__(self, adapter: str) -> None:
        self.adapter = adapter
        self._key = f"{FOLDER}/{adapter}.{secrets.token_hex(4)}.json"
        self._counts: _Counts = {}
        self._written: _Counts = {}

    def add(self, version: str, *, is_answered: bool) -> None:
        calls, unanswered = self._counts.get(version, (0, 0))
        self._counts[version] = calls + 1, unanswered + (not is_answered)

    def write(self, objects: Objects) -> None:
        if (counts := dict(self._counts)) != self._written:
            objects.put(self._key, msgspec.json.encode(counts))
            self._written = counts


def unanswered_shares(objects: Objects, adapter: str) -> dict[str, Measure]:
    """Return each version's share of unanswered calls in this candidate's trial, over all gateways."""
    calls: dict[str, int] = defaultdict(int)
    unanswered: dict[str, int] = defaultdict(int)
    for name in objects.names(FOLDER):
        if name.startswith(f"{adapter}."):
            with suppress(FileNotFoundError):
                for version, counts in msgspec.json.decode(
                    objects.get(f"{FOLDER}/{name}"), type=_Counts
                ).items():
                    calls[version] += counts[0]
                    unanswered[version] += counts[1]
    shares = {version: unanswered[version] / count for version, count in calls.items()}
    return {version: Measure(calls[version], share, share * (1 - share)) for version, share in shares.items()}
