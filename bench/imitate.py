"""SmolLM2-135M-Instruct learns from chats. On real SGLang, the result then teaches the first weights."""

import json
import subprocess
import tempfile
from pathlib import Path

import typer

from bench import learn_tasks
from bench.learn import MODEL
from tests.real.conftest import sglang_server
from tests.support.commands import metrics_in
from tests.support.processes import ROLLTAP

_FLAGS = "--lora-rank 8 --learning-rate 5e-4 --groups 32 --group-size 1"


def main(steps: int = 12) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tasks = learn_tasks.tasks(1000)
        chats = [
            {
                "messages": [
                    {"role": "user", "content": task["prompt"]},
                    {"role": "assistant", "content": str(max(task["a"], task["b"]))},
                ]
            }
            for task in tasks[:500]
        ]
        (folder / "chats.json").write_text(json.dumps(chats))
        (folder / "tasks.json").write_text(json.dumps([{"prompt": task["prompt"]} for task in tasks[500:]]))
        train = f"train --model {MODEL} --steps {steps} {_FLAGS}"

        _rolltap(folder, f"{train} --from chats.json --loss sft --store sft --output adapter --val-every 4")
        _rolltap(folder, "merge-adapter adapter teacher --float32")
        with sglang_server(folder, "--model-path", folder / "teacher") as url:
            flags = f"--teacher {url} --estimator none --max-tokens 8 --val-size 0 --store distilled"
            _rolltap(folder, f"{train} tasks.json {flags}")
        for store, metric in (("sft", "val_loss"), ("distilled", "teacher_kl")):
            lines = [line for line in metrics_in(folder / store) if metric in line]
            print(f"{metric} by step:", ", ".join(f"{line['step']}: {line[metric]:.3f}" for line in lines))


def _rolltap(folder: Path, arguments: str) -> None:
    subprocess.run([*ROLLTAP, *arguments.split()], cwd=folder, check=True)


if __name__ == "__main__":
    typer.run(main)
