"""The application at the shared address. It passes each request to the gateway that has its session."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import aiohttp
import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolltap.cluster.merging import MERGES, Merge
from rolltap.cluster.peers import Headers, Peers, request_peer
from rolltap.cluster.placement import STRAYS, Placement
from rolltap.errors import RolltapError
from rolltap.server.app import error_response

_PER_CONNECTION = {b"connection", b"keep-alive", b"transfer-encoding", b"te", b"upgrade", b"expect", b"date"}


class Router:
    def __init__(self, peers: Peers, admin_key: str | None, local: tuple[int, ASGIApp] | None = None) -> None:
        """`local` is the gateway in this process, with its number."""
        self._peers = peers
        self._local = local
        self._placement = Placement(peers.count, admin_key)
        self._as_admin: Headers = [("authorization", f"Bearer {admin_key}")] if admin_key else []
        self._knows_strays = False
        self._asking = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            body = await request.body()
            if merge := MERGES.get(scope["path"]):
                return await (await self._ask_all(request, merge))(scope, receive, send)
            if scope["path"].startswith("/images/"):
                # Until its session is published, an image may be on one machine only.
                answers = await self._from_each(request.method, _target(request), _headers(request))
                return await min(answers, key=lambda answer: answer.status_code)(scope, receive, send)
            await self._learn_strays()
            owner = self._placement.owner(request, body)
            if self._local and owner in (None, self._local[0]):
                return await self._local[1](scope, _replaying(body, receive), send)
            await _until_disconnect(self._forward(owner or 0, request, body, send), receive)
        except (RolltapError, ClientDisconnect) as error:
            await (await error_response(request, error))(scope, receive, send)

    async def _forward(self, number: int, request: Request, body: bytes, send: Send) -> None:
        async with request_peer(
            self._peers, number, request.method, _target(request), _headers(request), body
        ) as reply:
            headers = [
                (name, value) for name, value in reply.raw_headers if name.lower() not in _PER_CONNECTION
            ]
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            try:
                async for data in reply.content.iter_any():
                    await send({"type": "http.response.body", "body": data, "more_body": True})
            except aiohttp.ClientError:
                # Left unfinished, the response breaks off for the client too, which then knows to retry.
                return
            await send({"type": "http.response.body"})

    async def _ask_all(self, request: Request, merge: Merge) -> Response:
        answers = await self._from_each(request.method, _target(request), _headers(request))
        failed = next((answer for answer in answers if answer.status_code != 200), None)
        bodies = [bytes(answer.body) for answer in answers]
        return failed or Response(merge(bodies) if all(bodies) else b"", media_type=answers[0].media_type)

    async def _from_each(self, method: str, target: str, headers: Headers) -> list[Response]:
        async def ask(number: int) -> Response:
            async with request_peer(self._peers, number, method, target, headers) as reply:
                try:
                    return Response(
                        await reply.read(), reply.status, media_type=reply.headers.get("content-type")
                    )
                except aiohttp.ClientError:
                    return await ask(number)

        return await asyncio.gather(*map(ask, range(self._peers.count)))

    async def _learn_strays(self) -> None:
        """Once is enough: a session strays only at start-up, and a restarted gateway gets its own back."""
        if self._knows_strays:
            return
        async with self._asking:
            if not self._knows_strays:
                for number, answer in enumerate(await self._from_each("GET", STRAYS, self._as_admin)):
                    self._placement.strays |= dict.fromkeys(msgspec.json.decode(answer.body), number)
                self._knows_strays = True


def _target(request: Request) -> str:
    query = request.scope["query_string"]
    return str((request.scope["raw_path"] + (b"?" + query if query else b"")).decode("latin-1"))


def _headers(request: Request) -> Headers:
    # aiohttp writes UTF-8, and sets the length itself.
    return [
        (name.decode("latin-1"), value.decode(errors="backslashreplace"))
        for name, value in request.scope["headers"]
        if name not in _PER_CONNECTION and name != b"content-length"
    ]


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def _until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """A client that leaves must be seen to leave by the gateway, which then aborts its generation."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([working, watching], return_when="FIRST_COMPLETED")
    finally:
        working.cancel()
        watching.cancel()
    if working.done():
        working.result()
