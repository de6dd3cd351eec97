"""Shows the capture the requests of the HTTP libraries that it does not readdress."""

import http.client
import json
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import aiohttp

from rolltap.rollouts.agents.outages import Errors, OutageWatch
from rolltap.utils.http import OwnConnector
from rolltap.utils.patches import Patch

# Takes a library's name, and the URL and body of a POST. It raises to keep the request from going on.
Check = Callable[[str, str, bytes], None]
# Takes a library's errors and a request, and returns the watch for that call's outage.
Watch = Callable[[Errors, Any], OutageWatch]

_HEAD = re.compile(rb"POST (\S+) HTTP/1\.\d\r\n(?:.+\r\n)*?host: *(\S+)\r\n", re.IGNORECASE)


class _Request(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]


def watch(check: Check, outages: Watch) -> list[Patch]:
    patches = [_watch_http_client(check), _watch_aiohttp(check, outages), _watch_urllib(outages)]
    return [*patches, _watch_requests(outages)] if find_spec("requests") else patches


def _request(method: str, url: str, headers: Mapping[str, object]) -> _Request:
    return _Request(method.upper(), url, {name.lower(): str(value) for name, value in headers.items()})


def _watch_requests(outages: Watch) -> Patch:
    requests = import_module("requests")
    send = requests.Session.send
    errors = requests.exceptions
    no_answer = (errors.ConnectionError, errors.Timeout, errors.RetryError, errors.ChunkedEncodingError)

    @wraps(send)
    def watched(self: Any, request: Any, **options: Any) -> Any:
        with outages(no_answer, _request(request.method, request.url, request.headers)) as call:
            response = send(self, request, **options)
            is_stream = options.get("stream") or "event-stream" in response.headers.get("content-type", "")
            call.ended_with(response.status_code, None if is_stream else response.content)
            return response

    return Patch(requests.Session, "send", watched)


def _watch_urllib(outages: Watch) -> Patch:
    send = urllib.request.OpenerDirector.open

    @wraps(send)
    def watched(self: Any, fullurl: Any, data: Any = None, *arguments: Any, **options: Any) -> Any:
        given = urllib.request.Request(fullurl) if isinstance(fullurl, str) else fullurl
        method = getattr(given, "method", None) or (given.get_method() if data is None else "POST")
        request = _request(method, given.full_url, given.headers)
        with outages((OSError, http.client.HTTPException), request) as call:
            try:
                response = send(self, fullurl, data, *arguments, **options)
            except urllib.error.HTTPError as error:
                call.ended_with(error.code)
                raise
            call.ended_with(getattr(response, "status", None) or http.HTTPStatus.OK)
            return response

    return Patch(urllib.request.OpenerDirector, "open", watched)


def _watch_http_client(check: Check) -> Patch:
    """Patch `http.client`, through which urllib and requests send a request's head and then its body."""
    send = http.client.HTTPConnection.send

    @wraps(send)
    def checked(self: http.client.HTTPConnection, data: Any) -> None:
        if url := vars(self).pop("_rolltap_url", None):
            check("urllib or requests", url, data if isinstance(data, bytes) else b"")
        if isinstance(data, bytes) and (head := _HEAD.match(data)):
            target, host = (part.decode("latin-1") for part in head.groups())
            scheme = "https" if self.default_port == http.client.HTTPS_PORT else "http"
            vars(self)["_rolltap_url"] = f"{scheme}://{host}{target}" if target.startswith("/") else target
        send(self, data)

    return Patch(http.client.HTTPConnection, "send", checked)


def _watch_aiohttp(check: Check, outages: Watch) -> Patch:
    request = aiohttp.ClientSession._request

    @wraps(request)
    async def checked(self: aiohttp.ClientSession, method: str, url: Any, **options: Any) -> Any:
        if method.upper() != "POST" or isinstance(self.connector, OwnConnector):
            return await request(self, method, url, **options)
        data = options.get("data")
        if not isinstance(data, bytes | str):
            data = json.dumps(options.get("json"), default=str)
        headers = {**self.headers, **dict(options.get("headers") or {})}
        sent = _request(method, str(self._build_url(url)), headers)
        check("aiohttp", sent.url, data.encode() if isinstance(data, str) else data)
        with outages((aiohttp.ClientConnectionError, TimeoutError), sent) as call:
            try:
                response = await request(self, method, url, **options)
            except aiohttp.ClientResponseError as error:
                call.ended_with(error.status)
                raise
            call.ended_with(response.status)
            return response

    return Patch(aiohttp.ClientSession, "_request", checked)
