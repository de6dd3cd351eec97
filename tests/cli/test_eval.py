"""`rolltap eval`."""

import asyncio
import json
import signal
import subprocess
import sys
from hashlib import sha256
from pathlib import Path

import msgspec
import pytest

import rolltap
from rolltap import cli
from rolltap.tasks.loading import load_tasks
from rolltap.utils.interrupts import run_to_the_end
from rolltap.utils.plugins import call
from tests.support import models
from tests.support.processes import ROLLTAP, nowhere, running
from tests.support.rig import wait_until
from tests.support.scripted import judge

SUMS = "Question;Answer\r\n2+2?;4\r\n\r\n3+3?;6\r\n"


@pytest.fixture
def evaluate(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in a project's folder. Returns its output, or its error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sums.csv").write_text(SUMS, encoding="utf-8-sig")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rolltap", "eval", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            cli.run_command()
        return caught.value.code or capsys.readouterr().out

    return run


def test_the_built_in_agent_is_graded_through_a_gateway_of_its_own(rig, evaluate):
    rig.say("4", "5", "6", "6")
    flags = ["--model", models.SMOLLM3, "--engine", rig.engine.url, "--store", "own", "--concurrency", 1]
    report = json.loads(evaluate("sums.csv", *flags, "--attempts", 2, "--max-tokens", 9, "--json"))
    assert (report["mean_reward"], report["pass_at_k"]) == (0.75, {"1": 0.75, "2": 1})
    assert report["sampled_tokens"] == sum(len(entry.ids) for entry in rig.ledger)
    rows = rolltap.read("own", run_id=report["run_id"]).to_pylist()
    judge(rows, rig.ledger)
    assert ({row["split"] for row in rows}, len({row["group_id"] for row in rows})) == ({"test"}, 2)


def test_the_share_of_turns_with_a_malformed_call_is_reported(rig, evaluate):
    flags = ["--gateway", rig.url, "--agent", "tests.support.trainees:botched_call", "--limit", 1]
    (Path.cwd() / "tasks.jsonl").write_text('{"prompt": "Go."}\n')
    rig.say("oops", "4", "oops", "4")
    assert "in 50.0% of turns" in evaluate("tasks.jsonl", *flags)
    assert json.loads(evaluate("tasks.jsonl", *flags, "--json"))["malformed_share"] == 0.5


def test_a_provider_and_an_evaluator_come_from_the_project_file(rig, evaluate, tmp_path, monkeypatch):
    (tmp_path / "my_rewards.py").write_text(
        "import rolltap\n@rolltap.evaluator\n"
        "async def length(task, result):\n    return len(result['answer'])\n"
    )
    settings = (
        f'model = "m"\nbase_url = "{rig.url}/v1"\napi_key_env = "MY_KEY"\nevaluator = "my_rewards:length"\n'
    )
    (tmp_path / "rolltap.toml").write_text(settings)
    assert "--api-key-env" in evaluate("sums.csv")

    monkeypatch.setenv("MY_KEY", "rollout-7")
    rig.say("ab", "abcd", "a", "a")
    output = evaluate("sums.csv")
    assert "3.000" in output
    assert "tokens" not in output
    assert rig.summary("rollout-7")["turns"] == 2
    assert "tokens" in evaluate("sums.csv", "--gateway", rig.url)

    (tmp_path / "rolltap.toml").write_text('modle = "m"')
    assert "`modle`" in evaluate("sums.csv")


def test_a_broken_set_up_is_one_message_before_any_rollout(rig, evaluate, tmp_path, monkeypatch):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a", "answer": 1}\n{"prompt": \n')
    gateway = ["--gateway", rig.url]
    monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", "https://agentcore.invalid")
    for arguments, words in [
        (["bad.jsonl", *gateway], "bad.jsonl, line 2"),
        (["sums.csv"], "--model"),
        (["sums.csv", "--gateway", nowhere()], "Cannot reach the gateway"),
        (["sums.csv", *gateway, "--base-url", rig.url], "only one of"),
        (["sums.csv", *gateway, "--max-context", 99], "--max-context has no effect"),
        (["sums.csv", *gateway, "--agent", "no_such_module:run"], "no_such_module"),
        (["sums.csv", *gateway, "--run-id", "../up"], "run ID"),
        (
            [
                "sums.csv",
                "--base-url",
                rig.url,
                "--model",
                "m",
                "--agent-command",
                "true",
                "--turn-budget",
                2,
            ],
            "--turn-budget has no effect",
        ),
        (
            ["sums.csv", *gateway, "--agent", "arn:aws:bedrock-agentcore:us-west-2:123456789012:runtime/a"],
            "--advertise-url",
        ),
    ]:
        assert words in evaluate(*arguments)
    assert rig.ledger == rig.shard_rows() == []


AGENT = """
import asyncio, httpx, pathlib

async def run(task, config):
    async with httpx.AsyncClient(verify=False) as http:
        body = {"messages": [{"role": "user", "content": "go"}]}
        await http.post(config.base_url + "/chat/completions", json=body)
    with open("started", "a") as log:
        log.write(f"{task['n']}\\n")
    while task["n"] >= 3 and not pathlib.Path("go").exists():
        await asyncio.sleep(0.05)
    return {"reward": task["n"]}
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.real)])
def test_an_interrupted_run_resumes_without_repeating_what_finished(rig, evaluate, tmp_path, stop):
    name = f"slow_{stop.name}"
    rig.say(*["ok"] * 20)
    (tmp_path / f"{name}.py").write_text(AGENT)
    (tmp_path / "tasks.json").write_text(json.dumps([{"n": n} for n in range(6)]))
    arguments = ["tasks.json", "--agent", f"{name}:run", "--gateway", rig.url, "--concurrency", 2, "--json"]
    started = tmp_path / "started"
    with running([*ROLLTAP, "eval", *arguments], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: started.exists() and len(started.read_text().split()) == 5, seconds=60)
        process.send_signal(stop)
        assert process.wait(30) == (130 if stop == signal.SIGINT else -stop)

    (tmp_path / "go").touch()
    report = json.loads(evaluate(*arguments))
    assert (report["scored"], report["mean_reward"]) == (6, 2.5)
    assert sorted(started.read_text().split()) == list("01233445")
    statuses = [(row["run_id"], row["status"]) for row in rig.shard_rows()]
    assert sorted(statuses) == [(report["run_id"], "completed")] * 6 + [(report["run_id"], "excluded")] * 2
    assert json.loads(evaluate(*arguments))["run_id"] != report["run_id"]


def test_a_resume_with_other_reward_code_says_so_and_mixes_nothing(
    rig, evaluate, tmp_path, monkeypatch, caplog
):
    def write_weight(text):
        (tmp_path / "weights_of_mine.py").write_text(text)
        for name in ("weights_of_mine", "reward_of_mine"):
            monkeypatch.delitem(sys.modules, name, raising=False)

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "reward_of_mine.py").write_text(
        "from weights_of_mine import WEIGHT\ndef score(task, result): return WEIGHT"
    )
    write_weight("WEIGHT = 1")
    rig.say(*["4"] * 9)
    arguments = ["sums.csv", "--gateway", rig.url, "--evaluator", "reward_of_mine:score", "--json"]
    first = json.loads(evaluate(*arguments))["run_id"]
    # As an interruption leaves it.
    ledger = tmp_path / "rolltap-store/runs" / first / "rollouts.jsonl"
    ledger.write_text("".join(ledger.read_text().splitlines(True)[:-1]))

    write_weight("WEIGHT = 2")
    assert "differs in the evaluator's code" in evaluate(*arguments, "--run-id", first)
    report = json.loads(evaluate(*arguments))
    assert report["mean_reward"] == 2 and f"{first} differs in the evaluator's code" in caplog.text
    write_weight("WEIGHT = 1  # A comment changes nothing.")
    assert "differs in --timeout" in evaluate(*arguments, "--run-id", first, "--timeout", 5)
    assert json.loads(evaluate(*arguments, "--concurrency", 1))["run_id"] == first


def test_a_run_of_the_first_release_resumes_by_name(rig, evaluate, tmp_path):
    tasks = [(task.id, task.fields) for task in load_tasks("sums.csv").tasks]
    described = [tasks, None, None, models.SMOLLM3, 1, {}, None]
    header = {
        "type": "run",
        "fingerprint": sha256(msgspec.json.encode(described, order="sorted")).hexdigest(),
    }
    (tmp_path / "rolltap-store/runs/old").mkdir(parents=True)
    (tmp_path / "rolltap-store/runs/old/rollouts.jsonl").write_text(json.dumps(header) + "\n")
    rig.say("4", "6")
    report = json.loads(evaluate("sums.csv", "--gateway", rig.url, "--run-id", "old", "--json"))
    assert (report["run_id"], report["scored"]) == ("old", 2)


def test_an_agent_that_never_calls_the_gateway_fails_the_run(rig, evaluate, tmp_path):
    (tmp_path / "bypassing.py").write_text("def run(task, config): return 1")
    assert "No rollout called the gateway" in evaluate(
        "sums.csv", "--gateway", rig.url, "--agent", "bypassing:run"
    )


def test_ctrl_c_works_while_an_agent_blocks_the_loop(rig, evaluate, tmp_path):
    (tmp_path / "blocking.py").write_text(
        "import time\nasync def run(task, config):\n    open('began', 'w')\n    time.sleep(600)"
    )
    command = [*ROLLTAP, "eval", "sums.csv", "--gateway", rig.url, "--agent", "blocking:run"]
    with running(command, stderr=subprocess.DEVNULL) as process:
        wait_until((tmp_path / "began").exists, seconds=120)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert {(row["status"], row["cause"]) for row in rig.shard_rows()} == {("excluded", "interrupted")}


def test_no_agent_starts_between_ctrl_c_and_its_cancellation():
    started = []

    async def agent():
        started.append(True)

    async def main():
        signal.raise_signal(signal.SIGINT)
        await call(agent)

    with pytest.raises(KeyboardInterrupt):
        run_to_the_end(main())
    assert started == []
    run_to_the_end(call(agent))
    assert started == [True]


def test_a_run_leaves_the_callers_alarm_alone():
    async def interrupted():
        signal.raise_signal(signal.SIGINT)
        await asyncio.Event().wait()

    handler = signal.getsignal(signal.SIGALRM)
    timer = signal.setitimer(signal.ITIMER_REAL, 600)
    try:
        run_to_the_end(asyncio.sleep(0))
        assert signal.getitimer(signal.ITIMER_REAL)[0] > 0
        with pytest.raises(KeyboardInterrupt):
            run_to_the_end(interrupted())
        assert signal.getsignal(signal.SIGALRM) == handler
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)


def test_blocking_work_such_as_a_checkpoint_still_runs_after_ctrl_c():
    saved = []

    async def main():
        signal.raise_signal(signal.SIGINT)
        try:
            await asyncio.Event().wait()
        finally:
            await call(saved.append, True)

    with pytest.raises(KeyboardInterrupt):
        run_to_the_end(main())
    assert saved == [True]


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("n/a", "missing"),
        ("#DIV/0!", "spreadsheet's error"),
        ("1-Feb", "a date"),
        ("(3)", "negative"),
        ("0011", "a zero"),
    ],
)
def test_answers_that_cannot_be_checked_are_all_named_before_the_run(rig, evaluate, tmp_path, answer, words):
    lines = ["question,answer", *(f"q{number},{number}" for number in range(5)), f"a,{answer}", f"b,{answer}"]
    (tmp_path / "sums.csv").write_text("\n".join(lines))
    message = evaluate("sums.csv", "--gateway", rig.url)
    assert message.count(words) == 2 and "line 7" in message and "line 8" in message and rig.ledger == []


def test_answers_that_all_begin_with_zeros_are_compared_as_text(rig, evaluate, tmp_path):
    (tmp_path / "sums.csv").write_text("question,answer\nthree in four bits,0011")
    rig.say("11", "0011")
    assert (
        json.loads(evaluate("sums.csv", "--gateway", rig.url, "--attempts", 2, "--json"))["mean_reward"]
        == 0.5
    )


@pytest.mark.real
def test_the_runs_folder_can_be_copied_from_a_narrow_terminal(rig, evaluate, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    (tmp_path / "sums.csv").write_text(SUMS)
    rig.say("4", "6")
    folder = evaluate("sums.csv", "--gateway", rig.url).splitlines()[-1].partition(": ")[2]
    assert (Path(folder) / "config.json").is_file()
