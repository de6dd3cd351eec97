"""Offers the tools of MCP servers that start afresh for each rollout, and decides who broke one."""

import asyncio
import hashlib
import logging
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from mcp import Client, MCPError, types

from rolltap.errors import AgentFailure, InfrastructureFailure, RolloutFailure, SetupError
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.agents.children import kill_marked
from rolltap.rollouts.agents.environment import (
    TOOL_BROKEN,
    TOOLS_UNAVAILABLE,
    Environment,
    EnvironmentSource,
    Step,
    tool_schema,
)
from rolltap.rollouts.agents.precedent import Precedent
from rolltap.rollouts.agents.tools.mcp_config import McpConfig
from rolltap.rollouts.agents.tools.mcp_connection import START_SECONDS, Connection, Lost, Refused, every_page
from rolltap.rollouts.agents.tools.signatures import simplified
from rolltap.tasks.task import Task
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

T = TypeVar("T")
Request = Callable[[Client], Awaitable[Any]]
# For each server, a task and a call that worked for it.
Precedents = dict[str, Precedent[tuple[Json, Request]]]

MAX_RESOURCES = 100
# A server at a URL is given this long to come back.
RESTART_SECONDS = 30.0
_MARK_VARIABLE = "ROLLTAP_MCP_ROLLOUT"


class McpServers(EnvironmentSource):
    def __init__(self, path: str) -> None:
        self._config = McpConfig(path)
        # Servers that all start at once would each take too long.
        self._starts = asyncio.Semaphore(2 * (os.cpu_count() or 1))
        # Calls are replayed for one rollout at a time, so that one's crash is not laid on another.
        self._replaying = asyncio.Lock()
        self._precedents: Precedents = {name: Precedent() for name in self._config.servers}
        self._closing: set[asyncio.Task[None]] = set()

    async def prepare(self, tasks: Sequence[Task]) -> Sequence[str]:
        self._config.warn_of_unknown_fields()
        # The library logs a traceback for each fault that it also reports to its caller.
        logging.getLogger("mcp").setLevel(logging.CRITICAL)
        for task in tasks:
            for name in self._config.servers:
                try:
                    self._config.expanded(name, task.fields, ".")
                except SetupError as error:
                    raise SetupError(
                        f"{task.origin}: {error}" if "${task." in str(error) else str(error)
                    ) from None
        try:
            async with self._started(secrets.token_hex(), tasks[0].fields) as servers:
                for name, connection in servers.connections.items():
                    if not connection.tools:
                        raise SetupError(
                            f"{self._config.path}: the server `{name}` has no tools. Leave it out."
                        )
                    await self._check_state(name, connection)
                return [tool.name for connection in servers.connections.values() for tool in connection.tools]
        except InfrastructureFailure as failure:
            raise SetupError(
                f"{failure} Check that it runs by itself, as {self._config.path} has it."
            ) from None

    @asynccontextmanager
    async def open(self, job: Job) -> AsyncIterator[Environment]:
        with ExitStack() as stack:
            for precedent in self._precedents.values():
                stack.enter_context(precedent.expecting(job.id))
            async with self._started(job.id, job.payload) as servers:
                yield _McpEnvironment(job, servers, self._replaying, self._precedents)

    async def clean_up(self, job_id: str) -> None:
        await _Servers(self._config, job_id, {}, self._starts).aclose()

    async def aclose(self) -> None:
        if self._closing:
            await asyncio.wait(self._closing)

    @asynccontextmanager
    async def _started(self, job_id: str, task: Json) -> AsyncIterator["_Servers"]:
        servers = _Servers(self._config, job_id, task, self._starts)
        try:
            for name in self._config.servers:
                await servers.start(name)
            yield servers
        finally:
            # A second cancellation must not leave a process behind.
            self._closing.add(closing := asyncio.create_task(servers.aclose()))
            closing.add_done_callback(self._closing.discard)
            await asyncio.shield(closing)

    async def _check_state(self, name: str, connection: Connection) -> None:
        try:
            resources = await connection.request(_resources, START_SECONDS)
        except (Lost, Refused) as error:
            raise SetupError(f"The MCP server `{name}` cannot list its resources. {error}") from None
        if len(resources) > MAX_RESOURCES:
            logger.warning("Evaluators get only the first %d resources of `%s`.", MAX_RESOURCES, name)


class _Servers:
    """One rollout's servers, with the folder and the processes that they leave."""

    def __init__(self, config: McpConfig, job_id: str, task: Json, starts: asyncio.Semaphore) -> None:
        self.config = config
        self.connections: dict[str, Connection] = {}
        self._task = task
        self._starts = starts
        # A session's ID may be its key, so the servers get only a digest.
        self._mark = hashlib.sha256(f"{job_id} {config.path}".encode()).hexdigest()[:24]
        self._folder = Path(tempfile.gettempdir(), f"rolltap-{self._mark}")

    async def start(self, name: str) -> Connection:
        """Start a server, in place of the one that has this name. Raises InfrastructureFailure."""
        if earlier := self.connections.get(name):
            await earlier.aclose()
        try:
            async with self._starts:
                self._folder.mkdir(0o700, exist_ok=True)
                server = self.config.expanded(name, self._task, str(self._folder))
                variables = {_MARK_VARIABLE: self._mark, "TMPDIR": str(self._folder)}
                connection = self.connections[name] = Connection(
                    server, variables, self.config.without_secrets
                )
                await connection.wait_until_ready()
        except (Lost, OSError) as error:
            raise InfrastructureFailure(
                TOOLS_UNAVAILABLE, f"The MCP server `{name}` did not start. {error}"
            ) from None
        return connection

    def for_task(self, task: Json) -> "_Servers":
        return _Servers(self.config, secrets.token_hex(), task, self._starts)

    async def aclose(self) -> None:
        await asyncio.gather(*(connection.aclose() for connection in self.connections.values()))
        if any(server.command for server in self.config.servers.values()):
            await asyncio.to_thread(kill_marked, _MARK_VARIABLE, self._mark)
        await asyncio.to_thread(_remove, self._folder)


class _McpEnvironment(Environment):
    def __init__(self, job: Job, servers: _Servers, replaying: asyncio.Lock, precedents: Precedents) -> None:
        self._precedents = precedents
        self._job = job
        self._servers = servers
        self._replaying = replaying
        listed = [
            (name, tool) for name, connection in servers.connections.items() for tool in connection.tools
        ]
        self._owners = {tool.name: name for name, tool in listed}
        self.tools = [
            tool_schema(tool.name, tool.description or "", {"properties": {}} | simplified(tool.input_schema))
            for _, tool in listed
        ]
        self._requests: dict[str, list[Request]] = {name: [] for name in servers.connections}

    async def call(self, name: str, arguments: Json) -> Step:
        def request(client: Client) -> Awaitable[types.CallToolResult]:
            return client.call_tool(name, arguments)

        try:
            result = await self._request(self._owners[name], request)
        except Refused as error:
            return Step(f"Error: {error}")
        text = "\n".join(map(_text_of, result.content))
        if not result.content and result.structured_content is not None:
            text = msgspec.json.encode(result.structured_content).decode()
        if result.is_error:
            text = self._servers.config.without_secrets(text)
            return Step(text if text.startswith("Error") else f"Error: {text}")
        if (precedent := self._precedents[self._owners[name]]).call is None:
            precedent.call = self._job.payload, request
        return Step(text)

    async def finish(self) -> Json:
        state = {}
        for name in self._servers.connections:
            try:
                state[name] = await self._request(name, _state)
            except Refused as error:
                # It could list them before the run.
                raise AgentFailure(
                    TOOL_BROKEN, f"The MCP server `{name}` cannot list its resources. {error}"
                ) from None
        return {"state": state}

    async def _request(self, name: str, request: Callable[[Client], Awaitable[T]]) -> T:
        self._requests[name].append(request)
        try:
            # The deadline would blame the policy for a server that hangs for everyone.
            with self._job.uncut():
                return await self._servers.connections[name].request(request, self._job.timeout)
        except Lost as lost:
            with self._job.off_the_clock():
                raise await self._blame(name, lost) from None

    async def _blame(self, name: str, lost: Lost) -> RolloutFailure:
        """Return the policy's failure, unless there is evidence of an outage."""
        message = f"The MCP server `{name}` was lost. {lost}"
        is_policys = not lost.is_outage
        try:
            if is_policys and self._servers.config.servers[name].url:
                control = await self._control(name)
                async with self._replaying:
                    is_policys = await self._breaks_again(name) and await self._still_works(name, *control)
            elif is_policys:
                await self._starts_afresh(name)
        except InfrastructureFailure as failure:
            return InfrastructureFailure(TOOLS_UNAVAILABLE, f"{message} {failure}")
        return (
            AgentFailure(TOOL_BROKEN, message)
            if is_policys
            else InfrastructureFailure(TOOLS_UNAVAILABLE, message)
        )

    async def _control(self, name: str) -> tuple[Json, Request]:
        """Return a task and a call that have worked. Raises InfrastructureFailure if none has."""
        if control := await self._precedents[name].wait(self._job.id):
            return control
        raise InfrastructureFailure(TOOLS_UNAVAILABLE, "No call to it has worked in this run.")

    async def _still_works(self, name: str, task: Json, request: Request) -> bool:
        async with aclosing(self._servers.for_task(task)) as servers:
            try:
                with suppress(Refused):
                    await (await servers.start(name)).request(request, self._job.timeout)
            except Lost:
                return False
        return True

    async def _starts_afresh(self, name: str) -> None:
        # The policy may have left a process or a file that would stop the next server.
        await self._servers.aclose()
        await self._servers.start(name)

    async def _breaks_again(self, name: str) -> bool:
        """Say whether this rollout's calls break a shared server, which otherwise works."""
        connection = await self._reconnected(name)
        try:
            for request in self._requests[name]:
                with suppress(Refused):
                    await connection.request(request, self._job.timeout)
        except Lost as lost:
            await self._reconnected(name)
            return not lost.is_outage
        return False

    async def _reconnected(self, name: str) -> Connection:
        deadline = time.monotonic() + RESTART_SECONDS
        while time.monotonic() < deadline:
            with suppress(InfrastructureFailure):
                return await self._servers.start(name)
            await asyncio.sleep(1)
        return await self._servers.start(name)


async def _resources(client: Client) -> list[types.Resource]:
    return (
        await every_page(client.list_resources, "resources") if client.server_capabilities.resources else []
    )


async def _state(client: Client) -> Json:
    """Return a server's resources by their URIs. One that it cannot read is None."""
    state: Json = {}
    for resource in (await _resources(client))[:MAX_RESOURCES]:
        try:
            values = list(map(_value_of, (await client.read_resource(str(resource.uri))).contents))
            state[str(resource.uri)] = values[0] if len(values) == 1 else values
        except MCPError:
            # This raises in its turn if the server is gone.
            await _resources(client)
            state[str(resource.uri)] = None
    return state


def _value_of(content: types.TextResourceContents | types.BlobResourceContents) -> object:
    if isinstance(content, types.BlobResourceContents):
        return content.blob
    if (content.mime_type or "").partition(";")[0].endswith("json"):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(content.text)
    return content.text


def _text_of(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return str(block.uri)
    if isinstance(block, types.EmbeddedResource) and isinstance(block.resource, types.TextResourceContents):
        return block.resource.text
    return f"[The {block.type} that the tool returned cannot be shown.]"


def _remove(folder: Path) -> None:
    # The policy may have put a file in its place, or made it unreadable.
    with suppress(OSError):
        folder.unlink() if folder.is_symlink() or folder.is_file() else folder.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)
