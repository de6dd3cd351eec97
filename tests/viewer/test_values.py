"""The figures that the viewer shows for ratings, corrected rewards, forks and releases."""

import os
import shutil

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from rolltap.sessions.records import Rating, Reward
from rolltap.store.catalog import Catalog, key_of
from rolltap.store.evidence import AppTraffic
from rolltap.store.shards import ShardFile, write_shard
from rolltap.viewer import details, inventory, overview, queries, releases, worker
from rolltap.viewer.inventory import Inventory
from tests.support import stores
from tests.support.commands import invoke
from tests.support.processes import ROOT
from tests.support.rig import user
from tests.viewer.support import converse, finish, listed, log_releases, record

produce, s3 = stores.produce, stores.s3


@pytest.fixture
def known(tmp_path):
    return Inventory(str(tmp_path), tmp_path)


def session_page(known, name="s1"):
    known.refresh()
    return details.session(known, details.SessionName(name))


def lines(known, **query):
    known.refresh()
    return queries.sessions(known, queries.Query(**query))["sessions"]


def figures(known, **scope):
    known.refresh()
    return overview.overview(known, overview.Scope(**scope))


def rewrite(path, change):
    """Replace a shard by what `change` makes of its rows, with the receipts of the sessions that are left."""
    file = ShardFile(pa.py_buffer(path.read_bytes()), str(path))
    rows = change(file.rows())
    left = rows["session_id"].to_pylist()
    receipts = [receipt for receipt in file.receipts() if receipt.summary.session_id in left]
    with pa.OSFile(str(draft := path.with_suffix(".draft")), "wb") as sink:
        write_shard(sink, rows.schema, rows.to_batches(), [rows.num_rows], receipts)
    draft.replace(path)


async def test_a_withdrawn_or_corrected_reward_does_not_stay(tmp_path, produce, known):
    producer = produce(tmp_path)
    withdrawn = converse(producer, "withdrawn")
    record(producer, withdrawn, turn_rewards={0: -1})
    finish(producer, withdrawn)
    finish(producer, converse(producer, "labelled", label="solver"), rewards={"solver": 0.2})
    assert [line["reward"] for line in lines(known, sort="session_id")] == [-1, 0.2]
    await producer.store.flush()
    assert [line["reward"] for line in lines(known, sort="session_id")] == [-1, 0.2]

    await producer.store.reward("withdrawn", Reward(turn_rewards=[None]))
    await producer.store.reward("labelled", Reward(rewards={"solver": 0.9}))
    for name, reward in (("withdrawn", None), ("labelled", 0.9)):
        page = session_page(known, name)
        assert page["session"]["reward"] == page["branches"][0]["reward"] == reward
    assert listed(known, status="scored") == ["labelled"]


async def test_the_search_finds_the_latest_reason_wherever_the_session_is(tmp_path, produce, known):
    producer = produce(tmp_path)
    session = converse(producer, "s1", metadata={"note": "kept"})
    record(producer, session, reward=0, reason="Too curt.")
    assert listed(known, q="curt ", deep=True) == ["s1"]
    finish(producer, session)
    await producer.store.flush()
    assert listed(known, q="curt", deep=True) == ["s1"]

    for reason in ("Polite.", "Wordy."):
        await producer.store.reward("s1", Reward(1, reason=reason, metrics={"tone": "warm"}))
        assert listed(known, q=reason, deep=True) == ["s1"]
    await producer.store.reward("s1", Reward(0.5))
    found = {text: listed(known, q=text, deep=True) for text in ("curt", "polite", "wordy", "warm", "kept")}
    assert found == {"curt": [], "polite": [], "wordy": [], "warm": ["s1"], "kept": ["s1"]}


def test_open_conversations_count_once_they_are_rated(tmp_path, produce, known):
    producer = produce(tmp_path)
    for name, ratings in {"a": {0: -1}, "b": {0: 1, 1: 1}, "c": {0: 1, 1: 0}, "unrated": {}}.items():
        record(producer, converse(producer, name, turns=2), ratings=ratings)
    record(producer, converse(producer, "running", task_id="t"), turn_rewards={0: 9})
    page = figures(known)
    assert (page["scored"], page["mean_reward"]) == (3, pytest.approx((-1 + 2 + 1) / 3))
    assert (page["rated"], page["rated_replies"], page["mean_rating"]) == (3, 5, pytest.approx(0.5 / 3))
    assert sum(point[2] for point in page["rating"][0]["points"]) == 3
    assert sorted(listed(known, status="scored")) == ["a", "b", "c"]
    shown = [(line["rating"], line["ratings"]) for line in lines(known, status="rated", sort="rating")]
    assert shown == [(1, 2), (0.5, 2), (-1, 1)]


def test_the_mean_reward_is_that_of_the_histogram(tmp_path, produce, known):
    producer = produce(tmp_path)
    for name, task, reward in (("a", "easy", 1), ("b", "easy", 1), ("c", "easy", 1), ("d", "hard", 0)):
        finish(producer, converse(producer, name, task_id=task), reward=reward)
    page = figures(known)
    assert (page["mean_reward"], page["mean_by_task"]) == (0.75, 0.5)


def test_runs_keep_their_order_whichever_finished_last(tmp_path, produce, known):
    producer = produce(tmp_path)
    for number, run in enumerate("abab"):
        finish(producer, converse(producer, f"s{number}", run_id=run), reward=1)
        assert figures(known)["runs"] == ["a", "b"][: number + 1]


def test_a_step_is_taken_as_people_type_it():
    assert worker._parse({"step": "03"}, queries.Query).step == 3


def test_the_last_reply_is_shown_and_each_choice_is_rated_alone(rig):
    known = Inventory(str(rig.store), rig.store)
    rig.say("Hello.", "A draft.", "Twin.", "Twin.", "A title.")
    start = [user("Hi."), rig.chat([user("Hi.")]), user("Write.")]
    rig.chat(start)
    rig.chat(start, n=2)
    rig.chat([user("Name this.")], extra_headers={"X-Rolltap-Label": "side"})

    def rate(row, message, value):
        known.refresh()
        replies = details.row(known, details.RowName("s1", row))["replies"]
        [turn] = [turn for turn in replies if turn["message"] == message]
        body = {"reward": value, "choice": turn["choice"]}
        rig.http.post(f"/sessions/{turn['reply_id']}/reward", json=body).raise_for_status()

    def check(ratings):
        [line] = lines(known)
        assert (line["prompt"], line["reply"], line["row"]) == ("Hi.", "Twin.", None)
        assert [lines(known, q=text, deep=True)[0]["row"] for text in ("draft", "Hello")] == [0, None]
        page = session_page(known)
        assert page["latest_row"] == 1
        assert [[turn["rating"] for turn in row["turns"]] for row in page["branches"]] == ratings
        return page

    rate(2, 3, -1)
    rate(2, 1, 1)
    check([[1, None], [1, None], [1, -1], [None]])
    rig.finish(reward=2, turn_rewards={"1": 0.25})
    rate(2, 3, None)
    rate(1, 3, 0.5)
    page = check([[1, None], [1, 0.5], [1, None], [None]])
    assert page["session"]["reward"] == 3.75
    assert page["parts"] == {
        "outcome": 2,
        "turns": [{"value": 0.25, "row": 0}],
        "ratings": [{"value": 1, "row": 0}, {"value": 0.5, "row": 1}],
    }
    assert [(row["reward"], *row["parts"].values()) for row in page["branches"][:3]] == [
        (3.25, 2, 0.25, 1),
        (2.5, 2, None, 0.5),
        (2, 2, None, None),
    ]


def test_a_reply_that_an_earlier_row_holds_keeps_its_rating(tmp_path, produce, known):
    producer = produce(tmp_path)
    record(producer, converse(producer, "s1", turns=2, standalone=True), ratings={0: -1})
    assert session_page(known)["latest_row"] == 1
    replies = details.row(known, details.RowName("s1", 1))["replies"]
    assert [(turn["message"], turn["row"], turn["rating"]) for turn in replies] == [(1, 0, -1), (3, 1, None)]


async def test_a_shard_from_before_the_column_shows_late_ratings(tmp_path, produce, known):
    producer = produce(tmp_path)
    finish(producer, converse(producer, "s1", turns=2, group_id="g"), reason="Fine.")
    [name] = await producer.store.flush()
    rewrite(tmp_path / "shards" / name, lambda rows: rows.drop_columns("ratings"))
    replies = [turn["id"] for turn in session_page(known)["branches"][0]["turns"]]
    await producer.store.reward("s1", Reward(), Rating(replies[1], -1))

    assert [turn["rating"] for turn in session_page(known)["branches"][0]["turns"]] == [None, -1]
    [card] = details.group(known, details.GroupName("g"))["rollouts"]
    assert (card["rating"], card["reward"], card["replies"][1]["rating"]) == (-1, -1, -1)
    assert "Fine." in card["metadata"]


def test_the_first_releases_sessions_open_with_nothing_to_rate(tmp_path):
    store = shutil.copytree(ROOT / "tests/stores/v1/store", tmp_path / "store")
    known = Inventory(str(store), store)
    page = session_page(known, "published")
    assert page["parts"] == {"outcome": page["session"]["reward"], "turns": [], "ratings": []}
    assert page["session"]["reward"] == page["branches"][0]["reward"]
    replies = details.row(known, details.RowName("published"))["replies"]
    assert replies and not any(turn.get("reply_id") for turn in replies)
    assert all("reply" in line for line in lines(known))


async def test_releases_have_the_figures_of_the_command_and_lead_to_their_conversations(
    tmp_path, produce, known
):
    producer = produce(tmp_path)
    known.refresh()
    assert releases.releases(known, releases.Paging())["versions"] == []
    history = log_releases(tmp_path)
    for name, version, ratings in (("a", "v0", {0: 0}), ("b", "v1", {0: 1, 1: 0}), ("c", "v1", {})):
        record(producer, session := converse(producer, name, turns=2, version=version), ratings=ratings)
        finish(producer, session)
    finish(producer, converse(producer, "rollout", version="v1", task_id="t"), reward=9)
    converse(producer, "open", version="v1")
    await producer.store.flush()
    await producer.store.reward("c", Reward(1))

    assert sorted(listed(known, served="v1")) == ["b", "c"]
    page = releases.releases(known, releases.Paging())
    command = history.described(AppTraffic(Catalog(tmp_path)).evidence())
    assert page["versions"] == msgspec.to_builtins(command)[::-1]
    assert (page["live"], page["candidate"]) == ("v1", "v4")
    assert page["versions"][3]["users"]["reward"]["mean"] == 0.75


async def test_a_rewritten_or_deleted_shard_is_dropped(tmp_path, produce, known):
    producer = produce(tmp_path)
    [name] = await producer.shard("kept", "forgotten")
    path = tmp_path / "shards" / name
    os.utime(path.parent, (0, 0))
    assert listed(known, q="of forgotten", deep=True) == ["forgotten"]
    [summary] = lines(known, q="forgotten")

    rewrite(path, lambda rows: rows.filter(pc.equal(rows["session_id"], "kept")))
    assert known.rows(summary) is None
    assert listed(known) == ["kept"]
    assert not known.search_results("of forgotten")
    with pytest.raises(details.NotInStore):
        session_page(known, "forgotten")
    path.unlink()
    with pytest.raises(details.NotInStore):
        session_page(known, "kept")
    assert listed(known) == []


@pytest.mark.real
async def test_a_shard_that_is_rewritten_on_s3_is_downloaded_again(tmp_path, produce, s3, monkeypatch):
    monkeypatch.setattr(inventory, "_LISTING_SECONDS", 0)
    store = s3.new_store()
    await produce(store, journal=tmp_path).shard("kept", "forgotten")
    known, catalog = Inventory(store, None), Catalog(store)
    summary = session_page(known, "forgotten")["session"]

    [key] = map(key_of, catalog.shards())
    (path := tmp_path / "copy").write_bytes(catalog.objects.get(key))
    rewrite(path, lambda rows: rows.filter(pc.equal(rows["session_id"], "kept")))
    catalog.objects.put(key, path)
    assert listed(known) == ["kept"]
    assert known.rows(summary) is None


async def test_rewritten_or_deleted_rewards_are_dropped(tmp_path, produce, known):
    producer = produce(tmp_path)
    await producer.shard("a", "b")
    await producer.store.reward("a", Reward(5, reason="Private."))
    await producer.store.reward("b", Reward(6))
    assert listed(known, q="private", deep=True) == ["a"]

    # By the next look, the file is longer than it was.
    [path] = tmp_path.glob("rewards/*/*.jsonl")
    path.write_text(path.read_text().partition("\n")[2])
    await producer.store.reward("b", Reward(7, reason="A long reason. " * 9))
    assert [line["reward"] for line in lines(known, sort="session_id")] == [7, 1]
    assert listed(known, q="private", deep=True) == []
    path.unlink()
    assert [line["reward"] for line in lines(known)] == [1, 1]


@pytest.mark.parametrize("change", ["shortened", "replaced", "deleted"])
def test_a_rewritten_or_deleted_journal_is_dropped(tmp_path, produce, known, change):
    producer = produce(tmp_path)
    converse(producer, "kept")
    [path] = tmp_path.glob("journal/*/*.arrows")
    start = path.read_bytes()
    converse(producer, "forgotten")
    assert listed(known) == ["forgotten", "kept"]

    if change == "shortened":
        path.write_bytes(start)
    elif change == "replaced":
        end = path.stat().st_size
        converse(producer, "later", turns=3)
        (draft := tmp_path / "draft").write_bytes(start + path.read_bytes()[end:])
        draft.replace(path)
    else:
        path.unlink()
    assert listed(known) == {"shortened": ["kept"], "replaced": ["later", "kept"], "deleted": []}[change]


async def test_a_forgotten_session_leaves_a_viewer_that_has_shown_it(tmp_path, produce, known):
    producer = produce(tmp_path)
    await producer.shard("kept", "forgotten")
    await producer.store.reward("forgotten", Reward(5, reason="Private."))
    assert listed(known, q="private", deep=True) == ["forgotten"]
    producer.close()
    invoke("forget", tmp_path, "--session", "forgotten")
    assert listed(known) == ["kept"] and listed(known, q="private", deep=True) == []
