"""Agents that take only the task, and whose clients know nothing of Rolltap."""

import asyncio
import json
import os
import re
import sys
import textwrap

import openai
import pytest

import rolltap
from rolltap.errors import SetupError
from rolltap.rollouts.agents.keys import load_agent
from rolltap.templates import loading
from tests.support import models
from tests.support.commands import invoke
from tests.support.driving import drive, outcomes
from tests.support.processes import nowhere
from tests.support.provider import provider
from tests.support.rig import user
from tests.support.scripted import judge
from tests.support.unchanged import AGENTS, assert_unmixed, write_agent

KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")


@pytest.fixture(autouse=True)
def _no_keys(monkeypatch, tmp_path):
    # The hub is out of reach from here on.
    loading.load_tokenizer(models.SMOLLM3)
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("OPENAI", "ANTHROPIC"))
    }
    # A call that escaped would find no server.
    monkeypatch.setattr(os, "environ", variables | {"HTTPS_PROXY": nowhere()})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("unchanged_agent", None)


@pytest.mark.parametrize("count", [8, pytest.param(64, marks=pytest.mark.real)])
@pytest.mark.parametrize("name", [name for name in AGENTS if name != "langgraph"])
async def test_many_rollouts_of_one_client_hold_only_their_own_calls(rig, tmp_path, name, count):
    rig.say(*["Noted."] * 2 * count)
    tasks = [{"word": f"word{number}x"} for number in range(count)]
    rollouts = await drive(rig, write_agent(tmp_path, name), tasks)
    assert outcomes(rollouts) == [("completed", None, 1)] * count
    rows = rig.shard_rows()
    judge(rows, rig.ledger)
    assert_unmixed(rows, {f"t{number:03}": task["word"] for number, task in enumerate(tasks)})


def test_evaluators_and_clients_with_an_address_are_left_alone(rig, tmp_path):
    os.environ.update(OPENAI_BASE_URL=f"{rig.url}/v1", OPENAI_API_KEY="judge-1")
    source = f"""
        import openai
        client = openai.OpenAI()
        helper = openai.OpenAI(base_url="{rig.url}/sessions/helper-1/v1")

        def ask(who, text):
            who.chat.completions.create(model="any", messages=[{{"role": "user", "content": text}}])

        def solve(task):
            ask(client, "policy")
            ask(helper, "helper")

        def score(task, result):
            ask(client, "judge")
            return 1
    """
    (tmp_path / "unchanged_agent.py").write_text(textwrap.dedent(source))
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Go."}')
    rig.say("a", "b", "c")
    flags = ["--agent", "unchanged_agent:solve", "--evaluator", "unchanged_agent:score"]
    invoke("eval", "tasks.jsonl", "--gateway", rig.url, *flags)
    rows = [*rig.shard_rows(), *rig.rows("helper-1"), *rig.rows("judge-1")]
    assert [json.loads(row["messages"])[0]["content"] for row in rows] == ["policy", "helper", "judge"]


async def test_a_call_that_is_not_captured_never_sends_the_placeholder(rig):
    def embed(task):
        with openai.OpenAI() as client:
            client.embeddings.create(model="any", input="text")

    [rollout] = await drive(rig, embed)
    assert re.search("AuthenticationError.*Set OPENAI_API_KEY", rollout.error)


async def test_an_unreachable_gateway_is_no_fault_of_a_captured_agent(rig):
    def ask(task):
        with openai.OpenAI(max_retries=0) as client:
            client.chat.completions.create(model="any", messages=[user("Go.")])

    rollouts = await drive(rig, ask, advertise_url=nowhere())
    assert outcomes(rollouts) == [("excluded", "model_unreachable", None)]


def test_a_provider_is_asked_for_the_model_under_evaluation(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"word": "one"}')
    with provider(lambda body: "Noted.") as served:
        flags = ["--base-url", served.url, "--model", "chosen", "--temperature", 0.25]
        invoke("eval", "tasks.jsonl", "--agent", write_agent(tmp_path, "openai"), *flags)
    assert {(body["model"], body["temperature"]) for body in served.requests} == {("chosen", 0.25)}


def test_a_module_can_still_load_its_own_key(tmp_path):
    source = "import os, openai\nos.environ.setdefault('OPENAI_API_KEY', 'real')\nclient = openai.OpenAI()\n"
    (tmp_path / "unchanged_agent.py").write_text(source + "def solve(task): pass")
    load_agent("unchanged_agent:solve")
    assert sys.modules["unchanged_agent"].client.api_key == "real"


def test_an_agent_with_a_config_gets_no_placeholder(tmp_path):
    (tmp_path / "unchanged_agent.py").write_text(
        "import openai\nopenai.OpenAI()\ndef solve(task, config): pass"
    )
    with pytest.raises(SetupError, match="Cannot import unchanged_agent: OpenAIError"):
        load_agent("unchanged_agent:solve")
    assert not os.environ.keys() & set(KEYS)


async def test_rllms_spellings(rig):
    @rolltap.rollout(name="solver")
    async def solve(task, config):
        await asyncio.sleep(0)
        return float(config.model == config["model"] == config.model_id)

    assert (await drive(rig, solve, needs_model=False))[0].reward == 1
    with pytest.raises(SetupError, match="and solver is not"):
        rolltap.rollout(name="solver")(lambda: None)
