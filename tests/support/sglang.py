"""What `rolltap train --engine sglang` needs in order to start the CPU build. bench/ uses it too."""

import shlex
import subprocess
from pathlib import Path

from tests.support.processes import CACHE

# SmolLM2. The server is offline, and has this copy.
MODEL = str(CACHE / "sglang/model")
ON_CPU = (
    "sglang --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch "
    "--disable-overlap-schedule --max-total-tokens 8192 --lora-backend torch_native"
)


def write_command(folder: Path) -> None:
    """Put an `sglang` command in this folder, for PATH."""
    script = str(Path(__file__).parents[1] / "real/sglang-cpu.sh")
    subprocess.run(["bash", script, "install", CACHE / "sglang"], check=True)
    words = ["bash", script, "command", str(CACHE / "sglang")]
    (folder / "sglang").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    (folder / "sglang").chmod(0o755)
