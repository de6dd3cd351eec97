"""The routes that agents call."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send
from xxhash import xxh3_128

from rolltap.chat import Delta, Reply
from rolltap.errors import RolltapError
from rolltap.protocols.base import Answer, WireFormat
from rolltap.protocols.chat_completions import ChatCompletions
from rolltap.server.keys import Keys
from rolltap.service.calls import Listener
from rolltap.service.service import Caller, Service

SESSION_HEADER = "X-Rolltap-Session"
OPENAI = ChatCompletions()


class AgentRoutes:
    def __init__(self, service: Service, keys: Keys) -> None:
        self._service = service
        self._keys = keys
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        endpoints: list[tuple[str, str, Callable[[Request], Awaitable[Response]]]] = [
            ("POST", "/chat/completions", partial(self._complete, OPENAI)),
            ("GET", "/models", self._models),
            ("GET", "/models/{model:path}", self._models),
        ]
        return [
            Route(prefix + path, endpoint, methods=[method])
            for method, path, endpoint in endpoints
            for prefix in ("/v1", "/sessions/{key}/v1")
        ]

    async def _complete(self, wire: WireFormat, request: Request) -> Response:
        session_id = self._keys.session_named(request)
        body = await request.body()
        chat, answer = wire.decode(body, self._service.settings.model)
        listener = await self._service.call(_caller(request, session_id, body), chat)
        return _CallResponse(listener, wire, answer, stream=chat.stream)

    async def _models(self, request: Request) -> Response:
        if not self._keys.is_admin(request):
            self._keys.session_named(request)
        model = {
            "id": self._service.settings.model,
            "object": "model",
            "created": self._started,
            "owned_by": "rolltap",
        }
        return JSONResponse(model if "model" in request.path_params else {"object": "list", "data": [model]})


def _caller(request: Request, session_id: str | None, body: bytes) -> Caller:
    headers = request.headers
    idempotency_key, label = headers.get("idempotency-key", ""), headers.get("x-rolltap-label", "")
    identity = xxh3_128(body)
    identity.update(f"\n{idempotency_key}\n{label}".encode())
    retried = headers.get("x-stainless-retry-count", "").strip("0 ").isdecimal()
    # Starlette reads headers as Latin-1, and clients send UTF-8.
    label = label.encode("latin-1").decode(errors="backslashreplace")
    return Caller(session_id, identity.digest(), retried or bool(idempotency_key), label or None)


class _CallResponse(Response):
    """Relays a call. The status waits for its first event, so that an early failure gets a real one."""

    def __init__(self, listener: Listener, wire: WireFormat, answer: Answer, *, stream: bool) -> None:
        self._listener = listener
        self._wire = wire
        self._answer = answer
        self._stream = stream

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listener, headers = self._listener, {SESSION_HEADER: self._listener.session_id}
        watcher = asyncio.create_task(self._watch(receive))
        event = None
        try:
            event = await listener.next()
            if isinstance(event, RolltapError):
                await Response(self._wire.error(event), event.status, headers, "application/json")(
                    scope, receive, send
                )
            elif isinstance(event, Reply) and not self._stream:
                await Response(self._answer.whole(event), 200, headers, "application/json")(
                    scope, receive, send
                )
            elif event is not None:
                self.media_type = "text/event-stream"
                self.status_code = 200
                self.init_headers(headers | {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
                while isinstance(event, Delta):
                    await send(
                        {
                            "type": "http.response.body",
                            "body": self._answer.streamed(event),
                            "more_body": True,
                        }
                    )
                    event = await listener.next()
                if event is not None:
                    await send({"type": "http.response.body", "body": self._answer.streamed(event)})
        finally:
            watcher.cancel()
            listener.leave(answered=isinstance(event, Reply))

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._listener.leave()
