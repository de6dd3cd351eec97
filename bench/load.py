"""Measures Rolltap under load: workers, replicas, expert routing, its start, a huge prompt and churn."""

import asyncio
import gc
import itertools
import os
import re
import time
from statistics import median
from tempfile import mkdtemp
from typing import Annotated
from unittest.mock import patch

import numpy as np
import orjson
import typer
import uvloop

from bench import workload
from bench.agents import ChatRollout
from bench.engine import EXPERTS, LAYERS
from bench.gateways import Bench, Served, engine_with
from bench.servers import cpu_seconds, go_offline
from bench.turns import loops
from bench.warm_up import warm_up
from rolltap.sessions.ids import slot_of
from rolltap.utils.files import raise_file_limit

ROUTING_ROUNDS, LATER_STARTS = 3, 5
HUGE_PROMPTS, HUGE_TOKENS = 5, 200_000
CHURNED = 100_000
TURNS = 40


async def _pairs_cost(served: Served, load: workload.Workload, pairs: list[list[ChatRollout]]) -> float:
    """Return the CPU ms of a turn, where each pair of loops takes turns on one connection."""
    outputs = itertools.cycle(load.tool_outputs)

    async def play(pair: list[ChatRollout]) -> None:
        async with served.client() as http:
            for rollout in pair * TURNS:
                await rollout.turn(http, next(outputs))

    cpu = cpu_seconds(served.process)
    await asyncio.gather(*map(play, pairs))
    return (cpu_seconds(served.process) - cpu) * 1000 / (2 * TURNS * len(pairs))


async def workers(bench: Bench, load: workload.Workload) -> None:
    """Measure direct and forwarded turns.

    A connection follows its session, so a turn is forwarded if the last one was for the other worker.
    """
    names = (f"rollout-{number}" for number in itertools.count())

    def rollout(worker: int | None) -> ChatRollout:
        agent = ChatRollout(
            served, next(name for name in names if worker in (None, slot_of(name, 2))), load.system
        )
        agent.key = "EMPTY" if worker is None else agent.name
        return agent

    async def turns() -> list[float]:
        async with served.client() as http, http.get("/metrics") as answer:
            return list(map(float, re.findall(r"^rolltap_turns_total\S* (\S+)", await answer.text(), re.M)))

    kinds: dict[str, list[tuple[int | None, int | None]]] = {
        "direct": [(0, 0), (1, 1)],
        "forwarded": [(0, 1), (1, 0)],
        "keyless": [(None, None)] * 2,
    }
    costs: dict[str, list[float]] = {kind: [] for kind in kinds}
    with bench.gateway("rolltap", "--workers", 2) as served:
        for kind in [*kinds] * 4:
            before = await turns()
            pairs = [list(map(rollout, pair)) for pair in kinds[kind] * 8]
            costs[kind].append(await _pairs_cost(served, load, pairs))
        shares = [f"{now - then:.0f}" for now, then in zip(await turns(), before, strict=True)]
    # The first round warms up.
    print("workers: CPU ms a turn:", ", ".join(f"{kind} {median(costs[kind][1:]):.2f}" for kind in kinds))
    print(f"  keyless turns by worker: {', '.join(shares)}")


async def replicas(bench: Bench, load: workload.Workload) -> None:
    """Measure a Ray replica, one loop at a time so that nothing queues. Ray's own CPU time counts."""
    for name in ("rolltap", "ray"):
        with bench.gateway(name) as served:
            await _pairs_cost(
                served, load, [[ChatRollout(served, f"warm-up-{index}", load.system) for index in (0, 1)]]
            )
            began = time.perf_counter()
            costs = [
                await _pairs_cost(
                    served,
                    load,
                    [[ChatRollout(served, f"r-{number}-{index}", load.system) for index in (0, 1)]],
                )
                for number in range(5)
            ]
            latency = (time.perf_counter() - began) * 1000 / (5 * 2 * TURNS)
        print(f"{name}: CPU ms a turn {median(costs):.2f}, ms from request to request {latency:.2f}")


async def routing(bench: Bench, load: workload.Workload) -> None:
    """Measure a turn with expert routing and one without, each with its publishing, in alternating rounds."""
    plain: list[float] = []
    routed: list[float] = []
    for _ in range(ROUTING_ROUNDS):
        for costs, flags in ((plain, []), (routed, ["--routed-experts"])):
            with bench.gateway("rolltap", *flags) as served:
                figures = await loops(served, load)
            costs.append(figures["CPU ms a turn"])
    ratios = np.divide(routed, plain)
    print(
        f"routing of {LAYERS} x {EXPERTS}, {figures['tokens in them'] / TURNS:,.0f} new tokens a turn, with "
        f"publishing: CPU ms a turn {median(routed):.2f}, and {median(plain):.2f} without routing"
    )
    print(f"  {median(ratios):.1f} times a plain turn (by round: {', '.join(f'{r:.1f}' for r in ratios)})")


async def start(bench: Bench, load: workload.Workload) -> None:
    """Measure the first start for a model, later ones, and the memory of a gateway before and after work."""

    def measure(*, busy: bool = False) -> tuple[float, float, float]:
        began = time.perf_counter()
        with bench.gateway("rolltap", warm=False) as served:
            seconds, cpu = time.perf_counter() - began, cpu_seconds(served.process)
            if busy:
                warm_up(served.process, served.url)
            time.sleep(1)
            return seconds, cpu, served.process.memory_info().rss / 1e6

    # This one also compiles the install's bytecode.
    measure()
    with patch.dict(os.environ, XDG_CACHE_HOME=mkdtemp(dir=bench.folder)):
        starts = {"first": [measure()], "later": [measure() for _ in range(LATER_STARTS)]}
        busy = measure(busy=True)[2]
    for kind, runs in starts.items():
        seconds, cpu, size = np.median(runs, axis=0)
        print(f"{kind} start: ready in {seconds:.2f} s, with {cpu:.2f} s of CPU; idle RSS {size:.0f} MB")
    print(f"  RSS once it has been busy enough to load fastokens: {busy:.0f} MB")


async def huge(bench: Bench, load: workload.Workload) -> None:
    passages = HUGE_TOKENS // workload.TOOL_OUTPUT_TOKENS + 1
    texts = ["".join(load.tool_outputs[i * passages : (i + 1) * passages]) for i in range(HUGE_PROMPTS)]
    bodies = [orjson.dumps({"messages": [{"role": "user", "content": text}]}) for text in texts]

    async def neighbour() -> float:
        began = time.perf_counter()
        await ChatRollout(served, "", "Be brief.").turn(http, "", [])
        return (time.perf_counter() - began) * 1000

    with bench.gateway("rolltap") as served:
        async with served.client() as http:
            usual, delays = np.median([await neighbour() for _ in range(200)]), []
            for number, body in enumerate(bodies):
                path, slowest = f"/sessions/huge-{number}/v1/chat/completions", 0.0
                arriving = asyncio.ensure_future(http.post(path, data=body))
                while not arriving.done():
                    slowest = max(slowest, await neighbour())
                tokens = (await arriving.result().json())["usage"]["prompt_tokens"]
                delays.append(f"{slowest - usual:.1f}")
    print(f"prompts of {tokens:,} tokens: the worst delay to another session, in ms: {', '.join(delays)}")


async def churn(bench: Bench, load: workload.Workload) -> None:
    async def play(numbers: range) -> None:
        for number in numbers:
            rollout = ChatRollout(served, f"rollout-{number}", "Be brief.")
            await rollout.turn(http, "", [])
            if number % 10:
                await rollout.finish(http)

    with bench.gateway("rolltap", "--idle-timeout", 5) as served:
        async with served.client() as http:
            sizes = []
            for start in range(0, CHURNED, CHURNED // 10):
                await asyncio.gather(*(play(range(start + i, start + CHURNED // 10, 16)) for i in range(16)))
                sizes.append(f"{served.process.memory_info().rss / 1e6:.0f}")
    print(f"{CHURNED:,} sessions: RSS in MB after each tenth: {', '.join(sizes)}")


_MEASURES = {measure.__name__: measure for measure in (workers, replicas, routing, start, huge, churn)}


def main(measures: Annotated[list[str] | None, typer.Argument(help=", ".join(_MEASURES))] = None) -> None:
    raise_file_limit()
    go_offline("plain", *(["on-ray"] if "replicas" in (measures or _MEASURES) else []))
    load = workload.build(HUGE_PROMPTS * (HUGE_TOKENS // workload.TOOL_OUTPUT_TOKENS + 1))
    # The agents' own collections would count as the gateway's delay.
    gc.disable()
    with engine_with(load.replies) as bench:
        for name in measures or _MEASURES:
            uvloop.run(_MEASURES[name](bench, load))


if __name__ == "__main__":
    typer.run(main)
