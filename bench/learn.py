"""`rolltap train` on SmolLM2-135M-Instruct: held-out reward against time, on three seeds and two tasks."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import typer
from matplotlib.figure import Figure

import rolltap
from bench import learn_tasks

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FLAGS = "--lora-rank 8 --learning-rate 3e-4 --groups 4 --max-tokens 8 --val-size 100 --val-every 12"
_TASKS = {
    "One turn": "--evaluator bench.learn_tasks:larger",
    "Two turns with feedback": "--agent bench.learn_tasks:with_feedback",
}


class Curve(NamedTuple):
    task: str
    seed: int
    metrics: list[dict[str, Any]]
    seconds: float
    # The share of the last validation's rollouts with the full reward.
    perfect: float

    def points(self, name: str) -> tuple[list[int], list[float]]:
        lines = [line for line in self.metrics if line.get(name) is not None]
        return [line["step"] for line in lines], [line[name] for line in lines]


def main(
    seeds: int = 3, multi_turn_seeds: int = 1, steps: int = 36, plot: Path = Path("docs/learning.svg")
) -> None:
    counts = dict(zip(_TASKS, (seeds, multi_turn_seeds), strict=True))
    curves = [_train(task, seed, steps) for task, count in counts.items() for seed in range(count)]
    print(f"\n{'task':<24} seed  held-out before  after  perfect  minutes  largest logprob gap")
    for curve in curves:
        held_out, gap = curve.points("val_reward")[1], max(curve.points("logprob_gap_max")[1], default=0)
        figures = f"{held_out[0]:>15.1%} {held_out[-1]:>6.1%} {curve.perfect:>8.0%}"
        print(f"{curve.task:<24} {curve.seed:>4}  {figures} {curve.seconds / 60:>8.1f} {gap:>20.1e}")
    _plot(curves, plot)


def _train(task: str, seed: int, steps: int) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        tasks = Path(folder, "tasks.jsonl")
        tasks.write_text("".join(json.dumps(fields) + "\n" for fields in learn_tasks.tasks(1100)))
        flags = f"{_FLAGS} {_TASKS[task]} --seed {seed} --steps {steps} --run-id learn".split()
        command = [sys.executable, "-m", "rolltap", "train", str(tasks), "--model", MODEL, "--store", folder]
        began = time.monotonic()
        subprocess.run([*command, *flags], check=True)
        lines = Path(folder, "runs/learn/metrics.jsonl").read_text().splitlines()
        seconds, rows = time.monotonic() - began, rolltap.read(folder).select(["step", "reward"]).to_pylist()
    perfect = fmean(row["reward"] == 1 for row in rows if row["step"] == steps)
    return Curve(task, seed, [json.loads(line) for line in lines], seconds, perfect)


def _plot(curves: list[Curve], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for task, axes in zip(_TASKS, figure.subplots(1, len(_TASKS), sharey=True), strict=True):
        for curve in (curve for curve in curves if curve.task == task):
            colour = f"C{curve.seed}"
            axes.plot(*curve.points("reward"), color=colour, alpha=0.3, linewidth=1)
            axes.plot(*curve.points("val_reward"), "o-", color=colour, label=f"seed {curve.seed}")
        axes.set(title=task, xlabel="step", ylim=(-0.02, 1.02))
        axes.legend(loc="lower right", frameon=False)
    figure.supylabel("reward: held out, and (faint) training", fontsize=10)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    typer.run(main)
