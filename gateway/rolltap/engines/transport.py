"""An HTTP/1.1 client for one server, on httptools. docs/performance.md compares it with aiohttp."""

import asyncio
import base64
from collections.abc import AsyncIterator
from typing import cast
from urllib.parse import SplitResult, quote, unquote

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from rolltap.utils.http import KEEP_ALIVE

_CONNECT_SECONDS = 10
# Engines drop a connection that has been idle for 5 s.
_IDLE_SECONDS = 4
_UNREAD_BYTES = 1 << 20


class Exchange(asyncio.Protocol):
    """One connection, and the response that is arriving on it. Its failures are OSErrors."""

    def __init__(self) -> None:
        self.status = 0
        self.idle_since = 0.0
        self._loop = asyncio.get_running_loop()
        self._parser = HttpResponseParser(self)
        self._parts: list[bytes] = []
        self._unread = 0
        self._complete = self._keep_alive = self._has_length = False
        self._has_head = False
        self._failure: OSError | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def reusable(self) -> bool:
        return self._complete and self._keep_alive and not self._parts and not self._transport.is_closing()

    async def send(self, head: bytes, body: bytes) -> None:
        """Returns once the response's status is in."""
        self._complete = self._has_head = self._has_length = False
        self._transport.writelines([head, body])
        while not self._has_head:
            await self._more()

    async def chunks(self) -> AsyncIterator[bytes]:
        while self._parts or not self._complete:
            if not self._parts:
                await self._more()
            else:
                yield self._take()

    async def read(self) -> bytes:
        return self._take() if self._complete else b"".join([chunk async for chunk in self.chunks()])

    async def pause(self, seconds: float) -> None:
        """Stop reading. What arrives meanwhile waits in the kernel's buffer, at no CPU cost here."""
        if self._complete or self._parts or self._transport.is_closing():
            return
        self._transport.pause_reading()
        await asyncio.sleep(seconds)
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        for option in KEEP_ALIVE:
            transport.get_extra_info("socket").setsockopt(*option)

    def data_received(self, data: bytes) -> None:
        try:
            if self._complete:
                raise HttpParserError("it came after the response's end")
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            self._failure = ConnectionError(f"the answer is not HTTP ({error})")
            self.close()
        if self._unread > _UNREAD_BYTES and not self._transport.is_closing():
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        # A response that states no length ends with its connection.
        self._complete |= self._has_head and not (self._has_length or error or self._failure)
        self._failure = self._failure or ConnectionError(str(error or "it closed the connection"))
        self._wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._has_length |= name.lower() in (b"content-length", b"transfer-encoding")

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self._keep_alive = self._parser.should_keep_alive()
        self._has_head = self.status >= 200

    def on_body(self, data: bytes) -> None:
        self._parts.append(data)
        self._unread += len(data)

    def on_message_complete(self) -> None:
        self._complete = self._has_head

    def _take(self) -> bytes:
        if self._unread > _UNREAD_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        data = b"".join(self._parts)
        self._parts = []
        self._unread = 0
        return data

    async def _more(self) -> None:
        if self._failure:
            raise self._failure
        self._waiter = self._loop.create_future()
        await self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Transport:
    """It opens as many connections as are asked for: the engine is the place to queue."""

    def __init__(self, url: SplitResult, key: str | None) -> None:
        self._secure = url.scheme == "https"
        self._address = url.hostname or "", url.port or (443 if self._secure else 80)
        self._prefix = quote(url.path, safe="/%")
        self._headers = {"Host": url.netloc.rpartition("@")[2], "Content-Type": "application/json"}
        if key is not None:
            self._headers["Authorization"] = f"Bearer {key}"
        elif url.username is not None:
            user = unquote(f"{url.username}:{url.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(user.encode()).decode()}"
        self._idle: list[Exchange] = []

    async def request(self, path: str, body: bytes | None, headers: dict[str, str]) -> Exchange:
        """POST, or GET with no body. Give the exchange to `release` afterwards."""
        fields = self._headers | headers | {"Content-Length": str(len(body or b""))}
        if not "".join(fields.values()).isprintable():
            raise ValueError("A header's value holds a control character.")
        lines = [
            f"{'GET' if body is None else 'POST'} {self._prefix}{path} HTTP/1.1",
            *map(": ".join, fields.items()),
        ]
        exchange = self._reuse() or await self._connect()
        try:
            await exchange.send("\r\n".join([*lines, "\r\n"]).encode(), body or b"")
        except (OSError, asyncio.CancelledError):
            exchange.close()
            raise
        return exchange

    def release(self, exchange: Exchange) -> None:
        if exchange.reusable:
            exchange.idle_since = asyncio.get_running_loop().time()
            self._idle.append(exchange)
        else:
            exchange.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _reuse(self) -> Exchange | None:
        """The most recently used connection, so that surplus ones go idle and are closed."""
        idle = self._idle
        oldest = asyncio.get_running_loop().time() - _IDLE_SECONDS
        while idle and idle[0].idle_since < oldest:
            idle.pop(0).close()
        while idle:
            if (exchange := idle.pop()).reusable:
                return exchange
            exchange.close()
        return None

    async def _connect(self) -> Exchange:
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, exchange = await asyncio.get_running_loop().create_connection(
                Exchange, *self._address, ssl=self._secure or None
            )
        return exchange
