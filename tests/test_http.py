"""Rolltap's own calls go through the proxy that the environment names, and as they were written."""

import base64
import gzip
import os
import socket
from contextlib import aclosing

import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rolltap.utils import http
from rolltap.utils.http import Connections, proxy_for


@pytest.fixture(autouse=True)
def _no_proxy_of_this_machine(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def server():
    async def echo(request):
        if request.path == "/drop":
            request.transport.close()
        body = f"{request.raw_path} {request.headers.get('authorization')} {await request.text()}"
        return web.Response(body=gzip.compress(body.encode()), headers={"Content-Encoding": "gzip"})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", echo)
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"http://127.0.0.1:{server.port}"


async def send(url):
    request = httpx.Request("POST", url, headers={"Authorization": "Bearer made-up"}, content=b"body")
    async with aclosing(Connections(url)) as connections:
        return await connections.send(request, read_timeout=None)


@pytest.mark.parametrize(
    ("variables", "url", "proxy"),
    [
        ({"HTTPS_PROXY": "http://proxy:1"}, "https://a.invalid/v1", "http://proxy:1"),
        ({"HTTPS_PROXY": "http://proxy:1"}, "http://a.invalid/v1", None),
        ({"all_proxy": "proxy:1"}, "http://a.invalid/v1", "http://proxy:1"),
        ({"all_proxy": "proxy:1"}, "http://localhost:8100", None),
        ({"all_proxy": "proxy:1", "NO_PROXY": ".a.invalid"}, "https://me:secret@b.a.invalid:8/v1", None),
    ],
)
def test_the_environment_names_the_proxy(monkeypatch, variables, url, proxy):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert proxy_for(url) == proxy


async def test_a_signed_path_is_sent_as_it_is_quoted(server):
    assert (
        await send(f"{server}/arn%3Aaws%2Fdemo?a=b%2Fc")
    ).text == "/arn%3Aaws%2Fdemo?a=b%2Fc Bearer made-up body"


async def test_a_password_in_the_address_may_be_any_text(server):
    login = base64.b64encode("me:€/".encode()).decode()
    assert (await send(server.replace("://", "://me:%E2%82%AC%2F@"))).text == f"/ Basic {login} body"


async def test_a_call_through_a_proxy_keeps_its_key_whatever_netrc_says(server, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("default login anonymous password made-up-too")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HTTP_PROXY", server)
    assert (await send("http://agent.invalid/go")).text.endswith("/go Bearer made-up body")


async def test_a_call_that_was_never_sent_is_told_from_one_that_may_have_run(server, monkeypatch):
    with pytest.raises(httpx.ReadError):
        await send(f"{server}/drop")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTP_PROXY", f"http://me:hunter2@127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(httpx.ConnectError) as caught:
            await send("http://agent.invalid/go")
    assert "hunter2" not in repr(caught.value)


async def test_a_connection_that_waits_for_a_handler_is_kept_alive_by_tcp(server, monkeypatch):
    open_socket, kept_alive = http._socket, []

    def watched(address):
        connection = open_socket(address)
        kept_alive.append(bool(connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)))
        return connection

    monkeypatch.setattr(http, "_socket", watched)
    await send(server)
    assert kept_alive == [True]
