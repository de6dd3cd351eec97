"""A project's `rolltap.toml`: defaults for the flags of the commands that run rollouts."""

import tomllib
from pathlib import Path
from typing import Any

from rolltap.errors import SetupError

FILE = Path("rolltap.toml")


def project_defaults(commands: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Each command's defaults, by parameter. A key is a flag's name, with underscores."""
    try:
        values = tomllib.loads(FILE.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise SetupError(f"Cannot read {FILE}: {error}") from None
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
        raise SetupError(
            f"{FILE} sets `{min(unused)}`, which is no flag of `rolltap {' or '.join(commands)}`."
        )
    return defaults
