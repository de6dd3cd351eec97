"""Forgetting and retention in stores whose gateways have stopped."""

import asyncio
import errno
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import rolltap
from rolltap.checks.store import StoreCheck
from rolltap.errors import ForgettingIncomplete, SessionClosed, StoreUnavailable
from rolltap.sessions.records import Forgotten, Reward
from rolltap.store import forgetting, merging, upkeep_lock
from rolltap.store import s3 as s3_store
from rolltap.store.catalog import Catalog, abandon, abandoned
from rolltap.store.cursor import Cursor
from rolltap.store.forgetting import forget, retain
from rolltap.store.lessons import Lesson, decode_lessons, session_digest
from rolltap.store.reward_log import LateRewards
from rolltap.store.runs import Run
from tests.support import releases, stores
from tests.support.commands import invoke
from tests.support.forgetting import traces
from tests.support.processes import ROOT
from tests.support.stores import Producer, names

s3, produce = stores.s3, stores.produce
# The text of each turn holds its session's ID.
ADA = "ada@example.com"
HERS = ["secret", ADA]
DAY = 24 * 3600


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


async def chat(producer, name, user=None, images=(), finish=True, **spec):
    users = await producer.store.hashed([user] if user else [])
    session = producer.turn(producer.turn(producer.open(name, **spec)), images=images, users=users)
    if finish:
        producer.seal(session)
    return session


async def fill(store, **options):
    """Leave Ada's conversations in every place, each beside another's, and stop the gateway."""
    with closing(Producer(store, **options)) as producer:
        for number in range(3):
            await chat(producer, f"secret-{number}", ADA, [b"secret picture", b"logo"], step=number)
            await chat(producer, f"other-{number}", "bob", [b"logo"], step=number)
            await producer.store.flush()
            if number == 1:
                merging.merge(Catalog(store))
        await chat(producer, "secret-alone", ADA)
        await producer.store.flush()
        await producer.store.reward("secret-0", Reward(0.0, reason="a secret reason"))
        await producer.store.reward("other-0", Reward(5.0))
        producer.store.discard(await chat(producer, "discarded", ADA, [b"secret, discarded"], finish=False))
        await chat(producer, "secret-open", ADA, [b"secret, open"], finish=False)
        await chat(producer, "other-open", "bob", [b"open"], finish=False)
        await chat(producer, "secret-waiting", ADA)
        await chat(producer, "other-waiting")
        producer.store._outbox.deliver = lambda shard: None
        await producer.store.flush()
        await chat(producer, "secret-sealed", ADA)
    abandon(Catalog(store).objects, "run", ["secret-1", "other-1"])
    releases.release(store, "model")
    releases.release(store, "model", lessons=[Lesson(session_digest("secret-1"), 0, (1.0,))])


def others(store, **options):
    rows = rolltap.read(store, **options).to_pylist()
    return [row for row in rows if row["session_id"].startswith("other")]


def faults(store):
    check = StoreCheck(str(store), lambda *fork: None)
    check.run(None)
    return check.faults


async def test_no_file_holds_a_forgotten_user_and_the_other_rows_are_unchanged(store, produce):
    await fill(store)
    before = others(store, include_open=True)
    places = {key.partition("/")[0] for key in traces(HERS, store)}
    assert places == {"shards", "rewards", "images", "journal", "abandoned"} and not traces([ADA], store)

    assert invoke("forget", store, "--user", ADA).startswith(
        "Forgot 7 conversations.\nv2 is the first release"
    )
    assert traces([*HERS, "of discarded"], store) == []
    assert rolltap.read(store, include_open=True).to_pylist() == before
    assert {path.read_bytes() for path in store.glob("images/*")} == {b"logo", b"open"}
    assert abandoned(Catalog(store).objects) == ["other-1"]
    again = invoke("forget", store, "--user", ADA)
    assert again.startswith("Nothing was forgotten") and "v2 is the first" in again

    producer = produce(store)
    assert list(producer.recovered) == ["other-open"]
    for name in ("secret-open", "secret-0"):
        with pytest.raises(SessionClosed):
            producer.open(name)
    await chat(producer, "back", ADA)
    await producer.store.flush()
    invoke("merge", store)
    assert names(rolltap.read(store)) == ["back", "other-0", "other-1", "other-2", "other-waiting"]
    assert names(rolltap.read(store, step=1)) == ["other-1"]


@pytest.mark.real
async def test_a_second_try_finishes_after_a_kill_at_any_step(tmp_path, store, monkeypatch):
    await fill(store)
    before = others(store, include_open=True)
    command = [sys.executable, "-m", "tests.support.forgetting", store, tmp_path / "copies", ADA]
    await asyncio.to_thread(subprocess.run, command, cwd=ROOT, check=True)
    *killed, finished = sorted(tmp_path.glob("copies/*"))
    assert len(killed) > 20 and traces(HERS, finished) == []
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    for copy in killed:
        assert others(copy, include_open=True) == before
        assert forget(Catalog(copy), user=ADA) == Forgotten(7, "v2")
        assert traces(HERS, copy) == []
        assert rolltap.read(copy, include_open=True).to_pylist() == before


@pytest.mark.real
async def test_forgetting_on_s3(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(forgetting, "WAIT_SECONDS", 0)
    store, folder = s3.new_store(), tmp_path / "journal"
    await fill(store, journal=folder)
    before = others(store)
    elsewhere = folder.rename(tmp_path / "on another machine")
    with pytest.raises(ForgettingIncomplete, match=f"the journal folder {folder}"):
        forget(Catalog(store), user=ADA)
    assert rolltap.read(store).to_pylist() == before and traces(HERS, elsewhere)

    printed = invoke("forget", store, "--user", ADA, "--journal", elsewhere)
    assert printed.startswith("Forgot 7 conversations.\nv2")
    assert traces(HERS, store, elsewhere) == []
    assert rolltap.read(store).to_pylist() == before
    assert len(Catalog(store).objects.names("images")) == 1


@pytest.mark.real
async def test_a_shard_on_s3_that_is_replaced_between_two_ranges_is_read_again(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_store, "_TAIL_BYTES", 1000)
    store = s3.new_store()
    with closing(Producer(store, journal=tmp_path)) as producer:
        await producer.shard("secret", "other", tokens=5000)
    catalog, tries = Catalog(store), []

    def read(shard):
        file = catalog.peek(shard)
        if not tries:
            tries.append(forget(catalog, session_id="secret"))
        return names(file.columns(["session_id"]))

    assert [rows for _, _, rows in catalog.walk(catalog.shards(), read)] == [["other"]]


@pytest.mark.real
async def test_gateways_agree_on_a_hash_even_if_one_starts_while_s3_is_down(s3, produce, tmp_path):
    store = s3.new_store()
    first, second = produce(store, journal=tmp_path / "a"), produce(store, journal=tmp_path / "b")
    hashed = await first.store.hashed([ADA])
    assert hashed == await second.store.hashed([ADA]) != await produce(tmp_path / "own").store.hashed([ADA])
    with s3.down():
        assert await produce(store, journal=tmp_path / "a").store.hashed([ADA]) == hashed
        new = produce(store, journal=tmp_path / "c")
        with pytest.raises(StoreUnavailable):
            await new.store.hashed([ADA])
    assert await new.store.hashed([ADA]) == hashed


async def test_readers_part_of_the_way_through_neither_repeat_nor_miss(store):
    catalog = Catalog(store)
    cursor, late = Cursor(catalog), LateRewards(catalog.objects)

    def advance():
        return [name for _, skip, file in cursor.advance(catalog.load) for name in names(file.rows(skip))]

    with closing(Producer(store)) as producer:
        await producer.shard("a", "secret")
        await producer.store.reward("secret", Reward(0.0, reason="secret"))
        assert advance() == ["a", "secret"] and late.refresh() == {"secret"}
        await producer.shard("b", "c")
        await producer.store.reward("b", Reward(2.0))
    merging.merge(catalog)
    assert forget(catalog, session_id="secret") == Forgotten(1)
    assert advance() == ["b", "c"] and late.refresh() == {"b"}


@pytest.mark.real
@pytest.mark.parametrize("remote", [False, True])
async def test_forgetting_waits_for_a_merge_that_has_read_the_rows(request, tmp_path, monkeypatch, remote):
    store = request.getfixturevalue("s3").new_store() if remote else tmp_path / "store"
    with closing(Producer(store, journal=tmp_path / "journal")) as producer:
        await producer.shard("secret", "a")
        await producer.shard("b")
    write, busy, started = merging.write_shard, upkeep_lock._take, []
    is_waiting = threading.Event()

    def write_late(*arguments):
        monkeypatch.setattr(upkeep_lock, "_take", lambda *given: is_waiting.set() or busy(*given))
        started.append(pool.submit(forget, Catalog(store), session_id="secret"))
        assert is_waiting.wait(20)
        with (
            pytest.raises(upkeep_lock.UpkeepBusy),
            upkeep_lock.upkeep_lock(Catalog(store).objects, give_up=is_waiting),
        ):
            pass
        write(*arguments)

    monkeypatch.setattr(merging, "write_shard", write_late)
    with ThreadPoolExecutor() as pool:
        assert merging.merge(Catalog(store)).written == 1
    assert started[0].result() == Forgotten(1)
    assert traces(["secret"], store, tmp_path / "journal") == [] and names(rolltap.read(store)) == ["a", "b"]


@pytest.mark.real
async def test_a_gateway_that_does_not_answer_is_named(store, produce, monkeypatch):
    monkeypatch.setattr(forgetting, "WAIT_SECONDS", 0)
    producer = produce(store)
    await chat(producer, "secret", ADA, [b"secret"], finish=False)
    with pytest.raises(ForgettingIncomplete, match=producer.store.name):
        forget(Catalog(store), user=ADA)
    producer.close()
    assert forget(Catalog(store), user=ADA) == Forgotten(1) and traces(HERS, store) == []


@pytest.mark.real
async def test_damaged_journals_and_their_copies(store, produce):
    with closing(Producer(store)) as producer:
        await chat(producer, "other", finish=False)
        producer.turn(
            await chat(producer, "secret", ADA, finish=False), users=await producer.store.hashed([ADA])
        )
    [segment] = store.glob("journal/*/*.arrows")
    segment.write_bytes(segment.read_bytes().replace(b"turn 1 of secret", b"TURN 1 of secret"))
    unread = Path(shutil.copytree(store, store.with_name("unread")))
    Producer(store).close()
    assert any(key.startswith("damaged/") for key in traces(HERS, store))
    for folder in (store, unread):
        assert forget(Catalog(folder), user=ADA) == Forgotten(1) and traces(HERS, folder) == []
        # The lost record may have been the other session's, which is still excluded for that.
        await produce(folder).store.flush()
        assert rolltap.read(folder)["cause"].to_pylist() == ["journal_damaged"]
    assert any(key.startswith("damaged/") for key in traces(["turn 1 of other"], store))


@pytest.mark.real
@pytest.mark.parametrize("release", ["v1", "v1-runs"])
def test_each_session_of_a_released_store_can_be_forgotten(tmp_path, release):
    store = Path(shutil.copytree(ROOT / "tests/stores" / release / "store", tmp_path / "store"))
    rows = rolltap.read(store, include_open=True).to_pylist()
    assert forget(Catalog(store), user=ADA) == Forgotten(0)
    for name in dict.fromkeys(row["session_id"] for row in rows):
        assert forget(Catalog(store), session_id=name) == Forgotten(1)
        rows = [row for row in rows if row["session_id"] != name]
        assert rolltap.read(store, include_open=True).to_pylist() == rows
        assert faults(store) == []
        assert traces([name if len(name) > 30 else f'"{name}"'], store) == []


@pytest.mark.real
async def test_a_runs_folder(store, monkeypatch):
    monkeypatch.setattr(forgetting, "WAIT_SECONDS", 0)
    with closing(Producer(store)) as producer:
        await producer.shard("secret", "other", run_id="r")
    run = Run(store, "r")
    lines = [
        {"type": "result", "session_id": name, "result": f"{name} answer"} for name in ("secret", "other")
    ]
    text = "".join(json.dumps(line) + "\n" for line in lines)
    old_ledger = json.dumps([["secret", [1.0]], ["other", [0.0]]]) + "\n"
    run.write_files({"results.jsonl": text, "rollouts.jsonl": text, "learned.jsonl": old_ledger})
    for name in ("secret", "other"):
        (run.folder / "rollouts" / name).mkdir(parents=True)
        (run.folder / "rollouts" / name / "stdout").write_text(f"{name} output")
    log = run.log("rollouts", object)
    assert log.lock()
    with pytest.raises(ForgettingIncomplete, match="the run r, which is going on"):
        forget(Catalog(store), session_id="secret")
    log.unlock()
    assert forget(Catalog(store), session_id="secret") == Forgotten(1)
    assert traces(["secret"], store) == []
    assert log.read() == run.log("results", object).read() == lines[1:]
    assert decode_lessons((run.folder / "learned.jsonl").read_bytes()) == decode_lessons(old_ledger.encode())
    assert (run.folder / "rollouts/other/stdout").read_text() == "other output"


@pytest.mark.real
async def test_users_of_another_key_are_not_taken_for_absent(tmp_path, store):
    await fill(store)
    shutil.copytree(store / "shards", tmp_path / "copy/shards")
    with pytest.raises(ForgettingIncomplete, match="another key"):
        forget(Catalog(tmp_path / "copy"), user=ADA)


@pytest.mark.parametrize("flags", [[], ["--user", "a", "--session", "b"], ["--user", ""]])
def test_forget_refuses_what_is_unclear(store, flags):
    (store / "shards").mkdir(parents=True)
    with pytest.raises(rolltap.RolltapError, match="Say what to forget"):
        invoke("forget", store, *flags)


async def aged(store):
    with closing(Producer(store)) as producer:
        then = time.time() - 3 * DAY
        producer.seal(
            await chat(producer, "secret-0", images=[b"secret"], finish=False, opened_at=then), then
        )
        await producer.store.flush()
        first_writer = producer.store.name
    with closing(Producer(store)) as producer:
        await chat(producer, "secret-1", opened_at=then, run_id="r")
        await producer.store.flush()
        await chat(producer, "other", images=[b"logo"])
        await producer.store.flush()
        await producer.store.reward("secret-1", Reward(0.0, reason="secret"))
        await producer.store.reward("other", Reward(2.0))
        producer.store.discard(producer.open("secret-discarded", then))
        await chat(producer, "secret-open", finish=False, opened_at=then)
    assert merging.merge(Catalog(store)).written == 1
    return first_writer


@pytest.mark.real
async def test_retention_takes_old_conversations_from_merged_shards_and_frees_their_names(store, produce):
    await aged(store)
    releases.release(store, "model")
    before, released = others(store), Catalog(store).objects.entries("releases")
    retain(Catalog(store), 2 * DAY, 3600, threading.Event())
    assert traces(["secret"], store) == []
    assert rolltap.read(store, include_open=True).to_pylist() == before
    assert Catalog(store).objects.entries("releases") == released

    # Another worker finds the work done.
    files = Catalog(store).objects.entries("forgetting")
    retain(Catalog(store), 2 * DAY, 3600, threading.Event())
    assert Catalog(store).objects.entries("forgetting") == files
    producer = produce(store)
    for name in ("secret-discarded", "secret-open"):
        producer.open(name)


@pytest.mark.real
async def test_on_a_full_disk_forgetting_says_so_and_retention_makes_room(store, monkeypatch):
    writer = await aged(store)
    write = Path.write_bytes

    def write_if_room(path, data):
        if any(store.glob(f"shards/{writer}*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_if_room)
    with pytest.raises(StoreUnavailable, match=r"No space left.*try again"):
        forget(Catalog(store), session_id="other")
    retain(Catalog(store), 2 * DAY, 3600, threading.Event())
    assert traces(["secret"], store) == [] and names(rolltap.read(store)) == ["other"]


@pytest.mark.real
async def test_retention_spares_a_runs_rollouts_and_their_late_rewards(store):
    attempt = {"run_id": "r", "task_id": "t", "attempt": 0}
    with closing(Producer(store)) as producer:
        await chat(producer, "rollout", **attempt)
        await chat(producer, "secret", run_id="app", group_id="g")
        await producer.store.flush()
        await producer.store.reward("rollout", Reward(-3.0))
        await chat(producer, "running", finish=False, **attempt)
    retain(Catalog(store), -DAY, 3600, threading.Event())
    assert traces(["secret"], store) == []
    rows = rolltap.read(store, include_open=True).to_pylist()
    assert {row["session_id"]: row["reward"] for row in rows} == {"rollout": -3, "running": None}
    with closing(Producer(store)) as producer:
        assert producer.store.receipt("rollout")


async def test_a_pruned_sessions_late_reward_does_not_reach_a_new_one_of_its_name(store, produce):
    with closing(Producer(store)) as producer:
        await producer.shard("ticket", run_id="old")
        await producer.shard("other")
        for name in ("ticket", "other"):
            await producer.store.reward(name, Reward(5.0))
    invoke("prune", store, "--run-id", "old")
    for folder in ("journal", "names"):
        shutil.rmtree(store / folder)
    await produce(store).shard("ticket")
    assert rolltap.read(store)["reward"].to_pylist() == [5, 1]
