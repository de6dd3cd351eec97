"""A request for a session that another gateway on the store holds. It is passed on, or waits for adoption."""

import asyncio
import time

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rolltap.errors import GatewayStopping, SessionElsewhere
from rolltap.server.sockets import private_address
from rolltap.service.service import Service

# Longer than a predecessor drains.
WAIT_SECONDS = 30
_POLL_SECONDS = 0.05


async def held_elsewhere(service: Service, session_id: str | None, request: Request) -> Response | None:
    """The holder's response. None once the session is here, or is known to be nowhere."""
    registry = service.registry
    deadline = time.monotonic() + WAIT_SECONDS
    while session_id is not None and (holder := registry.holder(session_id)):
        if await _is_listening(holder):
            return _PassedOn(session_id, holder, request, await request.body())
        registry.adopt(holder)
        if not registry.holder(session_id):
            break
        if model := registry.store.foreign_model(holder):
            raise SessionElsewhere(
                session_id,
                f"That one has stopped, and had another tokenizer or template (model {model}). "
                "Serve that on this store to go on with the session.",
            )
        if service.stopping:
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


class _PassedOn(Response):
    def __init__(self, session_id: str, holder: str, request: Request, body: bytes) -> None:
        self._session_id = session_id
        self._holder = holder
        self._request = request
        self._body = body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Most gateways never need an HTTP client.
        import aiohttp
        from yarl import URL

        from rolltap.server import peers

        async def forward() -> None:
            request = self._request
            url = URL(f"http://localhost{peers.target_of(request)}", encoded=True)
            async with peers.client(aiohttp.UnixConnector(private_address(self._holder))) as http:
                try:
                    reply = await http.request(
                        request.method, url, headers=peers.headers_of(request), data=self._body
                    )
                except aiohttp.ClientError:
                    raise SessionElsewhere(self._session_id) from None
                async with reply:
                    if reply.status == 401:
                        raise SessionElsewhere(self._session_id, "It has another admin key. Call that one.")
                    await peers.send_on(reply, send)

        await peers.until_disconnect(forward(), receive)
