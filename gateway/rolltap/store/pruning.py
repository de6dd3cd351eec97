"""`rolltap prune` deletes old shards, and the images and late rewards that nothing needs any more."""

import re
import time
from collections import Counter
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rolltap.errors import SetupError
from rolltap.store.catalog import Catalog, Merged, images_of, key_of, steps_of
from rolltap.store.claims import check_journal
from rolltap.store.merging import tidy
from rolltap.store.objects import Folder, Objects
from rolltap.store.outbox import unpublished
from rolltap.store.replay import journaled_sessions, writer_folders
from rolltap.store.reward_log import LateRewards, erase_rewards, idle_segments
from rolltap.store.shards import RUN_COLUMNS, Shard, sessions_of_runs
from rolltap.store.upkeep_lock import upkeep_lock

# An image is written when its request arrives, and nothing names it until the engine has answered.
IMAGE_GRACE_SECONDS = 24 * 3600
_COLUMNS = ["session_id", *RUN_COLUMNS, "step", "finished_at", "images", "reward"]
_MOST_RUNS_LISTED = 20
_is_image = re.compile(r"[0-9a-f]{64}|\..*\.tmp").fullmatch


@dataclass(frozen=True)
class Rule:
    """Chooses the shards to delete: those in which every row meets every limit that is set."""

    finished_before: datetime | None = None
    before_step: int | None = None
    run_ids: list[str] | None = None
    # Without this or `run_ids`, the shards may hold one run at most, and no rated session of an app.
    everything: bool = False
    spares_runs: bool = False

    def matches(self, rows: pa.Table) -> bool:
        if self.spares_runs and sessions_of_runs(rows):
            return False
        tests = []
        if self.finished_before is not None:
            tests.append(pc.less(rows["finished_at"], pa.scalar(self.finished_before)))
        if self.before_step is not None:
            tests.append(pc.less(rows["step"], self.before_step))
        if self.run_ids is not None:
            tests.append(pc.is_in(rows["run_id"], pa.array(self.run_ids, pa.string())))
        return bool(tests) and all(pc.all(test.fill_null(False)).as_py() for test in tests)


@dataclass
class Pruned:
    shards: int = 0
    rows: int = 0
    size: int = 0
    images: int = 0
    shards_kept: int = 0


class _Owners:
    """Counts the rows about to be deleted by run, and collects the sessions that have no run."""

    def __init__(self) -> None:
        self._rows_by_run: Counter[str] = Counter()
        self._rated: set[str] = set()
        self._unrated: set[str] = set()

    def add(self, rows: pa.Table) -> None:
        for row in rows.select(["session_id", "run_id", "reward"]).to_pylist():
            if row["run_id"] is not None:
                self._rows_by_run[row["run_id"]] += 1
            else:
                (self._unrated if row["reward"] is None else self._rated).add(row["session_id"])

    def require_one(self, objects: Objects) -> None:
        """Raise SetupError if the rows are of several runs, or if users have rated some."""
        late = LateRewards(objects)
        rewarded = late.refresh() & self._unrated if self._unrated else set()
        rated = self._rated | {name for name in rewarded if (record := late.of(name)) and record.scores}
        if len(self._rows_by_run) <= 1 and not rated:
            return
        runs = sorted(self._rows_by_run.items())
        lines = [f"the run {run_id}: {count:,} rows" for run_id, count in runs[:_MOST_RUNS_LISTED]]
        if len(runs) > _MOST_RUNS_LISTED:
            lines.append(f"{len(runs) - _MOST_RUNS_LISTED:,} more runs")
        if rated:
            lines.append(f"no run, such as an app's conversations: {len(rated):,} rated sessions")
        listing = "".join(f"\n  {line}" for line in lines)
        raise SetupError(
            f"Nothing was deleted. The shards that meet these limits hold:{listing}\n"
            "Name the runs to prune with --run-id, or pass --all."
        )


def prune(catalog: Catalog, rule: Rule, journal: Path | None, *, dry_run: bool) -> Pruned:
    """Delete the shards that match `rule`, and unused images, also in the gateway's folder `journal`."""
    if journal is not None:
        check_journal(journal, catalog)
    with nullcontext() if dry_run else upkeep_lock(catalog.objects):
        return prune_under_lock(catalog, rule, journal, dry_run)


def prune_under_lock(
    catalog: Catalog, rule: Rule, journal: Path | None = None, dry_run: bool = False
) -> Pruned:
    if not dry_run:
        # Finish any interrupted merge first, or deleting a merged shard would expose its old parts.
        tidy(catalog)
    pruned = Pruned()
    objects = catalog.objects
    # Read the journals before the shards, so that a session that moves meanwhile is not missed.
    needed = set() if objects.remote else unpublished_images(Path(objects.url))
    needed |= _prune_shards(catalog, rule, pruned, dry_run)
    before = time.time() - IMAGE_GRACE_SECONDS
    pruned.images = delete_images(objects, needed, before, dry_run=dry_run)
    if journal is not None and (local := Folder(journal)).url != objects.url:
        pruned.images += delete_images(local, unpublished_images(journal), before, dry_run=dry_run)
    return pruned


def _prune_shards(catalog: Catalog, rule: Rule, pruned: Pruned, dry_run: bool) -> set[str]:
    """Delete the shards that match `rule`, and return the images of the shards that stay."""

    def read_columns(shard: Shard) -> tuple[pa.Table, int]:
        file = catalog.peek(shard)
        return file.columns(_COLUMNS), file.size

    # A late reward is written after its shard, so list the rewards before the shards.
    rewards = idle_segments(catalog.objects)
    emptied = catalog.heads()
    expired: list[Shard] = []
    steps: set[int] = set()
    images: set[str] = set()
    owners = _Owners()
    deleted: set[str] = set()
    kept: set[str] = set()
    for shard, _, (rows, size) in catalog.walk(catalog.shards(), read_columns):
        if rule.matches(rows):
            expired.append(shard)
            owners.add(rows)
            deleted.update(rows["session_id"].to_pylist())
            steps.update(steps_of(rows))
            pruned.rows += rows.num_rows
            pruned.size += size
        else:
            emptied.pop(shard.writer, None)
            images |= images_of(rows)
            kept.update(rows["session_id"].to_pylist())
            pruned.shards_kept += 1
    if not (rule.run_ids or rule.everything):
        owners.require_one(catalog.objects)
    pruned.shards = len(expired)
    if not dry_run:
        delete_shards(catalog, expired, steps)
        catalog.forget(emptied)
        catalog.objects.delete(key for key, names in rewards.items() if names.isdisjoint(kept))
        # A new session may take a pruned one's name, and must not get its rewards.
        erase_rewards(catalog.objects, deleted - kept)
    return images


def delete_shards(catalog: Catalog, shards: list[Shard], steps: set[int]) -> None:
    """Delete shards, and their markers in the index. `steps` are those that their rows have."""
    catalog.objects.delete(map(key_of, shards))
    merged = catalog.merged()
    gone = set(shards)
    runs = Merged.of([*shards, *(merged.shards() if merged else ())])
    for step in steps:
        catalog.unmark(step, [mark for mark in catalog.marked(step) if runs.holding(mark) in gone])
    catalog.record(drop=shards)


def unpublished_images(folder: Path) -> set[str]:
    while True:
        before = _adoptions(folder)
        digests = {
            image.digest
            for _, sessions in journaled_sessions(folder)
            for session in sessions
            for node in session.nodes
            for message in node.turn.messages
            for image in message.images
        }
        digests.update(*(images_of(file.rows()) for _, file in unpublished(folder)))
        if _adoptions(folder) == before:
            return digests


def _adoptions(folder: Path) -> list[Path]:
    """Return a listing that changes whenever a gateway moves a journal, or a part of one."""
    return sorted([*writer_folders(folder), *folder.glob("journal/*/0-*"), *folder.glob("journal/*/*/lock")])


def delete_images(objects: Objects, needed: set[str], before: float, *, dry_run: bool = False) -> int:
    """Delete and count the images that are not needed, and that no request has sent since `before`."""
    names = (name for name in objects.names("images") if _is_image(name) and name not in needed)
    count = 0
    # Delete one at a time, to leave little time between checking an image's age and deleting it.
    for key in (f"images/{name}" for name in names):
        with suppress(FileNotFoundError):
            if objects.modified(key) < before:
                count += 1
                if not dry_run:
                    objects.delete([key])
    return count
