"""`rolltap runtime`, called by boto3; and its data plane over sessions in memory."""

import asyncio
import signal
import socket
import uuid
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from botocore.exceptions import ClientError
from starlette.responses import JSONResponse

from rolltap.agentcore import agent_source
from rolltap.agentcore.emulator.data_plane import DEFAULT_ARN, DataPlane
from rolltap.agentcore.emulator.serve import listening, processes
from tests.support.commands import invoke_failing
from tests.support.processes import run_cli
from tests.support.rig import wait_until
from tests.support.runtime import Session, alive, envelope, running_sessions, stand_in, stand_in_process

PLAIN_APP = """
import os, subprocess, tempfile, time
from bedrock_agentcore import BedrockAgentCoreApp
import neighbour

app = BedrockAgentCoreApp()

def events(gate):
    yield "first"
    while not os.path.exists(gate):
        time.sleep(0.01)
    yield "second"

@app.entrypoint
def handle(payload, context):
    if "gate" in payload:
        return events(payload["gate"])
    if "raise" in payload:
        raise ValueError("boom")
    if "exit" in payload:
        os._exit(1)
    pids = [os.getpid()]
    if "spawn" in payload:
        pids.append(subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
        orphan = subprocess.check_output("sleep 60 >/dev/null & echo $!", shell=True, process_group=0)
        pids.append(int(orphan))
    return {"pids": pids, "temp": tempfile.gettempdir(), "session": context.session_id,
            "headers": list(context.request.headers)}

if __name__ == "__main__":
    app.run()
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("an app")
    (folder / "neighbour.py").touch()
    (folder / "app.py").write_text(PLAIN_APP)
    return folder / "app.py"


@pytest.fixture(scope="module")
def runtime(script):
    with stand_in(script) as address:
        yield address


def gone(answer):
    return not any(map(alive, answer["pids"])) and not Path(answer["temp"]).exists()


def refusal(call, *arguments, **options):
    with pytest.raises(ClientError) as caught:
        call(*arguments, **options)
    return type(caught.value).__name__, caught.value.response["ResponseMetadata"]["HTTPStatusCode"]


def test_each_session_has_a_process_until_it_is_stopped(runtime):
    one, two = Session(*runtime), Session(*runtime)
    first, second = one.invoke({"spawn": True}), two.invoke({}, qualifier="DEFAULT")
    assert (first["session"], second["session"]) == (one.id, two.id)
    assert first["temp"] != second["temp"]
    assert "authorization" not in first["headers"]
    assert one.invoke({})["pids"][0] == first["pids"][0] != second["pids"][0]
    assert one.send({})["runtimeSessionId"] == one.stop()["runtimeSessionId"] == one.id
    wait_until(lambda: gone(first), 5)
    assert running_sessions(runtime[0]) == [two.id]
    assert refusal(one.stop) == ("ResourceNotFoundException", 404)
    two.stop()


def test_a_stream_arrives_as_it_is_written(runtime, tmp_path):
    session = Session(*runtime)
    response = session.send({"gate": str(tmp_path / "gate")})
    assert response["contentType"].startswith("text/event-stream")
    assert response["response"].read(15) == b'data: "first"\n\n'
    (tmp_path / "gate").touch()
    assert response["response"].read() == b'data: "second"\n\n'
    session.stop()


def test_boto3_raises_the_real_errors(runtime):
    session = Session(*runtime)
    for length in (32, 257):
        assert refusal(session.invoke, {}, runtimeSessionId="a" * length) == ("ValidationException", 400)
    for wrong in ({"agentRuntimeArn": runtime[1] + "x"}, {"qualifier": "PROD"}):
        assert refusal(session.invoke, {}, **wrong) == ("ResourceNotFoundException", 404)
    assert running_sessions(runtime[0]) == []

    first = session.invoke({})
    assert refusal(session.invoke, {"raise": True}) == ("RuntimeClientError", 424)
    assert session.invoke({})["pids"] == first["pids"]
    assert refusal(session.invoke, {"exit": True}) == ("RuntimeClientError", 424)
    assert session.invoke({})["pids"] != first["pids"]
    session.stop()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_runtime(stop, script):
    with stand_in_process(script) as (process, url, arn):
        answer = Session(url, arn).invoke({"spawn": True})
        assert all(map(alive, answer["pids"]))
        process.send_signal(stop)
        assert process.wait(10) == (0 if stop == signal.SIGINT else -stop)
        wait_until(lambda: gone(answer), 5)


@asynccontextmanager
async def local_runtime(script):
    plane = DataPlane(processes(script))
    async with listening(plane, 0) as url:
        yield url, plane.arn


@pytest.mark.parametrize("source", ["import no_such_module", "print('no app.run()')"])
async def test_a_script_that_does_not_serve_is_a_424(source, tmp_path):
    (tmp_path / "app.py").write_text(source)
    async with local_runtime(tmp_path / "app.py") as (url, arn):
        with pytest.raises(ClientError, match=r"RuntimeClientError.*app\.run\(\)"):
            await asyncio.to_thread(Session(url, arn).invoke, {})
        assert await asyncio.to_thread(running_sessions, url) == []


async def test_leaving_kills_a_session_that_is_still_starting(tmp_path):
    mark = tmp_path / "pid"
    (tmp_path / "app.py").write_text(
        f"import os, time; os.symlink(str(os.getpid()), {str(mark)!r}); time.sleep(60)"
    )
    async with local_runtime(tmp_path / "app.py") as address:
        call = asyncio.create_task(asyncio.to_thread(refusal, Session(*address).invoke, {}))
        await asyncio.to_thread(wait_until, mark.is_symlink)
    assert not alive(int(mark.readlink().name))
    assert await call == ("RuntimeClientError", 424)


@pytest.mark.parametrize(
    ("app", "decorator", "payload", "status"),
    [
        ("AgentCoreRuntimeApp", "entrypoint", envelope("start", "a"), "completed"),
        ("AgentCoreRLApp", "rollout_entrypoint", {}, "processing"),
    ],
)
async def test_the_toolkits_apps_run_unchanged(app, decorator, payload, status, tmp_path):
    (tmp_path / "app.py").write_text(
        f"from agentcore_rl_toolkit import {app}\napp = {app}()\n"
        f"@app.{decorator}\ndef handle(payload): return {{}}\napp.run()"
    )
    async with local_runtime(tmp_path / "app.py") as address:
        assert (await asyncio.to_thread(Session(*address).invoke, payload))["status"] == status


async def test_rolltap_agent_is_lent_where_it_is_not_installed(monkeypatch):
    monkeypatch.setattr("rolltap.agentcore.emulator.serve.find_spec", lambda name: name != "rolltap_agent")
    monkeypatch.setenv("PYTHONPATH", "/own")
    async with local_runtime(agent_source() / "rolltap_agent/sandbox.py") as address:
        result = await asyncio.to_thread(Session(*address).invoke, {"command": ["printenv", "PYTHONPATH"]})
    assert result["stdout"] == f"/own:{agent_source()}\n"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["app.py", "--port", "TAKEN"], "Address already in use"),
        (["app.py", "--throttle-rate", "5"], "0.05"),
        (["app.py", "--idle-timeout", "nan"], "above 0"),
    ],
)
def test_a_bad_flag_is_named_in_one_line(arguments, words, script, monkeypatch):
    monkeypatch.chdir(script.parent)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        _, error = invoke_failing("runtime", *(port if word == "TAKEN" else word for word in arguments))
    [line] = str(error).splitlines()
    assert words in line


def test_a_bad_start_is_one_clear_line(tmp_path):
    done = run_cli("runtime", "missing.py", cwd=tmp_path)
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert "missing.py" in line


class Machine:
    def __init__(self):
        self.calls, self.working, self.stopped = 0, False, False

    async def invoke(self, body, headers):
        self.calls += 1
        await asyncio.sleep(float(body or 0))
        return JSONResponse({})

    async def busy(self):
        return self.working

    async def stop(self):
        self.stopped = True


class Fleet:
    def __init__(self, **options):
        self.machines = []
        self.plane = DataPlane(self.launch, **options)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(self.plane.app), base_url="http://plane")

    async def launch(self, session_id):
        await asyncio.sleep(0)
        self.machines.append(Machine())
        return self.machines[-1]

    async def call(self, number, action="invocations", seconds=""):
        headers = {"X-Amzn-Bedrock-AgentCore-Runtime-Session-Id": str(uuid.UUID(int=number))}
        path = f"/runtimes/{quote(DEFAULT_ARN, safe='')}/{action}"
        response = await self.http.post(path, headers=headers, content=seconds)
        return response.headers.get("x-amzn-ErrorType", "ok")


async def test_racing_calls_share_a_machine_and_the_quota_holds():
    fleet = Fleet(max_sessions=1)
    assert await asyncio.gather(*(fleet.call(1) for _ in range(5))) == ["ok"] * 5
    assert await fleet.call(2) == "ServiceQuotaExceededException"
    assert await fleet.call(1, "stopruntimesession") == await fleet.call(2) == "ok"
    await fleet.plane.close()
    assert [(machine.calls, machine.stopped) for machine in fleet.machines] == [(5, True), (1, True)]


async def test_faults_follow_the_seed_and_never_reach_the_app():
    runs = []
    for seed in (1, 1, 2):
        fleet = Fleet(throttle_rate=0.2, cold_start_fault_rate=0.3, seed=seed)
        runs.append([await fleet.call(number) for number in range(100)])
        assert sum(machine.calls for machine in fleet.machines) == runs[-1].count("ok")
        assert "RuntimeClientError" not in [await fleet.call(runs[-1].index("ok")) for _ in range(20)]
        await fleet.plane.close()
    assert runs[0] == runs[1] != runs[2]
    assert 10 < runs[0].count("ThrottlingException") < 35
    assert 10 < runs[0].count("RuntimeClientError") < 40


async def test_only_idle_sessions_time_out():
    fleet = Fleet(idle_timeout=0.2)
    await fleet.call(1)
    await fleet.call(2)
    fleet.machines[1].working = True
    await fleet.call(3, seconds="0.6")
    assert [machine.stopped for machine in fleet.machines] == [True, False, False]
    fleet.machines[1].working = False
    await asyncio.to_thread(wait_until, lambda: all(machine.stopped for machine in fleet.machines))
    assert (await fleet.http.get("/sessions")).json() == {"running": []}
