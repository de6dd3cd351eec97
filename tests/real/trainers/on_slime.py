"""From the launch scripts to training data, through slime's flags, rollout loop and conversion."""

import argparse
import json
import os
import subprocess
import sys
from unittest.mock import MagicMock

import pytest
import yaml

# slime imports the engine, whose place the scripted one takes.
SRT = [".srt", ".srt.constants", ".srt.server_args", ".srt.utils"]
for name in ("", *SRT, "_router", "_router.launch_router"):
    sys.modules[f"sglang{name}"] = MagicMock()

from slime.ray.rollout import RolloutManager
from slime.rollout import data_source, sglang_rollout
from slime.rollout.data_source import RolloutDataSourceWithBuffer
from slime.utils import arguments, http_utils
from slime.utils.misc import load_function

import rolltap
from rolltap_trainers.slime import hooks
from tests.real.trainers.common import MODEL, QWEN, SEEING_TASK, as_row, engine, see, write_recipe  # noqa: F401
from tests.support.processes import ROOT
from tests.support.scripted import Say, judge, routing

# The flags that Megatron and SGLang define, which are not installed.
FOREIGN = {"seed", "lr-decay-style", "weight-decay", "attention-dropout", "hidden-dropout", "router-policy"}
FOREIGN |= {"sglang-context-length", "sglang-mem-fraction-static"}


def args_of(script, folder, scripted, *flags, **variables):
    """What slime makes of the command that a script would run."""
    (folder / "python3").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "python3").chmod(0o755)
    variables = (
        os.environ | variables | {"PATH": f"{folder}:{os.environ['PATH']}", "MODEL_TYPE": "qwen3-0.6B"}
    )
    words = subprocess.check_output([script, *flags], env=variables, text=True).splitlines()
    words = words[words.index("--custom-generate-function-path") :]
    args, unknown = arguments.get_slime_extra_args_provider()(
        argparse.ArgumentParser(allow_abbrev=False)
    ).parse_known_args(words)
    assert {word[2:] for word in unknown if word.startswith("--")} <= FOREIGN

    with open(args.custom_config_path) as file:  # noqa: PTH123
        vars(args).update(yaml.safe_load(file))
    vars(args).update(sglang_router_ip="127.0.0.1", sglang_router_port=scripted.port, sglang_dp_size=1)
    vars(args).update(sglang_server_concurrency=64, rollout_num_gpus=1, num_layers=2, moe_router_topk=2)
    args.over_sampling_batch_size = args.over_sampling_batch_size or args.rollout_batch_size
    vars(args).update(vars(arguments._pre_parse_mode()))
    args.eval_datasets = arguments._resolve_eval_datasets(args)
    return args


def train_data(args):
    http_utils.init_http_client(args)
    manager = RolloutManager.__ray_actor_class__.__new__(RolloutManager.__ray_actor_class__)
    manager.args, manager.data_source = args, RolloutDataSourceWithBuffer(args)
    manager.generate_rollout = sglang_rollout.generate_rollout
    manager.custom_convert_samples_to_train_data_func = None
    manager.custom_reward_post_process_func = load_function(args.custom_reward_post_process_path)
    samples, _ = manager._get_rollout_data(0)
    return samples, manager._convert_samples_to_train_data(samples)


def close_shims():
    while hooks._shims:
        hooks._shims.popitem()[1].close()


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    close_shims()
    sglang_rollout.GenerateState.clear_instances()


def test_the_recipe_gives_exact_rows_and_each_rollout_one_vote(engine, tmp_path):  # noqa: F811
    plans = {"split": [[1, 3], [0, 1], "excluded"], "crash": [[1, 1], "crash", "crash"]}
    flags = "--groups 2 --group-size 3 --estimator grpo-no-std --kl 0.1 --tensorboard --wandb-project p"
    folder = write_recipe("slime", plans, tmp_path, *flags.split())
    args = args_of(folder / "train.sh", tmp_path, engine, "--use-rollout-routing-replay")
    engine.script.appendleft(Say("one two three four", abort_after=2, next_version="8"))
    samples, data = train_data(args)

    columns = zip(
        data["tokens"], data["response_lengths"], data["loss_masks"], data["rollout_log_probs"], strict=True
    )
    judge(
        [as_row(ids[:-length], ids[-length:], mask, logprobs) for ids, length, mask, logprobs in columns],
        engine.ledger,
    )
    found = sorted(
        (one.metadata["task_id"], one.status.value, round(value, 3))
        for one, value in zip(samples, data["rewards"], strict=True)
    )
    assert found == [
        ("crash", "completed", 0.667),
        *[("crash", "failed", -0.333)] * 2,
        ("split", "aborted", 0),
        ("split", "completed", -0.5),
        *[("split", "completed", 0.5)] * 3,
    ]
    assert len(set(data["rollout_ids"])) == 6
    assert ["default", "8"] in [one.weight_versions for one in samples]
    assert {entry.headers["X-SMG-Routing-Key"] for entry in engine.ledger} == {
        one.session_id for one in samples if not one.remove_sample
    }
    for one, experts in zip(samples, data["rollout_routed_experts"], strict=True):
        assert experts.shape == (len(one.tokens) - 1, 2, 2)
        assert one.remove_sample or experts[:, 0].tolist() == routing(one.tokens, 0)[:, 0].tolist()

    evaluated = sglang_rollout.generate_rollout(args, 0, None, evaluation=True)
    assert evaluated.data["validation"]["rewards"] == [0.5]


def test_a_full_batch_stops_the_agents_that_are_left_and_the_filter_takes_lists(engine, tmp_path):  # noqa: F811
    plans = {"hangs": ["hang"], "uniform": [[1, 0]], "mixed": [[1, 2], [0, 1]]}
    folder = write_recipe("slime", plans, tmp_path, "--groups", 1, "--group-size", 2)
    flags = [
        "--over-sampling-batch-size",
        "3",
        "--dynamic-sampling-filter-path",
        "rolltap_trainers.slime.keep_group",
    ]
    samples, _ = train_data(args_of(folder / "train.sh", tmp_path, engine, *flags))
    assert [one.metadata["task_id"] for one in samples] == ["mixed"] * 3
    close_shims()
    rows = rolltap.read(folder.parent.parent).to_pylist()
    assert [(row["status"], row["cause"]) for row in rows if row["task_id"] == "hangs"] == [
        ("excluded", "interrupted")
    ] * 2


def test_the_example_grades_gsm8k_rows_with_the_built_in_agent(engine, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.jsonl").write_text(
        json.dumps({"question": "3 bags of 6?", "answer": "3*6=18\n#### 18"})
    )
    engine.script.extendleft([Say("It is 18."), Say("It is 19.")])
    variables = {"MODEL_DIR": MODEL, "TRAIN_DATA_PATH": str(tmp_path / "train.jsonl")}
    flags = ["--rollout-batch-size", "1", "--n-samples-per-prompt", "2"]
    samples, data = train_data(
        args_of(ROOT / "examples/slime/train.sh", tmp_path, engine, *flags, **variables)
    )
    assert sorted(zip((one.response[:8] for one in samples), data["rewards"], strict=True)) == [
        ("It is 18", pytest.approx(1, abs=1e-4)),
        ("It is 19", pytest.approx(-1, abs=1e-4)),
    ]


def test_a_rows_pixels_reach_slimes_training_data(engine, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    # slime's own way to load a processor needs torchvision, for videos. The hook does not use it.
    for module in (sglang_rollout, data_source):
        monkeypatch.setattr(module, "load_processor", lambda *_, **__: None)
    pad, record = see(engine), {"question": "-", "answer": "-", "metadata": {"payload": SEEING_TASK}}
    (tmp_path / "train.jsonl").write_text(json.dumps(record))
    variables = {"MODEL_DIR": QWEN, "TRAIN_DATA_PATH": str(tmp_path / "train.jsonl")}
    flags = ["--rollout-batch-size", "1", "--n-samples-per-prompt", "2"]
    _, data = train_data(args_of(ROOT / "examples/slime/train.sh", tmp_path, engine, *flags, **variables))
    assert [ids.count(pad) for ids in data["tokens"]] == [6, 6]
    for tensors in data["multimodal_train_inputs"]:
        assert (len(tensors["pixel_values"]), tensors["image_grid_thw"].tolist()) == (24, [[1, 4, 6]])
