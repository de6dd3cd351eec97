"""Training on ratings: what each reply gets, and that each lesson is learned once."""

import asyncio
import json
import threading
from contextlib import closing

import httpx
import pytest

import rolltap
from rolltap.config import DriverConfig
from rolltap.errors import SetupError
from rolltap.store.lessons import Lesson, session_digest
from rolltap.store.runs import Run
from rolltap.train_config import FromStore, Local, TrainConfig
from rolltap_trainers import advantages, select
from rolltap_trainers.shim import Shim, task_of
from rolltap_trainers.sources import recorded
from rolltap_trainers.sources.index import Index
from rolltap_trainers.sources.recorded import StoreSource
from tests.support import models
from tests.support.learning import trained_text
from tests.support.ratings import rate, regenerated
from tests.support.rig import user


@pytest.fixture
def rig(make_rig):
    return make_rig(None, models.SMOLLM2)


class Waiting(Exception):
    """The source has too few lessons for a step."""


class Follower:
    """Takes a StoreSource's steps one at a time, and stands in for its reporter."""

    def __init__(self, rig, group_size=1, estimator="reinforce"):
        self.run = Run(rig.store, "follower")
        self.run.create()
        source = FromStore(path=str(rig.store), follow=True)
        driver = DriverConfig().update(model=models.SMOLLM2, engine=(rig.engine.url,))
        settings = {"groups": 1, "group_size": group_size, "estimator": estimator}
        self._config = TrainConfig(backend=Local(), source=source, driver=driver, **settings)
        self.said = []
        self.say = self.said.append

    def phase(self, *progress):
        raise Waiting

    async def start(self, step=0, learned=None):
        self.source = await StoreSource(
            self._config, self._config.source, self, self.run, step, learned
        ).start()
        return self

    async def step(self):
        """Return the rows of the next step, or None if there is nothing to learn."""
        try:
            return (await self.source.take(0)).rows
        except Waiting:
            return None

    async def texts(self):
        rows = await self.step()
        return rows and texts(rows)


def texts(rows):
    return [trained_text(row).replace("<|im_end|>", "") for row in rows]


def one_reply(rig, key, **sampling):
    rig.say(key)
    reply = rig.post({"messages": [user("Hi.")]} | sampling, key).json()["id"]
    rig.finish(key)
    return reply


def test_each_rated_reply_counts_once_and_the_others_are_context(rig):
    _, lisbon, madrid = regenerated(rig)
    rig.finish(group_id="g")
    for reply, rating in ((lisbon, 0), (madrid, 1), (one_reply(rig, "Right"), 1)):
        rate(rig, reply, rating, group_id="g")
    table = rolltap.read(rig.store)
    rows = select(table, "grpo-no-std").rows
    assert texts(rows) == ["Lisbon.", "Madrid.", "Right"]
    assert [row.advantage for row in rows] == pytest.approx([-2 / 3, 1 / 3, 1 / 3])
    assert [row.weight * row.trained_tokens for row in rows] == pytest.approx([1 / 3] * 3)
    with pytest.raises(SetupError, match="rated reply among others"):
        advantages(table)
    assert advantages(table.slice(1), "reinforce").tolist() == [1, 1]


def test_a_rating_adds_to_its_own_turns_return_alone(rig):
    _, lisbon, madrid = regenerated(rig)
    rig.finish(reward=1)
    rate(rig, lisbon, -4)
    rate(rig, madrid, 2)
    rows = select(rolltap.read(rig.store), "reinforce").rows
    returns = [row.token_advantages()[turn.tokens.start] for row in rows for turn in row.trained_turns()]
    assert returns == [1, -3, 3]


@pytest.mark.real
@pytest.mark.parametrize("recorded_with", [models.SMOLLM2, models.SMOLLM3], ids=["tokens", "messages"])
def test_sft_imitates_only_the_replies_that_were_liked(make_rig, fake_train, learner, recorded_with):
    rig = make_rig("qwen2_5", recorded_with)
    for key, ratings in (("first", (1, 0, None)), ("last", (None, 2, 0))):
        for reply, rating in zip(regenerated(rig, key), ratings, strict=True):
            rate(rig, reply, rating)
        rig.finish(key)
    fake_train(from_=rig.store, loss="sft", val_size=0)
    assert sorted(texts(learner.updates[0])) == ["Hello.", "Lisbon."]


async def test_a_rating_is_learned_once_and_again_when_it_changes(rig):
    hello, lisbon, madrid = regenerated(rig)
    rig.finish()
    follower = await Follower(rig).start()
    rate(rig, hello, 5)
    rate(rig, lisbon, 1)
    assert await follower.texts() == ["Hello.", "Lisbon."]
    for rating, expected in ((1, None), (-1, ["Lisbon."]), (1, ["Lisbon."]), (None, None), (1, None)):
        rate(rig, lisbon, rating)
        assert await follower.texts() == expected
    rate(rig, madrid, 3)
    assert await follower.texts() == ["Madrid."]
    lessons = [(0, 5), (1, 1), (1, -1), (1, 1), (2, 3)]
    lessons = [Lesson(session_digest("s1"), turn, (rating,)) for turn, rating in lessons]
    assert follower.source.lessons == lessons
    assert '"s1"' not in (follower.run.folder / "learned.jsonl").read_text()

    assert await (await follower.start(step=4)).texts() is None
    await follower.start(step=4, learned=lessons[:3])
    assert await follower.texts() == ["Lisbon.", "Madrid."]
    assert follower.source.lessons == lessons

    rate(rig, "s1", 1)
    assert await follower.texts() == ["Hello.Lisbon.", "Madrid."]
    rate(rig, lisbon, -7)
    assert await follower.texts() == ["Lisbon."]


async def test_a_late_member_trains_only_itself_and_an_old_ledger_resumes(rig):
    for key, reward in (("a", 0), ("b", 1)):
        one_reply(rig, key)
        rate(rig, key, reward, group_id="g")
    follower = Follower(rig, 2, "grpo-no-std")
    (follower.run.folder / "learned.jsonl").write_text(json.dumps([["a", [0.0]], ["b", [1.0]]]) + "\n")
    await follower.start(step=1)
    assert await follower.step() is None
    for key, reward in (("c", 5), ("d", 6)):
        one_reply(rig, key)
        rate(rig, key, reward, group_id="g")
    rows = await follower.step()
    assert {row.session_id: row.advantage for row in rows} == {"c": 2, "d": 3}
    assert sum(row.weight * row.trained_tokens for row in rows) == pytest.approx(1)


@pytest.mark.real
@pytest.mark.parametrize("method", ["refresh", "load"])
async def test_a_take_that_is_cancelled_while_it_reads_loses_nothing(rig, monkeypatch, method):
    follower = await Follower(rig).start()
    rate(rig, one_reply(rig, "a"), 1)
    has_read, may_return = threading.Event(), threading.Event()
    read = getattr(Index, method)

    def held(*arguments):
        found = list(read(*arguments))
        has_read.set()
        may_return.wait(60)
        return found

    monkeypatch.setattr(Index, method, held)
    taking = asyncio.create_task(follower.step())
    await asyncio.to_thread(has_read.wait, 60)
    taking.cancel()
    await asyncio.wait([taking])
    may_return.set()
    assert follower.source.lessons == []
    await follower.step()
    assert follower.source.lessons == [Lesson(session_digest("a"), 0, (1,))]


async def test_inexact_replies_take_no_step_and_are_reported_once(rig):
    rate(rig, one_reply(rig, "greedy", temperature=0), 1)
    follower = await Follower(rig).start()
    assert """--sampling-overrides '{"temperature": 1}'""" in follower.said[-1]
    for key in ("a", "b"):
        rate(rig, one_reply(rig, key, presence_penalty=1), 1)
        assert await follower.step() is None
    _, _, advice = follower.said
    assert "sampled with presence_penalty" in advice and "--keep-inexact" in advice
    assert follower.source.lessons == []


def test_the_advice_for_a_cut_off_names_every_cure():
    advice = recorded._inexact_advice(["top_p"])
    for cure in ("SGLang 1.0.1 or later", """--sampling-overrides '{"top_p": 1}'""", "--keep-inexact"):
        assert cure in advice


async def rating_itself(task, config):
    async with rolltap.GatewayClient(task["url"]) as gateway, httpx.AsyncClient() as http:
        for text in ("One.", "Two."):
            reply = await http.post(f"{config.base_url}/chat/completions", json={"messages": [user(text)]})
        await gateway.reward_session(reply.json()["id"], 1)
    return {"reward": 0}


@pytest.mark.real
async def test_a_trainer_with_one_reward_for_a_rollout_refuses_ratings(rig):
    rig.say("A.", "B.")
    config = DriverConfig().update(agent=f"{__name__}:rating_itself", gateway=rig.url)
    task = task_of({"url": rig.url}, None, None)
    with (
        closing(Shim(config, models.SMOLLM2, "unused", str)) as shim,
        pytest.raises(SetupError, match="no ratings of single replies"),
    ):
        await shim.run_rollout(task, "g", 0, training=True, step=0, sampling={})
