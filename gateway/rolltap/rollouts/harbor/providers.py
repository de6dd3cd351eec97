"""Chooses where a Harbor task's sandbox runs, for a value of `--sandbox`."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from harbor.environments.factory import EnvironmentFactory
from harbor.environments.podman import PodmanEnvironment
from harbor.models.environment_type import EnvironmentType

from rolltap.config import DriverConfig
from rolltap.errors import InfrastructureFailure, SetupError
from rolltap.rollouts.agents.base import Place
from rolltap.rollouts.harbor.agentcore import AgentCore
from rolltap.utils.containers import ENGINES, container_engine, engine_output, from_container

# Without it, Compose waits ten seconds for each container to stop.
_OVERLAY = Path(__file__).with_name("compose.yaml")


class Provider(Protocol):
    place: Place

    def settings(self, trial_name: str) -> dict[str, Any]:
        """The fields of Harbor's `EnvironmentConfig`."""

    def reachable(self, url: str) -> str:
        """An address of this machine, as the sandbox reaches it."""

    async def remove(self, trial_name: str) -> None:
        """Remove whatever is left of a trial, which an earlier process may have begun."""

    async def aclose(self) -> None: ...


def open_provider(config: DriverConfig, folders: Sequence[Path]) -> Provider:
    name = config.sandbox or container_engine()
    if name.startswith("arn:"):
        return AgentCore(name, folders, config.start_rate)
    known = [kind.value for kind in EnvironmentType]
    if name not in known:
        raise SetupError(
            f"Each Harbor task needs a machine of its own, which --sandbox {name} does not give. "
            f"Choose an AgentCore ARN, or one of: {', '.join(known)}."
        )
    if name == "podman":
        # The extra installs podman-compose here, and the environment may not be activated.
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    try:
        EnvironmentFactory.run_preflight(EnvironmentType(name))
    except (SystemExit, ImportError, ValueError) as error:
        raise SetupError(f"--sandbox {name} cannot be used: {' '.join(str(error).split())}") from None
    return _Containers(name) if name in ENGINES else _Hosted(name)


class _Hosted:
    place: Place = "elsewhere"

    def __init__(self, name: str) -> None:
        self._name = name

    def settings(self, trial_name: str) -> dict[str, Any]:
        return {"type": self._name}

    def reachable(self, url: str) -> str:
        return url

    async def remove(self, trial_name: str) -> None:
        """Harbor stops it when its trial ends or is cancelled."""

    async def aclose(self) -> None:
        """There is nothing to close."""


class Podman(PodmanEnvironment):  # type: ignore[misc]
    async def _run_docker_compose_command(self, command: list[str], *arguments: Any, **options: Any) -> Any:
        # podman-compose gives each command a terminal, which ends the lines of its output with CRLF.
        if command[0] == "exec" and command[1] not in ("-T", "--no-TTY"):
            command = ["exec", "-T", *command[1:]]
        return await super()._run_docker_compose_command(command, *arguments, **options)


class _Containers(_Hosted):
    place: Place = "container"

    def settings(self, trial_name: str) -> dict[str, Any]:
        settings = {"extra_docker_compose": [_OVERLAY]}
        if self._name != "podman":
            return settings | {"type": self._name}
        # With Podman, Harbor's own removal deletes any image that was built here, even one that others use.
        return settings | {"import_path": f"{__name__}:Podman", "kwargs": {"keep_containers": True}}

    def reachable(self, url: str) -> str:
        return from_container(url, self._name)

    async def remove(self, trial_name: str) -> None:
        try:
            await asyncio.to_thread(self._remove, trial_name)
        except subprocess.CalledProcessError as error:
            raise InfrastructureFailure("sandbox_unavailable", error.stderr.strip()) from None

    def _remove(self, trial_name: str) -> None:
        """Compose names all that it makes for its project, which Harbor names for the trial."""
        engine = self._name
        named = ("--quiet", "--filter", f"name={trial_name}")
        if containers := engine_output(engine, "ps", "--all", *named).split():
            engine_output(engine, "kill", *containers, check=False)
            engine_output(engine, "rm", "--force", "--volumes", *containers)
        if networks := engine_output(engine, "network", "ls", *named).split():
            engine_output(engine, "network", "rm", *networks)
        if volumes := engine_output(engine, "volume", "ls", *named).split():
            engine_output(engine, "volume", "rm", *volumes)
        images = engine_output(engine, "images", "--format", "{{.Repository}}:{{.Tag}}").split()
        if built := [name for name in images if trial_name in name]:
            engine_output(engine, "rmi", *built, check=False)
