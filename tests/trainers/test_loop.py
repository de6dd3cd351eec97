"""`rolltap.train` and its loop, with a fake learner: its folder, outages, stops and asynchronous steps."""

import asyncio
import errno
import json
import signal
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest

import rolltap
from rolltap.errors import EngineUnavailable, SetupError, StoreUnavailable, TooManyExclusions
from rolltap.train_config import (
    FromExamples,
    FromStore,
    FromTasks,
    Local,
    RecipeBackend,
    Tinker,
    TrainConfig,
)
from rolltap.utils import retry
from tests.support import models, trainees
from tests.support.commands import invoke
from tests.support.fake_learner import weights_in
from tests.support.rig import user

TASKS = [{"prompt": f"Task {number}"} for number in range(10)]


async def answer(task, config):
    return {"answer": (await trainees.ask(config, [user(task["prompt"])]))["content"]}


def checksum(task, result):
    return sum(map(ord, result["answer"]))


@pytest.fixture
def train(fake_train):
    """Train on one group of two in each step, with Rolltap's own agent."""
    return partial(fake_train, TASKS, evaluator=checksum, groups=1, val_size=0, run_id="r")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "run"


def sessions_by_step(store, split="train"):
    """Return the sessions that the run's ID selects, in the form of a FakeLearner's weights."""
    sessions = defaultdict(set)
    for row in rolltap.read(store, run_id="r").to_pylist():
        if row["split"] == split:
            sessions[row["step"]].add(row["session_id"])
    return [sorted(sessions[step]) for step in sorted(sessions)]


def checkpoints(store):
    return {int(folder.name[5:]): weights_in(folder) for folder in store.glob("runs/r/checkpoints/step-*")}


async def test_lists_and_functions_train_inside_a_running_event_loop(fake_train, learner, store):
    lengths = {}

    def length(task, result):
        return lengths.setdefault(result["answer"], len(lengths))

    def best_wins(groups):
        return [(rewards == rewards.max()) * 1.0 for rewards in groups]

    run = fake_train(
        TASKS, agent=answer, evaluator=length, estimator=best_wins, val_tasks=[{"prompt": "New"}], steps=2
    )

    assert isinstance(run, rolltap.Run) and run.folder == store / "runs" / run.id
    assert run.model == str(run.folder / "model") and weights_in(Path(run.model)) == learner.weights
    before, *steps, after = run.metrics
    assert [(line["step"], line["val_scored"]) for line in (before, after)] == [(0, 1), (2, 1)]
    assert [(line["step"], line["loss"]) for line in steps] == [(0, 1), (1, 0.5)]
    assert learner.published == ["0", "1", "2"]
    for line, rows in zip(steps, learner.updates, strict=True):
        assert line["reward"] == sum(row.reward for row in rows) / 4
        assert sorted(row.advantage for row in rows) == [0, 0, 1, 1]
        assert {row.oldest_version() for row in rows} == {line["step"]}


def test_a_runs_settings_are_readable_and_its_logs_are_json_lines(train):
    secrets = {"admin_key": "made-up-admin", "judge_url": "https://me:made-up-password@judge.invalid/v1"}
    run = train(steps=2, learning_rate=0.5, **secrets)
    text = (run.folder / "config.json").read_text()
    assert '\n  "learning_rate": 0.5,\n' in text and "made-up" not in text
    expected = {
        "model": models.SMOLLM2,
        "backend": "local",
        "steps": 2,
        "evaluator": [f"{__name__}:checksum"],
    }
    assert run.config == json.loads(text) and expected.items() <= run.config.items()

    logs = {path.name: path.read_text() for path in run.folder.glob("*.jsonl")}
    lines = {name: [json.loads(line) for line in log.splitlines()] for name, log in logs.items()}
    assert lines["metrics.jsonl"] == run.metrics and len(run.metrics) == 2
    assert {type(value) for line in run.metrics for value in line.values()} == {int, float, type(None)}
    assert [line["step"] for line in lines["rollouts.jsonl"] if line["type"] == "stepped"] == [1, 2]


def test_the_train_table_outranks_the_top_of_the_project_file(learner, tasks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rolltap.toml").write_text(
        f'model = "{models.SMOLLM2}"\nevaluator = "{__name__}:checksum"\nmax_tokens = 9\ngroups = 3\n'
        '[eval]\ntasks = "other.jsonl"\ntemperature = 0.1\nlimit = 1\n'
        '[train]\ntasks = "tasks.jsonl"\nmax-tokens = 5\ngroup_size = 2\nsteps = 7\n'
        'val_tasks = "other.jsonl"\n'
    )
    from_python = rolltap.train(steps=1, val_size=0, run_id="python")
    invoke("train", "--steps", 1, "--val-size", 0, "--run-id", "command")
    expected = {"tasks": "tasks", "max_tokens": 5, "groups": 3, "steps": 1, "temperature": 1, "limit": None}
    assert expected.items() <= from_python.config.items()
    assert rolltap.Run(Path("rolltap-store"), "command").config == from_python.config | {"run_id": "command"}
    assert [len(rows) for rows in learner.updates] == [6, 6]

    Path("rolltap.toml").write_text("[train]\nattempts = 2\n")
    with pytest.raises(SetupError, match="`attempts`, which is no flag of `rolltap train`"):
        rolltap.train(TASKS)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"backend": Tinker(), "source": FromStore(path="store")}, "tinker cannot honour --from"),
        ({"backend": RecipeBackend(), "source": FromStore(path="store")}, "verl cannot honour --from"),
        ({"backend": Tinker(), "source": FromExamples(path="a"), "loss": "sft"}, "cannot honour --from"),
        ({"backend": RecipeBackend(), "source": FromTasks(teacher="big")}, "verl cannot honour --teacher"),
        ({"backend": Tinker(), "source": FromTasks(temperature=0.5)}, "cannot honour --temperature"),
        ({"backend": Local(), "loss": "sft"}, "Give a store or a file of chats with --from"),
        ({"backend": Local(), "source": FromExamples(path="chats.jsonl")}, "--loss sft imitates examples"),
        ({"backend": Local(), "source": FromStore(path="store", follow=True)}, "URL as --engine"),
    ],
)
def test_a_config_whose_parts_do_not_go_together_cannot_be_made(parts, message):
    with pytest.raises(SetupError, match=message):
        TrainConfig(**parts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "verl", "teacher": "big"}, "verl cannot honour --teacher"),
        ({"backend": "tinker", "gpus": 2}, "tinker cannot honour --gpus"),
        ({"backend": "best"}, "`backend` cannot be 'best'"),
        ({"follow": True}, "--follow has no effect without --from"),
        ({"step": 3}, "no setting `step`"),
        ({"val_tasks": TASKS[:2], "val_size": 3}, "has only 2 to validate on"),
        ({"val_tasks": TASKS[:2], "val_size": 0}, "--val-tasks has no effect with --val-size 0"),
    ],
)
def test_python_gets_the_commands_checks_before_anything_is_written(train, store, settings, message):
    with pytest.raises(SetupError, match=message):
        train(**settings)
    assert not store.exists()


def test_validation_takes_as_many_tasks_as_it_is_told_at_the_steps_it_is_told(train):
    lines = train(steps=3, val_size=3, val_every=2).metrics
    assert {line["step"]: line["val_scored"] for line in lines if "val_scored" in line} == {0: 3, 2: 3, 3: 3}


def test_a_run_with_too_few_tasks_to_hold_out_says_so(fake_train, caplog):
    [line] = fake_train(TASKS[:7], evaluator=checksum, steps=1, val_every=2).metrics
    assert "val_reward" not in line and "There will be no validation" in caplog.text


@pytest.mark.parametrize(("limit", "stops", "warns"), [(2, True, False), (1, False, True), (3, False, False)])
def test_a_first_step_that_is_mostly_cut_off_is_reported(
    train, learner, monkeypatch, caplog, limit, stops, warns
):
    # The fake engine's replies have three tokens.
    monkeypatch.setattr(TrainConfig, "max_tokens", 2)
    refusal = pytest.raises(SetupError, match=r"2 of the first 2 rollouts were cut off.*enable_thinking")
    with refusal if stops else nullcontext():
        train(steps=1, max_tokens=limit)
    assert (not learner.updates, "cut off" in caplog.text) == (stops, warns)


def test_an_engine_that_is_down_when_its_weights_are_ready_is_waited_for(train, learner, store):
    def go_down():
        learner.engine.outage = 3 if len(learner.weights) == 1 else 0

    learner.on_update = go_down
    run = train(steps=3)
    assert learner.published == ["0", "1", "2", "3"]
    assert [line["rows"] for line in run.metrics] == [2, 2, 2]
    assert sessions_by_step(store) == learner.weights and rolltap.read(store).num_rows == 6


@pytest.mark.parametrize(("step", "phase"), [(0, "validation"), (1, "train"), (2, "train")])
def test_a_step_is_sampled_again_from_the_trained_weights_once_its_engine_is_back(
    train, learner, store, step, phase
):
    async def crashing_once(task, config):
        is_due = ("validation" if task["prompt"].startswith("New") else "train") == phase
        if is_due and learner.published == [str(version) for version in range(step + 1)]:
            learner.engine.outage, learner.engine.version = 2, "default"
        return await answer(task, config)

    val_tasks = [{"prompt": "New 1"}, {"prompt": "New 2"}]
    run = train(agent=crashing_once, steps=3, val_tasks=val_tasks, val_size=2, val_every=2)
    assert learner.published == sorted(map(str, [0, 1, 2, 3, step]))
    assert [{row.oldest_version() for row in rows} for rows in learner.updates] == [{0}, {1}, {2}]
    assert sessions_by_step(store) == learner.weights
    # The run's ID selects the rollouts of each validation that is in the metrics, and no others.
    assert [line["val_scored"] for line in run.metrics if "val_scored" in line] == [2, 2, 2]
    assert list(map(len, sessions_by_step(store, "validation"))) == [2, 2, 2]


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("update", MemoryError),
        (signal.SIGINT, KeyboardInterrupt),
        (signal.SIGTERM, KeyboardInterrupt),
        ("tool", TooManyExclusions),
        ("engine", EngineUnavailable),
    ],
)
def test_a_run_saves_before_it_stops_and_resumes_from_there(
    train, learner, store, monkeypatch, capsys, fault, error
):
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 0)
    faults = [fault]

    def is_due(name):
        return name in faults and len(learner.weights) == 2

    def update():
        if is_due("update"):
            raise MemoryError

    async def agent(task, config):
        if is_due("tool"):
            raise rolltap.Unavailable("The tool is down.")
        learner.engine.outage = int(is_due("engine"))
        if is_due(signal.SIGINT) or is_due(signal.SIGTERM):
            signal.raise_signal(faults.pop())
            await asyncio.Event().wait()
        return await answer(task, config)

    learner.on_update = update
    with pytest.raises(error):
        train(agent=agent, steps=3, concurrency=1)
    assert "Saved at step 2" in capsys.readouterr().out
    saved = sessions_by_step(store)
    assert checkpoints(store) == {2: saved} and len(saved) == 2

    faults.clear()
    run = train(agent=agent, steps=3)
    assert learner.weights[:2] == saved and sessions_by_step(store) == learner.weights
    assert [line["step"] for line in run.metrics] == [0, 1, 2]


def test_a_step_that_an_error_ends_after_a_minibatch_is_not_learned_from_again(train, learner, store):
    def fail_halfway():
        if len(learner.weights) == 1:
            learner.weights.append(["half"])
            learner.optimizer_steps += 1
            raise MemoryError

    learner.on_update = fail_halfway
    with pytest.raises(MemoryError):
        train(steps=3)
    assert list(checkpoints(store)) == [2]
    run = train(steps=3)
    assert len(learner.weights) == 3 and learner.weights[1] == ["half"]
    assert [(line["step"], line.get("minibatches")) for line in run.metrics] == [(0, None), (1, 1), (2, None)]


def test_a_step_whose_weights_the_engine_never_took_is_saved_and_logged(train, learner, store, monkeypatch):
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 0)
    learner.on_update = partial(setattr, learner.engine, "outage", 1)
    with pytest.raises(EngineUnavailable):
        train(steps=3)
    assert checkpoints(store) == {1: sessions_by_step(store)}
    assert [line["step"] for line in rolltap.Run(store, "r").metrics] == [0]


def test_a_full_disk_at_a_checkpoint_is_a_plain_error_and_keeps_the_last_one(train, learner, store):
    def save():
        if len(learner.weights) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    learner.on_save = save
    with pytest.raises(StoreUnavailable, match=r"No space left on device\. Free some room"):
        train(steps=4, save_every=1)
    [(step, saved)] = checkpoints(store).items()
    assert step == 1

    learner.on_save = lambda: None
    train(steps=4, save_every=1)
    assert learner.weights[:1] == saved and sessions_by_step(store) == learner.weights
    assert sorted(checkpoints(store)) == [3, 4]


def spanning_agent(learner, *, interrupts=False):
    """Return an agent whose step 0 waits until steps 1 and 2 have sampled.

    Attempt 0 of its step 2 makes another call once version 2 is out, or else interrupts the run then.
    """
    sampled = Counter()
    later_steps_sampled, version_2 = asyncio.Event(), asyncio.Event()
    learner.on_publish = lambda version: version == "2" and version_2.set()

    async def agent(task, config):
        reply = await answer(task, config)
        step, attempt, _ = await trainees.own_session(config)
        sampled[step] += 1
        if sampled[1] == sampled[2] == 2:
            later_steps_sampled.set()
        if step == 0:
            await later_steps_sampled.wait()
        if (step, attempt) == (2, 0):
            await version_2.wait()
            if interrupts:
                signal.raise_signal(signal.SIGINT)
                await asyncio.Event().wait()
            await trainees.ask(config, [user("Now?")])
        return reply

    return agent


def test_rollouts_run_ahead_of_learning_and_span_versions(train, learner, store):
    run = train(agent=spanning_agent(learner), steps=5, max_staleness=2, admin_key=trainees.ADMIN_KEY)
    assert [line["staleness_max"] for line in run.metrics[:3]] == [0, 1, 2]
    assert all(line["staleness_max"] <= 2 and "dropped/stale" not in line for line in run.metrics)
    assert sessions_by_step(store) == learner.weights and list(map(len, learner.weights)) == [2] * 5
    assert rolltap.read(store).num_rows == 10 + 1
    rows = [row for row in rolltap.read(store, step=2).to_pylist() if row["attempt"] == 0]
    assert {span["version"] for row in rows for span in row["versions"]} == {"0", "2"}


def test_an_asynchronous_run_resumes_without_what_it_had_sampled_ahead(train, learner, store, capsys):
    settings = {"steps": 4, "max_staleness": 2, "admin_key": trainees.ADMIN_KEY}
    with pytest.raises(KeyboardInterrupt):
        train(agent=spanning_agent(learner, interrupts=True), **settings)
    assert "Saved at step 2" in capsys.readouterr().out
    run = train(agent=spanning_agent(learner), **settings)
    assert "Resuming r at step 2" in capsys.readouterr().out
    assert sessions_by_step(store) == learner.weights and list(map(len, learner.weights)) == [2] * 4
    assert [line["step"] for line in run.metrics] == list(range(4))
