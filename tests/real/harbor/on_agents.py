"""Claude Code, Codex and Terminus in Podman, and on AgentCore as `rolltap runtime` emulates it."""

import json
from pathlib import Path

import pytest

from rolltap.agentcore import agent_source
from rolltap.errors import SetupError
from tests.real.harbor import common
from tests.real.harbor.common import FIX, FORGE, HIDDEN, outcomes
from tests.support.rig import call_text, think
from tests.support.runtime import running_sessions, stand_in

project = common.project
IMAGE = "localhost/rolltap-agents"


def terminus(command):
    def reply(keys, done):
        commands = [{"keystrokes": f"{keys}\n", "duration": 3}] if keys else []
        return json.dumps(
            {"analysis": "Seen.", "plan": "Go on.", "commands": commands, "task_complete": done}
        )

    return [reply(command, False), reply("", True), reply("", True)]


SCRIPTS = {
    "claude-code": lambda command: [call_text("Bash", command=command), "Done."],
    "codex": lambda command: [call_text("exec_command", cmd=command), "Done."],
    "terminus-2": terminus,
}


def play(project, agent, command, *flags):
    project.edit("task.toml", "python:3.12-slim", IMAGE)
    if command == FORGE:
        project.as_root()
        project.reward_if("false")
    replies = SCRIPTS[agent](command)
    project.say(*(think("Let me see.", reply) for reply in replies))
    # Terminus sends results as user messages, before which the template would drop the thinking.
    [row] = project.evaluate("--agent", f"harbor:{agent}", "--history", "append", *flags)
    assert (row["label"], len(row["turns"])) == ("main", len(replies))
    if command == FORGE:
        assert '{"reward":1}' in project.last_prompt()
        assert HIDDEN not in project.last_prompt()
    return outcomes([row])


@pytest.mark.parametrize(
    ("command", "reward"), [(FIX, 1), ("ls", 0), (FORGE, 0)], ids=["fix", "fail", "forge"]
)
@pytest.mark.parametrize("agent", SCRIPTS)
def test_in_podman(project, agent, command, reward):
    assert play(project, agent, command, "--sandbox", "podman") == [("completed", None, reward)]


@pytest.mark.parametrize("agent", ["claude-code", "codex"])
def test_a_hosts_own_logins_neither_stop_an_agent_nor_reach_it(project, monkeypatch, agent):
    for name in ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_FORCE_OAUTH", "CODEX_FORCE_AUTH_JSON"):
        monkeypatch.setenv(name, "1")
    for name in (
        "AWS_BEARER_TOKEN_BEDROCK",
        "CLAUDE_CODE_OAUTH_TOKEN",
        "ANTHROPIC_API_KEY",
        "OPENAI_API_KEY",
    ):
        monkeypatch.setenv(name, "made-up-secret")
    count = (
        "echo seen $(cat /proc/[0-9]*/environ ~/.codex/* /tmp/*/* 2>/dev/null | grep -ac 'made-up-secre[t]')"
    )
    assert play(project, agent, f"{FIX}; {count}") == [("completed", None, 1)]
    assert "seen 0" in project.last_prompt()


def test_claude_code_out_of_budget_has_its_tests_run(project):
    project.edit("task.toml", "python:3.12-slim", IMAGE)
    project.say(call_text("Bash", command=FIX))
    rows = project.evaluate("--agent", "harbor:claude-code", "--turn-budget", 1)
    assert outcomes(rows) == [("failed", "budget_exceeded", 1)]


@pytest.mark.parametrize(
    ("agent", "command", "reward"),
    [("claude-code", FIX, 1), ("codex", FIX, 1), ("terminus-2", FORGE, 0)],
    ids=["claude-code", "codex", "forge"],
)
def test_on_agentcore(project, monkeypatch, agent, command, reward):
    with stand_in("--image", IMAGE) as (url, arn):
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", url)
        assert play(project, agent, command, "--sandbox", arn) == [("completed", None, reward)]
        assert not running_sessions(url)


def test_agentcore_runs_the_agent_as_the_tasks_user(project, monkeypatch):
    project.say(call_text("bash", command="echo user $(whoami)"), "Done.")
    with stand_in("--image", IMAGE) as (url, arn):
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", url)
        assert outcomes(project.evaluate("--sandbox", arn)) == [("completed", None, 0)]
    assert "user agent" in project.last_prompt()


def test_a_policy_that_kills_agentcores_server_fails(project, monkeypatch):
    project.as_root()
    project.play("kill -INT 1; kill -KILL -1; rm /usr/bin/bash")
    with stand_in("--image", IMAGE) as (url, arn):
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", url)
        assert outcomes(project.evaluate("--sandbox", arn)) == [("failed", "sandbox_broken", 0)]


def test_agentcore_refuses_what_does_not_fit(project, monkeypatch):
    with stand_in(agent_source() / "rolltap_agent/sandbox.py") as (url, arn):
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", url)
        with pytest.raises(SetupError, match="rolltap runtime --image"):
            project.evaluate("--sandbox", arn)
        assert not Path("/srv/calc.py").exists()
        project.edit("task.toml", "python:3.12-slim", IMAGE)
        with pytest.raises(SetupError, match="need different images"):
            project.evaluate("--sandbox", arn, tasks="tasks")
