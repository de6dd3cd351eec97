"""Crashes, damaged journals, power cuts and full disks."""

import errno
import os
import threading

import pytest

import rolltap
from rolltap.sessions.ids import Slot
from rolltap.store import journal, outbox, segments
from rolltap.store.objects import Folder
from tests.support import stores
from tests.support.stores import names

produce = stores.produce


def endings(store):
    return {row["session_id"]: (row["status"], row["cause"]) for row in rolltap.read(store).to_pylist()}


def full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


async def test_damage_is_reported_and_kept_aside(tmp_path, produce, caplog):
    producer, bystander = produce(tmp_path), produce(tmp_path)
    bystander.turn(bystander.open("elsewhere"))
    producer.finish("sealed")
    producer.turn(producer.turn(producer.turn(producer.open("hit"))))
    producer.turn(producer.open("later"))
    producer.close()
    bystander.close()
    path = min(tmp_path.rglob("*.arrows"))
    path.write_bytes(damaged := path.read_bytes().replace(b"turn 1 of hit", b"turn 1 of hat"))

    producer = produce(tmp_path)
    assert sorted(producer.recovered) == ["elsewhere", "later"]
    assert "is damaged at byte" in caplog.text and "finish as excluded: hit" in caplog.text
    assert (tmp_path / "damaged" / path.parent.name / path.name).read_bytes() == damaged
    # A second crash, before anything is published, changes nothing.
    producer.close()
    await produce(tmp_path).store.flush()
    assert endings(tmp_path) == {"sealed": ("completed", None), "hit": ("excluded", "journal_damaged")}


@pytest.mark.parametrize("kept", [0, 40, "header"])
async def test_a_segment_that_a_power_cut_took(tmp_path, produce, monkeypatch, caplog, kept):
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 1)
    producer = produce(tmp_path)
    producer.turn(producer.turn(producer.open("s1")))
    producer.close()
    path = sorted(tmp_path.rglob("*.arrows"))[1]
    data = path.read_bytes()
    path.write_bytes(data[: data.index(b"\xff\xff\xff\xff", 4) if kept == "header" else kept])
    await produce(tmp_path).store.flush()
    assert endings(tmp_path) == {"s1": ("excluded", "journal_damaged")}
    assert len(list(tmp_path.glob("damaged/*/*"))) == 3


def test_a_worker_adopts_only_the_journals_of_its_slot(tmp_path, produce):
    for producer, name in [(produce(tmp_path, slot=Slot(n, 3)), f"s{n}") for n in range(3)]:
        producer.open(name)
        producer.close()
    for slot, expected in [(Slot(1, 3), ["s1"]), (Slot(0, 2), ["s0", "s2"]), (Slot(), ["s0", "s1", "s2"])]:
        producer = produce(tmp_path, slot=slot)
        assert sorted(producer.recovered) == expected
        producer.close()


def test_no_changed_byte_passes_as_another_event(tmp_path, produce):
    producer = produce(tmp_path)
    producer.finish("s1")
    [path] = tmp_path.rglob("*.arrows")
    sound, data = list(segments.read_segment(path)), path.read_bytes()
    for index in range(0, len(data), 3):
        path.write_bytes(data[:index] + bytes([data[index] ^ 0x41]) + data[index + 1 :])
        read = list(segments.read_segment(path))
        events = [event for event in read if not isinstance(event, segments.Damage)]
        assert all(event in sound for event in events)
        # A last record whose length is wrong cannot be told from a torn one.
        assert events != read or events in (sound, sound[:-1])


def test_a_newer_journal_is_refused_and_not_taken_for_damage(tmp_path, produce, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rolltap.store.rows.FORMAT_VERSION", 99)
        producer = produce(tmp_path)
        producer.open("s1")
        producer.close()
    with pytest.raises(rolltap.RolltapError, match="format version 99"):
        produce(tmp_path)


@pytest.mark.parametrize("target", [(outbox.Outbox, "__init__"), (journal.Journal, "recover")])
def test_a_start_that_fails_leaves_the_journals_to_the_next(tmp_path, produce, monkeypatch, target):
    producer = produce(tmp_path)
    producer.open("s1")
    producer.close()
    with monkeypatch.context() as patch, pytest.raises(rolltap.RolltapError, match="No space"):
        patch.setattr(*target, full)
        produce(tmp_path)
    assert list(produce(tmp_path).recovered) == ["s1"]


@pytest.mark.parametrize("fsync", [False, True])
def test_fsync_puts_each_event_on_the_disk(tmp_path, produce, monkeypatch, fsync):
    producer, synced = produce(tmp_path, fsync=fsync), []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd)))
    producer.turn(producer.open("s1"))
    [path] = tmp_path.rglob("*.arrows")
    assert ((path.stat().st_ino, path.stat().st_size) in [(s.st_ino, s.st_size) for s in synced]) == fsync
    assert (path.parent.stat().st_ino in [s.st_ino for s in synced]) == fsync


@pytest.mark.parametrize(
    "target",
    [(outbox, "write_shard"), (outbox.Outbox, "sync"), (Folder, "put"), (journal.Journal, "release")],
)
@pytest.mark.parametrize("restart", [False, True])
async def test_a_full_disk_delays_a_shard(tmp_path, produce, monkeypatch, target, restart):
    producer = produce(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(*target, full)
        with pytest.raises(rolltap.RolltapError, match="Free some room") as caught:
            await producer.shard("s1")
        assert caught.value.status == 503
        assert names(rolltap.read(tmp_path, include_open=True)) == ["s1"]
        if restart:
            producer.close()
    await (produce(tmp_path) if restart else producer).shard("s2")
    assert names(rolltap.read(tmp_path)) == ["s1", "s2"]


async def test_each_sync_takes_what_was_journaled_off_the_event_loop(tmp_path, produce, monkeypatch):
    monkeypatch.setattr(journal, "SEGMENT_BYTES", 1)
    producer = produce(tmp_path)
    session = producer.turn(producer.open("s1"))
    journaled = {path.stat().st_ino for path in tmp_path.rglob("*.arrows")}
    [folder] = (tmp_path / "journal").iterdir()
    assert len(journaled) == 2
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(rolltap.RolltapError, match="Free some room"):
            await producer.store.sync_journal()

    synced = {}
    monkeypatch.setattr(os, "fsync", lambda fd: synced.update({os.fstat(fd).st_ino: threading.get_ident()}))
    await producer.store.sync_journal()
    assert synced.keys() == journaled | {folder.stat().st_ino}
    assert threading.get_ident() not in synced.values()

    synced.clear()
    await producer.store.sync_journal()
    assert synced == {}
    producer.turn(session)
    await producer.store.sync_journal()
    assert synced.keys() == {max(folder.glob("*.arrows")).stat().st_ino, folder.stat().st_ino}
