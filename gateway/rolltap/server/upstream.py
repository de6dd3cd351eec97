"""Passes an agent's request on to a provider, with the provider's key, and its response back."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rolltap.errors import EngineError, SetupError, without_credentials
from rolltap.protocols.base import openai_error
from rolltap.protocols.faults import Fault, fault_of
from rolltap.protocols.relayed import EventStream
from rolltap.server.forwarding import until_disconnect
from rolltap.utils.http import client_session, proxy_for, without_key

_PER_HOP = {"connection", "keep-alive", "transfer-encoding", "content-length", "content-encoding"}
_NOT_SENT = _PER_HOP | {"host", "expect", "accept-encoding", "authorization", "x-api-key"}
_NOT_RETURNED = _PER_HOP | {"date", "set-cookie"}


@dataclass(frozen=True)
class Provider:
    """An OpenAI- or Anthropic-compatible API. Only the gateway holds its key."""

    url: str
    key: str = field(repr=False)

    def __post_init__(self) -> None:
        if not self.url.startswith(("http://", "https://")):
            raise SetupError(f"A provider's URL is like https://api.openai.com/v1, and not {self.url!r}.")
        if "?" in self.url:
            raise SetupError("A provider's URL cannot have a query. Give its key with --api-key-env.")


class Answer(NamedTuple):
    """How a call to a provider ended."""

    body: bytes
    fault: Fault | None


class Upstream:
    """The connections to one provider. Use it from the gateway's event loop."""

    def __init__(self, provider: Provider) -> None:
        self.provider = provider
        self._http: aiohttp.ClientSession | None = None

    async def send(self, request: Request, path: str, body: bytes) -> aiohttp.ClientResponse:
        provider = self.provider
        self._http = self._http or client_session(proxy=proxy_for(provider.url))
        headers = {name: value for name, value in request.headers.items() if name not in _NOT_SENT}
        # A user and a password in the URL are sent in this header instead.
        if "@" not in urlsplit(provider.url).netloc:
            headers["authorization"] = f"Bearer {provider.key}"
        if "anthropic-version" in headers:
            headers["x-api-key"] = provider.key
        url = f"{provider.url.rstrip('/')}/{path}"
        return await self._http.request(
            request.method,
            url,
            params=request.query_params.multi_items(),
            headers=headers,
            data=body or None,
            allow_redirects=False,
        )

    async def aclose(self) -> None:
        if self._http:
            await self._http.close()


class PassedOn(Response):
    """A provider's response. `on_end` hears how the call ended before the agent does.

    Args:
        on_end: Gets None if the agent left first. It returns a changed request to send instead, or None.
    """

    def __init__(
        self,
        upstream: Upstream,
        request: Request,
        path: str,
        body: bytes,
        on_end: Callable[[Answer | None], bytes | None],
    ) -> None:
        self._upstream = upstream
        self._request = request
        self._path = path
        self._body = body
        self._on_end = on_end
        self._ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def pass_on() -> None:
            if whole := await self._exchange(send):
                await whole(scope, receive, send)

        try:
            await until_disconnect(pass_on(), receive)
        finally:
            await asyncio.sleep(0)
            self._end(None)

    def _end(self, answer: Answer | None) -> bytes | None:
        if self._ended:
            return None
        self._ended = True
        return self._on_end(answer)

    async def _exchange(self, send: Send) -> Response | None:
        """Return the response to send, or None if it was a stream and has been sent."""
        provider = self._upstream.provider
        try:
            async with await self._upstream.send(self._request, self._path, self._body) as reply:
                # Starlette writes headers as Latin-1, so this passes their bytes on unchanged.
                pairs = (
                    (name.decode("latin-1"), value.decode("latin-1")) for name, value in reply.raw_headers
                )
                headers = {name: value for name, value in pairs if name.lower() not in _NOT_RETURNED}
                if reply.status == 200 and reply.content_type == "text/event-stream":
                    await self._stream(reply, headers, send)
                    return None
                data = await reply.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            url = without_credentials(provider.url)
            return self._unanswered(Fault("outage", f"nothing at {url}: {type(error).__name__}"))
        except SetupError as error:
            return self._unanswered(Fault("setup", f"nothing. {error}"))
        is_media = reply.ok and reply.content_type.startswith(("audio/", "image/"))
        fault = None if is_media else fault_of(reply.status, data)
        if fault:
            # An error may quote the key.
            data = without_key(data.decode(errors="replace"), provider.key).encode()
            fault = fault._replace(message=without_key(fault.message, provider.key))
        if changed := self._end(Answer(data, fault)):
            self._body = changed
            self._ended = False
            return await self._exchange(send)
        # Clients retry an error only if its status says that it is one.
        return _failure(fault) if fault and reply.status == 200 else Response(data, reply.status, headers)

    def _unanswered(self, fault: Fault) -> Response:
        self._end(Answer(b"", fault))
        return _failure(fault)

    async def _stream(self, reply: aiohttp.ClientResponse, headers: dict[str, str], send: Send) -> None:
        start = Response(headers=headers)
        del start.headers["content-length"]
        await send({"type": "http.response.start", "status": 200, "headers": start.raw_headers})
        events = EventStream()

        def end() -> None:
            self._end(Answer(bytes(events.data), events.fault))

        try:
            async for data in reply.content.iter_any():
                events.feed(data)
                if events.is_over:
                    end()
                await send({"type": "http.response.body", "body": data, "more_body": True})
        except aiohttp.ClientError:
            # Left unfinished, the response breaks off for the agent too.
            end()
            return
        except asyncio.CancelledError:
            # Some clients hang up as soon as they have the reply's end.
            if events.has_reply:
                end()
            raise
        end()
        await send({"type": "http.response.body"})


def _failure(fault: Fault) -> Response:
    error = EngineError(f"The provider answered {fault.message}")
    status = error.status if fault.kind == "outage" else 400
    return Response(
        msgspec.json.encode({"error": openai_error(error)}), status, media_type="application/json"
    )
