"""Chooses the files that are hidden from a program, because its model could read the answers in them."""

import logging
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from rolltap.rollouts.agents import reaper
from rolltap.tasks.task import Task

logger = logging.getLogger("rolltap")

# These hold the runs' tasks, and the other rollouts' answers and rewards.
_IN_THE_STORE = ("runs", "journal", "shards", "rewards")
# These gain privileges through a setuid program, which does not work in a user namespace.
_PRIVILEGED = ("sudo", "doas")
CONTAINER_TOOLS = ("podman", "apptainer", "singularity", "docker")


def paths_to_hide(words: Sequence[str], tasks: Iterable[Task], store: Path) -> list[str]:
    """Return the paths to hide from a command. There are none if hiding cannot work, or would break it."""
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


def tools_that_hiding_breaks() -> dict[str, str]:
    """Return the installed tools that do not work in an ordinary user's namespace, with their paths."""
    if not os.geteuid():
        return {}
    paths = {name: path for name in (*_PRIVILEGED, *CONTAINER_TOOLS) if (path := shutil.which(name))}
    return {name: path for name, path in paths.items() if name != "docker" or _is_snap_or_podman(path)}


def _is_snap_or_podman(docker: str) -> bool:
    """Tell these from Docker's own client, which only talks to a daemon and works anywhere."""
    if Path(docker).resolve().name in ("snap", "podman"):
        return True
    with suppress(OSError), Path(docker).open("rb") as file:
        return file.read(2) == b"#!" and b"podman" in file.read(4096)
    return False


def _obstacle(words: Sequence[str]) -> str | None:
    named = {Path(word).name for word in " ".join(words).split()}
    if tools := named.intersection(tools_that_hiding_breaks()):
        return f"hiding them would keep it from using {min(tools)}"
    return None if _can_hide() else "this system gives it no mount namespace"


@cache
def _can_hide() -> bool:
    command = [sys.executable, "-I", "-S", reaper.__file__, reaper.TRY_HIDING]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0
