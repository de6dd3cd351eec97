"""What `rolltap train` learns from: seeded and constrained agents, stale rollouts, and an earlier result."""

import asyncio
import json
import signal
from collections import Counter, defaultdict

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file

import rolltap
from rolltap.engines.embedded import models as loading
from rolltap.errors import SetupError
from tests.support import models, trainees
from tests.support.commands import invoke, metrics_in

pytestmark = pytest.mark.real


def sampled(store, **filters):
    rows = rolltap.read(store, **filters).to_pylist()
    return {(one["step"], one["task_id"], one["attempt"], one["row"]): one["token_ids"] for one in rows}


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
        assert line["entropy"] == pytest.approx(-sum(sum(one["logprobs"]) for one in rows) / 36)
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
    return sum(map(ord, json.dumps(replies))) % 101


def test_forced_and_forbidden_tool_calls_are_not_clipped(command, tmp_path):
    flags = ["--agent", f"{__name__}:forced_call", "--chat-template", models.trl_template("qwen2_5")]
    invoke(*command, *flags, "--steps", 1, "--val-size", 0)
    [line] = metrics_in(tmp_path)
    assert (line["rows"], line["clip_fraction"]) == (12, 0) and line["logprob_gap_max"] < 1e-3


async def half_uniform(task, config):
    reward = (await trainees.seeded(task, config))["reward"]
    return reward if int(task["prompt"].split()[1]) % 2 else 1


def test_uniform_groups_are_refilled(command, tmp_path):
    flags = f"--agent {__name__}:half_uniform --groups 4 --refill 10 --minibatches 2 --steps 2 --val-size 0"
    invoke(*command, *flags.split())
    lines = metrics_in(tmp_path)
    assert [line["rows"] for line in lines] == [24, 24] and any(line["uniform_share"] for line in lines)
    # The second minibatch meets new weights, and the gap is of the old ones.
    assert all(line["clip_fraction"] > 0 and line["logprob_gap_max"] < 1e-3 for line in lines)
    state = torch.load(max(tmp_path.glob("runs/*/checkpoints/step-*")) / "state.pt")
    assert state["optimizer"]["state"][0]["step"] == 4


async def version_now(config):
    """The version that samples for this session now."""
    await trainees.ask(config, [{"role": "user", "content": "Now?"}])
    async with rolltap.GatewayClient(config.base_url.partition("/sessions")[0]) as gateway:
        return int((await gateway.get_session(config.api_key)).versions[-1])


_started = defaultdict(int)
_interrupt_at = []


async def spanning(task, config):
    """Step 0 waits for steps 1 and 2 to sample. Attempt 0 of step 2 goes on until it meets version 2."""
    _started["rollouts"] += 1
    number = _started["rollouts"]
    reward = await trainees.two_turns(task, config)
    async with rolltap.GatewayClient(config.base_url.partition("/sessions")[0]) as gateway:
        [first, *_] = (await gateway.rows(config.api_key)).to_pylist()
    if first["step"] in (1, 2):
        _started["ahead"] += 1
    while first["step"] == 0 and _started["ahead"] < 12:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    while first["step"] == 2 and first["attempt"] == 0 and await version_now(config) < 2:  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    if first["step"] == 2 and first["attempt"] == 0 and _interrupt_at:
        _interrupt_at.clear()
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()
    return reward + number / 100


def test_rollouts_run_ahead_of_learning_and_span_versions(command, tmp_path):
    _started.clear()
    invoke(*command, "--agent", f"{__name__}:spanning", "--steps", 5, "--val-size", 0, "--max-staleness", 2)
    lines = metrics_in(tmp_path)
    assert [line["staleness_max"] for line in lines[:3]] == [0, 1, 2]
    assert all(line["staleness_max"] <= 2 and "dropped/stale" not in line for line in lines)
    rows = rolltap.read(tmp_path).to_pylist()
    assert Counter(step for step, _ in {(one["step"], one["session_id"]) for one in rows}) == dict.fromkeys(
        range(5), 6
    )
    long = [one for one in rows if (one["step"], one["attempt"]) == (2, 0)]
    assert {span["version"] for one in long for span in one["versions"]} >= {"0", "2"}


def test_an_asynchronous_run_resumes_without_what_it_had_sampled_ahead(command, tmp_path):
    _started.clear()
    _interrupt_at.append(2)
    command += ["--agent", f"{__name__}:spanning", "--steps", 4, "--val-size", 0, "--max-staleness", 2]
    assert "Saved at step 2" in invoke(*command, exit_code=130)
    assert "at step 2" in invoke(*command)
    [run] = (tmp_path / "runs").iterdir()
    kept = {(one["step"], one["session_id"]) for one in rolltap.read(tmp_path, run_id=run.name).to_pylist()}
    assert Counter(step for step, _ in kept) == dict.fromkeys(range(4), 6)
    assert [line["step"] for line in metrics_in(tmp_path)] == list(range(4))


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
