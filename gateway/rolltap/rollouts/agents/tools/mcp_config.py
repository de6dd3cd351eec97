"""Reads a file of MCP servers, as Claude, Cursor and VS Code write it."""

import logging
import os
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct, structs

from rolltap.errors import SetupError, without_credentials
from rolltap.rollouts.agents.tools.redaction import SECRET_NAME, without_secrets
from rolltap.utils.json import Json
from rolltap.utils.text import read_text

logger = logging.getLogger("rolltap")

_STRING = r'("(?:[^"\\]|\\.)*")'
# Editors allow comments and trailing commas in this file.
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*[\s\S]*?\*/")
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[]}}])")
_VARIABLE = re.compile(r"\$\{([^{}]*)\}")
_SECRET_HEADER = re.compile(r"auth(?!or(?!i))|cookie", re.IGNORECASE)
_HTTP_TYPES = ("http", "streamable-http", "streamable_http", "streamableHttp")
# These are for an editor's own prompts and displays.
_EDITORS_FIELDS = {"autoApprove", "alwaysAllow", "description", "dev", "gallery", "version", "name"}
_SCRIPT_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb")


class Server(Struct, frozen=True, omit_defaults=True):
    """A server has either a `command` or a `url`."""

    type: str | None = None
    command: str | None = None
    args: list[str | int | float] = []
    env: dict[str, str | int | float | bool] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    disabled: bool = False


class McpConfig:
    """Holds a file's servers as they are written. Raises SetupError for a file that cannot be used."""

    def __init__(self, path: str) -> None:
        self.path = path
        folder = Path(path).absolute().parent
        # Relative paths start from the project, which is above an editor's folder.
        self.folder = folder.parent if folder.name in (".vscode", ".cursor") else folder
        entries = self._entries()
        servers = {name: self._server(name, entry) for name, entry in entries.items()}
        self.servers = {name: server for name, server in servers.items() if not server.disabled}
        if not self.servers:
            raise SetupError(f"{path} has no server that is enabled. Add one.")
        self._unknown = {
            field for name in self.servers for field in entries[name] if field not in Server.__struct_fields__
        }

    def without_secrets(self, text: str) -> str:
        """Remove the shell's secrets from an error. Any variable that the file names may be one."""
        references = _VARIABLE.findall(_as_text(self.servers))
        return without_secrets(text, [name.partition(":-")[0].removeprefix("env:") for name in references])

    def warn_of_unknown_fields(self) -> None:
        if unknown := sorted(self._unknown - _EDITORS_FIELDS):
            logger.warning(
                "%s: Rolltap does not use %s.", self.path, ", ".join(f"`{name}`" for name in unknown)
            )

    def expanded(self, name: str, task: Json, rollout_folder: str) -> Server:
        """Return a server for one rollout, with each `${...}` filled in."""
        server = self.servers[name]
        own = {
            "workspaceFolder": str(self.folder),
            "userHome": str(Path.home()),
            "rolloutFolder": rollout_folder,
        }

        def fill(value: object, escape: Callable[[str], str] = str) -> str:
            # One pass, so that a task's text is never expanded in its turn.
            return _VARIABLE.sub(lambda match: self._value(match[1], task, own, escape), _as_text(value))

        return structs.replace(
            server,
            command=server.command and fill(server.command),
            args=[fill(word) for word in server.args],
            env={key: fill(value) for key, value in server.env.items()},
            cwd=str(self.folder / fill(server.cwd or ".")),
            url=server.url and fill(server.url, lambda text: quote(text, safe="")),
            headers={key: fill(value) for key, value in server.headers.items()},
        )

    def variables(self) -> dict[str, str]:
        """Return the shell's variables that set the servers up, without secrets, which may be renewed."""
        names: set[str] = set()
        for server in self.servers.values():
            words = [str(word) for word in (server.command, server.cwd, server.url, *server.args)]
            # A flag names the word after it.
            labelled = [(flag if flag.startswith("-") else "", word) for flag, word in pairwise(["", *words])]
            for label, value in [*labelled, *server.env.items(), *server.headers.items()]:
                for match in _VARIABLE.finditer(text := _as_text(value)):
                    name = match[1].partition(":-")[0].removeprefix("env:")
                    parameter = re.split(r"[?&\s]", text[: match.start()])[-1]
                    if not any(map(_names_secret, (label, parameter, name))):
                        names.add(name)
        # Each shell has a PATH of its own.
        values = {name: os.environ.get(name, "") for name in names - {"PATH"} if name.isidentifier()}
        return {name: without_credentials(value) for name, value in values.items()}

    def scripts(self) -> list[Path]:
        """Return the files of code that the servers' command lines name."""
        scripts = []
        for server in self.servers.values():
            words = [str(word) for word in (server.command or "", *server.args)]
            modules = [word for flag, word in pairwise(words) if flag == "-m"]
            for word in words + [f"{module.replace('.', '/')}.py" for module in modules]:
                path = str(self.folder / (server.cwd or ".") / word).rpartition("${workspaceFolder}/")[2]
                if path.endswith(_SCRIPT_SUFFIXES) and os.path.isfile(self.folder / path):  # noqa: PTH113
                    scripts.append(self.folder / path)
        return scripts

    def _entries(self) -> Json:
        text = read_text(Path(self.path))
        for pattern in (_COMMENT, _TRAILING_COMMA):
            text = pattern.sub(lambda match: match[1] or " " * len(match[0]), text)
        try:
            content = msgspec.json.decode(text, type=Json)
        except msgspec.DecodeError as error:
            raise SetupError(f"Cannot read {self.path}: {error}. It must be a JSON object.") from None
        entries = content.get("mcpServers", content.get("servers"))
        if not isinstance(entries, dict):
            raise SetupError(
                f'{self.path} needs the form {{"mcpServers": {{"NAME": {{"command": "..."}}}}}}.'
            )
        return entries

    def _server(self, name: str, entry: Any) -> Server:
        where = f"{self.path}: the server `{name}`"
        try:
            server = msgspec.convert(entry, Server)
        except msgspec.ValidationError as error:
            raise SetupError(f"{where} cannot be read. {error}.") from None
        if server.disabled:
            return server
        if bool(server.command) == bool(server.url):
            raise SetupError(f"{where} needs either a `command` or a `url`. Give it one.")
        if server.type not in ((None, "stdio") if server.command else (None, *_HTTP_TYPES)):
            raise SetupError(
                f"{where} has the type {server.type!r}. Use stdio for a command, or http for a URL."
            )
        if "envFile" in entry:
            raise SetupError(
                f'{where} has an `envFile`. Export its variables, and name them in `env`: "${{KEY}}".'
            )
        return server

    def _value(self, reference: str, task: Json, own: dict[str, str], escape: Callable[[str], str]) -> str:
        name, has_default, default = reference.partition(":-")
        if name.startswith("task."):
            value = task.get(name.removeprefix("task."))
            value = None if value is None else escape(_as_text(value))
            advice = "which the task lacks. Add that field"
        elif name.startswith("input:"):
            value, advice = None, "which only an editor can ask for. Write ${NAME}, and export that variable"
        else:
            value = own.get(name) or os.environ.get(name.removeprefix("env:"))
            advice = "which is not set. Export it"
        if not value and has_default:
            return default
        if value is None:
            raise SetupError(f"{self.path} uses ${{{name}}}, {advice}.")
        return value


def _names_secret(name: str) -> bool:
    return bool(SECRET_NAME.search(name.rstrip("=")) or _SECRET_HEADER.search(name))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
