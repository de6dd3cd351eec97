"""What `rolltap train --engine sglang` needs in order to start the CPU build."""

import shlex

from tests.support.processes import CACHE, ROOT

ON_CPU = (
    "sglang --device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch "
    "--disable-overlap-schedule --max-total-tokens 8192 --lora-backend torch_native"
)


def write_command(folder):
    """Put an `sglang` command in this folder, for PATH."""
    words = ["bash", str(ROOT / "tests/real/sglang-cpu.sh"), "command", str(CACHE / "sglang")]
    (folder / "sglang").write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    (folder / "sglang").chmod(0o755)
