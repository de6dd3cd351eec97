"""`rolltap.evaluate`, `train` and `compare`, and that the commands are the same thing."""

import asyncio
import http.client
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import chdir
from importlib import import_module
from pathlib import Path
from typing import get_type_hints

import aiohttp
import httpx
import openai
import pytest
import typer

import rolltap
import rolltap_trainers
from rolltap.api import training
from rolltap.api.given import settings_of
from rolltap.api.keywords import EvalKeywords, TrainKeywords
from rolltap.cli import app
from rolltap.config import DriverConfig
from rolltap.errors import without_credentials
from rolltap.rewards import chat_client
from rolltap.rollouts.identity import identify
from rolltap.utils.plugins import FunctionSpec
from tests.support import cheats
from tests.support.commands import invoke
from tests.support.processes import nowhere
from tests.support.provider import provider
from tests.support.rig import user

TASKS = [{"id": "b", "question": "2 + 5?", "answer": "7"}, {"id": "a", "question": "3 + 5?", "answer": "8"}]
PATCHED = [
    (httpx.Client, "send"),
    (httpx.AsyncClient, "send"),
    (aiohttp.ClientSession, "_request"),
    (http.client.HTTPConnection, "send"),
    (threading.Thread, "start"),
    (ThreadPoolExecutor, "submit"),
    (Future, "add_done_callback"),
    (subprocess.Popen, "__init__"),
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def task_file():
    Path("tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in TASKS))
    return "tasks.jsonl"


async def solve(task, config):
    async with openai.AsyncOpenAI(base_url=config.base_url, api_key=config.api_key) as client:
        reply = await client.chat.completions.create(model=config.model, messages=[user(task["question"])])
    return reply.choices[0].message.content


def evaluate(rig, replies, tasks=TASKS, **settings):
    """Run one rollout at a time, so that the replies meet the tasks in order."""
    rig.say(*replies)
    return rolltap.evaluate(tasks, gateway=rig.url, concurrency=1, **settings)


def flags_of(command):
    parameters = typer.main.get_command(app).commands[command].params
    return {flag for parameter in parameters for flag in parameter.opts if flag.startswith("--")}


async def test_it_takes_a_list_and_functions_in_a_running_loop(rig):
    def half_credit(task, result):
        return 0.5 * (result == task["answer"])

    loop = asyncio.get_running_loop()
    report = evaluate(rig, ["7", "6", "8", "8"], agent=solve, evaluator=half_credit, attempts=2)

    assert asyncio.get_running_loop() is loop
    assert (report.mean_reward, report.tasks, report.scored) == (0.375, 2, 4)
    assert [(result.task_id, result.task, result.mean_reward) for result in report.results] == [
        ("b", TASKS[0], 0.25),
        ("a", TASKS[1], 0.5),
    ]
    assert report.results[0].outputs == ["7", "6"]
    assert [(rollout.attempt, rollout.reward) for rollout in report.results[0].rollouts] == [(0, 0.5), (1, 0)]


def test_two_reports_are_compared_task_by_task(rig):
    before, after = evaluate(rig, ["7", "0"]), evaluate(rig, ["7", "8"])
    comparison = rolltap.compare(before, after)
    assert isinstance(comparison, rolltap.Comparison)
    assert (comparison.mean_a, comparison.mean_b, comparison.difference) == (0.5, 1, 0.5)
    assert [(change.task_id, change.a, change.b) for change in comparison.changed] == [("a", 0, 1)]
    assert rolltap.compare(before.run_id, after.run.folder) == comparison


def test_the_exported_types_are_those_that_users_get(rig):
    received = {}

    async def agent(task, config):
        received["config"] = config
        return await solve(task, config)

    def evaluator(task, result, conversation):
        received["conversation"] = conversation
        return result == task["answer"]

    report = evaluate(rig, ["7", "6"], TASKS[:1], agent=agent, evaluator=evaluator, attempts=2, split="train")
    assert type(received["config"]) is rolltap.AgentConfig
    assert type(received["conversation"]) is rolltap.Conversation
    assert (type(report), type(report.run)) == (rolltap.Report, rolltap.Run)
    assert type(report.results[0]) is rolltap.TaskResult
    assert type(report.results[0].rollouts[0]) is rolltap.RolloutSummary
    selection = rolltap_trainers.select(rolltap.read(rig.store))
    assert (type(selection), type(selection.rows[0])) == (rolltap_trainers.Selection, rolltap_trainers.Row)


def test_each_exported_name_can_be_imported_and_completed():
    assert [getattr(rolltap, name).__name__ for name in rolltap.__all__] == rolltap.__all__
    assert set(rolltap.__all__) <= set(dir(rolltap))


@pytest.mark.parametrize(("command", "keywords"), [("eval", EvalKeywords), ("train", TrainKeywords)])
def test_the_keywords_are_the_flags(command, keywords):
    hints = {
        f"--{name.removesuffix('_').replace('_', '-')}": hint
        for name, hint in get_type_hints(keywords).items()
    }
    # A report is returned, and not printed.
    assert hints.keys() == flags_of(command) - {"--json"}
    types = {f"--{setting.flag}": setting.type for setting in settings_of(command).values()}
    for kind in (int, float, bool):
        flags = {flag for flag in hints if types[flag] in (kind, kind | None)}
        assert {flag for flag, hint in hints.items() if hint is kind} == flags


def test_evaluate_has_the_commands_defaults(rig, task_file):
    rig.say("7", "8")
    invoke("eval", task_file, "--gateway", rig.url, "--concurrency", 1, "--run-id", "command")
    report = evaluate(rig, ["7", "8"], task_file, run_id="function")
    of_command = json.loads(Path("rolltap-store/runs/command/config.json").read_text())
    assert report.run.config == of_command | {"run_id": "function"}
    assert (of_command["attempts"], of_command["max_excluded"]) == (1, 0.05)


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("tasks.jsonl", {"tasks": "tasks.jsonl"}),
        ("tasks.jsonl --backend verl --kl 0.1", {"tasks": "tasks.jsonl", "backend": "verl", "kl": 0.1}),
        ("--from tasks.jsonl --loss sft", {"from_": Path("tasks.jsonl"), "loss": "sft"}),
    ],
    ids=["tasks", "verl", "examples"],
)
def test_train_has_the_commands_defaults(monkeypatch, task_file, flags, keywords):
    configs = []
    make_config = training.train_config

    def stop_at_the_config(*arguments, **options):
        configs.append(make_config(*arguments, **options))
        raise InterruptedError

    monkeypatch.setattr(training, "train_config", stop_at_the_config)
    with pytest.raises(InterruptedError):
        invoke("train", "--model", "m", *flags.split())
    with pytest.raises(InterruptedError):
        rolltap.train(model="m", **keywords)
    assert configs[0] == configs[1]


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        ("evaluate", {"atempts": 2}, "no setting `atempts`"),
        ("evaluate", {"attempts": "many"}, "`attempts` cannot be 'many'"),
        ("evaluate", {"attempts": 0}, "at least 1"),
        ("evaluate", {"json": True}, "as_json"),
        ("evaluate", {"steps": 2}, "no setting `steps`"),
        ("train", {"group_size": 1}, "--group-size 2 or more"),
        ("train", {"backend": "tinker", "kl": 0.1}, "--kl"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(function, settings, message):
    with pytest.raises(rolltap.SetupError, match=message):
        getattr(rolltap, function)(TASKS, model="m", **settings)
    assert list(Path().iterdir()) == []


def test_an_evaluator_that_is_named_is_imported_again_after_an_edit_or_in_another_folder(rig, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    reports = []
    for folder, reward in (("c", 1), ("c", 2), ("d", 3)):
        Path(folder).mkdir(exist_ok=True)
        with chdir(folder):
            Path("edited_reward.py").write_text(f"def grade(task, result): return {reward}")
            reports.append(evaluate(rig, ["7", "8"], evaluator="edited_reward:grade"))
    assert [report.mean_reward for report in reports] == [1, 2, 3]
    # Each report's store was relative to a folder that has since been left.
    assert rolltap.compare(reports[0], reports[2]).difference == 2
    with pytest.raises(rolltap.SetupError, match="Cannot compare None"):
        rolltap.compare(reports[0], None)


def test_a_function_whose_file_may_have_changed_since_its_import_resumes_only_by_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "imported_reward.py"
    path.write_text("def grade(task, result): return 1")
    config = DriverConfig(evaluator=(FunctionSpec.of(import_module("imported_reward").grade),))
    os.utime(path, (0, 0))
    assert identify([], config.settings()).is_complete
    os.utime(path, (2**32, 2**32))
    assert not identify([], config.settings()).is_complete


def test_no_password_or_key_reaches_a_runs_files_or_an_error(monkeypatch):
    monkeypatch.setattr(chat_client, "_FIRST_DELAY", 0)
    Path("rubric.toml").write_text('[[criteria]]\nname = "right"\ntext = "Is it right?"')
    program = Path(cheats.__file__)
    with provider(lambda body: 503 if body["model"] == "judge" else "7") as served:
        url = served.url.replace("://", "://me:MADEUP@MADEUP@")
        with pytest.raises(rolltap.TransientError) as raised:
            rolltap.evaluate(
                [{"prompt": "2 + 5?", "hanging": "unused"}],
                model="policy",
                base_url=url,
                agent_command=f"env MY_TOKEN=MADEUP {sys.executable} -S -P {program}",
                evaluator="rubric",
                rubric="rubric.toml",
                judge_url=url,
                judge_model="judge",
            )
    assert served.requests[0]["model"] == "policy" and served.keys[0].startswith("Basic ")
    files = [path.read_bytes() for path in Path("rolltap-store").rglob("*") if path.is_file()]
    assert b"The judge at" in b"".join(files) and b"MADEUP" not in b"".join(files)
    assert "MADEUP" not in str(raised.value)
    command = "agent --api-key MADEUP --max-tokens 5 --url http://host/?token=MADEUP&x=1"
    assert without_credentials(command, is_command=True).count("MADEUP") == 0


def test_an_outage_is_transient_and_the_same_call_goes_on(rig):
    down_for = {"a"}

    async def agent(task, config):
        if task["id"] in down_for:
            raise rolltap.Unavailable
        return await solve(task, config)

    with pytest.raises(rolltap.TransientError):
        evaluate(rig, ["7"], agent=agent, run_id="r1")
    down_for.clear()
    assert evaluate(rig, ["8"], agent=agent, run_id="r1").mean_reward == 1
    assert len(rig.ledger) == 2


@pytest.mark.parametrize("is_async", [True, False], ids=["async", "blocking"])
@pytest.mark.parametrize("raises", [False, True], ids=["returns", "raises"])
def test_patches_end_with_the_run(rig, monkeypatch, is_async, raises):
    def methods():
        return [getattr(owner, name) for owner, name in PATCHED]

    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    # Were the call not captured, it would find nothing at this address.
    monkeypatch.setenv("OPENAI_BASE_URL", f"{nowhere()}/v1")
    before, variables, during = methods(), dict(os.environ), []

    def blocking_agent(task):
        during.extend(methods())
        if raises:
            raise rolltap.Unavailable
        with openai.OpenAI() as client:
            reply = client.chat.completions.create(model="any", messages=[user(task["question"])])
        return reply.choices[0].message.content

    async def async_agent(task):
        return await asyncio.to_thread(blocking_agent, task)

    agent = async_agent if is_async else blocking_agent
    if raises:
        with pytest.raises(rolltap.RolltapError):
            evaluate(rig, [], TASKS[:1], agent=agent)
    else:
        assert evaluate(rig, ["7"], TASKS[:1], agent=agent).mean_reward == 1
    assert during and not set(during) & set(before)
    assert methods() == before
    assert dict(os.environ) == variables


def test_a_commands_table_outranks_the_top_of_the_file(rig, task_file, monkeypatch):
    Path("rolltap.toml").write_text(
        'tasks = "tasks.jsonl"\nlimit = 1\ntemperature = 0.1\n'
        "[eval]\ntemperature = 0.2\nmax-tokens = 20\nattempts = 3\n"
        "[train]\ntemperature = 0.3\nseed = 5\n"
    )
    monkeypatch.setenv("ROLLTAP_MAX_TOKENS", "30")
    monkeypatch.setenv("ROLLTAP_ATTEMPTS", "4")
    report = evaluate(rig, ["7", "7"], None, attempts=2)
    expected = {"limit": 1, "temperature": 0.2, "max_tokens": 30, "attempts": 2, "seed": 0}
    assert {name: report.run.config[name] for name in expected} == expected
    assert report.rollouts == 2


def test_a_table_takes_only_its_commands_keys():
    Path("rolltap.toml").write_text("[eval]\nsteps = 3\n")
    with pytest.raises(rolltap.SetupError, match="`steps`, which is no flag of `rolltap eval`"):
        rolltap.evaluate(TASKS, model="m")


@pytest.mark.parametrize(
    ("command", "common"),
    [
        ("eval", "model engine base-url api-key-env agent agent-command evaluator attempts limit max-tokens"
                 " store json"),
        ("train", "model engine agent evaluator steps groups group-size learning-rate lora-rank max-tokens"
                  " val-tasks output"),
    ],
)  # fmt: skip
def test_help_shows_the_common_flags_first(command, common):
    text = invoke(command, "--help")
    assert invoke(command, "-h") == text
    listed = re.findall(r"^│ {1,4}--([\w-]+)", re.sub(r"\x1b\[[\d;]*m", "", text), re.MULTILINE)
    assert listed[:13] == [*common.split(), "help"]
    assert len(listed) == len(flags_of(command)) + 1
