"""Follows other processes' journals, reading each record once."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from rolltap.sessions.records import Event, Opened
from rolltap.sessions.session import Session
from rolltap.store.index import ended_among
from rolltap.store.replay import follows, segment_paths, writer_folders
from rolltap.store.rows import Provenance
from rolltap.store.segments import read_event, segment_provenance


class Journals:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._tails: dict[Path, _Tail] = {}

    def sessions(self) -> dict[str, tuple[Session, Provenance]]:
        """Return the sessions that are in no shard yet, by ID."""
        folders = writer_folders(self._folder) if self._folder else []
        # A journal that is adopted moves into its adopter's folder, and is read again there.
        self._tails = {folder: self._tails.get(folder) or _Tail(folder) for folder in folders}
        for tail in self._tails.values():
            tail.catch_up()
        return {name: entry for tail in self._tails.values() for name, entry in tail.sessions.items()}


@dataclass
class _Segment:
    stat: os.stat_result
    position: int = 0
    session_ids: set[str] = field(default_factory=set)

    def was_rewritten(self, now: os.stat_result) -> bool:
        """Return whether anything but appending has happened to the file."""
        if now.st_ino != self.stat.st_ino or now.st_size < self.stat.st_size:
            return True
        return now.st_size == self.stat.st_size and now.st_mtime_ns != self.stat.st_mtime_ns


class _Tail:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._segments: dict[Path, _Segment] = {}
        self.sessions: dict[str, tuple[Session, Provenance]] = {}

    def catch_up(self) -> None:
        stats = {}
        # A segment is deleted once all its sessions are in shards, and so may an adopted folder be.
        with suppress(FileNotFoundError):
            for path in segment_paths(self._folder):
                with suppress(FileNotFoundError):
                    stats[path] = path.stat()
        if self._must_start_over(stats):
            self._segments, self.sessions = {}, {}
        self._segments = {path: self._segments.get(path) or _Segment(stat) for path, stat in stats.items()}
        for path, segment in self._segments.items():
            segment.stat = stats[path]
            with suppress(FileNotFoundError):
                if segment.stat.st_size > segment.position and (provenance := segment_provenance(path)):
                    for event in _new_events(path, segment):
                        segment.session_ids.add(event.session_id)
                        self._apply(event, provenance)
        self._drop_ended()

    def _must_start_over(self, stats: dict[Path, os.stat_result]) -> bool:
        gone = [segment for path, segment in self._segments.items() if path not in stats]
        if gone:
            self._drop_ended()
        return any(not segment.session_ids.isdisjoint(self.sessions) for segment in gone) or any(
            # Adopted segments come in before those that have been read.
            self._segments[path].was_rewritten(stat) if path in self._segments else path.name.startswith("0-")
            for path, stat in stats.items()
        )

    def _drop_ended(self) -> None:
        # The index moves when its journal is adopted, and cannot be opened in a read-only folder.
        with suppress(FileNotFoundError, sqlite3.OperationalError):
            for name in ended_among(self._folder, set(self.sessions)) if self.sessions else ():
                del self.sessions[name]

    def _apply(self, event: Event, provenance: Provenance) -> None:
        if isinstance(event, Opened):
            self.sessions[event.session_id] = Session(event), provenance
        elif event.session_id in self.sessions:
            session, _ = self.sessions[event.session_id]
            if follows(session, event):
                session.apply(event)


def _new_events(path: Path, segment: _Segment) -> Iterator[Event]:
    start = segment.position
    with path.open("rb") as file:
        file.seek(start)
        source = pa.BufferReader(file.read())
    # The header is a complete message with no event. An incomplete message is still being written.
    while True:
        event, is_complete = read_event(source)
        if not is_complete:
            return
        segment.position = start + source.tell()
        if event is not None:
            yield event
