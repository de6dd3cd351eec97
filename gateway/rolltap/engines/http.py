"""The HTTP connection to an engine. It uses aiohttp, which costs a fraction of httpx's CPU a request."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import orjson
from yarl import URL

from rolltap.errors import EngineUnavailable, SetupError

_CONNECT_SECONDS = 10
_BRIEF = aiohttp.ClientTimeout(total=10)


class Connection:
    def __init__(self, kind: str, url: str) -> None:
        try:
            address = URL(url)
        except ValueError:
            address = URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise SetupError(f"{url!r} is not an engine's URL. Give one like http://127.0.0.1:30000.")
        self.name = f"{kind} at {address.with_user(None)}"
        self._url = url.rstrip("/").removesuffix("/v1")
        self._session: aiohttp.ClientSession | None = None

    @asynccontextmanager
    async def request(
        self, path: str, body: object = None, headers: dict[str, str] | None = None, *, brief: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST a JSON body, or GET without one."""
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # The engine is the place to queue. Its server drops idle connections after 5 s.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
                headers={"Content-Type": "application/json"},
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=["Accept-Encoding"],
            )
        try:
            async with self._session.request(
                "GET" if body is None else "POST",
                self._url + path,
                data=None if body is None else orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY),
                headers=headers,
                timeout=_BRIEF if brief else self._session.timeout,
            ) as response:
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(error) or type(error).__name__
            raise EngineUnavailable(
                f"Cannot reach {self.name}: {reason}. Check that it is running."
            ) from None

    async def aclose(self) -> None:
        if self._session is not None:
            await self._session.close()


async def server_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """The data of each server-sent event, however long its line."""
    partial: list[bytes] = []
    async for data in response.content.iter_any():
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"".join([*partial, lines[0]])
            partial.clear()
        partial.append(rest)
        for line in lines:
            if line.startswith(b"data:") and (event := line[5:].strip()) != b"[DONE]":
                yield event
