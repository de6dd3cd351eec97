"""Defines what a setting is. Flags, variables, file keys and resume checks are derived from that."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from enum import Flag, auto
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args, get_origin

from rolltap.errors import SetupError
from rolltap.utils.plugins import absolute_command, absolute_spec, is_file_spec


class UsedBy(Flag):
    """Names the commands that have a flag for a setting, and whether the trainers' shims have a key."""

    SERVE = auto()
    DOCTOR = auto()
    EVAL = auto()
    TRAIN = auto()
    SHIM = auto()
    ALL = SERVE | DOCTOR | EVAL | TRAIN | SHIM


@dataclass(frozen=True)
class Definition:
    default: Any
    help: str
    used_by: UsedBy
    # The heading under which `--help` lists the setting.
    panel: str | None = None
    # The flag's name, where it differs from the field's.
    flag: str | None = None
    min: float | None = None
    max: float | None = None
    positive: bool = False
    # Whether a run may resume with another value, because its results do not depend on the setting.
    may_change: bool = False
    # What the value names: a file or folder, the user's code as `module:name`, a command line, or
    # several files and functions of tools.
    refers_to: Literal["path", "code", "command", "tools"] | None = None
    secret: bool = False


def setting(default: Any, help: str, used_by: UsedBy = UsedBy.ALL, **details: Any) -> Any:
    """Define a field of a `Config`. `details` are the other fields of `Definition`."""
    definition = Definition(default, help, used_by, **details)
    return field(default=default, repr=not definition.secret, metadata={"definition": definition})


class Setting(NamedTuple):
    name: str
    type: Any
    value: Any
    definition: Definition

    @property
    def flag(self) -> str:
        """Return the setting's flag, without the leading dashes."""
        return self.definition.flag or self.name.replace("_", "-")

    @property
    def key(self) -> str:
        """Return the setting's name in `rolltap.toml`, in variables and in Python."""
        return self.flag.replace("-", "_")

    def check(self) -> None:
        name, kind, value, definition = self
        choices = [
            choice
            for member in (kind, *get_args(kind))
            if get_origin(member) is Literal
            for choice in get_args(member)
        ]
        if value is None and type(None) in get_args(kind):
            return
        if choices and value not in choices:
            raise SetupError(f"{name} must be one of {tuple(choices)}, not {value!r}.")
        if definition.positive and not value > 0:
            raise SetupError(f"{name} must be above zero, not {value}.")
        if definition.min is not None and not value >= definition.min:
            raise SetupError(f"{name} must be at least {definition.min}, not {value}.")
        if definition.max is not None and not value <= definition.max:
            raise SetupError(f"{name} must be at most {definition.max}, not {value}.")


@dataclass(frozen=True)
class Config:
    """A config groups settings and nested configs. Names are unique across the nesting, so keys are flat."""

    def __post_init__(self) -> None:
        for setting in self.settings():
            setting.check()

    def settings(self, used_by: UsedBy = UsedBy.ALL) -> Iterator[Setting]:
        for entry in fields(self):
            value = getattr(self, entry.name)
            if isinstance(value, Config):
                yield from value.settings(used_by)
            elif entry.metadata["definition"].used_by & used_by:
                yield Setting(entry.name, entry.type, value, entry.metadata["definition"])

    def update(self, **values: Any) -> Self:
        """Return a copy with these settings changed, however deeply each is nested."""
        if unknown := values.keys() - self.names():
            raise SetupError(f"There is no setting `{min(unknown)}`.")
        return self.picking(values)

    def picking(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with these values applied, ignoring those that name none of its settings."""
        return self.from_values(values, **vars(self))

    @classmethod
    def from_values(cls, values: Mapping[str, Any], **defaults: Any) -> Self:
        """Make a config in one step, so that it is checked only as a whole. Other values are ignored."""
        chosen = {entry.name: defaults.get(entry.name, entry.default) for entry in fields(cls)}
        return cls(
            **{
                name: default.picking(values) if isinstance(default, Config) else values.get(name, default)
                for name, default in chosen.items()
            }
        )

    def names(self) -> set[str]:
        return {setting.name for setting in self.settings()}

    def absolute(self) -> Self:
        """Return a copy with absolute paths, for a process that starts in another folder."""
        changes: dict[str, object] = {}
        for name, _, value, definition in self.settings():
            if value and definition.refers_to == "code":
                changes[name] = absolute_spec(value)
            elif value and definition.refers_to == "tools":
                changes[name] = tuple(
                    str(Path(spec).absolute()) if is_file_spec(spec) else absolute_spec(spec)
                    for spec in value
                )
            elif value and definition.refers_to == "command":
                changes[name] = absolute_command(value)
            elif value and definition.refers_to == "path" and "://" not in value:
                changes[name] = str(Path(value).absolute())
        return self.update(**changes)
