"""The viewer's data routes. tests/real/test_viewer.py has the pages."""

import json
import re
import shutil
from contextlib import AsyncExitStack
from pathlib import Path

import httpx
import psutil
import pytest
from starlette.applications import Starlette

from rolltap.errors import SetupError, StoreUnavailable
from rolltap.server.keys import Keys
from rolltap.sessions.records import Sealed
from rolltap.store.catalog import Catalog
from rolltap.store.merging import merge
from rolltap.viewer import details, inventory, journals, overview, queries, routes
from rolltap.viewer.inventory import Inventory
from tests.support import models, stores
from tests.support.processes import ROOT
from tests.support.rig import WEIGH, assistant, call_text, result, think, user
from tests.support.vision import noise
from tests.viewer.support import listed

produce, s3 = stores.produce, stores.s3


def no_tokenizer(model):
    raise SetupError("There is none.")


@pytest.fixture
async def browse():
    async with AsyncExitStack() as stack:

        async def make(store, journal=None, vocabulary=no_tokenizer, admin_key=None):
            keys = Keys(admin_key, lambda name: False)
            app = Starlette(routes=routes.viewer_routes(store, journal, vocabulary, keys.require_admin))
            client = httpx.AsyncClient(
                transport=httpx.ASGITransport(app), base_url="http://localhost/ui/api/"
            )
            return await stack.enter_async_context(client)

        yield make


def finish(producer, name, reward=1.0, status="completed", cause=None, **spec):
    session = producer.turn(producer.open(name, **spec))
    outcome = json.dumps({} if reward is None else {"reward": reward}).encode()
    producer._record(session, Sealed(name, outcome, status, cause, session.opened.at))
    producer.store.retire(session)


def readers(store):
    return [
        child
        for child in psutil.Process().children()
        if child.status() != "zombie" and str(store) in child.cmdline()
    ]


@pytest.fixture
async def run(tmp_path, produce):
    producer = produce(tmp_path)
    for step, rewards in enumerate([{"a": [0, 0], "b": [0, 1]}, {"c": [1, 0.5], "d": [1, None]}]):
        for group, pair in rewards.items():
            for attempt, reward in enumerate(pair):
                spec = {"run_id": "r", "group_id": group, "task_id": f"task-{group}", "step": step}
                finish(producer, f"{group}{attempt}", reward, attempt=attempt, **spec)
        await producer.store.flush()
    finish(producer, "outage", 9, "excluded", "engine_error", run_id="r", group_id="a", step=0)
    finish(producer, "held", 0.25, "failed", "crash", run_id="r", group_id="a", step=1, split="validation")
    await producer.store.flush()
    producer.turn(producer.open("going", run_id="r", step=2, metadata={"note": 'say "Zebra"'}))
    known = Inventory(str(tmp_path), tmp_path)
    known.refresh()
    return known


def test_the_overview_counts_only_what_a_trainer_would(run, tmp_path):
    (tmp_path / "runs/r").mkdir(parents=True)
    lines = '{"step": 1, "time": 5, "loss": 0.5, "kl": null}\n{"step": 2, "loss": NaN}\n5\n{"step": 3, "lo'
    (tmp_path / "runs/r/metrics.jsonl").write_text(lines)
    page = overview.overview(run, overview.Scope())

    assert (page["sessions"], page["open"], page["scored"], page["axis"]) == (11, 1, 8, "step")
    assert [(curve["split"], curve["points"]) for curve in page["reward"]] == [
        ("train", [[0, 0.25, 4], [1, (0.75 + 1) / 2, 3]]),
        ("validation", [[1, 0.25, 1]]),
    ]
    assert (page["uniform_groups"], page["groups"]) == (1, 3)
    assert page["uniform"][0]["points"] == [[0, 0.5, 2], [1, 0, 1]]
    assert {bar["low"]: bar["count"] for bar in page["distribution"]} == {0: 3, 0.25: 1, 0.5: 1, 1: 3}
    assert sorted(page["failures"]) == [["excluded", "engine_error", 1], ["failed", "crash", 1]]
    assert page["rows"] == [{"rows": 1, "or_more": False, "count": 10}]
    assert page["metrics"] == [{"name": "loss", "series": [{"run_id": "r", "points": [(1, 0.5)]}]}]
    assert overview.overview(run, overview.Scope(split="validation", axis="time"))["mean_reward"] == 0.25
    assert overview.overview(run, overview.Scope(axis="version"))["reward"] == []


def test_the_metrics_that_a_release_logged_are_charted(tmp_path):
    store = shutil.copytree(ROOT / "tests/stores/v1-runs/store", tmp_path / "store")
    logged = [json.loads(line) for line in (store / "runs/trained/metrics.jsonl").read_text().splitlines()]
    known = Inventory(str(store), store)
    known.refresh()
    metrics = overview.overview(known, overview.Scope(run_id="trained"))["metrics"]
    charts = {metric["name"]: metric["series"] for metric in metrics}
    for name in ("reward", "loss", "val_reward"):
        points = [(line["step"], line[name]) for line in logged if name in line]
        assert points and charts[name] == [{"run_id": "trained", "points": points}]


def test_sessions_are_searched_filtered_sorted_and_paged(run, monkeypatch):
    assert listed(run, q="TASK-B", sort="reward") == ["b1", "b0"]
    assert listed(run, status="open") == ["going"]
    assert listed(run, step=1, min_reward=0.3, max_reward=0.5) == ["c1"]
    assert sorted(listed(run, signal="none")) == ["a0", "a1", "outage"]
    assert listed(run, q="0 of c1") == []
    assert listed(run, q="0 OF c1", deep=True) == ["c1"]
    assert listed(run, q='"zebra"', deep=True) == ["going"]

    monkeypatch.setattr(queries, "PAGE", 4)
    pages = [listed(run, sort="reward", order="ascending", page=page) for page in (1, 2, 3, 99)]
    assert len({name for page in pages[:3] for name in page}) == 11
    assert set(pages[0]) == {"a0", "a1", "b0", "held"}
    assert pages[3] == pages[2]


def test_each_count_on_the_overview_has_a_list_of_that_length(run):
    page = overview.overview(run, overview.Scope())
    assert len(listed(run, status="scored")) == page["scored"]
    assert len(listed(run, status="not completed")) == page["troubled"]
    assert len(listed(run, status="finished", rows=1)) == page["rows"][0]["count"]
    assert sorted(listed(run, status="failed or excluded")) == ["held", "outage"]
    assert queries.sessions(run, queries.Query(signal="none"))["groups"] == page["uniform_groups"]
    assert listed(run, status="failed", no_cause=True) == []


@pytest.mark.parametrize("word", ["content", "role", "assistant", "note"])
def test_a_search_does_not_match_the_keys_of_the_json(run, word):
    assert listed(run, q=word, deep=True) == []


async def test_a_reward_filter_takes_a_number_as_people_type_it(run, browse, tmp_path):
    client = await browse(tmp_path)
    assert (await client.get("sessions?min_reward=.5&max_reward=.5")).json()["total"] == 1
    assert (await client.get("sessions?min_reward=half")).status_code == 400


def test_a_rollouts_reward_is_its_own_and_not_its_first_labels(rig):
    rig.say("ok")
    rig.chat([user("go")], extra_headers={"X-Rolltap-Label": "solver"})
    rig.finish(reward=0.7, rewards={"solver": 1})
    known = Inventory(str(rig.store), rig.store)
    known.refresh()
    assert overview.overview(known, overview.Scope())["mean_reward"] == 0.7


def test_a_fork_by_template_arguments_shows_no_edit_of_the_text(rig):
    rig.say("one", "two")
    for thinking in (True, False):
        rig.chat([user("go")], extra_body={"chat_template_kwargs": {"enable_thinking": thinking}})
    rig.finish()
    known = Inventory(str(rig.store), rig.store)
    known.refresh()
    why = details.session(known, details.SessionName("s1"))["branches"][1]["why"]
    assert (why["reason"], why["before"], why["after"]) == ("template_arguments_changed", "", "")


def test_a_group_is_of_one_run_and_split(run):
    page = details.group(run, details.GroupName("a", "r"))
    assert [(rollout["session_id"], rollout["above_mean"]) for rollout in page["rollouts"]] == [
        ("a0", 0),
        ("a1", 0),
        ("outage", None),
    ]
    assert page["uniform"]
    with pytest.raises(details.NotInStore):
        details.group(run, details.GroupName("a"))


async def test_each_session_is_listed_once_wherever_it_moves(tmp_path, produce, monkeypatch):
    decoded, read_event = [], journals.read_event
    monkeypatch.setattr(
        journals, "read_event", lambda source: decoded.append(read := read_event(source)) or read
    )
    first, known = produce(tmp_path), Inventory(str(tmp_path), tmp_path)
    assert listed(known) == []
    assert overview.overview(known, overview.Scope())["sessions"] == 0

    session = first.turn(first.open("s1"))
    first.turn(first.open("s2"))
    dropped = first.open("dropped")
    assert listed(known) == ["dropped", "s2", "s1"]
    first.store.discard(dropped)
    decoded.clear()
    first.turn(session)
    assert listed(known, sort="turns") == ["s1", "s2"]
    assert len([event for event, _ in decoded if event]) == 1

    first.seal(session)
    assert listed(known, status="completed") == ["s1"]
    await first.store.flush()
    await first.shard("s3")
    first.close()
    second = produce(tmp_path)
    second.turn(second.recovered["s2"])
    assert sorted(listed(known)) == ["s1", "s2", "s3"]
    assert details.session(known, details.SessionName("s2"))["session"]["turns"] == 2

    merge(Catalog(tmp_path))
    assert details.row(known, details.RowName("s3"))["token_ids"].tolist() == [2, 2, 2, 2, 7]
    assert sorted(listed(known)) == ["s1", "s2", "s3"]


async def test_a_large_store_is_shown_as_it_is_read_and_damage_is_named(tmp_path, produce, monkeypatch):
    producer = produce(tmp_path)
    [*_, damaged] = [(await producer.shard(name))[-1] for name in ("old", "new", "lost")]
    (tmp_path / "shards" / Path(damaged).name).write_bytes(b"not Arrow")
    monkeypatch.setattr(inventory, "READ_SECONDS", 0)
    monkeypatch.setattr(inventory, "_BATCH", 2)
    known = Inventory(str(tmp_path), tmp_path)
    known.refresh()
    known.read_more()

    assert listed(known) == ["new"]
    assert known.state()["progress"] == pytest.approx(2 / 3)
    assert Path(damaged).name in known.state()["damage"][0]
    with pytest.raises(details.StillReading):
        details.session(known, details.SessionName("old"))
    known.read_more()
    assert listed(known) == ["new", "old"]


async def test_on_s3_with_its_journal_even_while_uploads_fail(tmp_path, produce, s3, browse):
    store = s3.new_store()
    producer = produce(store, journal=tmp_path)
    await producer.shard("sent")
    with s3.down(lambda request: request.startswith("PUT")):
        with pytest.raises(StoreUnavailable):
            await producer.shard("waiting")
        producer.open("going")
        known = Inventory(store, tmp_path)
        assert listed(known) == ["going", "waiting", "sent"]
        from_afar = (await (await browse(store)).get("sessions")).json()
        assert [session["session_id"] for session in from_afar["sessions"]] == ["sent"]
        for name in ("sent", "waiting"):
            assert details.row(known, details.RowName(name))["messages"][0]["content"] == f"turn 0 of {name}"


async def test_a_session_has_its_tree_and_its_exact_tokens(rig, browse):
    rig.say(think("Weigh it.", call_text(item="🧭")), "Heavy.", "Light.")
    reply = rig.chat([user("How heavy?")], tools=[WEIGH])
    messages = [user("How heavy?"), reply, result(reply["tool_calls"][0], "9 kg")]
    rig.chat(messages, tools=[WEIGH])
    rig.chat([user("How heavy?"), assistant("I forget."), user("Guess.")], tools=[WEIGH])
    rows = rig.finish(reward=1)
    vocabulary = models.load_template(models.SMOLLM3, rig.template, None).vocabulary
    http = await browse(rig.store, vocabulary=lambda model: vocabulary)

    main, fork = (await http.get("session?id=s1")).json()["branches"]
    assert (main["why"], main["trained"]) == (None, sum(rows[0]["loss_mask"]))
    assert (fork["why"]["reason"], fork["why"]["after"]) == ("edited_reply", "assistant: I forget.")
    row = (await http.get("row?id=s1")).json()
    assert (row["token_ids"], row["loss_mask"]) == (rows[0]["token_ids"], rows[0]["loss_mask"])
    assert row["logprobs"] == pytest.approx(rows[0]["logprobs"], rel=1e-7)

    wanted = {"model": row["model"], "tokenizer_digest": row["tokenizer_digest"], "ids": row["token_ids"]}
    spelled = (await http.post("pieces", json=wanted)).json()
    assert "".join(spelled["pieces"]).encode("latin-1").decode() == rig.text(row["token_ids"])
    assert {"<|im_end|>", "<think>"} <= {rig.text([token]) for token in spelled["special"]}
    refused = await http.post("pieces", json=wanted | {"tokenizer_digest": "another"})
    assert (refused.status_code, "--model" in refused.text, "pieces" in refused.json()) == (400, True, False)


async def test_nothing_runs_or_shows_without_the_admin_key(tmp_path, produce, browse):
    producer, image = produce(tmp_path), noise(1)
    digest = producer.turn(producer.open("s1"), images=[image]).nodes[0].images[0].digest
    http = await browse(tmp_path, admin_key="secret")
    paths = [
        "overview",
        "sessions",
        "releases",
        "server",
        "group?group_id=g",
        "session?id=s1",
        "row?id=s1",
        f"image?digest={digest}",
    ]
    for key in ("", Keys("secret", bool).mint("s1")):
        headers = {"x-api-key": key}
        assert {(await http.get(path, headers=headers)).status_code for path in paths} == {401}
        assert (await http.post("pieces", headers=headers)).status_code == 401
    shell = await http.get("http://localhost/ui", follow_redirects=True)
    assert "default-src 'none'" in shell.headers["content-security-policy"]
    assert (await http.get("http://localhost/ui/routes.py")).status_code == 404
    assert not readers(tmp_path)

    http.headers["Authorization"] = "Bearer secret"
    assert (await http.get(paths[-1])).content == image
    bad = {"sessions?page=0": 400, "sessions?sort=x": 400, "sessions?colour=red": 400, "row?id=s1&row=1": 404}
    bad |= {"session?id=s2": 404, "image?digest=../x": 404, "nothing": 400}
    assert {path: (await http.get(path)).status_code for path in bad} == bad
    wanted = {"model": "model", "tokenizer_digest": "tokenizer", "ids": [1]}
    assert (await http.post("pieces", json=wanted | {"model": "not/in-the-store"})).status_code == 404
    assert "--model" in (await http.post("pieces", json=wanted)).json()["error"]["message"]

    [reader] = readers(tmp_path)
    reader.kill()
    assert (await http.get("sessions")).json()["total"] == 1


def test_the_page_has_no_way_to_parse_markup_or_reach_another_site():
    for path in routes._STATIC.iterdir():
        text = path.read_text().replace("http://www.w3.org/2000/svg", "")
        assert not re.search(r"(inner|outer|Adjacent)HTML|document\.write|DOMParser|https?://", text), path
