"""CPU time a turn: Rolltap, agentcore-rl-toolkit in both its modes, and a bare relay, on one workload."""

import asyncio
import json
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import aiohttp
import orjson
import pyarrow.compute as pc
import typer
from rich.console import Console
from rich.table import Table

import rolltap
from bench import workload
from bench.servers import Command, cpu_seconds, peer_python, serve


async def converse(
    http: aiohttp.ClientSession, name: str, system: str, outputs: list[str], drop_reasoning: bool
) -> dict[str, int]:
    messages: list[Any] = [
        {"role": "system", "content": system},
        {"role": "user", "content": f"Fix bug {name}."},
    ]
    headers = {"Authorization": f"Bearer {name}", "Content-Type": "application/json"}
    for output in outputs:
        body = orjson.dumps({"model": "m", "messages": messages, "tools": workload.TOOLS, "max_tokens": 1024})
        async with http.post("/v1/chat/completions", data=body, headers=headers) as response:
            reply = orjson.loads(await response.read())["choices"][0]["message"]
        kept = ["role", "content", "tool_calls"] + ([] if drop_reasoning else ["reasoning_content"])
        messages.append({key: reply[key] for key in kept})
        messages.append({"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": output})
    async with http.post(f"/sessions/{name}/finish", json={"reward": 1}) as response:
        summary: dict[str, int] = orjson.loads(await response.read())
    return summary


async def drive(
    url: str, system: str, sessions: dict[str, list[str]], drop_reasoning: bool
) -> list[dict[str, int]]:
    async with aiohttp.ClientSession(url, raise_for_status=True) as http:
        summaries = await asyncio.gather(
            *(converse(http, name, system, outputs, drop_reasoning) for name, outputs in sessions.items())
        )
        await http.post("/flush")
    return summaries


def gateways(engine: str, store: Path) -> dict[str, Command]:
    python, template = sys.executable, workload.template_path()
    flags = ["--model", workload.MODEL, "--chat-template", template, "--engine", engine, "--store", store]

    def peer(mode: str) -> Command:
        return lambda port: [
            peer_python(),
            Path(__file__).with_name("peer.py"),
            port,
            engine,
            workload.MODEL,
            template,
            mode,
        ]

    return {
        "rolltap": lambda port: [python, "-m", "rolltap", "serve", "--port", port, *flags],
        "peer-linear": peer("linear"),
        "peer-tree": peer("tree"),
        "relay": lambda port: [python, "-m", "bench.relay", port, engine],
    }


def main(
    sessions: int = 32,
    turns: int = 40,
    drop_reasoning: bool = False,
    only: Annotated[list[str] | None, typer.Option(help="rolltap, peer-linear, peer-tree or relay")] = None,
) -> None:
    load = workload.build((sessions + 1) * turns)
    outputs = {f"rollout-{i}": load.tool_outputs[i * turns : (i + 1) * turns] for i in range(sessions + 1)}
    warm_up = dict([outputs.popitem()])
    table = Table(
        "gateway", "CPU ms a turn", "times Rolltap's", "rows a session", "tokens a session", box=None
    )
    with tempfile.TemporaryDirectory() as folder:
        replies, store = Path(folder, "replies.json"), Path(folder, "store")
        replies.write_text(json.dumps(load.replies))
        with serve(lambda port: [sys.executable, "-m", "bench.engine", port, replies]) as (_, engine):
            costs: dict[str, float] = {}
            for name, command in gateways(engine, store).items():
                if only and name not in only:
                    continue
                with serve(command) as (process, url):
                    asyncio.run(drive(url, load.system, warm_up, drop_reasoning))
                    before = cpu_seconds(process)
                    summaries = asyncio.run(drive(url, load.system, outputs, drop_reasoning))
                    costs[name] = (cpu_seconds(process) - before) * 1000 / (sessions * turns)
                rows, tokens = (
                    sum(summary.get(key, 0) for summary in summaries) for key in ("rows", "tokens")
                )
                if name == "rolltap":
                    tokens = pc.sum(
                        pc.list_value_length(rolltap.read(store, session_id=outputs)["token_ids"])
                    ).as_py()
                ratio = f"{costs[name] / costs['rolltap']:.1f}" if "rolltap" in costs else ""
                table.add_row(
                    name,
                    f"{costs[name]:.2f}",
                    ratio,
                    f"{rows / sessions:g}" if rows else "",
                    f"{tokens / sessions:,.0f}" if rows else "",
                )
    Console().print(table)


if __name__ == "__main__":
    typer.run(main)
