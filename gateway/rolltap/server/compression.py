"""Request bodies that come compressed."""

import asyncio

import pyarrow as pa
from starlette.requests import Request
from starlette.types import Receive, Scope

from rolltap.errors import InvalidRequest, UnsupportedEncoding

_CODECS = {"gzip": "gzip", "x-gzip": "gzip", "zstd": "zstd", "br": "brotli"}
_PART_BYTES = 1 << 20


def is_compressed(headers: dict[bytes, bytes]) -> bool:
    return headers.get(b"content-encoding", b"").strip().lower() not in (b"", b"identity")


async def decompressed(scope: Scope, receive: Receive) -> tuple[Scope, Receive]:
    """The request as if it had come plain. Its body grows only as it is read, so that a limit can stop it."""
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
