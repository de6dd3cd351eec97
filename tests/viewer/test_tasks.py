"""The figures on the pages of a run's tasks, and of one task."""

import pytest

from rolltap.store.runs import Run
from rolltap.viewer import details, overview, tasks
from rolltap.viewer.inventory import Inventory
from tests.support import stores
from tests.viewer.support import converse, finish

pytestmark = pytest.mark.real

produce = stores.produce


@pytest.fixture
def known(produce, tmp_path):
    """A store with an evaluation and a later training run. None stands for a rollout with no reward."""
    producer = produce(tmp_path)
    runs = {
        "eval": {"code/0": {None: [0.75, 0, 0.5]}, "code/1": {None: [0.5]}},
        "train": {
            "a/easy": {0: [1, 1], 5: [1, None]},
            "a/b/learned": {0: [None], 2: [0, 0], 10: [0, 1], 11: [None]},
            "a/b/hard": {3: [0, 0.5]},
            "a/lost": {1: [None, None]},
        },
    }
    for run, by_task in runs.items():
        for task, by_step in by_task.items():
            for step, rewards in by_step.items():
                for attempt, reward in enumerate(rewards):
                    name = f"{task.rpartition('/')[2]}-{step}-{attempt}"
                    spec = {"run_id": run, "task_id": task, "step": step, "attempt": attempt}
                    finish(producer, converse(producer, name, **spec), reward=reward)
    Run(tmp_path, "train").write_config("mix", [], {"a/b": 1, "a": 2})
    Run(tmp_path, "eval").write_files({"config.json": '{"pass_threshold": 0.5}'})
    inventory = Inventory(str(tmp_path), tmp_path)
    inventory.refresh()
    return inventory


def listed(known, *columns, **query):
    return [
        tuple(task[name] for name in columns)
        for task in tasks.tasks(known, tasks.TaskQuery(**query))["tasks"]
    ]


def sides(known, run_id, task_id, **more):
    page = tasks.task(known, tasks.TaskName(run_id, task_id, **more))
    return [side["rollout"]["session_id"] for side in page["sides"]]


def test_tasks_are_sorted_into_kinds_and_sets_by_their_scored_rollouts(known):
    assert listed(
        known, "task_id", "set", "kind", "solved", "scored", "reward", "first", "last", "change"
    ) == [
        ("a/easy", "a", "always", 3, 3, 1, 1, 1, 0),
        ("a/b/hard", "a/b", "never", 0, 2, 0.25, 0.25, 0.25, None),
        ("a/b/learned", "a/b", "mixed", 1, 4, 0.25, 0, 0.5, 0.5),
        ("a/lost", "a", "unscored", 0, 0, None, None, None, None),
    ]
    assert tasks.tasks(known, tasks.TaskQuery(kind="never"))["sets"] == [
        {"split": "train", "set": "a", "always": 1, "mixed": 0, "never": 0, "unscored": 1},
        {"split": "train", "set": "a/b", "always": 0, "mixed": 1, "never": 1, "unscored": 0},
    ]
    assert listed(known, "prompt", set="a/b", kind="never") == [("Question 0 of hard-3-0?",)]
    assert listed(known, "kind", "set", run_id="eval") == [("always", None), ("mixed", None)]
    assert listed(known, "kind", run_id="eval", pass_reward=1) == [("never",), ("never",)]
    assert listed(known, "kind", run_id="..") == []


def test_a_task_shows_its_first_and_last_scored_steps_or_else_its_worst_and_best(known):
    assert sides(known, "train", "a/b/learned") == ["learned-2-0", "learned-10-0"]
    assert sides(known, "train", "a/easy", page=2) == ["easy-0-1", "easy-5-0"]
    assert sides(known, "train", "a/lost") == ["lost-1-0", "lost-1-1"]
    assert sides(known, "eval", "code/0") == ["0-None-1", "0-None-0"]
    assert sides(known, "eval", "code/1") == ["1-None-0"]
    with pytest.raises(details.NotInStore, match="at step 7"):
        sides(known, "train", "a/easy", late=7)
    with pytest.raises(details.NotInStore, match="no task 'a/easy' in that run"):
        sides(known, "eval", "a/easy")


def test_a_step_that_drew_nothing_from_a_set_has_no_reward_for_it(known, tmp_path):
    lines = [{"step": 0, "rows": 1, "reward/a": 0.5}, {"step": 1, "rows": 1}]
    Run(tmp_path, "train").metrics_log().replace(lines)
    metrics = {
        metric["name"]: metric["series"] for metric in overview.overview(known, overview.Scope())["metrics"]
    }
    assert metrics["reward/a"][0]["points"] == [(0, 0.5)]


def test_an_empty_store_has_no_tasks(tmp_path):
    assert listed(Inventory(str(tmp_path), tmp_path), "kind") == []
