"""Removes conversations from a store for good: a user's, one session, or all that are too old.

1. Lay a tombstone, and have every journal obey it. No gateway publishes the conversations after that.
2. Purge the shards.
3. Have every journal obey again, since gateways index the shards. None takes a late reward after that.
4. Purge the late rewards, the images and the drafts, and lift the tombstone.

Each step is safe to repeat, so another try finishes one that was killed.
"""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from rolltap.errors import ForgettingIncomplete, InvalidRequest, SetupError
from rolltap.sessions.records import Forgotten
from rolltap.store.catalog import Catalog, images_of, key_of, steps_of, unabandon
from rolltap.store.claims import check_journal, is_journal_of
from rolltap.store.lessons import note_forgotten, session_digest
from rolltap.store.local_purge import images_in_use, purge_folder, purging
from rolltap.store.merging import tidy
from rolltap.store.objects import DRAFTS, Objects
from rolltap.store.pruning import Rule, delete_images, delete_shards, prune_under_lock
from rolltap.store.releases import ReleaseLog, version_number
from rolltap.store.reward_log import erase_rewards
from rolltap.store.shards import RUN_COLUMNS, Shard, sessions_of_runs
from rolltap.store.tombstones import CLOCK, FOLDER, Round, Tombstone, Tombstones, folder_name, journal_key
from rolltap.store.upkeep_lock import UpkeepBusy, upkeep_lock
from rolltap.store.users import KEY, UserKey
from rolltap.utils.files import sync
from rolltap.utils.retry import backoff

logger = logging.getLogger("rolltap")

# This is how long a round waits for gateways.
WAIT_SECONDS = 30
_OWN_FOLDER = "store"


def forget(
    catalog: Catalog,
    *,
    user: str | None = None,
    session_id: str | None = None,
    journal: Path | None = None,
    stopping: threading.Event | None = None,
) -> Forgotten:
    """Remove a user's conversations, or one session. Raise ForgettingIncomplete if anything may remain.

    Args:
        journal: A gateway's --journal folder. The store knows those that this release has used.
        stopping: Once this is set, no gateway is waited for.
    """
    if (user is None) == (session_id is None) or not (user or session_id):
        raise InvalidRequest("Say what to forget: either a user or a session, by a name that is not empty.")
    if journal is not None:
        check_journal(journal, catalog)
    objects = catalog.objects
    with purging(objects.url), upkeep_lock(objects, stopping) as confirm:
        key = UserKey.of_store(objects)
        name = key.hash(user) if user else session_digest(session_id or "")
        wanted = Tombstone(name, time.time(), name if user else None, session_id)
        purge = _Purge(catalog, wanted, journal, confirm, stopping)
        remains = purge.run()
        if user and purge.key_marks - {key.mark}:
            remains.append(
                f"any conversations whose users were hashed with another key than {objects.url}/{KEY}. "
                "Restore that key. If they are another store's, forget the user there, and copy them again"
            )
        if remains:
            listing = "".join(f"\n  {line}." for line in remains)
            raise ForgettingIncomplete(f"Forgetting is not finished. Try again, since this remains:{listing}")
        forgotten = _recorded(objects, purge.tombstone)
        Tombstones(objects).lift(purge.tombstone)
    return forgotten


def retain(catalog: Catalog, seconds: float, every: float, stopping: threading.Event) -> None:
    """Remove the conversations that began more than `seconds` ago, unless someone has within `every`.

    The rollouts of evaluations and training runs stay.
    """
    objects = catalog.objects
    stamp = f"{FOLDER}/retained-{seconds:.0f}"

    def is_due() -> bool:
        with suppress(FileNotFoundError):
            return time.time() - objects.modified(stamp) >= every
        return True

    with purging(objects.url), suppress(UpkeepBusy):
        if not is_due():
            return
        with upkeep_lock(objects, stopping) as confirm:
            # Another worker may have held the lock for this very pass.
            if not is_due():
                return
            tombstone = Tombstone("retention", time.time() - seconds)
            try:
                purge = _Purge(catalog, tombstone, None, confirm, stopping)
            except OSError:
                # A full disk has no room for a tombstone, and pruning needs none.
                rule = Rule(datetime.fromtimestamp(tombstone.at, UTC), everything=True, spares_runs=True)
                prune_under_lock(catalog, rule)
                purge = _Purge(catalog, tombstone, None, confirm, stopping)
            remains = purge.run()
            if stopping.is_set():
                return
            # The next tombstone covers all that this one does, so a journal that is away loses nothing.
            for line in remains:
                logger.warning("--retain did not reach %s.", line)
            Tombstones(objects).lift(purge.tombstone)
            objects.put(stamp, b"")


class _Purge:
    def __init__(
        self,
        catalog: Catalog,
        tombstone: Tombstone,
        journal: Path | None,
        confirm_lock: Callable[[], None],
        stopping: threading.Event | None,
    ) -> None:
        self._catalog = catalog
        self._objects = catalog.objects
        self._tombstones = Tombstones(catalog.objects)
        self._confirm_lock = confirm_lock
        self._stopping = stopping or threading.Event()
        self._own_folder = None if self._objects.remote else Path(self._objects.url)
        self._journal = None if journal is None or journal.resolve() == self._own_folder else journal
        self.tombstone = self._tombstones.lay(tombstone)
        # The marks of the keys with which the shards' users were hashed.
        self.key_marks: set[str] = set()
        # The names of expired sessions that newer ones have taken.
        self._reused: set[str] = set()
        # The rollouts of runs, whose late rewards do not expire.
        self._of_runs: set[str] = set()

    def run(self) -> list[str]:
        """Delete all that can be reached, and describe what remains."""
        objects = self._objects
        remains = self._ask(self._tombstones.begin_round(self.tombstone, is_last=False))
        tidy(self._catalog)
        self._purge_shards()
        asked_at = _next_tick(objects)
        last = self._tombstones.begin_round(self.tombstone, is_last=True)
        later = self._ask(last)
        # Journals are read before shards, so that a session that moves meanwhile is not missed.
        images = images_in_use(self._own_folder, last) if self._own_folder else set()
        images |= self._purge_shards()
        tombstone = self.tombstone
        gone = tombstone.session_ids - self._reused
        erase_rewards(objects, gone, tombstone.at if tombstone.is_by_age else 0, self._of_runs)
        unabandon(objects, gone)
        # A gateway in the store's folder that has not answered may be about to record any image.
        if self._own_folder is None or _OWN_FOLDER in self._tombstones.answered(last):
            delete_images(objects, images, asked_at)
        objects.delete(f"{DRAFTS}/{name}" for name in objects.names(DRAFTS))
        for folder in ("shards", "images", DRAFTS) if self._own_folder else ():
            # Until now, a power cut could have undone a deletion.
            with suppress(FileNotFoundError):
                sync(Path(objects.url, folder))
        objects.put(CLOCK, secrets.token_bytes(8))
        return list(dict.fromkeys(remains + later))

    def _ask(self, asked: Round) -> list[str]:
        """Wait until every folder has obeyed, and describe those that have not."""
        deadline = time.monotonic() + WAIT_SECONDS
        delays = backoff(0.02, 1)
        while (remains := self._unanswered(asked)) and time.monotonic() < deadline:
            if self._stopping.wait(next(delays)):
                break
        self.tombstone = self._tombstones.read(asked.tombstone)
        return remains

    def _unanswered(self, asked: Round) -> list[str]:
        tombstones = self._tombstones
        places = tombstones.journals()
        at_hand = [Path(place.path) for place in places.values()] + ([self._journal] if self._journal else [])
        folders = {
            folder_name(path): path
            for path in at_hand
            if path == self._journal or is_journal_of(path, self._catalog)
        }
        if self._own_folder:
            folders[_OWN_FOLDER] = self._own_folder
        answered = tombstones.answered(asked)
        remains = []
        for name in folders.keys() - answered:
            remains += (left := purge_folder(folders[name], tombstones, asked))
            if not left:
                tombstones.answer(asked, name)
        return remains + [
            f"the journal folder {place.path} on {place.host}. Start a gateway on it, or run this there with "
            f"--journal. If that disk is gone for good, delete {self._objects.url}/{journal_key(name)}"
            for name, place in places.items()
            if name not in answered and name not in folders
        ]

    def _purge_shards(self) -> set[str]:
        """Write each shard again without the covered sessions, and return the images of the other rows."""
        catalog = self._catalog
        images: set[str] = set()
        covered: dict[Shard, set[str]] = {}
        for shard, session_ids, kept_images in self._objects.map(self._survey, catalog.files()):
            images |= kept_images
            if session_ids:
                covered[shard] = session_ids
        self.tombstone = self._tombstones.note(self.tombstone, set[str]().union(*covered.values()))
        emptied, steps = [], set()
        partial = []
        for shard, session_ids in covered.items():
            rows = catalog.peek(shard).columns(["session_id", "step"])
            if session_ids.issuperset(rows["session_id"].to_pylist()):
                emptied.append(shard)
                steps.update(steps_of(rows))
            else:
                partial.append(shard)
        # Whole shards go first, which makes room on a full disk.
        if emptied:
            delete_shards(catalog, emptied, steps)
        for shard in partial:
            content = catalog.load(shard).without(covered[shard])
            assert content is not None
            self._confirm_lock()
            self._objects.put(key_of(shard), content)
        return images

    def _survey(self, shard: Shard) -> tuple[Shard, set[str], set[str]]:
        """Return a shard, its covered sessions, and the images of its other rows."""
        file = self._catalog.peek(shard)
        receipts = file.receipts()
        self.key_marks.update(UserKey.mark_of(user) for receipt in receipts for user in receipt.users)
        rows = file.columns(["session_id", "images", *RUN_COLUMNS])
        names = rows["session_id"].to_pylist()
        covered = self.tombstone.in_shard(file)
        if self.tombstone.is_by_age:
            self._reused.update(self.tombstone.found.intersection(names) - covered)
            self._of_runs.update(sessions_of_runs(rows))
        else:
            # A shard that another program wrote has no receipts.
            covered |= self.tombstone.session_ids.intersection(names)
        kept = rows.filter([name not in covered for name in names]) if covered else rows
        return shard, covered, images_of(kept)


def _next_tick(objects: Objects) -> float:
    """Return a time by the store's own clock that is later than that of any file so far."""

    def read_clock() -> float:
        objects.put(CLOCK, secrets.token_bytes(8))
        return objects.modified(CLOCK)

    first = read_clock()
    while (now := read_clock()) <= first:
        # S3 counts in seconds.
        time.sleep(0.25 if objects.remote else 0.002)
    return now


def _recorded(objects: Objects, tombstone: Tombstone) -> Forgotten:
    """Keep which release first learned from the sessions, since their IDs go with the tombstone."""
    key = f"{FOLDER}/done/{tombstone.name}.json"
    earlier = Forgotten(0)
    with suppress(FileNotFoundError):
        earlier = msgspec.json.decode(objects.get(key), type=Forgotten)
    if not tombstone.found:
        return Forgotten(0, earlier.first_release)
    # This comes first, so that no release can slip in after the log has been read.
    note_forgotten(objects, tombstone.found)
    try:
        version = ReleaseLog(objects).first_to_learn(tombstone.found)
    except FileNotFoundError as error:
        raise SetupError(
            f"The conversations are gone, but a release's lessons are missing: {error}. Restore them."
        ) from None
    names = filter(None, [earlier.first_release, version.name if version else None])
    forgotten = Forgotten(
        len(tombstone.found), min(names, key=lambda name: version_number(name) or 0, default=None)
    )
    objects.put(key, msgspec.json.encode(forgotten))
    return forgotten
