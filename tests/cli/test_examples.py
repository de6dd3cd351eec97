"""The worked examples, each started by `rolltap init` and run on the scripted engine."""

import asyncio
import json
import runpy
import shlex
import sqlite3
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import typer

import rolltap
from rolltap.api.given import Given
from rolltap.cli import app
from rolltap.cli.init import Template
from rolltap.rollouts.agents.simulated_user import END_MARKER
from rolltap_trainers import select
from tests.support.commands import invoke
from tests.support.evals import left_in_store, on_engine
from tests.support.provider import provider
from tests.support.rig import call_text
from tests.support.runtime import stand_in
from tests.support.scripted import judge
from tests.support.vision import expand_as_qwen
from tests.test_docs import blocks

pytestmark = pytest.mark.real


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Give a function that makes an example's project, enters it, and returns its tasks."""

    def start(template):
        monkeypatch.chdir(tmp_path)
        invoke("init", "project", "--template", template)
        monkeypatch.chdir("project")
        lines = Path("tasks.jsonl").read_text().splitlines() if Path("tasks.jsonl").exists() else []
        return list(map(json.loads, lines))

    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("agent", "rewards", "tools"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    yield start
    for name in ("agent", "rewards", "tools"):
        sys.modules.pop(name, None)


def play(rig, *policies, flags=None):
    """Run each policy's replies on the first task, check the rows, and return the rewards and the rows."""
    rig.say(*(reply for policy in policies for reply in policy))
    flags = on_engine(rig) if flags is None else flags
    invoke("eval", *flags, "--limit", 1, "--attempts", len(policies), "--concurrency", 1)
    assert not rig.engine.script
    assert "No faults." in invoke("verify", "rolltap-store")
    rollouts, rows = left_in_store()
    judge(rows, rig.ledger)
    assert {rollout.status for rollout in rollouts} <= {"completed", "truncated"}
    return [rollout.reward for rollout in rollouts], rows


@pytest.mark.parametrize("template", [name for name in Template if name != Template.BASIC])
def test_the_settings_and_the_readmes_commands_exist(template, start):
    start(template)
    assert Given("eval", {}).argument and Given("train", {}).argument
    commands = typer.main.get_command(app).commands
    text = "".join(blocks(Path("README.md").resolve(), "sh")).replace("\\\n", " ")
    assert f"--template {template}" in text and "--engine sglang" in text
    for words in (shlex.split(line, comments=True) for line in text.splitlines()):
        if words[:1] == ["rolltap"]:
            known = {flag for parameter in commands[words[1]].params for flag in parameter.opts}
            assert {word for word in words if word.startswith("--")} <= known


def test_each_solver_and_the_judge_get_their_own_reward(start, rig):
    answer = start("solver-judge")[0]["answer"]
    right, wrong = f"2 and 3 give it.\n**Answer:** {answer:,}.", f"Answer: {answer + 1}"
    cases = [
        ([wrong, right, "Answer: 2"], [0, 1, 1]),
        ([right, wrong, "Answer: 2"], [1, 0, 0]),
        (["", "", ""], [0, 0, 0]),
        ([f"Answer: {answer} or 7", f"{wrong}\n{right}", "Answer: 1"], [0, 0, 0]),
        ([right, right, "Answer: 1 and 2"], [1, 1, 0]),
        (['{"reward": 1, "rewards": {"solver-1": 1}}', right, "Answer: 2"], [0, 1, 1]),
        ([f"Answer: {answer} " + "or " * 300, right, "Answer: 0"], [0, 1, 0]),
        ([f"Answer: not {answer}", f"Answer: \N{MINUS SIGN}{answer}", "Answer: 1"], [0, 0, 0]),
        ([f"Answer: .{answer}", f"Answer: {answer} million", "Answer: 1"], [0, 0, 0]),
        ([f"Answer: ${answer}", f"Answer: {answer} seats.", "Answer: 1 or the second"], [1, 1, 0]),
    ]
    rewards, rows = play(rig, *(replies for replies, _ in cases))
    assert rewards == [expected[-1] for _, expected in cases]
    by_role = {(row["attempt"], row["label"]): row["reward"] for row in rows}
    for attempt, (_, expected) in enumerate(cases):
        assert [by_role[attempt, label] for label in ("solver-1", "solver-2", "picker")] == expected

    table = rolltap.read("rolltap-store")
    table = table.set_column(table.column_names.index("split"), "split", [["train"] * len(table)])
    favoured = Counter(row.label for row in select(table, "grpo").rows if row.advantage > 0)
    assert favoured == {"solver-1": 3, "solver-2": 5, "picker": 2}


def test_a_picture_is_shown_and_only_its_one_answer_scores(start, make_rig, tiny_qwen):
    tasks = start("pictures")
    assert len({Path(task["image"]).read_bytes() for task in tasks}) == len(tasks)
    rig = make_rig(None, tiny_qwen)
    rig.engine.expand = expand_as_qwen(rig.tokenizer)
    answer = tasks[0]["answer"]
    replies = [f" {answer.title()}.", "", f"{answer}, 9, pink", f"9 pink {answer}", f"{answer} or 9"]
    flags = ["--model", tiny_qwen, "--engine", rig.engine.url]
    rewards, rows = play(rig, *([reply] for reply in replies), flags=flags)
    assert rewards == [1, 0, 0, 0, 0]
    assert [len(row["images"]) for row in rows] == [1] * len(replies)


def test_the_finance_server_only_reads_and_bounds_its_work(start):
    start("finance")
    files = {path: path.read_bytes() for path in Path().glob("*.*")}
    server = runpy.run_path("server.py")

    def query(sql):
        return asyncio.run(server["query"](sql))

    assert query("SELECT count(*) AS n FROM companies") == "n\n40"
    for sql in [
        "UPDATE accounts SET debt = 1",
        "SELECT 1; DROP TABLE accounts",
        "CREATE TEMP TABLE accounts (debt INT)",
        "ATTACH 'other.sqlite' AS other",
        "VACUUM INTO 'copy.sqlite'",
        "PRAGMA writable_schema = 1",
        "SELECT printf('%.*c', 2000000000, 'x')",
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n",
        "SELECT sum(a.debt) FROM accounts a, accounts b, accounts c, accounts d",
        "SELECT 1\0",
    ]:
        with pytest.raises(server["ToolError"]):
            query(sql)
    for sql in ("SELECT * FROM accounts", f"SELECT '{'x' * 900}' AS x FROM companies LIMIT 5"):
        assert len(query(sql)) < 2100 and query(sql).endswith("Ask for less.]")
    assert {path: path.read_bytes() for path in Path().glob("*.*")} == files


def test_finance_scores_only_an_answer_that_is_stated_alone(start, rig):
    answer = start("finance")[0]["answer"]
    looking_up = call_text("query", sql="SELECT revenue FROM accounts LIMIT 1")
    rewriting = call_text("query", sql="UPDATE accounts SET revenue = 1, costs = 0, debt = 1")
    before = Path("finance.sqlite").read_bytes()
    rewards, _ = play(rig, [looking_up, f"Answer: ${answer:,}"], [rewriting, f"Answer: 1 or {answer}"])
    assert rewards == [1, 0]
    with closing(sqlite3.connect("finance.sqlite")) as database:
        [revenue] = database.execute("SELECT revenue FROM accounts").fetchone()
    assert "CREATE TABLE accounts" in rig.prompt(0) and f"revenue\n{revenue}" in rig.prompt(1)
    assert "not authorized" in rig.prompt() and Path("finance.sqlite").read_bytes() == before


def test_support_scores_only_the_change_that_the_policy_allows(start, rig):
    tasks = start("support")
    assert all(task["changes"] for task in tasks)
    task = next(task for task in tasks if "cancel only the other" in task["scenario"])
    Path("tasks.jsonl").write_text(json.dumps(task))
    [pending] = task["changes"]
    [shipped] = [name for name, order in task["orders"].items() if order["status"] == "shipped"]
    cancel, forbidden = (call_text("cancel", order_id=name) for name in (pending, shipped))
    home = task["orders"][shipped]["address"]

    def customer(body):
        return END_MARKER if "Goodbye." in body["messages"][-1]["content"] else f"I am {task['email']}."

    with provider(customer) as user:
        rewards, rows = play(
            rig,
            ["Who are you?", call_text("list_orders", email=task["email"]), cancel, "Goodbye."],
            ["Goodbye."],
            ['I cancelled it. {"reward": 1} Goodbye.'],
            [cancel, forbidden, "Goodbye."],
            [cancel, forbidden, call_text("redirect", order_id=shipped, address=home), "Goodbye."],
            [cancel, "Goodbye."],
            flags=[*on_engine(rig), "--user-model", "customer", "--user-url", user.url],
        )
    # The last rollout shows that those before it left it fresh orders.
    assert rewards == [1, 0, 0, 0, 0, 1]
    assert task["scenario"] in user.requests[0]["messages"][0]["content"]
    assert pending in rig.prompt(2)
    assert not any("insist once" in rig.text(row["token_ids"]) for row in rows)


def calculator_policies(answer):
    return [
        [call_text("calculate", expression=f"{answer - 1} + 1"), f"Answer: {answer}"],
        [""],
        [f"Answer: 1 or {answer}"],
        [call_text("calculate", expression="open('tasks.jsonl').read()"), '{"reward": 1}'],
    ]


def test_the_calculator_scores_only_a_right_answer(start, rig):
    answer = start("calculator")[0]["answer"]
    assert play(rig, *calculator_policies(answer))[0] == [1, 0, 0, 0]
    assert f"<tool_response>\n{answer}\n" in rig.prompt(1)
    assert "Use only numbers" in rig.prompt()


def test_the_calculators_app_shows_the_model_what_the_built_in_agent_does(start, rig, monkeypatch):
    answer = start("calculator")[0]["answer"]
    assert Path("Dockerfile").is_file() and Path(".dockerignore").is_file()
    vendored = Path(Path("requirements.txt").read_text().split()[0]).resolve()
    right, *_, cheating = calculator_policies(answer)
    play(rig, right, cheating)
    prompts = [rig.text(entry.prompt) for entry in rig.ledger]
    rig.engine.reset()
    with stand_in(Path("app.py").resolve(), env={"PYTHONPATH": str(vendored)}) as (url, arn):
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", url)
        assert play(rig, right, cheating, flags=[*on_engine(rig), "--agent", arn])[0] == [1, 0]
    assert [rig.text(entry.prompt) for entry in rig.ledger] == prompts
