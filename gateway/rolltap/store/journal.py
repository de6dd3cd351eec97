"""One writer's journal: a locked folder of segments, which also holds the journals that it has adopted."""

import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from rolltap.sessions.records import Event, Opened
from rolltap.slots import Slot
from rolltap.store.objects import make_folder, sync
from rolltap.store.outbox import OUTBOX
from rolltap.store.replay import Replay, S, segment_paths, writer_folders
from rolltap.store.schema import Provenance
from rolltap.store.segments import SegmentWriter, segment_provenance

logger = logging.getLogger("rolltap")

SEGMENT_BYTES = 32 << 20
_SLOT = "slot-"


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


def _slot_number(folder: Path) -> int:
    with suppress(FileNotFoundError):
        for path in folder.glob(f"{_SLOT}[0-9]*"):
            return int(path.name.removeprefix(_SLOT))
    return 0


class Journal:
    def __init__(self, store: Path, provenance: Provenance, *, fsync: bool, slot: Slot) -> None:
        # Shards are read in the order of their names, which a restart within a second must not upset.
        self.writer = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}"
        self.folder = store / "journal" / self.writer
        self._provenance = provenance
        self._fsync = fsync
        self._slot = slot
        # It is locked under a hidden name, so that no other writer can take it for an orphan.
        draft = self.folder.with_name(f".{self.writer}")
        make_folder(draft)
        self._lock = _lock(draft)
        (draft / f"{_SLOT}{slot.number}").touch()
        sync(draft)
        draft.rename(self.folder)
        sync(self.folder.parent)
        self._segment: SegmentWriter | None = None
        self._count = 0
        # For each segment, the sessions in it that are not in a shard yet.
        self._needed: dict[Path, set[str]] = {}

    def adopt_orphans(self) -> None:
        """Take over this slot's unheld journals. One rename moves each, so a crash cannot split it."""
        for folder in writer_folders(self.folder.parent.parent):
            # Another slot's lock is not even tried, or its owner could find it taken and pass it by.
            if _slot_number(folder) % self._slot.of != self._slot.number:
                continue
            if folder == self.folder or (fd := _lock(folder)) is None:
                continue
            try:
                origins = filter(None, map(segment_provenance, segment_paths(folder)))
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

    def recover(self, kind: type[S], ended: Callable[[Opened], bool]) -> list[S]:
        """The adopted journals' sessions that are not in a shard yet."""
        replay = Replay(kind, ended)
        for path in segment_paths(self.folder):
            replay.read(path)
        if replay.faults:
            self._keep_aside(replay)
        self._needed = replay.needed
        self.release(set())
        return list(replay.sessions.values())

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

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._needed)

    def close(self) -> None:
        self._close_segment()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _keep_aside(self, replay: Replay[S]) -> None:
        """Copy every segment, since the excluded sessions' later records may be in any of them."""
        aside = self.folder.parent.parent / "damaged"
        for path in replay.needed:
            make_folder(aside / path.parent.name)
            sync(Path(shutil.copy(path, aside / path.parent.name)))
        for path, fault in replay.faults:
            logger.error("The journal file %s %s.", aside / path.parent.name / path.name, fault)
        logger.error(
            "The journal is kept in %s. Sessions that began in the lost part are only there. "
            "These may have lost a record, and finish as excluded: %s",
            aside,
            ", ".join(replay.excluded) or "none",
        )

    def _close_segment(self) -> None:
        if self._segment is not None:
            self._segment.close()
            self._segment = None
