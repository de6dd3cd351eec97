"""Starts the processes that a benchmark measures."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from bench.workload import load_tokenizer
from tests.support.processes import CACHE, ROOT, clean_environment, free_port, isolated

_INSTALLS = {
    "plain": ["--constraint", str(ROOT / "constraints.txt"), "--editable", str(ROOT)],
    "peer": ["agentcore-rl-toolkit[gateway]==0.2.0", "transformers==5.12.1"],
    "rllm": ["rllm-model-gateway"],
    "on-ray": ["--constraint", str(ROOT / "constraints.txt"), "--editable", f"{ROOT}[ray]"],
    "openenv": ["openenv==0.10.0"],
}
_OFFLINE = "BENCH_OFFLINE"

# A command takes a port, and returns the command line that serves on it.
Command = Callable[[int], list[object]]


def python_of(name: str) -> Path:
    """Return the Python of a gateway's own plain install, making the install if need be."""
    folder = Path(CACHE, name)
    stamp = repr(_INSTALLS[name])
    if name in ("plain", "on-ray"):
        stamp += (ROOT / "pyproject.toml").read_text()
    if not (folder / "installed").exists() or (folder / "installed").read_text() != stamp:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *_INSTALLS[name]], check=True)
        (folder / "installed").write_text(stamp)
    return folder / "bin/python"


def go_offline(*installs: str) -> None:
    """Fetch the tokenizer and the installs, then restart with only loopback: Ray and Chromium call out."""
    if os.environ.get(_OFFLINE):
        return
    load_tokenizer()
    for name in installs:
        python_of(name)
    home = CACHE / "home"
    home.mkdir(parents=True, exist_ok=True)
    variables = clean_environment(home, XDG_CACHE_HOME=CACHE.parent, **{_OFFLINE: "1"})
    command = isolated(sys.executable, *sys.orig_argv[1:])
    os.execvpe(command[0], command, variables)


@contextmanager
def serve(command: Command, *, healthz: bool = False) -> Iterator[tuple[psutil.Process, str]]:
    """Run a server, and yield its process and URL once it answers.

    With `healthz`, wait for a 200 from that route, since a proxy may answer 404 before the server is ready.
    """
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    quiet = {"TRANSFORMERS_VERBOSITY": "error", "DO_NOT_TRACK": "1", "GRADIO_ANALYTICS_ENABLED": "False"}
    environment = os.environ | quiet
    with subprocess.Popen(
        list(map(str, command(port))), stdout=subprocess.DEVNULL, env=environment
    ) as process:
        try:
            while not _is_up(url, (200,) if healthz else (200, 404, 405)):
                if process.poll() is not None:
                    raise SystemExit(f"{process.args!r} exited with {process.returncode}")
                time.sleep(0.05)
            yield psutil.Process(process.pid), url
        finally:
            process.terminate()


def cpu_seconds(process: psutil.Process) -> float:
    """Return a process's CPU time with its children's, from the clock that Linux keeps for each process."""
    return sum(
        time.clock_gettime(~member.pid << 3 | 2) for member in (process, *process.children(recursive=True))
    )


def _is_up(url: str, statuses: tuple[int, ...]) -> bool:
    # Loading the certificates for each try would slow the start that is being timed.
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/healthz", verify=False).status_code in statuses
    return False
