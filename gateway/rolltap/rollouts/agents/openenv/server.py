"""Talks to an OpenEnv server. Each episode has a WebSocket, which takes one of the server's slots.

OpenEnv's own client is not used, since its package needs `mcp<2`.
"""

import asyncio
import json
import logging
import time
from contextlib import AsyncExitStack, suppress
from typing import Any

import aiohttp
import msgspec

from rolltap.errors import InfrastructureFailure
from rolltap.tasks.environments import ENVIRONMENT_UNAVAILABLE
from rolltap.utils.json import Json
from rolltap.utils.retry import backoff

logger = logging.getLogger("rolltap")

# A server has this long to start an episode, or to free a slot while none of them is this process's.
START_SECONDS = 1800
# A server that refuses connections has this long to come back.
RESTART_SECONDS = 10
HEALTH_SECONDS = 10
_CLOSE_SECONDS = 5
_MESSAGE_BYTES = 100 << 20


class Outage(InfrastructureFailure):
    def __init__(self, url: str, problem: str) -> None:
        super().__init__(ENVIRONMENT_UNAVAILABLE, f"The OpenEnv server at {url} {problem}")


class Disconnected(Outage):
    """The connection is gone. If an action was under way, that may have been the cause."""


class Message(msgspec.Struct):
    type: str
    data: Json = {}

    @property
    def error_code(self) -> str | None:
        return str(self.data.get("code")) if self.type == "error" else None


class Connection:
    def __init__(self, server: "Server", socket: Any) -> None:
        self._server = server
        self._socket = socket
        self._received: asyncio.Queue[str | bytes | None] = asyncio.Queue()
        # Pings are answered only while the socket is read, and the model may think for minutes.
        self._reader = asyncio.create_task(self._read())

    async def request(self, kind: str, data: Json | None = None) -> Message:
        # A server that has hung up may have said why first.
        with suppress(aiohttp.ClientError, ConnectionError):
            await self._socket.send_json({"type": kind} | ({} if data is None else {"data": data}))
        if (text := await self._received.get()) is None:
            self._received.put_nowait(None)
            raise Disconnected(self._server.url, "closed the connection.")
        try:
            return msgspec.convert(json.loads(text), Message)
        except ValueError:
            raise Outage(self._server.url, f"sent what is no OpenEnv message: {text!r:.200}") from None

    async def aclose(self) -> None:
        try:
            with suppress(aiohttp.ClientError, ConnectionError, TimeoutError):
                async with asyncio.timeout(_CLOSE_SECONDS):
                    await self._socket.close()
        finally:
            self._reader.cancel()
            self._server.release(self)

    async def _read(self) -> None:
        try:
            async for frame in self._socket:
                if frame.type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
                    self._received.put_nowait(frame.data)
        finally:
            self._received.put_nowait(None)


class Server:
    def __init__(self, url: str) -> None:
        self.url = url
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(sock_connect=HEALTH_SECONDS),
        )
        self._held: set[Connection] = set()
        self._queue = asyncio.Lock()
        self._released = asyncio.Event()
        self._has_warned = False

    async def start(self, reset: Json) -> tuple[Connection, Json]:
        """Wait for a slot, and start an episode. Return its connection and the server's first reply."""
        connection = await self._connect()
        async with AsyncExitStack() as on_failure:
            on_failure.push_async_callback(connection.aclose)
            try:
                async with asyncio.timeout(START_SECONDS):
                    reply = await connection.request("reset", reset)
            except TimeoutError:
                raise Outage(self.url, f"started no episode within {START_SECONDS} s.") from None
            if reply.error_code:
                raise Outage(self.url, f"cannot start an episode: {reply.data.get('message')!s:.500}")
            on_failure.pop_all()
        return connection, reply.data

    async def is_healthy(self) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with asyncio.timeout(HEALTH_SECONDS), self._http.get(f"{self.url}/health") as response:
                return response.ok
        return False

    def release(self, connection: Connection) -> None:
        if connection in self._held:
            self._held.remove(connection)
            self._released.set()

    async def aclose(self) -> None:
        await self._http.close()

    async def _connect(self) -> Connection:
        if not self._queue.locked() and (connection := await self._try_slot()):
            return connection
        # Only the first in the queue asks, so that a full server is not flooded.
        async with self._queue:
            since = time.monotonic()
            delays = backoff(0.02, 2)
            while not (connection := await self._try_slot()):
                since = time.monotonic() if self._held else since
                self._check_wait(time.monotonic() - since)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._released.wait(), next(delays))
                    # The server frees a slot a moment after its connection has closed.
                    delays = backoff(0.02, 2)
                self._released.clear()
            return connection

    def _check_wait(self, seconds: float) -> None:
        if seconds > START_SECONDS:
            raise Outage(self.url, f"had no free slot for {START_SECONDS} s.")
        if seconds > RESTART_SECONDS and not self._has_warned:
            self._has_warned = True
            logger.warning("Waiting for the OpenEnv server at %s, whose slots other clients hold.", self.url)

    async def _try_slot(self) -> Connection | None:
        """Return a connection that the server has admitted, or None if it is full."""
        deadline = time.monotonic() + RESTART_SECONDS
        delays = backoff(0.1, 2)
        while True:
            try:
                async with asyncio.timeout(START_SECONDS):
                    return await self._knock()
            except (aiohttp.ClientError, OSError, Disconnected) as error:
                if time.monotonic() >= deadline:
                    raise Outage(self.url, f"cannot be reached ({type(error).__name__}).") from None
            await asyncio.sleep(next(delays))

    async def _knock(self) -> Connection | None:
        socket = await self._http.ws_connect(f"{self.url}/ws", max_msg_size=_MESSAGE_BYTES)
        connection = Connection(self, socket)
        try:
            # The server does not say that it has admitted a client, but only then reads a message.
            reply = await connection.request("ping")
            if reply.error_code in (None, "UNKNOWN_TYPE"):
                self._held.add(connection)
                return connection
            if reply.error_code == "CAPACITY_REACHED":
                return None
            raise Outage(self.url, f"cannot make its environment: {reply.data.get('message')!s:.500}")
        finally:
            if connection not in self._held:
                await connection.aclose()
