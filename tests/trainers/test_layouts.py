"""Replicas and shards make the update of one process, and each resumes from the other's checkpoint."""

import asyncio
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors import SafetensorError

from rolltap.engines.embedded import models
from rolltap.errors import SetupError
from rolltap.train_config import Local, TrainConfig
from rolltap_trainers.local import checkpoints
from rolltap_trainers.local.layout import Layout, Planned
from rolltap_trainers.local.policy import Policy
from rolltap_trainers.local.ranks import Ranks
from tests.support import families
from tests.support.updates import config_of, forked_rows, moments, relative_error, row_of

pytestmark = pytest.mark.real

FIRST, SECOND = [forked_rows(0), forked_rows(1)], [forked_rows(2)]

# Each process keeps the policy under test here, as starting a process takes longer than a test.
held = {}


def hold(_, config, dtype):
    with patch.object(models, "compute_dtype", lambda: dtype):
        held["policy"] = Policy(config, dist.get_rank())


def on_held(_, method, *arguments):
    # Each layer is then a part of its own.
    with patch.object(checkpoints, "_PART_VALUES", 1):
        return method(held["policy"], *arguments)


class TwoRanks:
    """Runs policies on two processes, and stands for the newest."""

    def __init__(self, ranks, runner):
        self._ranks, self._runner = ranks, runner

    def start(self, config, layout, dtype=torch.float32):
        backend = replace(Planned.of(config.backend), gpus=2, replicates=layout == "replicas")
        self._runner.run(self._ranks.call(hold, replace(config, backend=backend), dtype))

    def __call__(self, method, *arguments):
        return self._runner.run(self._ranks.call(on_held, method, *arguments))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    # The ranks' shards of these embeddings differ in size.
    return families.save_tiny("qwen3", tmp_path_factory.mktemp("layouts"), vocab_size=131)


@pytest.fixture(scope="module")
def two(model):
    ranks = Ranks(TrainConfig(backend=Local(gpus=2)).update(model=model))
    with asyncio.Runner() as runner:
        try:
            runner.run(ranks.start())
            yield TwoRanks(ranks, runner)
        finally:
            held.clear()
            runner.run(ranks.aclose())


def flat(weights):
    return torch.cat([value.flatten() for value in weights.values()])


def assert_same_state(two, one):
    for ranks_moments in two(moments):
        assert relative_error(ranks_moments, moments(one)) < 1e-4
    assert (flat(two(Policy.weights)[0]) - flat(one.weights())).abs().mean() < 1e-7


@pytest.mark.parametrize("lora_rank", [4, 0])
@pytest.mark.parametrize(("layout", "other"), [("replicas", "shards"), ("shards", "replicas")])
def test_two_ranks_step_and_resume_as_one_does(two, model, tmp_path, lora_rank, layout, other):
    config = config_of(model, lora_rank=lora_rank, kl=0.1, micro_batch_tokens=70)
    one = Policy(config)
    two.start(config, layout)
    expected, results = one.step(FIRST), two(Policy.step, FIRST)
    assert_same_state(two, one)
    assert results[0].gradient_norms == pytest.approx(expected.gradient_norms, rel=1e-4)
    assert sum(result.loss for result in results) == pytest.approx(expected.loss, rel=1e-4)

    two(Policy.save, tmp_path / "two")
    one.save(tmp_path / "one")
    assert [len(list((tmp_path / name).glob("state*.pt"))) > 1 for name in ("two", "one")] == [True, False]
    one.step(SECOND)
    for saved in ("two", "one"):
        two.start(config, other)
        two(Policy.restore, tmp_path / saved)
        two(Policy.step, SECOND)
        assert_same_state(two, one)
    resumed = Policy(config)
    resumed.restore(tmp_path / "two")
    resumed.step(SECOND)
    assert_same_state(two, resumed)


def test_shards_of_a_16_bit_file_keep_updates_that_16_bits_would_round_away(two, model, tmp_path):
    base = models.load_base(model, torch.bfloat16)
    base.save_pretrained(tmp_path / "base")
    models.save_preprocessing(model, base, tmp_path / "base")
    config = config_of(str(tmp_path / "base"), lora_rank=0, kl=0.1).update(learning_rate=1e-6)
    two.start(config, "shards", torch.bfloat16)
    two(Policy.step, SECOND)
    assert flat(two(Policy.weights)[0]).dtype == torch.bfloat16
    two(Policy.export_with_tokenizer, tmp_path / "out")
    before, after = (
        flat(side.state_dict()) for side in (base, models.load_base(str(tmp_path / "out"), "auto"))
    )
    assert (after - before).abs().median().item() == pytest.approx(1e-6, rel=0.1)


def exchanges(policy, rows):
    """Return how many collective operations an update makes."""
    count = dist.group.WORLD._get_sequence_number_for_group
    before = count()
    policy.step([rows])
    return count() - before


@pytest.mark.parametrize("layout", ["replicas", "shards"])
def test_only_shards_exchange_anything_in_a_pass(two, model, layout):
    two.start(config_of(model, micro_batch_tokens=1), layout)
    few, many = (two(exchanges, FIRST[0][:rows])[0] for rows in (2, 6))
    assert few > 0 and (many > few) == (layout == "shards")


def step_with_little_memory(policy, rank, minibatches):
    """Have one rank fail midway through each large backward pass. Return the result and the failures."""
    failures = []

    def fail(_):
        failures.append(True)
        raise torch.OutOfMemoryError

    def watch(_, __, output):
        if dist.get_rank() == rank and output.requires_grad and output.shape[:2].numel() > 45:
            output.register_hook(fail)

    with policy._model.get_decoder().layers[0].register_forward_hook(watch):
        return policy.step(minibatches), len(failures)


@pytest.mark.parametrize("rank", [0, 1])
def test_any_replica_splits_a_micro_batch_that_runs_out_of_memory(two, model, rank):
    config = config_of(model)
    one = Policy(config)
    two.start(config, "replicas")
    results, failures = zip(*two(step_with_little_memory, rank, FIRST), strict=True)
    assert failures[rank] and not failures[1 - rank]
    assert sum(result.row_tokens for result in results) == one.step(FIRST).row_tokens
    assert_same_state(two, one)


def shrink_the_first(policy):
    if not dist.get_rank():
        policy._batching = policy._batching.below(2)


def test_replicas_whose_micro_batches_differ_check_sharing_together(two, model):
    config = config_of(model)
    one = Policy(config)
    two.start(config, "replicas")
    two(shrink_the_first)
    two(Policy.step, FIRST)
    one.step(FIRST)
    assert_same_state(two, one)


def test_a_replica_with_no_rows_makes_no_pass_and_the_same_update(two, model):
    config = config_of(model)
    one = Policy(config)
    two.start(config, "replicas")
    rows = [[row_of(range(3, 13), 4)]]
    assert sorted(result.computed_tokens for result in two(Policy.step, rows)) == [0, 10]
    one.step(rows)
    assert_same_state(two, one)


def summed(policy):
    parameters = [torch.nn.Parameter(torch.zeros(1)) for _ in range(3)]
    for parameter in parameters[: 1 + dist.get_rank()]:
        parameter.grad = torch.ones(1)
    Layout(dist.get_rank(), 2, 1, policy._device).sum_gradients(parameters)
    return [None if parameter.grad is None else parameter.grad.item() for parameter in parameters]


def test_a_weight_that_no_replica_used_gets_no_gradient(two, model):
    two.start(config_of(model), "replicas")
    assert two(summed) == [[2, 1, None]] * 2


def test_every_replica_skips_an_update_that_is_not_finite_on_one(two, model):
    good = FIRST[0]
    bad = [replace(good[0], logprobs=np.full_like(good[0].logprobs, np.nan)), *good[1:]]
    one = Policy(config_of(model))
    two.start(config_of(model), "replicas")
    assert [result.skipped_updates for result in two(Policy.step, [bad, good])] == [1, 1]
    one.step([good])
    assert_same_state(two, one)


@pytest.mark.parametrize("blocked", ["model.safetensors", "state-2.pt"])
def test_shards_stay_in_step_after_a_write_fails(two, model, tmp_path, blocked):
    config = config_of(model, lora_rank=0)
    one = Policy(config)
    two.start(config, "shards")
    (tmp_path / blocked).mkdir()
    with pytest.raises((SafetensorError, RuntimeError), match="Is a directory"):
        two(Policy.save, tmp_path)
    two(Policy.step, SECOND)
    one.step(SECOND)
    assert_same_state(two, one)


def adam_steps(policy):
    return {state["step"].item() for state in policy._optimizer.state.values()}


@pytest.mark.parametrize("layout", ["one", "replicas", "shards"])
def test_starting_from_an_adapter_brings_back_its_weights_with_a_fresh_adam(two, model, tmp_path, layout):
    config = config_of(model, lora_rank=3)
    call = two
    if layout == "one":
        one = Policy(config)

        def call(method, *arguments):
            return [method(one, *arguments)]
    else:
        two.start(config, layout)

    call(Policy.step, SECOND)
    call(Policy.export, tmp_path)
    exported = flat(call(Policy.weights)[0])
    call(Policy.step, FIRST)
    call(Policy.total_loss, SECOND[0])
    assert not flat(call(Policy.weights)[0]).allclose(exported)

    call(Policy.start_from, tmp_path)
    assert flat(call(Policy.weights)[0]).equal(exported) and not any(call(adam_steps))
    fresh = Policy(config.update(model=str(tmp_path)))
    call(Policy.step, SECOND)
    fresh.step(SECOND)
    assert all(steps == {1} for steps in call(adam_steps))
    assert_same_state(call, fresh)


def test_an_adapter_of_another_rank_is_refused_as_a_start(model, tmp_path):
    Policy(config_of(model, lora_rank=2)).export(tmp_path)
    with pytest.raises(SetupError, match="another rank"):
        Policy(config_of(model, lora_rank=4)).start_from(tmp_path)
