"""Which sessions have ended, and in which shard: on disk, so that they stay refused without using memory.

Each writer keeps its own. All but the discarded sessions can be rebuilt from the shards.
"""

import sqlite3
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from rolltap.store.shards import Receipt

INDEX_NAME = "ended.sqlite"

_TABLES = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS ended (
    session_id TEXT, opened_at REAL, shard TEXT, PRIMARY KEY (session_id, opened_at)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS shards (name TEXT PRIMARY KEY) WITHOUT ROWID;
"""


class EndedIndex:
    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, check_same_thread=False)
        self._db.executescript(_TABLES)

    def absorb(self, other: Path) -> None:
        """Copy in an adopted journal's index, and delete it."""
        EndedIndex(other).close()
        self._db.execute("ATTACH ? AS other", (str(other),))
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO main.ended SELECT * FROM other.ended")
            self._db.execute("INSERT OR IGNORE INTO main.shards SELECT * FROM other.shards")
        self._db.execute("DETACH other")
        other.unlink()

    def add_shard(self, name: str, receipts: Iterable[Receipt]) -> None:
        entries = [(receipt.summary.session_id, receipt.opened_at, name) for receipt in receipts]
        with self._db:
            self._db.executemany("INSERT OR REPLACE INTO ended VALUES (?, ?, ?)", entries)
            self._db.execute("INSERT OR IGNORE INTO shards VALUES (?)", (name,))

    def add_discarded(self, session_id: str, opened_at: float) -> None:
        with self._db:
            self._db.execute("INSERT OR IGNORE INTO ended VALUES (?, ?, NULL)", (session_id, opened_at))

    def shards(self) -> set[str]:
        return {name for (name,) in self._db.execute("SELECT name FROM shards")}

    def lookup(self, session_id: str) -> dict[float, str | None]:
        """The shard, or None if it was discarded, of each ended session of this name, by its opening time."""
        return dict(
            self._db.execute("SELECT opened_at, shard FROM ended WHERE session_id = ?", (session_id,))
        )

    def close(self) -> None:
        self._db.close()


def discarded_sessions(folder: Path) -> set[str]:
    """Read another process's journal folder for the sessions that it has discarded."""
    found: set[str] = set()
    for path in folder.rglob(INDEX_NAME):
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as db:
            found.update(name for (name,) in db.execute("SELECT session_id FROM ended WHERE shard IS NULL"))
    return found
