"""Chooses the files that are hidden from a program, because its model could read the answers in them."""

import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from rolltap.rollouts.agents import reaper
from rolltap.tasks.task import Task

logger = logging.getLogger("rolltap")

# These hold the runs' tasks, and the other rollouts' answers and rewards.
_IN_THE_STORE = ("runs", "journal", "shards", "rewards")
# These gain privileges through a setuid program, which does not work in a user namespace.
_PRIVILEGED = ("sudo", "doas")
_ROOTLESS_CONTAINERS = ("podman", "apptainer", "singularity", "/snap/bin/docker")


def paths_to_hide(words: Sequence[str], tasks: Iterable[Task], store: Path) -> list[str]:
    """Return the paths to hide from a command. There are none where hiding cannot work, or may break it."""
    if reason := _obstacle(words):
        logger.warning(
            "The program can read the tasks' files and the store, since %s. "
            "If its model has a shell, start it in a container.",
            reason,
        )
        return []
    files = {file for task in tasks for file in task.files} | {store / name for name in _IN_THE_STORE}
    # The command needs its own folder, and any file that it is given by name.
    given = [os.path.realpath(word.rpartition("=")[2]) for word in (".", *words)]
    paths = map(os.path.realpath, files)
    return sorted(path for path in paths if not any(Path(name).is_relative_to(path) for name in given))


def _obstacle(words: Sequence[str]) -> str | None:
    if os.geteuid():
        named = [word for word in " ".join(words).split() if Path(word).name in _PRIVILEGED]
        if tool := next(iter([*named, *filter(shutil.which, _ROOTLESS_CONTAINERS)]), None):
            return f"hiding them would keep it from using {tool}"
    return None if _can_hide() else "this system gives it no mount namespace"


@cache
def _can_hide() -> bool:
    command = [sys.executable, "-I", "-S", reaper.__file__, reaper.TRY_HIDING]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0
