"""Tests training on several task sets, with a fake learner."""

import json
from collections import Counter

import pytest

import rolltap
from rolltap.errors import SetupError
from tests.support import models
from tests.support.commands import invoke

pytestmark = pytest.mark.real


def is_easy(task, result):
    return task["prompt"].startswith("easy")


@pytest.fixture
def train(learner, tmp_path, monkeypatch):
    """Return a function that runs the command, and returns its run."""
    monkeypatch.chdir(tmp_path)
    for name, count in (("easy", 6), ("hard", 40), ("other", 2)):
        rows = [json.dumps({"id": number, "prompt": f"{name} {number}"}) for number in range(count)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    flags = (
        f"--model {models.SMOLLM2} --evaluator {__name__}:is_easy --groups 4 --group-size 2 --keep-uniform"
    )

    def train(arguments, run_id="r"):
        invoke("train", *arguments.split(), *flags.split(), "--run-id", run_id)
        return rolltap.Run(tmp_path / "rolltap-store", run_id)

    return train


def drawn(run, split="train"):
    rows = rolltap.read(run.store, run_id=run.id).to_pylist()
    return sorted({(row["step"], row["task_id"]) for row in rows if row["split"] == split})


def test_sets_are_drawn_and_scored_by_their_weights_and_resume_exactly(train):
    whole = train("easy.jsonl=3 hard.jsonl --val-size 2 --steps 3", "whole")
    assert Counter(task_id.split("/")[0] for _, task_id in drawn(whole)) == {"easy": 9, "hard": 3}
    assert {name for _, name in drawn(whole)}.isdisjoint(name for _, name in drawn(whole, "validation"))
    metrics = {name: value for line in whole.metrics for name, value in line.items()}
    for name in ("reward", "val_reward"):
        assert [metrics[name], metrics[f"{name}/easy"], metrics[f"{name}/hard"]] == pytest.approx(
            [0.75, 1, 0]
        )

    train("easy.jsonl=3 hard.jsonl --val-size 2 --steps 1")
    with pytest.raises(SetupError, match="differs in the sets' weights"):
        train("easy.jsonl=2 hard.jsonl --val-size 2 --steps 3")
    resumed = train("easy.jsonl=3 hard.jsonl --val-size 2 --steps 3")
    assert drawn(resumed) == drawn(whole)
    assert rolltap.compare(whole, resumed).mean_b == pytest.approx(0.75)


def test_one_set_is_validated_on_several(train):
    run = train("hard.jsonl --val-tasks easy.jsonl --val-tasks other.jsonl=4 --steps 1")
    assert all(task_id.isdigit() for _, task_id in drawn(run))
    last = [line for line in run.metrics if "val_reward" in line][-1]
    assert [last["val_reward"], last["val_reward/easy"], last["val_reward/other"]] == pytest.approx(
        [0.2, 1, 0]
    )
    assert rolltap.compare(run, run).mean_a == pytest.approx(0.2)
