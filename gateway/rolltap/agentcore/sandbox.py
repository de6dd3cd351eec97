"""`rolltap.SandboxClient` runs commands in isolated sandboxes, and assigns blame when one is lost."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Self

import msgspec

from rolltap.agentcore import transfers
from rolltap.agentcore.client import RuntimeClient, is_remote, open_endpoint
from rolltap.agentcore.endpoints import Endpoint
from rolltap.agentcore.pipe_providers import DEFAULT_IMAGE, ContainerProvider, LocalProvider
from rolltap.agentcore.rate_limits import Rates
from rolltap.agentcore.sandbox_sessions import NOT_STARTED as NOT_STARTED
from rolltap.agentcore.sandbox_sessions import Provider, RuntimeProvider, RuntimeSession, Session, not_started
from rolltap.errors import AgentFailure, InfrastructureFailure, InvalidRequest, RolloutFailure, SetupError
from rolltap.utils.containers import ENGINES
from rolltap.utils.json import Json
from rolltap.utils.retry import retry

logger = logging.getLogger("rolltap")

BROKEN = "sandbox_broken"
UNAVAILABLE = "sandbox_unavailable"
_REPORT_SECONDS = 120
# A provider would refuse a much larger request, which would look like an outage.
_MAX_COMMAND_BYTES = 64 << 20
# These are the waits, in seconds, for a shared server to be restarted.
_RESTART_DELAYS = (2.0, 4.0, 8.0)
# No command can cause these faults.
_PROVIDER_FAULTS = ("throttled", "credentials_unavailable")

# The driver sets this callback for each rollout. It gets each outage or broken sandbox, and None when a
# command works again.
on_outage: ContextVar[Callable[[RolloutFailure | None], None]] = ContextVar(
    "rolltap_on_outage", default=lambda outage: None
)


class CommandResult(msgspec.Struct, frozen=True):
    exit_code: int
    stdout: str
    stderr: str
    timed_out: bool
    stdout_truncated: bool = False
    stderr_truncated: bool = False


def check_command(command: Sequence[str]) -> None:
    if isinstance(command, str) or not command:
        raise InvalidRequest('A command is a list of words, such as ["sh", "-c", "ls | wc -l"].')


def _check_sendable(payload: Json) -> None:
    try:
        size = len(msgspec.json.encode(payload))
    except UnicodeEncodeError as error:
        raise not_started(error) from None
    if size > _MAX_COMMAND_BYTES:
        raise not_started(f"with its files, it is longer than {_MAX_COMMAND_BYTES:,} bytes.")


class Sandbox:
    def __init__(self, session: Session, client: "SandboxClient") -> None:
        self.session_id = session.id
        self._session = session
        self._client = client
        self._stopped = False
        self._has_run = False
        self._has_neighbours = False
        self._broken: AgentFailure | None = None

    async def run(
        self,
        command: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
        timeout: float = 600,  # noqa: ASYNC109 - it is the command's, and enforced in the sandbox.
    ) -> CommandResult:
        """Run a command, and return its exit code and output.

        Args:
            command: The program and its arguments. No shell reads them.
            cwd: The working directory. By default, a folder that lasts as long as the sandbox.
            env: Variables to add to the sandbox's own.
            files: The texts of files to write under `cwd` first, by name.
            timeout: The seconds after which the command is killed, and the result has `timed_out` set.
        """
        check_command(command)
        self._require_running()
        fields = {"command": list(command), "cwd": cwd, "env": dict(env or {}), "files": dict(files or {})}
        payload = {name: value for name, value in fields.items() if value} | {"timeout": timeout}
        _check_sendable(payload)
        async with self._assigning_blame(timeout):
            await self._session.require_alive()
            self._has_run = True
            result = msgspec.convert(await self._session.run(payload), CommandResult)
        on_outage.get()(None)
        return result

    async def upload(self, source: str | Path, target: str) -> None:
        """Copy a file, or a folder's contents, to `target` in the sandbox. Folders need `tar` there."""
        await transfers.upload(self._transfer, self._shell, Path(source), target)

    async def download(self, source: str, target: str | Path) -> None:
        """Copy a file, or a folder's contents, from the sandbox to `target`."""
        await transfers.download(self._transfer, self._shell, source, Path(target))

    async def stop(self) -> None:
        """End the sandbox. If that fails, the results of its commands still stand."""
        self._stopped = True
        self._client._sharing.discard(self)
        try:
            await asyncio.shield(self._session.stop())
        except (RolloutFailure, SetupError) as error:
            logger.warning("Cannot stop the sandbox %s: %s", self.session_id, error)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    def _require_running(self) -> None:
        if self._stopped:
            raise InvalidRequest(f"The sandbox {self.session_id} has been stopped. Start another.")

    async def _transfer(self, request: Json) -> Json:
        self._require_running()
        async with self._assigning_blame(_REPORT_SECONDS):
            reply = await self._session.transfer(request)
        if "error" in reply:
            raise InvalidRequest(f"The sandbox says: {reply['error']}")
        return reply

    async def _shell(self, script: str, *arguments: str) -> None:
        result = await self.run(["sh", "-c", script, "sh", *arguments])
        if result.exit_code:
            raise InvalidRequest(f"The sandbox could not copy the folder: {result.stderr.strip()[-500:]}")

    @asynccontextmanager
    async def _assigning_blame(self, seconds: float) -> AsyncIterator[None]:
        """Limit the time of a request, and report a lost sandbox as its commands' fault or as an outage."""
        if self._broken is None:
            with noting_outages():
                try:
                    async with asyncio.timeout(seconds + _REPORT_SECONDS):
                        yield
                    return
                except TimeoutError:
                    loss = InfrastructureFailure("sandbox_unresponsive", "The sandbox stopped answering.")
                except msgspec.ValidationError as error:
                    loss = InfrastructureFailure("protocol_error", f"The sandbox's reply is wrong: {error}")
                except RolloutFailure as error:
                    if error.code == NOT_STARTED:
                        raise
                    loss = InfrastructureFailure(error.code, str(error))
                self._require_running()
                is_suspect = self._has_run and not self._has_neighbours and loss.code not in _PROVIDER_FAULTS
                if not (is_suspect and await self._client._starts_another()):
                    raise loss
            self._broken = AgentFailure(BROKEN, f"A command broke its sandbox, as a fresh one works. {loss}")
        on_outage.get()(self._broken)
        raise self._broken


class SandboxClient:
    """Starts sandboxes.

    Args:
        target: `docker` or `podman` for containers on this machine, with `:IMAGE` for another image than
            python:3.12-slim. The ARN or URL of a runtime that serves `python -m rolltap_agent.sandbox`.
            Or `local`, for processes on this machine, which are not isolated.
        start_rate: Runtime sessions started per second, counting this process's agents in the same region.
    """

    def __init__(self, target: str | Endpoint, *, start_rate: float = Rates.start) -> None:
        self._provider = _provider(target, Rates(start_rate, poll_interval=1))
        # The open sandboxes of a shared server.
        self._sharing: set[Sandbox] = set()

    async def start(self) -> Sandbox:
        with noting_outages():
            return self._sandbox(await self._provider.start())

    async def attach(self, session_id: str) -> Sandbox:
        """Return a sandbox that this or another process has started."""
        with noting_outages():
            return self._sandbox(await self._provider.attach(session_id))

    async def aclose(self) -> None:
        """End the sandboxes that this client started on this machine. Those of a runtime keep running."""
        await self._provider.aclose()

    async def __aenter__(self) -> Self:
        await self._provider.check()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @property
    def _runtime(self) -> RuntimeClient:
        assert isinstance(self._provider, RuntimeProvider)
        return self._provider.runtime

    async def _start_named(self, session_id: str) -> Sandbox:
        session = RuntimeSession(self._runtime, session_id)
        await session.start()
        return self._sandbox(session)

    def _sandbox(self, session: Session) -> Sandbox:
        sandbox = Sandbox(session, self)
        if self._provider.is_shared:
            self._sharing.add(sandbox)
            for neighbour in self._sharing:
                neighbour._has_neighbours |= len(self._sharing) > 1
        return sandbox

    async def _starts_another(self) -> bool:
        delays = _RESTART_DELAYS if self._provider.is_shared else ()
        try:
            session = await retry(self._provider.start, InfrastructureFailure, delays)
        except (InfrastructureFailure, SetupError):
            return False
        await Sandbox(session, self).stop()
        return True


def _provider(target: str | Endpoint, rates: Rates) -> Provider:
    if not isinstance(target, str):
        return RuntimeProvider(RuntimeClient(target, rates))
    engine, _, image = target.partition(":")
    if engine in ENGINES:
        return ContainerProvider(engine, image or DEFAULT_IMAGE)
    if target == "local":
        return LocalProvider()
    if not is_remote(target):
        raise SetupError(f"{target!r} is no sandbox. Give docker, podman, a runtime's ARN, a URL, or local.")
    return RuntimeProvider(RuntimeClient(open_endpoint(target), rates))


@contextmanager
def noting_outages() -> Iterator[None]:
    """Report outages to the driver, so that the rollout is not scored even if the agent catches them."""
    try:
        yield
    except (InfrastructureFailure, SetupError) as error:
        # A command that does not exist is the policy's mistake.
        if error.code != NOT_STARTED:
            on_outage.get()(InfrastructureFailure(UNAVAILABLE, str(error)))
        raise
