"""Runs the worker processes of `rolltap serve --workers N`, and restarts any that ends."""

import logging
import multiprocessing
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import aiohttp
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rolltap.config import GatewayConfig
from rolltap.errors import GatewayStopping, RolltapError, SetupError
from rolltap.server.cluster.handoff import Handoff, HandoffProtocol
from rolltap.server.cluster.placement import Placement
from rolltap.server.cluster.router import Router
from rolltap.server.forwarding import client
from rolltap.server.server import Server
from rolltap.server.sockets import BACKLOG, listen, url_of
from rolltap.sessions.ids import Slot
from rolltap.utils.logs import configure_logging

logger = logging.getLogger("rolltap")

# The delay keeps a worker that cannot start from using a whole core on restarts.
_RESTART_DELAY_SECONDS = 1


@dataclass(frozen=True)
class WorkerSpec:
    """Holds a worker's settings and sockets. The sockets outlive it, so connections wait for a restart."""

    config: GatewayConfig
    slot: Slot
    public: socket.socket
    # Requests are relayed to this worker's socket, and to every worker's path.
    private: socket.socket
    private_paths: list[str]
    # Connections are handed to this worker's inbox, and to any worker through its outbox.
    inbox: socket.socket
    outboxes: list[socket.socket]


def work(spec: WorkerSpec, report: Pipe) -> None:
    configure_logging(spec.config.log_format)
    try:
        worker = Worker(spec)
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
    def __init__(self, spec: WorkerSpec) -> None:
        self.count = spec.slot.of
        self._spec = spec
        self._clients: dict[int, aiohttp.ClientSession] = {}
        self._placement = Placement(self.count, spec.config, lambda key: self.backend.registry.knows(key))
        others = {number: outbox for number, outbox in enumerate(spec.outboxes) if number != spec.slot.number}
        self._handoff = Handoff(spec.inbox, others, self._placement.owner)
        super().__init__(
            spec.config,
            sockets=[spec.public, spec.private],
            slot=spec.slot,
            front=self._front,
            http=self._connection,
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._handoff.start(lambda: HttpToolsProtocol(self.config, self.server_state, self.lifespan.state))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._handoff.stop()
        await super().shutdown(sockets)
        for http in self._clients.values():
            await http.close()

    async def reach(self, number: int, *, again: bool) -> tuple[aiohttp.ClientSession, str]:
        if again and self.should_exit:
            raise GatewayStopping
        if number not in self._clients:
            self._clients[number] = client(aiohttp.UnixConnector(self._spec.private_paths[number], limit=0))
        return self._clients[number], "http://localhost"

    def _connection(self, **arguments: Any) -> HandoffProtocol:
        return HandoffProtocol(self._handoff, HttpToolsProtocol(**arguments))

    def _front(self, app: ASGIApp) -> ASGIApp:
        router = Router(self, self._placement, self._spec.config.admin_key, (self._spec.slot.number, app))

        async def front(scope: Scope, receive: Receive, send: Send) -> None:
            # What comes from another worker has been routed already, and a Unix socket has no port.
            public = scope["type"] == "http" and scope["server"] and scope["server"][1] is not None
            await (router if public else app)(scope, receive, send)

        return front


def serve_workers(config: GatewayConfig, count: int, on_ready: Callable[[str], None]) -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="rolltap-"))
        paths = [str(Path(folder, str(number))) for number in range(count)]
        public = listen(config, count)
        private = [socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG) for path in paths]
        pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in paths]
        inboxes, outboxes = ([pair[end] for pair in pairs] for end in (0, 1))
        specs = [
            WorkerSpec(config, Slot(n, count), public[n], private[n], paths, inboxes[n], outboxes)
            for n in range(count)
        ]
        workers: list[BaseProcess] = []
        stack.callback(_stop, workers)
        # These close first, so that no connection waits for a worker that has left.
        for open_socket in (*public, *private, *inboxes, *outboxes):
            stack.enter_context(open_socket)
        _supervise(specs, workers, lambda: on_ready(url_of(public[0])))


def _supervise(specs: list[WorkerSpec], workers: list[BaseProcess], on_ready: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for report in [_start(spec, workers) for spec in specs]:
            if failure := _failure_of(report):
                raise SetupError(failure)
        on_ready()
        while True:
            ended = wait([worker.sentinel for worker in workers])
            for worker in [worker for worker in workers if worker.sentinel in ended]:
                worker.join()
                logger.error("Worker %s ended with %s, and is restarted.", worker.name, worker.exitcode)
                workers.remove(worker)
                if failure := _failure_of(_start(specs[int(worker.name)], workers)):
                    logger.error("%s", failure)
                    time.sleep(_RESTART_DELAY_SECONDS)
    except KeyboardInterrupt:
        return


def _stop(workers: list[BaseProcess]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join()


def _start(spec: WorkerSpec, workers: list[BaseProcess]) -> Pipe:
    context = multiprocessing.get_context("spawn")
    report, reporting = context.Pipe(duplex=False)
    with reporting:
        worker = context.Process(target=work, args=(spec, reporting), name=str(spec.slot.number))
        worker.start()
    workers.append(worker)
    return report


def _failure_of(report: Pipe) -> str | None:
    """Wait until a worker is ready, and return its error if it failed to start."""
    with report:
        try:
            failure: str | None = report.recv()
        except EOFError:
            return "A worker ended as it started. The log says why."
    return failure
