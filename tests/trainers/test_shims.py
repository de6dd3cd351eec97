"""What the shims do without their trainers. tests/real runs them inside those."""

import asyncio
from argparse import Namespace
from collections import Counter
from contextlib import closing

import pytest

import rolltap
from rolltap.config import DriverConfig
from rolltap.errors import SetupError
from rolltap_trainers.groups import rollouts_of
from rolltap_trainers.shim import Shim, task_of
from rolltap_trainers.slime import keep_group, normalize_rewards, weigh_tokens
from rolltap_trainers.slime.config import estimator_of, read_config
from rolltap_trainers.slime.hooks import _logprobs, drop_exclusions
from rolltap_trainers.slime.importance import TIS_HOOK
from tests.support import models, trainees
from tests.support.rig import user

ARN = "arn:aws:bedrock-agentcore:us-west-2:123456789012:runtime/math-0123456789"


def slime_args(**values):
    return Namespace(**{"rollout_top_p": 1, "custom_reward_post_process_path": "ours"} | values)


def test_a_config_file_of_agentcore_rl_toolkit_is_understood():
    session = {"backend": "agentcore_rl_toolkit.x.AgentCoreHttpSession", "agentcore_runtime_arn": ARN}
    args = slime_args(rollout_session_backend=session, gateway_port=9090, max_rollout_time=900, tps_limit=5)
    assert read_config(args) == DriverConfig().update(agent=ARN, port=9090, timeout=900, start_rate=5)
    session |= {"backend": "x.AgentCoreS3Session", "rollout_output_s3": "s3://results/prefix"}
    assert read_config(args).s3_bucket == "results"
    assert read_config(slime_args(agentcore_runtime_arn=ARN, rolltap={"port": 1})) == DriverConfig().update(
        agent=ARN, port=1
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"partial_rollout": True}, "--partial-rollout"),
        ({"group_rm": True}, "--group-rm"),
        ({"rollout_top_p": 0.9}, "--rollout-top-p"),
        ({"rollout_top_k": 20}, "--rollout-top-k"),
        ({"log_passrate": True}, "--log-passrate"),
        ({"custom_reward_post_process_path": None}, "normalize_rewards"),
        ({"rolltap": {"agnet": "x"}}, "unknown field `agnet`"),
        ({"rolltap": "x"}, "must hold keys"),
        ({"rollout_session_backend": {"backend": "x.DockerA2ASession"}}, "stands in for"),
    ],
)
def test_slime_settings_that_would_go_wrong_are_refused(values, message):
    with pytest.raises(SetupError, match=message):
        read_config(slime_args(**values))


@pytest.mark.parametrize(
    ("values", "estimator"),
    [
        ({}, "grpo"),
        ({"grpo_std_normalization": False}, "grpo-no-std"),
        ({"advantage_estimator": "reinforce_plus_plus_baseline"}, "grpo-no-std"),
        ({"advantage_estimator": "ppo"}, "reinforce"),
        ({"rolltap_estimator": "rloo"}, "rloo"),
    ],
)
def test_slimes_flags_choose_the_estimator(values, estimator):
    flags = {"advantage_estimator": "grpo", "rewards_normalization": True, "grpo_std_normalization": True}
    assert estimator_of(Namespace(**flags | values)) == estimator


def slime_sample(rollout, reward, tokens, status="completed", label="main"):
    return Namespace(
        index=rollout,
        rollout_id=rollout,
        group_index=rollout // 2,
        reward=reward,
        status=Namespace(value=status),
        metadata={"rolltap": {"label": label}},
        loss_mask=[1] * tokens,
        remove_sample=False,
        teacher_log_probs=None,
        rollout_routed_experts=None,
    )


def slime_layout(**values):
    sizes = {
        "actor_num_nodes": 1,
        "actor_num_gpus_per_node": 8,
        "tensor_model_parallel_size": 1,
        "pipeline_model_parallel_size": 1,
        "context_parallel_size": 1,
        "virtual_pipeline_model_parallel_size": None,
        "microbatch_group_size_per_vp_stage": None,
        "use_dynamic_batch_size": True,
        "global_batch_size": 4,
    }
    return Namespace(rolltap_estimator="grpo-no-std", **sizes | values)


@pytest.mark.parametrize(
    ("layout", "sizes"),
    [
        ({"actor_num_gpus_per_node": 1}, [5]),
        ({}, [8]),
        ({"actor_num_nodes": 2, "tensor_model_parallel_size": 2, "context_parallel_size": 2}, [8]),
        ({"actor_num_gpus_per_node": 2, "global_batch_size": 2}, [4, 2]),
        ({"actor_num_gpus_per_node": 2, "use_dynamic_batch_size": False, "micro_batch_size": 3}, [6]),
        ({"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}, [8]),
    ],
)
def test_each_of_slimes_steps_is_padded_with_masked_samples_of_its_own_rollouts(layout, sizes):
    args = slime_layout(**layout)
    samples = [slime_sample(*fields) for fields in [(0, 1, 3), (0, 1, 5), (1, 0, 2), (2, 0, 4), (3, 1, 4)]]
    rewards, values = normalize_rewards(args, samples)
    steps = Counter(sample.rollout_id // args.global_batch_size for sample in samples)
    assert list(steps.values()) == sizes and len(rewards) == len(samples)
    assert values == [0.5, 0.5, -0.5, -0.5, 0.5] + [0] * (len(samples) - 5)
    assert {sample.rollout_id for sample in samples} == {0, 1, 2, 3}
    assert [sum(sample.loss_mask) for sample in samples] == [3, 5, 2, 4, 4] + [0] * (len(samples) - 5)


def test_slimes_mean_over_all_rollouts_becomes_one_over_those_that_are_trained():
    samples = [slime_sample(rollout, reward, 2) for rollout, reward in enumerate([1, 0, 1, 1])]
    _, values = normalize_rewards(
        slime_layout(actor_num_gpus_per_node=1, rolltap_keep_uniform=False), samples
    )
    assert values == [1, -1, 0, 0]
    assert [sample.remove_sample for sample in samples] == [False, False, True, True]


@pytest.mark.parametrize(
    ("keys", "failure", "expected"),
    [({}, 0, [-1, -5]), ({}, 1, [1, 1]), ({"failure_reward": -0.5}, -0.5, [-0.5, -0.5])],
)
def test_a_failure_that_ended_first_gets_its_groups_lowest_reward_under_each_label(keys, failure, expected):
    samples = [slime_sample(0, failure, 2, "failed", label) for label in ("main", "critic")]
    samples += [slime_sample(1, -1, 2), slime_sample(1, -5, 2, label="critic"), slime_sample(2, -9, 2)]
    rewards, _ = normalize_rewards(slime_layout(actor_num_gpus_per_node=1, rolltap=keys), samples)
    assert rewards == [*expected, -1, -5, -9]


@pytest.mark.parametrize(
    ("status", "other_reward", "is_kept"),
    [("completed", -1, True), ("failed", 1, True), ("failed", -1, False), ("aborted", 1, False)],
)
def test_slimes_filter_keeps_a_group_only_if_it_will_have_an_advantage(status, other_reward, is_kept):
    group = [[slime_sample(0, 0, 2, status)], [slime_sample(1, other_reward, 2)]]
    assert keep_group(slime_layout(), group) == is_kept


def test_slimes_evaluation_leaves_out_excluded_rollouts():
    scored, excluded = slime_sample(0, 1, 2), slime_sample(1, 0, 0, "aborted")
    data = {
        "some": {"samples": [excluded, scored], "rewards": [0, 1]},
        "none": {"samples": [excluded], "rewards": [0]},
    }
    assert not drop_exclusions(0, Namespace(), data, None)
    assert data == {"some": {"samples": [scored], "rewards": [1]}}


def test_a_row_becomes_a_task():
    assert task_of('{"a": 1}', "ignored", None).fields == task_of({"a": 1}, None, None).fields == {"a": 1}
    assert task_of(None, "Why?", 7).fields == {"prompt": "Why?", "answer": 7}
    assert task_of(None, [user("Why?")], None).fields == {"messages": [user("Why?")]}
    with pytest.raises(SetupError, match="JSON object"):
        task_of("[1]", None, None)


def test_a_remote_agent_gets_a_gateway_on_the_nodes_address():
    for agent, host in (
        (ARN, "10.0.0.5"),
        ("http://127.0.0.1:1", "127.0.0.1"),
        ("module:function", "127.0.0.1"),
    ):
        with closing(
            Shim(DriverConfig().update(agent=agent), "m", "http://127.0.0.1:9", lambda: "10.0.0.5")
        ) as shim:
            assert shim.config.server.host == host


async def with_a_title(task, config):
    await trainees.ask(config, [user("short")])
    await trainees.ask(config, [user("long " * 100)])
    await trainees.ask(config, [user("name it")], "title")
    return {"reward": 1, "rewards": {"title": 0}}


async def play(rig, sampling=None, **keys):
    config = DriverConfig().update(agent="tests.trainers.test_shims:with_a_title", gateway=rig.url, **keys)
    with closing(Shim(config, keys.get("model_id", models.SMOLLM3), "unused", str)) as shim:
        rig.say("one", "two", "three")
        return await shim.run_rollout(
            task_of({}, None, None), "g", 0, training=True, step=0, sampling=sampling or {}
        )


async def test_long_rows_are_counted_and_labels_can_be_skipped(rig):
    played = await play(rig, {"max_new_tokens": 9, "stop": None}, max_length=50, skip_labels=("title",))
    assert (len(played.rows), played.cut, played.one_reward("verl")) == (1, 1, 1)
    assert rig.ledger[0].params["max_new_tokens"] == 9


async def test_what_a_trainer_cannot_take_is_refused(rig):
    with pytest.raises(SetupError, match="verl takes one reward"):
        (await play(rig)).one_reward("verl")
    with pytest.raises(SetupError, match="`ignore_eos`"):
        await play(rig, {"ignore_eos": True})
    with pytest.raises(SetupError, match="tokenizer"):
        await play(rig, model_id=models.SMOLLM2)


async def test_each_task_gets_the_grader_that_fits_it_whichever_comes_first(rig):
    with closing(Shim(DriverConfig().update(gateway=rig.url), models.SMOLLM3, "unused", str)) as shim:
        for answer, reply in (("Paris", "paris"), ("1000", "1,000")):
            rig.say(reply)
            played = await shim.run_rollout(
                task_of(None, "?", answer), "g", 0, training=True, step=0, sampling={}
            )
            assert played.rollout.reward == 1


async def with_a_fate(task, config):
    if task["fate"] != "silent":
        await trainees.ask(config, [user("Hello.")])
    if task["fate"] == "outage":
        raise rolltap.Unavailable("down")
    return {"reward": task["reward"]}


async def test_a_failure_gets_its_groups_lowest_reward_and_an_exclusion_has_no_rows(rig):
    rig.say(*["Hi."] * 4)
    tasks = [
        {"fate": "crash"},
        {"fate": "ok", "reward": -2},
        {"fate": "outage"},
        {"fate": "silent", "reward": 1},
    ]
    config = DriverConfig().update(agent=f"{__name__}:with_a_fate", gateway=rig.url)
    with closing(Shim(config, models.SMOLLM3, "unused", str)) as shim:
        results = await asyncio.gather(
            *(
                shim.run_rollout(task_of(task, None, None), "g", index, training=True, step=0, sampling={})
                for index, task in enumerate(tasks)
            )
        )
    assert [(result.rollout.cause, [row.reward for row in result.rows]) for result in results] == [
        ("agent_error", [-2]),
        (None, [-2]),
        ("unavailable", []),
        ("no_model_call", []),
    ]


async def with_turn_rewards(task, config):
    await trainees.ask(config, [user("Hello.")])
    return {"turn_rewards": [1]}


@rolltap.evaluator(group=True)
def of_a_group(task, results):
    return [0] * len(results)


@pytest.mark.parametrize(
    ("keys", "message"),
    [({}, "no rewards for turns"), ({"evaluator": f"{__name__}:of_a_group"}, "one by one")],
)
async def test_rewards_that_a_trainer_cannot_take_are_refused(rig, keys, message):
    rig.say("Hi.")
    config = DriverConfig().update(agent=f"{__name__}:with_turn_rewards", gateway=rig.url, **keys)
    with (
        closing(Shim(config, models.SMOLLM3, "unused", str)) as shim,
        pytest.raises(SetupError, match=message),
    ):
        await shim.run_rollout(task_of({}, None, None), "g", 0, training=True, step=0, sampling={})


@pytest.mark.real
def test_slime_corrects_the_samplers_gap_and_takes_no_constraint_for_one(rig):
    import torch

    args = Namespace(use_tis=True, custom_tis_function_path=TIS_HOOK, tis_clip=2.0, tis_clip_low=0)
    rig.say([500, 501], [502])
    reply = rig.chat([user("go")])
    rig.chat([user("go"), reply, user("on")], logit_bias={"502": 50})
    rig.finish(reward=1)
    [row] = rollouts_of(rolltap.read(rig.store))[0].rows
    trained = row.loss_mask.astype(bool)
    ratios = torch.tensor([0.5, 1.5, 4, 0.001, 0.001])
    loss, _, _ = weigh_tokens(
        args,
        pg_loss=torch.ones(5),
        train_log_probs=[torch.tensor(row.logprobs[trained]) + ratios.log()],
        rollout_log_probs=[torch.tensor(_logprobs(args, row)[trained])],
        loss_masks=[torch.ones(5)],
    )
    assert loss.tolist() == pytest.approx([0.5, 1.5, 2, 1, 1])
