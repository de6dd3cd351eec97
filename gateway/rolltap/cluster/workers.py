"""`rolltap serve --workers N`: the supervisor, which holds the sockets and restarts workers that die."""

import logging
import multiprocessing
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory

from rolltap.cluster.worker import Post, work
from rolltap.errors import SetupError
from rolltap.server.sockets import BACKLOG, listen, url_of
from rolltap.settings import Settings
from rolltap.slots import Slot

logger = logging.getLogger("rolltap")

# So that a worker that cannot start does not take a core by trying.
_RESTART_DELAY_SECONDS = 1


def serve_workers(
    settings: Settings, engines: list[str], count: int, on_ready: Callable[[str], None]
) -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory(prefix="rolltap-"))
        paths = [str(Path(folder, str(number))) for number in range(count)]
        public = listen(settings, count)
        private = [socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG) for path in paths]
        pairs = [socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in paths]
        inboxes, outboxes = ([pair[end] for pair in pairs] for end in (0, 1))
        posts = [
            Post(settings, engines, Slot(n, count), public[n], private[n], paths, inboxes[n], outboxes)
            for n in range(count)
        ]
        workers: list[BaseProcess] = []
        stack.callback(_stop, workers)
        # These close first, so that no connection waits for a worker that has left.
        for one in (*public, *private, *inboxes, *outboxes):
            stack.enter_context(one)
        _supervise(posts, workers, lambda: on_ready(url_of(public[0])))


def _supervise(posts: list[Post], workers: list[BaseProcess], on_ready: Callable[[], None]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for report in [_start(post, workers) for post in posts]:
            if failure := _failure_of(report):
                raise SetupError(failure)
        on_ready()
        while True:
            ended = wait([worker.sentinel for worker in workers])
            for worker in [worker for worker in workers if worker.sentinel in ended]:
                worker.join()
                logger.error("Worker %s ended with %s, and is restarted.", worker.name, worker.exitcode)
                workers.remove(worker)
                if failure := _failure_of(_start(posts[int(worker.name)], workers)):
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


def _start(post: Post, workers: list[BaseProcess]) -> Connection:
    context = multiprocessing.get_context("spawn")
    report, reporting = context.Pipe(duplex=False)
    with reporting:
        worker = context.Process(target=work, args=(post, reporting), name=str(post.slot.number))
        worker.start()
    workers.append(worker)
    return report


def _failure_of(report: Connection) -> str | None:
    """Waits until a worker is ready, or has failed to start."""
    with report:
        try:
            failure: str | None = report.recv()
        except EOFError:
            return "A worker ended as it started. The log says why."
    return failure
