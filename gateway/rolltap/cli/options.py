"""Turns settings into flags, ROLLTAP_* variables and keys of a project's `rolltap.toml`."""

import inspect
import resource
import tomllib
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from rolltap.errors import SetupError
from rolltap.utils.settings import Config, Setting, UsedBy

C = TypeVar("C", bound=Config)
Command = Callable[..., None]
ExistingStore = Annotated[str, typer.Argument(help="The store: a folder, or s3://bucket/prefix.")]
_TASKS = "A task file, a name from `rolltap benchmarks`, a Harbor folder or harbor:DATASET."
Tasks = Annotated[str, typer.Argument(help=_TASKS)]
OptionalTasks = Annotated[str | None, typer.Argument(help=_TASKS)]

PROJECT_FILE = Path("rolltap.toml")


def option(name: str, help: str, **details: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"ROLLTAP_{name.upper().replace('-', '_')}", help=help, **details)


def with_settings(defaults: Config, used_by: UsedBy, *, required: str = "") -> Callable[[Command], Command]:
    """Give a command a flag for each setting that it uses. It gets their values as its `config`."""
    flags = [_flag(one, required=one.name == required) for one in defaults.settings(used_by)]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**values: Any) -> None:
            keys = {flag.name: values.pop(flag.name) for flag in flags}
            # A flag that can be repeated gives a list, or None.
            given = {
                name: tuple(value) if isinstance(value, list) else value
                for name, value in keys.items()
                if value is not None
            }
            command(config=defaults.update(**given), **values)

        own = [one.replace(kind=one.KEYWORD_ONLY) for one in inspect.signature(command).parameters.values()]
        run.__signature__ = inspect.Signature([one for one in own if one.name != "config"] + flags)  # type: ignore[attr-defined]
        return run

    return decorate


def _flag(setting: Setting, *, required: bool) -> inspect.Parameter:
    name, kind, default, definition = setting
    if isinstance(default, tuple):
        kind = list[str] | None
        default = None
    flag = option(
        definition.flag or name.replace("_", "-"),
        definition.help,
        min=definition.min,
        max=definition.max,
        rich_help_panel=definition.panel,
    )
    default = inspect.Parameter.empty if required else default
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag]
    )


def on_command_line(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def is_given(context: typer.Context, name: str) -> bool:
    """Whether a parameter was given at all: as a flag, as a variable, or in the project's file."""
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def with_one_agent(context: typer.Context, config: C) -> C:
    """A flag outranks the project's default."""
    flags = [name for name in ("agent", "agent_command") if on_command_line(context, name)]
    if flags == ["agent"]:
        return config.update(agent_command=None)
    return config.update(agent=None) if flags == ["agent_command"] else config


def project_defaults(commands: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each command's defaults, by parameter. A key is a flag's name, with underscores."""
    try:
        values = tomllib.loads(PROJECT_FILE.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {PROJECT_FILE}: {error}") from None
    values = {key.replace("-", "_"): value for key, value in values.items()}
    defaults: dict[str, dict[str, Any]] = {name: {} for name in commands}
    unused = set(values)
    for name, command in commands.items():
        for parameter in command.params:
            if (key := parameter.opts[0].lstrip("-").replace("-", "_")) in values:
                value = values[key]
                defaults[name][parameter.name] = (
                    [value] if parameter.multiple and isinstance(value, str) else value
                )
                unused.discard(key)
    if unused:
        raise SetupError(f"{PROJECT_FILE} sets `{min(unused)}`, which is no flag of `rolltap eval or train`.")
    return defaults


def raise_file_limit() -> None:
    """Each call in flight holds two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 1 << 20)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
