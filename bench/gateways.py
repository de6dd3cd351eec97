"""Starts the gateways that are compared, in front of one scripted engine."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import aiohttp
import psutil

from bench import workload
from bench.servers import python_of, serve
from bench.warm_up import warm_up

NAMES = ["rolltap", "peer-linear", "peer-tree", "rllm", "openenv", "relay"]


def install_of(name: str) -> str:
    """Return the name of the install that a gateway runs from."""
    return "plain" if name in ("rolltap", "relay") else name.partition("-")[0]


@dataclass(frozen=True)
class Served:
    name: str
    process: psutil.Process
    url: str

    def client(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
        headers = {"Content-Type": "application/json"}
        return aiohttp.ClientSession(self.url, connector=connector, headers=headers, raise_for_status=True)

    async def open(self, http: aiohttp.ClientSession, name: str) -> str:
        """Open a rollout's session as the driver does, and return the path that its agent's calls start with.

        The other gateways open a session at its first call.
        """
        if self.name != "rolltap":
            return f"/sessions/{name}" if self.name == "rllm" else ""
        place = {"run_id": "bench", "group_id": name, "task_id": name, "attempt": 0, "step": 0}
        spec = place | {"session_id": name, "vary_seed": True, "requires_calls": True, "policy_names": []}
        async with http.post("/sessions", json=spec) as answer:
            return f"/sessions/{(await answer.json())['api_key']}"

    async def flush(self, http: aiohttp.ClientSession) -> None:
        if self.name != "openenv":
            await http.post("/admin/flush" if self.name == "rllm" else "/flush")


@dataclass(frozen=True)
class Bench:
    engine: str
    folder: str

    @contextmanager
    def gateway(self, name: str, *flags: object, mode: str = "", warm: bool = True) -> Iterator[Served]:
        def command(port: int) -> list[object]:
            return [*self._command(name, port, self.engine + mode), *flags]

        with serve(command, healthz=name == "ray") as (process, url):
            if warm and name in ("rolltap", "ray"):
                warm_up(process, url)
            yield Served(name, process, url)

    def _command(self, name: str, port: int, engine: str) -> list[object]:
        model, template, store = workload.MODEL, workload.template_path(), mkdtemp(dir=self.folder)
        if name in ("rolltap", "ray"):
            flags = ["--model", model, "--chat-template", template, "--engine", engine, "--store", store]
            if name == "ray":
                return [python_of("on-ray"), Path(__file__).with_name("on_ray.py"), "--port", port, *flags]
            return [python_of("plain"), "-m", "rolltap", "serve", "--port", port, *flags]
        if name == "rllm":
            flags = ["--worker", f"{engine}/v1", "--db-path", f"{store}/traces.db", "--log-level", "WARNING"]
            return [
                python_of("rllm"),
                "-m",
                "rllm_model_gateway",
                "--host",
                "127.0.0.1",
                "--port",
                port,
                *flags,
            ]
        if name == "openenv":
            flags = ["--llm-url", engine, "--model", "m", "--capture-level", "tokens", "--allow-unregistered"]
            return [python_of("openenv"), "-m", "openenv.core.harness.capture.server", "--port", port, *flags]
        if name == "relay":
            return [python_of("plain"), Path(__file__).with_name("relay.py"), port, engine]
        mode = name.removeprefix("peer-")
        return [python_of("peer"), Path(__file__).with_name("peer.py"), port, engine, model, template, mode]


@contextmanager
def engine_with(replies: list[tuple[str, list[int]]]) -> Iterator[Bench]:
    with TemporaryDirectory() as folder:
        path = Path(folder, "replies.json")
        path.write_text(json.dumps(replies))
        with serve(lambda port: [sys.executable, "-m", "bench.engine", port, path]) as (_, url):
            yield Bench(url, folder)
