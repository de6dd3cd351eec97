"""Stops, kills and starves two gateways on one store while their engine fails, then checks every session.

It then does the same to an app's trainer, engine and gateway.

It mounts a small disk of its own, so run it in a mount namespace:
    unshare --map-root-user --mount python -m bench.chaos
"""

import asyncio
import itertools
import json
import os
import random
import signal
import socket
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
import typer

import rolltap
from bench import chaos_releases
from bench.chaos_agents import TURNS_A_SESSION, Persistent, Witness
from bench.chaos_engine import PAUSE_SECONDS, ChaosEngine
from bench.servers import python_of
from rolltap.checks.store import StoreCheck
from rolltap.templates.loading import load_template
from tests.support.processes import free_port

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AGENTS, FAULT_RATE = 32, 0.05
BLOWS = ("kill -9", "SIGTERM", "kill -9 of the parent alone", "full disk")
MUST_BE_ZERO = (
    "answered turns lost",
    "tokens trained twice",
    "wrong tokens",
    "half turns trained",
    "turns trained but never answered",
    "sessions not in the shards exactly once",
    "sessions split",
    "wrong rewards or statuses",
    "outages scored",
    "tasks that eval did not account for",
    "faults that verify finds",
    *chaos_releases.MUST_BE_ZERO,
)


class Gateway:
    """A gateway's address. Each new process there has a different number of workers from the last."""

    def __init__(self, command: list[str], workers: int) -> None:
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [*command, "--port", str(self.port)]
        self._workers = workers
        self._processes: list[asyncio.subprocess.Process] = []

    async def start(self) -> bool:
        """Start a process, and return whether it came up.

        It starts as soon as the port is free, so the last process may still be draining.
        """
        while not self._port_is_free():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._workers = 3 - self._workers
        process = await asyncio.create_subprocess_exec(
            *self._command,
            f"--workers={self._workers}",
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._processes.append(process)
        assert process.stdout
        return bool(await process.stdout.readline())

    def signal(self, number: int, *, group: bool) -> None:
        (os.killpg if group else os.kill)(self._processes[-1].pid, number)

    async def stop(self) -> None:
        """Stop the gateway cleanly, without asking for a flush."""
        self.signal(signal.SIGTERM, group=False)
        if code := await self._processes[-1].wait():
            raise SystemExit(f"A gateway that was stopped ended with {code}.")

    def kill_all(self) -> None:
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _port_is_free(self) -> bool:
        try:
            socket.create_server(("127.0.0.1", self.port)).close()
        except OSError:
            return False
        return True


async def strike(blow: str, gateway: Gateway, disk: Path) -> None:
    if blow == "full disk":
        with _filled(disk):
            await asyncio.sleep(1)
            gateway.signal(signal.SIGKILL, group=True)
            if await gateway.start():
                return
    else:
        gateway.signal(signal.SIGTERM if blow == "SIGTERM" else signal.SIGKILL, group=blow == "kill -9")
    if not await gateway.start():
        raise SystemExit(f"A gateway did not start after this: {blow}.")


@contextmanager
def _filled(disk: Path) -> Iterator[None]:
    """Shrink the disk to what is on it and fill it, so that deleting files makes little room."""
    usage = os.statvfs(disk)
    used = (usage.f_blocks - usage.f_bfree) * usage.f_frsize
    with (disk / "ballast").open("wb", buffering=0) as ballast:
        _mount(disk, f"remount,size={used + (16 << 20)}")
        with suppress(OSError):
            while True:
                ballast.write(bytes(4096))
    try:
        yield
    finally:
        (disk / "ballast").unlink()
        _mount(disk, "remount,size=2g")


def _mount(disk: Path, options: str) -> None:
    subprocess.run(["mount", "--types", "tmpfs", "--options", options, "tmpfs", disk], check=True)


async def evaluate(
    python: str, gateway: Gateway, folder: Path, until: asyncio.Future[object]
) -> Counter[str]:
    """Run `rolltap eval` again and again. Its agents write their own account of each rollout."""
    counts: Counter[str] = Counter()
    task = {"turns": 4, "pause": 0.5, "log": str(folder / "witnesses.jsonl")}
    tasks = [task | {"reward": number / 100, "crash": number % 5 == 0} for number in range(1, 41)]
    (folder / "tasks.json").write_text(json.dumps(tasks))
    command = [python, "-m", "rolltap", "eval", str(folder / "tasks.json"), "--gateway", gateway.url]
    command += [
        "--agent",
        "bench.chaos_agents:fragile",
        "--concurrency",
        "8",
        "--store",
        str(folder),
        "--json",
        "--max-excluded=1",
    ]
    while not until.done():
        driver = await asyncio.create_subprocess_exec(
            *command, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        printed, log = await driver.communicate()
        # Eval may also stop with an error status, if the gateway is down at its start or stays down.
        if driver.returncode:
            counts[f"runs of eval that stopped: {log.decode().rpartition('rolltap: ')[2][:40]}"] += 1
        else:
            counts["runs of eval"] += 1
            counts["tasks that eval did not account for"] += abs(json.loads(printed)["rollouts"] - len(tasks))
    return counts


async def run(folder: Path, disk: Path, turns: int, blows: int, seed: int, python: str) -> Counter[str]:
    rng, template = random.Random(seed), load_template(MODEL)
    words = [token for token in range(1000, 3000) if template.vocabulary.pieces[token].strip().isalpha()]
    engine = ChaosEngine(rng, words, template.vocabulary.added["<|im_end|>"], FAULT_RATE)
    await engine.start()
    command = f"-m rolltap serve --model {MODEL} --engine http://127.0.0.1:{engine.port}".split()
    command += ["--store", str(disk / "store"), "--engine-timeout", str(2 * PAUSE_SECONDS)]
    gateways = [Gateway([python, *command], workers) for workers in (1, 2)]
    counts: Counter[str] = Counter()
    try:
        await asyncio.gather(*(gateway.start() for gateway in gateways))
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as http:
            agents = Persistent(http, [gateway.url for gateway in gateways], seed)
            struck: asyncio.Future[object] = asyncio.get_running_loop().create_future()
            names = map("rollout-{}".format, itertools.count())
            names_to_play = itertools.takewhile(lambda _: agents.answered < turns or not struck.done(), names)
            playing = asyncio.gather(*(agents.play(names_to_play) for _ in range(AGENTS)))
            evaluating = asyncio.create_task(evaluate(python, gateways[0], folder, struck))
            for blow in itertools.islice(itertools.cycle(BLOWS), blows):
                due = agents.answered + rng.randrange(turns // blows)
                while agents.answered < due and not playing.done():  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                await strike(blow, rng.choice(gateways), disk)
                counts[f"blows: {blow}"] += 1
            struck.set_result(None)
            await playing
            counts += await evaluating
        for gateway in gateways:
            await gateway.stop()
    finally:
        for gateway in gateways:
            gateway.kill_all()
        await engine.close()
    lines = (folder / "witnesses.jsonl").read_text().splitlines()
    witnesses = agents.witnesses + [Witness(*json.loads(line)) for line in lines]
    counts["late rewards acknowledged"] = agents.late_rewards
    counts += Counter({f"engine: {fault}": count for fault, count in engine.faults.items()})
    return counts + judge(str(disk / "store"), engine, witnesses)


def judge(store: str, engine: ChaosEngine, witnesses: list[Witness]) -> Counter[str]:
    counts: Counter[str] = Counter()
    sessions = defaultdict(list)
    for row in rolltap.read(store).to_pylist():
        sessions[row["session_id"]].append(row)
    tokens: Counter[float] = Counter()
    for witness in witnesses:
        rows, trained = sessions[witness.session_id], set()
        if [row["row"] for row in rows] != list(range(len(rows))) or not rows:
            counts["sessions not in the shards exactly once"] += 1
            continue
        for row in rows:
            ids, logprobs = row["token_ids"], row["logprobs"]
            for position in itertools.compress(itertools.count(), row["loss_mask"]):
                counts["wrong tokens"] += engine.sample_of(logprobs[position]) != ids[: position + 1]
                tokens[logprobs[position]] += 1
            for turn in (turn for turn in row["turns"] if row["loss_mask"][turn["start"]]):
                trained.add(tuple(logprobs[turn["start"] : turn["end"]]))
                counts["half turns trained"] += ids[turn["end"] - 1] != engine.end
        answers = set(map(tuple, witness.answers))
        counts["answered turns"] += len(witness.answers)
        counts["answered turns lost"] += len(answers - trained)
        # A turn may be journaled just before a kill. If its agent gives up, the rollout is excluded.
        counts["turns trained but never answered"] += (
            len(trained - answers) if witness.fate != "gave up" else 0
        )
        counts["sessions split"] += any(row["fork"] not in (None, "resample") for row in rows)
        counts[_verdict(witness, rows[0]["status"], rows[0]["cause"], rows[0]["reward"])] += 1
    audit = StoreCheck(store, lambda row, fork: None)
    audit.run(None)
    counts["trained tokens"] = tokens.total()
    counts["tokens trained twice"] = tokens.total() - len(tokens)
    counts["faults that verify finds"] = len(audit.faults)
    return counts


def _verdict(witness: Witness, status: str, cause: str | None, reward: float | None) -> str:
    if witness.fate == "gave up":
        return "outages excluded" if status == "excluded" else "outages scored"
    if witness.fate == "crashed" and (status, cause) == ("excluded", "gateway_restarted"):
        return "crashes excluded, as the gateway had restarted since their last turn"
    expected = ("completed", witness.reward) if witness.fate == "completed" else ("failed", 0)
    return f"rollouts rightly {status}" if (status, reward) == expected else "wrong rewards or statuses"


def main(
    turns: int = 1000 * TURNS_A_SESSION,
    blows: int = 48,
    release_blows: int = 8,
    seed: int = 0,
    plain: bool = True,
) -> None:
    """Run the chaos test. With --no-plain, the gateways use this environment, not a plain install."""
    python = str(python_of("plain")) if plain else sys.executable
    with TemporaryDirectory() as folder, TemporaryDirectory() as disk:
        _mount(Path(disk), "size=2g")
        try:
            counts = asyncio.run(run(Path(folder), Path(disk), turns, blows, seed, python))
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)
        counts += chaos_releases.run(Path(folder, "app"), release_blows, seed)
    for name in dict.fromkeys([*sorted(counts), *MUST_BE_ZERO]):
        print(f"{counts[name]:>9,}  {name}")
    if any(counts[name] for name in MUST_BE_ZERO):
        raise SystemExit("A promise was broken.")


if __name__ == "__main__":
    typer.run(main)
