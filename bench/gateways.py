"""The gateways that are compared, in front of one scripted engine, and the agent that calls them."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import aiohttp
import orjson
import psutil

from bench import workload
from bench.servers import python_of, serve

NAMES = ["rolltap", "peer-linear", "peer-tree", "rllm", "relay"]


@dataclass(frozen=True)
class Served:
    name: str
    process: psutil.Process
    url: str

    def client(self) -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
        headers = {"Content-Type": "application/json"}
        return aiohttp.ClientSession(self.url, connector=connector, headers=headers, raise_for_status=True)

    async def flush(self, http: aiohttp.ClientSession) -> None:
        await http.post("/admin/flush" if self.name == "rllm" else "/flush")


class Rollout:
    """One tool loop."""

    def __init__(self, served: Served, name: str, system: str, *, drop_reasoning: bool = False) -> None:
        self.name = name
        self.messages: list[Any] = [
            {"role": "system", "content": system},
            {"role": "user", "content": f"Fix bug {name}."},
        ]
        self._kept = ["role", "content", "tool_calls"] + ([] if drop_reasoning else ["reasoning_content"])
        self._is_rllm = served.name == "rllm"

    async def turn(self, http: aiohttp.ClientSession, output: str, tools: list[Any] = workload.TOOLS) -> None:
        body = {"model": "m", "messages": self.messages, "max_tokens": 1024} | (
            {"tools": tools} if tools else {}
        )
        path = f"/sessions/{self.name}" * self._is_rllm + "/v1/chat/completions"
        async with http.post(
            path, data=orjson.dumps(body), headers={"Authorization": f"Bearer {self.name}"}
        ) as answer:
            reply = orjson.loads(await answer.read())["choices"][0]["message"]
        if tools:
            self.messages.append({key: reply[key] for key in self._kept})
            self.messages.append(
                {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": output}
            )

    async def finish(self, http: aiohttp.ClientSession) -> dict[str, int]:
        """rLLM's gateway has no such call: its trainer builds rows from the traces."""
        if self._is_rllm:
            return {}
        async with http.post(f"/sessions/{self.name}/finish", json={"reward": 1}) as answer:
            summary: dict[str, int] = orjson.loads(await answer.read())
        return summary


@dataclass(frozen=True)
class Bench:
    engine: str
    folder: str

    @contextmanager
    def gateway(self, name: str, *flags: object, mode: str = "") -> Iterator[Served]:
        with serve(lambda port: [*self._command(name, port, self.engine + mode), *flags]) as (process, url):
            yield Served(name, process, url)

    def _command(self, name: str, port: int, engine: str) -> list[object]:
        model, template, store = workload.MODEL, workload.template_path(), mkdtemp(dir=self.folder)
        if name == "rolltap":
            flags = ["--model", model, "--chat-template", template, "--engine", engine, "--store", store]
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
