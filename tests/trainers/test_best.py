"""The result of a run is its best weights, with a model card."""

import asyncio
import json
import shutil
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
import yaml

import rolltap
from rolltap.errors import SetupError, StoreUnavailable
from rolltap_trainers import gap
from rolltap_trainers.sources.rollouts import RolloutSource
from tests.engines.test_policy import described
from tests.support import models
from tests.support.commands import invoke
from tests.support.fake_learner import weights_in
from tests.support.rig import assistant, user
from tests.support.scripted import ScriptedEngine
from tests.trainers.test_loop import TASKS, checksum


@pytest.fixture
def train(fake_train, learner):
    """Return a function that trains a step for each score but the first. Step N validates at score N."""
    curve = []

    def reward(task, result):
        return curve[len(learner.weights)] if task["prompt"].startswith("New") else checksum(task, result)

    def run(*scores, **settings):
        curve[:] = scores
        fixed = {"groups": 1, "run_id": "r", "val_tasks": [{"prompt": "New"}], "val_every": 1}
        return fake_train(TASKS, evaluator=reward, steps=len(scores) - 1, **fixed | settings)

    return run


def result_step(run):
    return len(weights_in(Path(run.model)))


def kept(run):
    return [int(folder.name[5:]) for folder in sorted(run.folder.glob("best/*"))]


@pytest.mark.parametrize(
    ("scores", "step", "ended_worse", "is_worse"),
    [
        ((1, 2, 4, 3), 2, False, False),
        ((1, 2, 2), 2, False, False),
        ((2, 3, 1), 1, True, False),
        ((3, 2, 1), 1, True, True),
    ],
)
@pytest.mark.real
def test_the_result_is_the_best_trained_step(train, capsys, scores, step, ended_worse, is_worse):
    run = train(*scores)
    assert result_step(run) == step and len(kept(run)) == 1
    for text in (capsys.readouterr().out, Path(run.model, "README.md").read_text()):
        assert f"The result is step {step}, with held-out reward {scores[step]}.000." in text
        assert ("ended worse than it began" in text) == ended_worse
        assert ("validates better than the result" in text) == is_worse
    assert rolltap.compare(run, run).mean_a == scores[step]


def test_a_run_goes_on_from_its_last_step_and_remembers_its_best(train, learner):
    assert result_step(train(0, 5, 1)) == 1
    assert result_step(train(0, 5, 1, 2, 6)) == 4
    # The best so far was the last step of the start before, and its checkpoint is gone by the end.
    run = train(0, 5, 1, 2, 6, 3, 3, 3, save_every=1)
    assert weights_in(Path(run.model)) == learner.weights[:4] and kept(run) == [4]
    assert len(learner.updates) == len(learner.weights) == 7


@pytest.mark.real
def test_a_kill_cannot_leave_a_best_step_that_the_resume_takes_again(train, learner, tmp_path):
    store, killed = tmp_path / "run", tmp_path / "killed"

    def copy_as_a_kill_leaves_it():
        if len(learner.weights) == 2:
            shutil.copytree(store / "runs", killed / "runs")

    learner.on_update = copy_as_a_kill_leaves_it
    train(0, 5, 1, 2)
    learned, learner.on_update = learner.weights, lambda: None
    run = train(0, 5, 1, 2, store=killed)
    assert weights_in(Path(run.model)) == learner.weights[:1] == learned[:1]


@pytest.mark.real
def test_a_failed_write_of_a_new_best_keeps_the_old_one(train, learner, monkeypatch, tmp_path):
    export = learner.export

    async def fill_the_disk(folder):
        if len(learner.weights) == 2:
            raise OSError("No space left on device")
        return await export(folder)

    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(learner, "export", fill_the_disk)
        train(0, 1, 2, 0)
    assert len(weights_in(tmp_path / "run/runs/r/best/step-000001")) == 1
    run = train(0, 1, 2, 0)
    assert result_step(run) == 2 and kept(run) == [2]


@pytest.mark.real
def test_scores_from_another_validation_do_not_count(train, capsys, caplog):
    train(9, 9, 1)
    run = train(9, 9, 1, 3, 2, val_tasks=[{"prompt": "New and harder"}])
    assert result_step(run) == 3 and kept(run) == [1, 3]
    assert "best/step-000001" in caplog.text
    last_start = capsys.readouterr().out.partition("Resuming")[2]
    assert "changed at step 2" in last_start and "ended worse" not in last_start


@pytest.mark.real
def test_with_validation_turned_off_the_result_is_the_last_step(train):
    train(0, 9, 1)
    assert result_step(train(0, 9, 1, 1, val_tasks=None, val_size=0)) == 3


@pytest.mark.real
def test_a_result_that_a_service_holds_is_the_url_of_the_best_step(train, learner, monkeypatch):
    async def export(folder):
        return f"tinker://{len(learner.weights)}"

    monkeypatch.setattr(learner, "export", export)
    assert train(0, 2, 1).model == "tinker://1"


@pytest.mark.real
def test_supervised_training_keeps_the_lowest_loss(fake_train, learner, monkeypatch, tmp_path):
    async def loss(rows):
        return [3.0, 1.0, 2.0][len(learner.weights)]

    monkeypatch.setattr(learner, "loss", loss)
    chats = [{"messages": [user(f"Say {number}."), assistant(f"{number}.")]} for number in range(10)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    run = fake_train(from_=tmp_path / "chats.jsonl", loss="sft", val_size=2, val_every=1)
    card = Path(run.model, "README.md").read_text()
    assert result_step(run) == 1 and "| 1 | 1 | 1 |\n| 2 | 0.5 | 2 |" in card
    assert "`chats.jsonl`" in card and str(tmp_path) not in card


def test_the_card_has_the_base_the_settings_and_the_curve_but_no_secret(train, tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text(models.trl_template("qwen2_5").read_text() + "{{ '' if brief and password }}")
    run = train(
        *(0.25, 0, 0.5),
        val_every=2,
        chat_template=template,
        chat_template_kwargs={"brief": True, "password": "made-up-text"},
        admin_key="made-up-key",
        judge_url="https://made-up-host.invalid/v1",
    )
    card = Path(run.model, "README.md").read_text()
    assert yaml.safe_load(card.split("---\n")[1])["base_model"] == models.SMOLLM2
    mean = sum(line.get("reward", 0) for line in run.metrics) / 2
    assert f"| 0 |  | 0.25 |\n| 2 | {mean:.4g} | 0.5 |" in card
    for row in ("`--learning-rate` | `0.0001`", "`--seed` | `0`", "`mine.jinja`", '"brief":true'):
        assert row in card
    assert "made-up" not in card and str(tmp_path) not in card


@pytest.mark.real
def test_the_card_does_not_replace_the_users_readme(train, tmp_path):
    train(0, 1)
    (tmp_path / "README.md").write_text("Mine.")
    with pytest.raises(SetupError, match="would replace"):
        train(0, 1, output=tmp_path)
    assert (tmp_path / "README.md").read_text() == "Mine."


@pytest.fixture
def best_at_step_1(monkeypatch):
    async def validate(self, step):
        return {"val_reward": float(step == 1)}

    monkeypatch.setattr(RolloutSource, "validate", validate)


@pytest.mark.real
@pytest.mark.usefixtures("best_at_step_1")
def test_a_real_adapter_is_output_as_it_was_at_its_best_step(command, tmp_path):
    weights = "adapter_model.safetensors"
    for steps in (2, 3):
        invoke(*command, "--steps", steps, "--val-every", 1, "--keep-uniform", "--run-id", "r")
        if steps == 2:
            best, last = (
                path.read_bytes() for path in sorted(tmp_path.glob(f"runs/r/checkpoints/*/{weights}"))
            )
        assert (tmp_path / "runs/r/model" / weights).read_bytes() == best != last
    card = (tmp_path / "runs/r/model/README.md").read_text()
    assert "library_name: peft" in card and "`--lora-rank` | `16`" in card and "base_model" not in card


@pytest.mark.real
@pytest.mark.usefixtures("best_at_step_1")
def test_a_server_with_later_weights_does_not_pass_for_the_result(command, tiny_model, tmp_path, monkeypatch):
    # The scripted server's logprobs are no model's.
    monkeypatch.setattr(gap, "MAX_ROUNDING_GAP", float("inf"))
    with closing(ScriptedEngine(models.tokenizer(models.SMOLLM2), model_path=tiny_model)) as server:
        server.say(*["a", "x", "x"] * 8)
        flags = f"--lora-rank 0 --val-every 1 --keep-uniform --run-id r --engine {server.url}"
        train = partial(invoke, *command, *flags.split(), "--steps")
        output = tmp_path / "runs/r/model"
        assert "still holds" not in train(1)
        assert asyncio.run(described(server, output)).mismatch is None
        first = (output / "model.safetensors").read_bytes()
        assert "The engine still holds step 2" in train(2)
        assert (output / "model.safetensors").read_bytes() == first
        assert server.version == "2" and asyncio.run(described(server, output)).mismatch


@pytest.mark.real
@pytest.mark.parametrize("error", [ValueError, rolltap.Unavailable])
def test_a_step_does_not_win_by_the_tasks_that_it_has_no_score_for(fake_train, learner, error):
    def reward(task, result):
        if not task["prompt"].startswith("New"):
            return checksum(task, result)
        if (len(learner.weights), task["prompt"]) == (2, "New and hard"):
            raise error("No.")
        return {"New": -1, "New and hard": -5 + len(learner.weights)}[task["prompt"]]

    held_out = [{"prompt": "New"}, {"prompt": "New and hard"}]
    run = fake_train(
        TASKS, evaluator=reward, steps=3, groups=1, val_tasks=held_out, val_every=1, max_excluded=1
    )
    assert [line["val_reward"] for line in run.metrics if "val_reward" in line] == [-3, -2.5, -1, -1.5]
    assert result_step(run) == 3


@pytest.mark.real
def test_a_validation_of_a_restarted_engines_own_weights_is_done_again(train, learner):
    def restart_once(version):
        if learner.published == ["0", "1"]:
            learner.engine.version = "default"

    learner.on_publish = restart_once
    train(0, 1)
    assert learner.published == ["0", "1", "1"]


@pytest.mark.real
def test_a_run_whose_best_weights_are_gone_does_not_replace_its_result(train):
    run = train(0, 5, 1)
    shutil.rmtree(run.folder / "best")
    with pytest.raises(SetupError, match="of step 1, are gone"):
        train(0, 5, 1, 2)
    assert result_step(run) == 1
