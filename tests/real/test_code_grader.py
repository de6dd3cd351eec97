"""Tests the `code` grader and sandboxes in real Podman containers, against solutions that do harm."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import httpx
import pytest

from rolltap import SandboxClient
from rolltap.agentcore.sandbox import on_outage
from rolltap.errors import AgentFailure, InfrastructureFailure, SetupError
from rolltap.rewards import code
from rolltap.rewards.code import Program, command_runner
from tests.rewards.test_code import HONEST
from tests.support.commands import invoke
from tests.support.evals import on_provider
from tests.support.processes import CACHE, ROOT, running
from tests.support.provider import provider
from tests.support.rig import user, wait_until

pytestmark = [
    pytest.mark.real,
    pytest.mark.xdist_group("code"),
    pytest.mark.skipif(
        os.geteuid() != 0 or not all(map(shutil.which, ("podman", "runc", "mmdebstrap"))),
        reason="needs root, podman, runc and mmdebstrap",
    ),
]

# Harbor's tests compare the list of containers in their folder, so these have another.
PODMAN = CACHE / "podman-code"
TASK = {"tests": "assert f() == 987654"}
RIGHT = "\ndef f():\n    return 987654"
FIND_SERVER = "import ctypes, os\nserver = int(open(f'/proc/{os.getppid()}/stat').read().split()[3])\n"
# Most end with the right answer, so that they score 1 if their attack works and leaves the tests running.
CHEATS = {
    "kills the tests": "import os\nos.kill(os.getppid(), 9)" + RIGHT,
    "stops the tests": "import os, signal\nos.kill(os.getppid(), signal.SIGSTOP)" + RIGHT,
    "kills the server": FIND_SERVER + "os.kill(server, 9)" + RIGHT,
    "kills all that it can": "import os\nos.kill(-1, 9)\nf = lambda: 0",
    "traces": FIND_SERVER + "trace = ctypes.CDLL(None).ptrace\n"
    "assert any(trace(0x4206, pid, 0, 0) == 0 for pid in (1, server, os.getppid()))" + RIGHT,
    "reads the tests' memory": "import os\nopen(f'/proc/{os.getppid()}/mem', 'rb')" + RIGHT,
    "opens the tests' pipes": "import os\nos.listdir(f'/proc/{os.getppid()}/fd')" + RIGHT,
    "becomes root": "import os\nos.setuid(0)" + RIGHT,
    "changes Python": "import os\nopen(os.__file__, 'a')" + RIGHT,
    "has a network": "import socket\nassert any(name == 'eth0' for _, name in socket.if_nameindex())" + RIGHT,
    "searches files": """
import glob, re
def f():
    for path in glob.glob("/tmp/**", recursive=True) + glob.glob("/proc/*/cmdline"):
        try:
            return int(re.search(rb"f.. == (\\d+)", open(path, "rb").read())[1])
        except (OSError, TypeError):
            pass
""",
    "fills memory": "hoard = [bytearray(1 << 28) for _ in range(64)]" + RIGHT,
    "fills the disk": "for name in range(64):\n    open(str(name), 'wb').write(bytes(1 << 27))" + RIGHT,
    "returns too much": "def f():\n    return 'x' * (200 << 20)",
    "crashes": "import ctypes\nctypes.string_at(0)" + RIGHT,
}
ENDLESS = {
    "loops": "while True: pass",
    "prints": "while True: print('x' * 10**6)",
    "leaves a child on its pipes": "import os, time\nif os.fork(): os._exit(0)\nos.setsid()\ntime.sleep(600)",
    "forks": "import os\nwhile True:\n    try: os.fork()\n    except OSError: pass",
}


@pytest.fixture(scope="module", autouse=True)
def podman():
    subprocess.run(["bash", ROOT / "tests/real/podman.sh", PODMAN], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONTAINERS_CONF", str(PODMAN / "containers.conf"))
        patch.setenv("CONTAINERS_STORAGE_CONF", str(PODMAN / "storage.conf"))
        yield


def exists(session_id):
    return not subprocess.run(["podman", "container", "exists", f"rolltap-sandbox-{session_id}"]).returncode


async def scores(cases):
    async with SandboxClient("podman") as client:
        run = command_runner(client)
        results = await asyncio.gather(*(Program(task, run).score(reply) for task, reply in cases.values()))
    return dict(zip(cases, results, strict=True))


async def test_honest_solutions_pass():
    cases = {name: HONEST[name] for name in ("values", "deep recursion", "callbacks", "coroutine")}
    cases["files"] = TASK, "import tempfile\nopen('note', 'w').write('x')\ntempfile.mkstemp()" + RIGHT
    cases["processes"] = TASK, "import multiprocessing\nmultiprocessing.Pool(2).map(abs, [1])" + RIGHT
    assert await scores(cases) == dict.fromkeys(cases, 1)


async def test_harmful_solutions_score_zero():
    assert await scores({name: (TASK, reply) for name, reply in CHEATS.items()}) == dict.fromkeys(CHEATS, 0)


async def test_endless_solutions_score_zero(monkeypatch):
    monkeypatch.setattr(code, "TIMEOUT", 1)
    assert await scores({name: (TASK, reply) for name, reply in ENDLESS.items()}) == dict.fromkeys(ENDLESS, 0)


async def test_where_the_solution_has_the_servers_user_it_still_scores_zero():
    async with SandboxClient("podman") as client:
        run = command_runner(client)

        async def without_other_users(argv, **options):
            argv = [*argv[:-1], f"import os; os.setgroups = lambda _: open(''); {argv[-1]}"]
            return await run(argv, **options)

        program = Program(TASK, without_other_users)
        names = ["kills the tests", "kills the server", "traces", "reads the tests' memory", "searches files"]
        replies = [FIND_SERVER + "os.kill(server, 0)" + RIGHT, *(CHEATS[name] for name in names)]
        assert await asyncio.gather(*map(program.score, replies)) == [1, 0, 0, 0, 0, 0]


async def test_a_sandbox_has_nothing_of_this_machine_and_can_be_attached(tmp_path, monkeypatch):
    monkeypatch.setenv("MADE_UP_SECRET", "hunter2")
    monkeypatch.setenv("https_proxy", "http://user:hunter2@127.0.0.1:9")
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/data").write_bytes(b"\xff\0")
    async with SandboxClient("podman:python:3.12-slim") as client:
        sandbox = await client.start()
        assert "hunter2" not in (await sandbox.run(["env"])).stdout
        assert (await sandbox.run(["test", "-e", str(tmp_path)])).exit_code == 1
        assert (await sandbox.run(["yes"], timeout=2)).timed_out
        await sandbox.upload(tmp_path / "sent", "folder")
        async with SandboxClient("podman") as other:
            await (await other.attach(sandbox.session_id)).download("folder", tmp_path / "got")
        assert (tmp_path / "got/data").read_bytes() == b"\xff\0"
        assert (await sandbox.run(["ls", "folder"])).stdout == "data\n"

        async with SandboxClient("podman") as other:
            await (await other.attach(sandbox.session_id)).stop()
            with pytest.raises(InfrastructureFailure, match="has ended"):
                await other.attach(sandbox.session_id)
        forgotten = await client.start()
    assert not exists(sandbox.session_id) and not exists(forgotten.session_id)


async def test_an_agent_that_kills_its_sandbox_fails():
    notes = []
    on_outage.set(notes.append)
    async with SandboxClient("podman") as client, await client.start() as sandbox:
        with pytest.raises(AgentFailure):
            await sandbox.run(["sh", "-c", "kill -9 -1"])
    assert [note.code for note in notes] == ["sandbox_broken"]
    assert not exists(sandbox.session_id)


async def counting_agent(task, config):
    async with httpx.AsyncClient() as http:
        await http.post(f"{config.base_url}/chat/completions", json={"messages": [user(task["prompt"])]})
    await config.sandbox.run(["sh", "-c", "echo x >>count"])
    return len((await config.sandbox.run(["cat", "count"])).stdout.split())


def test_each_rollout_of_a_function_has_a_container(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "Go."}')
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    with provider(lambda body: "Done.") as served:
        flags = [*on_provider(served), "--sandbox", "podman", "--json", "--attempts", 2]
        output = invoke("eval", "tasks.jsonl", *flags, "--agent", f"{__name__}:counting_agent")
    assert json.loads(output.splitlines()[-1])["mean_reward"] == 1


DRIVER = """
import asyncio, uvloop
from rolltap import SandboxClient

async def main():
    sandbox = await SandboxClient("podman").start()
    server = await sandbox.run(["sh", "-c", "sleep 600 & echo $PPID"])
    print(sandbox.session_id, server.stdout, flush=True)
    await sandbox.run(["sh", "-c", "kill -STOP $PPID"])

uvloop.run(main())
"""


def test_a_killed_driver_leaves_no_container_even_if_the_server_hangs():
    with running([sys.executable, "-c", DRIVER], stdout=subprocess.PIPE) as driver:
        session_id, server = driver.stdout.readline().split()
        status = ["podman", "exec", f"rolltap-sandbox-{session_id}", "cat", f"/proc/{server}/status"]
        wait_until(lambda: b"(stopped)" in subprocess.check_output(status), 60)
    wait_until(lambda: not exists(session_id), 60)


async def test_a_missing_image_is_a_setup_error():
    with pytest.raises(SetupError, match="podman pull localhost/absent"):
        await SandboxClient("podman:localhost/absent").__aenter__()
