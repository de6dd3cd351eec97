"""Gathers the settings that a user gave: as flags or keywords, as variables, and in `rolltap.toml`."""

import logging
import os
import tomllib
from collections.abc import Collection, Mapping
from functools import cache
from numbers import Real
from pathlib import Path
from typing import Any, get_origin

import msgspec

from rolltap.config import (
    CompareConfig,
    EvalConfig,
    GatewayConfig,
    ScoreConfig,
    UserConfig,
    template_kwargs_text,
)
from rolltap.errors import SetupError
from rolltap.train_config import BACKENDS, FromExamples, FromStore, Local, TrainConfig
from rolltap.utils.json import Json
from rolltap.utils.plugins import FunctionSpec
from rolltap.utils.settings import Config, Setting, UsedBy
from rolltap.utils.text import read_text
from rolltap.utils.weights import with_weight

logger = logging.getLogger("rolltap")

PROJECT_FILE = Path("rolltap.toml")
# These commands read the project's file. Each is listed with the key of its argument.
_IN_PROJECT_FILE = {"eval": "tasks", "train": "tasks", "score": "store", "compare": "store"}
_TASK_SETS = ("tasks", "val_tasks")
_TRUTH_VALUES = {"yes": "true", "on": "true", "y": "true", "no": "false", "off": "false", "n": "false"}


@cache
def settings_of(command: str) -> dict[str, Setting]:
    """Return a command's settings with their defaults, by key. Training has those of all its backends."""
    training = [TrainConfig(backend=Local()), FromStore(), FromExamples(), *BACKENDS.values()]
    commands: dict[str, tuple[list[Config], UsedBy]] = {
        "serve": ([GatewayConfig()], UsedBy.SERVE),
        "doctor": ([GatewayConfig()], UsedBy.DOCTOR),
        "eval": ([EvalConfig()], UsedBy.EVAL),
        "train": (list(training), UsedBy.TRAIN),
        "score": ([ScoreConfig()], UsedBy.ALL),
        "compare": ([CompareConfig()], UsedBy.ALL),
    }
    configs, used_by = commands[command]
    settings: dict[str, Setting] = {}
    for config in configs:
        for setting in config.settings(used_by):
            settings.setdefault(setting.key, setting)
    return settings


class Given:
    """Holds the settings that a user gave to one command. `values` has them by field name.

    A flag or a keyword outranks a variable, which outranks `rolltap.toml`.
    """

    def __init__(self, command: str, explicit: Mapping[str, Any]) -> None:
        self._settings = settings_of(command)
        self._flags = {setting.name: f"--{setting.flag}" for setting in self._settings.values()}
        in_file = _project_defaults(command) if command in _IN_PROJECT_FILE else {}
        # The file may also give the command's argument.
        self.argument: Any = in_file.get(_IN_PROJECT_FILE.get(command, ""))
        self.explicit = self._converted(explicit, f"rolltap {command}")
        variables = {
            key: _variable(setting) for key, setting in self._settings.items() if explicit.get(key) is None
        }
        self.values = (
            self._converted({key: in_file.get(key) for key in self._settings}, str(PROJECT_FILE))
            | self._converted(variables, "A ROLLTAP_* variable")
            | self.explicit
        )

    def require(self, name: str) -> None:
        if not self.values.get(name):
            raise SetupError(f"{self._flags[name]} is missing. Give it a value.")

    def leave_out(self, names: Collection[str], where: str) -> None:
        """Refuse flags that would have no effect, and set aside the defaults for them."""
        for name in sorted(names):
            if name in self.explicit:
                raise SetupError(f"{self._flags[name]} has no effect {where}. Leave it out.")
            self.values.pop(name, None)

    def refuse(self, names: Collection[str], who: str) -> None:
        """Refuse settings that would change the result, wherever they were given."""
        for name in sorted(self.values.keys() & set(names)):
            raise SetupError(f"{who} cannot honour {self._flags[name]}. Leave it out.")

    def choose(self, *names: str) -> str | None:
        """Return the one of these settings that was given. A flag outranks the project's default."""
        chosen = [name for name in names if self.explicit.get(name)] or list(filter(self.values.get, names))
        if len(chosen) > 1:
            flags = [self._flags[name] for name in names]
            raise SetupError(f"Give only one of {', '.join(flags[:-1])} and {flags[-1]}.")
        for name in set(names) - set(chosen):
            self.values.pop(name, None)
        return next(iter(chosen), None)

    def choose_agent(self) -> None:
        """Keep one agent. A flag outranks the project's default, be that an agent, tools or a user."""
        built_in = {"tools", *UserConfig().names()}
        if not (chosen := self.choose("agent", "agent_command")):
            return
        if chosen in self.explicit:
            for name in built_in - self.explicit.keys():
                self.values.pop(name, None)
        elif built_in & self.explicit.keys():
            del self.values[chosen]

    def _converted(self, values: Mapping[str, Any], origin: str) -> Json:
        converted = {}
        for key, value in values.items():
            if key not in self._settings:
                raise SetupError(f"{origin} has no setting `{key}`. Its --help lists them, with dashes.")
            setting = self._settings[key]
            try:
                if value is not None:
                    converted[setting.name] = _convert(value, setting)
            except msgspec.ValidationError as error:
                shown = "that" if setting.definition.secret else f"{value!r:.80}"
                raise SetupError(f"{origin}: `{key}` cannot be {shown}. {error}.") from None
        return converted


def _convert(value: Any, setting: Setting) -> Any:
    if setting.name == "evaluator":
        return tuple(map(_evaluator, value if isinstance(value, list | tuple) else [value]))
    if setting.name == "tools":
        return tuple(map(_tools, value if isinstance(value, list | tuple) else [value]))
    if setting.name in _TASK_SETS and isinstance(value, Mapping):
        value = [f"{name}={weight}" for name, weight in value.items()]
    if setting.name == "chat_template_kwargs":
        return template_kwargs_text(value)
    if callable(value) and setting.definition.refers_to == "code":
        return FunctionSpec.of(value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(setting.type) is tuple and isinstance(value, str):
        value = [value]
    # numpy's numbers become Python's.
    return msgspec.convert(value.tolist() if hasattr(value, "tolist") else value, setting.type, strict=False)


def _evaluator(entry: Any) -> str:
    """Return a name, a function, or a pair of either and its weight, in the form of `--evaluator`."""
    is_pair = isinstance(entry, list | tuple) and len(entry) == 2
    code, weight = entry if is_pair else (entry, 1)
    if not (callable(code) or isinstance(code, str)) or not isinstance(weight, Real):
        raise msgspec.ValidationError("Give a name, a function, or a list of those and (name, weight) pairs")
    return with_weight(FunctionSpec.of(code) if callable(code) else code, float(weight))


def _tools(entry: Any) -> str:
    if not (callable(entry) or isinstance(entry, str | os.PathLike)):
        raise msgspec.ValidationError("Give a file, a function, a class, or a list of those")
    return FunctionSpec.of(entry) if callable(entry) else os.fspath(entry)


def _variable(setting: Setting) -> str | list[str] | None:
    value = os.environ.get(f"ROLLTAP_{setting.key.upper()}")
    if value and setting.key == "port" and value.startswith("tcp://"):
        # Kubernetes sets it in every pod of a namespace that has a Service named `rolltap`.
        logger.warning("ROLLTAP_PORT is a Service's address, and is not used.")
        return None
    if value and setting.type is bool:
        return _TRUTH_VALUES.get(value.lower(), value)
    # A path or a function's name may hold a space.
    is_list = get_origin(setting.type) is tuple and setting.name not in ("evaluator", "tools", *_TASK_SETS)
    return value.split() if value and is_list else value or None


def _project_defaults(command: str) -> Json:
    """Return the file's keys for this command. The command's own table outranks the file's top."""
    if not PROJECT_FILE.exists():
        return {}
    try:
        values = tomllib.loads(read_text(PROJECT_FILE))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"Cannot read {PROJECT_FILE}: {error}") from None
    tables = {name: values.pop(name) for name in _IN_PROJECT_FILE if isinstance(values.get(name), dict)}
    by_command = {name: _checked(table, [name]) for name, table in tables.items()}
    return _checked(values, _IN_PROJECT_FILE) | by_command.get(command, {})


def _checked(table: Json, commands: Collection[str]) -> Json:
    values = {key.replace("-", "_"): value for key, value in table.items()}
    if twice := [key for key in table if "-" in key and key.replace("-", "_") in table]:
        raise SetupError(f"{PROJECT_FILE} sets `{twice[0]}` twice, with dashes and underscores. Keep one.")
    known = {key for name in commands for key in (*settings_of(name), _IN_PROJECT_FILE[name])}
    if unknown := values.keys() - known:
        names = " or ".join(f"`rolltap {name}`" for name in commands)
        raise SetupError(f"{PROJECT_FILE} sets `{min(unknown)}`, which is no flag of {names}.")
    return values
