"""The logprob gap stops a run whose engine has another model, and no other run."""

import asyncio
from dataclasses import replace
from functools import partial

import pytest

import rolltap
from rolltap.errors import SetupError
from rolltap.sampling import Sampling, VersionSpan
from rolltap.train_config import Local, TrainConfig
from rolltap_trainers.gap import GapCheck
from rolltap_trainers.rows import Row
from rolltap_trainers.sources.rollouts import RolloutSource
from tests.support import models
from tests.support.commands import invoke, metrics_in
from tests.support.fake_learner import FakeEngine
from tests.support.learning import rated_app
from tests.trainers.test_loop import TASKS, checkpoints, checksum, sessions_by_step


def gaps(mean, largest=None):
    return {"logprob_gap": mean, "logprob_gap_max": largest or mean}


def rows(tokens, version=5, **sampling):
    """Return a default step's 64 rows."""
    row = Row.placeholder("s", 1, tokens)
    turns = [turn._replace(sampling=Sampling(**sampling), logprob_mode="temperature") for turn in row.turns]
    return [replace(row, turns=turns, versions=[VersionSpan(0, tokens + 2, str(version))])] * 64


def checker(**settings):
    return GapCheck(TrainConfig(backend=Local()).update(**settings))


@pytest.fixture
def train(fake_train):
    return partial(fake_train, TASKS, evaluator=checksum, groups=1, val_size=0, run_id="r")


@pytest.mark.parametrize(
    ("settings", "step_rows", "metrics"),
    [
        ({}, rows(500), gaps(0.07, 12.0)),
        ({}, rows(2), gaps(0.02 + 5 * 8 / 128, 5.0)),
        ({}, rows(500, json_schema="{}") + rows(2), gaps(0.02 + 5 * 8 / 128, 5.0)),
        ({}, rows(500, json_schema="{}"), gaps(None)),
        ({}, rows(500), gaps(float("nan"))),
        ({"temperature": 0.1}, rows(500), gaps(0.4, 20.0)),
    ],
    ids=["experts", "one group's outlier", "few free tokens", "all constrained", "not finite", "cold"],
)
def test_what_rounding_explains_passes_in_silence(settings, step_rows, metrics, caplog):
    check = checker(**settings)
    check.check(5, step_rows, metrics)
    assert not (check.needs_fresh_step or caplog.text)


def test_a_growing_gap_warns_once_and_then_stops(caplog):
    check = checker()
    for mean in (0.12, 0.18):
        check.check(5, rows(500), gaps(mean, 3.0))
    assert caplog.text.count("high for rounding") == 1
    with pytest.raises(SetupError, match=r"step 5 is 0\.280 with no stale token"):
        check.check(5, rows(500), gaps(0.28, 3.0))


def test_an_engine_that_began_exact_is_held_to_a_lower_limit():
    exact, rounding = checker(), checker()
    exact.check(5, rows(500), gaps(3e-7, 2e-5))
    for mean in (0.001, 0.02):
        rounding.check(5, rows(500), gaps(mean, 0.1))
    with pytest.raises(SetupError, match=r"at most 0\.005"):
        exact.check(5, rows(500), gaps(0.02, 0.1))


def test_a_stale_gap_is_explained_once_a_fresh_step_agrees():
    check = checker()
    doubts = []
    for version, mean in ((4, 0.1), (4, 0.5), (4, 0.1), (5, 0.01), (4, 0.9), (4, 1.2)):
        check.check(5, rows(500, version), gaps(mean))
        doubts.append(check.needs_fresh_step)
    assert doubts == [False, True, True, False, False, True]


def test_the_update_that_shows_a_gap_is_neither_served_nor_saved(train, learner, tmp_path):
    store = tmp_path / "run"
    learner.measure = lambda rows: gaps(1.0 if len(learner.weights) == 4 else 0.0)
    with pytest.raises(SetupError, match=r"gap of step 3 is 1\.00"):
        train(steps=5, save_every=2)
    assert learner.published[-1] == "3" and checkpoints(store) == {2: sessions_by_step(store)}
    assert rolltap.Run(store, "r").metrics[-1]["logprob_gap"] == 1

    learner.measure = lambda rows: gaps(0.0)
    train(steps=5)
    assert sessions_by_step(store) == learner.weights and len(learner.weights) == 5


@pytest.mark.parametrize("is_sound", [True, False])
@pytest.mark.real
def test_an_asynchronous_run_takes_a_fresh_step_to_judge_a_large_gap(
    train, learner, tmp_path, monkeypatch, is_sound
):
    take = RolloutSource.take

    async def take_once_later_steps_have_sampled(self, step):
        batch = await take(self, step)
        await asyncio.gather(*self._sampling.values())
        return batch

    def measure(rows):
        step = len(learner.weights) - 1
        return gaps(1.0 if rows[0].is_older_than(step) or (step and not is_sound) else 0.0)

    monkeypatch.setattr(RolloutSource, "take", take_once_later_steps_have_sampled)
    learner.measure = measure
    if is_sound:
        run = train(steps=7, max_staleness=1)
        assert [line["staleness_max"] for line in run.metrics] == [0, 1, 1, 0, 0, 1, 1]
        assert rolltap.read(tmp_path / "run").num_rows == 7 * 2
    else:
        with pytest.raises(SetupError, match="gap of step 3"):
            train(steps=7, max_staleness=1)


@pytest.mark.real
def test_a_stores_rows_may_have_any_gap(fake_train, learner, tmp_path):
    with rated_app(models.SMOLLM2, tmp_path / "app", FakeEngine()) as app:
        for number in range(4):
            app(number, number % 2)
        learner.measure = lambda rows: gaps(5.0)
        assert [line["logprob_gap"] for line in fake_train(from_=tmp_path / "app").metrics] == [5]


@pytest.mark.real
def test_an_engine_that_ignores_the_trained_weights_stops_the_run(command, monkeypatch, tmp_path):
    from rolltap.engines.embedded.engine import EmbeddedEngine

    update = EmbeddedEngine.update
    monkeypatch.setattr(
        EmbeddedEngine, "update", lambda self, load, version: update(self, lambda: None, version)
    )
    with pytest.raises(SetupError, match="with no stale token"):
        invoke(*command, "--steps", 30, "--val-size", 0, "--learning-rate", 0.05)
    first, *_, last = metrics_in(tmp_path)
    assert first["logprob_gap"] < 1e-3 and last["logprob_gap"] > 0.2
