"""A launch script and its files, for the trainers that run as programs of their own."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from rolltap.errors import SetupError

SCRIPT = "train.sh"


@dataclass(frozen=True)
class Recipe:
    folder: Path
    # By name. A dry run shows each whole, but only counts the lines of `.jsonl` data.
    files: dict[str, str]
    script: str

    def launch(self, dry_run: bool) -> None:
        """Write the recipe and become its script, so that signals and the exit status are the trainer's."""
        files = self.files | {SCRIPT: self.script}
        if dry_run:
            for name, text in files.items():
                count = text.count("\n")
                shown = f"# {count} records\n" if name.endswith(".jsonl") else text
                print(f"# {self.folder / name}\n{shown}")
            return
        script = self.folder / SCRIPT
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (self.folder / name).write_text(text, encoding="utf-8")
            script.chmod(0o755)
        except OSError as error:
            raise SetupError(
                f"Cannot write to {self.folder}: {error}. Choose another place with --store."
            ) from None
        print(f"Launching {script}", flush=True)
        sys.stderr.flush()
        os.execvp("bash", ["bash", str(script)])
