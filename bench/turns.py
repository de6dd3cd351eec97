"""Measures a turn's cost in each gateway: in tool loops, streamed and not, and in short and long chats."""

import asyncio
import itertools
import random
from collections.abc import Callable, Coroutine
from contextlib import nullcontext
from functools import partial
from typing import Annotated, NamedTuple

import typer

from bench import workload
from bench.agents import ChatRollout, MessagesRollout, ResponsesRollout
from bench.gateways import NAMES, Served, engine_with, install_of
from bench.profiles import profiled
from bench.report import Figures, Runs, show
from bench.servers import cpu_seconds, go_offline

SESSIONS, TURNS = 32, 40
CHATS = 2000
MEMORY_STEP = 80_000_000
# The contexts of about 37,000 and 370,000 tokens are the middles of these runs of turns.
GROWTH_SESSIONS, EARLY, LATE = 4, range(22, 62), range(430, 470)


async def loops(
    served: Served, load: workload.Workload, agent: type[ChatRollout] = ChatRollout, **options: bool
) -> Figures:
    outputs = itertools.cycle(load.tool_outputs)

    async def play(name: str, turns: int, delay: float) -> ChatRollout:
        rollout = agent(served, name, load.system, **options)
        await asyncio.sleep(delay)
        await rollout.open(http)
        for _ in range(turns):
            await rollout.turn(http, next(outputs))
        return rollout

    async with served.client() as http:
        for rollout in await asyncio.gather(*(play(f"warm-up-{index}", 3, 0) for index in range(SESSIONS))):
            await rollout.finish(http)
        await served.flush(http)
        cpu = cpu_seconds(served.process)
        # Streams that kept in step would share each wake-up, which real ones do not.
        spacing = 2 / SESSIONS if options.get("stream") else 0
        rollouts = await asyncio.gather(
            *(play(f"rollout-{index}", TURNS, index * spacing) for index in range(SESSIONS))
        )
        summaries = await asyncio.gather(*(rollout.finish(http) for rollout in rollouts))
        await served.flush(http)
    figures = {"CPU ms a turn": (cpu_seconds(served.process) - cpu) * 1000 / (SESSIONS * TURNS)}
    if rows := sum(summary.get("rows", 0) for summary in summaries):
        tokens = sum(summary["total_tokens"] for summary in summaries)
        figures |= {"rows a session": rows / SESSIONS, "tokens in them": tokens / SESSIONS}
    return figures


async def memory(served: Served, load: workload.Workload) -> Figures:
    """Measure the memory of a live token.

    Sessions stay open until the process has grown by two steps. The first step fills what start-up freed.
    """
    marks = [(0, served.process.memory_info().rss)]
    names = (f"rollout-{number}" for number in itertools.count())
    rollouts: list[ChatRollout] = []

    async def play(rollout: ChatRollout) -> None:
        await rollout.open(http)
        for output in random.sample(load.tool_outputs, TURNS):
            # Each session gets text of its own, so that none is shared.
            await rollout.turn(http, f"{rollout.name}: {output}")
        rollout.messages.clear()

    async with served.client() as http:
        while len(marks) < 3:
            rollouts += [ChatRollout(served, next(names), load.system) for _ in range(8)]
            await asyncio.gather(*map(play, rollouts[-8:]))
            if (size := served.process.memory_info().rss) > marks[-1][1] + MEMORY_STEP:
                marks.append((len(rollouts), size))
        tokens = sum([(await rollout.finish(http))["total_tokens"] for rollout in rollouts[marks[1][0] :]])
    return {"live bytes a token": (marks[2][1] - marks[1][1]) / tokens, "tokens": tokens}


async def short(served: Served, load: workload.Workload) -> Figures:
    async def chat(numbers: range) -> None:
        for number in numbers:
            # A question of about 200 tokens, and no instructions.
            rollout = ChatRollout(served, f"chat-{number}", "")
            rollout.messages = [{"role": "user", "content": load.replies[number % len(load.replies)][0][8:]}]
            await rollout.open(http)
            await rollout.turn(http, "", [])
            await rollout.finish(http)

    async with served.client() as http:
        await chat(range(CHATS, CHATS + 100))
        await served.flush(http)
        cpu = cpu_seconds(served.process)
        await asyncio.gather(*(chat(range(first, CHATS, SESSIONS)) for first in range(SESSIONS)))
        await served.flush(http)
    return {"CPU ms a turn": (cpu_seconds(served.process) - cpu) * 1000 / CHATS}


async def growth(served: Served, load: workload.Workload) -> Figures:
    rollouts = [ChatRollout(served, f"long-{index}", load.system) for index in range(GROWTH_SESSIONS)]
    outputs, marks = iter(load.tool_outputs), []
    async with served.client() as http:
        await asyncio.gather(*(rollout.open(http) for rollout in rollouts))
        for _ in range(LATE.stop + 1):
            marks.append(cpu_seconds(served.process))
            await asyncio.gather(*(rollout.turn(http, next(outputs)) for rollout in rollouts))
    early, late = (
        (marks[run.stop] - marks[run.start]) * 1000 / len(run) / len(rollouts) for run in (EARLY, LATE)
    )
    return {"CPU ms a turn": early, "at ten times the context": late, "times as much": late / early}


class Measure(NamedTuple):
    take: Callable[[Served, workload.Workload], Coroutine[None, None, Figures]]
    gateways: list[str]
    # The engine's mode is one of the URL words in bench/engine.py.
    engine_mode: str = ""


_PAIR = ["rolltap", "peer-linear"]
_MEASURES = {
    "streamed": Measure(partial(loops, stream=True), [*_PAIR, "openenv"], "/paced"),
    "messages": Measure(partial(loops, agent=MessagesRollout, stream=True), _PAIR, "/paced"),
    "responses": Measure(partial(loops, agent=ResponsesRollout, stream=True), ["rolltap"], "/paced"),
    "router": Measure(partial(loops, stream=True), ["rolltap"], "/paced/unasked"),
    "paced": Measure(loops, ["rolltap", "relay"], "/paced"),
    "loops": Measure(loops, NAMES),
    "dropped": Measure(partial(loops, drop_reasoning=True), _PAIR),
    "memory": Measure(memory, _PAIR),
    "short": Measure(short, NAMES),
    "growth": Measure(growth, ["rolltap", "relay"]),
}


def main(
    measures: Annotated[list[str] | None, typer.Argument(help=", ".join(_MEASURES))] = None,
    only: Annotated[list[str] | None, typer.Option(help=", ".join(NAMES))] = None,
    rounds: Annotated[int, typer.Option(min=1, help="The gateways take turns, as speed drifts.")] = 1,
    profile: Annotated[bool, typer.Option(help="Show where Rolltap's time goes, which slows it.")] = False,
) -> None:
    only = ["rolltap"] if profile else only
    chosen = {title: only or _MEASURES[title].gateways for title in measures or _MEASURES}
    go_offline(*{install_of(name) for names in chosen.values() for name in names})
    load = workload.build(max((SESSIONS + 1) * TURNS, GROWTH_SESSIONS * (LATE.stop + 1)))
    with engine_with(load.replies) as bench:
        for title, names in chosen.items():
            measure, _, mode = _MEASURES[title]
            runs: Runs = {name: [] for name in names}
            for name in names * rounds:
                with (
                    bench.gateway(name, mode=mode) as served,
                    profiled(served.process) if profile else nullcontext(),
                ):
                    runs[name].append(asyncio.run(measure(served, load)))
            show(title, runs)


if __name__ == "__main__":
    typer.run(main)
