"""Rolltap under load: long streams, a crowd of slow calls, one huge prompt, and many sessions in a row."""

import asyncio
import gc
import time
from typing import Annotated

import aiohttp
import numpy as np
import orjson
import typer
import uvloop

from bench import workload
from bench.engine import SLOW_SECONDS, TOKENS_A_SECOND
from bench.gateways import Bench, Rollout, engine_with
from bench.servers import cpu_seconds
from rolltap.cli.options import raise_file_limit

OPEN_SESSIONS, CALLS, ROUNDS = 5000, 2000, 4
HUGE_PROMPTS, HUGE_TOKENS = 5, 200_000
CHURNED = 100_000
PACED_STREAMS, PACED_TOKENS = 64, 500


async def _stream(http: aiohttp.ClientSession, tokens: int, delay: float = 0) -> None:
    await asyncio.sleep(delay)
    body = {"messages": [{"role": "user", "content": "Go."}], "stream": True, "max_tokens": tokens}
    async with http.post("/v1/chat/completions", json=body) as answer:
        if b'"finish_reason":"length"' not in await answer.read():
            raise SystemExit("A stream did not reach its end.")


async def streams(bench: Bench, load: workload.Workload) -> None:
    for mode in ("", "/cumulative"):
        with bench.gateway("rolltap", mode=mode) as served:
            async with served.client() as http:
                costs = {}
                for tokens in (100, 1000, 2000, 4000, 8000):
                    cpu = cpu_seconds(served.process)
                    await _stream(http, tokens)
                    costs[tokens] = (cpu_seconds(served.process) - cpu) * 1e6 / tokens
        figures = ", ".join(f"{cost:.0f} at {tokens:,}" for tokens, cost in costs.items() if tokens > 100)
        print(f"streaming, {mode[1:] or 'deltas'}: CPU µs a token: {figures}")


async def paced(bench: Bench, load: workload.Workload) -> None:
    """Each token arrives by itself, where in `streams` many wait to be read at once."""
    with bench.gateway("rolltap", mode="/paced") as served:
        async with served.client() as http:
            await _stream(http, 10)
            cpu = cpu_seconds(served.process)
            await asyncio.gather(*(_stream(http, PACED_TOKENS, i / 1000) for i in range(PACED_STREAMS)))
            cost = (cpu_seconds(served.process) - cpu) * 1e6 / (PACED_STREAMS * PACED_TOKENS)
    print(f"{PACED_STREAMS} streams of {TOKENS_A_SECOND} tokens a second: CPU µs a token: {cost:.0f}")


async def crowd(bench: Bench, load: workload.Workload) -> None:
    added: list[float] = []

    async def keep_calling(rollout: Rollout, number: int) -> None:
        await asyncio.sleep(SLOW_SECONDS * number / CALLS)
        for turn in range(ROUNDS):
            began = time.perf_counter()
            await rollout.turn(http, load.tool_outputs[(number * ROUNDS + turn) % len(load.tool_outputs)])
            added.append((time.perf_counter() - began - SLOW_SECONDS) * 1000)

    with bench.gateway("rolltap", mode="/slow") as served:
        async with served.client() as http, aiohttp.ClientSession() as direct:
            rollouts = [Rollout(served, f"rollout-{number}", load.system) for number in range(OPEN_SESSIONS)]
            for start in range(0, OPEN_SESSIONS, 1000):
                await asyncio.gather(
                    *(rollout.turn(http, "ok") for rollout in rollouts[start : start + 1000])
                )
            await asyncio.gather(*map(keep_calling, rollouts, range(CALLS)))
            peak = (await (await direct.get(f"{bench.engine}/server_info")).json())["peak"]
        median, p99 = np.percentile(added, [50, 99])
        print(f"crowd: {len(added):,} calls, none failed; the engine saw {peak:,} at once")
        memory = served.process.memory_info().rss / 1e6
        print(f"  added ms: median {median:.1f}, p99 {p99:.1f}; RSS {memory:.0f} MB")


async def huge(bench: Bench, load: workload.Workload) -> None:
    passages = HUGE_TOKENS // workload.TOOL_OUTPUT_TOKENS + 1
    texts = ["".join(load.tool_outputs[i * passages : (i + 1) * passages]) for i in range(HUGE_PROMPTS)]
    bodies = [orjson.dumps({"messages": [{"role": "user", "content": text}]}) for text in texts]

    async def neighbour() -> float:
        began = time.perf_counter()
        await Rollout(served, "", "Be brief.").turn(http, "", [])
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
            rollout = Rollout(served, f"rollout-{number}", "Be brief.")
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


_MEASURES = {measure.__name__: measure for measure in (streams, paced, crowd, huge, churn)}


def main(measures: Annotated[list[str] | None, typer.Argument(help=", ".join(_MEASURES))] = None) -> None:
    raise_file_limit()
    load = workload.build(HUGE_PROMPTS * (HUGE_TOKENS // workload.TOOL_OUTPUT_TOKENS + 1))
    # The agents' own collections would count as the gateway's delay.
    gc.disable()
    with engine_with(load.replies) as bench:
        for name in measures or _MEASURES:
            uvloop.run(_MEASURES[name](bench, load))


if __name__ == "__main__":
    typer.run(main)
