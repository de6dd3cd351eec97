"""Measures streams: a rollout's long ones, thousands of those at once, and an app's smooth ones."""

import asyncio
import gc
import itertools
import time
from contextlib import nullcontext
from typing import Annotated, Any

import aiohttp
import numpy as np
import orjson
import typer
import uvloop

from bench import workload
from bench.engine import TOKENS_A_SECOND
from bench.gateways import Served, engine_with
from bench.profiles import profiled
from bench.servers import cpu_seconds, go_offline
from rolltap.utils.files import raise_file_limit

CALLS, CALL_SECONDS, ROUNDS = 2000, 10, 5
APP_STREAMS, APP_TOKENS = (16, 32, 64, 128, 256, 512), 500
# A reader notices a longer pause between two pieces of text.
SMOOTH_SECONDS = 0.1
_PATH = "/v1/chat/completions"


def _body(messages: list[Any], tokens: int) -> bytes:
    return orjson.dumps({"model": "m", "messages": messages, "stream": True, "max_tokens": tokens})


def _check_end(events: bytes) -> None:
    if b'"finish_reason":"length"' not in events[-500:]:
        raise SystemExit("A stream did not reach its end.")


async def _stream(http: aiohttp.ClientSession, base: str, messages: list[Any], tokens: int) -> bytes:
    async with http.post(base + _PATH, data=_body(messages, tokens)) as answer:
        events = await answer.read()
    _check_end(events)
    return events


async def long(served: Served, engine: str, load: workload.Workload) -> None:
    """Measure the CPU time of a rollout's token, at a GPU's pace so that no burst waits for another."""
    names = (f"stream-{number}" for number in itertools.count())

    async def stream(tokens: int, delay: float) -> None:
        await asyncio.sleep(delay)
        await _stream(
            http, await served.open(http, next(names)), [{"role": "user", "content": "Go."}], tokens
        )

    async with served.client() as http:
        await asyncio.gather(*(stream(tokens, 0) for tokens in (200, 200)))
        costs = []
        # The same number of streams at once, so that the idle process weighs alike in both.
        for tokens in (1000, 16000):
            cpu = cpu_seconds(served.process)
            await asyncio.gather(*(stream(tokens, index / 50) for index in range(64)))
            costs.append((cpu_seconds(served.process) - cpu) * 1e6 / (64 * tokens))
    print(f"long: CPU µs a token: {costs[0]:.1f} at 1,000, {costs[1]:.1f} at 16,000")


async def crowd(served: Served, engine: str, load: workload.Workload) -> None:
    """Measure what the gateway adds to a rollout's call, with thousands in flight."""
    added: list[float] = []

    async def keep_calling(number: int) -> None:
        await asyncio.sleep(CALL_SECONDS * number / CALLS)
        base = await served.open(http, f"rollout-{number}")
        messages = [{"role": "system", "content": load.system}]
        for turn in range(ROUNDS):
            output = load.tool_outputs[(number * ROUNDS + turn) % len(load.tool_outputs)]
            messages.append({"role": "user", "content": output})
            began = time.perf_counter()
            events = await _stream(http, base, messages, CALL_SECONDS * TOKENS_A_SECOND)
            added.append((time.perf_counter() - began - CALL_SECONDS) * 1000)
            chunks = (orjson.loads(line[6:]) for line in events.splitlines() if line.startswith(b"data: {"))
            text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks)
            messages.append({"role": "assistant", "content": text})

    async def busy_share() -> float:
        """Return the gateway's share of a core while all the calls are in flight."""
        await asyncio.sleep(CALL_SECONDS)
        cpu, seconds = cpu_seconds(served.process), CALL_SECONDS * (ROUNDS - 1)
        await asyncio.sleep(seconds)
        return (cpu_seconds(served.process) - cpu) / seconds

    async with served.client() as http, aiohttp.ClientSession() as direct:
        await _stream(
            http, await served.open(http, "warm-up"), [{"role": "user", "content": load.system}], 200
        )
        share = asyncio.create_task(busy_share())
        await asyncio.gather(*map(keep_calling, range(CALLS)))
        peak = (await (await direct.get(f"{engine}/server_info")).json())["peak"]
    middle, p99 = np.percentile(added, [50, 99])
    memory = served.process.memory_info().rss / 1e6
    print(f"crowd: {len(added):,} calls, none failed; the engine saw {peak:,} at once")
    print(f"  added ms: median {middle:.1f}, p99 {p99:.1f}; {await share:.0%} of a core; RSS {memory:.0f} MB")


async def smooth(served: Served, engine: str, load: workload.Workload) -> None:
    """Measure an app's streams, which have an event for each token, doubling them until they stutter.

    A busy gateway joins the tokens that arrive together, so a token's cost falls as the streams grow.
    """
    questions = itertools.cycle(load.tool_outputs)

    async def gaps(delay: float, replies: int) -> list[float]:
        await asyncio.sleep(delay)
        seconds: list[float] = []
        for _ in range(replies):
            body = _body([{"role": "user", "content": next(questions)}], APP_TOKENS)
            async with http.post(_PATH, data=body) as answer:
                reads = [(time.perf_counter(), data) async for data in answer.content.iter_any()]
            _check_end(b"".join(data for _, data in reads[-3:]))
            seconds += np.diff([at for at, _ in reads]).tolist()
        return seconds

    reply_seconds = APP_TOKENS / TOKENS_A_SECOND
    held = 0
    async with served.client() as http:
        await gaps(0, 1)
        for count in APP_STREAMS:
            readers = asyncio.gather(*(gaps(reply_seconds * index / count, 3) for index in range(count)))
            # All the streams run from the end of the first one's first reply to the end of its last.
            await asyncio.sleep(reply_seconds)
            cpu, began = cpu_seconds(served.process), time.perf_counter()
            await asyncio.sleep(2 * reply_seconds)
            share = (cpu_seconds(served.process) - cpu) / (time.perf_counter() - began)
            seconds = np.concatenate(await readers)
            print(
                f"smooth: {count} streams: {share:.0%} of a core, "
                f"CPU µs a token {share * 1e6 / (count * TOKENS_A_SECOND):.0f}; ms between events: median "
                f"{np.median(seconds) * 1000:.0f}, p99 {np.percentile(seconds, 99) * 1000:.0f}, "
                f"longest {seconds.max() * 1000:.0f}"
            )
            if seconds.max() <= SMOOTH_SECONDS:
                held = count
            # One long gap may be the machine's, so only many end the search.
            elif np.percentile(seconds, 99) > SMOOTH_SECONDS:
                break
    print(f"  one core held {held} streams of {TOKENS_A_SECOND} tokens a second with no gap over 100 ms")


_MEASURES = {measure.__name__: measure for measure in (long, crowd, smooth)}


def main(
    measures: Annotated[list[str] | None, typer.Argument(help=", ".join(_MEASURES))] = None,
    profile: Annotated[bool, typer.Option(help="Show where Rolltap's time goes, which slows it.")] = False,
) -> None:
    raise_file_limit()
    go_offline("plain")
    load = workload.build(1500)
    # The agents' own collections would count as the gateway's delay.
    gc.disable()
    with engine_with(load.replies) as bench:
        for name in measures or _MEASURES:
            with (
                bench.gateway("rolltap", mode="/paced/long") as served,
                profiled(served.process) if profile else nullcontext(),
            ):
                uvloop.run(_MEASURES[name](served, bench.engine, load))


if __name__ == "__main__":
    typer.run(main)
