"""Rewards that come at any time, through the route, and everything that must then show them."""

import asyncio
import json
import shutil

import pytest

import rolltap
from rolltap.errors import RolltapError, StoreUnavailable
from rolltap.sessions.rewards import Reward
from rolltap.store import reward_log
from rolltap.store.catalog import Catalog
from rolltap.store.merging import merge
from rolltap.store.pruning import Rule, prune
from rolltap.viewer import details
from rolltap.viewer.inventory import Inventory
from tests.support import models, stores
from tests.support import rig as rigs
from tests.support.commands import invoke
from tests.support.processes import ROOT
from tests.support.rig import assistant, user, wait_until

produce, s3 = stores.produce, stores.s3
quick_ticks = rigs.quick_ticks


def talk(rig, key="s1", turns=1, label=None):
    """The IDs of its replies."""
    messages, ids = [], []
    for number in range(turns):
        rig.say(f"Reply {number}.")
        messages.append(user(f"Question {number} of {key} {label}"))
        headers = {"X-Rolltap-Label": label} if label else {}
        reply = rig.post({"messages": messages}, key, headers=headers).raise_for_status().json()
        messages.append(assistant(f"Reply {number}."))
        ids.append(reply["id"])
    return ids


def post(rig, name="s1", **body):
    return rig.http.post(f"/sessions/{name}/reward", json=body)


def seen(rig, *columns, session_id="s1"):
    """What readers, the gateway and the viewer all say of a session's first row."""
    rig.shard_rows()
    [read, *_] = rolltap.read(rig.store, session_id=session_id).to_pylist()
    assert rig.rows(session_id)[0] == read
    inventory = Inventory(str(rig.store), rig.store)
    inventory.refresh()
    shown = details.session(inventory, details.SessionName(session_id))["session"]
    for summary in (rig.summary(session_id), shown):
        assert [summary[name] for name in columns] == [read[name] for name in columns]
    return tuple(read[name] for name in columns)


@pytest.mark.parametrize("state", ["open", "sealed", "published", "restarted", "restarted open"])
def test_the_latest_reward_wins_in_every_state(rig, state):
    talk(rig)
    if "open" not in state:
        rig.http.post("/sessions/s1/finish", json={"reward": 0.25})
    if state == "published":
        rig.shard_rows()
    assert post(rig, reward=0.5, reason="First.", group_id="g").json() == {"session_id": "s1"}
    if "restarted" in state:
        rig.stop()
        rig.start()
    assert post(rig, reward=-1, metrics={"stars": 2}).json() == {"session_id": "s1"}
    if "open" in state:
        assert rig.summary()["reward"] == -1
        rig.finish()
    assert seen(rig, "reward", "group_id", "status") == (-1, "g", "completed")
    assert json.loads(rig.rows()[0]["metadata"]) == {"metrics": {"stars": 2}}
    assert "No faults." in invoke("verify", rig.store)


@pytest.mark.parametrize(
    ("earlier", "total"), [({}, -1), ({"reason": "Outdated."}, -1), ({"turn_rewards": [0.25]}, -0.75)]
)
def test_a_plain_number_corrects_a_published_session_and_no_other(rig, earlier, total):
    for name in ("s0", "s1", "s2"):
        talk(rig, name)
        post(rig, name, reward=2, **earlier).raise_for_status()
        rig.http.post(f"/sessions/{name}/finish", json={}).raise_for_status()
    first, _, last = rig.shard_rows()
    post(rig, reward=-1).raise_for_status()
    before, corrected, after = rolltap.read(rig.store).to_pylist()
    assert (before, after) == (first, last)
    assert (corrected["reward"], corrected["outcome_reward"], corrected["metadata"]) == (total, -1, "{}")


def test_a_finish_outranks_an_earlier_reward_and_can_still_be_repeated(rig):
    talk(rig)
    post(rig, reward=1, reason="Early.")
    rig.finish(reward=2)
    assert (seen(rig, "reward"), rig.rows()[0]["metadata"]) == ((2,), "{}")
    post(rig, reward=3)
    rig.http.post("/sessions/s1/finish", json={"reward": 2}).raise_for_status()
    assert seen(rig, "reward") == (3,)


@pytest.mark.usefixtures("quick_ticks")
def test_each_apis_reply_id_names_a_keyless_session(make_rig):
    rig = make_rig(conversation_timeout=0.01)
    rig.say("One.", "Two.", "Three.")
    chunks = rig.client("EMPTY").chat.completions.create(model="m", messages=[user("1")], stream=True)
    ids = [
        [chunk.id for chunk in chunks][-1],
        rig.client("EMPTY").responses.create(model="m", input="2").id,
        rig.post({"messages": [user("3")], "max_tokens": 9}, "EMPTY", "/v1/messages").json()["id"],
    ]
    wait_until(lambda: len(rig.shard_rows()) == 3)
    for reward, name in enumerate(ids):
        post(rig, name, reward=reward).raise_for_status()
    rows = rolltap.read(rig.store).to_pylist()
    assert {json.loads(row["messages"])[0]["content"]: row["reward"] for row in rows} == {
        "1": 0,
        "2": 1,
        "3": 2,
    }


@pytest.mark.usefixtures("quick_ticks")
def test_a_reward_gives_an_unscored_session_its_true_status_and_an_outage_stays(make_rig):
    rig = make_rig(idle_timeout=0.01)
    rig.say("word " * 9)
    rig.chat([user("Go.")], max_tokens=2)
    wait_until(lambda: rig.summary()["status"] == "expired")
    post(rig, group_id="g")
    assert seen(rig, "status") == ("expired",)
    post(rig, reward=1)
    assert seen(rig, "status", "cause", "reward") == ("truncated", None, 1)

    rig.settings["idle_timeout"] = 3600
    rig.stop()
    rig.start()
    cases = [
        ("judge_unavailable", {}, ("completed", None)),
        ("invalid_reward", {"agent_failure": "timeout"}, ("failed", "timeout")),
        ("sandbox_unavailable", {}, ("excluded", "sandbox_unavailable")),
    ]
    for cause, metadata, verdict in cases:
        talk(rig, cause)
        rig.finish(cause, status="excluded", cause=cause, metadata=metadata)
        post(rig, cause, reward=1)
        assert seen(rig, "status", "cause", session_id=cause) == verdict


@pytest.mark.usefixtures("quick_ticks")
def test_a_scored_session_does_not_expire(make_rig):
    rig = make_rig()
    talk(rig)
    post(rig, reward=1)
    rig.stop()
    rig.settings["idle_timeout"] = 0.01
    rig.start()
    wait_until(lambda: rig.summary()["status"] != "open")
    assert seen(rig, "status", "reward") == ("completed", 1)


def test_turns_and_labels(rig):
    first, second = talk(rig, turns=2)
    talk(rig, label="side")
    talk(rig, label="critic")

    def rewards():
        rows = rolltap.read(rig.store).to_pylist()
        return {row["label"]: (row["reward"], [reply["reward"] for reply in row["replies"]]) for row in rows}

    rows = rig.finish(reward=1, rewards={"critic": 5}, turn_rewards=[0.5, None, 2])
    assert [(reply["number"], reply["parent"], reply["message"]) for reply in rows[0]["replies"]] == [
        (0, None, 1),
        (1, 0, 3),
    ]
    assert rewards() == {"main": (1.5, [0.5, None]), "side": (1, [None]), "critic": (7, [2])}
    post(rig, turn_rewards={first: None, second: 0.25}, rewards={"side": 0})
    assert rewards() == {"main": (1.25, [None, 0.25]), "side": (0, [None]), "critic": (7, [2])}
    post(rig, reward=3)
    assert rewards() == {"main": (3.25, [None, 0.25]), "side": (3, [None]), "critic": (5, [2])}
    assert (rig.summary()["reward"], rig.summary()["turn_rewards"]) == (5.25, {"1": 0.25, "3": 2})


@pytest.mark.parametrize("ended", [False, True])
def test_bad_input_changes_nothing(make_rig, ended):
    rig = make_rig(admin_key="admin")
    key = rig.open()["api_key"]
    talk(rig, key)
    rig.say("A.", "B.")
    both = rig.post({"messages": [user("Two.")], "n": 2}, key).json()["id"]
    rig.open("gone")
    rig.http.delete("/sessions/gone")
    if ended:
        rig.finish(reward=1)
    before = rig.rows()
    unknown = "chatcmpl-" + "0" * 24
    for status, name, body in [
        (404, "nobody", '{"reward": 2}'),
        (404, "gone", '{"reward": 2}'),
        (404, unknown, '{"reward": 2}'),
        (404, "s1", json.dumps({"reward": 2, "turn_rewards": {"0": 1, unknown: 1}})),
        (404, "s1", '{"turn_rewards": {"3": 1}}'),
        (400, "s1", json.dumps({"turn_rewards": {both: 1}})),
        (400, "s1", '{"turn_rewards": [1]}'),
        (400, "s1", '{"reward": NaN}'),
        (400, "s1", '{"reward": 1e999}'),
        (400, "s1", '{"reward": "1"}'),
        (400, "s1", '{"reward": null}'),
        (400, "s1", '{"score": 1}'),
    ]:
        assert rig.http.post(f"/sessions/{name}/reward", content=body).status_code == status, body
    assert rig.post({"reward": 2}, key, "/sessions/s1/reward").status_code == 401
    with pytest.raises(RolltapError, match="finite"):
        asyncio.run(rig.gateway.reward_session("s1", turn_rewards=[float("nan"), 0, 0]))
    assert rig.rows() == before
    assert not (rig.store / "rewards").exists()


def test_an_abandoned_turn_has_no_place_in_a_list(rig):
    rig.say("Never seen.")
    rig.chat([user("Go.")])
    session = rig.gateway._server.backend.registry.get("s1")
    session.nodes[0].delivered = False
    talk(rig)
    post(rig, turn_rewards=[1]).raise_for_status()
    assert rig.summary()["turn_rewards"] == {"1": 1}


async def test_another_gateway_on_the_store_finds_a_reply_wherever_it_is(rig):
    [reply] = talk(rig)
    async with rolltap.Gateway(engine=rig.engine.url, **rig.settings) as other:
        assert await other.reward_session(reply, 1) == "s1"
        assert rig.summary()["reward"] == 1
        rig.http.post("/sessions/s1/finish")
        await other.reward_session(reply, 2)
        assert seen(rig, "reward") == (2,)
        assert (await other.get_session("s1")).reward == 2


@pytest.mark.parametrize("on_s3", [False, True], ids=["folder", "s3"])
async def test_filters_merging_and_pruning(produce, request, tmp_path, monkeypatch, on_s3):
    store = request.getfixturevalue("s3").new_store() if on_s3 else tmp_path / "store"
    producer = produce(store, journal=tmp_path / "journal")
    await producer.shard("a", "b", step=1, group_id="old")
    await producer.shard("c", step=2)
    monkeypatch.setattr(reward_log, "_SEGMENT_BYTES", 1)
    await asyncio.gather(*(producer.store.reward("a", Reward(reward)) for reward in range(9)))
    await producer.store.reward("b", Reward(group_id="new"))
    await producer.store.reward("c", Reward(-1, group_id="new"))

    def rewards(**filters):
        return {row["session_id"]: row["reward"] for row in rolltap.read(store, **filters).to_pylist()}

    catalog = Catalog(store)
    for _ in range(2):
        assert rewards(step=1) == {"a": 8, "b": 1}
        assert (rewards(group_id="old"), rewards(group_id="new")) == ({"a": 8}, {"b": 1, "c": -1})
        assert next(rolltap.read(store, group_id="new", follow=True))["reward"].to_pylist() == [1, -1]
        merge(catalog)
    [shard] = catalog.files()
    assert catalog.load(shard).rows()["reward"].to_pylist() == [8, 1, -1]
    assert [receipt.summary.reward for receipt in catalog.load(shard).receipts()] == [8, 1, -1]
    await producer.store.reward("a", Reward(9))
    assert rewards()["a"] == 9

    await producer.shard("d", step=3)
    await producer.store.reward("d", Reward(4))
    monkeypatch.setattr(reward_log, "_IDLE_SECONDS", -1)
    prune(catalog, Rule(before_step=3, everything=True), None, dry_run=False)
    assert [key.split("/")[1] for key in catalog.objects.entries("rewards")] == ["3"]
    with pytest.raises(RolltapError, match="were pruned"):
        await producer.store.reward("a", Reward(1))


async def test_a_reward_that_s3_does_not_take_is_not_acknowledged(produce, s3, tmp_path):
    store = s3.new_store()
    producer = produce(store, journal=tmp_path)
    await producer.shard("a")
    with s3.down(lambda request: request.startswith("PUT")), pytest.raises(StoreUnavailable):
        await producer.store.reward("a", Reward(5))
    assert rolltap.read(store)["reward"].to_pylist() == [1]
    await producer.store.reward("a", Reward(6))
    assert rolltap.read(store)["reward"].to_pylist() == [6]


async def test_a_viewer_that_is_open_sees_it(produce, tmp_path):
    producer = produce(tmp_path)
    await producer.shard("a", "b")
    inventory = Inventory(str(tmp_path), tmp_path)
    inventory.refresh()
    await producer.store.reward("a", Reward(7))
    inventory.refresh()
    assert inventory.table.sort_by("session_id")["reward"].to_pylist() == [7, 1]


def test_a_store_of_the_first_release_takes_them(tmp_path, make_rig):
    folder = ROOT / "tests/stores/v1"
    store = shutil.copytree(folder / "store", tmp_path / "store")
    before = {path: path.read_bytes() for path in store.glob("shards/*")}
    rig = make_rig(folder / "template.jinja", models.SMOLLM2)
    names = sorted(set(rolltap.read(store, include_open=True)["session_id"].to_pylist()))
    for reward, name in enumerate(names):
        post(rig, name, reward=reward + 10).raise_for_status()
    assert post(rig, "published", turn_rewards=[1]).status_code == 400
    rig.http.post("/sessions/open/finish")
    rig.shard_rows()
    assert before == {path: path.read_bytes() for path in before}
    for _ in range(2):
        for step in (None, 1):
            rows = rolltap.read(store, step=step).to_pylist()
            assert rows
            assert all(row["reward"] == names.index(row["session_id"]) + 10 for row in rows)
        assert "No faults." in invoke("verify", store)
        invoke("merge", store)
    assert [rig.summary(name)["reward"] for name in names] == list(range(10, 10 + len(names)))
