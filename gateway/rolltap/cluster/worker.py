"""One of several workers. It takes any connection, and passes on what is for another's sessions."""

import multiprocessing
import socket
import sys
import threading
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from typing import Any

import aiohttp
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rolltap.cluster.handoff import Connection, Handoff
from rolltap.cluster.placement import Placement
from rolltap.cluster.router import Router
from rolltap.errors import GatewayStopping, RolltapError
from rolltap.logs import configure_logging
from rolltap.server.peers import client
from rolltap.server.runner import Server
from rolltap.settings import Settings
from rolltap.slots import Slot


@dataclass(frozen=True)
class Post:
    """What one worker is given. The sockets outlive it, so connections wait while it restarts."""

    settings: Settings
    engines: list[str]
    slot: Slot
    public: socket.socket
    # Where requests are relayed to it, and to each worker.
    private: socket.socket
    private_paths: list[str]
    # Where connections are handed to it, and to each worker.
    inbox: socket.socket
    outboxes: list[socket.socket]


def work(post: Post, report: Pipe) -> None:
    configure_logging(post.settings.log_format)
    try:
        worker = Worker(post)
    except RolltapError as error:
        report.send(str(error))
        sys.exit(1)

    def follow_supervisor() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            worker.stop()

    threading.Thread(target=follow_supervisor, daemon=True).start()
    worker.tune_process()
    worker.run_until_stopped(lambda: report.send(None))


class Worker(Server):
    def __init__(self, post: Post) -> None:
        self.count = post.slot.of
        self._post = post
        self._clients: dict[int, aiohttp.ClientSession] = {}
        self._placement = Placement(self.count, post.settings, spread_keyless=True)
        others = {number: one for number, one in enumerate(post.outboxes) if number != post.slot.number}
        self._handoff = Handoff(post.inbox, others, self._placement.owner)
        super().__init__(
            post.settings,
            post.engines,
            sockets=[post.public, post.private],
            slot=post.slot,
            front=self._front,
            http=self._connection,
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._handoff.start(lambda: HttpToolsProtocol(self.config, self.server_state, self.lifespan.state))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._handoff.stop()
        await super().shutdown(sockets)
        await self.aclose()

    async def reach(self, number: int, *, again: bool) -> tuple[aiohttp.ClientSession, str]:
        if again and self.should_exit:
            raise GatewayStopping
        if number not in self._clients:
            self._clients[number] = client(aiohttp.UnixConnector(self._post.private_paths[number], limit=0))
        return self._clients[number], "http://localhost"

    async def aclose(self) -> None:
        for http in self._clients.values():
            await http.close()

    def _connection(self, **arguments: Any) -> Connection:
        return Connection(self._handoff, HttpToolsProtocol(**arguments))

    def _front(self, app: ASGIApp) -> ASGIApp:
        router = Router(self, self._placement, self._post.settings.admin_key, (self._post.slot.number, app))

        async def front(scope: Scope, receive: Receive, send: Send) -> None:
            # What comes from another worker has been routed already, and a Unix socket has no port.
            public = scope["type"] == "http" and scope["server"] and scope["server"][1] is not None
            await (router if public else app)(scope, receive, send)

        return front
