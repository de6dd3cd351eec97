"""Passes each request at the shared address to the gateway that has its session."""

import asyncio
from collections.abc import Callable

import aiohttp
import msgspec
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolltap.errors import RolltapError
from rolltap.server.app import error_response
from rolltap.server.cluster.placement import Placement
from rolltap.server.control_routes import MISROUTED_PATH
from rolltap.server.forwarding import (
    NOT_A_SESSION,
    REPLY_ID_HEADER,
    SESSION_ONLY_HEADER,
    Headers,
    Peers,
    headers_of,
    request_peer,
    send_on,
    target_of,
    until_disconnect,
)
from rolltap.sessions.ids import Slot
from rolltap.utils.json import Json

Merge = Callable[[list[bytes]], bytes]


def _json(merge: Callable[[list[Json]], Json]) -> Merge:
    return lambda bodies: msgspec.json.encode(merge([msgspec.json.decode(body) for body in bodies]))


class _ByWorker(Collector):
    """Labels each worker's metrics. In a sum, one worker's restart would look like a reset of all."""

    def __init__(self, bodies: list[bytes]) -> None:
        self._bodies = bodies

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for number, body in enumerate(self._bodies):
            for family in text_string_to_metric_families(body.decode()):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | {"worker": str(number)}, sample.value)
        return list(merged.values())


MERGES: dict[str, Merge] = {
    "/flush": _json(lambda bodies: {"shards": [name for body in bodies for name in body["shards"]]}),
    "/healthz": _json(lambda bodies: max(bodies, key=lambda body: body["paused_seconds"])),
    "/readyz": _json(lambda bodies: min(bodies, key=lambda body: body["max_context"])),
    "/metrics": lambda bodies: generate_latest(_ByWorker(bodies)),
}


class Router:
    def __init__(
        self,
        peers: Peers,
        placement: Placement,
        admin_key: str | None,
        local: tuple[int, ASGIApp] | None = None,
    ) -> None:
        """Route among `peers`. `local` is the number and application of the gateway in this process."""
        self._peers = peers
        self._local = local
        self._placement = placement
        self._as_admin: Headers = [("authorization", f"Bearer {admin_key}")] if admin_key else []
        self._knows_misrouted = False
        self._asking = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            # A connection that was handed to its worker is already routed.
            if self._local and self._knows_misrouted and self._placement.owner(request) == self._local[0]:
                return await self._local[1](scope, receive, send)
            body = await request.body()
            if merge := MERGES.get(scope["path"]):
                return await (await self._ask_all(request, merge))(scope, receive, send)
            if scope["path"].startswith("/images/"):
                # Until its session is published, an image may be on one machine only.
                answers = await self._from_each(request.method, target_of(request), headers_of(request))
                return await min(answers, key=lambda answer: answer.status_code)(scope, receive, send)
            await self._fetch_misrouted()
            owner = self._placement.owner(request, body)
            if self._local and owner in (None, self._local[0]):
                return await self._local[1](scope, _replaying(body, receive), send)
            await until_disconnect(self._forward(owner or 0, request, body, send), receive)
        except (RolltapError, ClientDisconnect) as error:
            await (await error_response(request, error))(scope, receive, send)

    async def _forward(self, number: int, request: Request, body: bytes, send: Send) -> None:
        # If the gateway dies, this tells the call's own turn from an earlier answer to the same request.
        headers = [(REPLY_ID_HEADER, Slot(number, self._peers.count).new_reply_id()), *headers_of(request)]
        is_guess = number != 0 and self._placement.is_guess(request)
        if is_guess:
            headers.append((SESSION_ONLY_HEADER, "1"))
        async with request_peer(
            self._peers, number, request.method, target_of(request), headers, body
        ) as reply:
            if not (is_guess and reply.status == NOT_A_SESSION):
                return await send_on(reply, send)
        await self._forward(0, request, body, send)

    async def _ask_all(self, request: Request, merge: Merge) -> Response:
        answers = await self._from_each(request.method, target_of(request), headers_of(request))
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

    async def _fetch_misrouted(self) -> None:
        """Ask each gateway for its misrouted sessions.

        Once is enough, since a session adopted later is forwarded by the other gateways on its machine.
        """
        if self._knows_misrouted:
            return
        async with self._asking:
            if not self._knows_misrouted:
                for number, answer in enumerate(await self._from_each("GET", MISROUTED_PATH, self._as_admin)):
                    self._placement.misrouted |= dict.fromkeys(msgspec.json.decode(answer.body), number)
                self._knows_misrouted = True


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
