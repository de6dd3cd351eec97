"""`rolltap train` with the local backend, on a tiny random model."""

import asyncio
import json
import os
import signal
import subprocess
from collections import Counter

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

import rolltap
from rolltap.engines.embedded.engine import EmbeddedEngine
from rolltap.errors import SetupError
from rolltap.tasks.loading import training_tasks
from rolltap.viewer.inventory import Inventory
from rolltap.viewer.overview import Scope, overview
from rolltap_trainers import select
from rolltap_trainers.local.logprobs import MicroBatch, logprobs, micro_batches
from tests.support import models, trainees
from tests.support.commands import invoke, metrics_in
from tests.support.processes import ROLLTAP, ROOT, run_cli, running
from tests.support.rig import user, wait_until
from tests.support.tables import row, table

pytestmark = pytest.mark.real


@pytest.mark.parametrize(
    ("flags", "loader"),
    [("--gradient-checkpointing", AutoPeftModelForCausalLM), ("--lora-rank 0", AutoModelForCausalLM)],
    ids=["lora", "full"],
)
def test_each_step_samples_from_new_weights_and_the_result_is_the_last(
    command, tmp_path, tiny_model, flags, loader
):
    flags += " --steps 2 --kl 0.1 --temperature 0.7 --micro-batch-tokens 150 --tensorboard"
    assert "logprob gap" in invoke(*command, "--output", tmp_path / "out", *flags.split())

    before, *steps, after = metrics_in(tmp_path)
    assert [(line["step"], line["val_scored"]) for line in (before, after)] == [(0, 2), (2, 2)]
    assert all(step["rows"] == 6 and step["logprob_gap_max"] < 1e-3 for step in steps)
    assert steps[0]["kl"] < 1e-6 < steps[1]["kl"]
    [events] = tmp_path.glob("runs/*/tensorboard")
    logged = EventAccumulator(str(events)).Reload().Scalars("reward")
    assert [event.value for event in logged] == pytest.approx([step["reward"] for step in steps])

    rows = rolltap.read(tmp_path).to_pylist()
    assert all({span["version"] for span in one["versions"]} == {str(one["step"])} for one in rows)
    for step in steps:
        own = [one["reward"] for one in rows if (one["step"], one["split"]) == (step["step"], "train")]
        assert np.mean(own) == pytest.approx(step["reward"])
    held_out, trained = (
        {one["task_id"] for one in rows if one["split"] == name} for name in ("validation", "train")
    )
    assert not held_out & trained
    last = next(one for one in rows if one["step"] == 2)
    assert models.forward_gap(loader.from_pretrained(tmp_path / "out"), last) < 1e-3
    assert models.forward_gap(models.causal_lm(tiny_model), last) > 1e-2


def test_an_update_favours_the_better_rollouts(command, tmp_path, tiny_model):
    invoke(*command, "--steps", 1, "--val-size", 0, "--learning-rate", 1e-4, "--output", tmp_path / "out")
    batch = MicroBatch.of(select(rolltap.read(tmp_path)).rows, torch.device("cpu"))
    models_by_age = (models.causal_lm(tiny_model), AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"))
    with torch.no_grad():
        before, after = (logprobs(model, batch, 1) for model in models_by_age)
    assert ((after - before) * batch.advantages * batch.weights).sum() > 1e-4


def test_a_killed_run_resumes_from_its_checkpoint(command, tmp_path):
    command += ["--save-every", 1, "--val-size", 0]
    with running([*ROLLTAP, *command, "--steps", 1000], cwd=ROOT, stdout=subprocess.DEVNULL) as process:
        wait_until(
            lambda: list(tmp_path.glob("runs/*/checkpoints/step-000002")) or process.poll(), seconds=180
        )
    checkpoint = max(tmp_path.glob("runs/*/checkpoints/step-*"))
    done, saved = int(checkpoint.name[5:]), torch.load(checkpoint / "state.pt")["weights"]

    assert f"at step {done}" in invoke(*command, "--steps", done + 1)
    assert [line["step"] for line in metrics_in(tmp_path)] == list(range(done + 1))
    state = torch.load(max(tmp_path.glob("runs/*/checkpoints/step-*")) / "state.pt")
    assert state["optimizer"]["state"][0]["step"] == done + 1
    # One step of Adam moves a weight by about the learning rate, and a fresh LoRA would be further away.
    assert 0 < max((state["weights"][name] - saved[name]).abs().max().item() for name in saved) < 0.015


def test_a_run_in_which_nothing_is_trained_stops_early_with_the_reason(command, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "disabled")
    # The rewards are random, and a group whose rewards happen to be equal would be dropped for that instead.
    flags = "--steps 500 --val-size 0 --max-length 5 --keep-uniform --wandb-project test --save-every 1"
    with pytest.raises(SetupError, match=r"Nothing was trained in 10 steps.*too_long \(60\)"):
        invoke(*command, *flags.split())
    assert {(line["skipped"], line["dropped/too_long"]) for line in metrics_in(tmp_path)} == {
        ("too_long (6)", 6)
    }
    assert not list(tmp_path.glob("runs/*/checkpoints"))


def elsewhere(task, config):
    return 1.0


def test_an_agent_that_uses_another_model_fails_before_any_figure(command, tmp_path):
    with pytest.raises(SetupError, match="client of its own"):
        invoke(*command, "--agent", f"{__name__}:elsewhere")
    assert metrics_in(tmp_path) == []


_calls = Counter()


async def interrupting(task, config):
    """Ctrl-C comes in the middle of the third step, once."""
    reward = await trainees.two_turns(task, config)
    _calls["made"] += 1
    if _calls["made"] == 16:
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()
    return reward + _calls["made"] % 2


def test_ctrl_c_saves_and_the_runs_id_selects_the_rows_that_trained_it(command, tmp_path):
    command += ["--agent", f"{__name__}:interrupting", "--steps", 4, "--val-size", 0, "--concurrency", 1]
    assert "Saved at step 2" in invoke(*command, exit_code=130)
    [run] = (tmp_path / "runs").iterdir()
    with pytest.raises(
        SetupError, match=r"differs in --max-tokens, --history|differs in --history, --max-tokens"
    ):
        invoke(*command, "--run-id", run.name, "--max-tokens", 9, "--history", "template")
    assert f"Resuming {run.name} at step 2" in invoke(*command)

    rows = rolltap.read(tmp_path, run_id=run.name).to_pylist()
    assert Counter(one["step"] for one in rows) == dict.fromkeys(range(4), 6)
    assert rolltap.read(tmp_path).num_rows == 24 + 4
    for line in metrics_in(tmp_path):
        assert np.mean([one["reward"] for one in rows if one["step"] == line["step"]]) == pytest.approx(
            line["reward"]
        )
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
        ("--dry-run", "local cannot honour --dry-run"),
        ("--backend tinker --kl 0.1", "tinker cannot honour --kl"),
        ("--backend tinker --lora-rank 0", "only LoRA"),
        ("--backend tinker --tinker-url http://127.0.0.1:9", "Cannot reach Tinker"),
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
        ("--engine sglang --engine http://127.0.0.1:9", "no other --engine"),
        ("--engine http://127.0.0.1:9 --engine-type vllm --lora-rank 0", "adapters only"),
        ("--engine http://127.0.0.1:9 --engine-type vllm --temperature 0.5", "before temperature"),
        ("--estimator best", "no estimator"),
        ("--group-size 1", "--group-size 2 or more"),
        ("--groups 19", "there are 18"),
        ("--val-size 20", "Every task is held out"),
        ("--output tests", "is not empty"),
    ],
)
def test_what_cannot_be_honoured_is_refused(command, flags, message, monkeypatch):
    monkeypatch.chdir(ROOT)
    with pytest.raises(SetupError, match=message):
        invoke(*command, *flags.split())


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


def test_a_new_project_trains_with_no_arguments(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke("init", "mine")
    monkeypatch.chdir("mine")
    flags = ["--model", tiny_model, "--max-tokens", 2, "--steps", 1, "--keep-uniform"]
    done = run_cli("train", *flags)
    assert done.returncode == 0, done.stderr
    assert metrics_in(tmp_path / "mine/rolltap-store")[1]["rows"] == 8


def test_a_benchmark_trains_with_the_built_in_agent(tiny_model, tmp_path):
    flags = "--steps 1 --groups 1 --group-size 2 --max-tokens 2 --limit 3 --val-size 1".split()
    with pytest.raises(SetupError, match="rewards were equal"):
        invoke("train", "gym/gcd", "--model", tiny_model, "--store", tmp_path, *flags)
    rows = rolltap.read(tmp_path).to_pylist()
    assert {(one["split"], one["task_id"].split("-")[1], one["reward"]) for one in rows} == {
        ("train", "train", 0),
        ("validation", "test", 0),
    }


def test_no_copy_of_a_held_out_task_is_trained_on(tmp_path):
    lines = [json.dumps({"id": number, "prompt": f"Task {number % 10}"}) for number in range(30)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(lines))
    trained, held = training_tasks(str(tmp_path / "tasks.jsonl"), None, 2, None, 0)
    assert (len(trained.tasks), len(held.tasks)) == (24, 2)
    assert not {task.fields["prompt"] for task in trained.tasks} & {
        task.fields["prompt"] for task in held.tasks
    }


def test_micro_batches_keep_to_their_size_and_cut_nothing():
    rows = select(table(*(row(str(n), n, prompt=n) for n in (30, 8, 7, 3, 2)))).rows
    assert [tuple(MicroBatch.of(part, "cpu").ids.shape) for part in micro_batches(rows, 20)] == [
        (1, 32),
        (2, 10),
        (2, 5),
    ]


async def test_an_update_in_mid_reply_is_resumed_on_the_new_weights(tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    engine, steps = EmbeddedEngine(model, models.tokenizer(tiny_model)), []
    model.register_forward_hook(lambda *_: steps.append(1))
    no_stop = {2: -100}
    async with rolltap.Gateway(tiny_model, engine=engine, store=tmp_path) as gateway:
        session = await gateway.open_session(sampling_overrides={"max_tokens": 200, "logit_bias": no_stop})
        reply = asyncio.create_task(trainees.ask(session, [user("go")]))
        await asyncio.to_thread(wait_until, lambda: len(steps) > 3, every=0.001)
        await engine.update(lambda: model.model.layers[0].self_attn.v_proj.weight.data.mul_(2), "1")
        await reply
        [one] = (await gateway.rows(session.session_id)).to_pylist()
    old, new = one["versions"]
    assert (old["version"], new["version"], new["end"] - old["start"]) == ("0", "1", 200)
    for span, weights in ((old, models.causal_lm(tiny_model)), (new, model)):
        mask = np.isin(np.arange(new["end"]), range(span["start"], span["end"])).tolist()
        assert models.forward_gap(weights, one | {"loss_mask": mask}, logit_bias=no_stop) < 1e-3


def test_the_share_of_turns_with_a_malformed_call_is_reported(command, tmp_path):
    flags = [
        "--agent",
        "tests.support.trainees:botched_call",
        "--chat-template",
        models.trl_template("qwen2_5"),
    ]
    assert "malformed calls 50.0%" in invoke(*command, *flags, "--steps", 1)
    assert metrics_in(tmp_path)[1]["malformed_share"] == 0.5
