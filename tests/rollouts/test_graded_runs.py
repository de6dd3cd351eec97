"""Tests that a run checks its tasks first, gives each its grader, and grades only what a reply finished."""

import json
import sys
from pathlib import Path

import pytest

import rolltap
from rolltap.config import DriverConfig
from rolltap.errors import SetupError
from rolltap.rewards import grading
from rolltap.rollouts import runner
from rolltap.tasks.loading import load_tasks
from tests.rewards.test_code import run_locally
from tests.support import evals, trainees
from tests.support.commands import invoke
from tests.support.provider import Raw, provider
from tests.support.rig import user
from tests.tasks.test_fitting import CITY, OPTION, PROGRAM, SUM

CUT_WORKING = "Six rows of seven make 42 plums. Next, the crows take"


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def served():
    """Serve the replies in `served.replies`, in order."""
    with provider(lambda body: server.replies.pop(0)) as server:
        server.replies = []
        yield server


def evaluate(served, tasks, **settings):
    return rolltap.evaluate(tasks, model="policy", base_url=served.url, concurrency=1, **settings)


def cut_off(text, reason="length"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": reason}
    return Raw(200, {"id": "c1", "object": "chat.completion", "model": "m", "choices": [choice]})


class LocalSandboxes:
    def __init__(self, target, start_rate):
        assert target == "podman"

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass


@pytest.fixture
def _local_code(monkeypatch):
    monkeypatch.setattr(grading, "container_engine", lambda: "podman")
    monkeypatch.setattr(grading, "SandboxClient", LocalSandboxes)
    monkeypatch.setattr(runner, "command_runner", lambda client: run_locally)


@pytest.mark.usefixtures("_local_code")
def test_each_task_of_a_mixed_file_gets_its_grader_and_the_report_names_them(served):
    served.replies = ["18", "iron", "Oslo", "Answer: Oslo", "```python\nf = abs\n```"]
    report = evaluate(served, [SUM, OPTION, CITY, CITY | {"question": "Which city?"}, PROGRAM])
    assert report.mean_reward == 1
    assert json.loads(report.as_json())["graders"] == {"exact": 2, "math": 1, "choice": 1, "code": 1}


@pytest.mark.parametrize(
    ("flags", "line"),
    [([], "math (1), exact (1)"), (["--evaluator", "f1"], "f1\n")],
    ids=["fitting", "named"],
)
def test_the_printed_report_names_the_graders(served, flags, line):
    served.replies = ["18", "Oslo"]
    Path("tasks.json").write_text(json.dumps([SUM, CITY]))
    output = invoke("eval", "tasks.json", *evals.on_provider(served), *flags)
    assert f"graded by {line}" in "\n".join(" ".join(row.split()) for row in output.splitlines())


async def rewarding_itself(task, config):
    await trainees.ask(config, [user(task["question"])])
    return {"reward": 0.5} if task["answer"] == "Oslo" else "18"


def test_a_grader_is_not_reported_where_the_agent_gave_the_reward(served):
    served.replies = ["Hm.", "Hm."]
    report = evaluate(served, [SUM, CITY], agent=rewarding_itself)
    assert (report.graders, report.mean_reward) == ({"math": 1}, 0.75)


@pytest.mark.parametrize(
    ("tasks", "reason"),
    [
        ([{"question": "Why?"}], "task 1: nothing could score this task: it has no answer"),
        ([SUM, {"question": "Which?", "answer": ["a", "b"]}], "task 2: .* is a list or an object"),
        ([{"question": "Write f.", "tests": "assert f()"}], "task 1: .* Pass --evaluator code"),
        ([{"topic": "sums", "answer": 1}], "task 1: there is nothing to ask"),
    ],
)
def test_a_run_that_could_not_ask_or_score_is_refused_before_any_rollout(served, tasks, reason):
    with pytest.raises(SetupError, match=reason):
        evaluate(served, tasks)
    assert (served.requests, Path("rolltap-store/runs").exists()) == ([], False)


async def test_tasks_need_no_answer_where_no_reward_is_needed(served):
    config = DriverConfig().update(model="policy", base_url=served.url)
    started = await runner.Runner.start(config, load_tasks([{"question": "Why?"}]), needs_reward=False)
    await started.aclose()
    assert started.scoring.evaluator is None


def test_a_field_that_the_built_in_agent_does_not_send_is_named(served, caplog):
    served.replies = ["18"]
    assert evaluate(served, [SUM | {"table": "9 | 2"}]).mean_reward == 1
    assert "task 1: the built-in agent does not send `table`" in caplog.text


def test_a_chats_reference_reply_is_graded_against_and_never_sent(served):
    served.replies = ["42"]
    chat = [user("6 x 7?"), {"role": "assistant", "content": "\\boxed{42}"}]
    assert evaluate(served, [{"messages": chat}]).mean_reward == 1
    assert served.requests[0]["messages"] == chat[:1]


SHOWING_ITS_TASK = """
import json, os, sys, urllib.request
body = json.dumps({"messages": [{"role": "user", "content": sys.stdin.read()}]})
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
request = urllib.request.Request(url, body.encode(), headers)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


@pytest.mark.usefixtures("_local_code")
def test_a_program_gets_neither_the_tests_nor_their_set_up(served):
    served.replies = ["```python\nf = abs\n```"]
    Path("agent.py").write_text(SHOWING_ITS_TASK)
    task = PROGRAM | {"tests": "assert f(x) == 7", "test_setup_code": "x = -7", "test_imports": ["import re"]}
    assert evaluate(served, [task], agent_command=f"{sys.executable} agent.py").mean_reward == 1
    assert json.loads(served.requests[0]["messages"][0]["content"]).keys() == {"question", "grader"}


async def passing_on(task, config):
    return {"response": (await trainees.ask(config, [user(task["question"])]))["content"]}


@pytest.mark.parametrize("agent", [None, passing_on])
def test_working_that_was_cut_off_is_no_answer_at_once_or_when_scored_again(served, agent):
    served.replies = [
        CUT_WORKING,
        cut_off(CUT_WORKING),
        cut_off("#### 42"),
        cut_off("\\boxed{42}. I check: 6 x"),
    ]
    report = evaluate(served, [{"question": "How many?", "answer": 42}], attempts=4, agent=agent)
    assert [(rollout.status, rollout.reward) for rollout in report.results[0].rollouts] == [
        ("completed", 1),
        ("truncated", 0),
        ("truncated", 0),
        ("truncated", 1),
    ]
    assert "mean reward 0.500, and 0 changed" in invoke("score", "rolltap-store", "--evaluator", "math")


async def asking_again(task, config):
    messages = [user(task["question"])]
    messages += [await trainees.ask(config, messages), user("Explain it.")]
    await trainees.ask(config, messages)
    return messages[1]["content"]


def test_an_answer_from_a_whole_reply_stands_although_a_later_one_was_cut_off(served):
    served.replies = ["It makes 42", cut_off("Six rows of")]
    assert evaluate(served, [{"question": "How many?", "answer": 42}], agent=asking_again).mean_reward == 1


def test_a_reply_that_the_engine_cut_off_is_no_answer(rig):
    rig.say(f"{CUT_WORKING} some of the plums, and fly off with them to their nests.")
    limit = len(rig.tokenizer.encode(CUT_WORKING, add_special_tokens=False))
    done = evals.evaluate(
        [{"question": "How many?", "answer": 42}], *evals.on_engine(rig), "--max-tokens", limit
    )
    assert done.outcomes == [("truncated", None, 0)]
    assert "42 plums" in done.rows[0]["messages"]
