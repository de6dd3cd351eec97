"""One writer's journal: a locked folder of segments, which also holds the journals that it has adopted."""

import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from rolltap.sessions.records import Event, Opened
from rolltap.sessions.session import Session
from rolltap.store.index import ended_among
from rolltap.store.objects import make_folder, sync
from rolltap.store.outbox import OUTBOX
from rolltap.store.schema import Provenance
from rolltap.store.segments import SegmentWriter, read_segment, segment_provenance

logger = logging.getLogger("rolltap")

SEGMENT_BYTES = 32 << 20
S = TypeVar("S", bound=Session)


def writer_folders(store: Path) -> list[Path]:
    return sorted(path for path in (store / "journal").glob("[!.]*") if path.is_dir())


def segment_paths(folder: Path) -> list[Path]:
    """A journal's segments, oldest first. Adopted journals lie deeper, and are older than their adopter."""
    return sorted(folder.rglob("*.arrows"), key=lambda path: (-len(path.parts), path))


def replay(events: Iterable[Event], kind: type[S], ended: Callable[[Opened], bool]) -> dict[str, S]:
    """Rebuild the sessions that have not ended. Of the others, any part may have been deleted."""
    sessions: dict[str, S] = {}
    for event in events:
        if isinstance(event, Opened):
            if not ended(event):
                sessions[event.session_id] = kind(event)
        elif event.session_id in sessions:
            sessions[event.session_id].apply(event)
    return sessions


def journaled_sessions(store: Path) -> Iterator[tuple[Provenance, list[Session]]]:
    """From outside, the sessions that each writer has not put in a shard yet."""
    for folder in writer_folders(store):
        provenance, events = None, []
        for path in segment_paths(folder):
            # A segment goes once all its sessions are in shards.
            with suppress(FileNotFoundError):
                provenance = segment_provenance(path)
                events += list(read_segment(path, live=True))
        if provenance:
            ended = ended_among(folder, {event.session_id for event in events})
            sessions = replay(events, Session, lambda opened: opened.session_id in ended)  # noqa: B023
            yield provenance, list(sessions.values())


def _lock(folder: Path) -> int | None:
    """Lock a journal for as long as the returned descriptor is open. None if someone else has it."""
    try:
        fd = os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o644)
    except FileNotFoundError:
        return None
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd


class Journal:
    def __init__(self, store: Path, provenance: Provenance, *, fsync: bool) -> None:
        # Shards are read in the order of their names, which a restart within a second must not upset.
        self.writer = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}"
        self.folder = store / "journal" / self.writer
        self._provenance = provenance
        self._fsync = fsync
        # It is locked under a hidden name, so that no other writer can take it for an orphan.
        draft = self.folder.with_name(f".{self.writer}")
        make_folder(draft)
        self._lock = _lock(draft)
        draft.rename(self.folder)
        sync(self.folder.parent)
        self._segment: SegmentWriter | None = None
        self._count = 0
        # For each segment, the sessions in it that are not in a shard yet.
        self._needed: dict[Path, set[str]] = {}

    def adopt_orphans(self) -> None:
        """Take over the journals that nobody holds. One rename moves each, so a crash cannot split it."""
        for folder in writer_folders(self.folder.parent.parent):
            if folder == self.folder or (fd := _lock(folder)) is None:
                continue
            try:
                origins = {segment_provenance(path) for path in segment_paths(folder)}
                if other := next((o for o in origins if not o.same_tokens(self._provenance)), None):
                    logger.warning(
                        "Left %s alone: it was written with another tokenizer or chat template (model %s). "
                        "Serve that one on this store to finish its sessions.",
                        folder,
                        other.model,
                    )
                elif folder.exists():
                    folder.rename(self.folder / folder.name)
            finally:
                os.close(fd)

    def adopted_events(self) -> list[Event]:
        events = []
        for path in segment_paths(self.folder):
            found = list(read_segment(path))
            self._needed[path] = {event.session_id for event in found}
            events += found
        return events

    def append(self, event: Event) -> None:
        if self._segment is not None and self._segment.size >= SEGMENT_BYTES:
            self._close_segment()
        if self._segment is None:
            self._count += 1
            self._segment = SegmentWriter(
                self.folder / f"{self._count:08d}.arrows", self._provenance, self._fsync
            )
            self._needed[self._segment.path] = set()
        self._segment.append(event)
        self._needed[self._segment.path].add(event.session_id)

    def release(self, session_ids: set[str]) -> None:
        """Delete the segments that only these sessions, now settled, still needed."""
        for path, needed in list(self._needed.items()):
            needed -= session_ids
            if needed:
                continue
            if self._segment is not None and self._segment.path == path:
                self._close_segment()
            path.unlink()
            del self._needed[path]
        for adopted in [path for path in self.folder.iterdir() if path.is_dir() and path.name != OUTBOX]:
            if not any(path.is_relative_to(adopted) for path in self._needed):
                shutil.rmtree(adopted)

    def close(self) -> None:
        self._close_segment()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _close_segment(self) -> None:
        if self._segment is not None:
            self._segment.close()
            self._segment = None
