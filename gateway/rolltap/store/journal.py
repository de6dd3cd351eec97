"""A writer's journal is a locked folder of segments, which also takes in adopted journals' segments."""

import asyncio
import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from rolltap.errors import SetupError
from rolltap.sessions.ids import Slot
from rolltap.sessions.records import Event, Opened
from rolltap.store.claims import Claims
from rolltap.store.outbox import OUTBOX
from rolltap.store.replay import Replay, S, journaled_in, origin_of, writer_folders
from rolltap.store.rows import Provenance
from rolltap.store.segments import SegmentWriter, compacted, segment_provenance
from rolltap.utils.files import make_folder, sync

logger = logging.getLogger("rolltap")

SEGMENT_BYTES = 32 << 20
# A file with this prefix says that the journal has obeyed a round of forgetting.
OBEYED = "obeyed-"
_SLOT = "slot-"
# Each journal has one of these files, unless an earlier release wrote it.
_OF_A_RUN, _OF_A_SERVER = "of-a-run", "of-a-server"


def lock_journal(folder: Path) -> int | None:
    """Lock a journal until the returned descriptor is closed. Return None if it is held, or is gone."""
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


def _nested(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.is_dir() and path.name != OUTBOX]


def _provenances(folder: Path) -> Iterator[Provenance]:
    """Yield the provenance of every segment below a folder.

    Files are opened by descriptor, because the first release nested journals beyond the longest path.
    """
    for parent, _, names, fd in os.fwalk(folder):
        for name in names:
            if name.endswith(".arrows") and (provenance := segment_provenance(Path(parent, name), fd)):
                yield provenance


def _write_compacted(segment: Path, kept: frozenset[str], draft: Path) -> bool:
    with suppress(FileNotFoundError):
        if (content := compacted(segment, kept)) is not None:
            draft.write_bytes(content)
            sync(draft)
            return True
    return False


class Journal:
    def __init__(
        self, store: Path, provenance: Provenance, *, fsync: bool, slot: Slot, for_run: bool
    ) -> None:
        # Shards are read in the order of their names, which a restart within a second must not upset.
        self.writer = f"{datetime.now(UTC):%Y%m%dT%H%M%S%f}-{secrets.token_hex(4)}"
        self.folder = store / "journal" / self.writer
        self._provenance = provenance
        self._fsync = fsync
        self._slot = slot
        self._for_run = for_run
        # It is locked under a hidden name, so that no other writer can take it for an orphan.
        draft = self.folder.with_name(f".{self.writer}")
        make_folder(draft)
        self._lock = lock_journal(draft)
        (draft / f"{_SLOT}{slot.number}").touch()
        (draft / (_OF_A_RUN if for_run else _OF_A_SERVER)).touch()
        sync(draft)
        draft.rename(self.folder)
        sync(self.folder.parent)
        self._segment: SegmentWriter | None = None
        self._count = 0
        # For each segment, the sessions in it that are not in a shard yet.
        self._needed: dict[Path, set[str]] = {}
        # The segments, and the folder of a new one, that have changed since they were last synced.
        self.unsynced: set[Path] = set()
        # Adopted segments that have not been replayed.
        self._unread: list[Path] = []
        # Adopted segments are numbered downwards, so that they sort before this writer's own.
        self._oldest = 100_000_000
        self.adopted: list[str] = []
        self.claims = Claims(store, self.writer)
        self.claims.make_folders()
        # The writers whose journals this one never adopts, each with the reason and what to do.
        self.foreign: dict[str, str] = {}

    def adopt_orphans(self) -> list[str]:
        """Adopt this slot's unlocked journals, and return the writers that still hold theirs."""
        holders = []
        for folder in writer_folders(self.folder.parent.parent):
            if folder == self.folder or _slot_number(folder) % self._slot.of != self._slot.number:
                continue
            if not self.adopt(folder.name):
                holders.append(folder.name)
        return holders

    def adopt(self, writer: str) -> bool:
        """Adopt a journal if nobody holds it, and return whether that happened.

        One rename moves the journal, so a crash cannot split it.
        """
        folder = self.folder.with_name(writer)
        # A session must stay with its own gateway's engine, and a run has another engine than the app.
        if (folder / (_OF_A_SERVER if self._for_run else _OF_A_RUN)).exists():
            self.foreign[writer] = (
                "That one has stopped. Start `rolltap serve` on this store to go on with the session."
                if self._for_run
                else "That one was a run's, and has stopped. Start its `rolltap eval` or `train` again."
            )
        if writer in self.foreign or (fd := lock_journal(folder)) is None:
            return False
        try:
            if not folder.exists():
                return False
            for provenance in _provenances(folder):
                if not provenance.same_tokens(self._provenance):
                    self._leave_alone(folder, provenance.model)
                    return False
            # The other journal may not have obeyed what this one has.
            for answer in list(self.folder.glob(f"{OBEYED}*")):
                answer.unlink(missing_ok=True)
            self.claims.record_adopter(writer, self.writer)
            folder.rename(self.folder / writer)
            self.adopted.append(writer)
            return True
        finally:
            os.close(fd)

    def flatten(self) -> list[Path]:
        """Move the adopted journals' segments into this journal, and return the folders that they leave.

        The newest segments move first, so that after a crash deeper segments are still the older ones.
        """
        pending = _nested(self.folder)
        while pending:
            folder = pending.pop()
            for path in sorted(folder.glob("*.arrows"), reverse=True):
                self._oldest -= 1
                name = "_".join([f"0-{self._oldest:08d}", *origin_of(path)])
                self._unread.append(path.rename(self.folder / name))
            for child in _nested(folder):
                if self.claims.adopter(child.name) is None:
                    self.claims.record_adopter(child.name, folder.name)
                pending.append(child.rename(self.folder / child.name))
        sync(self.folder)
        return _nested(self.folder)

    def recover(self, kind: type[S], ended: Callable[[Opened], bool]) -> list[S]:
        """Rebuild the sessions that were adopted since the last call and are not in a shard yet."""
        replay = Replay(kind, ended, self.claims.has_held)
        for path in sorted(self._unread):
            replay.read(path)
        if replay.faults:
            self._keep_aside(replay)
        for session_id in replay.sessions:
            self.claims.take(session_id)
        self._needed |= replay.needed
        self._unread.clear()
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
            self.unsynced.add(self.folder)
        self._segment.append(event)
        self.unsynced.add(self._segment.path)
        self._needed[self._segment.path].add(event.session_id)

    def release(self, session_ids: set[str]) -> None:
        """Note that these sessions are in shards or discarded, and delete the segments no longer needed."""
        for path, needed in list(self._needed.items()):
            needed -= session_ids
            if needed:
                continue
            if self._segment is not None and self._segment.path == path:
                self._close_segment()
            path.unlink()
            del self._needed[path]

    async def compact(self) -> None:
        """Write the segments again without the records of the sessions that have been released."""
        self._close_segment()
        for path, needed in list(self._needed.items()):
            draft = self.folder / ".compacted.tmp"
            try:
                is_written = await asyncio.to_thread(_write_compacted, path, frozenset(needed), draft)
                # A discard may have deleted the segment meanwhile.
                if is_written and path in self._needed:
                    draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
        await asyncio.to_thread(sync, self.folder)

    def segments_of(self, session_id: str) -> list[Path]:
        return [path for path, needed in self._needed.items() if session_id in needed]

    def size(self) -> int:
        return sum(path.stat().st_size for path in self._needed)

    def close(self) -> None:
        self._close_segment()
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _leave_alone(self, folder: Path, model: str) -> None:
        """Warn of another tokenizer's journal, and claim its names. The first release stored no claims."""
        self.foreign[folder.name] = (
            f"That one has stopped, and had another tokenizer or template (model {model}). "
            "Serve that on this store to go on with the session."
        )
        logger.warning(
            "Left %s alone: it was written with another tokenizer or chat template (model %s). "
            "Serve that one on this store to finish its sessions.",
            folder,
            model,
        )
        try:
            for session in journaled_in(folder)[1]:
                self.claims.take(session.id, folder.name)
        except SetupError as error:
            logger.warning("%s", error)

    def _keep_aside(self, replay: Replay[S]) -> None:
        """Copy every unread segment to `damaged/`, since any may hold an excluded session's records."""
        aside = self.folder.parent.parent / "damaged"
        copies = {path: aside.joinpath(*origin_of(path)) for path in self._unread}
        for path, copy in copies.items():
            make_folder(copy.parent)
            sync(Path(shutil.copy(path, copy)))
        for path, fault in replay.faults:
            logger.error("The journal file %s %s.", copies[path], fault)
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
