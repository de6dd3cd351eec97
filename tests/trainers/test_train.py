"""The `rolltap train` command: what it refuses, what it prints, and when it stops."""

import asyncio
import json
import os
import signal
from collections import Counter

import numpy as np
import pytest

import rolltap
from rolltap.errors import SetupError
from rolltap.tasks.loading import training_tasks
from rolltap.viewer.inventory import Inventory
from rolltap.viewer.overview import Scope, overview
from rolltap_trainers import select
from rolltap_trainers.local.batching import Batching
from rolltap_trainers.local.logprobs import MicroBatch
from tests.support import models, trainees
from tests.support.commands import invoke, metrics_in
from tests.support.processes import ROOT
from tests.support.rig import wait_until
from tests.support.tables import row, table


# Importing W&B takes seconds.
@pytest.mark.parametrize("sink", ["", pytest.param("--wandb-project test", marks=pytest.mark.real)])
def test_a_run_in_which_nothing_is_trained_stops_early_with_the_reason(
    command, learner, tmp_path, monkeypatch, sink
):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    # The rewards are random, and a group whose rewards happen to be equal would be dropped for that instead.
    flags = f"--steps 500 --val-size 0 --max-length 5 --keep-uniform --save-every 1 {sink}"
    with pytest.raises(SetupError, match=r"Nothing was trained in 10 steps.*too_long \(60\)"):
        invoke(*command, *flags.split())
    assert {(line["skipped"], line["dropped/too_long"]) for line in metrics_in(tmp_path)} == {
        ("too_long (6)", 6)
    }
    assert not list(tmp_path.glob("runs/*/checkpoints"))


def elsewhere(task, config):
    return {"reward": 1.0}


def test_an_agent_that_uses_another_model_fails_before_any_figure(command, learner, tmp_path):
    with pytest.raises(SetupError, match="client of its own"):
        invoke(*command, "--agent", f"{__name__}:elsewhere")
    assert metrics_in(tmp_path) == []


_calls = Counter()


async def interrupting(task, config):
    """Ctrl-C comes in the middle of the third step, once."""
    result = await trainees.two_turns(task, config)
    _calls["made"] += 1
    if _calls["made"] == 16:
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()
    return {"reward": result["reward"] + _calls["made"] % 2}


def test_ctrl_c_saves_and_the_runs_id_selects_the_rows_that_trained_it(command, learner, tmp_path):
    command += ["--agent", f"{__name__}:interrupting", "--steps", 4, "--val-size", 0, "--concurrency", 1]
    assert "Saved at step 2" in invoke(*command, exit_code=130)
    [run] = (tmp_path / "runs").iterdir()
    with pytest.raises(
        SetupError, match=r"differs in --max-tokens, --history|differs in --history, --max-tokens"
    ):
        invoke(*command, "--run-id", run.name, "--max-tokens", 9, "--history", "template")
    assert f"Resuming {run.name} at step 2" in invoke(*command)

    rows = rolltap.read(tmp_path, run_id=run.name).to_pylist()
    assert Counter(stored["step"] for stored in rows) == dict.fromkeys(range(4), 6)
    assert rolltap.read(tmp_path).num_rows == 24 + 4
    for line in metrics_in(tmp_path):
        rewards = [stored["reward"] for stored in rows if stored["step"] == line["step"]]
        assert np.mean(rewards) == pytest.approx(line["reward"])
    known = Inventory(str(tmp_path), tmp_path)
    wait_until(lambda: known.refresh() or not known.unread)
    [curve] = overview(known, Scope())["reward"]
    assert [point[1] for point in curve["points"]] == pytest.approx(
        [line["reward"] for line in metrics_in(tmp_path)]
    )


def test_a_recipe_with_other_settings_gets_another_folder(command, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(os, "execvp", lambda *_: None)
    for flags in ([], ["--steps", 7], ["--failure-reward", -1], ["--failure-reward", -1]):
        invoke(*command, "--backend", "slime", *flags)
    assert len(list((tmp_path / "runs").iterdir())) == 2 and "differs in --failure-reward" in caplog.text


def test_by_default_a_step_takes_no_more_tasks_than_there_are(tasks, tiny_model):
    flags = ["--model", tiny_model, "--limit", 4, "--val-size", 0, "--backend", "verl", "--dry-run"]
    assert "data.train_batch_size=4" in invoke("train", tasks, *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--backend tinker --dry-run", "tinker cannot honour --dry-run"),
        ("--backend tinker --kl 0.1", "tinker cannot honour --kl"),
        ("--backend tinker --lora-rank 0", "only LoRA"),
        ("--backend tinker --tinker-url DEAD", "Cannot reach Tinker"),
        ("--backend verl --by-label", "verl cannot honour --by-label"),
        ("--backend verl", r"\[verl\]"),
        ("--backend slime --lora-rank 8", "full weights"),
        ("--loss best", "no loss 'best'"),
        ("--loss cispo --clip 0.1", "no lower clip"),
        ("--backend tinker --loss tis", "tinker has no loss 'tis'"),
        ("--backend verl --loss mine.py:loss", "verl has no loss"),
        ("--backend slime --max-staleness 1", "slime cannot honour --max-staleness"),
        ("--backend verl --engine sglang", "engines of its own"),
        ("--backend verl --dry-run --groups 3 --minibatches 2", "must divide"),
        ("--minibatches 3", "at least one group"),
        ("--refill 1 --keep-uniform", "only one"),
        ("--engine sglang --engine DEAD", "no other --engine"),
        ("--engine DEAD --engine-type vllm --lora-rank 0", "adapters only"),
        ("--engine DEAD --engine-type vllm --temperature 0.5", "before temperature"),
        ("--estimator best", "no estimator"),
        ("--group-size 1", "--group-size 2 or more"),
        ("--groups 19", "there are 18"),
        ("--val-size 20", "Every task is held out"),
        ("--output tests", "is not empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused(command, flags, message, monkeypatch, dead_url):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SetupError, match=message):
        invoke(*command, *flags.replace("DEAD", dead_url).split())


@pytest.mark.parametrize(
    ("backend", "shown"), [("verl", "data.train_batch_size=2"), ("slime", "--rollout-batch-size 2")]
)
def test_a_dry_run_prints_the_recipe_and_writes_nothing(command, tmp_path, backend, shown):
    printed = invoke(*command, "--backend", backend, "--dry-run")
    assert (
        shown in printed
        and "# 18 records" in printed
        and "agent: tests.support.trainees:two_turns" in printed
    )
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("flags", "shown"),
    [
        ("verl --loss cispo", ["loss_mode=", "cispo", "clip_ratio_low=1", "clip_ratio_high=4"]),
        ("verl --loss tis", ["bypass_mode=false", "rollout_is=", "token"]),
        (
            "verl --clip-high 0.28 --refill 1 --minibatches 2",
            ["high=0.28", "groups.enable=true", "mini_batch_size=1"],
        ),
        ("slime", ["--use-tis", "--custom-tis-function-path rolltap_trainers.slime.weigh_tokens"]),
        ("slime --loss gspo --clip 0.0003", ["--advantage-estimator gspo", "--eps-clip 0.0003"]),
        (
            "slime --loss tis --refill 1 --minibatches 2",
            ["--use-tis", "keep_group", "--num-steps-per-rollout 2"],
        ),
    ],
)
def test_recipes_get_the_loss(command, flags, shown):
    printed = invoke(*command, "--dry-run", "--backend", *flags.split())
    assert [words for words in shown if words not in printed] == []
    assert "--use-rollout-logprobs" not in printed


def test_a_benchmark_trains_with_the_built_in_agent(tiny_model, learner, tmp_path):
    flags = "--steps 1 --groups 1 --group-size 2 --max-tokens 2 --limit 3 --val-size 1".split()
    with pytest.raises(SetupError, match="rewards were equal"):
        invoke("train", "gym/gcd", "--model", tiny_model, "--store", tmp_path, *flags)
    rows = rolltap.read(tmp_path).to_pylist()
    assert {(stored["split"], stored["task_id"].split("-")[1], stored["reward"]) for stored in rows} == {
        ("train", "train", 0),
        ("validation", "train", 0),
    }


def test_no_copy_of_a_held_out_task_is_trained_on(tmp_path):
    lines = [json.dumps({"id": number, "prompt": f"Task {number % 10}"}) for number in range(30)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(lines))
    trained, held = training_tasks(str(tmp_path / "tasks.jsonl"), None, 2, None, 0)
    assert (len(trained.tasks), len(held.tasks)) == (24, 2)
    assert not {task.fields["prompt"] for task in trained.tasks} & {
        task.fields["prompt"] for task in held.tasks
    }


def test_the_share_of_turns_with_a_malformed_call_is_reported(command, learner, tmp_path):
    flags = [
        "--agent",
        "tests.support.trainees:botched_call",
        "--chat-template",
        models.trl_template("qwen2_5"),
    ]
    assert "malformed calls 50.0%" in invoke(*command, *flags, "--steps", 1)
    assert metrics_in(tmp_path)[1]["malformed_share"] == 0.5


def test_micro_batches_keep_to_their_size_and_cut_nothing():
    rows = select(table(*(row(str(n), n, prompt=n) for n in (30, 8, 7, 3, 2)))).rows
    assert [tuple(MicroBatch.of(part, "cpu").ids.shape) for part in Batching(20).shares(rows)[0]] == [
        (1, 32),
        (2, 10),
        (2, 5),
    ]
