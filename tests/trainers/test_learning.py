"""`rolltap train` with the local backend: what the weights of a tiny random model learn."""

import asyncio
import json
import subprocess
from contextlib import closing

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

import rolltap
from rolltap.engines.embedded import models as loading
from rolltap.engines.embedded.engine import EmbeddedEngine
from rolltap.errors import SetupError
from rolltap_trainers import select
from rolltap_trainers.local.logprobs import MicroBatch, logprobs
from rolltap_trainers.local.train import LocalLearner
from tests.support import models, trainees
from tests.support.commands import invoke, metrics_in
from tests.support.learning import rated_app, trained_text
from tests.support.processes import ROLLTAP, ROOT, run_cli, running
from tests.support.releases import log_of
from tests.support.rig import assistant, user, wait_until
from tests.support.scripted import ScriptedEngine

pytestmark = pytest.mark.real


@pytest.fixture
def updates(monkeypatch):
    """The rows of each step."""
    seen = []
    update = LocalLearner.update

    async def noting(self, minibatches):
        seen.append([row for rows in minibatches for row in rows])
        return await update(self, minibatches)

    monkeypatch.setattr(LocalLearner, "update", noting)
    return seen


@pytest.fixture
def app(tiny_model, tmp_path):
    with rated_app(tiny_model, tmp_path / "app") as call:
        yield call


@pytest.fixture
def train(tiny_model, tmp_path):
    def run(*flags):
        fixed = ["--model", tiny_model, "--store", tmp_path / "run", "--groups", 2, "--group-size", 2]
        return invoke("train", *fixed, *flags)

    return run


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
    assert all({span["version"] for span in row["versions"]} == {str(row["step"])} for row in rows)
    for step in steps:
        rewards = [row["reward"] for row in rows if (row["step"], row["split"]) == (step["step"], "train")]
        assert np.mean(rewards) == pytest.approx(step["reward"])
    held_out, trained = (
        {row["task_id"] for row in rows if row["split"] == name} for name in ("validation", "train")
    )
    assert not held_out & trained
    last = next(row for row in rows if row["step"] == 2)
    assert models.forward_gap(loader.from_pretrained(tmp_path / "out"), last) < 1e-3
    assert models.forward_gap(models.causal_lm(tiny_model), last) > 1e-2


def test_an_update_favours_the_better_rollouts(command, tmp_path, tiny_model):
    torch.manual_seed(123)
    invoke(*command, "--steps", 1, "--val-size", 0, "--learning-rate", 1e-4, "--output", tmp_path / "out")
    assert torch.initial_seed() == 123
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


def test_a_new_project_trains_with_no_arguments(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    invoke("init", "mine")
    monkeypatch.chdir("mine")
    flags = ["--model", tiny_model, "--max-tokens", 2, "--steps", 1, "--keep-uniform"]
    done = run_cli("train", *flags)
    assert done.returncode == 0, done.stderr
    assert metrics_in(tmp_path / "mine/rolltap-store")[1]["rows"] == 8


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
        [row] = (await gateway.rows(session.session_id)).to_pylist()
    old, new = row["versions"]
    assert (old["version"], new["version"], new["end"] - old["start"]) == ("0", "1", 200)
    for span, weights in ((old, models.causal_lm(tiny_model)), (new, model)):
        mask = np.isin(np.arange(new["end"]), range(span["start"], span["end"])).tolist()
        assert models.forward_gap(weights, row | {"loss_mask": mask}, logit_bias=no_stop) < 1e-3


def sampled(store, **filters):
    rows = rolltap.read(store, **filters).to_pylist()
    return {(row["step"], row["task_id"], row["attempt"], row["row"]): row["token_ids"] for row in rows}


def test_a_seeded_agent_learns_and_the_runs_seed_repeats_it(command, tmp_path):
    command += ["--agent", "tests.support.trainees:seeded", "--steps", 2, "--val-size", 0]
    printed = invoke(*command, "--store", tmp_path / "a")
    invoke(*command, "--store", tmp_path / "b")
    invoke(*command, "--store", tmp_path / "c", "--seed", 1, "--limit", 2)
    first = sampled(tmp_path / "a")
    assert len({tuple(ids) for ids in first.values()}) == 24
    assert first == sampled(tmp_path / "b")
    assert not {tuple(ids[-3:]) for ids in first.values()} & {
        tuple(ids[-3:]) for ids in sampled(tmp_path / "c").values()
    }

    for line in metrics_in(tmp_path / "a"):
        assert (line["rows"], line["agent/calls"], line["uniform_share"], line["truncated_share"]) == (
            12,
            2,
            0,
            1,
        )
        assert (line["clip_fraction"], line["staleness"]) == (0, 0) and "agent/note" not in line
        rows = rolltap.read(tmp_path / "a", step=line["step"]).to_pylist()
        assert line["entropy"] == pytest.approx(-sum(sum(row["logprobs"]) for row in rows) / 36)
        assert line["tokens_per_second"] * line["seconds"] == pytest.approx(36)
        parts = sum(line[f"{name}_seconds"] for name in ("sampling", "learning", "sync"))
        assert parts == pytest.approx(line["seconds"])
    assert all(words in printed for words in ("entropy", "truncated 100%", "agent/calls 2", "tokens/s"))


@pytest.mark.parametrize("constraint", trainees.CONSTRAINTS)
def test_a_constrained_agent_learns(command, tasks, tmp_path, constraint):
    tasks.write_text(json.dumps({"prompt": "1 or 2?", "constraint": constraint}))
    flags = "--agent tests.support.trainees:constrained --groups 1 --group-size 16 --steps 4 --max-tokens 1"
    invoke(*command, *flags.split(), "--temperature", 3, "--output", tmp_path / "out")
    first = metrics_in(tmp_path)[0]
    # Against the recorded logprobs, every ratio would be near 0, and so would the gradient.
    assert (first["clip_fraction"], first["logprob_gap"]) == (0, None) and first["gradient_norm"] > 0.1
    prompt = torch.tensor([rolltap.read(tmp_path)["token_ids"][0].as_py()[:-1]])
    trained = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    with torch.no_grad():
        after = trained(prompt).logits[0, -1]
        with trained.disable_adapter():
            before = trained(prompt).logits[0, -1]
    assert (after[33] - after[34]) > (before[33] - before[34]) + 1


async def forced_call(task, config):
    tools = [{"type": "function", "function": {"name": "weigh"}}]
    messages = [{"role": "user", "content": task["prompt"]}]
    replies = [
        await trainees.ask(config, messages, tools=tools, tool_choice=way) for way in ("required", "none")
    ]
    return {"reward": sum(map(ord, json.dumps(replies))) % 101}


def test_forced_and_forbidden_tool_calls_are_not_clipped(command, tmp_path):
    flags = ["--agent", f"{__name__}:forced_call", "--chat-template", models.trl_template("qwen2_5")]
    invoke(*command, *flags, "--steps", 1, "--val-size", 0)
    [line] = metrics_in(tmp_path)
    assert (line["rows"], line["clip_fraction"]) == (12, 0) and line["logprob_gap_max"] < 1e-3


async def half_uniform(task, config):
    reward = (await trainees.seeded(task, config))["reward"]
    return {"reward": reward if int(task["prompt"].split()[1]) % 2 else 1}


def test_uniform_groups_are_refilled(command, tmp_path):
    flags = f"--agent {__name__}:half_uniform --groups 4 --refill 10 --minibatches 2 --steps 2 --val-size 0"
    invoke(*command, *flags.split())
    lines = metrics_in(tmp_path)
    assert [line["rows"] for line in lines] == [24, 24] and any(line["uniform_share"] for line in lines)
    # The second minibatch meets new weights, and the gap is of the old ones.
    assert all(line["clip_fraction"] > 0 and line["logprob_gap_max"] < 1e-3 for line in lines)
    state = torch.load(max(tmp_path.glob("runs/*/checkpoints/step-*")) / "state.pt")
    assert state["optimizer"]["state"][0]["step"] == 4


def test_full_weights_are_kept_in_float32_and_computed_in_16_bits(command, tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(loading, "compute_dtype", lambda: torch.bfloat16)
    flags = "--lora-rank 0 --learning-rate 1e-6 --steps 1 --val-size 0 --gradient-checkpointing --kl 0.1"
    invoke(*command, *flags.split(), "--output", tmp_path / "out")
    [line] = metrics_in(tmp_path)
    assert 1e-3 < line["logprob_gap"] < 0.2
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (tiny_model, tmp_path / "out"))
    name = "model.layers.0.mlp.up_proj.weight"
    assert (after[name] - before[name]).abs().median().item() == pytest.approx(1e-6, rel=0.1)


def test_an_adapter_or_a_checkpoint_is_a_model(command, tasks, tmp_path, tiny_model):
    invoke(*command, "--steps", 1, "--val-size", 0, "--output", tmp_path / "out")
    [checkpoint] = tmp_path.glob("runs/*/checkpoints/step-*")
    trained = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out")
    invoke("merge-adapter", tmp_path / "out", tmp_path / "merged")
    # As PEFT alone saves one, with no tokenizer.
    trained.save_pretrained(tmp_path / "bare")

    for model in (tmp_path / "out", checkpoint, tmp_path / "merged", tmp_path / "bare"):
        store = tmp_path / f"store-{model.name}"
        flags = ["--agent", trainees.TWO_TURNS, "--limit", 1, "--max-tokens", 3, "--store", store]
        invoke("eval", tasks, "--model", model, *flags)
        [row] = rolltap.read(store).to_pylist()
        assert (
            models.forward_gap(trained, row)
            < 1e-3
            < 1e-2
            < models.forward_gap(models.causal_lm(tiny_model), row)
        )
    assert "No faults" in invoke("verify", store, "--model", tmp_path / "bare", "--tolerance", 0.001)
    assert "sample conversation" in invoke("doctor", "--model", tmp_path / "bare")

    for rank in (16, 0):
        store = tmp_path / f"further-{rank}"
        invoke(
            *command, "--model", checkpoint, "--lora-rank", rank, "--store", store, "--steps", 1, "--kl", 0.1
        )
        assert models.forward_gap(trained, rolltap.read(store, step=0).to_pylist()[-1]) < 1e-3
        assert metrics_in(store)[1]["kl"] < 1e-6
    for flags, message in (("--lora-rank 4", "has rank 16"), ("--backend verl", "merge-adapter")):
        with pytest.raises(SetupError, match=message):
            invoke(*command, "--model", checkpoint, *flags.split())
    for folders, message in (
        ((tiny_model, tmp_path / "new"), "no adapter_config"),
        ((checkpoint, store), "not empty"),
    ):
        with pytest.raises(SetupError, match=message):
            invoke("merge-adapter", *folders)


def test_one_pass_over_an_apps_store_favours_its_rewarded_replies(app, train, updates, tiny_model, tmp_path):
    # The keys fix the order of the pass, so that each batch has both rewards.
    for number in range(8):
        app(number, number % 2, key=f"s{number}", temperature=[0.6, 1.4][number // 4])
    said = train("--from", tmp_path / "app", "--output", tmp_path / "out")
    assert "8 scored rollouts" in said
    steps = metrics_in(tmp_path / "run")
    assert [step["rows"] for step in steps] == [4, 4]
    # Each turn is scored at the temperature that it was sampled with.
    assert steps[0]["logprob_gap_max"] < 1e-3 < steps[1]["logprob_gap_max"]
    rows = updates[0] + updates[1]
    assert len({row.session_id for row in rows}) == 8
    assert all((row.advantage > 0) == (row.reward == 1) for row in rows)
    batch = MicroBatch.of(rows, torch.device("cpu"))
    with torch.no_grad():
        before = logprobs(models.causal_lm(tiny_model), batch, 1)
        after = logprobs(AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"), batch, 1)
    assert ((after - before) * batch.advantages).sum() > 0


def test_a_follower_that_is_killed_goes_on_from_its_release(app, tiny_model, tmp_path):
    store, held_out = tmp_path / "app", tmp_path / "held-out.jsonl"
    held_out.write_text(json.dumps({"prompt": "Hi", "answer": "never"}))
    log = log_of(store)
    setup = {
        "admin_key": "a",
        "model_path": str(tiny_model),
        "flags": {"enable_lora": True, "max_lora_rank": 4},
    }
    with closing(ScriptedEngine(models.tokenizer(models.SMOLLM2), **setup)) as server:
        server.say(*["No."] * 3)
        command = [*ROLLTAP, "train", "--from", store, "--follow", "--engine", server.url, "--store", store]
        command += ["--model", tiny_model, "--engine-admin-key", "a", "--groups", 1, "--group-size", 2]
        command += ["--val-tasks", held_out, "--val-every", 1]
        for number, flags in (
            (1, ["--lora-rank", 4, "--learning-rate", 0.01]),
            (2, ["--learning-rate", 1e-5]),
        ):
            with running([*command, *flags], cwd=ROOT, stdout=subprocess.DEVNULL) as process:
                app(2 * number, 0)
                app(2 * number + 1, 1)
                wait_until(lambda: log.read().live.number == number or process.poll(), seconds=180)  # noqa: B023
                assert process.poll() is None
    _, *releases = log.read().releases()
    lessons = [lesson.session for version in releases for lesson in log.lessons(version)]
    assert len(lessons) == len(set(lessons)) == 4
    folders = [log.adapter_folder(version.proposed.adapter, store) for version in releases]
    ids = torch.tensor([[5, 6, 7]])
    first, second = (AutoPeftModelForCausalLM.from_pretrained(folder)(ids).logits for folder in folders)
    base = models.causal_lm(tiny_model)(ids).logits
    assert 0 < (second - first).abs().max() < (first - base).abs().max() / 20


def test_sft_on_chats_trains_their_replies_and_lowers_the_held_out_loss(train, updates, tmp_path):
    chats = [
        [
            user(f"Say yes {number}"),
            assistant("No.") | {"weight": 0},
            user("yes"),
            assistant("yes yes"),
            user(""),
            assistant("Done."),
        ]
        for number in range(10)
    ]
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps({"messages": chat}) + "\r\n" for chat in chats), encoding="utf-8-sig")
    train("--from", path, "--loss", "sft", "--learning-rate", 0.01, "--steps", 4)
    assert {trained_text(row) for rows in updates for row in rows} == {"yes yes<|im_end|>Done.<|im_end|>"}
    assert [len(rows) for rows in updates] == [5, 4, 5, 4]
    before, *_, after = metrics_in(tmp_path / "run")
    assert after["val_loss"] < before["val_loss"] - 0.1


def test_a_teacher_scores_every_row_of_rollouts_that_have_no_reward(command, updates, tiny_model, tmp_path):
    teacher = AutoModelForCausalLM.from_pretrained(tiny_model)
    with torch.no_grad():
        teacher.model.norm.weight.mul_(3)
    teacher.save_pretrained(tmp_path / "teacher")
    models.tokenizer(models.SMOLLM2).save_pretrained(tmp_path / "teacher")
    flags = f"--agent {trainees.__name__}:two_conversations --estimator none --teacher-weight 2"
    flags += " --group-size 1 --steps 1"
    invoke(*command, *flags.split(), "--teacher", tmp_path / "teacher", "--val-size", 0)
    batch = MicroBatch.of(updates[0], torch.device("cpu"))
    with torch.no_grad():
        gains = logprobs(teacher, batch, 1) - batch.inference_logprobs
    assert len(batch.rows) == 4 and gains.abs().max() > 0.01
    assert np.allclose(batch.advantages, 2 * gains, atol=1e-4)
    assert metrics_in(tmp_path)[0]["teacher_kl"] == pytest.approx(
        -(gains * batch.weights).sum().item(), abs=1e-4
    )
