"""Writes and runs launch scripts for the trainers that run as programs of their own: verl and slime."""

import json
import logging
import shlex
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from rolltap.config import DriverConfig
from rolltap.errors import SetupError
from rolltap.rollouts.identity import Identity, identify
from rolltap.store.objects import local_folder
from rolltap.store.runs import Run, new_run_id
from rolltap.tasks.task import TrainingTasks
from rolltap.templates.loading import model_window
from rolltap.train_config import RecipeBackend, TrainConfig
from rolltap.utils.json import Json
from rolltap.utils.settings import UsedBy

logger = logging.getLogger("rolltap")

DEFAULT_CONTEXT = 16384
_SCRIPT = "train.sh"
_IDENTITY = "identity.json"

RecipeConfig = TrainConfig[RecipeBackend]


class Recipe(NamedTuple):
    """A trainer's launch script, and the files that the script reads."""

    # The text of each file, by its name.
    files: dict[str, str]
    script: str
    # The folder in which the trainer leaves its weights.
    output: Path


def launch(
    config: RecipeConfig,
    tasks: TrainingTasks,
    make_recipe: Callable[[RecipeConfig, TrainingTasks, Path], Recipe],
    execute: Callable[[list[str]], object] | None,
) -> Run:
    """Write a recipe, and run its script with `execute`, or else as a child process."""
    settings = list(config.settings(UsedBy.TRAIN))
    identity = identify(tasks.train.tasks, settings)
    run = _run_of(config, identity)
    recipe = make_recipe(config, tasks, run.folder)
    files = recipe.files | {_SCRIPT: recipe.script}
    if config.backend.dry_run:
        _print_files(files, run.folder)
        return run
    run.write_files(files | {_IDENTITY: msgspec.json.encode(identity).decode()})
    run.write_config(tasks.train.name, settings)
    (run.folder / _SCRIPT).chmod(0o755)
    print(f"Launching {run.folder / _SCRIPT}", flush=True)
    if status := (execute or subprocess.call)(["bash", str(run.folder / _SCRIPT)]):
        raise SetupError(f"{config.backend.backend_name} ended with status {status}. Its output says why.")
    run.model = str(recipe.output)
    return run


def _print_files(files: dict[str, str], folder: Path) -> None:
    """Print a recipe's files for a dry run. A data file is shown only as its number of records."""
    for name, text in files.items():
        records = text.count("\n")
        print(f"# {folder / name}")
        print(f"# {records} records\n" if name.endswith(".jsonl") else text)


def _run_of(config: RecipeConfig, identity: Identity) -> Run:
    """Return the run that the same command started earlier, which has the checkpoints, or else a new run."""
    store = local_folder(config.driver.server.store, config.driver.server.journal).absolute()
    run_id = config.driver.run_id
    warning = None
    for run in [Run.named(store, run_id)] if run_id else Run.all(store):
        if (run.folder / _IDENTITY).exists():
            earlier = msgspec.json.decode((run.folder / _IDENTITY).read_bytes(), type=Identity)
            if run_id:
                identity.require_same(earlier, run_id)
            elif earlier.parts and not (changes := identity.changes_from(earlier)):
                return run
            elif earlier.parts and "the tasks" not in changes:
                warning = f"The run {run.id} is not resumed, as it differs in {', '.join(changes)}."
    if warning:
        logger.warning(warning)
    return Run(store, run_id or new_run_id(config.backend.backend_name))


def shim_keys(config: RecipeConfig, tasks: TrainingTasks, folder: Path) -> Json:
    """Return the driver's settings that differ from a shim's defaults.

    Paths are made absolute, because Ray's workers start in another folder.
    """
    driver = config.driver.absolute().update(grader=tasks.train.grader, run_id=folder.name)
    defaults = list(DriverConfig().settings(UsedBy.SHIM))
    return {
        setting.name: setting.value for setting in driver.settings(UsedBy.SHIM) if setting not in defaults
    }


def context_length(config: RecipeConfig) -> int:
    """Return the engines' context length. The default fits the model's window, as the engines require."""
    if config.driver.server.max_context:
        return config.driver.server.max_context
    return min(DEFAULT_CONTEXT, model_window(config.model) or DEFAULT_CONTEXT)


def model_path(model: str) -> str:
    """Return the model's absolute path if it is a local folder, or else its name on the hub."""
    return str(Path(model).absolute()) if Path(model).exists() else model


def script(preamble: str, command: list[str]) -> str:
    """Return a Bash script that runs a command. The script's arguments come last, so they override."""
    # An agent that is given as module:function is imported from the current folder.
    export_path = f"export PYTHONPATH={shlex.quote(str(Path.cwd()))}${{PYTHONPATH:+:$PYTHONPATH}}"
    words = " \\\n    ".join([*command, '"$@"'])
    return f"#!/usr/bin/env bash\nset -euo pipefail\n{export_path}\n{preamble}exec {words}\n"


def json_lines(records: list[Json]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
