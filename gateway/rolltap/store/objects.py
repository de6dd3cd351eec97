"""Gives a folder and a prefix on S3 the same few operations, for a store's published files."""

import errno
import fcntl
import math
import os
import secrets
import shutil
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import pyarrow as pa

from rolltap.errors import SetupError, StoreUnavailable
from rolltap.utils.files import atomic_write, make_folder, sync

A = TypeVar("A")
T = TypeVar("T")

DRAFTS = "index/drafts"
_LOCKS = "index/locks"
_LOCK_COUNT = 64
_PUT_ATTEMPTS = 3


class ObjectReplaced(StoreUnavailable):
    """An object was replaced between the reads of two of its parts."""


class Entry(NamedTuple):
    size: int
    modified: float


class Objects(Protocol):
    """Keys are paths below the store. Writes are atomic and durable. A missing key is FileNotFoundError."""

    remote: bool
    url: str

    def has(self, folder: str) -> bool: ...

    def names(self, folder: str) -> list[str]:
        """List a folder's direct children. Any that come or go meanwhile may be left out."""

    def entries(self, folder: str) -> dict[str, Entry]:
        """Return the size and modification time of every key below a folder, however deep."""

    def modified(self, key: str) -> float: ...

    def open(self, key: str) -> pa.NativeFile:
        """Open an object in order to read a small part of it."""

    def load(self, key: str) -> pa.Buffer:
        """Return a whole object, memory-mapped."""

    def get(self, key: str) -> bytes: ...

    def put(self, key: str, content: Path | bytes) -> None: ...

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        """Replace an object with `change(old content)`, without losing anyone else's change."""

    def append(self, key: str, content: bytes) -> None:
        """Append to a small object."""

    def delete(self, keys: Iterable[str]) -> None: ...

    def map(self, function: Callable[[A], T], items: Iterable[A]) -> Iterator[T]:
        """Apply `function` to each item in order, several at a time where that hides a network's delay."""


def on_s3(store: str | Path) -> bool:
    text = str(store)
    if text.startswith("s3://"):
        return True
    # The single slash is what pathlib leaves of a URL.
    if text.startswith("s3:/"):
        raise SetupError(f"{text} is not a store. One on S3 is a string like s3://bucket/prefix, not a path.")
    if "://" in text:
        raise SetupError(f"Cannot use {text} as a store. Give a folder, or s3://bucket/prefix.")
    return False


def local_folder(store: str | Path, journal: str | Path | None) -> Path:
    """Return the folder for the files that must be on a local disk: journals, and runs' records."""
    if on_s3(store) and journal is None:
        raise SetupError(f"{store} needs a local folder for its journal. Give one with --journal.")
    if "://" in str(journal) or str(journal).startswith("s3:/"):
        raise SetupError(f"The journal must be in a local folder, which {journal} is not.")
    return Path(store if journal is None else journal)


def make_local_folder(store: str | Path, journal: str | Path | None) -> Path:
    """Create and return `local_folder`, and create a separate local store too. Both are private.

    A folder that exists keeps its mode. A failure is an OSError.
    """
    folder = local_folder(store, journal)
    folders = [folder] if on_s3(store) else [folder, Path(store)]
    # One may be inside the other, and a folder that is made only as a parent is not private.
    for path in sorted(path.resolve() for path in folders):
        make_folder(path, private=True)
    return folder


class Folder:
    remote = False

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        self.url = str(self._path)

    def has(self, folder: str) -> bool:
        return (self._path / folder).is_dir()

    def names(self, folder: str) -> list[str]:
        try:
            return os.listdir(self._path / folder)  # noqa: PTH208
        except FileNotFoundError:
            return []

    def entries(self, folder: str) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        with suppress(FileNotFoundError), os.scandir(f"{self._path}/{folder}") as listing:
            for entry in listing:
                key = f"{folder}/{entry.name}"
                with suppress(FileNotFoundError):
                    stat = entry.stat()
                    entries |= (
                        self.entries(key) if entry.is_dir() else {key: Entry(stat.st_size, stat.st_mtime)}
                    )
        return entries

    def modified(self, key: str) -> float:
        return (self._path / key).stat().st_mtime

    def open(self, key: str) -> pa.NativeFile:
        return pa.BufferReader(self.load(key))

    def load(self, key: str) -> pa.Buffer:
        return mapped(f"{self._path}/{key}")

    def get(self, key: str) -> bytes:
        return (self._path / key).read_bytes()

    def put(self, key: str, content: Path | bytes) -> None:
        path = self._path / key
        attempts = count(1)
        while True:
            self._make_folder(path.parent)
            try:
                self._place(path, content)
                break
            except FileNotFoundError:
                # Pruning removes the folders that it finds empty, and forgetting removes drafts.
                if path.parent.exists() and next(attempts) == _PUT_ATTEMPTS:
                    raise
        sync(path.parent)

    def update(self, key: str, change: Callable[[bytes | None], bytes]) -> None:
        path = self._path / key
        self._make_folder(self._path / _LOCKS)
        # Keys share a few locks, so that none leaves a file behind.
        with (self._path / _LOCKS / str(zlib.crc32(key.encode()) % _LOCK_COUNT)).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            old = path.read_bytes() if path.exists() else None
            # Pruning must get past this on a full disk.
            if (new := change(old)) != old:
                self.put(key, new)

    def append(self, key: str, content: bytes) -> None:
        # The file is replaced whole, so that no reader ever meets half a line.
        self.update(key, lambda old: (old or b"") + content)

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            path = self._path / key
            path.unlink(missing_ok=True)
            # Empty folders vanish on S3. Do the same for the deepest folders, which are the numerous ones.
            if key.count("/") > 2:
                with suppress(OSError):
                    path.parent.rmdir()

    def map(self, function: Callable[[A], T], items: Iterable[A]) -> Iterator[T]:
        return map(function, items)

    def _make_folder(self, folder: Path) -> None:
        make_folder(self._path, private=True)
        make_folder(folder)

    def _place(self, path: Path, content: Path | bytes) -> None:
        if isinstance(content, Path):
            try:
                with suppress(FileExistsError):
                    path.hardlink_to(content)
                return path.touch()
            except OSError as error:
                if error.errno not in (errno.EXDEV, errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
                    raise
        elif not content:
            return path.touch()
        make_folder(self._path / DRAFTS)
        with atomic_write(path, self._path / DRAFTS / secrets.token_hex(8)) as draft:
            if isinstance(content, Path):
                shutil.copyfile(content, draft)
            else:
                draft.write_bytes(content)


def stale(objects: Objects, keys: Iterable[str], seconds: float) -> Iterator[str]:
    """Yield the keys that nobody has written for `seconds`."""

    def age(key: str) -> tuple[str, float]:
        try:
            return key, time.time() - objects.modified(key)
        except FileNotFoundError:
            return key, -math.inf

    return (key for key, idle in objects.map(age, keys) if idle > seconds)


def mapped(path: str | Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as file:
        # The buffer keeps the mapping alive without holding a file descriptor.
        return file.read_buffer()
