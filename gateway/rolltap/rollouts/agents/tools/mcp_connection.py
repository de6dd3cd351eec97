"""Holds one session with an MCP server, and tells a server that is lost from one that reports an error."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, TextIO, TypeVar

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from rolltap.rollouts.agents.command import inherited_variables
from rolltap.rollouts.agents.tools.mcp_config import Server
from rolltap.utils import plugins
from rolltap.utils.http import is_loopback_url, without_key

T = TypeVar("T")

# A first start may have a package to download.
START_SECONDS = 180
_STOP_SECONDS = 15
_STDERR_BYTES = 4096
_PAGES_AT_MOST = 100
# These are about the account or the load, whatever the call was.
_NOT_THE_CALL = (401, 402, 429, 503)
# Servers also use the code of a closed connection for errors of their own. The library's have these words.
_CLOSED = ("Connection closed", "SSE stream")
_tls = cache(httpx2.create_ssl_context)


class Lost(Exception):
    """The server did not start, has ended, or does not answer."""

    def __init__(self, message: str, *, is_outage: bool = False) -> None:
        super().__init__(message)
        # Whether the server itself said that it takes no calls for now.
        self.is_outage = is_outage


class Refused(Exception):
    """The server answered with an error, and goes on."""


class Connection:
    """A task of its own holds the session, since the library cancels its holder when a transport fails.

    Args:
        variables: A server that is a program gets these, beside its own and the usual few.
        redact: Removes secrets from the text of an error.
    """

    def __init__(self, server: Server, variables: dict[str, str], redact: Callable[[str], str]) -> None:
        self.tools: list[types.Tool] = []
        self._server = server
        self._variables = variables
        self._redact = redact
        self._client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
        self._closing = asyncio.Event()
        self._stderr = b""
        # The HTTP status of the running request, if it shows that the server did not take it.
        self._status: int | None = None
        self._holder = asyncio.create_task(self._hold())

    async def wait_until_ready(self) -> None:
        ends: list[asyncio.Future[Any]] = [self._client, self._holder]
        await asyncio.wait(ends, timeout=START_SECONDS, return_when="FIRST_COMPLETED")
        if not self._client.done():
            raise self._lost(f"It did not answer within {START_SECONDS} s.")

    async def request(self, send: Callable[[Client], Awaitable[T]], seconds: float) -> T:
        """Make a request. Raises Refused or Lost."""
        self._status = None
        running = asyncio.ensure_future(send(self._client.result()))
        running.add_done_callback(plugins.ignore_result)
        try:
            await asyncio.wait([running, self._holder], timeout=seconds, return_when="FIRST_COMPLETED")
        finally:
            running.cancel()
        if not running.done() or running.cancelled():
            raise self._lost(f"It did not answer within {seconds:g} s.")
        if (error := running.exception()) is None:
            return running.result()
        is_closed = isinstance(error, MCPError) and error.code == types.CONNECTION_CLOSED
        if self._status or self._holder.done() or (is_closed and str(error).startswith(_CLOSED)):
            raise self._lost(f"{error}.")
        raise Refused(self._redact(str(error)))

    async def aclose(self) -> None:
        self._closing.set()
        if not self._client.done():
            self._holder.cancel()
        await asyncio.wait([self._holder], timeout=_STOP_SECONDS)
        self._holder.cancel()

    async def _hold(self) -> str | None:
        """Keep the session open. Return why it ended, if it ended by itself."""
        try:
            async with Client(self._transport(), cache=None) as client:
                self.tools = await every_page(client.list_tools, "tools")
                self._client.set_result(client)
                await self._closing.wait()
        except Exception as error:  # noqa: BLE001 - the boundary with the server's process.
            return f"{plugins.describe(error)}."
        return None

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        server = self._server
        async with AsyncExitStack() as stack:
            if server.url:
                http = httpx2.AsyncClient(
                    headers=server.headers,
                    timeout=httpx2.Timeout(30, read=None),
                    verify=_tls(),
                    trust_env=not is_loopback_url(server.url),
                    event_hooks={"response": [self._note_status]},
                )
                transport = streamable_http_client(
                    server.url, http_client=await stack.enter_async_context(http)
                )
            else:
                transport = stdio_client(self._program(), stack.enter_context(self._kept_stderr()))
            yield await stack.enter_async_context(transport)

    def _program(self) -> StdioServerParameters:
        server = self._server
        inherited = inherited_variables(())
        # `python` is Rolltap's own, even if its environment is not activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), inherited.get("PATH", os.defpath)])
        own = {name: str(value) for name, value in server.env.items()}
        return StdioServerParameters(
            command=server.command or "",
            args=list(map(str, server.args)),
            env=inherited | {"PATH": path} | own | self._variables,
            cwd=server.cwd,
            encoding_error_handler="replace",
        )

    @contextmanager
    def _kept_stderr(self) -> Iterator[TextIO]:
        """Return a pipe of which only the end is kept, so that a server can fill no disk and no screen."""
        pipe, end = os.pipe()
        os.set_blocking(pipe, False)

        def read() -> None:
            with suppress(BlockingIOError):
                self._stderr = (self._stderr + os.read(pipe, 1 << 16))[-_STDERR_BYTES:]

        loop = asyncio.get_running_loop()
        loop.add_reader(pipe, read)
        try:
            with os.fdopen(end, "w") as file:
                yield file
                read()
        finally:
            loop.remove_reader(pipe)
            os.close(pipe)

    async def _note_status(self, response: httpx2.Response) -> None:
        status = response.status_code
        if response.request.method == "POST" and status >= HTTPStatus.BAD_REQUEST:
            is_servers_answer = b'"jsonrpc"' in await response.aread()
            # A 404 is how a server that has restarted says that it has lost the session.
            if status in (*_NOT_THE_CALL, HTTPStatus.NOT_FOUND) or not is_servers_answer:
                self._status = status

    def _lost(self, problem: str) -> Lost:
        if self._holder.done() and not self._holder.cancelled():
            problem = self._holder.result() or problem
        if self._status:
            problem = f"It answered with the status {self._status}."
        problem = self._redact(problem)
        if lines := self._redact(self._stderr.decode(errors="replace")).strip().splitlines():
            problem += f" Its last output was: {lines[-1][:300]}"
        for secret in (*self._server.env.values(), *self._server.headers.values()):
            problem = without_key(problem, str(secret).removeprefix("Bearer "))
        return Lost(" ".join(problem.split()), is_outage=self._status in _NOT_THE_CALL)


async def every_page(list_page: Callable[..., Awaitable[Any]], field: str) -> list[Any]:
    entries, cursor = [], None
    for _ in range(_PAGES_AT_MOST):
        page = await list_page(cursor=cursor)
        entries += getattr(page, field)
        if not (cursor := page.next_cursor):
            break
    return entries
