"""A tombstone says which conversations must go. It stays in the store until all of them have.

forgetting/tombstones/NAME.json     the tombstone, with the sessions that have been found for it so far
forgetting/rounds/NAME.TOKEN.N      empty: every journal must obey that tombstone now
forgetting/journals/FOLDER.json     where a --journal folder of this store is
forgetting/answers/ROUND.FOLDER     empty: that folder has obeyed in that round
forgetting/clock                    random bytes, which change whenever files have been purged
"""

import secrets
import socket
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct, structs
from xxhash import xxh3_64_hexdigest

from rolltap.sessions.session import Session
from rolltap.store.objects import Objects
from rolltap.store.shards import RUN_COLUMNS, ShardFile, is_of_run, sessions_of_runs
from rolltap.utils.files import atomic_write

FOLDER = "forgetting"
_TOMBSTONES, _ROUNDS, _JOURNALS, _ANSWERS = (
    f"{FOLDER}/{part}" for part in ("tombstones", "rounds", "journals", "answers")
)
CLOCK = f"{FOLDER}/clock"
_FOLDER_NAME = "folder.txt"


class Tombstone(Struct, frozen=True, omit_defaults=True):
    """Covers one user's sessions, or one session, or with neither, all earlier ones but those of runs."""

    name: str
    at: float
    # The user's keyed hash.
    user: str | None = None
    session_id: str | None = None
    found: frozenset[str] = frozenset()

    @property
    def is_by_age(self) -> bool:
        return self.user is None and self.session_id is None

    @property
    def session_ids(self) -> frozenset[str]:
        return self.found | {self.session_id} if self.session_id else self.found

    def covers(self, session_id: str, opened_at: float, users: Collection[str], of_run: bool) -> bool:
        if self.is_by_age:
            return opened_at < self.at and not of_run
        is_named = session_id == self.session_id or session_id in self.found
        return is_named or (opened_at <= self.at and self.user in users)

    def among(self, sessions: Iterable[Session]) -> set[str]:
        return {
            session.id
            for session in sessions
            if self.covers(session.id, session.opened.at, session.users, is_of_run(session))
        }

    def in_shard(self, file: ShardFile) -> set[str]:
        covered = {
            receipt.summary.session_id
            for receipt in file.receipts()
            if self.covers(receipt.summary.session_id, receipt.opened_at, receipt.users, receipt.is_of_run)
        }
        if covered and self.is_by_age:
            # The first release's receipts do not say which sessions are a run's.
            covered -= sessions_of_runs(file.columns(["session_id", *RUN_COLUMNS]))
        return covered


class Round(NamedTuple):
    """A round asks every journal to obey a tombstone: first before the shards are purged, and then after."""

    tombstone: str
    token: str
    is_last: bool

    @classmethod
    def named(cls, name: str) -> "Round":
        tombstone, token, number = name.split(".")
        return cls(tombstone, token, number == "2")

    @property
    def name(self) -> str:
        return f"{self.tombstone}.{self.token}.{1 + self.is_last}"


class Obeyed(Struct, frozen=True):
    """This is left in a journal once that holds nothing that a tombstone covers."""

    # The file system's time, and the images of the calls that were running then.
    at: float
    images: set[str]


class JournalFolder(Struct, frozen=True):
    host: str
    path: str


class Tombstones:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects

    def lay(self, tombstone: Tombstone) -> Tombstone:
        """Make a tombstone durable. It takes over the sessions that an unfinished try has found."""

        def change(old: bytes | None) -> bytes:
            return msgspec.json.encode(
                structs.replace(tombstone, found=_decode(old).found) if old else tombstone
            )

        self.objects.update(_key(tombstone.name), change)
        return self.read(tombstone.name)

    def read(self, name: str) -> Tombstone:
        return _decode(self.objects.get(_key(name)))

    def note(self, tombstone: Tombstone, session_ids: Collection[str]) -> Tombstone:
        """Add sessions to a tombstone. Call this before deleting what shows that it covers them."""
        if tombstone.found.issuperset(session_ids):
            return tombstone

        def change(old: bytes | None) -> bytes:
            if old is None:
                raise FileNotFoundError(_key(tombstone.name))
            stored = _decode(old)
            return msgspec.json.encode(structs.replace(stored, found=stored.found.union(session_ids)))

        self.objects.update(_key(tombstone.name), change)
        return structs.replace(tombstone, found=tombstone.found.union(session_ids))

    def lift(self, tombstone: Tombstone) -> None:
        self._end_rounds(tombstone)
        self.objects.delete([_key(tombstone.name)])

    def begin_round(self, tombstone: Tombstone, *, is_last: bool) -> Round:
        self._end_rounds(tombstone)
        new = Round(tombstone.name, secrets.token_hex(4), is_last)
        self.objects.put(f"{_ROUNDS}/{new.name}", b"")
        return new

    def rounds(self) -> list[Round]:
        return [Round.named(name) for name in self.objects.names(_ROUNDS) if name.count(".") == 2]

    def register(self, folder: Path) -> None:
        """Tell the store of a --journal folder, so that forgetting knows to wait for it."""
        place = JournalFolder(socket.gethostname(), str(folder.resolve()))
        self.objects.put(journal_key(folder_name(folder)), msgspec.json.encode(place))

    def journals(self) -> dict[str, JournalFolder]:
        """Return the store's --journal folders, by their names."""
        places = {}
        for name in (name.removesuffix(".json") for name in self.objects.names(_JOURNALS)):
            with suppress(FileNotFoundError):
                places[name] = msgspec.json.decode(self.objects.get(journal_key(name)), type=JournalFolder)
        return places

    def answer(self, asked: Round, folder: str) -> None:
        self.objects.put(f"{_ANSWERS}/{asked.name}.{folder}", b"")

    def answered(self, asked: Round) -> set[str]:
        parts = (name.rpartition(".") for name in self.objects.names(_ANSWERS))
        return {folder for round_name, _, folder in parts if round_name == asked.name}

    def _end_rounds(self, tombstone: Tombstone) -> None:
        for folder in (_ROUNDS, _ANSWERS):
            names = self.objects.names(folder)
            self.objects.delete(f"{folder}/{name}" for name in names if name.startswith(f"{tombstone.name}."))


def journal_key(name: str) -> str:
    return f"{_JOURNALS}/{name}.json"


def folder_name(folder: Path) -> str:
    """Return a --journal folder's name, which it keeps when it moves."""
    path = folder / _FOLDER_NAME
    if not path.exists():
        # Workers that start together must agree, and a new disk at an old place stands for the old one.
        with atomic_write(path) as draft:
            draft.write_text(xxh3_64_hexdigest(f"{socket.gethostname()} {folder.resolve()}".encode()))
    return path.read_text()


def _key(name: str) -> str:
    return f"{_TOMBSTONES}/{name}.json"


def _decode(data: bytes) -> Tombstone:
    return msgspec.json.decode(data, type=Tombstone)
