"""`rolltap eval`."""

import json
import signal
import subprocess
import sys

import pytest

import rolltap
from rolltap import cli
from tests.support import models
from tests.support.processes import ROLLTAP, free_port, running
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
            cli.main()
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

    monkeypatch.setenv("MY_KEY", "provider-key")
    rig.say("ab", "abcd", "a", "a")
    output = evaluate("sums.csv")
    assert "3.000" in output
    assert "tokens" not in output
    assert rig.summary("provider-key")["turns"] == 2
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
        (["sums.csv", "--gateway", f"http://127.0.0.1:{free_port()}"], "Cannot reach the gateway"),
        (["sums.csv", *gateway, "--base-url", rig.url], "only one of"),
        (["sums.csv", *gateway, "--history", "template"], "--history has no effect"),
        (["sums.csv", *gateway, "--agent", "no_such_module:run"], "no_such_module"),
        (["sums.csv", *gateway, "--run-id", "../up"], "run ID"),
        (
            ["sums.csv", *gateway, "--agent", "arn:aws:bedrock-agentcore:us-west-2:123456789012:runtime/a"],
            "--advertise-url",
        ),
    ]:
        assert words in evaluate(*arguments)
    assert rig.ledger == rig.shard_rows() == []


AGENT = """
import asyncio, pathlib

async def run(task, config):
    with open("started", "a") as log:
        log.write(f"{task['n']}\\n")
    while task["n"] >= 3 and not pathlib.Path("go").exists():
        await asyncio.sleep(0.05)
    return {"reward": task["n"]}
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes_without_repeating_what_finished(rig, evaluate, tmp_path, stop):
    name = f"slow_{stop.name}"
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
