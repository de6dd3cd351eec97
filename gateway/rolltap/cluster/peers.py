"""Requests to the other gateways, which wait out a restart."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

import aiohttp
from yarl import URL

from rolltap.errors import GatewayUnreachable

Headers = list[tuple[str, str]]

RESTART_SECONDS = 120
_RETRY_COUNT = "x-stainless-retry-count"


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
    deadline, again = time.monotonic() + RESTART_SECONDS, False
    while True:
        try:
            http, url = await peers.reach(number, again=again)
            response = await http.request(
                method, URL(url + target, encoded=True), headers=headers, data=body, allow_redirects=False
            )
            break
        except (aiohttp.ClientError, TimeoutError) as error:
            if time.monotonic() > deadline:
                # The error's own text may hold the path, and with it a key.
                raise GatewayUnreachable(
                    f"Gateway {number} has not answered for {RESTART_SECONDS} s ({type(error).__name__}). "
                    "Its log says why."
                ) from None
            if not isinstance(error, aiohttp.ClientConnectorError):
                # It may have journaled the turn before it died. Marked as a retry, the call gets that turn.
                headers = [*(pair for pair in headers if pair[0] != _RETRY_COUNT), (_RETRY_COUNT, "1")]
            again = True
            await asyncio.sleep(0.2)
    async with response:
        yield response
