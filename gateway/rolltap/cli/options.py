"""Turns a command's settings into its flags."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Annotated, Any, get_origin

import typer

from rolltap.api.given import Given, settings_of
from rolltap.utils.settings import Setting

Command = Callable[..., None]
STORE_HELP = "The store: a folder, or s3://bucket/prefix."
ExistingStore = Annotated[str, typer.Argument(help=STORE_HELP)]
Tasks = Annotated[
    list[str] | None,
    typer.Argument(
        help="A task file, a name from `rolltap benchmarks`, a Harbor folder or harbor:DATASET. "
        "Give several to mix them, each with an optional =WEIGHT."
    ),
]


def option(name: str, help: str, **details: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"ROLLTAP_{name.upper().replace('-', '_')}", help=help, **details)


def with_settings(name: str, common: Sequence[str] = ()) -> Callable[[Command], Command]:
    """Give a command a flag for each of its settings. It gets their values as its `given`.

    Args:
        common: The keys that most people need, which its help shows first.
    """
    settings = settings_of(name)
    flags = [_flag(settings[key], None) for key in common]
    flags += [
        _flag(setting, setting.definition.panel or ("More options" if common else None))
        for key, setting in settings.items()
        if key not in common
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**values: Any) -> None:
            given = Given(name, {key: values.pop(setting.name) for key, setting in settings.items()})
            command(given=given, **values)

        parameters = inspect.signature(command).parameters.values()
        declared = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in parameters
            if parameter.name != "given"
        ]
        run.__signature__ = inspect.Signature(declared + flags)  # type: ignore[attr-defined]
        return run

    return decorate


def _flag(setting: Setting, panel: str | None) -> inspect.Parameter:
    """Return a setting's flag. It defaults to None, so that a flag that was given can be told apart."""
    kind = list[str] if get_origin(setting.type) is tuple else setting.type
    is_shown = setting.value not in (None, "", ()) and kind is not bool
    flag = typer.Option(
        f"--{setting.flag}",
        help=setting.definition.help,
        show_default=is_shown and str(setting.value),
        rich_help_panel=panel,
    )
    annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
    return inspect.Parameter(
        setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
