"""Which tasks a step draws: by their sets' weights, and less often after uniform groups."""

import json
from collections import Counter, defaultdict
from functools import partial

import numpy as np
import pytest

import rolltap
from rolltap.errors import SetupError
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.tasks.task import MixedSet, Task
from rolltap_trainers.groups import Rollout
from rolltap_trainers.rows import Row
from rolltap_trainers.selection import Objective, weigh
from rolltap_trainers.sources.draw_log import outcomes_of
from rolltap_trainers.sources.draws import LOWEST_CHANCE, Draws, Streak
from tests.support import models, trainees
from tests.support.commands import invoke
from tests.support.rig import user

real = pytest.mark.real


def make_tasks(count, name=None, weight=1):
    part = MixedSet(name, weight) if name else None
    return [Task(f"{name or 'task'}/{number}", {}, "", set=part) for number in range(count)]


def names(picks):
    return [pick.task.id for pick in picks]


def drawn(draws, steps, uniform=()):
    """Return the IDs of each step's tasks, of which those in `uniform` give uniform groups."""
    steps_tasks = []
    for step in range(steps):
        steps_tasks.append(names(draws.of_step(step).picks))
        draws.record(step, {name: Streak(name in uniform) for name in steps_tasks[-1]})
    return steps_tasks


def released_order(count, groups, seed, step):
    """Return the positions of a step's tasks in the runs that earlier releases have stored."""
    epoch, part = divmod(step, count // groups)
    return (
        np.random.default_rng([seed, epoch]).permutation(count)[part * groups : (part + 1) * groups].tolist()
    )


@pytest.mark.parametrize(("count", "groups", "seed"), [(10, 3, 0), (4, 4, 1), (50, 8, 2**40)])
def test_with_no_uniform_group_the_order_is_that_of_stored_runs(count, groups, seed):
    draws = Draws(make_tasks(count), groups, seed, refill=2)
    for step in range(20):
        draw, order = draws.of_step(step), released_order(count, groups, seed, step)
        spares = np.random.default_rng([seed, step, 1]).choice(count, min(3 * groups, count), replace=False)
        assert names(draw.picks) == [f"task/{position}" for position in order]
        expected = [f"task/{position}" for position in spares if position not in order]
        assert names(draw.spares) == expected[: 2 * groups]
        draws.record(step, {})


def test_uniform_tasks_become_rare_but_never_vanish_and_one_signal_restores_them():
    tasks = make_tasks(40)
    uniform = {task.id for task in tasks[:20]}
    steps = drawn(Draws(tasks, 4, 0), 1500, uniform)
    counts = Counter(name for step in steps[500:] for name in step)
    assert all(len(set(step)) == 4 for step in steps) and len(counts) == 40
    rare = sum(counts[name] for name in uniform)
    assert rare / (counts.total() - rare) == pytest.approx(LOWEST_CHANCE, rel=0.2)

    steps = drawn(Draws(tasks, 4, 0, start=dict.fromkeys(uniform, Streak(9))), 1500)
    assert sum(name in uniform for step in steps[:20] for name in step) < 20
    assert sum(name in uniform for step in steps[-100:] for name in step) == pytest.approx(200, abs=10)


def test_sets_get_their_shares_whatever_their_sizes_and_their_groups():
    tasks = make_tasks(5, "a", 6) + make_tasks(300, "b", 3.5) + make_tasks(40, "c", 0.5)
    steps = drawn(Draws(tasks, 4, 0), 50, {task.id for task in tasks[:5]})
    for stop in (5, 50):
        counts = Counter(name[0] for step in steps[:stop] for name in step)
        assert counts == {"a": 12 * stop / 5, "b": 7 * stop / 5, "c": stop / 5}


def test_a_spare_comes_from_the_set_of_the_group_that_it_replaces():
    draw = Draws(make_tasks(9, "a") + make_tasks(9, "b"), 4, 0, refill=2).of_step(0)
    trained = set(names(draw.picks)[:3])
    [first] = draw.replacements(draw.picks, trained)
    [second] = draw.replacements([*draw.picks, first], trained)
    assert len({*names(draw.picks), first.task.id, second.task.id}) == 6
    assert first.task.set.name == second.task.set.name == "b"
    assert not draw.replacements([*draw.picks, first], trained | {first.task.id})


def test_only_rollouts_that_were_compared_are_evidence():
    statuses = {"whole": "cccc", "half": "ccxx", "alone": "cxxx", "none": "xxxx"}
    summaries, rollouts = [], []
    for task, letters in statuses.items():
        for attempt, letter in enumerate(letters):
            name, status = f"{task}-{attempt}", "completed" if letter == "c" else "excluded"
            summaries.append(RolloutSummary(name, task, attempt, status, 1.0))
            rollouts.append(Rollout(name, [Row.placeholder(name, 1.0, 1)], status, task))
    outcomes = outcomes_of(summaries, weigh(rollouts, Objective()), 4)
    assert outcomes == {"whole": Streak(1, 1), "half": Streak(0.5, 1)}


# A task's rollouts all get `fixed`, if it has that. Otherwise each gets a reward of its own.
TASKS = [{"id": f"t{n}", "prompt": f"Task {n}"} | ({"fixed": 1} if n < 8 else {}) for n in range(12)]
UNIFORM = {task["id"] for task in TASKS[:8]}
STEPS = 13


def score(task, result):
    return task.get("fixed", sum(map(ord, result["answer"])) / 1e6)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(fake_train):
    return partial(
        fake_train, tasks=TASKS, evaluator=score, val_size=0, steps=STEPS, run_id="r", curriculum=True
    )


def tasks_by_step(store, run_id="r"):
    steps = defaultdict(set)
    for row in rolltap.read(store, run_id=run_id).select(["split", "step", "task_id"]).to_pylist():
        if row["split"] == "train":
            steps[row["step"]].add(row["task_id"])
    return [steps[step] for step in sorted(steps)]


def even_order(steps=STEPS):
    return [{f"t{n}" for n in released_order(len(TASKS), 2, 0, step)} for step in range(steps)]


def starting_streaks(run):
    return json.loads((run.folder / "draws.jsonl").read_text().splitlines()[0])["streaks"]


@real
def test_the_reward_counts_the_tasks_that_were_passed_over(train, store):
    lines = train(steps=20).metrics
    steps = tasks_by_step(store)
    assert steps[:6] == even_order(6)
    assert sum(len(step & UNIFORM) for step in steps[10:]) < 12
    assert not any("drawn_reward" in line for line in lines[:6])
    # The uniform tasks score 1, and the others almost 0.
    for line, step in zip(lines, steps, strict=True):
        solved, passed_over = len(step & UNIFORM), line.get("passed_over", 0)
        assert line.get("drawn_reward", line["reward"]) == pytest.approx(solved / 2, abs=0.01)
        assert line["reward"] == pytest.approx((solved + passed_over) / (2 + passed_over), abs=0.01)
    assert sum(line.get("passed_over", 0) for line in lines) > 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_uniform": True}, "which --keep-uniform learns from"),
        ({"estimator": "reinforce"}, "which --estimator reinforce learns from"),
        ({"teacher": "big", "estimator": "none"}, "which --teacher learns from"),
        ({"estimator": "mine:estimate", "group_size": 1}, "Give --group-size 2 or more"),
        ({"backend": "verl"}, "cannot honour --curriculum"),
    ],
)
def test_a_curriculum_is_refused_where_it_has_no_meaning(train, settings, message):
    with pytest.raises(SetupError, match=message):
        train(**settings)


async def rewarded_by_turn(task, config):
    """Every rollout earns 1 in all, and those of a task without `fixed` earn it in the first of two turns."""
    first = await trainees.ask(config, [user(task["prompt"])])
    await trainees.ask(config, [user(task["prompt"]), first, user("Again.")])
    return {"reward": 1} if "fixed" in task else {"reward": 0, "turn_rewards": [1, 0]}


@real
def test_equal_totals_are_no_uniform_group_if_the_turns_differ(train):
    settings = {"agent": rewarded_by_turn, "evaluator": None}
    run = train(steps=6, **settings)
    lines = [json.loads(line) for line in (run.folder / "draws.jsonl").read_text().splitlines()[1:]]
    groups = {name: outcome[0] for line in lines for name, outcome in line["outcomes"].items()}
    assert groups == {task["id"]: task["id"] in UNIFORM for task in TASKS}


@real
def test_a_killed_run_draws_what_it_would_have_drawn(train, learner, store, monkeypatch):
    settings = {"max_staleness": 2, "refill": 1}
    train(run_id="whole", **settings)
    whole = tasks_by_step(store, "whole")
    assert not all(even <= step for even, step in zip(even_order()[8:], whole[8:], strict=True))

    def die(version):
        if version == "11":
            raise RuntimeError("killed")

    async def save_nothing(loop):
        await loop.sampler.cancel()

    # As after `kill -9`, the log is ahead of the checkpoint, and ends in the middle of a line.
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr("rolltap_trainers.steps.Loop._save_before_stopping", save_nothing)
        patch.setattr(learner, "on_publish", die)
        train(save_every=8, **settings)
    with (store / "runs/r/draws.jsonl").open("a") as log:
        log.write('{"type":"st')
    train(**settings)
    assert tasks_by_step(store) == whole


@real
def test_a_run_from_before_the_curriculum_resumes_in_its_order_and_not_with_the_flag(train, store):
    train(steps=6, curriculum=False)
    log = store / "runs/r/rollouts.jsonl"
    first, rest = log.read_text().split("\n", 1)
    identity = json.loads(first)
    identity["parts"].pop("--curriculum", None)
    log.write_text(f"{json.dumps(identity)}\n{rest}")
    with pytest.raises(SetupError, match="another --run-id"):
        train()
    train(curriculum=False)
    assert tasks_by_step(store) == even_order()


@real
def test_a_run_does_not_resume_without_its_log(train):
    (train(steps=3).folder / "draws.jsonl").unlink()
    with pytest.raises(SetupError, match=r"draws\.jsonl lacks some of the first 3 steps"):
        train()


@pytest.fixture
def evaluate(make_rig, store):
    rig = make_rig(model=models.SMOLLM2)

    def run(tasks, **settings):
        rig.say(*(f"Reply {'x' * number}" for number in range(200)))
        defaults = {"model": models.SMOLLM2, "engine": rig.engine.url, "evaluator": score, "attempts": 4}
        return rolltap.evaluate(tasks, store=store, **defaults | settings)

    return run


@real
def test_a_run_starts_from_the_evaluations_before_it_and_not_from_later_ones(train, evaluate, store, capsys):
    # The evaluation has another task under the ID t7.
    tasks = [*TASKS[:7], TASKS[7] | {"prompt": "Another"}, *TASKS[8:]]
    report = evaluate(tasks)
    held_out = TASKS[:1]
    run = train(steps=2, val_tasks=held_out, val_size=None)
    assert starting_streaks(run) == {f"t{number}": [2, 1] for number in range(1, 7)}
    assert f"In {report.run_id}, 6 of 10 training tasks had equal rewards" in capsys.readouterr().out
    train(run_id="whole", steps=6, val_tasks=held_out, val_size=None)

    evaluate(TASKS, attempts=8)
    train(steps=6, val_tasks=held_out, val_size=None)
    assert tasks_by_step(store) == tasks_by_step(store, "whole")
    assert starting_streaks(train(run_id="later", steps=2)) == {name: [4, 1] for name in UNIFORM}


def other_score(task, result):
    return score(task, result)


@real
def test_an_evaluation_that_is_unlike_the_run_is_no_evidence(train, evaluate, capsys):
    tasks = TASKS[6:10]
    for settings in ({"temperature": 0}, {"max_tokens": 50}, {"attempts": 1}, {"evaluator": other_score}):
        evaluate(tasks, **{"attempts": 2} | settings)
    assert starting_streaks(train(tasks=tasks, steps=2)) == {}
    said = " ".join(capsys.readouterr().out.split())
    assert "is not used: it differs from this run in --evaluator." in said
    assert "is not used: it made one attempt at each task" in said
    assert "is not used: its --max-tokens is 50, below this run's" in said
    assert "Earlier evaluations that are not used either: 1." in said


@real
def test_the_two_commands_start_a_curriculum_on_the_in_process_engine(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in TASKS[6:10]))
    flags = ["tasks.jsonl", "--model", tiny_model, "--evaluator", f"{__name__}:score", "--max-tokens", 3]
    invoke("eval", *flags, "--attempts", 8, "--run-id", "before")
    output = invoke("train", *flags, "--curriculum", "--steps", 1, "--groups", 2, "--val-size", 0)
    assert "In before, 2 of 4 training tasks had equal rewards" in output
    [log] = tmp_path.glob("rolltap-store/runs/*/draws.jsonl")
    assert json.loads(log.read_text().splitlines()[0])["streaks"].keys() == {"t6", "t7"}


@real
def test_an_evaluation_with_rewards_for_turns_is_no_evidence_of_uniform_groups(train, evaluate):
    settings = {"agent": sometimes_by_turn, "evaluator": None}
    evaluate(TASKS[6:10], attempts=2, concurrency=1, **settings)
    assert starting_streaks(train(tasks=TASKS[6:10], steps=2, **settings)).keys() == {"t6", "t7"}


async def sometimes_by_turn(task, config):
    if task["id"] != "t9":
        return await rewarded_by_turn(task, config)
    return {"reward": len((await trainees.ask(config, [user("Go.")]))["content"])}
