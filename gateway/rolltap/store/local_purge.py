"""Removes a tombstone's sessions from a local folder: its journals, names, damaged files, runs and images."""

import fcntl
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec

from rolltap.errors import StoreUnavailable
from rolltap.sessions.records import Opened
from rolltap.sessions.session import Session
from rolltap.store.claims import Claims
from rolltap.store.index import INDEX_NAME, EndedIndex
from rolltap.store.journal import OBEYED, lock_journal
from rolltap.store.lessons import decode_lessons
from rolltap.store.objects import Folder
from rolltap.store.outbox import OUTBOX, covered_in_outbox, purge_outbox
from rolltap.store.pruning import delete_images, unpublished_images
from rolltap.store.replay import Replay, segment_paths, writer_folders
from rolltap.store.runs import Run
from rolltap.store.segments import compacted
from rolltap.store.tombstones import Obeyed, Round, Tombstone, Tombstones
from rolltap.utils.files import atomic_write

_LOCK = "forgetting.lock"
_SESSION_ID = re.compile(rb'"session_id": ?"([^"]+)"')


def purge_folder(folder: Path, tombstones: Tombstones, asked: Round) -> list[str]:
    """Do a round's work in a folder, and describe what remains. Running gateways purge their own journals."""
    with (folder / _LOCK).open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.utime(lock.fileno())
        began_at = os.fstat(lock.fileno()).st_mtime
        remains = [
            f"the journal {journal}, whose gateway has not answered. Look at its log, or stop it"
            for journal in writer_folders(folder)
            if not (
                (journal / f"{OBEYED}{asked.name}").exists() or _purge_stopped(journal, tombstones, asked)
            )
        ]
        if remains or not asked.is_last:
            return remains
        tombstone = _purge_damaged(folder / "damaged", tombstones, tombstones.read(asked.tombstone))
        if tombstone.is_by_age:
            _claims(folder).free_discarded(tombstone.found)
        else:
            _claims(folder).give_up(tombstone.found, for_good=True)
        remains = [
            f"the logs of the run {run.id}, which is going on. Stop it, or let it end"
            for run in ([] if tombstone.is_by_age else Run.all(folder))
            if not _purge_run(run, tombstone.session_ids)
        ]
        if not remains and (local := Folder(folder)).url != tombstones.objects.url:
            before = min([began_at, *(answer.at for answer in _answers(folder, asked))])
            delete_images(local, images_in_use(folder, asked), before)
        return remains


def images_in_use(folder: Path, asked: Round) -> set[str]:
    """Return the images of a folder's running calls and unpublished sessions."""
    running = [answer.images for answer in _answers(folder, asked)]
    return unpublished_images(folder).union(*running)


def _answers(folder: Path, asked: Round) -> Iterator[Obeyed]:
    for path in folder.glob(f"journal/*/{OBEYED}{asked.name}"):
        with suppress(FileNotFoundError):
            yield msgspec.json.decode(path.read_bytes(), type=Obeyed)


def _purge_stopped(journal: Path, tombstones: Tombstones, asked: Round) -> bool:
    """Purge a journal unless a gateway holds it, and return whether that happened."""
    if (lock := lock_journal(journal)) is None:
        return False
    with ExitStack() as stack:
        stack.callback(os.close, lock)
        if not journal.exists():
            return False
        indexes = [stack.enter_context(closing(EndedIndex(path))) for path in journal.rglob(INDEX_NAME)]

        def has_ended(opened: Opened) -> bool:
            return any(opened.at in index.opened_times(opened.session_id) for index in indexes)

        segments = segment_paths(journal)
        sessions = _replayed(segments, Replay(Session, has_ended, lambda writer, opener: False))
        outboxes = list(journal.rglob(OUTBOX))
        tombstone = tombstones.read(asked.tombstone)
        unpublished = tombstone.among(sessions.values())
        covered = unpublished.union(
            *(covered_in_outbox(outbox, tombstone) for outbox in outboxes),
            *(index.covered(tombstone) for index in indexes),
        )
        tombstone = tombstones.note(tombstone, covered)
        _claims(journal.parent.parent).give_up(unpublished, for_good=not tombstone.is_by_age)
        # The segments come first, since only the index keeps their ended sessions from being replayed.
        _compact(segments, sessions.keys() - unpublished)
        for outbox in outboxes:
            purge_outbox(outbox, tombstone)
        for index in indexes:
            index.purge(tombstone)
        for leftover in [*journal.rglob(".*.tmp"), *journal.glob(f"{OBEYED}*")]:
            leftover.unlink()
        _replace(journal / f"{OBEYED}{asked.name}", msgspec.json.encode(Obeyed(time.time(), set())))
    return True


def _claims(folder: Path) -> Claims:
    claims = Claims(folder, "")
    # The first release made no such folders.
    claims.make_folders()
    return claims


def _replayed(segments: list[Path], replay: Replay[Session]) -> dict[str, Session]:
    for path in segments:
        replay.read(path, live=True)
    return replay.sessions


def _compact(segments: list[Path], kept: set[str]) -> None:
    for path in segments:
        if (content := compacted(path, kept)) is not None:
            _replace(path, content)


def _purge_damaged(damaged: Path, tombstones: Tombstones, tombstone: Tombstone) -> Tombstone:
    """Keep only the records that can be read, of sessions that are known not to be covered."""
    segments = sorted(damaged.rglob("*.arrows"))
    if tombstone.is_by_age:
        for path in segments:
            if path.stat().st_mtime < tombstone.at:
                path.unlink()
        return tombstone
    sessions = _replayed(segments, Replay(Session, lambda opened: False, lambda writer, opener: False))
    covered = tombstone.among(sessions.values())
    tombstone = tombstones.note(tombstone, covered)
    _compact(segments, sessions.keys() - covered)
    for draft in list(damaged.rglob(".*.tmp")):
        draft.unlink()
    return tombstone


def _purge_run(run: Run, session_ids: frozenset[str]) -> bool:
    """Remove these sessions from a run's folder. Return False if the run is going on, and has any."""
    if not any(_run_changes(run, session_ids)):
        return True
    run_log = run.log("rollouts", object)
    if not run_log.lock():
        return False
    try:
        for path, content in _run_changes(run, session_ids):
            if content is not None:
                _replace(path, content)
            elif path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    finally:
        run_log.unlock()
    return True


def _run_changes(run: Run, session_ids: frozenset[str]) -> Iterator[tuple[Path, bytes | None]]:
    """Yield each path that has these sessions, with its new content, or None if it must go."""
    for output in list(run.folder.glob("rollouts/*")):
        if output.name in session_ids:
            yield output, None
    names = {name.encode() for name in session_ids}
    for draft in list(run.folder.glob(".*.tmp")):
        with suppress(FileNotFoundError):
            if names.intersection(re.findall(rb'"([^"]+)"', draft.read_bytes())):
                yield draft, None
    ledger = run.folder / "learned.jsonl"
    if ledger.exists() and names.intersection(re.findall(rb'\["([^"]+)"', text := ledger.read_bytes())):
        yield ledger, msgspec.json.Encoder().encode_lines(list(map(decode_lessons, text.split(b"\n")[:-1])))
    # The run's lock is on `rollouts.jsonl`, so that file is replaced last.
    for path in (run.folder / "results.jsonl", run.folder / "rollouts.jsonl"):
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        kept = [line for line in lines if not names.intersection(_SESSION_ID.findall(line)[:1])]
        if len(kept) < len(lines):
            yield path, b"".join(kept)


def _replace(path: Path, content: bytes) -> None:
    with atomic_write(path) as draft:
        draft.write_bytes(content)


@contextmanager
def purging(store: object) -> Iterator[None]:
    """Report a failure of the disk as one that another try may get past."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise StoreUnavailable(
            f"Cannot finish forgetting in {store}: {error}. Fix that, as by freeing some room, and try again."
        ) from None
