"""Several engines behind one gateway, and several workers behind one address."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import openai
import psutil
import pytest

import rolltap
from rolltap.server.control_routes import MISROUTED_PATH
from rolltap.sessions.ids import slot_of
from tests.support import models
from tests.support.processes import run_cli, serving
from tests.support.rig import ask, user, wait_until
from tests.support.scripted import Say, ScriptedEngine, judge

_CANDIDATES = [f"rollout-{number}" for number in range(99)]
# Of two workers, each has every other one.
NAMES = [[name for name in _CANDIDATES if slot_of(name, 2) == index % 2][index // 2] for index in range(6)]


@pytest.fixture
def engines():
    with (
        closing(ScriptedEngine(models.tokenizer(models.SMOLLM2))) as a,
        closing(ScriptedEngine(a.tokenizer)) as b,
    ):
        b._serial = a._serial
        yield a, b


class Agents:
    def __init__(self, url, keys=None):
        self.url, self.keys = url, keys or {}
        self.histories = {}
        self._client = openai.OpenAI(base_url=f"{url}/v1", api_key="EMPTY", max_retries=0)

    def turn(self, name, retries=0, **options):
        messages = [*self.histories.get(name, []), user(f"Next, {name}.")]
        client = self._client.with_options(api_key=self.keys.get(name, name), max_retries=retries)
        # A new connection each time, so that calls come in through any worker.
        reply = ask(client, messages, extra_headers={"Connection": "close"}, **options)[0]["message"]
        self.histories[name] = [*messages, reply]
        return reply["content"]


def sessions_of(engine):
    return [entry.headers["X-SMG-Routing-Key"] for entry in engine.ledger]


def finish_and_judge(url, store, names, ledger, headers=None):
    for name in names:
        httpx.post(f"{url}/sessions/{name}/finish", json={"reward": 1}, headers=headers).raise_for_status()
    shards = httpx.post(f"{url}/flush", headers=headers).json()["shards"]
    rows = rolltap.read(store, session_id=names).to_pylist()
    assert sorted(row["session_id"] for row in rows) == sorted(names)
    judge(rows, [entry for entry in ledger if entry.headers["X-SMG-Routing-Key"] in names])
    return shards


def test_sessions_stay_with_an_engine_and_new_ones_go_to_the_least_loaded(engines, tmp_path):
    a, b = engines
    with (
        rolltap.Gateway(models.SMOLLM2, engine=[a.url, b.url], store=tmp_path) as gateway,
        ThreadPoolExecutor() as pool,
    ):
        agents = Agents(gateway.url)
        held = a.say(Say("A long one.", hold_after=1))
        slow = pool.submit(agents.turn, "slow")
        wait_until(lambda: a.ledger)
        for name in NAMES[:2]:
            b.say("ok")
            agents.turn(name)
        held.release.set()
        slow.result()
        b.say("again")
        assert agents.turn(NAMES[0]) == "again"
        assert (sessions_of(a), sessions_of(b)) == (["slow"], [*NAMES[:2], NAMES[0]])


def test_a_dead_engines_sessions_move_on_with_their_tokens(engines, tmp_path):
    a, b = engines
    with rolltap.Gateway(models.SMOLLM2, engine=[a.url, b.url], store=tmp_path) as gateway:
        agents = Agents(gateway.url)
        a.say("First.", Say("One two three four", hold_after=2))
        agents.turn("s1")
        b.say(" and the rest.", "Third.")
        history = [*agents.histories["s1"], user("Go on.")]
        with agents._client.with_options(api_key="s1").chat.completions.create(
            model="m", messages=history, stream=True
        ) as stream:
            text = next(stream).choices[0].delta.content
            a.close()
            text += "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        assert text.startswith("O") and text.endswith(" and the rest.")
        agents.histories["s1"] = [*history, {"role": "assistant", "content": text}]
        assert agents.turn("s1") == "Third."
        finish_and_judge(gateway.url, tmp_path, ["s1"], a.ledger + b.ledger)

        with closing(ScriptedEngine(a.tokenizer, port=a.port)) as again:
            again.say(*["Back."] * 999)
            b.say(*["Still here."] * 999)
            names = (f"new-{number}" for number in range(999))
            wait_until(lambda: agents.turn(next(names)) == "Back.", every=0.1)


@pytest.mark.parametrize("status", [429, 502])
def test_one_refusal_does_not_move_a_session_off_its_prefix_cache(engines, tmp_path, status):
    a, b = engines
    a.say(*["On a."] * 3)
    b.say("On b.")
    with rolltap.Gateway(models.SMOLLM2, engine=[a.url, b.url], store=tmp_path) as gateway:
        agents = Agents(gateway.url)
        agents.turn("s1")
        a.refusals.append((status, status))
        # Another engine takes a call that one is too busy for.
        assert [agents.turn("s1"), agents.turn("s1")] == ["On b." if status == 429 else "On a.", "On a."]
        finish_and_judge(gateway.url, tmp_path, ["s1"], a.ledger + b.ledger)


def workers_of(process):
    workers = []
    for child in psutil.Process(process.pid).children():
        with suppress(psutil.NoSuchProcess):
            if "spawn_main" in " ".join(child.cmdline()):
                workers.append(child)
    return workers


@pytest.mark.real
def test_workers_share_an_address_and_outlive_a_kill_and_a_change_of_their_number(engines, tmp_path):
    engine, _ = engines
    engine.say(*[f"Reply {number}." for number in range(99)])
    flags, admin = (
        ["--model", models.SMOLLM2, "--engine", engine.url, "--store", tmp_path],
        {"Authorization": "Bearer secret"},
    )
    assert any(slot_of(name, 2) != slot_of(name, 3) for name in NAMES[:4])

    with serving(*flags, "--workers", 2, "--admin-key", "secret") as (process, url):
        opened = [
            httpx.post(f"{url}/sessions", json={"session_id": name}, headers=admin).json()
            for name in [*NAMES, None, None]
        ]
        assert all(handle["base_url"].startswith(url) for handle in opened)
        keys = {handle["session_id"]: handle["api_key"] for handle in opened}
        agents = Agents(url, keys)
        for name in keys:
            agents.turn(name)
            agents.turn(name, stream=True)
        assert httpx.get(f"{url}/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert httpx.get(f"{url}{MISROUTED_PATH}").status_code == 401

        metrics = httpx.get(f"{url}/metrics", headers=admin).text
        turns = [
            float(line.split()[1]) for line in metrics.split("\n") if line.startswith("rolltap_turns_total")
        ]
        assert len(turns) >= 2 and sum(turns) == 2 * len(keys)

        workers_of(process)[0].kill()
        for name in keys:
            agents.turn(name, retries=1)
        shards = finish_and_judge(url, tmp_path, list(keys)[4:], engine.ledger, admin)
        assert len({name.rpartition("-")[0] for name in shards}) == 2

        held = engine.script[0] = Say("Never ends.", hold_after=2)
        for _ in range(2):
            with httpx.stream(
                "POST",
                f"{url}/sessions/{keys[NAMES[0]]}/v1/chat/completions",
                json={"messages": [user("Bye.")], "stream": True},
            ):
                pass
            wait_until(lambda: engine.ledger[-1].finish)
            assert engine.ledger.pop().finish["type"] == "abort"
            engine.script[0] = held
        engine.script.popleft()
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0

    with serving(*flags, "--workers", 3) as (process, url):
        agents.url, agents.keys, agents._client = url, {}, Agents(url)._client
        for name in NAMES[:4]:
            agents.turn(name)
        for _ in range(4):
            agents.turn("EMPTY")
        finish_and_judge(url, tmp_path, [*NAMES[:4], sessions_of(engine)[-1]], engine.ledger)
        assert len(set(sessions_of(engine)[-4:])) == 1

        workers = workers_of(process)
        process.kill()
        wait_until(
            lambda: not any(worker.is_running() and worker.status() != "zombie" for worker in workers),
            seconds=60,
        )


@pytest.mark.real
def test_workers_need_an_engine_and_report_a_failed_start(tmp_path):
    assert "pass --engine URL" in run_cli("serve", "--model", "m", "--workers", 2).stderr
    done = run_cli(
        "serve", "--model", "m", "--workers", 2, "--engine", "nowhere", "--port", 0, "--store", tmp_path
    )
    assert done.returncode == 1 and "is not an engine's URL" in done.stderr and "Traceback" not in done.stderr


@pytest.fixture
def two_workers(engines, tmp_path):
    engine = engines[0]
    flags = ["--model", models.SMOLLM2, "--engine", engine.url, "--store", tmp_path, "--workers", 2]
    with serving(*flags) as (process, url):
        yield engine, process, url


def turns_by_worker(url, headers=None):
    lines = httpx.get(f"{url}/metrics", headers=headers).text.split("\n")
    return [float(line.split()[1]) for line in lines if line.startswith("rolltap_turns_total")]


@pytest.mark.real
def test_one_connection_goes_from_worker_to_worker_and_keyless_conversations_spread(two_workers, tmp_path):
    engine, _, url = two_workers
    engine.say(*[f"Reply {number}." for number in range(99)])

    def converse(keys):
        histories = [[user(f"Question {number}. " + "Long. " * 2000 * (number % 3))] for number in range(6)]
        for stream in (False, True, False):
            for key, messages in zip(keys, histories, strict=True):
                reply = ask(client.with_options(api_key=key), messages, stream=stream)[0]["message"]
                messages += [reply, user("Go on.")]

    with openai.OpenAI(base_url=f"{url}/v1", api_key="EMPTY", max_retries=0) as client:
        converse(NAMES)
        assert turns_by_worker(url) == [9, 9]
        converse(["EMPTY"] * 6)
    assert min(turns_by_worker(url)) > 9
    finish_and_judge(url, tmp_path, sorted(set(sessions_of(engine))), engine.ledger)
    assert len(set(sessions_of(engine))) == 12


@pytest.mark.real
def test_a_worker_that_is_killed_again_as_it_starts_comes_back(two_workers, tmp_path):
    engine, process, url = two_workers
    engine.say(*["ok"] * 4)
    agents = Agents(url)
    for name in NAMES[:2]:
        agents.turn(name)
    seen = workers_of(process)
    seen[0].kill()
    wait_until(lambda: set(workers_of(process)) - set(seen), seconds=60).pop().kill()
    for name in NAMES[:2]:
        agents.turn(name, retries=1)
    finish_and_judge(url, tmp_path, NAMES[:2], engine.ledger)


@pytest.mark.real
def test_busy_workers_stop_cleanly_and_answer_the_calls_that_they_have(two_workers):
    engine, process, url = two_workers
    held = [Say("A long one.", hold_after=1) for _ in NAMES]
    engine.say(*held)
    with ThreadPoolExecutor(len(NAMES)) as pool:
        calls = [pool.submit(Agents(url).turn, name) for name in NAMES]
        wait_until(lambda: len(engine.ledger) == len(NAMES))
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: not psutil.Process(process.pid).net_connections("tcp"))
        for say in held:
            say.release.set()
        assert [call.result() for call in calls] == ["A long one."] * len(NAMES)
    assert process.wait(60) == 0


@pytest.mark.real
def test_any_worker_takes_a_reward_by_its_replys_id_and_so_does_the_next_gateway(engines, tmp_path):
    engine = engines[0]
    engine.say(*["Hello."] * 8)
    flags = ["--model", models.SMOLLM2, "--engine", engine.url, "--store", tmp_path]

    def reward_all(url, value):
        # A new connection each time, so that they come in through any worker.
        return [
            httpx.post(f"{url}/sessions/{reply}/reward", json={"reward": value}).json()["session_id"]
            for reply in replies
        ]

    with serving(*flags, "--workers", 2) as (process, url):
        replies = [
            httpx.post(
                f"{url}/v1/chat/completions",
                json={"messages": [user(f"Hi {number}")]},
                headers={"x-api-key": key},
            ).json()["id"]
            for number, key in enumerate([*NAMES[:4], *["EMPTY"] * 4])
        ]
        names = reward_all(url, 1)
        assert names[:4] == NAMES[:4] and len(set(names)) == 8
        for name in names[::3]:
            httpx.post(f"{url}/sessions/{name}/finish", json={}).raise_for_status()
        httpx.post(f"{url}/flush")
        assert reward_all(url, 2) == names
        process.terminate()
        process.wait(60)
    assert rolltap.read(tmp_path, include_open=True)["reward"].to_pylist() == [2] * 8
    with serving(*flags) as (_, url):
        assert reward_all(url, 3) == names
    assert rolltap.read(tmp_path, include_open=True)["reward"].to_pylist() == [3] * 8
