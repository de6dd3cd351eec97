"""Starts the processes that a benchmark measures."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "rolltap"
_PEER = ["agentcore-rl-toolkit[gateway]==0.2.0", "transformers==5.12.1"]

# From a port to the command that serves on it.
Command = Callable[[int], list[object]]


def peer_python() -> Path:
    """The peer pins other versions than Rolltap does, so it gets an environment of its own."""
    folder = CACHE / "peer"
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", *_PEER], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


@contextmanager
def serve(command: Command) -> Iterator[tuple[psutil.Process, str]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, environment = f"http://127.0.0.1:{port}", os.environ | {"TRANSFORMERS_VERBOSITY": "error"}
    with subprocess.Popen(
        list(map(str, command(port))), stdout=subprocess.DEVNULL, env=environment
    ) as process:
        try:
            while not _is_up(url):
                if process.poll() is not None:
                    raise SystemExit(f"{process.args!r} exited with {process.returncode}")
                time.sleep(0.2)
            yield psutil.Process(process.pid), url
        finally:
            process.terminate()


def cpu_seconds(process: psutil.Process) -> float:
    """User and system time of all its threads."""
    return float(sum(process.cpu_times()[:2]))


def _is_up(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/healthz").is_success
    return False
