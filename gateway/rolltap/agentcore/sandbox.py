"""`rolltap.SandboxClient`: commands in isolated runtime sessions."""

import asyncio
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Self

import msgspec

from rolltap.agentcore import agent_source, transfers
from rolltap.agentcore.client import RuntimeClient, envelope, is_envelope_reply, open_endpoint
from rolltap.agentcore.endpoints import Endpoint
from rolltap.agentcore.rate_limits import Rates
from rolltap.errors import AgentFailure, InfrastructureFailure, InvalidRequest, SetupError
from rolltap.utils.json import Json

# Invoking a session that has ended starts an empty one. This invocation's record tells the two apart.
_START_MARKER = "rolltap-started"
NOT_STARTED = "command_not_started"
_START_SECONDS = 900
_REPORT_SECONDS = 120

# The driver sets it for each rollout. It is given each outage, and None when a command works again.
on_outage: ContextVar[Callable[[InfrastructureFailure | None], None]] = ContextVar(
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


class Sandbox:
    def __init__(self, runtime: RuntimeClient, session_id: str) -> None:
        self.session_id = session_id
        self._runtime = runtime
        self._stopped = False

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
            cwd: Where it runs. By default, a folder that lasts as long as the sandbox.
            env: Variables to add to the sandbox's own.
            files: Names and texts, written under `cwd` first.
            timeout: Seconds after which it is killed, and the result has `timed_out` set.
        """
        check_command(command)
        self._require_running()
        fields = {"command": list(command), "cwd": cwd, "env": dict(env or {}), "files": dict(files or {})}
        payload = {name: value for name, value in fields.items() if value} | {"timeout": timeout}
        with noting_outages():
            try:
                async with asyncio.timeout(timeout + _REPORT_SECONDS):
                    await _require_alive(self._runtime, self.session_id)
                    result = await _invoke(self._runtime, self.session_id, uuid.uuid4().hex, payload)
            except TimeoutError:
                raise InfrastructureFailure(
                    "sandbox_unresponsive", "The sandbox stopped answering."
                ) from None
        on_outage.get()(None)
        return msgspec.convert(result, CommandResult)

    async def upload(self, source: str | Path, target: str) -> None:
        """Copy a file, or a folder's contents, to `target` in the sandbox. Folders need `tar` there."""
        await transfers.upload(self._transfer, self._shell, Path(source), target)

    async def download(self, source: str, target: str | Path) -> None:
        """Copy a file, or a folder's contents, from the sandbox to `target`."""
        await transfers.download(self._transfer, self._shell, source, Path(target))

    async def stop(self) -> None:
        self._stopped = True
        with noting_outages():
            await asyncio.shield(self._release())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.stop()

    def _require_running(self) -> None:
        if self._stopped:
            raise InvalidRequest(f"The sandbox {self.session_id} has been stopped. Start another.")

    async def _transfer(self, request: Json) -> Json:
        self._require_running()
        with noting_outages():
            reply: Json = await self._runtime.call(self.session_id, {"transfer": request})
            # Afterwards, since a session that has ended would have been replaced by an empty one.
            await _require_alive(self._runtime, self.session_id)
        if "error" in reply:
            raise InvalidRequest(f"The sandbox says: {reply['error']}")
        return reply

    async def _shell(self, script: str, *arguments: str) -> None:
        done = await self.run(["sh", "-c", script, "sh", *arguments])
        if done.exit_code:
            raise InvalidRequest(f"The sandbox could not copy the folder: {done.stderr.strip()[-500:]}")

    async def _release(self) -> None:
        if not self._runtime.endpoint.has_sessions:
            await self._runtime.call(self.session_id, {"action": "stop"})
        await self._runtime.stop(self.session_id, leftover=True)


class SandboxClient:
    """Starts sandboxes, each in a runtime session of its own.

    Args:
        target: The ARN or URL of a runtime that serves `python -m rolltap_agent.sandbox`, or `local` for
            processes on this machine, which are not isolated, and end when the client is closed.
        start_rate: Sessions started per second, counting this process's agents in the same region.
    """

    def __init__(self, target: str | Endpoint, *, start_rate: float = Rates.start) -> None:
        self._is_local = target == "local"
        self._target = target if isinstance(target, str) else target.url
        self._rates = Rates(start_rate, poll_interval=1)
        self._stack = AsyncExitStack()
        self._opening = asyncio.Lock()
        self._client: RuntimeClient | None = None
        if not self._is_local:
            self._client = RuntimeClient(
                open_endpoint(target) if isinstance(target, str) else target, self._rates
            )

    async def start(self) -> Sandbox:
        with noting_outages():
            return await self._start(await self._runtime(), str(uuid.uuid4()))

    async def attach(self, session_id: str) -> Sandbox:
        """A sandbox that this or another process has started."""
        with noting_outages():
            runtime = await self._runtime()
            await _require_alive(runtime, session_id)
        return Sandbox(runtime, session_id)

    async def _runtime(self) -> RuntimeClient:
        async with self._opening:
            self._client = self._client or RuntimeClient(await _local_endpoint(self._stack), self._rates)
        return self._client

    async def _start(self, runtime: RuntimeClient, session_id: str) -> Sandbox:
        started = False
        try:
            async with asyncio.timeout(_START_SECONDS):
                if await runtime.start(session_id, {"action": "start"}) != {"status": "ok"}:
                    raise SetupError(
                        f"{self._target} is not a sandbox. Deploy `rolltap_agent.sandbox` there."
                    )
                await _invoke(runtime, session_id, _START_MARKER, {"command": ["true"]})
            started = True
        except TimeoutError:
            raise InfrastructureFailure("never_started", "The sandbox did not start.") from None
        finally:
            if not started:
                await runtime.stop(session_id)
        return Sandbox(runtime, session_id)

    async def aclose(self) -> None:
        """Close the connections. Sandboxes run on until they are stopped."""
        if self._client:
            await self._client.aclose()
        await self._stack.aclose()

    async def __aenter__(self) -> Self:
        await self._runtime()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


async def _local_endpoint(stack: AsyncExitStack) -> Endpoint:
    from rolltap.agentcore.emulator.serve import local_runtime

    # Generated code has no use for this shell's secrets.
    env = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
    url, arn = await stack.enter_async_context(
        local_runtime(agent_source() / "rolltap_agent/sandbox.py", env=env)
    )
    from rolltap.agentcore.aws import AgentCoreEndpoint

    return AgentCoreEndpoint(arn, stand_in=url)


@contextmanager
def noting_outages() -> Iterator[None]:
    """An agent may take the error for a tool's, and its rollout must still not be scored."""
    try:
        yield
    except (InfrastructureFailure, SetupError) as error:
        # A command that does not exist is the policy's mistake.
        if error.code != NOT_STARTED:
            on_outage.get()(InfrastructureFailure("sandbox_unavailable", str(error)))
        raise


async def _require_alive(runtime: RuntimeClient, session_id: str) -> None:
    """AgentCore answers for a session that has ended with a new, empty machine."""
    reply = await runtime.call(session_id, envelope("get", _START_MARKER))
    if not is_envelope_reply(reply, _START_MARKER) or reply["status"] != "completed":
        await runtime.stop(session_id)
        raise InfrastructureFailure("session_lost", f"The sandbox {session_id} has ended. Start another.")


async def _invoke(runtime: RuntimeClient, session_id: str, invocation_id: str, payload: Json) -> object:
    reply = await runtime.call(session_id, payload | envelope("start", invocation_id))
    try:
        return await runtime.result(session_id, invocation_id, reply)
    except AgentFailure as error:
        raise InfrastructureFailure(NOT_STARTED, f"The command did not start: {error}") from None
