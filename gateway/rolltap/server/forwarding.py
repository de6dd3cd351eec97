"""Forwards a request to the gateway that owns its session: a worker, a replica, or another on the store."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, Protocol

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from yarl import URL

from rolltap.errors import GatewayStopping, GatewayUnreachable, SessionElsewhere
from rolltap.server.backend import Backend
from rolltap.server.sockets import private_address
from rolltap.utils.http import client_session
from rolltap.utils.retry import retry

SESSION_HEADER = "X-Rolltap-Session"
IGNORED_HEADER = "X-Rolltap-Ignored"
# A router sends the ID that the reply is to have, and whether the request may have arrived before.
REPLY_ID_HEADER = "x-rolltap-reply-id"
RESENT_HEADER = "x-rolltap-resent"
# A router that cannot tell a session's key from a secret sends this, and gets NOT_A_SESSION for a secret.
SESSION_ONLY_HEADER = "x-rolltap-session-only"
NOT_A_SESSION = 421
Headers = list[tuple[str, str]]

RESTART_SECONDS = 120
_PER_CONNECTION = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"upgrade", b"expect", b"date"}
# This is longer than a gateway that is being replaced takes to drain.
WAIT_SECONDS = 30
_POLL_SECONDS = 0.05


class Peers(Protocol):
    @property
    def count(self) -> int: ...

    async def reach(self, number: int, *, again: bool) -> tuple[aiohttp.ClientSession, str]:
        """Return a client for one gateway, and its URL. `again` means that the last ones did not work."""


def client(connector: aiohttp.BaseConnector) -> aiohttp.ClientSession:
    unset = ["Accept-Encoding", "Content-Type", "User-Agent"]
    return client_session(connector, skip_auto_headers=unset, auto_decompress=False)


@asynccontextmanager
async def request_peer(
    peers: Peers, number: int, method: str, target: str, headers: Headers, body: bytes = b""
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Send a request to another gateway, and wait out its restart if it is down."""
    deadline = time.monotonic() + RESTART_SECONDS
    attempts = itertools.count()

    async def send() -> aiohttp.ClientResponse:
        again = next(attempts) > 0
        http, url = await peers.reach(number, again=again)
        # The gateway may have journaled the turn before it died. The header makes it look for that turn.
        sent = [*headers, (RESENT_HEADER, "1")] if again else headers
        address = URL(url + target, encoded=True)
        return await http.request(method, address, headers=sent, data=body, allow_redirects=False)

    errors = (aiohttp.ClientError, TimeoutError)
    try:
        response = await retry(send, errors, itertools.repeat(0.2), lambda _: time.monotonic() <= deadline)
    except errors as error:
        # The error's own text may hold the path, and with it a key.
        raise GatewayUnreachable(
            f"Gateway {number} has not answered for {RESTART_SECONDS} s ({type(error).__name__}). "
            "Its log says why."
        ) from None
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
    """Run `work` until it ends or the client leaves, so that the gateway behind aborts its generation."""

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


async def held_elsewhere(backend: Backend, session_id: str | None, request: Request) -> Response | None:
    """Forward a request to the gateway that holds its session, and return the response.

    Returns None once the session is held here, or is known to be held nowhere.
    """
    registry = backend.registry
    deadline = time.monotonic() + WAIT_SECONDS
    while session_id is not None and (holder := registry.holder(session_id)):
        if await _is_listening(holder):
            return _Forwarded(session_id, holder, request, await request.body())
        registry.adopt(holder)
        if not registry.holder(session_id):
            break
        if reason := backend.store.why_foreign(holder):
            raise SessionElsewhere(session_id, reason)
        if backend.stopping:
            raise GatewayStopping
        if time.monotonic() > deadline:
            raise SessionElsewhere(session_id)
        await asyncio.sleep(_POLL_SECONDS)
    return None


async def _is_listening(writer: str) -> bool:
    try:
        _, connection = await asyncio.open_unix_connection(private_address(writer))
    except OSError:
        return False
    connection.close()
    return True


class _Forwarded(Response):
    def __init__(self, session_id: str, holder: str, request: Request, body: bytes) -> None:
        self._session_id = session_id
        self._holder = holder
        self._request = request
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def forward() -> None:
            request = self._request
            url = URL(f"http://localhost{target_of(request)}", encoded=True)
            # A holder with no admin key would take a minted key for no key, and open another session.
            headers = [*headers_of(request), (SESSION_ONLY_HEADER, "1")]
            async with client(aiohttp.UnixConnector(private_address(self._holder))) as http:
                try:
                    reply = await http.request(request.method, url, headers=headers, data=self._body)
                except aiohttp.ClientError:
                    raise SessionElsewhere(self._session_id) from None
                async with reply:
                    if reply.status in (401, NOT_A_SESSION):
                        raise SessionElsewhere(self._session_id, "It has another admin key. Call that one.")
                    await send_on(reply, send)

        await until_disconnect(forward(), receive)
