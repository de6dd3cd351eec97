"""Replicas on a Ray cluster of two nodes."""

import asyncio
import os
import signal
from contextlib import closing
from pathlib import Path

import httpx
import openai
import pytest
import ray
from ray.cluster_utils import Cluster
from transformers import AutoTokenizer

import rolltap
from rolltap.config import DriverConfig
from rolltap_trainers.shim import Shim, task_of
from tests.support.processes import serving
from tests.support.scripted import Say, ScriptedEngine, judge

MODEL, ADMIN_KEY = os.environ["TINY_MODEL"], "the-admin-key"
ROLLOUTS, TURNS = 12, 4
PORTS = HEAD_PORT, OTHER_PORT = 8100, 8101
KEYS = []
LAST_REPLIES = []


async def agent(task, config):
    """It knows one address, and does not retry."""
    KEYS.append(config.api_key)
    async with openai.AsyncOpenAI(base_url=config.base_url, api_key=config.api_key, max_retries=0) as client:
        messages = []
        for turn in range(TURNS):
            messages.append({"role": "user", "content": f"Step {turn}."})
            reply = await client.chat.completions.create(model="any", messages=messages)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    LAST_REPLIES.append(reply.id)
    return 1.0


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    # Both nodes are on this machine, so their proxies cannot have the same port.
    monkeypatch.setenv("RAY_SERVE_WORKER_PROXY_HTTP_PORT", str(OTHER_PORT))
    # On a busy machine, Serve would take a proxy that is still importing for dead.
    monkeypatch.setenv("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")
    node = {"num_cpus": 1, "object_store_memory": 100_000_000}
    nodes = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
    nodes.add_node(**node)
    monkeypatch.setenv("RAY_ADDRESS", nodes.address)
    ray.init(namespace="rolltap")
    yield nodes
    ray.shutdown()
    nodes.shutdown()


def logs_of(cluster):
    folder = Path(cluster.head_node.get_logs_dir_path())
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def whereabouts(number):
    def look(_):
        return ray.get_runtime_context().get_node_id(), os.getpid()

    return ray.get(ray.get_actor(f"rolltap-{number}").__ray_call__.remote(look))


def metrics_at(port):
    headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
    return httpx.get(f"http://127.0.0.1:{port}/metrics", headers=headers, timeout=60).text


def test_once_it_is_ready_every_node_answers_even_one_with_no_replica(cluster, tmp_path):
    engine = ScriptedEngine(AutoTokenizer.from_pretrained(MODEL))
    flags = ["--model", MODEL, "--engine", engine.url, "--store", tmp_path, "--admin-key", ADMIN_KEY]
    with closing(engine), serving(*flags, "--replicas", 1, "--port", HEAD_PORT):
        for port in reversed(PORTS):
            assert "rolltap_" in metrics_at(port)


async def test_a_killed_replica_comes_back_to_its_journal_and_no_agent_notices(cluster, tmp_path):
    engine = ScriptedEngine(AutoTokenizer.from_pretrained(MODEL))
    flags = ["--model", MODEL, "--engine", engine.url, "--store", tmp_path, "--admin-key", ADMIN_KEY]
    with closing(engine), serving(*flags, "--replicas", 2, "--port", HEAD_PORT) as (process, url):
        (node, pid), (other_node, _) = whereabouts(0), whereabouts(1)
        assert node != other_node

        engine.say(*["A lantern was lit."] * ROLLOUTS)
        held = [engine.say(Say("A lantern was lit.", hold_after=1)) for _ in range(ROLLOUTS)]
        engine.say(*["A lantern was lit."] * ROLLOUTS * TURNS)
        config = DriverConfig().update(agent=f"{__name__}:agent", gateway=url, admin_key=ADMIN_KEY)
        with closing(Shim(config, MODEL, "unused", str)) as shim:
            task = task_of({}, None, None)
            playing = asyncio.gather(
                *(
                    shim.run_rollout(task, "g", index, training=True, step=0, sampling={})
                    for index in range(ROLLOUTS)
                )
            )
            while len(engine.ledger) < 2 * ROLLOUTS and not playing.done():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            os.kill(pid, signal.SIGKILL)
            for say in held:
                say.release.set()
            played = await playing

        assert [(one.rollout.status, one.rollout.turns, len(one.rows)) for one in played] == [
            ("completed", TURNS, 1)
        ] * ROLLOUTS
        assert whereabouts(0)[0] == node and whereabouts(0)[1] != pid
        for port in PORTS:
            assert 'worker="1"' in metrics_at(port)
        for at, reply in enumerate(LAST_REPLIES):
            async with rolltap.GatewayClient(
                f"http://127.0.0.1:{PORTS[at % 2]}", admin_key=ADMIN_KEY
            ) as client:
                await client.reward_session(reply, 2)
        process.terminate()
        assert process.wait(120) == 0

    # A call that the kill cut off is in the ledger twice, and its first sample reached nobody.
    calls = [(entry.headers["X-SMG-Routing-Key"], len(entry.prompt)) for entry in engine.ledger]
    cut_off = [index for index, call in enumerate(calls) if call in calls[index + 1 :]]
    assert cut_off
    judge(rolltap.read(tmp_path).to_pylist(), engine.ledger, untrained=cut_off)
    assert [ratings[-1] for ratings in rolltap.read(tmp_path)["ratings"].to_pylist()] == [2] * ROLLOUTS
    written = logs_of(cluster)
    assert not [key for key in (ADMIN_KEY, *KEYS) if key.encode() in written]
