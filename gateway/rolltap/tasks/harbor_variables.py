"""Finds the variables of this machine that a Harbor task would take into its containers."""

import os
import re
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import yaml

from rolltap.errors import SetupError
from rolltap.utils.text import read_text

# To Compose, `$$` is a plain dollar sign.
_INTERPOLATION = re.compile(r"\$\$|\$\{?([A-Za-z_]\w*)")


class _ComposeLoader(yaml.SafeLoader):  # type: ignore[misc]
    """This loader reads past Compose's own tags, such as `!override`."""

    def untagged(self, _suffix: str, node: yaml.Node) -> object:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        return self.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


_ComposeLoader.add_multi_constructor("!", _ComposeLoader.untagged)


def check_variables(task: Any, allowed: Collection[str]) -> None:
    """Refuse a task that names a variable which is set here and not allowed, or which it needs and lacks."""
    templates = list(_templates(task.config))
    try:
        names = {name for name, _ in templates} | set(_compose_names(task))
    except (OSError, ValueError, yaml.YAMLError) as error:
        reason = " ".join(str(error).split())
        raise SetupError(f"Cannot tell which variables {task.task_dir} takes: {reason}") from None
    # Podman takes `AWS_*` for every variable that starts so.
    taken = {variable for variable in os.environ if any(fnmatchcase(variable, name) for name in names)}
    taken |= names & os.environ.keys()
    if refused := sorted(taken.difference(allowed)):
        flags = " ".join(f"--agent-env {name}" for name in refused)
        raise SetupError(
            f"{task.task_dir} takes {', '.join(refused)} from this shell, and the model may see what it "
            f"takes. Allow that with {flags}, or unset it."
        )
    if missing := sorted({name for name, default in templates if default is None} - os.environ.keys()):
        raise SetupError(
            f"{task.task_dir} needs {', '.join(missing)}. Set each, and allow it with --agent-env."
        )


def header_templates(config: Any) -> Iterator[tuple[str, str | None]]:
    """Yield the name and the default of each variable in the headers of a task's MCP servers."""
    from harbor.utils.env import embedded_env_var_templates

    for server in config.environment.mcp_servers:
        for value in server.headers.values():
            yield from embedded_env_var_templates(value)


def _verifiers(config: Any) -> list[Any]:
    return [config.verifier, *(step.verifier for step in config.steps or [])]


def environments_of(config: Any) -> list[Any]:
    """Return the settings of a task's sandbox, and of any separate sandboxes for its tests."""
    return [config.environment, *filter(None, (verifier.environment for verifier in _verifiers(config)))]


def _templates(config: Any) -> Iterator[tuple[str, str | None]]:
    """Yield the name and the default of each variable that Harbor itself fills in."""
    from harbor.utils.env import get_required_host_vars

    for section in (config.solution, *_verifiers(config), *environments_of(config)):
        yield from get_required_host_vars(section.env)
    yield from header_templates(config)


def _compose_names(task: Any) -> Iterator[str]:
    # Harbor writes these settings to a Compose file as they are.
    for environment in environments_of(task.config):
        yield from _interpolated(environment.env)
    step_tests = [task.paths.step_tests_dir(step.name) for step in task.config.steps or []]
    for folder in (task.paths.environment_dir, task.paths.tests_dir, *step_tests):
        if (path := folder / "docker-compose.yaml").is_file():
            yield from _ComposeProject(folder).names_in(path)
        # A repository's own `.env` counts only where Compose or the task's settings can refer to it.
        if path.is_file() or any("$" in str(section.env) for section in environments_of(task.config)):
            yield from _env_file_names(folder / ".env")


class _ComposeProject:
    """A project is a Compose file, and the files that it refers to."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[Path] = set()

    def names_in(self, path: Path) -> Iterator[str]:
        if path in self._seen:
            return
        self._seen.add(path)
        document = _mapping(yaml.load(read_text(path), _ComposeLoader))
        yield from _interpolated(document)
        yield from _env_file_names(path.with_name(".env"))
        for section in ("secrets", "configs"):
            for source in _mapping(document.get(section)).values():
                yield from _passed_through(_mapping(source).get("environment"))
        services = [_mapping(service) for service in _mapping(document.get("services")).values()]
        for service in services:
            yield from _passed_through(service.get("environment"))
            yield from _passed_through(_mapping(service.get("build")).get("args"))
        includes = _listed(document.get("include"))
        for user in (*services, *map(_mapping, includes)):
            for env_file in self._files(user.get("env_file"), path):
                yield from _env_file_names(env_file)
        bases = [_mapping(service.get("extends")).get("file") for service in services]
        for reference in filter(None, (*includes, *bases)):
            files = self._files(reference, path)
            if not files:
                raise ValueError(f"{path.name} refers to {reference}, which is no file here.")
            for file in files:
                yield from self.names_in(file)

    def _files(self, references: object, referrer: Path) -> list[Path]:
        """Return the files that may be meant, since Compose's versions differ on where a path starts."""
        files = []
        for reference in _listed(references):
            if isinstance(reference, dict):
                files += self._files(reference.get("path"), referrer)
                continue
            name = _literal(str(reference).replace("${CONTEXT_DIR}", str(self._folder)))
            files += [(folder / name).resolve() for folder in (referrer.parent, self._folder)]
        return [file for file in files if file.is_file()]


def _env_file_names(path: Path) -> Iterator[str]:
    if path.is_file():
        lines = [line.strip() for line in read_text(path).splitlines()]
        settings = [line.removeprefix("export ").strip() for line in lines if not line.startswith("#")]
        yield from _interpolated(settings)
        yield from (setting.split()[0] for setting in settings if setting and "=" not in setting)


def _interpolated(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from filter(None, _INTERPOLATION.findall(value))
    elif isinstance(value, dict | list):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _interpolated(part)


def _passed_through(settings: object) -> Iterator[str]:
    """Yield the names that are given no value, which Compose takes from the shell."""
    if isinstance(settings, dict):
        yield from (_literal(str(name)) for name, value in settings.items() if value is None)
        return
    for setting in _listed(settings):
        name, equals, _ = str(setting).partition("=")
        _literal(name)
        if not equals:
            yield name.strip()


def _literal(name: str) -> str:
    if "$" in name:
        raise ValueError(f"it names a variable or a file as {name}. Write the name out.")
    return name


def _mapping(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
