"""Chooses where a Harbor task's sandbox runs, for a value of `--sandbox`."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Protocol

import psutil
from harbor.environments.factory import EnvironmentFactory
from harbor.models.environment_type import EnvironmentType

from rolltap.agentcore.sandbox import UNAVAILABLE
from rolltap.config import DriverConfig
from rolltap.errors import InfrastructureFailure, SetupError
from rolltap.rollouts.agents.base import Place
from rolltap.rollouts.harbor import control, engines
from rolltap.rollouts.harbor.agentcore import AgentCore
from rolltap.rollouts.harbor.room import Resources
from rolltap.utils.containers import ENGINES, container_engine, engine_output, from_container

# Without it, Compose waits ten seconds for each container to stop.
_OVERLAY = Path(__file__).with_name("compose.yaml")
_CAPACITY = {"docker": "{{.NCPU}} {{.MemTotal}}", "podman": "{{.Host.CPUs}} {{.Host.MemTotal}}"}
_ANSWER_SECONDS = 120


class Provider(Protocol):
    place: Place
    # All its sandboxes share these resources. This is None if each has a machine of its own.
    capacity: Resources | None

    def check(self, task: Any) -> None:
        """Raise SetupError for a task that it cannot run."""

    def settings(self, trial_name: str) -> dict[str, Any]:
        """Return the fields of Harbor's `EnvironmentConfig`."""

    async def outage(self, trial_name: str, folder: Path, *, running: bool) -> str | None:
        """Return evidence of an outage that nothing inside the trial's sandbox can produce, if there is any.

        Args:
            folder: The trial's task.
            running: Whether the trial's sandbox should still exist.
        """

    def reachable(self, url: str) -> str:
        """Return an address of this machine, as the sandbox reaches it."""

    async def remove(self, trial_name: str) -> None:
        """Remove whatever is left of a trial, which an earlier process may have begun."""

    async def aclose(self) -> None: ...


def open_provider(config: DriverConfig) -> Provider:
    name = config.sandbox or container_engine()
    if name.startswith("arn:"):
        return AgentCore(name, config.start_rate)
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
    capacity: Resources | None = None

    def __init__(self, name: str) -> None:
        self._name = name

    def check(self, task: Any) -> None:
        """Do nothing, since Harbor refuses a task that its provider cannot run."""

    async def outage(self, trial_name: str, folder: Path, *, running: bool) -> str | None:
        name = f"{trial_name}__control"
        return await control.start_error(name, folder, self.settings(name))

    def settings(self, trial_name: str) -> dict[str, Any]:
        return {"type": self._name}

    def reachable(self, url: str) -> str:
        return url

    async def remove(self, trial_name: str) -> None:
        """Do nothing, since Harbor stops a sandbox when its trial ends or is cancelled."""

    async def aclose(self) -> None:
        """There is nothing to close."""


class _Containers(_Hosted):
    place: Place = "container"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        try:
            cpus, memory = map(int, engine_output(name, "info", "--format", _CAPACITY[name]).split())
        except (subprocess.CalledProcessError, ValueError):
            # `docker` may be Podman under that name.
            cpus, memory = os.cpu_count() or 1, psutil.virtual_memory().total
        self.capacity = Resources(cpus, memory >> 20)

    def settings(self, trial_name: str) -> dict[str, Any]:
        settings = {"extra_docker_compose": [_OVERLAY]}
        if self._name != "podman":
            return settings | {"import_path": f"{engines.__name__}:Docker"}
        # With Podman, Harbor's own removal deletes any image that was built here, even one that others use.
        return settings | {"import_path": f"{engines.__name__}:Podman", "kwargs": {"keep_containers": True}}

    async def outage(self, trial_name: str, folder: Path, *, running: bool) -> str | None:
        listing = [self._name, "ps", "--all", "--quiet", "--filter", f"name={trial_name}__env"]
        try:
            containers = await asyncio.to_thread(
                subprocess.check_output, listing, stderr=subprocess.DEVNULL, timeout=_ANSWER_SECONDS
            )
        except (OSError, subprocess.SubprocessError):
            return f"`{self._name} ps` gets no answer."
        # An agent can stop its container, but cannot remove it.
        return "The container was removed." if running and not containers.strip() else None

    def reachable(self, url: str) -> str:
        return from_container(url, self._name)

    async def remove(self, trial_name: str) -> None:
        try:
            await asyncio.to_thread(self._remove, trial_name)
        except subprocess.CalledProcessError as error:
            raise InfrastructureFailure(UNAVAILABLE, error.stderr.strip()) from None

    def _remove(self, trial_name: str) -> None:
        """Remove a trial's containers, networks, volumes and images, which all have its name in theirs."""
        engine = self._name
        # The separator matters, since the name of a rollout's second try starts with that of its first.
        prefix = f"{trial_name}__"
        named = ("--quiet", "--filter", f"name={prefix}")
        if containers := engine_output(engine, "ps", "--all", *named).split():
            engine_output(engine, "kill", *containers, check=False)
            engine_output(engine, "rm", "--force", "--volumes", *containers)
        if networks := engine_output(engine, "network", "ls", *named).split():
            engine_output(engine, "network", "rm", *networks)
        if volumes := engine_output(engine, "volume", "ls", *named).split():
            engine_output(engine, "volume", "rm", *volumes)
        images = engine_output(engine, "images", "--format", "{{.Repository}}:{{.Tag}}").split()
        if built := [name for name in images if prefix in name]:
            engine_output(engine, "rmi", *built, check=False)
