"""Another model plays the user of a task's scenario."""

import json
import sys
from pathlib import Path

import pytest

from rolltap.api.given import Given
from rolltap.rewards import chat_client
from rolltap.rollouts.agents import simulated_user
from rolltap.rollouts.agents.simulated_user import END_MARKER
from tests.support import evals, models
from tests.support.commands import invoke
from tests.support.provider import provider
from tests.support.tool_use import call, play, playing, written_call

TASK = {"id": "a", "system": "Be kind.", "scenario": "Your secret is {tulips}.", "answer": 42}


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(chat_client, "_FIRST_DELAY", 0)


def played_by(served):
    return ["--user-model", "actor", "--user-url", served.url]


def said(messages):
    return [(message["role"], message["content"]) for message in messages]


def test_the_policy_never_sees_the_scenario_and_the_user_sees_only_its_replies(rig, monkeypatch):
    monkeypatch.setenv("USER_KEY", "made-up")
    Path("lookups.py").write_text("def look_up():\n    return 'private'")
    rig.say("Which sum?", written_call("look_up"), "<think>\nHm.\n</think>\n42")
    with playing(["<think>tulips</think>Help me.", "6 x 7.", f"Thanks! {END_MARKER}"]) as users:
        flags = [*played_by(users), "--user-key-env", "USER_KEY", "--tools", "lookups.py"]
        done = evals.evaluate([TASK], *evals.on_engine(rig), *flags)
    assert done.outcomes == [("completed", None, 1)]
    [row] = done.rows
    assert "tulips" not in str(row) and len(row["turns"]) == 3
    assert said(json.loads(row["messages"]))[:4] == [
        ("system", "Be kind."),
        ("user", "Help me."),
        ("assistant", "Which sum?"),
        ("user", "6 x 7."),
    ]
    system, _, *heard = said(users.requests[-1]["messages"])
    assert TASK["scenario"] in system[1] and users.keys[-1] == "Bearer made-up"
    assert heard == [
        ("assistant", "Help me."),
        ("user", "Which sum?"),
        ("assistant", "6 x 7."),
        ("user", "42"),
    ]
    invoke("verify", "rolltap-store")


@pytest.mark.real
def test_a_prompt_is_the_users_first_message_and_a_task_may_limit_or_lack_the_user():
    tasks = [TASK | {"prompt": "6 x 7?", "user_turns": 2}, {"id": "b", "prompt": "6 x 7?", "answer": 42}]
    with provider(lambda body: "Are you sure?") as users:
        done, _ = play(["41", "42"], tasks, *played_by(users))
    assert [(rollout.reward, rollout.turns) for rollout in done.rollouts] == [(1, 2), (0, 1)]
    assert said(users.requests[-1]["messages"])[2:] == [("assistant", "6 x 7?"), ("user", "41")]


@pytest.mark.real
@pytest.mark.parametrize(
    ("task", "flags", "reply", "message"),
    [
        (TASK, slice(0), "Hi.", "line 1: its `scenario` is for a simulated user. Pass --user-model"),
        (TASK, slice(2, 4), "Hi.", "need --user-model"),
        ({"prompt": "Hi.", "answer": 1}, slice(4), "Hi.", "no task has one"),
        (TASK | {"user_turns": 0}, slice(4), "Hi.", "`user_turns` must be a whole number"),
        (TASK, slice(4), 401, "Check --user-url"),
        (TASK, slice(4), 503, "Check --user-url"),
    ],
)
def test_a_wrong_set_up_is_one_line_before_any_rollout(task, flags, reply, message):
    with provider(lambda body: reply) as users:
        done, request = play(["42"], [task], *played_by(users)[flags])
    assert message in str(done.error) and "\n" not in str(done.error)
    assert (request, done.rollouts) == (None, [])


def test_a_flag_for_one_agent_sets_aside_the_projects_settings_for_another():
    def chosen(project, **flags):
        Path("rolltap.toml").write_text(project)
        given = Given("eval", flags)
        given.choose_agent()
        return given.values

    assert chosen('tools = "t.py"\nuser_model = "m"', agent="a:f") == {"agent": "a:f"}
    assert chosen('agent = "a:f"', tools=["t.py"]) == {"tools": ("t.py",)}


@pytest.mark.real
def test_without_a_url_the_model_runs_here_and_leaves_no_rows(monkeypatch):
    monkeypatch.setitem(simulated_user._LOCAL_SAMPLING, "max_tokens", 4)
    monkeypatch.setitem(simulated_user._LOCAL_SAMPLING, "temperature", 0)
    done, request = play(["42"], [TASK | {"user_turns": 1}], "--user-model", models.SMOLLM2)
    assert done.error is None
    assert done.outcomes == [("completed", None, 1)]
    assert request["messages"][1]["role"] == "user" and request["messages"][1]["content"]
    assert [len(row["turns"]) for row in done.rows] == [1]


@pytest.mark.real
@pytest.mark.parametrize(
    ("script", "outcome"),
    [
        (["41", "42"], ("completed", None, 1)),
        (["42", "41"], ("completed", None, 0)),
        ([call("look_up"), "41", call("look_up"), "42", call("look_up")], ("completed", None, 1)),
        (["42", call("look_up")], ("failed", "budget_exceeded", 0)),
        ([call("look_up")], ("failed", "budget_exceeded", 0)),
    ],
)
def test_a_user_who_never_leaves_is_no_failure_but_a_loop_on_tools_is(script, outcome, monkeypatch):
    monkeypatch.delitem(sys.modules, "endless", raising=False)
    Path("endless.py").write_text("def look_up():\n    return 'nothing'")
    with provider(lambda body: "Are you sure?") as users:
        done, _ = play(script, [TASK], *played_by(users), "--tools", "endless.py", "--turn-budget", 5)
    assert done.outcomes == [outcome]
    assert done.rollouts[0].turns == 5


@pytest.mark.real
def test_an_endless_conversation_stays_within_a_gateways_turn_budget(rig):
    rig.say("41", "42")
    with provider(lambda body: "Are you sure?") as users:
        done = evals.evaluate([TASK], *evals.on_engine(rig), *played_by(users), "--turn-budget", 2)
    assert done.outcomes == [("completed", None, 1)]


@pytest.mark.real
@pytest.mark.parametrize("silence", ["", "<think>The scenario says", {"content": None, "refusal": "No."}])
def test_a_user_who_is_silent_whatever_it_hears_is_an_outage(silence):
    with provider(lambda body: silence) as users:
        done, _ = play(["42"], [TASK | {"prompt": "6 x 7?"}], *played_by(users))
    assert done.outcomes == [("excluded", "user_unavailable", None)]
