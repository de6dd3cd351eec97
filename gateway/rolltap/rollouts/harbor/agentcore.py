"""Runs Harbor's tasks on AgentCore, where each trial gets a runtime session of one deployed image."""

from pathlib import Path
from typing import Any, ClassVar

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.definition import environment_content_hash, parse_dockerfile_workdir
from harbor.models.task.verifier_mode import task_has_any_separate_verifier

from rolltap.agentcore.client import open_endpoint
from rolltap.agentcore.emulator.process import SHARED_MACHINE
from rolltap.agentcore.sandbox import Sandbox, SandboxClient
from rolltap.errors import RolloutFailure, SetupError
from rolltap.rollouts.agents.base import Place
from rolltap.rollouts.harbor.room import Resources
from rolltap.utils.containers import container_engine, from_container
from rolltap.utils.http import is_loopback_url

# AgentCore ends a session after this long.
_SESSION_SECONDS = 8 * 3600
_AS_USER = 'exec runuser -u "$(id -nu "$1")" -- bash -c "$2"'


class AgentCore:
    """Provides a runtime session for each trial, under the trial's name, so a later process can stop it."""

    capacity: Resources | None = None

    def __init__(self, arn: str, start_rate: float) -> None:
        endpoint = open_endpoint(arn)
        # On loopback, it is `rolltap runtime --image`.
        self.place: Place = "container" if is_loopback_url(endpoint.url) else "elsewhere"
        self._client = SandboxClient(endpoint, start_rate=start_rate)
        self._key = str(id(self))
        # These are the first task's image and folder.
        self._first: tuple[str, Path] | None = None
        Environment.clients[self._key] = self._client

    def check(self, task: Any) -> None:
        folder, environment = task.task_dir, task.paths.environment_dir
        if (environment / "docker-compose.yaml").exists():
            raise SetupError(f"{folder} needs Compose, which AgentCore does not run. Use --sandbox docker.")
        if task_has_any_separate_verifier(task.config):
            raise SetupError(f"{folder} is verified in an image of its own. Use --sandbox docker.")
        image = task.config.environment.docker_image or environment_content_hash(environment)
        first_image, first_folder = self._first = self._first or (image, folder)
        if image != first_image:
            raise SetupError(
                f"{first_folder} and {folder} need different images, and an AgentCore runtime has one. "
                "Give the tasks one `docker_image`, and put each one's files in its environment/."
            )

    async def outage(self, trial_name: str, folder: Path, *, running: bool) -> str | None:
        try:
            await (await self._client.start()).stop()
        except (RolloutFailure, SetupError) as error:
            return f"No new sandbox starts either ({error})."
        return None

    def settings(self, trial_name: str) -> dict[str, Any]:
        return {"import_path": f"{__name__}:Environment", "kwargs": {"client": self._key, "name": trial_name}}

    def reachable(self, url: str) -> str:
        return from_container(url, container_engine()) if self.place == "container" else url

    async def remove(self, trial_name: str) -> None:
        await self._client._runtime.stop(trial_name, leftover=True)

    async def aclose(self) -> None:
        await Environment.clients.pop(self._key).aclose()


class Environment(BaseEnvironment):  # type: ignore[misc]
    # Harbor writes an environment's arguments to a file, so they can only name the client.
    clients: ClassVar[dict[str, SandboxClient]] = {}
    _sandbox: Sandbox

    def __init__(self, *arguments: Any, client: str, name: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._client = self.clients[client]
        self._name = name
        dockerfile = self.environment_dir / "Dockerfile"
        self._workdir = self.task_env_config.workdir or parse_dockerfile_workdir(dockerfile)

    @staticmethod
    def type() -> str:
        return "agentcore"

    def _validate_definition(self) -> None:
        """Do nothing, since `AgentCore.check` has checked the task."""

    async def start(self, force_build: bool) -> None:
        self._sandbox = await self._client._start_named(self._name)
        if not (await self._sandbox.run(["printenv", SHARED_MACHINE])).exit_code:
            raise SetupError(
                "This runtime's sessions share its machine's files and processes, and a Harbor task needs "
                "its own. Start it with `rolltap runtime --image IMAGE`."
            )
        if self._workdir and self.task_env_config.docker_image:
            await self._sandbox.run(["mkdir", "-p", self._workdir])
        elif self._workdir and (await self._sandbox.run(["test", "-d", self._workdir])).exit_code:
            raise SetupError(
                f"The deployed image has no {self._workdir}. Build it from {self.environment_dir}."
            )
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """Do nothing, since `AgentCore.remove` stops the session, even one that did not finish starting."""

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> Any:
        user = self._resolve_user(user)
        words = (
            ["bash", "-c", command]
            if user in (None, "root", 0)
            else ["sh", "-c", _AS_USER, "sh", str(user), command]
        )
        done = await self._sandbox.run(
            words, cwd=cwd or self._workdir, env=self._merge_env(env), timeout=timeout_sec or _SESSION_SECONDS
        )
        if done.timed_out:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        return ExecResult(stdout=done.stdout, stderr=done.stderr, return_code=done.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._sandbox.upload(source_path, target_path)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._sandbox.download(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._sandbox.upload(source_dir, target_dir)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._sandbox.download(source_dir, target_dir)
