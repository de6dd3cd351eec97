"""The built-in agent with tools that are Python functions."""

import json
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import psutil
import pytest

import rolltap
from rolltap.config import DriverConfig
from rolltap.errors import SetupError
from rolltap.rollouts.agents.builtin import DEFAULT_TURN_BUDGET, MAX_OBSERVATION_CHARACTERS
from rolltap.rollouts.agents.environment import Environment, EnvironmentSource, Step, tool_schema
from rolltap.rollouts.identity import identify
from tests.support import evals
from tests.support.commands import invoke
from tests.support.provider import provider
from tests.support.tool_use import call, observations, play, playing, written_call

TASK = {"id": "a", "prompt": "6 x 7?", "answer": 42}
TOOLS = '''
from __future__ import annotations
import asyncio, enum, functools, sys
from os.path import join
from typing import Annotated, Literal
import pydantic

class Unit(enum.Enum):
    METRE = "m"

class Point(pydantic.BaseModel):
    title: str
    x: int = 0

def multiply(a: int, b: int = 2) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
    """
    return a * b

async def describe(point: Point, /, unit: Unit, schema: Annotated[str | None, "A note."] = None):
    return {"point": point, "is_metre": unit is Unit.METRE, "schema": schema}

@functools.cache
def fail(how: Literal["divide", "exit", "flood", "surrogate"]):
    if how == "exit":
        sys.exit(3)
    return {"flood": "a" * 10**6 + "z", "surrogate": "\\ud800"}.get(how) or 1 / 0

async def cancel():
    raise asyncio.CancelledError

def _hidden(): ...
'''
SHOP = """
import sqlite3

SEEN = []

class Tools:
    def __init__(self, task):
        self.cart = task["cart"]
        self._db = sqlite3.connect(":memory:")

    def add(self, item: str):
        SEEN.append(item)
        self.cart.append(item)
        return [len(SEEN), self._db.execute("select 1").fetchone()]

    def close(self):
        self._db.close()
        with open("closed", "a") as file:
            file.write("x")

def grade(task, result):
    return result["state"] == {"cart": ["tea", "milk"]}
"""


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("tools", None)


def with_tools(source):
    Path("tools.py").write_text(source)
    return ["--tools", "tools.py"]


def test_a_rollout_with_tools_is_one_exact_row(rig):
    broken = '<tool_call>\n{"name": "multiply", \n</tool_call>'
    rig.say(broken, written_call("multiply", a=6, b=7) + "\n" + written_call("multiply", a=1), "42")
    done = evals.evaluate([TASK], *evals.on_engine(rig), *with_tools(TOOLS))
    assert done.outcomes == [("completed", None, 1)]
    [row] = done.rows
    said = [(message["role"], message["content"]) for message in json.loads(row["messages"])]
    assert said[2][0] == "user" and "could not be read" in said[2][1]
    assert said[4:] == [("tool", "42"), ("tool", "2"), ("assistant", "42")]
    invoke("verify", "rolltap-store")


def test_without_tools_it_makes_one_plain_call():
    done, request = play([call("multiply", a=1)], [TASK])
    assert (request["messages"], "tools" in request) == ([{"role": "user", "content": "6 x 7?"}], False)
    assert (done.outcomes, done.rollouts[0].turns) == ([("completed", None, 0)], 1)


def test_a_file_offers_its_own_public_functions_by_signature_and_docstring():
    _, request = play(["42"], [TASK], *with_tools(TOOLS))
    offered = {tool["function"]["name"]: tool["function"] for tool in request["tools"]}
    assert list(offered) == ["multiply", "describe", "fail", "cancel"]
    assert offered["multiply"] == {
        "name": "multiply",
        "description": "Multiply two numbers.",
        "parameters": {
            "type": "object",
            "properties": {
                "a": {"type": "integer", "description": "The first."},
                "b": {"type": "integer", "default": 2},
            },
            "required": ["a"],
        },
    }
    properties = offered["describe"]["parameters"]["properties"]
    assert list(properties["point"]["properties"]) == ["title", "x"]
    assert properties["unit"] == {"type": "string", "enum": ["m"]}
    assert properties["schema"] == {"type": "string", "description": "A note."}


@pytest.mark.real
@pytest.mark.parametrize(
    ("ending", "spec", "names"),
    [("__all__ = ['fail', 'multiply']", "tools.py", ["fail", "multiply"]), ("", "tools.py:fail", ["fail"])],
)
def test_some_of_a_files_functions(ending, spec, names):
    with_tools(TOOLS + ending)
    _, request = play(["42"], [TASK], "--tools", spec)
    assert [tool["function"]["name"] for tool in request["tools"]] == names


def test_results_and_errors_go_back_to_the_model():
    cases = [
        (call("describe", point={"title": "t"}, unit="m"), '{"point":{"title":"t","x":0},"is_metre":true,'),
        (call("multiply", a="6", b=7), "42"),
        (call("multiply", a="six"), "`a`: Input should be a valid integer"),
        (call("multiply", b=1), "`a`: Field required"),
        (call("multiply", a=1, c=1), "`c`: Extra inputs"),
        (call("multiply", "[6, 7]"), "must be a JSON object"),
        (call("multiply", '{"a": '), "must be a JSON object"),
        (call("multiply", '{"a": "\\ud800"}'), "must be a JSON object"),
        (call("_hidden"), "there is no tool called '_hidden'. The tools are multiply, describe"),
        (call("fail", how="divide"), "Error: ZeroDivisionError: division by zero"),
        (call("fail", how="exit"), "Error: SystemExit: 3"),
        (call("cancel", ""), "Error: CancelledError"),
        (call("fail", how="surrogate"), "\\ud800"),
        (call("fail", how="flood"), "a\n[980,001 characters are left out.]\na"),
    ]
    done, request = play([*(reply for reply, _ in cases), "42"], [TASK], *with_tools(TOOLS))
    assert done.outcomes == [("completed", None, 1)]
    for (_, expected), seen in zip(cases, observations(request), strict=True):
        assert expected in seen
    assert seen.endswith("z") and len(seen) < MAX_OBSERVATION_CHARACTERS + 100


@pytest.mark.real
def test_each_rollout_has_a_state_of_its_own_which_is_kept_for_scoring_again():
    with playing([call("add", item="milk"), "Done."]) as served:
        flags = [*with_tools(SHOP), "--evaluator", "tools.py:grade", "--attempts", 6, "--concurrency", 6]
        done = evals.evaluate([{"prompt": "Milk.", "cart": ["tea"]}], *evals.on_provider(served), *flags)
    assert done.outcomes == [("completed", None, 1)] * 6
    assert {seen for request in served.requests for seen in observations(request)} == {"[1,[1]]"}
    assert [tool["function"]["name"] for tool in served.requests[0]["tools"]] == ["add"]
    # The check before the run makes one too.
    assert Path("closed").read_text() == "x" * 7
    Path("count.py").write_text("def items(task, result):\n    return len(result['state']['cart'])")
    assert "mean reward 2" in invoke("score", "rolltap-store", "--evaluator", "count.py:items")


@pytest.mark.real
def test_functions_and_classes_from_python():
    def scale(x: int, factor: int):
        return x * factor

    class Counter:
        bumps = []  # noqa: RUF012 - each rollout must get its own.

        async def bump(self):
            self.bumps.append(1)

        def state(self):
            return {"bumps": len(self.bumps)}

    with playing([call("bump"), call("scale", x=21), "42"]) as served:
        report = rolltap.evaluate(
            [TASK],
            model="policy",
            base_url=served.url,
            tools=[partial(scale, factor=2), Counter],
            evaluator=lambda task, result: result["state"]["bumps"],
            attempts=2,
        )
    assert (report.mean_reward, observations(served.requests[-1])) == (1, ["null", "42"])
    with pytest.raises(SetupError, match="which all rollouts would share"):
        rolltap.evaluate([TASK], model="policy", base_url=served.url, tools=[Counter().bump])


@pytest.mark.real
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(x): ...", "`f` cannot be a tool: `x` has no type"),
        ("def f(*words: str): ...", "it takes *words: str"),
        ("def f(x: 'Missing'): ...", "name 'Missing' is not defined"),
        ("import socket\ndef f(x: socket.socket): ...", "types that JSON can hold"),
        ("from typing import Callable\ndef f(x: Callable): ...", "types that JSON can hold"),
        ("def f():\n    yield", "it yields"),
        ("def größe(): ...", "A tool cannot be called"),
        ("from os.path import join", "tools.py offers no tool"),
        ("__all__ = ['gone']", "has no `gone`"),
        ("def f(:", "Cannot import tools.py: SyntaxError"),
        ("def f(): ...\nclass Tools:\n    def f(self): ...", "More than one tool is called `f`"),
        ("class Tools:\n    def __init__(self, a, b): ...", "must be made as Tools(task) or Tools()"),
        (
            "class Tools:\n    def __init__(self, task): task['db']",
            "line 1: The tools of tools.py did not start",
        ),
        ("class Tools:\n    rows = [object()]", "`rows` is not JSON (it holds an object of the class object"),
        ("class Tools:\n    best = {'a': float('nan')}", "`best` is not JSON"),
        ("class Tools:\n    def state(self): return 1", "state() must return a dict"),
    ],
)
def test_unusable_tools_are_one_line_before_any_rollout(source, message):
    done, request = play(["42"], [TASK], *with_tools(source))
    assert message in str(done.error) and "\n" not in str(done.error)
    assert (request, done.rollouts) == (None, [])


@pytest.mark.real
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tools", "gone.py"], "There is no file gone.py"),
        (["--tools", "tools.yaml"], "--tools takes a .py file"),
        (["--tools", "tools.py", "--tools", "tools.py:fail"], "More than one tool is called `fail`"),
        (["--tools", "tools.py", "--agent-command", "true"], "--tools is for the built-in agent"),
    ],
)
def test_unusable_flags(flags, message):
    with_tools(TOOLS)
    assert message in str(play(["42"], [TASK], *flags)[0].error)


@pytest.mark.real
def test_endless_calls_run_out_of_turns():
    done, _ = play([call("multiply", a=21) | {"content": "42"}], [TASK], *with_tools(TOOLS))
    assert done.outcomes == [("failed", "budget_exceeded", 0)]
    assert done.rollouts[0].turns == DEFAULT_TURN_BUDGET


@pytest.mark.real
def test_a_tools_processes_end_with_a_rollout_that_times_out():
    source = """
import pathlib, subprocess
def wait():
    process = subprocess.Popen(["sleep", "600"])
    pathlib.Path("pid").write_text(str(process.pid))
    process.wait()
"""
    done, _ = play([call("wait")], [TASK], *with_tools(source), "--timeout", 3)
    assert done.outcomes == [("failed", "timeout", 0)]
    pid = int(Path("pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"


@pytest.mark.real
def test_the_tools_are_part_of_a_runs_identity():
    def evaluate(*flags):
        sys.modules.pop("tools", None)
        return str(play(["42"], [TASK], "--run-id", "r", *flags)[0].error)

    assert evaluate(*with_tools(TOOLS)) == evaluate(*with_tools(TOOLS + "# A comment.")) == "None"
    assert "differs in the tools," in evaluate(*with_tools(TOOLS.replace("a * b", "a + b + 0")))
    assert "differs in --tools," in evaluate()
    plain, equipped = (identify([], DriverConfig(tools=tools).settings()) for tools in ((), ("tools.py",)))
    assert equipped.changes_from(plain) == ["--tools"]
    assert not {"--tools", "--user-model"} & plain.parts.keys()


def test_a_shim_takes_tools_and_finds_them_from_any_folder():
    config = DriverConfig.from_shim_keys({"tools": ["a.py", "b.py:f", "c:f", "mcp.json"]}).absolute()
    assert config.tools == (f"{Path.cwd()}/a.py", f"{Path.cwd()}/b.py:f", "c:f", f"{Path.cwd()}/mcp.json")
    assert DriverConfig.from_shim_keys({"tools": "a.py"}).tools == ("a.py",)
    with pytest.raises(SetupError, match="cannot be 3"):
        DriverConfig.from_shim_keys({"tools": 3})


class Corridor(Environment, EnvironmentSource):
    """Pays a quarter for each step, and ends at the third."""

    tools = (tool_schema("step", "Walk on.", {"type": "object", "properties": {}}),)
    gives_rewards = True
    steps = 0

    def opens(self, task):
        return True

    def open(self, job):
        return nullcontext(Corridor())

    async def opening(self, messages):
        return [*messages, {"role": "user", "content": "Walk."}]

    async def call(self, name, arguments):
        self.steps += 1
        return Step("You walk.", 0.25, done=self.steps == 3)


@pytest.mark.real
def test_an_environment_opens_the_conversation_rewards_turns_and_ends_it(rig, monkeypatch):
    monkeypatch.setattr("rolltap.rollouts.agents.tool_sources", lambda *_: [Corridor()])
    rig.say(written_call("step"), written_call("jump"), "\n".join([written_call("step")] * 3))
    done = evals.evaluate([{"id": "a", "system": "Be quick."}], *evals.on_engine(rig))
    assert done.outcomes == [("completed", None, 0.75)]
    assert [message["content"] for message in json.loads(done.rows[0]["messages"])[:2]] == [
        "Be quick.",
        "Walk.",
    ]


ASKING = """
import os, httpx, openai
def ask(model: str = "helper"):
    client = openai.OpenAI(base_url=os.environ["HELPER"], api_key="made-up", max_retries=0)
    return client.chat.completions.create(model=model, messages=[]).choices[0].message.content
def post(url: str):
    httpx.post(url, json={}, params={"key": "from-a-file", "as": os.environ["SHOP_TOKEN"]}).raise_for_status()
"""


@pytest.mark.real
@pytest.mark.parametrize(
    ("arguments", "status", "outcome"),
    [
        ({}, 503, ("excluded", "unavailable", None)),
        ({}, 404, ("excluded", "unavailable", None)),
        ({}, 400, ("completed", None, 0)),
        ({"model": "invented"}, 404, ("completed", None, 0)),
    ],
)
def test_the_outage_of_a_tools_model_is_no_score(monkeypatch, arguments, status, outcome):
    with provider(lambda body: status) as helper:
        monkeypatch.setenv("HELPER", helper.url)
        done, _ = play([call("ask", **arguments), "41"], [TASK], *with_tools(ASKING))
    assert done.outcomes == [outcome]


@pytest.mark.real
def test_an_address_of_the_policys_is_no_outage_and_its_error_holds_no_secret(monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "made-up/secret+1")
    with provider(lambda body: 503) as helper:
        script = [call("post", url=f"{helper.url}/chat/completions"), "41"]
        done, request = play(script, [TASK], *with_tools(ASKING))
    assert done.outcomes == [("completed", None, 0)]
    assert "/chat/completions?key=***&as=***'" in observations(request)[0]
    assert "made-up" not in str(done.rows)


@pytest.mark.real
def test_a_marked_evaluator_is_not_offered():
    source = "import rolltap\ndef f(): ...\n@rolltap.evaluator\ndef check(task: dict, result: dict): ..."
    _, request = play(["42"], [TASK], *with_tools(source))
    assert [tool["function"]["name"] for tool in request["tools"]] == ["f"]


@pytest.mark.real
@pytest.mark.parametrize(
    ("value", "outcome"), [("1", ("completed", None, 1)), ("nan", ("failed", "tool_broken", 0))]
)
def test_a_state_that_stops_being_json_is_a_failure(value, outcome):
    source = "class Tools:\n    def put(self, value: float): self.values = {value}"
    done, _ = play([call("put", value=value), "42"], [TASK], *with_tools(source))
    assert done.outcomes == [outcome]


@pytest.mark.real
def test_an_outage_stays_one_however_long_the_tools_take_to_close():
    source = """
import time, rolltap
class Tools:
    _seconds = 0
    def look_up(self):
        self._seconds = 3.5
        raise rolltap.Unavailable("The database is down.")
    def close(self):
        time.sleep(self._seconds)
"""
    done, _ = play([call("look_up")], [TASK], *with_tools(source), "--timeout", 2)
    assert done.outcomes == [("excluded", "unavailable", None)]
