"""A gateway serves what the store's log of releases says, and never anything else."""

import itertools
import json
from contextlib import aclosing, closing

import openai
import pytest

import rolltap
from rolltap.config import GatewayConfig
from rolltap.errors import SetupError
from rolltap.server import releases as serving
from rolltap.store import lease
from rolltap.store.catalog import Catalog
from rolltap.store.evidence import AppTraffic
from rolltap.store.lessons import Lesson, session_digest
from rolltap.store.trial_calls import unanswered_shares
from rolltap_trainers.local.servers import Servers
from tests.support import models, stores
from tests.support import rig as rigs
from tests.support.commands import invoke
from tests.support.releases import judge, log_of, propose, release
from tests.support.rig import assistant, user, wait_until
from tests.support.scripted import Say

s3, quick_ticks = stores.s3, rigs.quick_ticks
MODEL = models.SMOLLM3
SGLANG = {"engine": {"admin_key": "a", "model_path": MODEL}, "engine_admin_key": "a"}
VLLM = {"engine_type": "vllm", "engine": {"model_path": MODEL, "flags": {"runtime_lora_updating": True}}}
_names = (f"chat-{number}" for number in itertools.count())


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(serving, "_POLL_SECONDS", 0.005)


@pytest.fixture
def app(make_rig):
    return make_rig(**SGLANG)


def version_of(rig, name=None, messages=None):
    """Make a call, check that its row names the adapter that the engine sampled, and return that version."""
    name = name or next(_names)
    rig.say("Yes.")
    rig.chat(messages or [user("Hello")], name)
    request = rig.ledger[-1].request
    adapter = request.get("lora_path") or request.get("model")
    version = rig.rows(name)[-1]["versions"][-1]["version"]
    assert adapter is None if version in ("v0", "default", None) else f"-{version}-" in adapter
    return version


def until_live(rig, name):
    wait_until(lambda: rig.http.get("/readyz").json().get("release") == name)


@pytest.mark.parametrize("setup", [SGLANG, VLLM], ids=["sglang", "vllm"])
def test_a_release_is_served_across_restarts_of_the_engine_and_the_gateway(make_rig, setup, monkeypatch):
    rig = make_rig(**setup)
    assert version_of(rig) in ("default", None)
    release(rig.store, MODEL)
    until_live(rig, "v1")
    assert version_of(rig) == "v1"
    rig.stop()
    # The calls themselves must find the release, and load it.
    monkeypatch.setattr(serving.ServedReleases, "keep_up", lambda self: serving.asyncio.sleep(0))
    rig.start()
    for _ in range(2):
        rig.engine.setup.adapters = ()
        assert version_of(rig) == "v1"


def test_a_conversation_stays_on_its_version_until_that_is_rolled_back(app):
    second = [user("Hello"), assistant("Yes."), user("And?")]
    release(app.store, MODEL)
    until_live(app, "v1")
    assert version_of(app, "early") == "v1"
    release(app.store, MODEL)
    until_live(app, "v2")
    app.stop()
    app.start()
    assert [version_of(app, "early", second), version_of(app, "late")] == ["v1", "v2"]
    assert invoke("rollback", app.store) == "v1 is live, after v2.\n"
    until_live(app, "v1")
    assert version_of(app, "late", second) == "v1"
    for target in ("v0", "v2"):
        invoke("rollback", app.store, target)
        until_live(app, target)
        assert version_of(app) == target


def test_a_candidate_gets_its_share_only_while_a_trainer_watches(app):
    def versions(count, **spec):
        names = [app.open(next(_names), **spec)["session_id"] for _ in range(count)]
        return {name: version_of(app, name) for name in names}

    number = propose(app.store, MODEL, share=1)
    until_live(app, "v0")
    assert version_of(app) == "v0" and not app.engine.setup.adapters
    with closing(lease.Lease(Catalog(app.store).objects)):
        wait_until(lambda: version_of(app) == "v1")
        assert set(versions(2, task_id="a rollout").values()) == {"v0"}
        [tried] = versions(1)
        judge(app.store, number, "refused")
        wait_until(lambda: version_of(app) == "v0")
        assert version_of(app, tried) == "v0"
        # One that is being validated is not even loaded.
        judge(app.store, propose(app.store, MODEL, share=0))
        propose(app.store, MODEL, share=0)
        until_live(app, "v2")
        assert set(versions(3).values()) == {"v2"}
    assert not any("-v3-" in name for name in app.engine.setup.adapters)
    assert [path.name[:3] for path in (app.store / "releases").glob("v1*")] == []


def test_calls_fail_rather_than_get_the_base_model(app, caplog):
    release(app.store, MODEL)
    until_live(app, "v1")
    app.engine.setup.cannot_read = True
    app.engine.setup.adapters = ()
    with pytest.raises(openai.InternalServerError, match="--enable-lora --max-lora-rank 4"):
        app.chat([user("Hello")])
    assert not app.ledger and app.http.get("/readyz").status_code >= 500


def test_users_stay_on_their_release_if_the_next_cannot_be_loaded(app, caplog):
    release(app.store, MODEL)
    until_live(app, "v1")
    app.engine.setup.cannot_read = True
    release(app.store, MODEL)
    wait_until(lambda: "Cannot serve v2" in caplog.text)
    assert version_of(app) == "v1"
    app.engine.setup.cannot_read = False
    until_live(app, "v2")


def test_a_release_is_not_put_on_other_weights(app, caplog):
    app.engine.version = "57"
    release(app.store, MODEL)
    wait_until(lambda: "on its own base model" in caplog.text)
    assert not app.engine.setup.adapters


def test_idle_adapters_are_unloaded_and_come_back_when_needed(app, monkeypatch):
    release(app.store, MODEL)
    until_live(app, "v1")
    version_of(app, "early")
    release(app.store, MODEL)
    until_live(app, "v2")
    with monkeypatch.context() as patch:
        patch.setattr(serving, "_IDLE_SECONDS", 0)
        wait_until(lambda: len(app.engine.setup.adapters) == 1)
    assert "-v2-" in app.engine.setup.adapters[0] and version_of(app, "early") == "v1"


def test_a_gateway_that_cannot_serve_the_live_release_does_not_start(app, tmp_path):
    release(app.store, MODEL)
    with pytest.raises(SetupError, match=f"trained from {MODEL}"):
        rolltap.Gateway(models.SMOLLM2, engine=app.engine.url, store=app.store)
    with pytest.raises(SetupError, match="needs an --engine"):
        rolltap.Gateway(MODEL, store=app.store)
    app.say("4")
    tasks = [{"prompt": "2 + 2?", "answer": "4"}]
    rolltap.evaluate(tasks, model=MODEL, engine=app.engine.url, store=app.store)
    assert "lora_path" not in app.ledger[-1].request


@pytest.mark.real
def test_a_release_on_s3_is_copied_for_the_engine(s3, make_rig, tmp_path):
    store = s3.new_store()
    rig = make_rig(**SGLANG)
    rig.stop()
    rig.settings |= {"store": store, "journal": tmp_path / "journal"}
    rig.start()
    release(store, MODEL)
    until_live(rig, "v1")
    assert version_of(rig) == "v1"
    [folder] = (tmp_path / "journal/releases").glob("v1-*")
    assert list(rig.engine.setup.adapter_paths.values()) == [str(folder)]
    with closing(lease.Lease(Catalog(store).objects)), pytest.raises(SetupError, match="Another trainer"):
        lease.Lease(Catalog(store).objects)
    invoke("rollback", store)
    until_live(rig, "v0")


def test_releases_lists_each_version_with_its_users_ratings(app):
    assert "has no releases" in invoke("releases", app.store)
    release(app.store, MODEL)
    until_live(app, "v1")
    for name, reward in (("a", 1), ("b", 0), ("c", None)):
        version_of(app, name)
        app.finish(name, reward=reward)
    judge(app.store, propose(app.store, MODEL), "refused")
    printed = invoke("releases", app.store)
    assert "v1  LIVE" in printed and "v2  refused" in printed
    assert "reward 0.500 over 2 of 3 conversations; replies 0% malformed, 0% cut-off, 33% unrated" in printed
    listed = json.loads(invoke("releases", app.store, "--json"))
    assert [version["state"] for version in listed] == ["released", "live", "refused"]
    for version, message in (
        ("v2", "never been released"),
        ("9", "Choose from: v0, v1"),
        ("x", "not a version"),
    ):
        with pytest.raises(SetupError, match=message):
            invoke("rollback", app.store, version)


def test_the_first_release_to_learn_from_a_session_may_have_it_from_a_refused_parent(tmp_path):
    def lessons(name):
        return [Lesson(session_digest(name), 0, (1,))]

    judge(tmp_path, propose(tmp_path, MODEL, lessons=lessons("lost")), "refused")
    judge(tmp_path, propose(tmp_path, MODEL, lessons=lessons("kept")), "refused")
    release(tmp_path, MODEL, parent=2)
    release(tmp_path, MODEL)
    first = log_of(tmp_path).first_to_learn
    assert (first(["lost"]), first(["kept", "other"]).name) == (None, "v3")


def test_a_trainer_on_another_machine_holds_the_store_until_its_lease_expires(tmp_path, monkeypatch):
    objects = Catalog(tmp_path).objects
    with monkeypatch.context() as patch:
        patch.setattr(lease.socket, "gethostname", lambda: "elsewhere")
        first = lease.Lease(objects)
    with closing(first):
        with pytest.raises(SetupError, match="on elsewhere"):
            lease.Lease(objects)
        monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0)
        with closing(lease.Lease(objects)), pytest.raises(SetupError, match="Another trainer"):
            first.renew()


def test_an_apps_stream_has_each_token_and_a_rollouts_comes_whole(rig):
    rig.open("rollout", task_id="t")
    for key in ("rollout", "named", "EMPTY"):
        rig.say(Say("one two three"))
        rig.chat([user("Hello")], key, stream=True)
    assert [entry.params.get("stream_interval") for entry in rig.ledger] == [None, 1, 1]


def test_serve_overrides_an_apps_sampling_and_not_a_rollouts(make_rig):
    rig = make_rig(sampling_overrides={"top_p": 1})
    rig.open("rollout", task_id="t")
    for key in ("rollout", "EMPTY"):
        rig.say("Yes.")
        rig.chat([user("Hello")], key, top_p=0.5)
    assert [entry.params["top_p"] for entry in rig.ledger] == [0.5, 1]
    with pytest.raises(SetupError, match="--sampling-overrides must be"):
        make_rig(sampling_overrides='{"top-p": 1}')


def test_a_conversation_that_expires_counts_as_unrated(make_rig, quick_ticks):
    rig = make_rig(**SGLANG, idle_timeout=0.01)
    rig.say("Yes.")
    rig.chat([user("Hello")])
    wait_until(lambda: rig.summary()["status"] == "expired")
    rig.shard_rows()
    assert AppTraffic(Catalog(rig.store)).evidence()["default"].unrated.mean == 1


def test_a_trial_counts_failed_and_stopped_calls_and_keeps_earlier_ratings(make_rig):
    rig = make_rig(**SGLANG, disconnect_grace=0)
    objects = Catalog(rig.store).objects
    number = propose(rig.store, MODEL, share=1)
    adapter = log_of(rig.store).read().versions[number].proposed.adapter
    with closing(lease.Lease(objects)):
        wait_until(lambda: version_of(rig) == "v1" and unanswered_shares(objects, adapter))
        rig.say("Yes.")
        reply_id = rig.post({"messages": [user("Hello")]}, "rated").json()["id"]
        rig.http.post(f"/sessions/{reply_id}/reward", json={"reward": -1}).raise_for_status()
        for key in ("rated", "EMPTY"):
            rig.say(Say("Yes.", tamper=lambda output: output["meta_info"].pop("output_token_logprobs")))
            assert rig.post({"messages": [user("Again")]}, key).status_code == 502
        rig.say(Say("On and on and on", hold_after=2))
        with rig.client("EMPTY").chat.completions.create(
            model="m", messages=[user("Hi")], stream=True
        ) as stream:
            next(iter(stream))

        def unanswered():
            share = unanswered_shares(objects, adapter)["v1"]
            return round(share.mean * share.count)

        wait_until(lambda: unanswered() == 3)
    assert rig.http.post("/sessions/rated/finish").json()["status"] == "excluded"
    rig.shard_rows()
    assert AppTraffic(Catalog(rig.store)).evidence()["v1"].reward.mean == -1


def test_a_keyless_chat_keeps_its_version_after_its_session_has_ended(make_rig, quick_ticks):
    rig = make_rig(**SGLANG, conversation_timeout=0.01)
    release(rig.store, MODEL)
    until_live(rig, "v1")
    rig.say("Yes.", "Still.", "New.")
    rig.chat([user("Hello")], "EMPTY")
    wait_until(rig.shard_rows)
    release(rig.store, MODEL)
    until_live(rig, "v2")
    rig.chat([user("Hello"), assistant("Yes."), user("And?")], "EMPTY")
    rig.chat([user("Hello")], "EMPTY")
    assert [entry.request["lora_path"].split("-")[2] for entry in rig.ledger] == ["v1", "v1", "v2"]


def test_users_whose_chats_began_alike_keep_their_own_sessions(rig):
    def session_of(name, messages):
        rig.say("Hello.")
        return rig.post({"messages": messages, "user": name}, "EMPTY").headers["X-Rolltap-Session"]

    first = [session_of(name, [user("Hi")]) for name in "ab"]
    assert [session_of(name, [user("Hi"), assistant("Hello."), user(name)]) for name in "ab"] == first


@pytest.mark.real
def test_a_new_gateway_answers_nothing_until_it_has_read_the_log_on_s3(s3, make_rig, tmp_path):
    rig = make_rig(**SGLANG)
    rig.stop()
    rig.settings |= {"store": s3.new_store(), "journal": tmp_path / "journal"}
    release(rig.settings["store"], MODEL)
    with s3.down():
        rig.start()
        assert (
            rig.post({"messages": [user("Hello")]}).status_code == rig.http.get("/readyz").status_code == 503
        )
    until_live(rig, "v1")
    rig.stop()
    with s3.down():
        rig.start()
        assert version_of(rig) == "v1"


@pytest.mark.real
async def test_full_weights_are_not_trained_on_an_engine_that_serves_a_release(app, tmp_path):
    release(app.store, MODEL)
    until_live(app, "v1")
    config = GatewayConfig(model=MODEL, engine=(app.engine.url,), engine_admin_key="a")
    async with aclosing(Servers(config, 0, tmp_path, None)) as servers:
        with pytest.raises(SetupError, match="serves an app's releases"):
            await servers.start()
