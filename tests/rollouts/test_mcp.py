"""The built-in agent with the tools of real MCP servers."""

import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rolltap.config import DriverConfig
from rolltap.errors import SetupError
from rolltap.rollouts.agents.tools.mcp_config import McpConfig
from rolltap.rollouts.identity import identify
from tests.support import evals
from tests.support.commands import invoke
from tests.support.processes import free_port
from tests.support.provider import provider
from tests.support.rig import wait_until
from tests.support.tool_use import (
    NOTES,
    call,
    living_servers,
    notes_at_url,
    observations,
    play,
    playing,
    relay,
    turn_of,
    with_servers,
    written_call,
)

TASK = {"id": "a", "prompt": "Note it.", "answer": 42}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def has_both_notes(task, result):
    return result["state"] == {"notes": {"notes://all": [task["first"], "b"], "notes://last": "b"}}


def counts_notes(task, result):
    return len(result["state"]["notes"]["notes://all"])


@pytest.mark.real
def test_each_rollout_has_a_fresh_server_whose_resources_are_its_state(rig):
    rig.say(*[written_call("note", text="b"), "Done."] * 2)
    flags = with_servers(notes=NOTES | {"args": [*NOTES["args"], "${task.first}"]})
    tasks = [{"prompt": "Note it.", "first": first} for first in ("a", "${HOME}; $(x)")]
    done = evals.evaluate(tasks, *evals.on_engine(rig), *flags, "--evaluator", f"{__name__}:has_both_notes")
    assert done.outcomes == [("completed", None, 1)] * 2
    assert len(done.rows) == 2
    invoke("verify", "rolltap-store")
    assert "mean reward 2" in invoke("score", "rolltap-store", "--evaluator", f"{__name__}:counts_notes")


@pytest.mark.real
def test_errors_go_back_and_neither_secrets_nor_processes_get_out(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "made-up-secret")
    monkeypatch.setenv("WANTED", "passed-on")
    script = [
        call("note", text=""),
        call("note"),
        *(call("act", how=how) for how in ("noise", "daemon", "variables")),
    ]
    flags = with_servers(notes=NOTES | {"env": {"GIVEN": "${env:WANTED}"}})
    done, request = play([*script, "42"], [TASK], *flags)
    assert done.outcomes == [("completed", None, 1)]
    assert request["tools"][0]["function"] == {
        "name": "note",
        "description": "Keep a note, and count them.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
    }
    empty, missing, noise, _, variables = observations(request)
    assert empty.startswith("Error") and "A note needs text." in empty and "Field required" in missing
    assert noise == "Done."
    assert "'GIVEN': 'passed-on'" in variables and "made-up-secret" not in variables
    assert (len(Path("pids").read_text().split()), living_servers()) == (3, [])


@pytest.mark.real
def test_ctrl_c_leaves_no_server():
    Path("tasks.jsonl").write_text(json.dumps(TASK))
    with playing([call("act", how="daemon"), call("act", how="hang")]) as served:
        command = [sys.executable, "-m", "rolltap", "eval", "tasks.jsonl", *evals.on_provider(served)]
        with subprocess.Popen([*command, *with_servers()]) as process:
            try:
                wait_until(Path("hanging").exists, seconds=120, every=0.1)
                assert len(living_servers()) == 2
            finally:
                process.send_signal(signal.SIGINT)
    assert living_servers() == []
    assert [rollout.cause for rollout in evals.left_in_store()[0]] == ["interrupted"]


@pytest.mark.real
@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": "no-such-program"}, "`x` did not start. FileNotFoundError"),
        ({"command": "python", "args": ["-c", "import gone"]}, "No module named 'gone'"),
        ({"url": "http://127.0.0.1:${PORT}/mcp"}, "`x` did not start. ConnectError"),
        ({"command": "x", "args": ["${task.db}"]}, "line 1: mcp.json uses ${task.db}, which the task lacks"),
    ],
)
def test_a_server_that_does_not_start_is_one_line_before_any_rollout(monkeypatch, server, message):
    monkeypatch.setenv("PORT", str(free_port()))
    done, request = play(["42"], [TASK], *with_servers(x=server))
    assert message in str(done.error) and "\n" not in str(done.error)
    assert (request, done.rollouts) == (None, [])


@pytest.mark.real
def test_a_name_that_a_server_shares_with_a_function():
    Path("clashing.py").write_text("def note(): ...")
    done, _ = play(["42"], [TASK], *with_servers(), "--tools", "clashing.py")
    assert "More than one tool is called `note`" in str(done.error)
    assert living_servers() == []


def test_a_config_as_vs_code_saves_it(monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up")
    text = """{
      // A comment, with "quotes".
      "servers": {
        "a": {"type": "stdio", "command": "node", "args": ["${workspaceFolder}/a.js", 1, "${GONE:-x,]}",],},
        "b": {"type": "http", "url": "http://localhost/${task.id}", /* b */ "headers": {"Key": "${TOKEN}"}},
        "c": {"disabled": true},
      },
    }"""
    Path(".vscode").mkdir()
    Path(".vscode/mcp.json").write_text(text.replace("\n", "\r\n"), encoding="utf-8-sig")
    Path("a.js").touch()
    config = McpConfig(".vscode/mcp.json")
    a, b = (config.expanded(name, {"id": "../a?b"}, "") for name in config.servers)
    assert (a.args, a.cwd) == ([f"{Path.cwd()}/a.js", "1", "x,]"], str(Path.cwd()))
    assert (b.url, b.headers) == ("http://localhost/..%2Fa%3Fb", {"Key": "made-up"})
    assert config.scripts() == [Path.cwd() / "a.js"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "Cannot read mcp.json"),
        ("[]", "must be a JSON object"),
        ('{"x": {"command": "a"}}', "needs the form"),
        ('{"mcpServers": {}}', "no server that is enabled"),
        ('{"mcpServers": {"x": {}}}', "either a `command` or a `url`"),
        ('{"mcpServers": {"x": {"command": "a", "args": "b"}}}', "Expected `array`"),
        ('{"mcpServers": {"x": {"type": "sse", "url": "http://localhost"}}}', "has the type 'sse'"),
        ('{"mcpServers": {"x": {"command": "a", "envFile": ".env"}}}', "Export its variables"),
        ('{"mcpServers": {"x": {"command": "${NOT_SET_HERE}"}}}', "which is not set"),
        ('{"mcpServers": {"x": {"command": "${input:key}"}}}', "only an editor can ask"),
    ],
)
def test_a_config_that_cannot_be_used(text, message):
    Path("mcp.json").write_text(text)
    with pytest.raises(SetupError, match=message):
        McpConfig("mcp.json").expanded("x", {}, "")


def test_a_config_and_its_scripts_are_part_of_a_runs_identity():
    def identity(script, *arguments):
        Path("server.py").write_text(script)
        with_servers(x={"command": "python", "args": ["-m", "server", *arguments]})
        return identify([], DriverConfig(tools=("mcp.json",)).settings())

    first = identity("a = 1")
    assert identity("a = 1").changes_from(first) == []
    assert (
        identity("a = 2").changes_from(first) == identity("a = 1", "-v").changes_from(first) == ["the tools"]
    )


def test_a_changed_variable_stops_a_resume_unless_it_is_a_secret(monkeypatch):
    def identity(**variables):
        for name, value in (dict.fromkeys(("LEVEL", "A", "B", "C", "D", "DB_KEY"), "1") | variables).items():
            monkeypatch.setenv(name, value)
        return identify([], DriverConfig(tools=("mcp.json",)).settings())

    with_servers(
        x={"command": "x", "args": ["${LEVEL}", "--token", "${A}", "${DB_KEY}"], "env": {"API_KEY": "${B}"}},
        y={"url": "http://127.0.0.1/?key=${C}", "headers": {"Authorization": "Bearer ${D}"}},
    )
    first = identity()
    assert identity(LEVEL="2").changes_from(first) == ["the tools' variables"]
    assert identity(A="2", B="2", C="2", D="2", DB_KEY="2") == first


@pytest.mark.real
def test_a_variable_in_the_arguments_is_not_in_an_error(monkeypatch):
    monkeypatch.setenv("LEDGER", "made-up-secret")
    server = {"command": "python", "args": ["-c", "import sys; sys.exit('Bad ' + sys.argv[1])", "${LEDGER}"]}
    done, _ = play(["42"], [TASK], *with_servers(x=server))
    assert "Its last output was: Bad *** " in str(done.error)


@pytest.mark.real
def test_a_shared_server_is_broken_by_the_policy_only_if_another_call_works():
    def outcomes(fails, *flags, before=lambda text: None):
        def reply(body):
            before(text := body["messages"][0]["content"])
            return "42" if turn_of(body) else call("note", text=text)

        def fault(body):
            return body.get("method") == "tools/call" and fails(body["params"]["arguments"]["text"]) and 502

        tasks = [TASK | {"id": text, "prompt": text} for text in "ab"]
        with relay(url, fault) as shared, provider(reply) as served:
            flags = (*evals.on_provider(served), *with_servers(notes={"url": shared.url}), *flags)
            return evals.evaluate(tasks, *flags).outcomes

    excluded, right = ("excluded", "tools_unavailable", None), ("completed", None, 1)
    seen, has_broken, has_begun = set(), threading.Event(), threading.Event()

    def in_turn(text):
        """Have both rollouts running, and the first break the server before any call has worked."""
        if text == "b":
            has_begun.set()
        assert (has_begun if text == "a" else has_broken).wait(60)

    with notes_at_url() as url:
        assert outcomes(lambda text: True) == [excluded] * 2
        assert outcomes(lambda text: seen.add(text) or "b" in seen) == [right, excluded]
        assert outcomes(
            lambda text: text == "a" and not has_broken.set(), "--concurrency", 2, before=in_turn
        ) == [("failed", "tool_broken", 0), right]
