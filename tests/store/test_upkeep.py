"""A store that grows for a week: reading by step, merging and pruning."""

import asyncio
import itertools
import os
import shutil
import threading
import time

import pyarrow as pa
import pytest

import rolltap
from rolltap.store import catalog, merging, reader
from rolltap.store.catalog import Catalog
from rolltap.store.images import write_image
from rolltap.store.objects import Folder
from rolltap.store.reward_log import LateRewards
from tests.support import stores
from tests.support.commands import invoke
from tests.support.rig import user, wait_until
from tests.support.stores import names

produce = stores.produce


class Killed(BaseException):
    pass


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


async def fill(producer, count, prefix="s"):
    """A shard for each session, and three sessions a step."""
    for number in range(count):
        await producer.shard(f"{prefix}{number:02d}", step=number // 3, run_id=prefix)
    return [f"{prefix}{number:02d}" for number in range(count)]


def globbed(store):
    return names(pa.concat_tables(pa.ipc.open_file(p).read_all() for p in store.glob("shards/*.arrow")))


def spy(monkeypatch, method):
    keys, real = [], getattr(Folder, method)
    monkeypatch.setattr(Folder, method, lambda self, key: keys.append(key) or real(self, key))
    return keys


async def test_a_step_a_follower_and_a_writer_touch_only_their_shards(store, produce, monkeypatch):
    first, second = produce(store), produce(store)
    await fill(first, 12)
    follower = rolltap.read(store, follow=True)
    next(follower)
    listed, loaded = spy(monkeypatch, "names"), spy(monkeypatch, "load")
    assert names(rolltap.read(store, step=3)) == ["s09", "s10", "s11"]
    assert len(loaded) == 3
    assert names(rolltap.read(store, step=[0, 99], session_id=["s01", "s04"])) == ["s01"]

    await first.shard("late")
    assert names(next(follower)) == ["late"]
    await asyncio.to_thread(wait_until, lambda: second.store.catch_up() or second.store.receipt("late"))
    assert second.store.receipt("s00").summary.reward == 1
    assert "shards" not in listed
    assert len(list(store.glob("index/heads/*"))) == 1


async def test_flush_names_only_the_latest_shards(store, produce, monkeypatch):
    monkeypatch.setattr("rolltap.store.writer._NAMES_PER_FLUSH", 2)
    producer = produce(store)
    await fill(producer, 4)
    assert await producer.store.flush() == sorted(path.name for path in store.glob("shards/*"))[-2:]


@pytest.mark.parametrize("bad", [{"step": "3"}, {"step": -1}, {"step": 1.5}, {"step": 2**63}, {"run_id": 3}])
def test_a_filter_of_the_wrong_type_is_refused(store, bad):
    with pytest.raises(rolltap.RolltapError, match="takes"):
        rolltap.read(store, **bad)


async def test_filtered_rows_stay_mapped(store, produce, monkeypatch):
    producer = produce(store)
    for number in range(8):
        producer.finish(f"s{number}", tokens=100_000, group_id=f"g{number % 2}")
    await producer.store.flush()
    await producer.shard("small", group_id="g1")
    before = pa.total_allocated_bytes()
    rows = rolltap.read(store, group_id="g1")
    assert names(rows) == ["s1", "s3", "s5", "s7", "small"]
    assert pa.total_allocated_bytes() - before < 100_000 < rows.nbytes
    monkeypatch.setattr(reader, "_MAPPED_SHARDS", 1)
    monkeypatch.setattr(reader, "_CHUNKS_AT_ONCE", 2)
    assert rolltap.read(store, group_id="g1") == rows


async def test_merging_changes_no_row_and_no_answer(store, produce, monkeypatch):
    first, second = produce(store), produce(store)
    everything = await fill(first, 9, "a") + await fill(second, 4, "b")
    before, follower = rolltap.read(store), rolltap.read(store, follow=True)
    by_step = rolltap.read(store, step=1, follow=True)
    assert (names(next(follower)), names(next(by_step))) == (everything, ["a03", "a04", "a05", "b03"])
    await first.shard("new", step=1)

    size = max(path.stat().st_size for path in store.glob("shards/*"))
    monkeypatch.setattr(merging, "MERGED_BYTES", 5 * size)
    assert invoke("merge", store) == "Merged 14 shards into 3.\n"
    monkeypatch.undo()
    assert invoke("merge", store) == "Merged 2 shards into 1.\n"
    assert invoke("merge", store) == "Nothing to merge.\n"

    assert rolltap.read(store, session_id=everything) == before
    assert globbed(store) == [*everything, "new"]
    assert names(next(follower)) == names(next(by_step)) == ["new"]
    assert names(rolltap.read(store, step=1)) == ["a03", "a04", "a05", "b03", "new"]
    assert len(list(store.glob("index/steps/0/*"))) == 4
    for producer in (first, produce(store)):
        assert producer.store.receipt("a04").outcome.reward == 1
        assert await producer.store.shard_rows("a04") == rolltap.read(store, session_id="a04")


def test_a_gateway_answers_for_merged_and_pruned_sessions(rig):
    for name in ("s1", "s2"):
        rig.say("hello")
        rig.chat([user("go")], name)
        rig.finish(name, reward=1)
    rows = rig.http.get("/sessions/s1/rows").content
    invoke("merge", rig.store)
    assert pa.ipc.open_stream(rig.http.get("/sessions/s1/rows").content).read_all() == (
        pa.ipc.open_stream(rows).read_all()
    )
    invoke("prune", rig.store, "--older-than", "0s", "--all")
    assert rig.http.get("/sessions/s1/rows").json()["error"]["code"] == "rows_pruned"
    assert rig.http.post("/sessions/s1/finish", json={"reward": 1}).status_code == 200
    assert rig.http.post("/sessions/s1/finish", json={"reward": 0}).status_code == 409
    assert rig.post({"messages": [user("go")]}).status_code == 410


async def test_a_merge_killed_at_any_point_shows_each_row_once(tmp_path, store, produce, monkeypatch):
    everything = await fill(produce(store), 4)
    put, delete = Folder.put, Folder.delete
    for survived in itertools.count():
        copy, changes = shutil.copytree(store, tmp_path / str(survived)), iter(range(survived))

        def change(real, *arguments, changes=changes):
            if next(changes, None) is None:
                raise Killed
            real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Folder, "put", lambda *arguments: change(put, *arguments))
            patch.setattr(Folder, "delete", lambda self, keys: [change(delete, self, [key]) for key in keys])
            try:
                merging.merge(Catalog(copy))
                break
            except Killed:
                pass
        assert names(rolltap.read(copy)) == names(next(rolltap.read(copy, follow=True))) == everything
        assert names(rolltap.read(copy, step=0)) == everything[:3]
        merging.merge(Catalog(copy))
        assert (globbed(copy), len(list(copy.glob("shards/*")))) == (everything, 1)
    assert survived > 6


@pytest.mark.parametrize("step", [None, [0, 1]])
@pytest.mark.parametrize("opened", [0, 2])
async def test_a_merge_in_the_middle_of_a_read(store, produce, monkeypatch, step, opened):
    everything = await fill(produce(store), 5)
    load, count = Folder.load, itertools.count()

    def interrupted(self, key):
        if next(count) == opened:
            merging.merge(Catalog(store))
        return load(self, key)

    monkeypatch.setattr(Folder, "load", interrupted)
    assert names(rolltap.read(store, step=step)) == everything


async def test_a_listing_that_misses_both_parts_and_whole(store, produce, monkeypatch):
    everything = await fill(produce(store), 3)
    invoke("merge", store)
    monkeypatch.setattr(Catalog, "files", lambda self: [])
    assert names(rolltap.read(store)) == everything


async def test_merges_that_cut_differently(store, produce):
    everything = await fill(produce(store), 8)
    shards = Catalog(store)
    pieces = list(merging._pieces(shards))
    saved = {path: path.read_bytes() for path in store.glob("shards/*")}
    merging._replace(shards, pieces[:5], LateRewards(shards.objects), lambda: None)
    for path in sorted(saved)[2:5]:
        path.write_bytes(saved[path])
    merging._replace(shards, pieces[2:], LateRewards(shards.objects), lambda: None)
    assert len(globbed(store)) == 11
    for _ in range(2):
        assert names(rolltap.read(store)) == everything
        assert [names(rolltap.read(store, step=n)) for n in range(3)] == [
            everything[n : n + 3] for n in (0, 3, 6)
        ]
        invoke("merge", store)
    assert globbed(store) == everything


async def test_writers_mergers_and_readers_all_at_once(store, produce, monkeypatch):
    monkeypatch.setattr(reader, "_POLL_SECONDS", 0.001)
    monkeypatch.setattr(merging, "MERGED_BYTES", 100_000)
    producers, done = [produce(store), produce(store)], threading.Event()

    def merge():
        while not done.wait(0.005):
            merging.merge(Catalog(store))

    def follow():
        seen = []
        for table in rolltap.read(store, follow=True):
            if len(seen := seen + names(table)) >= 40:
                return sorted(seen)

    def reread():
        last = set()
        while not done.wait(0.005):
            now = names(rolltap.read(store))
            assert len(set(now)) == len(now) and last <= set(now)
            last = set(now)

    jobs = asyncio.gather(*map(asyncio.to_thread, (follow, merge, reread)))
    try:
        first, second = await asyncio.gather(fill(producers[0], 20, "a"), fill(producers[1], 20, "b"))
    finally:
        done.set()
    assert (await jobs)[0] == names(rolltap.read(store)) == first + second


async def test_shards_copied_without_their_index(tmp_path, store, produce):
    await fill(produce(store), 6)
    copy = tmp_path / "copy"
    shutil.copytree(store / "shards", copy / "shards")
    max(copy.glob("shards/*")).rename(copy / "shards/mine.arrow")
    assert names(rolltap.read(copy, step=1)) == ["s03", "s04", "s05"]
    assert produce(copy).store.has_ended("s05")
    assert invoke("merge", copy) == "Merged 5 shards into 1.\n"
    assert names(rolltap.read(copy, step=1)) == ["s03", "s04", "s05"]

    (copy / "index/catalog.json").write_text('{"format_version": 99, "writers": 0}')
    with pytest.raises(rolltap.RolltapError, match="format version 99"):
        rolltap.read(copy)


@pytest.mark.parametrize("far_behind", [0, 1000])
async def test_pruning_takes_whole_shards_that_meet_every_limit(store, produce, monkeypatch, far_behind):
    monkeypatch.setattr(catalog, "_FAR_BEHIND", far_behind)
    producer, long_ago = produce(store), time.time() - 3 * 86400
    await producer.shard("first")
    follower = rolltap.read(store, follow=True)
    next(follower)
    await producer.shard("old", at=long_ago, step=0, run_id="r")
    producer.finish("old-but-beside-new", at=long_ago, step=1)
    await producer.shard("new", step=2)
    await producer.shard("other-run", step=0, run_id="q")

    assert invoke("prune", store, "--before-step", 2, "--all", "--dry-run").startswith(
        "Would delete 2 shards (2 rows"
    )
    assert invoke("prune", store, "--older-than", "4d").startswith("Deleted 0 shards")
    assert invoke("prune", store, "--before-step", 2, "--run-id", "r").startswith("Deleted 1 shards")
    assert invoke("prune", store, "--older-than", "2d").endswith("leaving 3 shards.\n")
    assert names(next(follower)) == ["new", "old-but-beside-new", "other-run"]
    assert names(rolltap.read(store, step=0)) == ["other-run"]

    invoke("merge", store)
    invoke("prune", store, "--older-than", "0s", "--all")
    left = [str(path.relative_to(store)) for path in store.glob("[si]*/**/*") if path.is_file()]
    assert [path for path in left if "lock" not in path] == ["index/catalog.json"]
    await producer.shard("after")
    assert names(next(follower)) == names(rolltap.read(store)) == ["after"]


async def test_pruning_deletes_the_images_that_nothing_needs(store, produce, monkeypatch):
    producer = produce(store)
    for step, shown in enumerate([[b"pruned", b"shared"], [b"shared", b"kept"]]):
        await producer.shard(f"s{step}", step=step, images=shown)
    producer.turn(producer.open("open"), images=[b"open"])
    producer.store.discard(producer.turn(producer.open("discarded"), images=[b"discarded"]))
    monkeypatch.setattr(Catalog, "publish", lambda *arguments: (store / "missing").stat())
    with pytest.raises(rolltap.RolltapError):
        await producer.shard("waiting", images=[b"waiting"])
    (store / "images/notes.txt").write_bytes(b"not ours")
    for path in store.glob("images/*"):
        os.utime(path, (0, 0))
    write_image(store, b"still being sampled")

    assert "and 2 images" in invoke("prune", store, "--before-step", 1, "--all", "--dry-run")
    assert "and 2 images" in invoke("prune", store, "--before-step", 1, "--all")
    left = {path.read_bytes() for path in store.glob("images/*")}
    assert left == {b"shared", b"kept", b"open", b"waiting", b"not ours", b"still being sampled"}


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        ([], "Say what"),
        (["--older-than", "7"], "such as 7d"),
        (["--run-id", "r"], "not a Rolltap store"),
        (["--all"], "Say what"),
        (["--all", "--run-id", "r"], "only one"),
    ],
)
def test_prune_refuses_what_is_unclear(store, arguments, advice):
    with pytest.raises(rolltap.RolltapError, match=advice):
        invoke("prune", store, *arguments)


@pytest.mark.parametrize(
    "limit", [["--before-step", 2], ["--older-than", "1d"], ["--before-step", 2, "--dry-run"]]
)
async def test_prune_asks_before_it_takes_several_runs(store, produce, limit):
    producer = produce(store)
    await producer.shard("a0", "a1", run_id="a", step=0, at=time.time() - 3 * 86400)
    await producer.shard("b0", run_id="b", step=1, at=time.time() - 3 * 86400)
    await producer.shard("c9", run_id="c", step=9)
    with pytest.raises(rolltap.RolltapError, match=r"run a: 2 rows\n  the run b: 1 rows\n.*--run-id.*--all"):
        invoke("prune", store, *limit)
    assert names(rolltap.read(store)) == ["a0", "a1", "b0", "c9"]
    # The other runs do not count when none of their shards would go.
    assert invoke("prune", store, "--before-step", 1).startswith("Deleted 1 shards")
    assert invoke("prune", store, "--before-step", 10, "--all").startswith("Deleted 2 shards")


@pytest.mark.parametrize("rating", [{"reward": 0}, {"turn_rewards": [1]}], ids=["session", "turn"])
@pytest.mark.parametrize("late", [False, True], ids=["at the finish", "late"])
def test_prune_asks_before_it_takes_an_apps_ratings(rig, rating, late):
    rig.say("hello", "hello")
    rig.chat([user("go")], "unrated")
    rig.finish("unrated")
    assert invoke("prune", rig.store, "--older-than", "0s").startswith("Deleted 1 shards")

    rig.chat([user("go")], "rated")
    rig.finish("rated", **{} if late else rating)
    if late:
        rig.http.post("/sessions/rated/reward", json=rating).raise_for_status()
    with pytest.raises(rolltap.RolltapError, match="an app's conversations: 1 rated sessions"):
        invoke("prune", rig.store, "--older-than", "0s")
    assert rolltap.read(rig.store)["reward"].null_count == 0 and names(rolltap.read(rig.store)) == ["rated"]
    assert invoke("prune", rig.store, "--older-than", "0s", "--all").startswith("Deleted 1 shards")
