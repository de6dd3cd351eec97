"""`rolltap train --follow` with a fake learner, beside a real gateway whose users rate its replies."""

import itertools
import json
import signal
from contextlib import closing

import pytest

import rolltap
from rolltap.errors import EngineError, SetupError
from rolltap.server import releases as serving
from rolltap.store.catalog import Catalog
from rolltap.store.lease import Lease
from rolltap_trainers import following, gate
from rolltap_trainers.sources import recorded
from tests.support import models
from tests.support.commands import invoke
from tests.support.fake_learner import weights_in
from tests.support.releases import log_of, release
from tests.support.rig import user, wait_until

# A follower that is wrong waits for ratings without end.
pytestmark = [pytest.mark.real, pytest.mark.timeout(120)]

MODEL = models.SMOLLM2


class App:
    """Its users give thumbs up and down in turn, unless `liking` has their rating of a version."""

    def __init__(self, rig):
        self.rig = rig
        self.liking = {}
        self.seen = []
        self._numbers = itertools.count()

    def chat(self, count):
        rig = self.rig
        for number in itertools.islice(self._numbers, count):
            rig.say("Yes.")
            reply = rig.post({"messages": [user("Hello")]}, f"chat-{number}").json()
            [version] = rig.summary(f"chat-{number}")["versions"]
            self.seen.append(version)
            rating = self.liking.get(version, number % 2)
            rig.http.post(f"/sessions/{reply['id']}/reward", json={"reward": rating}).raise_for_status()
            rig.http.post(f"/sessions/chat-{number}/finish", json={}).raise_for_status()
        rig.http.post("/flush").raise_for_status()

    @property
    def states(self):
        return [version.state for version in log_of(self.rig.store).read().versions.values()][1:]

    def weights(self, number):
        [folder] = (self.rig.store / "releases").glob(f"v{number}-*")
        return weights_in(folder)


@pytest.fixture
def app(make_rig, monkeypatch):
    for module in (serving, following, recorded):
        monkeypatch.setattr(module, "_POLL_SECONDS", 0.002)
    engine = {"admin_key": "a", "model_path": MODEL}
    return App(make_rig(None, MODEL, engine=engine, engine_admin_key="a"))


@pytest.fixture
def follow(app, fake_train, learner):
    """Follow the app. With `scores`, validation gives weights the score for their number of steps."""

    def follow(scores=None, **settings):
        def by_steps(task, result):
            return scores[len(learner.weights)]

        if scores:
            settings = {"val_tasks": [{"prompt": "Hi"}], "evaluator": by_steps, "val_every": 1} | settings
        return fake_train(from_=app.rig.store, follow=True, engine=app.rig.engine.url, groups=1, **settings)

    return follow


def test_only_what_validates_as_well_as_the_best_is_released(app, follow, learner):
    app.chat(12)
    run = follow([0.5, 0.6, 0.55, 0.7, 0.69, 0.1], steps=6)
    # After two refusals the learner is back at three steps, so the last candidate has four again.
    assert app.states == ["released", "refused", "released", "refused", "refused", "refused"]
    history = log_of(app.rig.store).read()
    assert [version.proposed.parent for version in list(history.versions.values())[1:]] == [0, 1, 2, 3, 4, 3]
    assert weights_in(run.folder / "model") == app.weights(3) and len(app.weights(3)) == 3
    assert sorted(path.name[:2] for path in (app.rig.store / "releases").glob("v*")) == ["v1", "v3"]
    wait_until(lambda: app.rig.http.get("/readyz").json()["release"] == "v3")
    assert not [name for name in app.rig.engine.setup.adapters if "-v1-" not in name and "-v3-" not in name]


def test_a_changed_flag_goes_on_from_the_live_release_and_learns_nothing_twice(app, follow, learner):
    app.chat(6)
    follow([0, 1, 0], steps=2)
    follow([0, 1, 1], steps=1, learning_rate=0.5)
    assert app.states == ["released", "refused", "released"]
    assert app.weights(3)[:1] == app.weights(1)
    assert len({row.session_id for rows in learner.updates for row in rows}) == 6


def test_what_a_stopped_trainer_had_not_got_judged_is_learned_again(app, follow, learner):
    app.chat(4)
    learner.on_update = lambda: len(learner.updates) == 1 and signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        follow(run_id="first")
    assert app.states == ["candidate"]
    follow([0, 1, 1], steps=2)
    assert app.states == ["dropped", "released", "released"]
    assert sorted(itertools.chain(*app.weights(3))) == [f"chat-{number}" for number in range(4)]


def test_a_rollback_outranks_a_candidate_that_is_being_checked(app, follow, learner):
    app.chat(6)
    learner.on_publish = lambda version: version == "2" and log_of(app.rig.store).roll_back(0)
    follow([0, 1, 2], steps=3)
    assert app.states == ["rolled back", "refused", "released"]
    assert len(app.weights(3)) == 1 and app.weights(3) != app.weights(1)


@pytest.mark.parametrize(("rating", "state"), [(1, "released"), (0, "refused")])
def test_a_trial_is_decided_by_its_own_conversations_ratings(app, follow, monkeypatch, rating, state):
    monkeypatch.setattr(gate, "TRIAL_CONVERSATIONS", 15)
    app.chat(2)
    app.liking = {"v1": rating, "v0": 0.5}
    evidence = following.AppTraffic.evidence
    monkeypatch.setattr(following.AppTraffic, "evidence", lambda self: app.chat(10) or evidence(self))
    follow(steps=1, canary_share=0.5)
    judged = log_of(app.rig.store).read().versions[1].judged
    assert (judged.state, judged.evidence.reward.mean, judged.rival_evidence.reward.mean) == (
        state,
        rating,
        0.5,
    )
    assert judged.evidence.reward.count == app.seen.count("v1")


def test_a_run_that_has_a_checkpoint_and_no_release_offers_that(app, follow, learner, tmp_path):
    app.chat(4)
    follow([0, 1, 1], steps=1, run_id="old")
    (app.rig.store / "releases/log.jsonl").unlink()
    (tmp_path / "run/runs/old/checkpoints/step-000001/followed").unlink()
    follow([0, 1, 1], steps=2, run_id="old")
    assert app.states == ["released", "released"] and len(app.weights(2)) == 2
    assert len(learner.updates) == 2
    assert len(json.loads((app.rig.store / "releases/lessons/1.json").read_text())) == 2


def test_a_second_follower_and_another_model_are_refused(app, follow, tmp_path):
    with closing(Lease(Catalog(app.rig.store).objects)), pytest.raises(SetupError, match="Another trainer"):
        follow()
    release(app.rig.store, models.SMOLLM3)
    with pytest.raises(SetupError, match=f"was trained from {models.SMOLLM3}"):
        follow()
    with pytest.raises(SetupError, match="releases adapters"):
        follow(lora_rank=0)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("restarts", [False, True])
def test_weights_that_learned_from_a_forgotten_session_are_never_released(app, follow, learner, restarts):
    def forget_once():
        if len(learner.updates) == 1:
            assert "none will" in invoke("forget", app.rig.store, "--session", "chat-7")
            if restarts:
                signal.raise_signal(signal.SIGINT)

    app.chat(8)
    learner.on_update = forget_once
    if restarts:
        with pytest.raises(KeyboardInterrupt):
            follow([0, 1, 1], val_every=3, run_id="r")
    follow([0, 1, 1], steps=3, val_every=3, run_id="r")
    assert "chat-7" in {row.session_id for row in learner.updates[0]}
    assert app.states == ["released"] and "chat-7" not in itertools.chain(*app.weights(1))


def test_a_candidate_that_cannot_be_sampled_is_refused(app, follow, learner):
    app.chat(4)
    learner.on_publish = lambda version: setattr(
        learner.engine, "generate", fail if version == "1" else works
    )
    works = learner.engine.generate

    def fail(generation):
        raise EngineError("NaN")

    follow([0, 1, 1], steps=2)
    assert app.states == ["refused", "released"]


def test_an_outage_of_the_evaluator_gives_no_verdict(app, follow, learner):
    def score(task, result):
        if len(learner.weights) == 1:
            raise rolltap.Unavailable("The judge is down.")
        return len(learner.weights)

    app.chat(4)
    follow([0], steps=2, evaluator=score)
    assert app.states == ["dropped", "released"]
    log = log_of(app.rig.store)
    assert len(log.lessons(log.read().live)) == 4
