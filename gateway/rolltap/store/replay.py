"""Rebuilds sessions from a journal's segments, and from what is left of damaged ones."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from rolltap.errors import SetupError
from rolltap.sessions.records import Delivery, Event, Opened, Recorded, Sealed
from rolltap.sessions.session import Session
from rolltap.store.claims import Claims
from rolltap.store.index import ended_among
from rolltap.store.outbox import unpublished
from rolltap.store.rows import Provenance
from rolltap.store.segments import Damage, read_segment, segment_provenance, session_with_reply

S = TypeVar("S", bound=Session)


def writer_folders(store: Path) -> list[Path]:
    return sorted(path for path in (store / "journal").glob("[!.]*") if path.is_dir())


def segment_paths(folder: Path) -> list[Path]:
    """Return a journal's segments, oldest first. Deeper segments were adopted, and so are older."""
    return sorted(folder.rglob("*.arrows"), key=lambda path: (-len(path.parts), path))


def origin_of(segment: Path) -> tuple[str, str]:
    """Return a segment's writer and original name. An adopted segment is called 0-ORDER_WRITER_NAME."""
    *_, writer, name = (segment.parent.name, *segment.name.split("_"))
    return writer, name


class Replay(Generic[S]):
    """Rebuilds unpublished sessions from segments. It skips ended ones, whose segments may be gone."""

    def __init__(
        self, kind: type[S], ended: Callable[[Opened], bool], has_held: Callable[[str, str], bool]
    ) -> None:
        """`has_held(writer, opener)` says whether a writer may have records of another's sessions."""
        self._kind = kind
        self._ended = ended
        self._has_held = has_held
        self._openers: dict[str, str] = {}
        self.sessions: dict[str, S] = {}
        # For each segment, the sessions whose state depends on it.
        self.needed: dict[Path, set[str]] = {}
        # Each fault is a segment, and what is wrong with it.
        self.faults: list[tuple[Path, str]] = []
        self.excluded: list[str] = []

    def read(self, path: Path, *, live: bool = False) -> None:
        writer = origin_of(path)[0]
        self.needed[path] = set()
        for event in read_segment(path, live=live):
            if isinstance(event, Damage):
                self.faults.append((path, f"is damaged at byte {event.position}"))
                # The lost record may be that of any session that this writer had open.
                for session in self.sessions.values():
                    if self._has_held(writer, self._openers[session.id]):
                        self._exclude(session, path)
            elif isinstance(event, Opened):
                if not self._ended(event):
                    self.sessions[event.session_id] = self._kind(event)
                    self._openers[event.session_id] = writer
                    self.needed[path].add(event.session_id)
            elif target := self.sessions.get(event.session_id):
                # A user must be found even by a turn that cannot be applied.
                target.add_users(event.users if isinstance(event, Recorded) else ())
                if target.seal:
                    continue
                self.needed[path].add(target.id)
                if follows(target, event):
                    target.apply(event)
                else:
                    self.faults.append((path, f"continues session {target.id} from a turn that is missing"))
                    self._exclude(target, path)

    def _exclude(self, session: S, path: Path) -> None:
        if not session.seal:
            session.apply(Sealed(session.id, b"{}", "excluded", "journal_damaged", time.time()))
            self.needed[path].add(session.id)
            self.excluded.append(session.id)


def journaled_sessions(store: Path) -> Iterator[tuple[Provenance, list[Session]]]:
    """Yield each writer's sessions that are not in a shard yet, without taking its journal's lock."""
    for provenance, sessions in map(journaled_in, writer_folders(store)):
        if provenance:
            yield provenance, sessions


def journaled_in(folder: Path) -> tuple[Provenance | None, list[Session]]:
    claims = Claims(folder.parent.parent, folder.name)
    provenance = None
    replay = Replay(Session, lambda opened: False, claims.has_held)
    try:
        for path in segment_paths(folder):
            # A segment is deleted once all its sessions are in shards.
            with suppress(FileNotFoundError):
                provenance = segment_provenance(path) or provenance
                replay.read(path, live=True)
        ended = ended_among(folder, set(replay.sessions)) if provenance else set()
    except FileNotFoundError:
        # Another writer has adopted the journal meanwhile.
        return None, []
    except (OSError, sqlite3.OperationalError) as error:
        raise SetupError(
            f"Cannot read the journal {folder}: {getattr(error, 'strerror', error)}. "
            "If its folders are nested many deep, start a gateway on the store once, which flattens them."
        ) from None
    return provenance, [session for session in replay.sessions.values() if session.id not in ended]


def unpublished_session_of(store: Path, reply_id: str, own_writer: str) -> str | None:
    """Return the ID of the session that has this reply, in another writer's journal or outbox."""
    for folder in writer_folders(store):
        if folder.name != own_writer and (session_id := _journaled_session_of(folder, reply_id)):
            return session_id
    for _, file in unpublished(store):
        for receipt in file.receipts():
            if receipt.turns and reply_id in receipt.turns.replies:
                return receipt.summary.session_id
    return None


def _journaled_session_of(folder: Path, reply_id: str) -> str | None:
    with suppress(FileNotFoundError):
        # The newest replies are the likeliest to be rated.
        for path in reversed(segment_paths(folder)):
            with suppress(FileNotFoundError):
                if session_id := session_with_reply(path, reply_id):
                    return session_id
    return None


def follows(session: Session, event: Event) -> bool:
    """Return whether an event fits the session's turns. It does not if a power cut took earlier records."""
    if isinstance(event, Recorded):
        return event.turns[0].index == len(session.nodes)
    return not isinstance(event, Delivery) or max(event.turns) < len(session.nodes)
