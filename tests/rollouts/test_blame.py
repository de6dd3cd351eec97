"""Who failed a rollout is decided by evidence, and every task is accounted for."""

import asyncio
import itertools
import os
import subprocess
import sys
import threading
import time
import urllib.request
from types import SimpleNamespace

import httpx
import openai
import pytest

import rolltap
from rolltap.agentcore.rate_limits import RateLimit
from rolltap.rewards.evaluators import Evaluator, choose_grader
from rolltap.rollouts.report import summarize_rollouts
from rolltap.rollouts.scoring import Scoring
from rolltap.tasks.task import TaskSet
from rolltap.utils import plugins
from tests.rollouts.test_driver import GO, chat
from tests.support import trainees
from tests.support.driving import drive, outcomes
from tests.support.processes import ROOT, free_port, nowhere
from tests.support.rig import user, wait_until
from tests.support.runtime import Session, alive, stand_in
from tests.support.scripted import Say

SIDE = {"X-Rolltap-Label": "side"}


def ending(summary):
    return summary["status"], summary["cause"]


def finish(rig, **outcome):
    return ending(rig.http.post("/sessions/s1/finish", json=outcome).json())


@pytest.mark.real
async def test_an_engine_that_is_silent_until_the_deadline_excludes(rig):
    async def agent(task, config):
        return await chat(config)

    rig.engine.stalled = True
    assert outcomes(await drive(rig, agent, timeout=1.5)) == [("excluded", "engine_stalled", None)]


async def test_a_reply_that_never_ends_is_the_policys(rig):
    async def agent(task, config):
        return await chat(config)

    rig.say(Say("and on " * 500, hold_after=900))
    assert outcomes(await drive(rig, agent, timeout=2)) == [("failed", "timeout", 0)]


def test_a_stall_is_got_past_by_a_retry_that_joins_the_call(make_rig):
    rig = make_rig(disconnect_grace=600)
    rig.say("late")
    rig.engine.stalled = True
    with pytest.raises(httpx.ReadTimeout):
        rig.post(GO, timeout=1.5)
    wait_until(lambda: rig.gateway._server.backend._stall_checks)
    rig.engine.stalled = False
    assert "late" in rig.post(GO, headers={"x-stainless-retry-count": "1"}).text
    assert finish(rig, reward=0, status="failed") == ("failed", None)


def with_httpx(config):
    httpx.post(f"{config.base_url}/chat/completions", json=GO)


def with_openai(config):
    with openai.OpenAI(base_url=config.base_url, api_key=config.api_key, max_retries=0) as client:
        try:
            client.chat.completions.create(model="m", **GO)
        except openai.APIError as error:
            raise ExceptionGroup("a framework's own", [error]) from None


def with_urllib(config):
    urllib.request.urlopen(f"{config.base_url}/chat/completions", b"{}")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (with_httpx, "model_unreachable"),
        (with_openai, "model_unreachable"),
        (with_urllib, "gateway_restarted"),
    ],
)
async def test_a_restart_excludes_whatever_the_agents_client(make_rig, call, cause):
    rig = make_rig(port=free_port())

    def agent(task, config):
        with_httpx(config)
        rig.stop()
        try:
            call(config)
        finally:
            rig.start()

    rig.say("ok", "ok")
    [rollout] = await drive(rig, agent)
    assert (rollout.status, rollout.cause) == ("excluded", cause)


def test_a_failure_after_a_restart_that_was_got_past_is_the_agents(rig):
    rig.say("one", "two")
    rig.post(GO)
    rig.stop()
    rig.start()
    rig.post(GO)
    assert finish(rig, reward=0, status="failed") == ("failed", None)


async def test_an_exceptions_wording_and_status_decide_nothing(rig):
    class ToolError(Exception):
        status_code = 500

    async def agent(task, config):
        await chat(config)
        if task["how"] == "status":
            raise ToolError
        if task["how"] == "wording":
            raise RuntimeError("APIConnectionError: Connection error.")
        async with httpx.AsyncClient() as http:
            await http.get(f"{nowhere()}/a-tools-server")

    rig.say(*["ok"] * 3)
    rollouts = await drive(rig, agent, [{"how": how} for how in ("status", "wording", "tool")])
    assert outcomes(rollouts) == [("failed", "agent_error", 0)] * 3


APP = """
import httpx, rolltap_agent
app = rolltap_agent.AgentCoreRuntimeApp()

@app.entrypoint
def handle(payload):
    httpx.post(payload.get("tool") or payload["_config"]["base_url"] + "/chat/completions")

app.run()
"""


async def test_an_app_reports_which_of_its_calls_failed(rig, tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(APP)
    with stand_in(tmp_path / "app.py") as (url, arn):
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", url)
        rollouts = await drive(
            rig, arn, [{}, {"tool": f"{nowhere()}/tool"}], advertise_url=nowhere(), needs_model=False
        )
    assert outcomes(rollouts) == [("excluded", "model_unreachable", None), ("failed", "agent_error", 0)]


async def test_a_sandbox_that_is_lost_while_others_start_fails_even_if_the_agent_hides_it(rig, monkeypatch):
    async def agent(task, config):
        await chat(config)
        async with rolltap.SandboxClient(arn) as client:
            sandbox = await client.start()
            if task["lost"]:
                await sandbox.run(["true"])
                await asyncio.to_thread(Session(url, arn, sandbox.session_id).stop)
                with pytest.raises(rolltap.RolltapError):
                    await sandbox.run(["true"])
            else:
                with pytest.raises(rolltap.RolltapError):
                    await sandbox.run(["no-such-program"])
        return 0

    rig.say("ok", "ok")
    with stand_in(ROOT / "agent/rolltap_agent/sandbox.py") as (url, arn):
        monkeypatch.setenv("AWS_ENDPOINT_URL_BEDROCK_AGENTCORE", url)
        rollouts = await drive(rig, agent, [{"lost": True}, {"lost": False}])
    assert outcomes(rollouts) == [("failed", "sandbox_broken", 0), ("completed", None, 0)]


async def test_an_agent_that_blocks_the_loop_harms_only_itself(rig, caplog):
    started, released = [], asyncio.Event()

    async def agent(task, config):
        started.append(task)
        if task["does"] == "block":
            while len(started) < 4:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            time.sleep(4)  # noqa: ASYNC251
            asyncio.get_running_loop().call_later(0.05, released.set)
        else:
            await asyncio.wait_for(released.wait(), task.get("patience"))
        return 1

    tasks = [{"does": "block"}, {"does": "wait"}, {"does": "wait"}, {"does": "wait", "patience": 3}]
    rollouts = await drive(rig, agent, tasks, timeout=3, needs_model=False)
    assert outcomes(rollouts) == [("failed", "timeout", 0), *[("completed", None, 1)] * 3]
    assert [row["cause"] for row in rig.shard_rows() if row["status"] == "excluded"] == ["driver_stalled"]
    assert "must not block" in caplog.text


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [({"reward": 1}, ("completed", None)), ({"status": "failed"}, ("excluded", "engine_error"))],
)
def test_a_failed_side_call_excludes_only_a_rollout_that_fails(rig, outcome, expected):
    rig.say("done", Say("a title", tamper=dict.clear))
    rig.post(GO)
    assert rig.post({"messages": [user("Name this.")]}, headers=SIDE).status_code == 502
    assert finish(rig, **outcome) == expected


async def test_an_agent_can_exclude_its_rollout(rig):
    results = [
        {"status": "excluded", "reward": 0},
        {"status": "excluded", "cause": "db_down"},
        {"status": "ok", "reward": 1},
    ]
    assert outcomes(await drive(rig, lambda task, config: task, results, needs_model=False)) == [
        ("excluded", "agent_excluded", None),
        ("excluded", "db_down", None),
        ("completed", None, 1),
    ]


async def test_a_spent_budget_keeps_its_cause(rig):
    async def agent(task, config):
        while True:
            await chat(config)

    rig.say("one", "two")
    assert outcomes(await drive(rig, agent, budgets={"turn_budget": 2})) == [("failed", "budget_exceeded", 0)]


class Unspeakable(Exception):
    def __str__(self):
        raise ValueError


RAISED = [asyncio.CancelledError, KeyboardInterrupt, SystemExit, GeneratorExit, StopIteration, Unspeakable]


def raises(task, result=None):
    if "kind" in task:
        raise RAISED[task["kind"]]
    return 1


async def raises_later(task, result=None):
    await asyncio.sleep(0)
    return raises(task)


@pytest.mark.parametrize("agent", [raises, raises_later])
async def test_whatever_an_agent_raises_is_one_failed_rollout(rig, agent):
    rollouts = await drive(
        rig, agent, [{"kind": kind} for kind in range(len(RAISED))], concurrency=2, needs_model=False
    )
    assert outcomes(rollouts) == [("failed", "agent_error", 0)] * len(RAISED)


@pytest.mark.parametrize("name", ["raises", "raises_later"])
async def test_whatever_an_evaluator_raises_is_one_failed_rollout(rig, name):
    scoring = Scoring(choose_grader(TaskSet("t", "test", [], None), f"{__name__}:{name}", None), True)
    tasks = [{"kind": kind} for kind in range(len(RAISED))]
    rollouts = await drive(rig, lambda task, config: "", [*tasks, {}], scoring=scoring, needs_model=False)
    assert outcomes(rollouts) == [("failed", "invalid_reward", 0)] * len(RAISED) + [("completed", None, 1)]
    with pytest.raises(rolltap.RolltapError, match="No rollout could be scored"):
        await drive(
            rig, lambda task, config: "", tasks, scoring=Scoring(scoring.evaluator), needs_model=False
        )


async def test_an_agent_that_cancels_itself_or_returns_the_unreadable_is_accounted_for(rig):
    async def agent(task, config):
        if task["does"] == "cancel":
            asyncio.current_task().cancel()
            await asyncio.sleep(1)
        return {"reward": 1, "metrics": {"\ud800": "\ud800" if task["does"] == "garble" else Unspeakable()}}

    rollouts = await drive(
        rig, agent, [{"does": does} for does in ("cancel", "garble", "spoil")], needs_model=False
    )
    assert [rollout.status for rollout in rollouts] == ["failed", "completed", "failed"]


async def test_an_evaluators_deadline_leaves_out_its_wait_for_a_thread(rig, monkeypatch):
    monkeypatch.setattr(plugins, "THREADS", 1)
    started, released = itertools.count(), threading.Event()

    def agent(task, config):
        """The second holds the agents' one thread until the first has been scored."""
        return next(started) == 0 or released.wait(60)

    async def score(task, result):
        return await plugins.call(lambda: released.set() or result)

    scoring = Scoring(Evaluator(score, blocks=True), True)
    rollouts = await drive(rig, agent, [{}] * 2, scoring=scoring, needs_model=False)
    assert outcomes(rollouts) == [("completed", None, 1)] * 2


def starts_by_subprocess(task, config):
    subprocess.run(["sh", "-c", task["script"]])


def starts_by_system(task, config):
    os.system(task["script"])


async def starts_by_asyncio(task, config):
    await (await asyncio.create_subprocess_shell(task["script"], start_new_session=True)).wait()


@pytest.mark.parametrize("agent", [starts_by_subprocess, starts_by_system, starts_by_asyncio])
async def test_a_timed_out_agents_processes_end_and_no_others(rig, tmp_path, agent):
    script = f"sleep 600 & echo $! > {tmp_path}/pid; wait"
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:  # noqa: ASYNC220
        assert outcomes(await drive(rig, agent, [{"script": script}], timeout=2, needs_model=False)) == [
            ("failed", "timeout", 0)
        ]
        wait_until(lambda: not alive((tmp_path / "pid").read_text()))
        assert bystander.poll() is None
        bystander.kill()


async def test_an_agent_that_bypasses_the_gateway_stops_the_run_early(rig):
    runs = []
    with pytest.raises(rolltap.RolltapError, match="client of its own"):
        await drive(rig, lambda task, config: runs.append(1) or 1, [{}] * 500, concurrency=4)
    assert len(runs) < 40


async def test_an_evaluator_outranks_label_rewards_and_an_unused_label_is_reported(rig):
    async def agent(task, config):
        await trainees.ask(config, [user("go")], "solver")
        return {"reward": 0.5, "rewards": {"solver": 1, "slover": 0}}

    async def judge(task, result):
        return 0.7

    rig.say("ok", "ok")
    assert summarize_rollouts(await drive(rig, agent)).unused_labels == {"slover": 1}
    assert outcomes(await drive(rig, agent, scoring=Scoring(Evaluator(judge), True))) == [
        ("completed", None, 0.7)
    ]
    assert [row["reward"] for row in rig.shard_rows()] == [1, 0.7]


async def test_cancelled_waiters_give_their_turns_back(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr("rolltap.agentcore.rate_limits.time", clock)
    limit = RateLimit(100)
    await limit.wait()
    waiters = [asyncio.create_task(limit.wait()) for _ in range(251)]
    await asyncio.sleep(0)
    for waiter in waiters[:-1]:
        waiter.cancel()
    # One gap later, and no more.
    clock.monotonic = lambda: 0.01
    await asyncio.wait_for(waiters[-1], 60)
    assert limit._schedule.free_at == 0.02
