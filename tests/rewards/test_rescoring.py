"""Tests what `rolltap score` writes for failures, and that a broken evaluator changes nothing."""

import json
import shutil
from pathlib import Path

import pytest

import rolltap
from rolltap.errors import RolltapError
from tests.support import trainees
from tests.support.commands import invoke
from tests.support.provider import provider
from tests.support.rig import user


async def paying(task, config):
    amount = float((await trainees.ask(config, [user("How much?")]))["content"])
    return {"answer": amount, "reward": -amount}


@pytest.fixture(scope="module")
def _original(tmp_path_factory):
    """Make two runs. In each, the first rollout crashes, and the others get -1 and -2."""
    store = tmp_path_factory.mktemp("scored") / "store"
    replies = ["a lot", "1", "2"] * 2
    with provider(lambda body: replies.pop(0)) as served:
        settings = {"model": "policy", "base_url": served.url, "agent": paying, "store": store}
        for run_id, penalty in (("plain", None), ("strict", -9)):
            rolltap.evaluate(
                [{"id": "a"}], run_id=run_id, failure_reward=penalty, attempts=3, concurrency=1, **settings
            )
    return store


@pytest.fixture
def store(_original, tmp_path):
    return shutil.copytree(_original, tmp_path / "store")


def score(store, name, *flags):
    invoke(
        "score", store, "--all", "--evaluator", f"{__name__}:{name}" if name in globals() else name, *flags
    )
    return rolltap.read(store)["reward"].to_pylist()


def contents(store):
    return {path: path.is_file() and path.read_bytes() for path in store.rglob("*")}


def tripled(task, result):
    return -3 * result["answer"]


def misspelt(task, result):
    return result["anwser"]


def too_many_turns(task, result):
    return {"turn_rewards": [1, 1]}


def down(task, result):
    raise rolltap.Unavailable("The price list is down.")


@rolltap.evaluator(group=True)
def misspelt_by_group(task, results):
    return [result["anwser"] for result in results]


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("misspelt", "the set-up is at fault.*KeyError"),
        ("misspelt_by_group", "the set-up is at fault.*KeyError"),
        ("too_many_turns", "the set-up is at fault.*has 2 entries"),
        ("down", "4 rollouts could not be scored"),
        ("math", "the math grader cannot check this task"),
    ],
)
def test_an_evaluator_that_never_works_changes_nothing(store, name, reason):
    before = contents(store)
    with pytest.raises(RolltapError, match=reason):
        score(store, name)
    assert contents(store) == before


def test_each_run_keeps_its_own_failure_reward_unless_the_flag_is_given(store):
    assert score(store, "tripled") == [-6, -3, -6, -9, -3, -6]
    assert score(store, "tripled", "--failure-reward", 0) == [0, -3, -6, 0, -3, -6]


def down_for_two(task, result):
    return down(task, result) if result["answer"] == 2 else 1


def test_a_failure_stays_below_a_reward_that_an_outage_left_in_place(store):
    with pytest.raises(RolltapError, match="2 rollouts could not be scored"):
        score(store, "down_for_two")
    assert rolltap.read(store)["reward"].to_pylist() == [-2, 1, -2, -9, 1, -2]


def tokens(completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]


def test_a_reward_function_scores_a_store_of_the_first_release(tmp_path):
    store = shutil.copytree(Path(__file__).parents[1] / "stores/v1/store", tmp_path / "store")
    output = invoke("score", store, "--all", "--evaluator", f"{__name__}:tokens")
    rows = [row for row in rolltap.read(store).to_pylist() if row["label"] == "main"]
    assert rows and "broke" not in output
    assert [row["reward"] for row in rows] == [sum(row["loss_mask"]) for row in rows]


async def noting(task, config):
    note = (await trainees.ask(config, [user("Note?")]))["content"]
    return {
        "state": {"large": "a" * 2**21, "big": "a" * 2**24, "nan": float("nan"), "half": "\ud800"}.get(
            note, note
        )
    }


def has_state(task, result):
    return float("state" in result)


def has_state_twice(task, result):
    return 2 * has_state(task, result)


def evaluate(store, replies, tasks, **settings):
    with provider(lambda body: replies.pop(0)) as served:
        return rolltap.evaluate(tasks, model="m", base_url=served.url, store=store, concurrency=1, **settings)


@pytest.mark.real
def test_a_result_that_could_not_be_kept_is_not_replaced_by_the_last_reply(tmp_path):
    replies = ["large", "big", "nan", "half"]
    evaluate(tmp_path, replies, [{"id": "a"}], attempts=4, agent=noting, evaluator=has_state)
    output = invoke("score", tmp_path, "--evaluator", f"{__name__}:has_state_twice")
    assert "Its result was not kept" in " ".join(output.split())
    assert rolltap.read(tmp_path).sort_by("attempt")["reward"].to_pylist() == [2, 0, 0, 0]


@pytest.mark.real
def test_the_mean_counts_sets_by_their_weights(tmp_path):
    task = {"prompt": "Pet?", "answer": "cat"}
    sets = [([task], 3), ([task | {"answer": "dog"}, task | {"answer": "fish"}], 1)]
    assert evaluate(tmp_path, ["cat"] * 3, sets).mean_reward == 0.75
    output = invoke("score", tmp_path, "--evaluator", "fitting")
    assert "Scored 3 rollouts: mean reward 0.750, with the sets weighted, and 0 changed." in output


@pytest.mark.real
def test_fitting_refuses_a_task_that_only_its_agent_rewarded(tmp_path):
    evaluate(tmp_path, ["1", "2"], [{"id": "a", "answer": 1}, {"id": "b", "answer": [2]}], agent=paying)
    before = contents(tmp_path)
    with pytest.raises(RolltapError, match="no grader fits this task"):
        score(tmp_path, "fitting")
    assert contents(tmp_path) == before


async def parsing(task, config):
    reply = (await trainees.ask(config, [user("Go.")]))["content"]
    return json.loads(reply) if reply.startswith("{") else {"reward": 0.5}


@pytest.mark.real
def test_fitting_takes_no_environments_reward_that_the_model_wrote(tmp_path):
    tasks = [{"id": "a", "openenv": "http://127.0.0.1:9"}]
    evaluate(tmp_path, ["Left.", '{"reward": 9}'], tasks, attempts=2, agent=parsing, evaluator="fitting")
    assert rolltap.read(tmp_path).sort_by("attempt")["reward"].to_pylist() == [0.5, 0]
    assert sorted(score(tmp_path, "fitting")) == [0, 0.5]
    assert sorted(score(tmp_path, "fitting", "--evaluator", f"{__name__}:nothing_by_group")) == [0, 0.5]


@rolltap.evaluator(group=True)
def nothing_by_group(task, results):
    return [0] * len(results)
