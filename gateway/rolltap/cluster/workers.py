"""`rolltap serve --workers N`. Any worker takes a connection, and passes on the calls that are another's."""

import logging
import multiprocessing
import signal
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
from starlette.types import ASGIApp, Receive, Scope, Send

from rolltap.cluster.peers import client
from rolltap.cluster.placement import strays_route
from rolltap.cluster.router import Router
from rolltap.errors import RolltapError, SetupError
from rolltap.logs import configure_logging
from rolltap.server.runner import Server
from rolltap.server.sockets import BACKLOG, listen, url_of
from rolltap.settings import Settings
from rolltap.slots import Slot

logger = logging.getLogger("rolltap")


@dataclass(frozen=True)
class _Post:
    """What one worker is given. The sockets outlive it, so connections wait while it restarts."""

    settings: Settings
    engines: list[str]
    slot: Slot
    public: socket.socket
    private: socket.socket
    private_paths: list[str]


def serve_workers(
    settings: Settings, engines: list[str], count: int, on_ready: Callable[[str], None]
) -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="rolltap-"))
        paths = [str(Path(folder, str(number))) for number in range(count)]
        public = [stack.enter_context(one) for one in listen(settings, count)]
        private = [
            stack.enter_context(socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG))
            for path in paths
        ]
        posts = [_Post(settings, engines, Slot(n, count), public[n], private[n], paths) for n in range(count)]
        _supervise(posts, lambda: on_ready(url_of(public[0])))


def _supervise(posts: list[_Post], on_ready: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workers: list[BaseProcess] = []
    try:
        for report in [_start(post, workers) for post in posts]:
            _await_ready(report)
        on_ready()
        while True:
            ended = wait([worker.sentinel for worker in workers])
            for worker in [worker for worker in workers if worker.sentinel in ended]:
                worker.join()
                logger.error("Worker %s ended with %s, and is restarted.", worker.name, worker.exitcode)
                workers.remove(worker)
                _await_ready(_start(posts[int(worker.name)], workers))
    except KeyboardInterrupt:
        return
    finally:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()


def _start(post: _Post, workers: list[BaseProcess]) -> Connection:
    context = multiprocessing.get_context("spawn")
    report, reporting = context.Pipe(duplex=False)
    with reporting:
        worker = context.Process(target=_work, args=(post, reporting), name=str(post.slot.number))
        worker.start()
    workers.append(worker)
    return report


def _await_ready(report: Connection) -> None:
    with report:
        try:
            failure = report.recv()
        except EOFError:
            failure = "A worker ended as it started. The log says why."
    if failure:
        raise SetupError(failure)


def _work(post: _Post, report: Connection) -> None:
    configure_logging(post.settings.log_format)
    try:
        server = Server(post.settings, post.engines, sockets=[post.public, post.private], slot=post.slot)
    except RolltapError as error:
        report.send(str(error))
        sys.exit(1)
    server.app.routes.append(strays_route(server.service.registry, post.slot, post.settings.admin_key))
    server.guard.app = _Front(post, server.app)

    def follow_supervisor() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            server.stop()

    threading.Thread(target=follow_supervisor, daemon=True).start()
    server.tune_process()
    server.run_until_stopped(lambda: report.send(None))


class _Front:
    """Routes what comes from outside. What comes from another worker has been routed already."""

    def __init__(self, post: _Post, app: ASGIApp) -> None:
        self.count = post.slot.of
        self._paths = post.private_paths
        self._clients: dict[int, aiohttp.ClientSession] = {}
        self._app = app
        self._router = Router(self, post.settings.admin_key, (post.slot.number, app))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A Unix socket has no port.
        public = scope["type"] == "http" and scope["server"] and scope["server"][1] is not None
        await (self._router if public else self._app)(scope, receive, send)
        if scope["type"] == "lifespan":
            await self.aclose()

    async def reach(self, number: int, *, again: bool) -> tuple[aiohttp.ClientSession, str]:
        if number not in self._clients:
            self._clients[number] = client(aiohttp.UnixConnector(self._paths[number], limit=0))
        return self._clients[number], "http://localhost"

    async def aclose(self) -> None:
        for http in self._clients.values():
            await http.close()
