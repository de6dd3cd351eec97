"""A reward that is posted to a reply's ID is that reply's alone, wherever it is read."""

import json

import pyarrow as pa
import pytest

import rolltap
from rolltap.errors import SetupError
from rolltap.sessions.records import Rating, Reward
from rolltap.store import rows as store_rows
from rolltap.store.catalog import Catalog
from rolltap.store.export import RowFilter, write_chats
from rolltap.store.merging import merge
from rolltap.store.reward_log import LateRewards
from tests.support import stores
from tests.support.commands import invoke
from tests.support.ratings import rate, regenerated
from tests.support.rig import user

produce = stores.produce


def rated(table):
    return [(row["reward"], row["outcome_reward"], row["ratings"]) for row in table.to_pylist()]


@pytest.mark.parametrize(
    "state", ["open", pytest.param("restarted open", marks=pytest.mark.real), "published"]
)
def test_each_reply_keeps_its_own_rating_also_after_a_merge(rig, state):
    hello, lisbon, madrid = regenerated(rig)
    if state == "published":
        rig.finish()
    rate(rig, hello, 4)
    rate(rig, lisbon, 0)
    rate(rig, madrid, 9)
    if state == "restarted open":
        rig.stop()
        rig.start()
    rate(rig, madrid, 1)
    assert (rig.summary()["ratings"], rig.summary()["reward"]) == ({"0": 4, "1": 0, "2": 1}, 5)
    if state != "published":
        rig.finish()
    assert rated(rolltap.read(rig.store)) == [(4, None, [4, 0]), (1, None, [4, 1])]

    rate(rig, "s1", 10)
    rate(rig, hello, None)
    rig.open("s2")
    rig.finish("s2")
    catalog = Catalog(rig.store)
    assert merge(catalog).written == 1
    [shard] = map(catalog.load, catalog.files())
    expected = [(10, 10, [None, 0]), (11, 10, [None, 1])]
    assert rated(shard.rows())[:2] == rated(rolltap.read(rig.store))[:2] == expected
    rate(rig, lisbon, None)
    late = LateRewards(catalog.objects)
    late.refresh()
    assert shard.receipts()[0].summary.ratings == {1: 0, 2: 1}
    assert shard.receipts()[0].rewarded(late.of("s1")).summary.ratings == {2: 1}
    assert rated(pa.Table.from_pylist(rig.rows())) == [(10, 10, None), (11, 10, [None, 1])]
    assert "No faults." in invoke("verify", rig.store)


async def test_the_other_fields_are_the_sessions_and_a_choice_must_be_named(rig):
    rig.say("A.", "B.")
    reply = rig.post({"messages": [user("Two.")], "n": 2}).json()
    for name, body in [
        (reply["id"], {"reward": 1, "group_id": "refused"}),
        (reply["id"], {"reward": 1, "choice": 2}),
        (reply["id"], {"choice": 0}),
        (reply["id"], {}),
        (reply["id"], {"reward": 1e19, "choice": 0}),
        ("s1", {"reward": 1, "choice": 0}),
    ]:
        assert rig.http.post(f"/sessions/{name}/reward", json=body).status_code == 400, body
    assert (rig.summary()["reward"], rig.summary()["group_id"]) == (None, None)

    await rig.gateway.reward_session(reply["id"], 1, choice=1, reason="Short.")
    await rig.gateway.reward_session(reply["id"], group_id="g")
    [row] = [row for row in rig.rows() if row["reward"] == 1]
    assert json.loads(row["messages"])[-1]["content"] == reply["choices"][1]["message"]["content"]
    assert (row["group_id"], json.loads(row["metadata"])) == ("g", {"reward_reason": "Short."})
    await rig.gateway.reward_session(reply["id"], None, choice=1)
    assert rig.summary()["ratings"] == {}

    rig.http.post("/sessions/s1/finish", json={"status": "excluded", "cause": "judge_unavailable"})
    await rig.gateway.reward_session(reply["id"], 1, choice=0)
    assert rig.summary()["status"] == "excluded"


async def test_shards_without_the_column_take_ratings_and_merge_twice(produce, tmp_path, monkeypatch):
    monkeypatch.setattr(
        store_rows, "ROWS", store_rows.ROWS.remove(store_rows.ROWS.get_field_index("ratings"))
    )
    producer = produce(tmp_path)
    producer.store.schema = store_rows.ROWS.with_metadata(producer.store.schema.metadata)
    await producer.shard("a")
    await producer.shard("b")
    assert "ratings" not in rolltap.read(tmp_path).column_names
    await producer.store.reward("b", Reward(), Rating("", 2))
    expected = [(1, 1, None), (3, 1, [2])]
    assert rated(rolltap.read(tmp_path)) == expected
    merge(Catalog(tmp_path))
    await producer.shard("c")
    assert merge(Catalog(tmp_path)).written == 1
    assert rated(rolltap.read(tmp_path)) == [*expected, (1, 1, None)]


def test_an_export_imitates_only_the_replies_that_pass(rig, tmp_path):
    def imitated(rule, by_reply=True):
        row_filter = RowFilter(rolltap.read(rig.store), rig.store, by_reply=by_reply)
        rule(row_filter)
        write_chats(row_filter, tmp_path / "chats.jsonl", lambda chat: chat, ())
        chats = map(json.loads, (tmp_path / "chats.jsonl").read_text().splitlines())
        return [
            [reply["content"] for reply in chat["messages"][1::2] if reply.get("weight", 1)] for chat in chats
        ]

    hello, lisbon, madrid = regenerated(rig)
    rig.finish()
    rate(rig, lisbon, 0)
    rate(rig, madrid, 1)
    assert imitated(lambda rows: rows.at_least(1)) == [["Madrid."]]
    assert imitated(lambda rows: rows.at_least(1), by_reply=False) == []
    rate(rig, hello, 2)
    assert imitated(lambda rows: rows.at_least(1)) == [["Hello."], ["Madrid."]]
    assert imitated(lambda rows: rows.at_least(1), by_reply=False) == [["Hello.", "Madrid."]]
    rig.http.post("/sessions/s1/reward", json={"group_id": "g"})
    assert imitated(lambda rows: rows.best_of_groups(1)) == [["Hello."]]
    rate(rig, "s1", 1)
    rate(rig, lisbon, -1)
    assert imitated(lambda rows: rows.at_least(1)) == [["Hello."], ["Madrid."]]


def quarter(task, result):
    return 0.25


@pytest.mark.real
def test_scoring_leaves_ratings_alone_and_gives_none_to_a_failure(rig):
    rate(rig, regenerated(rig)[2], 5, group_id="g")
    rig.finish()
    regenerated(rig, "crashed")
    rig.finish("crashed", status="failed", group_id="g")
    command = ["score", rig.store, "--evaluator", f"{__name__}:quarter"]
    with pytest.raises(SetupError, match="rated replies of 1 conversations"):
        invoke(*command)
    invoke(*command, "--all")
    first, second, *failed = rated(rolltap.read(rig.store))
    assert (first, second) == ((0.25, 0.25, None), (5.25, 0.25, [None, 5]))
    assert all(reward <= 0.25 for reward, _, _ in failed)
