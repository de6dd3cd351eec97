"""Tests TRL's reward functions as evaluators, and sums of several evaluators with weights."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import rolltap
from rolltap.config import DriverConfig
from rolltap.errors import RewardError, SetupError, TooManyExclusions
from rolltap.rewards.weighting import Term, weighted_sum
from rolltap.rollouts.identity import _digest, _module_code, identify
from rolltap.sessions.records import Reward
from rolltap.utils.weights import split_weight
from tests.support import evals, trainees
from tests.support.commands import invoke
from tests.support.provider import provider
from tests.support.rig import think, user

TEXT = {"id": "a", "prompt": "6 x 7?", "answer": "42"}
CHAT = TEXT | {"prompt": [user("6 x 7?")]}
HERE = __name__


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluate(replies, tasks, evaluator, **settings):
    """Return each rollout's status, reward and metrics, with a provider that gives these replies in order."""
    waiting = list(replies)
    settings |= {"evaluator": evaluator, "attempts": len(replies) // len(tasks)}
    with provider(lambda body: waiting.pop(0)) as served:
        rolltap.evaluate(tasks, model="policy", base_url=served.url, concurrency=1, **settings)
    return stored()


def stored():
    rows = rolltap.read("rolltap-store").to_pylist()
    return [(row["status"], row["reward"], json.loads(row["metadata"]).get("metrics")) for row in rows]


def rewards(outcomes):
    return [reward for _, reward, _ in outcomes]


def is_right(completions, answer, **kwargs):
    return [completion == expected for completion, expected in zip(completions, answer, strict=True)]


async def length(prompts, completions):
    return np.array([len(completion) for completion in completions])


@pytest.mark.parametrize(
    ("task", "prompt", "completion"),
    [
        (TEXT, "6 x 7?", "42"),
        ({"question": "6 x 7?"}, "6 x 7?", "42"),
        (CHAT, [user("6 x 7?")], [{"role": "assistant", "content": "42"}]),
        (
            {"messages": [user("6 x 7?"), {"role": "assistant", "content": "It is 42."}]},
            [user("6 x 7?")],
            [{"role": "assistant", "content": "42"}],
        ),
    ],
)
def test_prompts_and_completions_have_the_tasks_shape(task, prompt, completion):
    calls = []

    def reward(**kwargs):
        calls.append(kwargs)
        return [1]

    evaluate(["42"], [task], reward)
    [keywords] = calls
    columns = {name: [value] for name, value in task.items() if name != "prompt"}
    assert callable(keywords.pop("log_metric")) and callable(keywords.pop("log_extra"))
    assert keywords == columns | {"prompts": [prompt], "completions": [completion]}


def test_each_of_several_evaluators_is_weighted_and_is_a_metric():
    assert evaluate(["42", "It is 42", "7"], [TEXT], ["math", (is_right, 2), (length, -0.25)]) == [
        ("completed", 2.5, {"math": 1, "is_right": 1, "length": 2}),
        ("completed", -1, {"math": 1, "is_right": 0, "length": 8}),
        ("completed", -0.25, {"math": 0, "is_right": 0, "length": 1}),
    ]


def test_flags_the_project_file_and_score_take_several_evaluators():
    with provider(lambda body: "42") as served:
        flags = ["--evaluator", "math", "--evaluator", f"{HERE}:length=0.5", "--run-id", "flags"]
        report = evals.evaluate([TEXT], *evals.on_provider(served), *flags).report
        assert (report["mean_reward"], report["graders"]) == (2, {"math": 1, f"{HERE}:length": 1})
        Path("rolltap.toml").write_text(f'evaluator = ["exact=3", ["{HERE}:is_right", 2]]')
        assert evals.evaluate([TEXT], *evals.on_provider(served)).report["mean_reward"] == 5
    invoke("score", "rolltap-store", "--run-id", "flags")
    assert rewards(stored()) == [5, 5]
    invoke("score", "rolltap-store", "--all", "--evaluator", "math=-1", "--evaluator", f"{HERE}:length")
    assert rewards(stored()) == [1, 1]


def only_with_a_unit(completions, unit, **kwargs):
    return [None if name is None else name in text for text, name in zip(completions, unit, strict=True)]


def test_none_leaves_a_part_out_and_a_missing_column_is_none():
    tasks = [TEXT | {"unit": "kg"}, TEXT | {"id": "b"}]
    expected = [
        ("completed", 2, {"math": 1, "only_with_a_unit": 1}),
        ("completed", 1, {"math": 1}),
    ]
    assert evaluate(["42 kg", "42 kg"], tasks, ["math", only_with_a_unit]) == expected
    invoke("score", "rolltap-store", "--evaluator", "math", "--evaluator", f"{HERE}:only_with_a_unit")
    assert stored() == expected


def cost(completions, **kwargs):
    if completions == ["down"]:
        raise rolltap.Unavailable("The price list is down.")
    return {"none": [None], "nan": [float("nan")], "two": [1, 1]}.get(completions[0]) or [
        -int(completions[0])
    ]


@pytest.mark.parametrize("evaluator", [cost, [cost, (cost, 0)]], ids=["alone", "in a sum"])
def test_no_failure_of_a_reward_function_beats_a_wrong_answer(evaluator):
    outcomes = evaluate(["1", "crash", "none", "nan", "two", "3"], [TEXT], evaluator)
    assert [status for status, _, _ in outcomes] == ["completed", *["failed"] * 4, "completed"]
    assert rewards(outcomes) == [-1, -3, -3, -3, -3, -3]


def test_breaking_a_penalty_forfeits_the_other_parts():
    assert rewards(evaluate(["42", "It is 42"], [TEXT], [("math", 50), cost])) == [8, 0]


def test_a_rollout_is_not_scored_while_one_part_is_down():
    with pytest.raises(TooManyExclusions):
        evaluate(["42", "down"], [TEXT], ["math", cost])
    assert [outcome[:2] for outcome in stored()] == [("completed", -41), ("excluded", None)]


@pytest.mark.parametrize(
    ("evaluator", "reason"),
    [
        (lambda completions, **kwargs: [None], "the set-up is at fault. Each reward function returned None"),
        (
            ["math", lambda completions, **kwargs: 1],
            "the set-up is at fault.* one reward for each completion",
        ),
        (lambda completion_ids, **kwargs: [1], "a provider gives no tokens"),
    ],
)
def test_a_reward_function_that_never_works_stops_the_run(evaluator, reason):
    with pytest.raises(SetupError, match=reason):
        evaluate(["42"], [TEXT], evaluator)
    assert rewards(stored()) == [None]


@pytest.mark.parametrize(
    ("evaluator", "reason"),
    [
        (lambda completions, solution, **kwargs: [], "needs `solution`, which no task has"),
        ("math=half", "The weight in 'math=half' is not a number"),
        ([("math", float("inf"))], "is not a number"),
        (("math", 2), r"\(name, weight\) pairs"),
        (["math", "maths=2"], "There is no grader 'maths'"),
    ],
)
def test_a_bad_evaluator_is_refused_before_any_rollout(evaluator, reason):
    with pytest.raises(SetupError, match=reason):
        evaluate(["42"], [TEXT], evaluator)
    assert not Path("rolltap-store").exists()


@rolltap.evaluator(group=True)
def shortest(completions, log_metric, **kwargs):
    log_metric("size", len(completions))
    return [len(text) == min(map(len, completions)) for text in completions]


def test_a_part_may_score_the_whole_group_and_a_rollout_that_breaks_another_part_fails_alone():
    assert evaluate(["10", "x", "300"], [TEXT], [(shortest, 20), cost]) == [
        ("completed", 10, {"shortest": 1, "shortest/size": 2, "cost": -10}),
        ("failed", -300, None),
        ("completed", -300, {"shortest": 0, "shortest/size": 2, "cost": -300}),
    ]


def test_parts_of_one_name_have_a_metric_each():
    def constant(completions, value, **kwargs):
        return [value]

    evaluators = [partial(constant, value=1), partial(constant, value=2)]
    assert evaluate(["42"], [TEXT], evaluators) == [("completed", 3, {"constant": 1, "constant_2": 2})]


async def weighing(task, config):
    messages = [*task["prompt"], await trainees.ask(config, task["prompt"])]
    await trainees.ask(config, [*messages, {"role": "tool", "tool_call_id": "c", "content": "3 kg"}])


def test_a_completion_holds_an_agents_tool_calls_and_their_results():
    call = {"id": "c", "type": "function", "function": {"name": "weigh", "arguments": '{"item": "cat"}'}}
    replies = [{"content": "", "tool_calls": [call]}, "It is 3 kg."]
    seen = []
    with provider(lambda body: replies.pop(0)) as served:
        settings = {"agent": weighing, "evaluator": lambda completions: seen.extend(*completions) or [1]}
        rolltap.evaluate([CHAT], model="policy", base_url=served.url, **settings)
    assert [message["content"] for message in seen] == ["", "3 kg", "It is 3 kg."]
    assert seen[0]["tool_calls"][0]["function"] == {"name": "weigh", "arguments": {"item": "cat"}}


def on_gateway(rig, evaluator, **settings):
    task = {"prompt": [user("6 x 7?")], "solution": "$42$"}
    settings |= {"attempts": len(rig.engine.script), "concurrency": 1}
    report = rolltap.evaluate([task], gateway=rig.url, evaluator=evaluator, **settings)
    rows = [rig.rows(rollout.session_id)[0] for rollout in report.results[0].rollouts]
    return [json.loads(row["metadata"])["metrics"] for row in rows]


def test_trls_own_functions_see_the_thinking_and_the_tokens(rig):
    from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward

    rig.say(think("Six sevens.", "42"), "42", "<think>\n" + " and" * 99)
    evaluators = [think_format_reward, get_soft_overlong_punishment(40, 40), get_repetition_penalty_reward(1)]
    metrics = on_gateway(rig, evaluators, max_tokens=30)
    for sampled, is_well_formed, figures in zip(rig.ledger, [1, 0, 0], metrics, strict=True):
        assert figures == {
            "think_format_reward": is_well_formed,
            "soft_overlong_punishment_reward": -len(sampled.ids) / 40,
            "repetition_penalty_reward": pytest.approx(len(set(sampled.ids)) / len(sampled.ids) - 1),
        }


@pytest.mark.real
def test_trls_accuracy_rewards_work_by_name(rig):
    rig.say(think("Six sevens.", "\\boxed{42}"), "\\boxed{42}", think("Hm.", "\\boxed{41}"))
    metrics = on_gateway(rig, ["trl.rewards:accuracy_reward", "trl.rewards:reasoning_accuracy_reward"])
    scores = [(figures["accuracy_reward"], figures["reasoning_accuracy_reward"]) for figures in metrics]
    assert scores == [(1, 1), (1, 0), (0, 0)]
    assert metrics[2]["accuracy_reward/answer_parsed"] == "[41, '41']"


def test_rewards_for_labels_and_turns_are_added_too():
    first = Term("a", 2, Reward(1, {"critic": 3}, [1, None, None], reason="Good."))
    second = Term("b", -1, Reward(0.5, None, [0.5, 1, None]))
    assert weighted_sum([first, second]) == Reward(
        1.5, {"critic": 5.5}, [1.5, -1, None], reason="a: Good.", metrics={"a": 2, "b": 2}
    )
    by_number = Term("c", 2, Reward(0, None, {"1": 1}))
    assert weighted_sum([by_number, by_number]).turn_rewards == {"1": 4}
    for other in ([1], {"chatcmpl-1": 1}):
        for term in (first, by_number):
            with pytest.raises(RewardError, match="cannot be added"):
                weighted_sum([term, Term("d", 1, Reward(0, None, other))])


def identity_of(*evaluators):
    parts = identify([], DriverConfig(evaluator=evaluators).settings()).parts
    return parts["--evaluator"], parts.get("the evaluator's code")


def test_one_evaluator_is_identified_by_its_name_alone_and_a_sum_by_its_weights_too():
    spec = f"{HERE}:length"
    assert identity_of() == (_digest(None), None)
    assert identity_of("math") == (_digest("math"), None)
    assert identity_of(spec) == (_digest(spec), _module_code(HERE).digest)
    assert identity_of("math", f"{spec}=2") != identity_of("math", f"{spec}=3")
    assert identity_of("math", f"{spec}=2")[1] == _module_code(HERE).digest


def test_a_shim_gets_evaluators_with_absolute_paths_and_takes_one_or_several():
    config = DriverConfig.from_shim_keys({"evaluator": ["math", "a=b/rewards.py:f=0.5"]}).absolute()
    assert list(map(split_weight, config.evaluator)) == [("math", 1), (f"{Path.cwd()}/a=b/rewards.py:f", 0.5)]
    assert DriverConfig.from_shim_keys({"evaluator": "math"}).evaluator == ("math",)
