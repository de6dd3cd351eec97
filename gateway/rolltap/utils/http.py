"""Handles loopback addresses, proxies, API keys, TCP keep-alive, and thousands of concurrent requests."""

import base64
import ipaddress
import os
import re
import socket
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import httpx
from yarl import URL

from rolltap.errors import SetupError

# A silent connection is probed: a NAT gateway forgets it after 350 s, and a host may have vanished.
_KEEP_ALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    # macOS has another name for the idle time.
    (socket.IPPROTO_TCP, getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE"), 30),  # noqa: B009
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 6),
]
_PROXY = re.compile(r"https?://(?:[^/?#]*@)?(?:[\w.-]+|\[[\w:.]+\])(?::\d{1,5})?/?")
_HEADER_BYTES = 64 << 10
_UNSENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)
# Loading the certificates takes tens of milliseconds, so clients share them.
_tls = cache(httpx.create_ssl_context)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_loopback_url(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def proxy_for(url: str) -> str | None:
    """Return the proxy that the environment names for a URL. Calls to loopback use none.

    aiohttp's `trust_env` would also read ~/.netrc on each call, and fail if that clashed with a call's key.
    """
    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or is_loopback_url(url) or proxy_bypass(parts.netloc.rpartition("@")[2]):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not _PROXY.fullmatch(proxy):
        # It is not quoted, since it may hold a password.
        raise SetupError(
            "The proxy in HTTP_PROXY, HTTPS_PROXY or ALL_PROXY must be like http://user:password@host:3128, "
            "with any / ? or # in the password percent-encoded."
        )
    return proxy


def key_in(variable: str | None, flag: str) -> str:
    """Return the API key in the variable that `flag` names, or a placeholder if it names none."""
    if variable is None:
        return "EMPTY"
    if key := os.environ.get(variable, "").strip():
        return key
    raise SetupError(f"The variable that {flag} names is not set. Export the provider's key in it.")


def without_key(text: str, key: str) -> str:
    # A very short key is a placeholder, and would match ordinary words.
    return text.replace(key, "***") if len(key) > 7 else text


def retry_after(response: httpx.Response) -> float | None:
    """Return the seconds that a response asks its client to wait, if it asks."""
    text = response.headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(response.headers.get("retry-after-ms", "")) / 1000)
    with suppress(ValueError):
        return max(0, float(text))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(text).timestamp() - time.time())
    return None


class OwnConnector(aiohttp.TCPConnector):
    """Connects Rolltap's own calls, as opposed to an agent's, with no limit on connections."""

    def __init__(self) -> None:
        # Engines drop a connection that has been idle for 5 s.
        super().__init__(limit=0, keepalive_timeout=4, ssl=_tls(), socket_factory=_socket)


def client_session(connector: aiohttp.BaseConnector | None = None, **options: Any) -> aiohttp.ClientSession:
    """Return a session that keeps no cookies, and leaves the wait for an answer to its caller."""
    return aiohttp.ClientSession(
        connector=connector or OwnConnector(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
        max_field_size=_HEADER_BYTES,
        cookie_jar=aiohttp.DummyCookieJar(),
        **options,
    )


def httpx_client(url: str, **options: Any) -> httpx.AsyncClient:
    """Return a client for calls to this URL. Calls to loopback use no proxy."""
    return httpx.AsyncClient(verify=_tls(), trust_env=not is_loopback_url(url), **options)


def _socket(address: aiohttp.AddrInfoType) -> socket.socket:
    connection = socket.socket(*address[:3])
    for option in _KEEP_ALIVE:
        connection.setsockopt(*option)
    return connection


class Connections:
    """Sends httpx's requests to one server with aiohttp, which takes far less CPU time for each."""

    def __init__(self, url: str) -> None:
        self._proxy = proxy_for(url)
        self._http: aiohttp.ClientSession | None = None

    async def send(self, request: httpx.Request, *, read_timeout: float | None) -> httpx.Response:
        """Send a request, and wait `read_timeout` seconds for the response, or without limit if None.

        Raises httpx.ConnectError if the request was not sent, and another RequestError if it may have been.
        """
        self._http = self._http or client_session(proxy=self._proxy, auto_decompress=False)
        headers = {"accept-encoding": "gzip", **request.headers}
        if request.url.userinfo:
            # aiohttp would take only Latin-1 in a URL's password.
            login = f"{request.url.username}:{request.url.password}".encode()
            headers["authorization"] = f"Basic {base64.b64encode(login).decode()}"
        try:
            async with self._http.request(
                request.method,
                # A signature covers the path as it is quoted.
                URL(str(request.url), encoded=True).with_user(None),
                headers=headers,
                data=request.content or None,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=read_timeout),
            ) as response:
                content = await response.read()
        except aiohttp.ClientError as error:
            # The error's `repr` would show the request's headers and the proxy's password.
            message = str(error) or type(error).__name__
            raise (httpx.ConnectError if isinstance(error, _UNSENT) else httpx.ReadError)(message) from None
        return httpx.Response(response.status, headers=response.raw_headers, content=content, request=request)

    async def aclose(self) -> None:
        http, self._http = self._http, None
        if http:
            await http.close()
