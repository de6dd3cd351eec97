"""Relays a call to one connection, as a whole response or as a stream."""

import asyncio
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rolltap.chat import Delta, Reply
from rolltap.errors import RolltapError
from rolltap.protocols.base import ReplyWriter, WireFormat
from rolltap.server.calls import Listener

# This is below the idle limits of common proxies and clients, of which httpx's 5 s is the lowest.
KEEP_ALIVE_SECONDS = 4.0
_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Relay(Response):
    """Sends a call's reply. The status waits for the first event, so an early failure gets its own."""

    def __init__(
        self,
        listener: Listener,
        wire: WireFormat,
        writer: ReplyWriter,
        headers: Callable[[], dict[str, str]],
        *,
        stream: bool,
    ) -> None:
        self._listener = listener
        self._wire = wire
        self._writer = writer
        self._extra_headers = headers
        self._stream = stream
        self._begun = False
        self._loop = asyncio.get_running_loop()
        self._due = 0.0
        self._timer: asyncio.TimerHandle | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._watch(receive))
        event = None
        if self._stream:
            self._postpone()
            self._tick()
        try:
            event, unsent = await self._outcome(send)
            if isinstance(event, RolltapError) and not self._begun:
                await self._json(self._wire.error(event), event.status)(scope, receive, send)
            elif isinstance(event, Reply) and not self._stream:
                await self._json(self._writer.whole(self._listener.call.id, event), 200)(scope, receive, send)
            elif event is not None:
                last = unsent + await self._begin(send) + self._writer.streamed(event)
                await send({"type": "http.response.body", "body": last})
        finally:
            watcher.cancel()
            if self._timer:
                self._timer.cancel()
            self._listener.leave(answered=isinstance(event, Reply))

    def _json(self, body: bytes, status: int) -> Response:
        return Response(body, status, self._extra_headers(), "application/json")

    async def _outcome(self, send: Send) -> tuple[Reply | RolltapError | None, bytes]:
        """Send deltas and keep-alives until the call ends, or the client leaves, which gives None.

        Each write wakes the client, so the deltas that come with the end are returned, to go out with it.
        """
        while True:
            events = await self._listener.take()
            data = b""
            if self._listener.left:
                return None, b""
            # Until the prompt is known to fit, the status may still have to be a 400.
            if not events and self._listener.call.prompt_tokens is not None:
                data = await self._begin(send) + self._writer.keep_alive()
            if deltas := [event for event in events if isinstance(event, Delta)]:
                data = await self._begin(send) + b"".join(map(self._writer.streamed, deltas))
            if events and not isinstance(events[-1], Delta):
                return events[-1], data
            if data:
                await send({"type": "http.response.body", "body": data, "more_body": True})
                self._postpone()

    async def _begin(self, send: Send) -> bytes:
        """Send the status, unless it has gone. Returns the events that then open the stream."""
        if self._begun:
            return b""
        self._begun = True
        self.status_code = 200
        self.media_type = "text/event-stream"
        self.init_headers(self._extra_headers() | _STREAM_HEADERS)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        call = self._listener.call
        return self._writer.begin(call.id, call.prompt_tokens or 0)

    def _postpone(self) -> None:
        self._due = self._loop.time() + KEEP_ALIVE_SECONDS

    def _tick(self) -> None:
        """Wake a stream that has gone quiet. A timer for each token would cost more than its parsing."""
        if self._loop.time() >= self._due:
            self._postpone()
            self._listener.wake()
        self._timer = self._loop.call_at(self._due, self._tick)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._listener.leave()
