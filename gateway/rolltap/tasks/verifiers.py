"""Loads the tasks of a verifiers taskset. Each carries its environment's settings and its own data."""

import copy
import sys
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from rolltap.errors import SetupError, missing_extra
from rolltap.tasks.environments import VERIFIERS, endless_size, parse_options
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils.json import Json
from rolltap.utils.text import read_text

PREFIX = f"{VERIFIERS}:"


class TaskSpec(msgspec.Struct):
    """Holds the fields of a task from which verifiers makes its own task again."""

    # These are what verifiers' own files have under `[env]`.
    settings: Json = msgspec.field(name=VERIFIERS)
    data: Json
    idx: int | None = None


def spec_of(task: Json, origin: str) -> TaskSpec:
    try:
        return msgspec.convert(task, TaskSpec)
    except msgspec.ValidationError as error:
        raise SetupError(f"{origin} is no verifiers task: {error}.") from None


def load(source: str, split: str | None, limit: int | None) -> TaskSet:
    """Return the tasks of `verifiers:NAME`, `verifiers:NAME:key=value,...` or `verifiers:FILE.toml`."""
    settings = _settings(source)
    config = resolve_config(settings)
    from verifiers.v1.utils.loaders import load_taskset

    with as_setup_error(f"{source} cannot load its tasks"):
        taskset = load_taskset(config.taskset)
        if limit or not taskset.bounded:
            taskset = taskset.take(endless_size(split, limit))
        tasks = [_task(source, settings, task.data) for task in taskset]
    if not tasks:
        raise SetupError(f"{source} has no tasks. Check its settings.")
    return TaskSet(source, split or "test", tasks, None)


def resolve_config(settings: Json) -> Any:
    """Import the taskset, which may be in the current folder, and return verifiers' `EnvConfig`."""
    if find_spec("verifiers") is None:
        raise missing_extra("verifiers", "Running a verifiers environment")
    with as_setup_error("Rolltap needs verifiers 0.4, and this one cannot be imported"):
        from verifiers.v1.utils.loaders import import_taskset, resolve_env_config

    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    taskset = settings.get("taskset")
    name = taskset.get("id") if isinstance(taskset, dict) else None
    if not (name and isinstance(name, str)):
        raise SetupError(
            "The verifiers environment names no taskset. Write verifiers:NAME, or set taskset.id."
        )
    with as_setup_error(f"The verifiers environment {name} cannot be used"):
        try:
            import_taskset(name)
        except ModuleNotFoundError as error:
            missing = getattr(error.__cause__, "name", None) or error.name
            raise SetupError(
                f"The verifiers environment {name} is not installed: there is no module {missing!r}. "
                "Install its package, or run in the folder that has it."
            ) from None
        settings = copy.deepcopy(settings)
        for role in settings.values():
            if isinstance(role, dict) and isinstance(role.get("client"), dict):
                role["client"].setdefault("type", "eval")
        return resolve_env_config(settings)


@contextmanager
def as_setup_error(problem: str) -> Iterator[None]:
    try:
        yield
    except SetupError:
        raise
    except Exception as error:  # noqa: BLE001 - the boundary with an environment's code.
        raise SetupError(f"{problem}: {_one_line(error)}") from None


def _one_line(error: Exception) -> str:
    if type(error).__name__ == "ValidationError" and hasattr(error, "errors"):
        return "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()) + "."
    return f"{type(error).__name__}: {' '.join(str(error).split()):.600}"


def _settings(source: str) -> Json:
    name, _, options = source.removeprefix(PREFIX).partition(":")
    settings = _from_file(Path(name).expanduser()) if name.endswith(".toml") else {"taskset": {"id": name}}
    for key, value in parse_options(options.split(",") if options else ()).items():
        *parents, last = key.replace("-", "_").split(".")
        table = settings
        for parent in parents:
            if not isinstance(table := table.setdefault(parent, {}), dict):
                raise SetupError(f"{source} gives `{parent}` both a value and keys of its own. Drop one.")
        table[last] = value
    return settings


def _from_file(path: Path) -> Json:
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}.") from None
    if document.keys() != {"env"} or not isinstance(document["env"], dict):
        raise SetupError(
            f"{path} must hold an [env] table and nothing else. Give the rest as Rolltap's flags."
        )
    settings: Json = msgspec.to_builtins(document["env"])
    return settings


def _task(source: str, settings: Json, data: Any) -> Task:
    fields = {"id": str(data.idx), "idx": data.idx, VERIFIERS: settings}
    fields["data"] = data.model_dump(mode="json", exclude={"idx"})
    return Task(
        str(data.idx),
        fields | ({"prompt": data.prompt_text} if data.prompt_text else {}),
        f"{source}, task {data.idx}",
    )
