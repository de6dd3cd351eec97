"""The middleware that checks each request's origin and size, and decompresses its body."""

import asyncio
import re
import socket

import pyarrow as pa
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rolltap.config import GatewayConfig
from rolltap.errors import (
    BodyTooLarge,
    Forbidden,
    InvalidRequest,
    Overloaded,
    RolltapError,
    UnsupportedEncoding,
)
from rolltap.server.app import error_response

# How many bodies of the largest size may be in memory at once.
_LARGEST_BODIES = 16
# Names that no web site can point at this machine.
_LOCAL_HOST = re.compile(
    rb"(?:[\d.]+|\[[\da-f:.]+\]|(?:[\w.-]+\.)?(?:localhost|internal))(?::\d+)?", re.IGNORECASE
)
# Nor can it have a name that only a private network resolves.
_PRIVATE_HOST = re.compile(rb"(?:[\w-]+|[\w.-]+\.(?:local|home\.arpa))(?::\d+)?", re.IGNORECASE)
_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "zstd": "zstd", "br": "brotli"}
_PART_BYTES = 1 << 20


class Guard:
    def __init__(self, app: ASGIApp, config: GatewayConfig) -> None:
        self.app = app
        self._keyless = config.admin_key is None
        self._local = self._keyless and not config.open
        self._hostname = socket.gethostname().lower().encode()
        self._max_body = int(config.max_body * 1e6)
        self._bytes_in_memory = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        size = 0

        def counted(read: Receive) -> Receive:
            async def counting() -> Message:
                nonlocal size
                message = await read()
                size += (more := len(message.get("body", b"")))
                self._bytes_in_memory += more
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
                    self._bytes_in_memory -= size
                    size = 0
            except (RolltapError, ClientDisconnect) as error:
                return await (await error_response(Request(scope), error))(scope, receive, send)
            await self.app(scope, counted(receive), send)
        finally:
            self._bytes_in_memory -= size

    def _check_headers(self, headers: dict[bytes, bytes]) -> None:
        host = headers.get(b"host", b"localhost")
        origin = headers.get(b"origin")
        if self._keyless and origin is not None and origin.partition(b"://")[2] != host:
            raise Forbidden("A web page cannot use a gateway that has no admin key. Set --admin-key.")
        # A site can point its own name at this machine, and is then of the same origin.
        if self._local and not _LOCAL_HOST.fullmatch(host):
            raise Forbidden(
                "Reach this gateway by its IP address or as localhost, or set --admin-key or --open."
            )
        if self._keyless and _is_from_plain_page(headers) and not self._is_own_name(host):
            raise Forbidden("In a browser, reach this gateway by its IP address, or set --admin-key.")
        if (length := headers.get(b"content-length", b"")).isdigit():
            self._check_size(int(length))

    def _is_own_name(self, host: bytes) -> bool:
        is_private = _LOCAL_HOST.fullmatch(host) or _PRIVATE_HOST.fullmatch(host)
        return bool(is_private) or host.partition(b":")[0].lower() == self._hostname

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            raise BodyTooLarge(
                f"The request is over {self._max_body:,} bytes. Shorten it, or raise --max-body."
            )
        if self._bytes_in_memory > _LARGEST_BODIES * self._max_body:
            raise Overloaded(
                "The gateway holds as many request bodies as it may. Retry, or raise --max-body."
            )


def _is_from_plain_page(headers: dict[bytes, bytes]) -> bool:
    """Say whether a browser sent this over plain HTTP, where no certificate ties the name to this gateway."""
    # A page cannot set Sec-Fetch-Mode. Browsers send it over HTTPS, and Node's `fetch` always does.
    if b"sec-fetch-mode" in headers:
        return False
    is_browser = headers.get(b"user-agent", b"").startswith(b"Mozilla/")
    return is_browser or b"origin" in headers or b"accept-language" in headers


def is_compressed(headers: dict[bytes, bytes]) -> bool:
    return headers.get(b"content-encoding", b"").strip().lower() not in (b"", b"identity")


async def decompressed(scope: Scope, receive: Receive) -> tuple[Scope, Receive]:
    """Return the request decompressed. Its body expands as it is read, so that a limit can stop it."""
    request = Request(scope, receive)
    encoding = request.headers["content-encoding"].strip().lower()
    if encoding not in _CODECS:
        raise UnsupportedEncoding(
            f"The body's encoding is {encoding!r}. Send it plain, or as gzip, zstd or br."
        )
    stream = pa.CompressedInputStream(pa.BufferReader(await request.body()), _CODECS[encoding])

    async def read() -> dict[str, object]:
        if stream.closed:
            return dict(await receive())
        try:
            part = await asyncio.to_thread(stream.read, _PART_BYTES)
        except OSError as error:
            raise InvalidRequest(
                f"The body is not valid {encoding}, as its header says it is: {error}"
            ) from None
        if len(part) < _PART_BYTES:
            stream.close()
        return {"type": "http.request", "body": part, "more_body": not stream.closed}

    headers = [pair for pair in scope["headers"] if pair[0] not in (b"content-encoding", b"content-length")]
    return {**scope, "headers": headers}, read
