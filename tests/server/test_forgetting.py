"""Forgetting, retention and unrecorded calls, on running gateways."""

import asyncio
import os
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import rolltap
from rolltap.config import GatewayConfig
from rolltap.errors import SetupError
from rolltap.sessions.records import Forgotten
from rolltap.store import replay, writer
from rolltap.store.catalog import Catalog
from rolltap.store.lessons import session_digest
from rolltap.store.outbox import Outbox
from rolltap.store.tombstones import Tombstone, Tombstones
from tests.support import models, releases, stores
from tests.support import rig as rigs
from tests.support.commands import invoke
from tests.support.forgetting import traces
from tests.support.processes import WITHOUT_TORCH, serving
from tests.support.ratings import rate
from tests.support.rig import Rig, assistant, user, wait_until
from tests.support.scripted import Say
from tests.support.stores import names
from tests.support.vision import expand_as_qwen, noise, parts
from tests.trainers.test_ratings import Follower

quick_ticks, s3 = rigs.quick_ticks, stores.s3
pytestmark = pytest.mark.usefixtures("quick_ticks")
ADA = "ada@example.com"
SECRET = "Xylophone quagmire 4711"
HERS = [SECRET, ADA]
UNRECORDED = {"X-Rolltap-Record": "false"}


def say(rig, key, text=SECRET, headers=None, **fields):
    rig.say(f"Noted: {text}")
    return rig.post({"messages": [user(text)]} | fields, key, headers=headers or {}).raise_for_status()


def forget(rig, **body):
    return rig.http.post("/forget", json=body).raise_for_status().json()


def tokens_of(rig):
    ids = rig.tokenizer.encode(SECRET, add_special_tokens=False)
    return struct.pack(f"<{len(ids)}i", *ids)


def test_each_api_names_its_user_and_only_a_hash_is_stored(rig):
    chat, responses, messages = "/v1/chat/completions", "/v1/responses", "/v1/messages"
    calls = [
        (chat, {"messages": [user(SECRET)], "user": ADA}),
        (chat, {"messages": [user(SECRET)], "user": 7, "safety_identifier": ADA}),
        (responses, {"input": SECRET, "user": ADA}),
        (responses, {"input": SECRET, "safety_identifier": ADA}),
        (messages, {"messages": [user(SECRET)], "metadata": {"user_id": ADA}}),
    ]
    for number, (path, body) in enumerate(calls):
        rig.say("Noted.")
        rig.post(body, f"s{number}", path).raise_for_status()
    # A session may have several users.
    rig.open("shared")
    say(rig, "shared", "Hello.", user="bob")
    say(rig, "shared", user=ADA)
    say(rig, "other", "Hello.", user="bob")
    assert traces([ADA], rig.store) == [] and traces([tokens_of(rig)], rig.store)

    assert forget(rig, user=ADA) == {"sessions": 6, "first_release": None}
    assert traces([*HERS, tokens_of(rig)], rig.store) == []
    assert rig.post({"messages": [user(SECRET)]}, "s0").status_code == 410
    assert len(rig.finish("other")) == 1
    assert forget(rig, user=ADA)["sessions"] == 0


@pytest.mark.real
@pytest.mark.parametrize("remote", [False, True])
async def test_forgetting_beside_running_and_stopped_gateways(request, tmp_path, remote):
    store = request.getfixturevalue("s3").new_store() if remote else tmp_path / "store"
    folders = [tmp_path / name for name in "abc"] if remote else [None] * 3
    first, second, stopped = gateways = [Rig(store, journal=folder) for folder in folders]
    request.addfinalizer(lambda: [rig.close() for rig in gateways])
    if remote:
        # The second stands for another machine, whose folder only its own gateway can purge.
        (folders[1] / "store.txt").unlink()
    replies = []
    for number, rig in enumerate(gateways):
        replies.append(say(rig, f"hers-{number}", user=ADA).json()["id"])
        say(rig, f"open-{number}", user=ADA)
        say(rig, f"other-{number}", "Hello.", user="bob")
        say(rig, f"other-open-{number}", "Hello.")
        for name in (f"hers-{number}", f"other-{number}"):
            rig.http.post(f"/sessions/{name}/finish", json={"reason": f"{name} finished"}).raise_for_status()
        rig.http.post("/flush").raise_for_status()
    rate(second, replies[0], 1, reason=SECRET)
    rate(second, "other-0", 1)
    stopped.stop()
    before = [row for row in rolltap.read(store).to_pylist() if row["session_id"].startswith("other")]
    held = second.say(Say(f"{SECRET} and so on", hold_after=1))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(second.post, {"messages": [user(SECRET)], "user": ADA}, "EMPTY")
        wait_until(lambda: len(second.ledger) == 5)
        assert await first.gateway.forget(user=ADA) == Forgotten(7)
        assert running.result().status_code == 410
        held.release.set()
    everywhere = [store, *filter(None, folders)]
    assert traces([*HERS, "hers-", tokens_of(first)], *everywhere) == []
    assert rolltap.read(store).to_pylist() == before
    for rig in (first, second):
        assert rig.http.post(f"/sessions/{replies[0]}/reward", json={"reward": 1}).status_code == 404
        assert rig.http.post("/sessions/hers-0/reward", json={"reason": SECRET}).status_code == 404

    first.stop()
    first.start()
    stopped.start()
    for number, rig in enumerate(gateways):
        assert rig.http.post(f"/sessions/other-open-{number}/finish").json()["turns"] == 1
    say(first, "back", "It is me again.", user=ADA)
    first.http.post("/sessions/back/finish").raise_for_status()
    for rig in gateways:
        rig.http.post("/flush").raise_for_status()
    assert names(rolltap.read(store)) == [
        "back",
        *(f"other-{part}{n}" for part in ("", "open-") for n in range(3)),
    ]
    assert traces([*HERS, "hers-"], *everywhere) == []


@pytest.mark.real
def test_a_shard_that_waits_for_the_store_is_published_without_the_forgotten(rig, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Outbox, "deliver", lambda *arguments: None)
        for name, text, who in [("alone", SECRET, ADA), ("hers", SECRET, ADA), ("other", "Hello.", "bob")]:
            say(rig, name, text, user=who)
            rig.http.post(f"/sessions/{name}/finish").raise_for_status()
        rig.http.post("/flush").raise_for_status()
        assert invoke("forget", rig.store, "--user", ADA).startswith("Forgot 2 conversations.\nNo release")
        assert traces(HERS, rig.store) == []
    assert [row["session_id"] for row in rig.shard_rows()] == ["other"]


@pytest.mark.real
def test_a_gateway_that_has_obeyed_does_so_again_for_a_journal_that_it_adopts(make_rig):
    survivor, stopped = make_rig(), make_rig()
    say(stopped, "hers")
    say(stopped, "other", "Hello.")
    stopped.stop()
    tombstones = Tombstones(Catalog(survivor.store).objects)
    tombstone = tombstones.lay(Tombstone(session_digest("hers"), time.time(), session_id="hers"))
    tombstones.begin_round(tombstone, is_last=False)

    def has_answered():
        return any(survivor.store.glob("journal/*/obeyed-*"))

    wait_until(has_answered)
    assert traces(HERS, survivor.store)
    say(survivor, "other", "Again.")
    wait_until(has_answered)
    assert traces(HERS, survivor.store) == [] and survivor.summary("other")["turns"] == 2


@pytest.mark.real
def test_a_reward_that_is_under_way_does_not_come_back(rig, monkeypatch):
    say(rig, "hers", user=ADA)
    rig.finish("hers")
    check, is_checked, is_forgotten = writer.StoreWriter._unpruned, threading.Event(), threading.Event()

    def check_slowly(*arguments):
        receipt = check(*arguments)
        is_checked.set()
        assert is_forgotten.wait(60)
        return receipt

    monkeypatch.setattr(writer.StoreWriter, "_unpruned", check_slowly)
    with ThreadPoolExecutor() as pool:
        late = pool.submit(rig.http.post, "/sessions/hers/reward", json={"reward": 1, "reason": SECRET})
        assert is_checked.wait(20)
        forget(rig, session_id="hers")
        is_forgotten.set()
    assert late.result().status_code == 404 and traces(HERS, rig.store) == []


@pytest.mark.real
def test_only_the_admin_may_forget(make_rig):
    rig = make_rig(admin_key="admin", app_key="app")
    assert rig.post({"user": ADA}, "app", "/forget").status_code == 401
    for body in ({}, {"user": ""}, {"user": ADA, "session_id": "s1"}, {"users": [ADA]}):
        assert rig.post(body, "admin", "/forget").status_code == 400


@pytest.mark.real
async def test_a_running_follower_learns_nothing_from_the_forgotten(make_rig):
    rig = make_rig(None, models.SMOLLM2)
    for name, text in [("other", "Hello."), ("hers", SECRET)]:
        reply = say(rig, name, text, user=name).json()["id"]
        rig.finish(name)
        rate(rig, reply, 1)
    follower = await Follower(rig).start()
    forget(rig, user="hers")
    assert [row.session_id for row in await follower.step()] == ["other"]
    assert await follower.step() is None
    assert len(follower.source.lessons) == 1


@pytest.mark.real
def test_images_of_failed_running_and_unrecorded_calls(make_rig, tiny_qwen):
    rig = make_rig(None, tiny_qwen)
    rig.engine.expand = expand_as_qwen(rig.tokenizer)
    failed, running, unrecorded = noise(1), noise(2), noise(3)
    rig.say("A picture.")
    rig.post({"messages": [user(parts(unrecorded, "What?"))]}, headers=UNRECORDED).raise_for_status()
    assert len(rig.ledger[-1].request["image_data"]) == 1 and not (rig.store / "images").exists()

    too_long = {"messages": [user(parts(failed, "word " * 100_000))], "user": ADA}
    assert rig.post(too_long, "hers").status_code == 400 and traces([failed], rig.store)
    held = rig.say(Say("Still looking at it", hold_after=1))
    with ThreadPoolExecutor() as pool:
        call = pool.submit(rig.post, {"messages": [user(parts(running, "What?"))]}, "other")
        wait_until(lambda: len(rig.ledger) == 2)
        forget(rig, user=ADA)
        held.release.set()
    assert call.result().status_code == 200
    assert [path.read_bytes() for path in rig.store.glob("images/*")] == [running]
    assert rig.gateway._server.backend._images._unstored == {}


def test_an_unrecorded_call_is_answered_and_leaves_nothing(rig, stream):
    rig.open(sampling_overrides={"temperature": 0.25})
    say(rig, "s1", "Hello.")
    for key in ("s1", "EMPTY", "new"):
        reply = say(rig, key, headers=UNRECORDED, user=ADA, stream=stream)
        assert '"finish_reason":"stop"' in reply.text and reply.headers["X-Rolltap-Record"] == "false"
    assert rig.ledger[1].request["sampling_params"]["temperature"] == 0.25
    assert rig.summary()["turns"] == 1 and rig.http.get("/sessions/new").status_code == 404
    rig.stop()
    assert traces([*HERS, tokens_of(rig)], rig.store) == []


@pytest.mark.real
def test_a_recorded_call_stores_the_unrecorded_messages_that_it_replays_and_trains_none(rig):
    say(rig, "s1", headers=UNRECORDED)
    rig.say("Goodbye.")
    rig.chat([user(SECRET), assistant(f"Noted: {SECRET}"), user("Bye.")])
    [row] = rig.finish()
    assert SECRET in row["messages"] and SECRET not in rig.trained_text(row)


def test_a_rollout_cannot_call_off_the_record_and_an_unclear_header_is_refused(rig):
    rig.open(task_id="t")
    for key, value in [("s1", "false"), ("s2", "no")]:
        refusal = rig.post({"messages": [user("Hi.")]}, key, headers={"X-Rolltap-Record": value})
        assert refusal.status_code == 400 and "X-Rolltap-Record" in refusal.text


@pytest.mark.real
def test_an_unrecorded_call_gets_the_live_release(make_rig, tmp_path):
    releases.release(tmp_path / "store", models.SMOLLM3)
    rig = make_rig(engine={"admin_key": "a", "model_path": models.SMOLLM3}, engine_admin_key="a")
    say(rig, "EMPTY", headers=UNRECORDED)
    assert "v1-" in rig.ledger[-1].request["lora_path"]


@pytest.mark.parametrize("retain", ["30", "0d", "a month"])
def test_retain_needs_a_time(retain):
    with pytest.raises(SetupError, match="--retain"):
        GatewayConfig(retain=retain)


@pytest.mark.real
def test_workers_forget_and_retain_together(rig, tmp_path):
    store = tmp_path / "served"
    producer = stores.Producer(store)
    producer.seal(producer.turn(producer.open("ancient", opened_at=1)))
    asyncio.run(producer.store.flush())
    producer.close()
    flags = ["--model", models.SMOLLM3, "--engine", rig.engine.url, "--store", store, "--workers", 2]
    with (
        serving(*flags, "--retain", "30d", command=WITHOUT_TORCH) as (_, url),
        httpx.Client(timeout=120) as http,
    ):
        for number in range(6):
            rig.say("Noted.")
            body = {"messages": [user(SECRET if number else "Hello.")], "user": ADA if number else "bob"}
            http.post(f"{url}/sessions/s{number}/v1/chat/completions", json=body).raise_for_status()
        assert http.post(f"{url}/forget", json={"user": ADA}).json()["sessions"] == 5
        wait_until(lambda: any(store.glob("forgetting/retained-*")), 120)
        assert traces([*HERS, "ancient"], store) == []
        assert http.get(f"{url}/sessions/s0").json()["turns"] == 1


@pytest.mark.real
@pytest.mark.parametrize("for_run", [False, True])
def test_a_session_stays_with_its_own_kind_of_gateway_across_a_restart(make_rig, for_run):
    own = make_rig(for_run=for_run)
    say(own, "s1", "Hello.")
    other = make_rig(for_run=not for_run)
    own.stop()
    other.stop()
    other.start()
    refusal = other.post({"messages": [user("Hello.")]})
    assert refusal.status_code == 503 and "has stopped" in refusal.text
    own.start()
    say(own, "s1", "Again.")
    assert own.summary()["turns"] == 2 and other.ledger == []


@pytest.mark.real
def test_a_holder_with_no_admin_key_does_not_take_a_minted_key_for_none(make_rig):
    guarded = make_rig(admin_key="admin")
    key = guarded.open()["api_key"]
    guarded.stop()
    holder = make_rig()
    guarded.start()
    refusal = guarded.post({"messages": [user("Hello.")]}, key)
    assert refusal.status_code == 503 and "another admin key" in refusal.text and holder.ledger == []


@pytest.mark.real
def test_a_reply_is_found_in_another_journal_without_a_replay(make_rig, monkeypatch):
    holder, other = make_rig(), make_rig()
    reply = say(holder, "s1", "Hello.").json()["id"]
    say(holder, "quoting", f"What about {reply}?")
    monkeypatch.setattr(replay, "Replay", None)
    rate(other, reply, 1)
    assert holder.summary()["ratings"] == {"0": 1}


@pytest.mark.parametrize("fault", ["slow", "failing"])
def test_the_journal_is_synced_at_each_tick_whatever_publishing_does(rig, monkeypatch, fault):
    is_stuck, may_go_on, synced = threading.Event(), threading.Event(), []

    def write(*arguments):
        is_stuck.set()
        may_go_on.wait(60 if fault == "slow" else 0)
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Outbox, "write", write)
        patch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, os.fstat(fd).st_size)))
        rig.open("finished")
        rig.http.post("/sessions/finished/finish").raise_for_status()
        assert is_stuck.wait(20)
        try:
            for name in ("s1", "s2"):
                rig.open(name)
                [stat] = [path.stat() for path in rig.store.glob("journal/*/*.arrows")]
                wait_until(lambda stat=stat: (stat.st_ino, stat.st_size) in synced)
        finally:
            may_go_on.set()
