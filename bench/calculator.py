"""Trains the calculator example as it comes, on several seeds, and plots held-out success against steps."""

import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer
from matplotlib.figure import Figure

import rolltap
from rolltap.utils.json import Json

_STORE = "rolltap-store"


def main(
    seeds: Annotated[list[int] | None, typer.Argument(help="By default, 0, 1 and 2.")] = None,
    folder: Annotated[Path | None, typer.Option(help="Keep the runs here, and go on from them.")] = None,
    plot: Path = Path("docs/calculator.svg"),
) -> None:
    runs = {}
    with tempfile.TemporaryDirectory() as temporary:
        for seed in seeds or range(3):
            project = (folder or Path(temporary)).absolute() / f"seed-{seed}"
            _train(project, seed)
            runs[seed] = rolltap.Run(project / _STORE, "learn").metrics
            _print_validations(project, seed)
    _plot(runs, plot)


def _train(project: Path, seed: int) -> None:
    def run(*arguments: str, cwd: Path) -> None:
        variables = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, "-m", "rolltap", *arguments], cwd=cwd, env=variables, check=True)

    if not project.exists():
        project.parent.mkdir(parents=True, exist_ok=True)
        run("init", project.name, "--template", "calculator", cwd=project.parent)
    if not (project / _STORE / "runs/learn/model").exists():
        before = _childrens_cpu_seconds()
        run("train", "--seed", str(seed), "--run-id", "learn", cwd=project)
        print(f"seed {seed}: {(_childrens_cpu_seconds() - before) / 60:.1f} minutes of CPU time")


def _childrens_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _print_validations(project: Path, seed: int) -> None:
    """Print each validation's success, and how often the calculator's last result was the answer."""
    answers = {task["prompt"]: task["answer"] for task in map(json.loads, (project / "tasks.jsonl").open())}

    def is_calculated(messages: list[Json]) -> bool:
        question = next(message["content"] for message in messages if message["role"] == "user")
        results = [message["content"] for message in messages if message["role"] == "tool"]
        return results[-1:] == [str(answers[question])]

    rows = rolltap.read(project / _STORE).select(["session_id", "split", "step", "reward", "messages"])
    held_out = {row["session_id"]: row for row in rows.to_pylist() if row["split"] != "train"}.values()
    for step in sorted({row["step"] for row in held_out}):
        of_step = [row for row in held_out if row["step"] == step]
        success = fmean(row["reward"] for row in of_step)
        calculated = fmean(is_calculated(json.loads(row["messages"])) for row in of_step)
        print(f"seed {seed}, step {step:>2}: {success:.0%} right, {calculated:.0%} calculated")


def _plot(runs: dict[int, list[Json]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    for seed, metrics in runs.items():
        held_out = {line["step"]: line["val_reward"] for line in metrics if "val_reward" in line}
        sampled = {line["step"]: line["reward"] for line in metrics if "reward" in line}
        axes.plot(list(sampled), list(sampled.values()), color=f"C{seed}", alpha=0.3, linewidth=1)
        axes.plot(list(held_out), list(held_out.values()), "o-", color=f"C{seed}", label=f"seed {seed}")
    axes.set(title="Granite 4.0 350M with a calculator, on one CPU core", ylim=(0, 1.02))
    axes.set(xlabel="training step", ylabel="solved: held out, and (faint) in training")
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    typer.run(main)
