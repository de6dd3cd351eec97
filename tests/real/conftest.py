import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.support.processes import CACHE, ROOT, free_port, running
from tests.support.rig import wait_until


@pytest.fixture(
    scope="session", params=[[], ["--incremental-streaming-output"]], ids=["cumulative", "incremental"]
)
def sglang(request, tmp_path_factory):
    """The URL of a real SGLang server with SmolLM2, in each of its streaming modes."""
    with sglang_server(tmp_path_factory.mktemp("sglang"), *request.param) as url:
        yield url


@contextmanager
def router(folder, worker, *flags):
    """PyPI's sglang-router in front of one server. Yields its URL."""
    port, log = free_port(), folder / "router.log"
    command = [CACHE / "sglang/venv/bin/python", "-m", "sglang_router.launch_router", "--worker-urls", worker]
    command += ["--host", "127.0.0.1", "--port", port, "--prometheus-host", "127.0.0.1"]
    command += ["--prometheus-port", free_port(), *flags]
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output, running(command, stdout=output, stderr=subprocess.STDOUT) as process:

        def ready():
            assert process.poll() is None, log.read_text()[-4000:]
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/readiness").is_success

        wait_until(ready, seconds=120, every=0.2)
        yield url


@contextmanager
def sglang_server(folder, *flags):
    port, log = free_port(), folder / "sglang.log"
    command = ["bash", ROOT / "tests/real/sglang-cpu.sh", "serve", CACHE / "sglang", port]
    # When idle, it would otherwise keep a core busy.
    command += ["--sleep-on-idle", *flags]
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as output, running(command, stdout=output, stderr=subprocess.STDOUT) as process:

        def ready():
            assert process.poll() is None, log.read_text()[-4000:]
            with suppress(httpx.TransportError):
                return httpx.get(f"{url}/health_generate", timeout=60).is_success

        wait_until(ready, seconds=1200, every=1)
        yield url
