"""Records which writer holds each session's name, among the gateways that share a journal folder.

names/open/HASH      the writer that opened it. Made exclusively, so a name has one.
names/ended/HASH     it is in a shard that other writers may not have read yet, or was discarded or forgotten
names/heirs/WRITER   the writer that adopted that one's journal
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from rolltap.errors import SetupError
from rolltap.store.catalog import Catalog
from rolltap.utils.files import atomic_write, make_folder

# These values stand in a claim in place of a writer's name.
PUBLISHED, DISCARDED = "published", "discarded"
# A claim is empty between two system calls, or for good after a power cut.
_EMPTY_SECONDS = 5
_BEING_MADE = "another process"
_OWNER = "store.txt"


class Claims:
    def __init__(self, folder: Path, writer: str) -> None:
        self._writer = writer
        self._journals = folder / "journal"
        self._open, self._ended, self._adopters = (
            folder / "names" / part for part in ("open", "ended", "heirs")
        )

    def make_folders(self) -> None:
        for part in (self._open, self._ended, self._adopters):
            make_folder(part)

    def holder(self, session_id: str) -> str | None:
        """Return the writer that has the session now, PUBLISHED, DISCARDED, or None if the name is free."""
        name = _file_name(session_id)
        # A claim moves from open to ended, so reading in that order cannot miss a moving claim.
        writer = _read(f"{self._open}/{name}")
        if (ended := _read(f"{self._ended}/{name}")) is not None:
            return DISCARDED if ended == DISCARDED else PUBLISHED
        if writer == "":
            with suppress(FileNotFoundError):
                age = time.time() - (self._open / name).stat().st_mtime
                return _BEING_MADE if age < _EMPTY_SECONDS else None
        while writer and not (self._journals / writer).is_dir():
            writer = self.adopter(writer)
        return writer or None

    def take(self, session_id: str, writer: str | None = None) -> str:
        """Claim a name if it is free, by default for this writer, and return the name's holder."""
        name = _file_name(session_id)
        writer = writer or self._writer
        while not _create(f"{self._open}/{name}", writer):
            if (holder := self.holder(session_id)) is not None:
                return holder
            (self._open / name).unlink(missing_ok=True)
        if _read(f"{self._ended}/{name}") is None:
            return writer
        self.drop(session_id)
        return self.holder(session_id) or self.take(session_id, writer)

    def drop(self, session_id: str) -> None:
        (self._open / _file_name(session_id)).unlink(missing_ok=True)

    def publish(self, session_ids: Iterable[str]) -> None:
        for name in map(_file_name, session_ids):
            with suppress(FileNotFoundError):
                os.rename(f"{self._open}/{name}", f"{self._ended}/{name}")  # noqa: PTH104

    def discard(self, session_id: str) -> None:
        """Keep the claim of a discarded session, since no shard will tell other writers about it."""
        _create(f"{self._ended}/{_file_name(session_id)}", DISCARDED)
        self.drop(session_id)

    def give_up(self, session_ids: Iterable[str], *, for_good: bool) -> None:
        """Drop forgotten sessions' claims. With `for_good`, no session may have their names again."""
        for session_id in session_ids:
            if for_good and _read(ended := f"{self._ended}/{_file_name(session_id)}") != DISCARDED:
                with atomic_write(Path(ended), durable=False) as draft:
                    draft.write_text(DISCARDED)
            self.drop(session_id)

    def free_discarded(self, session_ids: Iterable[str]) -> None:
        for name in map(_file_name, session_ids):
            if _read(f"{self._ended}/{name}") == DISCARDED:
                (self._ended / name).unlink(missing_ok=True)

    def record_adopter(self, writer: str, adopter: str) -> None:
        """Record who adopts `writer`'s journal. Call this with that journal locked, before moving it."""
        with atomic_write(self._adopters / writer) as draft:
            draft.write_text(adopter)

    def adopter(self, writer: str) -> str | None:
        return _read(f"{self._adopters}/{writer}")

    def has_held(self, writer: str, opener: str) -> bool:
        """Return whether `writer` is `opener`, or has adopted its sessions, directly or through others."""
        holder: str | None = opener
        while holder and holder != writer:
            holder = self.adopter(holder)
        return holder == writer

    def sweep(self, before: float) -> None:
        """Delete the claims of the sessions that went into shards before this time."""
        with os.scandir(self._ended) as claims:
            for claim in claims:
                with suppress(FileNotFoundError):
                    if claim.stat().st_ctime < before and _read(claim.path) != DISCARDED:
                        Path(claim.path).unlink()


def _file_name(session_id: str) -> str:
    return xxh3_128_hexdigest(session_id.encode(errors="replace"))


# These two take strings: every new session calls them, and pathlib is several times slower.
def _read(path: str) -> str | None:
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    try:
        return os.read(fd, 256).decode(errors="replace")
    finally:
        os.close(fd)


def _create(path: str, text: str) -> bool:
    """Create a file that holds `text`. Return False if the file already exists."""
    try:
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
    except FileExistsError:
        return False
    try:
        os.write(fd, text.encode())
    except OSError:
        Path(path).unlink()
        raise
    finally:
        os.close(fd)
    return True


def mark_owner(folder: Path, catalog: Catalog) -> None:
    with atomic_write(folder / _OWNER) as draft:
        draft.write_text(catalog.objects.url, "utf-8")


def check_owner(folder: Path, catalog: Catalog) -> None:
    with suppress(FileNotFoundError):
        if (owner := (folder / _OWNER).read_text("utf-8").strip()) != catalog.objects.url:
            raise SetupError(f"{folder} holds the journal of {owner}. Give this store another folder.")


def is_journal_of(folder: Path, catalog: Catalog) -> bool:
    with suppress(OSError):
        return (folder / _OWNER).read_text("utf-8").strip() == catalog.objects.url
    return False


def check_journal(folder: Path, catalog: Catalog) -> None:
    """Raise SetupError unless `folder` holds a journal of this store."""
    if not (folder / "journal").is_dir():
        raise SetupError(f"{folder} holds no journal. Give the gateway's --journal folder.")
    check_owner(folder, catalog)
