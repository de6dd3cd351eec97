"""`rolltap train` on SmolLM2-135M-Instruct: held-out reward, for several seeds and set-ups."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

import rolltap
from bench import learn_tasks
from tests.support import sglang

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FLAGS = (
    "--lora-rank 8 --learning-rate 3e-4 --groups 4 --group-size 16 --refill 3 --temperature 1.3 "
    "--max-tokens 8 --val-size 100 --val-every 30"
)
_ONE_TURN = "--evaluator bench.learn_tasks:larger"
_TWO_TURNS = "--agent bench.learn_tasks:with_feedback"
_TASKS, _FRESH_TASKS = 1100, 200
# Each set-up's flags, and how many seeds it gets.
_SETUPS = {
    "synchronous": (_ONE_TURN, 5),
    "asynchronous": (f"{_ONE_TURN} --max-staleness 2", 5),
    "sglang": (f"{_ONE_TURN} {shlex.join(['--engine', sglang.ON_CPU, '--model', sglang.MODEL])}", 1),
    "two-turns": (_TWO_TURNS, 1),
}


class Curve(NamedTuple):
    setup: str
    seed: int
    metrics: list[dict[str, Any]]
    # The reward of the run's result on tasks that played no part in training it or in choosing it.
    fresh: float

    def values(self, name: str) -> list[float]:
        return [line[name] for line in self.metrics if line.get(name) is not None]


def main(
    setups: Annotated[list[str] | None, typer.Argument(help=", ".join(_SETUPS))] = None,
    seeds: Annotated[int, typer.Option(help="At most this many for each set-up.")] = 5,
    steps: int = 36,
    loss: Annotated[str | None, typer.Option(help="Use this loss, not the default.")] = None,
    jobs: Annotated[int, typer.Option(help="Runs at once, with one thread each.")] = 2,
    folder: Annotated[Path | None, typer.Option(help="Keep the runs here, and go on from them.")] = None,
) -> None:
    runs = [(setup, seed) for setup in setups or _SETUPS for seed in range(min(_SETUPS[setup][1], seeds))]
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(jobs) as pool:
        kept = (folder or Path(temporary)) / (loss or "default")
        curves = list(pool.map(lambda run: _train(kept, run[0], run[1], steps, loss), runs))
    print(f"\n{'set-up':<14} seed  held-out before   last  result on fresh tasks  largest logprob gap")
    for curve in curves:
        held_out = curve.values("val_reward")
        gap = max(curve.values("logprob_gap_max"), default=0)
        figures = f"{held_out[0]:>15.1%} {held_out[-1]:>6.1%} {curve.fresh:>22.1%} {gap:>20.1e}"
        print(f"{curve.setup:<14} {curve.seed:>4}  {figures}")


def _train(folder: Path, setup: str, seed: int, steps: int, loss: str | None) -> Curve:
    store = folder.absolute() / f"{setup}-{seed}"
    store.mkdir(parents=True, exist_ok=True)
    run = rolltap.Run(store, "learn")
    if not any(line["step"] == steps for line in run.metrics):
        tasks = store / "tasks.jsonl"
        tasks.write_text("".join(json.dumps(fields) + "\n" for fields in learn_tasks.tasks(_TASKS)))
        if setup == "sglang":
            sglang.write_command(store)
        flags = shlex.split(f"{_FLAGS} {_SETUPS[setup][0]} --seed {seed} --steps {steps} --run-id learn")
        flags += ["--loss", loss] if loss else []
        command = [
            sys.executable,
            "-m",
            "rolltap",
            "train",
            str(tasks),
            "--model",
            MODEL,
            "--store",
            str(store),
        ]
        variables = {"OMP_NUM_THREADS": "1", "PATH": f"{store}:{os.environ['PATH']}"}
        subprocess.run([*command, *flags], env=os.environ | variables, check=True)
    used = {frozenset((task["a"], task["b"])) for task in learn_tasks.tasks(_TASKS)}
    fresh = [task for task in learn_tasks.tasks(4000) if frozenset((task["a"], task["b"])) not in used]
    (store / "fresh.jsonl").write_text("".join(json.dumps(task) + "\n" for task in fresh[:_FRESH_TASKS]))
    command = [sys.executable, "-m", "rolltap", "eval", str(store / "fresh.jsonl"), "--store", str(store)]
    command += ["--model", str(run.folder / "model"), "--temperature", "0", "--max-tokens", "8", "--json"]
    command += _TWO_TURNS.split() if setup == "two-turns" else _ONE_TURN.split()
    report = json.loads(subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))
    return Curve(setup, seed, run.metrics, report["mean_reward"])


if __name__ == "__main__":
    typer.run(main)
