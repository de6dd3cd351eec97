"""Atomic, durable writes to local files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def whole_file(path: Path, draft: Path) -> Iterator[Path]:
    """A file to fill, which gets its name only once all of it is on the disk."""
    try:
        yield draft
        sync(draft)
        draft.rename(path)
    finally:
        draft.unlink(missing_ok=True)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
