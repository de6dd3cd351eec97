"""Passes requests on to other gateways."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Protocol

import aiohttp
from starlette.requests import Request
from starlette.types import Receive, Send
from yarl import URL

from rolltap.errors import GatewayUnreachable
from rolltap.server.headers import RESENT_HEADER

Headers = list[tuple[str, str]]

RESTART_SECONDS = 120
_PER_CONNECTION = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"upgrade", b"expect", b"date"}


class Peers(Protocol):
    @property
    def count(self) -> int: ...

    async def reach(self, number: int, *, again: bool) -> tuple[aiohttp.ClientSession, str]:
        """A client for one gateway, and its URL. With `again`, the last ones did not work."""

    async def aclose(self) -> None: ...


def client(connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["Accept-Encoding", "Content-Type", "User-Agent"],
        auto_decompress=False,
    )


@asynccontextmanager
async def request_peer(
    peers: Peers, number: int, method: str, target: str, headers: Headers, body: bytes = b""
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Waits out a restart."""
    deadline = time.monotonic() + RESTART_SECONDS
    again = False
    while True:
        try:
            http, url = await peers.reach(number, again=again)
            # It may have journaled the turn before it died. Told so, it looks for that turn.
            sent = [*headers, (RESENT_HEADER, "1")] if again else headers
            response = await http.request(
                method, URL(url + target, encoded=True), headers=sent, data=body, allow_redirects=False
            )
            break
        except (aiohttp.ClientError, TimeoutError) as error:
            if time.monotonic() > deadline:
                # The error's own text may hold the path, and with it a key.
                raise GatewayUnreachable(
                    f"Gateway {number} has not answered for {RESTART_SECONDS} s ({type(error).__name__}). "
                    "Its log says why."
                ) from None
            again = True
            await asyncio.sleep(0.2)
    async with response:
        yield response


async def send_on(reply: aiohttp.ClientResponse, send: Send) -> None:
    headers = [(name, value) for name, value in reply.raw_headers if name.lower() not in _PER_CONNECTION]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    try:
        async for data in reply.content.iter_any():
            await send({"type": "http.response.body", "body": data, "more_body": True})
    except aiohttp.ClientError:
        # Left unfinished, the response breaks off for the client too, which then knows to retry.
        return
    await send({"type": "http.response.body"})


def target_of(request: Request) -> str:
    query = request.scope["query_string"]
    return str((request.scope["raw_path"] + (b"?" + query if query else b"")).decode("latin-1"))


def headers_of(request: Request) -> Headers:
    # aiohttp writes UTF-8, and sets the length itself.
    return [
        (name.decode("latin-1"), value.decode(errors="backslashreplace"))
        for name, value in request.scope["headers"]
        if name not in _PER_CONNECTION and name != b"content-length"
    ]


async def until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """A client that leaves must be seen to leave by the gateway, which then aborts its generation."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    watching = asyncio.create_task(watch())
    try:
        await asyncio.wait([working, watching], return_when="FIRST_COMPLETED")
    finally:
        working.cancel()
        watching.cancel()
    if working.done():
        working.result()
