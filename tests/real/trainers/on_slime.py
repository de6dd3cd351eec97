"""From the launch scripts to each rank's loss, through slime's parser, rollout loop, scheduler and loss."""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from megatron.core import mpu
from slime.backends.megatron_utils.loss import loss_function
from slime.ray.rollout import RolloutManager
from slime.rollout import data_source, fully_async_rollout, sglang_rollout
from slime.rollout.data_source import RolloutDataSourceWithBuffer
from slime.utils import http_utils
from slime.utils.dp_schedule import build_dp_schedule
from slime.utils.misc import load_function
from slime.utils.types import Sample

import rolltap
from rolltap.errors import SetupError
from rolltap_trainers import select
from rolltap_trainers.slime import hooks
from rolltap_trainers.slime.__main__ import checked_arguments
from tests.real.trainers.common import MODEL, QWEN, SEEING_TASK, as_row, engine, see, write_recipe  # noqa: F401
from tests.support.processes import ROOT, running
from tests.support.scripted import Say, judge, routing

# slime compares the model's configuration with MODEL_TYPE's flags. No weights are loaded.
QWEN3_06B = {
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_hidden_layers": 28,
    "intermediate_size": 3072,
}
QWEN3_06B |= {"rope_parameters": {"rope_type": "default", "rope_theta": 10**6}, "layer_types": None}
QWEN3_06B |= {"max_position_embeddings": 40960}


@pytest.fixture
def model(tmp_path):
    folder = Path(shutil.copytree(MODEL, tmp_path / "model"))
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | QWEN3_06B)
    )
    return folder


def args_of(script, folder, scripted, *flags, **variables):
    """What slime, SGLang, its router and Megatron make of the command that a script would run."""
    (folder / "python3").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (folder / "python3").chmod(0o755)
    variables = (
        os.environ | variables | {"PATH": f"{folder}:{os.environ['PATH']}", "MODEL_TYPE": "qwen3-0.6B"}
    )
    words = subprocess.check_output([script, *flags], env=variables, text=True).splitlines()
    assert words[:2] == ["-m", "rolltap_trainers.slime"]
    known, parse = set(), argparse.ArgumentParser.parse_known_args

    def noting_flags(parser, *arguments, **options):
        known.update(parser._option_string_actions)
        return parse(parser, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", words[2:])
        patch.setattr(argparse.ArgumentParser, "parse_known_args", noting_flags)
        # Megatron asks which GPU it has, and reads what the script exports.
        patch.setattr("megatron.training.arguments.get_device_arch_version", lambda: 9)
        patch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        args = checked_arguments()
    # slime itself ignores a flag that none of its parsers knows.
    assert {word for word in words if word.startswith("--")} <= known
    vars(args).update(sglang_router_ip="127.0.0.1", sglang_router_port=scripted.port)
    # The scripted engine's routing.
    vars(args).update(num_layers=2, moe_router_topk=2, moe_layer_freq=[1, 1])
    return args


def manager_of(args):
    manager = RolloutManager.__ray_actor_class__.__new__(RolloutManager.__ray_actor_class__)
    manager.args = args
    manager.generate_rollout = load_function(args.rollout_function_path)
    manager.custom_convert_samples_to_train_data_func = None
    manager.custom_reward_post_process_func = load_function(args.custom_reward_post_process_path)
    return manager


def train_data(args):
    http_utils.init_http_client(args)
    manager = manager_of(args)
    manager.data_source = RolloutDataSourceWithBuffer(args)
    samples, _ = manager._get_rollout_data(0)
    return samples, manager._convert_samples_to_train_data(samples)


def schedule(args, data):
    """Each rank's micro-batches, as positions in the batch."""
    parallel = {"dp_size": args.data_parallel_size, "cp_size": args.context_parallel_size}
    parallel |= {"vpp_size": args.virtual_pipeline_model_parallel_size or 1}
    parallel |= {"microbatch_group_size_per_vp_stage": args.pipeline_model_parallel_size}
    lengths = list(map(len, data["tokens"]))
    partitions, local, *_ = build_dp_schedule(
        args, parallel, lengths, global_batch_size=args.global_batch_size, rollout_indices=data["rollout_ids"]
    )
    return [
        [[own[at] for at in micro_batch] for micro_batch in rank]
        for own, rank in zip(partitions, local, strict=True)
    ]


def close_shims():
    while hooks._shims:
        hooks._shims.popitem()[1].close()


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    close_shims()
    sglang_rollout.GenerateState.clear_instances()


def test_the_recipe_gives_exact_rows_and_each_rollout_one_vote(engine, model, tmp_path):  # noqa: F811
    plans = {"split": [[1, 3], [0, 1], "excluded"], "crash": [[1, 1], "crash", "crash"]}
    flags = "--groups 2 --group-size 3 --estimator grpo-no-std --kl 0.1 --tensorboard --wandb-project p"
    folder = write_recipe("slime", plans, tmp_path, *flags.split(), "--model", model)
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
    # slime divides by six rollouts, of which three are trained.
    assert found == [
        ("crash", "completed", 1.333),
        *[("crash", "failed", -0.667)] * 2,
        ("split", "aborted", 0),
        ("split", "completed", -1),
        *[("split", "completed", 1)] * 3,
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


def test_a_full_batch_stops_the_agents_that_are_left_and_the_filter_takes_lists(engine, model, tmp_path):  # noqa: F811
    plans = {"hangs": ["hang"], "uniform": [[1, 0]], "mixed": [[1, 2], [0, 1]]}
    folder = write_recipe("slime", plans, tmp_path, "--groups", 1, "--group-size", 2, "--model", model)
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


def test_the_example_grades_gsm8k_rows_with_the_built_in_agent(engine, model, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.jsonl").write_text(
        json.dumps({"question": "3 bags of 6?", "answer": "3*6=18\n#### 18"})
    )
    engine.script.extendleft([Say("It is 18."), Say("It is 19.")])
    variables = {"MODEL_DIR": str(model), "TRAIN_DATA_PATH": str(tmp_path / "train.jsonl")}
    flags = ["--rollout-batch-size", "1", "--n-samples-per-prompt", "2"]
    samples, data = train_data(
        args_of(ROOT / "examples/slime/train.sh", tmp_path, engine, *flags, **variables)
    )
    assert sorted(zip((one.response[:8] for one in samples), data["rewards"], strict=True)) == [
        ("It is 18", pytest.approx(1, abs=1e-4)),
        ("It is 19", pytest.approx(-1, abs=1e-4)),
    ]


def test_a_rows_pixels_reach_slimes_training_data(engine, model, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    # slime's own way to load a processor needs torchvision, for videos. The hook does not use it.
    for module in (sglang_rollout, data_source):
        monkeypatch.setattr(module, "load_processor", lambda *_, **__: None)
    pad, record = see(engine), {"question": "-", "answer": "-", "metadata": {"payload": SEEING_TASK}}
    (tmp_path / "train.jsonl").write_text(json.dumps(record))
    variables = {"MODEL_DIR": str(model), "TRAIN_DATA_PATH": str(tmp_path / "train.jsonl")}
    flags = ["--rollout-batch-size", "1", "--n-samples-per-prompt", "2"]
    args = args_of(ROOT / "examples/slime/train.sh", tmp_path, engine, *flags, **variables)
    args.hf_checkpoint = QWEN
    _, data = train_data(args)
    assert [ids.count(pad) for ids in data["tokens"]] == [6, 6]
    for tensors in data["multimodal_train_inputs"]:
        assert (len(tensors["pixel_values"]), tensors["image_grid_thw"].tolist()) == (24, [[1, 4, 6]])


def long_rollouts(args, draws):
    """A step's samples, with rows of 3,000 to 16,000 tokens and a fifth of the rollouts forking."""
    samples = []
    for index in range(args.rollout_batch_size * args.n_samples_per_prompt):
        reward = float(draws.random() < 0.5)
        for _ in range(draws.randint(2, 4) if draws.random() < 0.2 else 1):
            sample = Sample(group_index=index // args.n_samples_per_prompt, index=index, rollout_id=index)
            vars(sample).update(tokens=range(draws.randint(3000, 16000)), response_length=1, loss_mask=[1])
            vars(sample).update(rollout_log_probs=[-1.0], reward=reward, status=Sample.Status.COMPLETED)
            samples.append(sample)
    return samples


@pytest.mark.parametrize(
    ("gpus", "flags"),
    [
        (1, ""),
        (2, ""),
        (8, ""),
        (7, ""),
        (8, "--num-steps-per-rollout 4 --balance-data"),
        (8, "--context-parallel-size 2"),
        (8, "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 7"),
    ],
)
def test_the_scheduler_accepts_500_steps_of_long_forking_rollouts(engine, model, tmp_path, gpus, flags):  # noqa: F811
    plans = {f"task-{number}": [[1, 1]] for number in range(8)}
    folder = write_recipe("slime", plans, tmp_path, "--gpus", gpus, "--model", model)
    args = args_of(folder / "train.sh", tmp_path, engine, *flags.split())
    manager, draws, refused_unpadded = manager_of(args), random.Random(gpus), 0
    for _ in range(500):
        samples = long_rollouts(args, draws)
        rows = len(samples)
        data = manager._convert_samples_to_train_data(samples)
        placed = [at for rank in schedule(args, data) for micro_batch in rank for at in micro_batch]
        assert sorted(placed) == list(range(len(samples)))
        try:
            schedule(args, {name: values[:rows] for name, values in data.items()})
        except AssertionError:
            refused_unpadded += 1
    print(f"{gpus} GPUs {flags}: without the padding, {refused_unpadded} of 500 steps are refused")
    assert (refused_unpadded > 0) == (gpus > 1)


def slimes_gradient(args, data, table):
    """Of slime's own loss, for a model whose logits are a row of `table` for each token."""
    table, ranks = table.clone().requires_grad_(), schedule(args, data)
    for rank in ranks:
        for positions in rank:

            def column(name, dtype=torch.float32, positions=positions):
                return [torch.tensor(data[name][at], dtype=dtype) for at in positions]

            tokens, masks = column("tokens", torch.long), column("loss_masks")
            batch = {
                "unconcat_tokens": tokens,
                "total_lengths": list(map(len, tokens)),
                "response_lengths": list(map(len, masks)),
                "loss_masks": masks,
                "rollout_mask_sums": column("rollout_mask_sums"),
                "rollout_log_probs": column("rollout_log_probs"),
                "advantages": [
                    one.expand_as(mask) for one, mask in zip(column("rewards"), masks, strict=True)
                ],
            }
            logits = table[torch.cat(tokens) % len(table)][None]
            loss, *_ = loss_function(args, batch, len(rank), args.global_batch_size, logits)
            # Megatron averages over a rank's micro-batches. This process stands for each rank in turn.
            (loss / len(rank)).backward()
    return table.grad


def test_slimes_gradient_is_the_local_backends_however_it_is_padded(engine, model, tmp_path, monkeypatch):  # noqa: F811
    plans = {"forks": [[1, 3], [0, 1], [0.25, 2]], "mishaps": [[1, 2], "crash", "excluded"], "same": [[1, 1]]}
    flags = "--groups 3 --group-size 3 --gpus 8 --clip 1".split()
    folder = write_recipe("slime", plans, tmp_path, *flags, "--model", model)
    args = args_of(folder / "train.sh", tmp_path, engine)
    samples, padded = train_data(args)
    close_shims()
    rows = select(rolltap.read(folder.parent.parent)).rows

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    monkeypatch.setattr(mpu, "get_tensor_model_parallel_group", lambda: torch.distributed.group.WORLD)
    for name, value in {"context_parallel_world_size": 1, "data_parallel_world_size": 1}.items():
        monkeypatch.setattr(mpu, f"get_{name}", Mock(return_value=value))
    table = torch.randn(7, len(engine.tokenizer), generator=torch.Generator().manual_seed(0))
    expected = table.clone().requires_grad_()
    for row in rows:
        ids, trained = torch.tensor(row.token_ids).long(), torch.tensor(row.loss_mask[1:]).bool()
        current = expected[ids[:-1] % 7].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        weights = (current.detach() - torch.tensor(row.logprobs[1:])).exp().clamp(max=2)
        (-(weights * current)[trained].sum() * row.advantage * row.weight).backward()

    on_eight = slimes_gradient(args, padded, table)
    args.data_parallel_size = 1
    on_one = slimes_gradient(args, {name: values[:13] for name, values in padded.items()}, table)
    errors = [float((one - expected.grad).norm() / expected.grad.norm()) for one in (on_eight, on_one)]
    print(f"relative errors {errors}")
    assert len(samples) == 16 and max(errors) < 1e-5


def test_the_fully_asynchronous_loop_is_padded_and_resumes_an_abort(engine, model, tmp_path):  # noqa: F811
    flags = "--groups 1 --group-size 3 --gpus 2".split()
    folder = write_recipe("slime", {"one": [[1, 2], [0, 1], [1, 2]]}, tmp_path, *flags, "--model", model)
    loop = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
    flags = ["--rollout-function-path", loop, "--sglang-server-concurrency", "1", "--rollout-num-gpus", "1"]
    engine.script.appendleft(Say("one two three four", abort_after=2, next_version="8"))
    args = args_of(folder / "train.sh", tmp_path, engine, *flags)
    try:
        samples, data = train_data(args)
    finally:
        fully_async_rollout._stop_global_worker()
    assert (len(samples), len(schedule(args, data))) == (6, 2)
    assert ["default", "8"] in [one.weight_versions for one in samples]


def test_a_model_that_slime_cannot_load_is_named_before_launch(engine, model, tmp_path):  # noqa: F811
    folder = write_recipe("slime", {"one": [[1, 1]]}, tmp_path, "--groups", 1, "--model", model)
    with pytest.raises(SetupError, match="convert_hf_to_torch_dist"):
        args_of(folder / "train.sh", tmp_path, engine, "--ref-load", QWEN)


def test_the_script_finds_megatron_as_in_slimes_image_and_tells_rays_workers(model, tmp_path):
    """slime's train.py is replaced by one that asks a worker of a Ray cluster that was already running."""
    checkout, home = tmp_path / "slime", tmp_path / "home"
    for part in ("slime", "scripts"):
        checkout.mkdir(exist_ok=True)
        (checkout / part).symlink_to(Path(os.environ["SLIME_DIR"], part))
    (checkout / "train.py").write_text(
        "import importlib.util, ray\n"
        "def train(args):\n"
        "    find = ray.remote(lambda: importlib.util.find_spec('megatron').submodule_search_locations[0])\n"
        "    print('worker has', ray.get(find.remote()))\n"
    )
    home.mkdir()
    (home / "Megatron-LM").symlink_to(os.environ["MEGATRON_DIR"])
    variables = {name: value for name, value in os.environ.items() if name != "MEGATRON_DIR"}
    variables |= {"HOME": str(home), "SLIME_DIR": str(checkout), "MODEL_TYPE": "qwen3-0.6B"}
    variables["PYTHONPATH"] = os.environ["PYTHONPATH"].replace(os.environ["MEGATRON_DIR"], "")
    folder = write_recipe("slime", {"one": [[1, 1]]}, tmp_path, "--groups", 1, "--model", model)
    variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(16).hex()}
    start = ["ray", "start", "--head", "--block", "--include-dashboard=false"]
    with running(start, env=variables | {"PYTHONUNBUFFERED": "1"}, stdout=subprocess.PIPE) as ray:
        assert any("Ray runtime started" in line for line in ray.stdout)
        printed = subprocess.check_output(
            [folder / "train.sh"], env=variables | {"RAY_ADDRESS": "auto"}, text=True
        )
    assert f"worker has {home}/Megatron-LM/megatron" in printed
