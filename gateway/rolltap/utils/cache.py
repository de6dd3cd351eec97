"""Keeps results in the user's cache folder. An entry that is missing or damaged only costs time."""

import os
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128

from rolltap.utils.files import atomic_write

_CHECKSUM_CHARACTERS = 32
# `Path.home` raises RuntimeError for a user who has no home, as in some containers.
_UNUSABLE = (OSError, RuntimeError)


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rolltap", name)


class DiskCache:
    """Keeps the `size` entries that were used last, in a folder with one file for each key."""

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._size = size

    def get(self, key: str) -> bytes | None:
        try:
            path = cache_folder(self._name) / key
            with path.open("rb") as file:
                checksum, value = file.read(_CHECKSUM_CHARACTERS), file.read()
        except _UNUSABLE:
            return None
        if checksum != _checksum(key, value):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def put(self, key: str, value: bytes) -> None:
        with suppress(*_UNUSABLE):
            folder = cache_folder(self._name)
            folder.mkdir(0o700, parents=True, exist_ok=True)
            # The checksum catches what a power cut leaves, so nothing is synced.
            with atomic_write(folder / key, durable=False) as draft:
                draft.write_bytes(_checksum(key, value) + value)
            for path in sorted(folder.iterdir(), key=os.path.getmtime)[: -self._size]:
                path.unlink()


def _checksum(key: str, value: bytes) -> bytes:
    digest = xxh3_128(key.encode())
    digest.update(value)
    return digest.hexdigest().encode()
