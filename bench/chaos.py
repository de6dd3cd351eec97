"""Kills a gateway again and again while its engine fails, then checks each token against both sides."""

import asyncio
import itertools
import json
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
import typer

import rolltap
from bench.chaos_engine import PAUSE_SECONDS, ChaosEngine
from bench.servers import free_port, python_of
from rolltap.audit.audit import Audit
from rolltap.templates.loading import load_template

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENTS, TURNS_A_SESSION = 32, 10
FAULT_RATE, RESAMPLE_RATE = 0.05, 0.05
MUST_BE_ZERO = (
    "answered turns lost",
    "tokens trained twice",
    "wrong tokens",
    "half turns trained",
    "turns trained but never answered",
    "sessions not in the shards exactly once",
    "faults that verify finds",
)


class Agents:
    """Clients that retry as OpenAI's SDK does, without ever giving up, and note each answer that they get."""

    def __init__(self, http: aiohttp.ClientSession, seed: int) -> None:
        self.answers: list[tuple[float, ...]] = []
        self.finished: list[str] = []
        self._http, self._seed = http, seed

    async def play(self, names: Iterator[str]) -> None:
        for name in names:
            dice, messages = random.Random(f"{self._seed}{name}"), []
            for turn in range(TURNS_A_SESSION):
                messages.append({"role": "user", "content": f"Step {turn} of {name}."})
                body = {"messages": messages, "logprobs": True, "stream": dice.random() < 0.5}
                for _ in range(1 + (dice.random() < RESAMPLE_RATE)):
                    content, logprobs = await self.persist(f"/sessions/{name}/v1/chat/completions", body)
                    self.answers.append(logprobs)
                messages.append({"role": "assistant", "content": content})
            await self.persist(f"/sessions/{name}/finish", {"reward": 1})
            self.finished.append(name)

    async def persist(self, path: str, body: dict[str, Any]) -> tuple[str, tuple[float, ...]]:
        retries = 0
        while True:
            try:
                async with self._http.post(
                    path, json=body, headers={"X-Stainless-Retry-Count": str(retries)}
                ) as reply:
                    text = await reply.text()
                if 400 <= reply.status < 500:
                    raise SystemExit(f"{path} was refused: {text}")
                if reply.ok and (answer := _answer(text)):
                    return answer
            except aiohttp.ClientError:
                pass
            retries += 1
            await asyncio.sleep(0.2)


def _answer(text: str) -> tuple[str, tuple[float, ...]] | None:
    """The content and logprobs of a whole reply, or of a stream that reached its end."""
    events = [
        json.loads(line.removeprefix("data: "))
        for line in text.split("\n")
        if line.startswith(("{", "data: {"))
    ]
    if any("error" in event for event in events):
        return None
    choices = [choice for event in events for choice in event.get("choices", ())]
    content = "".join(
        (choice.get("delta") or choice.get("message") or {}).get("content", "") for choice in choices
    )
    return content, tuple(
        token["logprob"] for choice in choices for token in (choice["logprobs"] or {}).get("content", ())
    )


async def run(store: str, turns: int, kills: int, seed: int, python: str = sys.executable) -> Counter[str]:
    dice, template, port = random.Random(seed), load_template(MODEL), free_port()
    words = [token for token in range(1000, 3000) if template.vocabulary.pieces[token].strip().isalpha()]
    engine = ChaosEngine(dice, words, template.vocabulary.added["<|im_end|>"], FAULT_RATE)
    await engine.start()
    flags = f"serve --model {MODEL} --engine http://127.0.0.1:{engine.port} --port {port} --store".split()
    command = [python, "-m", "rolltap", *flags, store, "--engine-timeout", str(2 * PAUSE_SECONDS)]

    async def start() -> asyncio.subprocess.Process:
        return await asyncio.create_subprocess_exec(
            *command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )

    gateway, killed = await start(), 0
    try:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
            agents = Agents(http, seed)
            names = itertools.islice(map("rollout-{}".format, itertools.count()), turns // TURNS_A_SESSION)
            playing = asyncio.gather(*(agents.play(names) for _ in range(AGENTS)))
            for moment in sorted(dice.randrange(turns * 19 // 20) for _ in range(kills)):
                while len(agents.answers) < moment and not playing.done():
                    if gateway.returncode is not None:
                        raise SystemExit(f"The gateway ended by itself, with {gateway.returncode}.")
                    await asyncio.sleep(0.002)
                # Two moments may be close together, and the second kill then falls in the recovery.
                await asyncio.sleep(dice.random() / 20)
                gateway.kill()
                await gateway.wait()
                gateway, killed = await start(), killed + 1
            await playing
            await agents.persist("/flush", {})
    finally:
        if gateway.returncode is None:
            gateway.kill()
            await gateway.wait()
        await engine.close()
    return judge(store, engine, agents) + Counter(
        {"kills": killed} | {f"engine: {k}": v for k, v in engine.faults.items()}
    )


def judge(store: str, engine: ChaosEngine, agents: Agents) -> Counter[str]:
    found: Counter[str] = Counter({"answered turns": len(agents.answers)})
    trained: Counter[tuple[float, ...]] = Counter()
    rows = rolltap.read(store).to_pylist()
    for row in rows:
        ids, logprobs = row["token_ids"], row["logprobs"]
        for at in (at for at, flag in enumerate(row["loss_mask"]) if flag):
            found["wrong tokens"] += engine.sample_of(logprobs[at]) != ids[: at + 1]
        for turn in (turn for turn in row["turns"] if row["loss_mask"][turn["start"]]):
            trained[tuple(logprobs[turn["start"] : turn["end"]])] += 1
            found["half turns trained"] += ids[turn["end"] - 1] != engine.end
    tokens = Counter(logprob for turn in trained.elements() for logprob in turn)
    sessions = Counter(row["session_id"] for row in rows if row["row"] == 0)
    audit = Audit(store, lambda row, fork: None)
    audit.run(None)
    found["trained tokens"] = tokens.total()
    found["answered turns lost"] = len(set(agents.answers) - trained.keys())
    found["turns trained but never answered"] = len(trained.keys() - set(agents.answers))
    found["tokens trained twice"] = tokens.total() - len(tokens)
    found["sessions not in the shards exactly once"] = sum(sessions[name] != 1 for name in agents.finished)
    found["faults that verify finds"] = len(audit.faults)
    return found


def main(turns: int = 10_000, kills: int = 50, seed: int = 0) -> None:
    with TemporaryDirectory() as store:
        found = asyncio.run(run(store, turns, kills, seed, str(python_of("plain"))))
    for name in dict.fromkeys([*sorted(found), *MUST_BE_ZERO]):
        print(f"{found[name]:>9,}  {name}")
    if any(found[name] for name in MUST_BE_ZERO):
        raise SystemExit("A promise was broken.")


if __name__ == "__main__":
    typer.run(main)
