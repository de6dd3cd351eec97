"""Measures how fast the viewer opens a large store and a long row, and how browsing delays agents."""

import asyncio
import json
import random
import statistics
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from unittest import mock

import aiohttp
import numpy as np
import pyarrow as pa
import typer
from playwright.sync_api import Browser

import rolltap
from bench import workload
from bench.agents import ChatRollout
from bench.gateways import Served, engine_with
from bench.servers import go_offline, serve
from rolltap.sessions.records import Outcome, SessionSummary
from rolltap.store.catalog import Catalog
from rolltap.store.merging import merge
from rolltap.store.rows import ROWS, Provenance
from rolltap.store.shards import Receipt, Shard, write_shard
from tests.support.browser import chromium

_SHARD_SESSIONS, _STEP_SESSIONS, _GROUP_SESSIONS, _TOKENS = 16, 512, 8, 64
_WRITERS = [f"20260101T000000000000-{number:08x}" for number in range(4)]
_TURNS = 123
_REPEATS = 3
_CALL_EVERY = 0.01
_BROWSED = [
    "sessions",
    "overview",
    "sessions?sort=reward&page=9",
    "sessions?q=larger&deep=true",
    "row?id=long",
]


def main(sessions: int = 100_000, seconds: float = 8) -> None:
    go_offline()
    load = workload.build(_TURNS)
    with engine_with(load.replies) as bench:
        store = Path(bench.folder, "store")
        _fill(store, sessions)
        flags = ["--model", workload.MODEL, "--chat-template", workload.template_path(), "--store", store]
        command = [sys.executable, "-m", "rolltap", "serve", "--engine", bench.engine, *flags]
        with serve(lambda port: [*command, "--port", port]) as (process, url):
            served = Served("rolltap", process, url)
            tokens = asyncio.run(_long_rollout(served, load))
            ids = rolltap.read(store, session_id="long")["token_ids"][0].values.unique().to_pylist()
            print(f"Agents' calls, one every {_CALL_EVERY * 1e3:g} ms for {seconds:g} s, in ms.")
            print(f"{'':<34} {'median':>7} {'p99':>7} {'worst':>7}")
            for name, browsing in (("nobody browsing", False), ("browsing from cold, with no pause", True)):
                times = asyncio.run(_calls(served, seconds, ids if browsing else None))
                print(
                    f"{name:<34}", *(f"{value * 1e3:>7.1f}" for value in np.percentile(times, [50, 99, 100]))
                )

            print(f"\nSeconds in Chromium, from the address to the painted page. Medians of {_REPEATS}.")
            with chromium() as browser:
                _time_pages(browser, served, store, tokens)
                merge(Catalog(store))
                _time_pages(browser, served, store, tokens)


def _time_pages(browser: Browser, served: Served, store: Path, tokens: int) -> None:
    def visit(address: str, *signs: str, cold: bool = False) -> Iterator[float]:
        for reader in served.process.children() if cold else ():
            reader.kill()
        with browser.new_context(viewport={"width": 1366, "height": 800}, bypass_csp=True) as context:
            page = context.new_page()
            page.goto(f"{served.url}/ui/#/{address}", wait_until="commit")
            for sign in signs:
                page.wait_for_function("sign => document.querySelector(sign)", arg=sign, timeout=120_000)
                yield page.evaluate("new Promise(done => setTimeout(() => done(performance.now())))") / 1e3

    def report(names: list[str], address: str, *signs: str, cold: bool = False) -> None:
        visits = [list(visit(address, *signs, cold=cold)) for _ in range(_REPEATS)]
        for name, times in zip(names, zip(*visits, strict=True), strict=True):
            print(f"  {name:<44} {statistics.median(times):>5.2f}", flush=True)

    print(f"{len(Catalog(store).files())} shards")
    whole = "body:not(:has(#notices .notice)) tbody tr"
    report(
        ["first visit: the list shows", "first visit: it is complete"],
        "sessions",
        "tbody tr",
        whole,
        cold=True,
    )
    report(["the list"], "sessions", whole)
    report(["the overview"], "", ".plot")
    report([f"{tokens:,} tokens, as a conversation"], "session?id=long", ".message")
    report(
        [f"{tokens:,} tokens, at the last"],
        f"session?id=long&view=tokens&token={tokens - 1}",
        ".selected.special",
    )


async def _long_rollout(served: Served, load: workload.Workload) -> int:
    async with served.client() as http:
        rollout = ChatRollout(served, "long", load.system)
        for output in load.tool_outputs:
            await rollout.turn(http, output)
        summary = await rollout.finish(http)
        await served.flush(http)
    return summary["total_tokens"]


async def _calls(served: Served, seconds: float, ids: list[int] | None) -> list[float]:
    """Return the latencies of one-turn rollouts. With `ids`, browse the viewer in a loop meanwhile."""

    async def browse(http: aiohttp.ClientSession) -> None:
        async with http.get("/ui/api/session?id=long") as answer:
            model = (await answer.json())["model"]
        async with http.get("/ui/api/row?id=long") as answer:
            digest = (await answer.read()).rpartition(b'"tokenizer_digest":"')[2][:64].decode()
        pieces_request = json.dumps({"model": model, "tokenizer_digest": digest, "ids": ids})
        while True:
            for path in _BROWSED:
                await (await http.get(f"/ui/api/{path}")).read()
            await (await http.post("/ui/api/pieces", data=pieces_request)).read()

    async with served.client() as http:
        browsing = asyncio.create_task(browse(http) if ids else asyncio.sleep(0))
        times, deadline = [], time.monotonic() + seconds
        while (began := time.monotonic()) < deadline:
            rollout = ChatRollout(served, f"call-{time.time_ns()}", "Be brief.")
            await rollout.turn(http, "")
            times.append(time.monotonic() - began)
            await rollout.finish(http)
            await asyncio.sleep(began + _CALL_EVERY - time.monotonic())
        browsing.cancel()
        with suppress(asyncio.CancelledError):
            await browsing
    return times


def _fill(store: Path, sessions: int) -> None:
    """Publish made-up rollouts as gateways do, except that nothing waits for the disk."""
    messages = [
        {"role": "user", "content": "Which is larger, 12 or 34?"},
        {"role": "assistant", "content": "34"},
    ]
    row = {
        **{"row": 0, "rows": 1, "run_id": "run", "status": "completed", "messages": json.dumps(messages)},
        "token_ids": np.arange(_TOKENS, dtype=np.int32),
        "loss_mask": np.ones(_TOKENS, np.uint8),
        "logprobs": np.zeros(_TOKENS, np.float32),
    }
    schema = Provenance("model", "tokenizer", "template").stamp(ROWS)
    rows, catalog, draft = (
        pa.Table.from_pylist([row] * _SHARD_SESSIONS, schema),
        Catalog(store),
        store / "draft",
    )
    catalog.index_copied()
    with mock.patch("os.fsync", lambda fd: None):
        for index, first in enumerate(range(0, sessions, _SHARD_SESSIONS)):
            numbers, step = range(first, first + _SHARD_SESSIONS), first // _STEP_SESSIONS
            names = [str(uuid.uuid4()) for _ in numbers]
            for name, values in {
                "session_id": names,
                "group_id": [f"group-{number // _GROUP_SESSIONS}" for number in numbers],
                "step": [step for _ in numbers],
                "reward": [float(random.random() < number / sessions) for number in numbers],
                "finished_at": [1_767_225_600_000_000 + number * 100_000 for number in numbers],
            }.items():
                field = ROWS.field(name)
                rows = rows.set_column(ROWS.get_field_index(name), field, pa.array(values, field.type))
            summaries = (
                SessionSummary(name, None, "completed", None, 1, 1, 1, 1, _TOKENS, [str(step)])
                for name in names
            )
            with pa.OSFile(str(draft), "wb") as file:
                write_shard(
                    file,
                    rows.schema,
                    rows.to_batches(),
                    [_SHARD_SESSIONS],
                    [Receipt(summary, Outcome(1), 0) for summary in summaries],
                )
            number = index // len(_WRITERS) + 1
            catalog.publish(Shard(_WRITERS[index % len(_WRITERS)], number, number), draft, [step])
            draft.unlink()


if __name__ == "__main__":
    typer.run(main)
