"""The real training loop at each --max-staleness, with an engine and a learner of fixed speeds."""

import asyncio
import io
import json
import tempfile
from collections.abc import AsyncGenerator
from contextlib import redirect_stdout
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import typer

from rolltap.engines.base import Chunk, EngineInfo, Generation
from rolltap.sampling import VersionSpan
from rolltap.tasks.loading import training_tasks
from rolltap.train_config import Local, TrainConfig
from rolltap_trainers.loop import train
from rolltap_trainers.metrics import Metrics
from rolltap_trainers.rows import Row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 4096
MEDIAN_TOKENS = 200
SLOTS = 64
TOKENS_PER_SECOND = 400
LEARNING_SECONDS = 2


class FixedEngine:
    """Each slot samples at one speed. A reply's length is log-normal, and follows from its seed."""

    name = "the fixed engine"
    version = "0"

    def __init__(self) -> None:
        self._slots = asyncio.Semaphore(SLOTS)

    async def describe(self) -> EngineInfo:
        return EngineInfo(2 * MAX_TOKENS, "temperature")

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        drawn = MEDIAN_TOKENS * np.random.default_rng(generation.sampling.seed).lognormal()
        count = min(int(drawn) + 2, MAX_TOKENS)
        async with self._slots:
            spans = [VersionSpan(0, count, self.version)]
            await asyncio.sleep(count / TOKENS_PER_SECOND)
        yield Chunk([1000] * (count - 1) + [min(generation.stop_ids)], [-1.0] * count, [], "stop", spans)

    async def aclose(self) -> None:
        """It holds nothing."""


class FixedLearner:
    is_seeded = True
    optimizer_steps = 0

    def __init__(self) -> None:
        self.engine = FixedEngine()

    async def begin(self, run_folder: Path, checkpoint: Path | None) -> None:
        """It has no weights."""

    async def update(self, minibatches: list[list[Row]]) -> Metrics:
        await asyncio.sleep(LEARNING_SECONDS)
        self.optimizer_steps += len(minibatches)
        return {"logprob_gap": None}

    async def publish(self, version: str) -> None:
        self.engine.version = version

    async def save(self, checkpoint: Path) -> None:
        """It has no weights."""

    async def export(self, output: Path) -> str:
        return "none"

    async def aclose(self) -> None:
        """It holds nothing."""


def length(task: dict[str, Any], result: dict[str, str]) -> float:
    return len(result["answer"])


def run(staleness: int, steps: int) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        path = Path(folder, "tasks.jsonl")
        path.write_text("".join(f'{{"prompt": "Task {number}"}}\n' for number in range(1000)))
        config = TrainConfig(backend=Local(), steps=steps, max_tokens=MAX_TOKENS).update(
            max_staleness=staleness
        )
        config = config.update(model=MODEL, store=folder, run_id="r", evaluator="bench.overlap:length")
        asyncio.run(train(config, training_tasks(str(path), None, 0, None, 0), FixedLearner()))
        return [json.loads(line) for line in Path(folder, "runs/r/metrics.jsonl").read_text().splitlines()]


def main(steps: int = 20) -> None:
    print("--max-staleness  seconds a step  times as fast  mean staleness  rows trained")
    synchronous = None
    for staleness in (0, 2, 4):
        lines = run(staleness, steps)
        seconds = fmean(line["seconds"] for line in lines)
        synchronous = synchronous or seconds
        mean = fmean(line["staleness"] for line in lines)
        rows = sum(line["rows"] for line in lines)
        print(f"{staleness:>15} {seconds:>15.2f} {synchronous / seconds:>14.2f} {mean:>15.2f} {rows:>13}")


if __name__ == "__main__":
    typer.run(main)
