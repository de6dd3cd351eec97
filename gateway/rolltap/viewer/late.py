"""Follows a store's late rewards, also where their files are rewritten or deleted."""

from contextlib import suppress

from xxhash import xxh3_128_digest

from rolltap.sessions.rewards import rewarded_metadata
from rolltap.store.objects import Entry, Objects
from rolltap.store.reward_log import LateRewards
from rolltap.utils.json import Json


class Late:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self.rewards = LateRewards(objects)
        # Each session's late reason and metrics, if it has any.
        self.notes: dict[str, Json] = {}
        self._rewarded: set[str] = set()
        self._outdated: set[str] = set()
        self._entries: dict[str, Entry] = {}
        # The length and the digest of each file, as it was last read.
        self._contents: dict[str, tuple[int, bytes]] = {}

    def refresh(self) -> set[str]:
        """Read what has changed, and return the IDs of the sessions whose rewards may differ now."""
        entries = self._objects.entries("rewards")
        touched = [key for key, entry in entries.items() if entry != self._entries.get(key)]
        read = dict(zip(touched, self._objects.map(self._read, touched), strict=True))
        if self._entries.keys() - entries.keys() or not all(has_grown for has_grown, _ in read.values()):
            self.rewards, self.notes = LateRewards(self._objects), {}
            self._outdated |= self._rewarded
            self._rewarded = set()
        self._entries = entries
        self._contents = {key: read[key][1] if key in read else self._contents[key] for key in entries}

        added = self.rewards.refresh()
        self._rewarded |= added
        for name in added:
            self.notes.pop(name, None)
            if (record := self.rewards.of(name)) and (notes := rewarded_metadata({}, record)):
                self.notes[name] = notes
        changed, self._outdated = added | self._outdated, set()
        return changed

    def _read(self, key: str) -> tuple[bool, tuple[int, bytes]]:
        """Return whether a file has only grown since it was last read, and its length and digest now."""
        data = b""
        with suppress(FileNotFoundError):
            data = self._objects.get(key)
        length, digest = self._contents.get(key, (0, xxh3_128_digest(b"")))
        return xxh3_128_digest(data[:length]) == digest, (len(data), xxh3_128_digest(data))
