"""What a request must pass before any route sees it: it is no web page's doing, and its body fits."""

import re

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolltap.errors import BodyTooLarge, Forbidden, Overloaded, RolltapError
from rolltap.server.app import error_response
from rolltap.server.compression import decompressed, is_compressed
from rolltap.settings import Settings

# How many bodies of the largest size may be in memory at once.
_LARGEST_BODIES = 16
# Names that no web site can point at this machine.
_LOCAL_HOST = re.compile(
    rb"(?:[\d.]+|\[[\da-f:.]+\]|(?:[\w.-]+\.)?(?:localhost|internal))(?::\d+)?", re.IGNORECASE
)


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self.app = app
        self._keyless = settings.admin_key is None
        self._local = self._keyless and not settings.open
        self._max_body = int(settings.max_body * 1e6)
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        size = 0

        def counted(read: Receive) -> Receive:
            async def counting() -> Message:
                nonlocal size
                message = await read()
                size += (more := len(message.get("body", b"")))
                self._held += more
                if more:
                    self._check_size(size)
                return message

            return counting

        try:
            try:
                headers = dict(scope["headers"])
                self._check_headers(headers)
                if is_compressed(headers):
                    scope, receive = await decompressed(scope, counted(receive))
                    # From here on, the limit is on what it expands to.
                    self._held -= size
                    size = 0
            except (RolltapError, ClientDisconnect) as error:
                return await (await error_response(Request(scope), error))(scope, receive, send)
            await self.app(scope, counted(receive), send)
        finally:
            self._held -= size

    def _check_headers(self, headers: dict[bytes, bytes]) -> None:
        host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
        if self._keyless and origin is not None and origin.partition(b"://")[2] != host:
            raise Forbidden("A web page cannot use a gateway that has no admin key. Set --admin-key.")
        # A site can point its own name at this machine, and is then of the same origin.
        if self._local and not _LOCAL_HOST.fullmatch(host):
            raise Forbidden(
                "Reach this gateway by its IP address or as localhost, or set --admin-key or --open."
            )
        if (length := headers.get(b"content-length", b"")).isdigit():
            self._check_size(int(length))

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise BodyTooLarge(
                f"The request is over {self._max_body:,} bytes. Shorten it, or raise --max-body."
            )
        if self._held > _LARGEST_BODIES * self._max_body:
            raise Overloaded(
                "The gateway holds as many request bodies as it may. Retry, or raise --max-body."
            )
