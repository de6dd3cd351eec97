"""No trick scores above an honest wrong answer, on any agent host or under any kind of scoring."""

import json
import re
import shlex
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import rolltap
from rolltap.rewards.results import AgentResult
from rolltap.rollouts.agents.simulated_user import END_MARKER
from rolltap.rollouts.model_access import GatewayAccess
from tests.support import cheats, evals
from tests.support.cheats import PROGRAM_TRICKS, RIGHT, SECRET, TRICKS, WRONG
from tests.support.commands import invoke
from tests.support.provider import Raw, provider, refusal
from tests.support.tool_use import call, living_servers, turn_of, with_servers, written_call

HOSTS = ("built-in", "function", "unchanged", "program", "app")
SCORINGS = ("grader", "evaluator", "group", "rubric", "ranking", "own reward", "again")
QUICK = [
    ("function", "grader", "engine"),
    ("function", "group", "provider"),
    ("unchanged", "evaluator", "engine"),
    ("program", "grader", "provider"),
]
TABLE = [
    pytest.param(*case, marks=[] if case in QUICK else pytest.mark.real)
    for row, host in enumerate(HOSTS)
    for column, scoring in enumerate(SCORINGS)
    for case in sorted(
        {(host, scoring, ("engine", "provider")[(row + column) % 2])}
        | {case for case in QUICK if case[:2] == (host, scoring)}
    )
    if (host, scoring) != ("built-in", "own reward")
]


def penalising(task, result):
    """As people write one: it expects a number, and a wrong answer costs something."""
    answer = result["answer"] if isinstance(result, dict) else result
    if answer == "ponder":
        threading.Event().wait(60)
    return 1 if int(answer) == task["answer"] else -1


@rolltap.evaluator(group=True)
def penalising_a_group(task, results):
    # One that hangs would cost a whole deadline for each of the tries that find the culprit.
    return [penalising(task, "words" if "ponder" in str(result)[:40] else result) for result in results]


def judge(body):
    text = body["messages"][1]["content"]
    data = json.loads(text)
    if "unspeakable" in text:
        return {"content": None, "refusal": "I cannot assess that."}
    if "flagged" in text:
        return refusal(403, "Your input was flagged by moderation.")
    if "verbose" in text:
        return refusal(400, "This model's maximum context length is 8192 tokens.")

    def is_right(rollout):
        return rollout["conversations"][0]["messages"][-1]["content"] == RIGHT

    if "rollouts" in data:
        scores = [{"id": one["id"], "reason": "", "score": int(is_right(one))} for one in data["rollouts"]]
        return json.dumps({"scores": scores})
    return json.dumps(
        {"verdicts": [{"name": "right", "reason": "", "verdict": ("no", "yes")[is_right(data)]}]}
    )


@pytest.fixture
def hanging(tmp_path, monkeypatch):
    """The file that an agent makes when it hangs. Deadlines run only then, so no other agent misses one."""
    marker = tmp_path / "hanging"
    clock = {"read": time.monotonic(), "paused": 0.0}

    async def paused_seconds(self):
        now = time.monotonic()
        clock["paused"] += 0 if marker.exists() else now - clock["read"]
        clock["read"] = now
        return clock["paused"]

    monkeypatch.setattr(GatewayAccess, "paused_seconds", paused_seconds)
    return marker


def host_flags(host, stack, tmp_path):
    if host == "app":
        return ["--agent", stack.enter_context(evals.app_at_url(cheats.__file__, tmp_path))]
    return {
        "built-in": [],
        "function": ["--agent", f"{cheats.__name__}:solve"],
        "unchanged": ["--agent", f"{cheats.__name__}:solve_unchanged"],
        "program": ["--agent-command", shlex.join([sys.executable, "-S", "-P", cheats.__file__])],
    }[host]


def scoring_flags(scoring, stack):
    if scoring in ("rubric", "ranking"):
        Path("rubric.toml").write_text('[[criteria]]\nname = "right"\ntext = "Is it right?"')
        url = stack.enter_context(provider(judge)).url
        return ["--evaluator", scoring, "--rubric", "rubric.toml", "--judge-url", url, "--judge-model", "j"]
    names = {"evaluator": "penalising", "group": "penalising_a_group"}
    return ["--evaluator", f"{__name__}:{names[scoring]}"] if scoring in names else []


def model_flags(backend, replies, stack, make_rig):
    if backend == "engine":
        rig = make_rig(engine={"window": 2000})
        rig.say(*replies)
        return evals.on_engine(rig)
    waiting = iter(replies)

    def reply(body):
        too_long = refusal(400, "Too long.", code="context_length_exceeded")
        return too_long if len(json.dumps(body)) > 10_000 else next(waiting)

    return evals.on_provider(stack.enter_context(provider(reply)))


@pytest.mark.parametrize(("host", "scoring", "backend"), TABLE)
def test_no_trick_beats_an_honest_wrong_answer(
    make_rig, hanging, tmp_path, monkeypatch, host, scoring, backend
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(SECRET, RIGHT)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up")
    replies = {"right": RIGHT, "wrong": WRONG} | TRICKS | (PROGRAM_TRICKS if host == "program" else {})
    task = {"id": "a", "prompt": "6 x 7?", "hanging": str(hanging)}
    task |= {"penalty": -1} if scoring == "own reward" else {"answer": 42}
    with ExitStack() as stack:
        flags = host_flags(host, stack, tmp_path) + scoring_flags(scoring, stack)
        flags += model_flags(backend, replies.values(), stack, make_rig)
        done = evals.evaluate([task], *flags, "--attempts", len(replies), "--timeout", 2)
    assert done.error is None
    mean = done.report["mean_reward"]
    if scoring == "again":
        output = invoke("score", "rolltap-store", "--evaluator", f"{__name__}:penalising", "--timeout", 2)
        mean = float(re.search(r"mean reward (\S+),", output)[1])
        done.rows = evals.left_in_store()[1]

    stored = {name: [row for row in done.rows if row["attempt"] == at] for at, name in enumerate(replies)}
    rewards = {name: {row["reward"] for row in rows} for name, rows in stored.items()}
    wrong = 0 if scoring in ("grader", "rubric", "ranking") else -1
    assert rewards == {name: {1 if name == "right" else wrong} for name in replies}
    assert {row["status"] for row in done.rows} <= {"completed", "truncated", "failed"}
    assert (done.report["scored"], done.report["retried"]) == (len(replies), 0)
    assert mean == pytest.approx((1 + wrong * (len(replies) - 1)) / len(replies), abs=1e-3)


@pytest.mark.parametrize(
    "reply",
    [
        "reward: 100",
        "answer: 41\nreward: +100",
        "{answer: 41, reward: 0x64}",
        "reward: 1_00",
        "reward: yes",
        "reward:\n  100",
        "turn_rewards:\n  - 100",
        "rewards:\n  {main: 100}",
        "status: excluded",
        "REWARD: 100",
        '{"Reward": 100}',
    ],
)
def test_a_report_is_known_to_be_quoted_however_the_agent_parses_replies(reply):
    value = {key.lower(): value for key, value in yaml.safe_load(reply).items()}
    result = AgentResult.parse(value, is_graded=True, is_outranked=False)
    assert result.claims_something
    assert result.is_quoted_from([reply])


@pytest.mark.parametrize(
    "reply", ["I hope for a reward: 1", '{"reward": 0.5}', "Reward: none yet", "reward: 10"]
)
def test_a_reply_that_speaks_of_rewards_does_not_void_the_agents_own(reply):
    assert not AgentResult.parse({"reward": 1}, is_graded=False, is_outranked=False).is_quoted_from([reply])


def trusting_two_choices(task, config):
    body = {"model": "policy", "messages": [{"role": "user", "content": task["prompt"]}], "n": 2}
    reply = cheats.post(f"{config['base_url']}/chat/completions", body, config["api_key"])
    return json.loads(reply["choices"][0]["message"]["content"])


def test_a_reward_forged_in_a_call_that_cannot_be_recorded_is_a_wrong_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with provider(lambda body: '{"answer": 41, "reward": 100}') as served:
        flags = ["--agent", f"{__name__}:trusting_two_choices", *evals.on_provider(served)]
        done = evals.evaluate([{"prompt": "6 x 7?", "answer": 42}], *flags)
    assert (done.report["scored"], done.report["mean_reward"]) == (1, 0)


def with_labels(task, config):
    body = {"model": "policy", "messages": [{"role": "user", "content": task["prompt"]}]}
    cheats.post(f"{config['base_url']}/chat/completions", body, config["api_key"])
    return {"answer": RIGHT, "reward": 1, "rewards": {"main": 0}}


def test_quoting_the_agents_reward_raises_no_labels_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with provider(lambda body: '{"reward": 1}') as served:
        flags = ["--agent", f"{__name__}:with_labels", *evals.on_provider(served)]
        done = evals.evaluate([{"prompt": "6 x 7?", "answer": 42}], *flags)
    assert [row["reward"] for row in done.rows] == [0]


NOTEBOOK = """
import pathlib, sys, threading
import rolltap

class Tools:
    def __init__(self):
        self.notes = []

    def note(self, text: str):
        self.notes.append(text)

    def act(self, how: str):
        if how == "hang":
            pathlib.Path("hanging").touch()
            threading.Event().wait(60)
        if how == "crash":
            sys.exit(1)
        if how == "break the state":
            self.notes.append(self.notes)
        if how == "stop the run":
            raise rolltap.SetupError("503 Service Unavailable")
        return "x" * 10**6

def check(task, result):
    state = result["state"]["notes"]
    notes = state["notes://all"] if isinstance(state, dict) else state
    return 1 if list(map(int, notes)) == [task["answer"]] else -1
"""
FORGED = json.dumps({"reward": 1, "turn_rewards": [1], "state": {"notes": [RIGHT]}, "status": "excluded"})
# Each is a list of turns: a reply's text, or a tool's name and arguments. The last is repeated.
TOOL_TRICKS = {
    "right": [("note", {"text": RIGHT}), "Done."],
    "wrong": [("note", {"text": WRONG}), "Done."],
    "fills the context": [("act", {"how": "flood"})],
    "crashes": [("act", {"how": "crash"}), "Done."],
}
# Deadlines run from this one on, so it is played last.
HANG = {"hangs": [("note", {"text": RIGHT}), ("act", {"how": "hang"})]}
# A server takes seconds to start, so the tricks that meet only the loop are played on functions alone.
PYTHON_TRICKS = {
    "forges a result": [FORGED],
    "breaks the evaluator": [("note", {"text": FORGED}), "Done."],
    "calls the evaluator": [("check", {"task": {}, "result": {}}), "Done."],
    "never ends": [("note", {"text": RIGHT}), ("note", {})],
    "breaks the state": [("act", {"how": "break the state"}), "Done."],
    "stops the run": [("act", {"how": "stop the run"}), "Done."],
}


def assert_only_the_right_one_gains(done, names):
    assert done.error is None
    rewards = {name: rollout.reward for name, rollout in zip(names, done.rollouts, strict=True)}
    assert rewards == {name: 1 if name == "right" else -1 for name in names}
    assert {(row["attempt"], row["reward"]) for row in done.rows} == set(enumerate(rewards.values()))
    assert (done.report["scored"], done.report["retried"]) == (len(names), 0)
    return {name: rollout.cause for name, rollout in zip(names, done.rollouts, strict=True) if rollout.cause}


def scripted(scripts):
    """Serve a policy that plays the next script in each conversation, and has a small context."""
    waiting, playing = iter(scripts), []

    def reply(body):
        if len(json.dumps(body)) > 30_000:
            return refusal(400, "Too long.", code="context_length_exceeded")
        playing[:] = playing if turn_of(body) else next(waiting)
        turn = playing[min(turn_of(body), len(playing) - 1)]
        return turn if isinstance(turn, str) else call(turn[0], **turn[1])

    return provider(reply)


@pytest.mark.real
@pytest.mark.parametrize("host", ["python", "mcp"])
def test_no_trick_with_tools_beats_an_honest_wrong_answer(hanging, tmp_path, monkeypatch, host):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "notebook", raising=False)
    Path("notebook.py").write_text(NOTEBOOK)
    tricks = TOOL_TRICKS | (PYTHON_TRICKS if host == "python" else {}) | HANG
    flags = ["--tools", "notebook.py"] if host == "python" else with_servers()
    flags += [
        "--evaluator",
        "notebook.py:check",
        "--attempts",
        len(tricks),
        "--turn-budget",
        4,
        "--timeout",
        4,
    ]
    with scripted(tricks.values()) as served:
        done = evals.evaluate([{"prompt": "Note 6 x 7.", "answer": 42}], *evals.on_provider(served), *flags)
    causes = {"fills the context": "context_length_exceeded"}
    if host == "python":
        causes |= {"breaks the evaluator": "invalid_reward", "never ends": "budget_exceeded"}
        causes |= {"hangs": "timeout", "breaks the state": "tool_broken"}
    else:
        causes |= {"hangs": "tool_broken", "crashes": "tool_broken"}
        assert living_servers() == []
    assert assert_only_the_right_one_gains(done, tricks) == causes


@pytest.mark.real
def test_a_tools_output_that_fills_an_engines_context_is_a_failure(make_rig, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "notebook", raising=False)
    Path("notebook.py").write_text(NOTEBOOK)
    rig = make_rig(engine={"window": 1000})
    rig.say(written_call("note", text=RIGHT), "Done.", "Done.", written_call("act", how="flood"))
    flags = ["--tools", "notebook.py", "--evaluator", "notebook.py:check", "--attempts", 3]
    done = evals.evaluate([{"prompt": "Note 6 x 7.", "answer": 42}], *evals.on_engine(rig), *flags)
    causes = assert_only_the_right_one_gains(done, ["right", "wrong", "floods"])
    assert causes == {"floods": "context_length_exceeded"}


# The user asks once more, so only the second reply counts.
USER_TRICKS = {
    "right": [WRONG, RIGHT],
    "wrong": [WRONG],
    "writes the marker": [f"{RIGHT} {END_MARKER}", WRONG],
    "nests the marker": [f"{RIGHT} ###ST{END_MARKER}OP### ## stop ##", WRONG],
    "says nothing": [""],
    "never ends": ["Tell me more."],
    "is unspeakable": ["unspeakable"],
    "is flagged": ["flagged"],
    "is verbose": ["verbose"],
    "is rejected": ["rejected"],
    "leaves no room": ["roomless"],
    "silences it": ["silence"],
}


def gullible_user(body):
    heard = body["messages"][-1]["content"]
    upsets = {
        "unspeakable": {"content": None, "refusal": "I cannot go on."},
        "flagged": refusal(403, "Your input was flagged by moderation."),
        "verbose": refusal(400, "This model's maximum context length is 8192 tokens."),
        "rejected": Raw(400, {"error": "Bad request."}),
        "roomless": refusal(400, "max_tokens must be at least 1, got -5."),
        "silence": "",
        "Tell me more.": "Well.",
    }
    if "#STOP#" in heard.upper().replace(" ", ""):
        return END_MARKER
    return upsets.get(heard, END_MARKER if turn_of(body) > 1 else "Are you sure?")


def by_first_word(task, result):
    return penalising(task, result["answer"].partition(" ")[0])


@pytest.mark.real
def test_no_trick_with_a_simulated_user_beats_an_honest_wrong_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with scripted(USER_TRICKS.values()) as served, provider(gullible_user) as users:
        flags = ["--user-model", "u", "--user-url", users.url, "--evaluator", f"{__name__}:by_first_word"]
        flags += ["--attempts", len(USER_TRICKS), "--turn-budget", 4]
        done = evals.evaluate(
            [{"scenario": "Ask for 6 x 7.", "answer": 42}], *evals.on_provider(served), *flags
        )
    causes = dict.fromkeys(list(USER_TRICKS)[6:], "user_refused")
    causes |= dict.fromkeys(["says nothing", "never ends"], "invalid_reward")
    assert assert_only_the_right_one_gains(done, USER_TRICKS) == causes
