"""Moves a client's connection to the worker that has its session, which costs far less than relaying it."""

import asyncio
import logging
import socket
from collections.abc import Callable
from typing import Any, cast
from urllib.parse import unquote

from starlette.requests import Request
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

logger = logging.getLogger("rolltap")

# Only this much of a request is read before its worker is known. It travels with the connection.
HEAD_BYTES = 4096
_READ_BYTES = 256 << 10


class Handoff:
    """Sends connections to other workers, and receives theirs, over Unix sockets."""

    def __init__(
        self, inbox: socket.socket, outboxes: dict[int, socket.socket], owner: Callable[[Request], int | None]
    ) -> None:
        """Take the other workers' `outboxes` by number. `owner` returns None if only a body could tell."""
        self._inbox = inbox
        self._outboxes = outboxes
        self._owner = owner
        self._arriving: set[asyncio.Task[Any]] = set()
        self.buffer = memoryview(bytearray(_READ_BYTES))
        for end in (inbox, *outboxes.values()):
            end.setblocking(False)

    def start(self, new_protocol: Callable[[], HttpToolsProtocol]) -> None:
        asyncio.get_running_loop().add_reader(self._inbox, self._receive, new_protocol)

    def stop(self) -> None:
        asyncio.get_running_loop().remove_reader(self._inbox)
        for end in (self._inbox, *self._outboxes.values()):
            end.close()
        self._outboxes = {}

    def send(self, start: bytes, transport: asyncio.Transport) -> bool:
        """Hand a connection to the worker that owns its request. Returns False if it stays here."""
        request = _head(start)
        owner = self._owner(request) if request is not None else None
        if owner is None or owner not in self._outboxes:
            return False
        try:
            socket.send_fds(self._outboxes[owner], [start], [transport.get_extra_info("socket").fileno()])
        except OSError:
            return False
        return True

    def _receive(self, new_protocol: Callable[[], HttpToolsProtocol]) -> None:
        try:
            start, descriptors, _, _ = socket.recv_fds(self._inbox, HEAD_BYTES, 1)
        except BlockingIOError:
            return
        if not descriptors:
            logger.error("A connection was lost, as this worker has too many files open. Raise `ulimit -n`.")
            return
        arriving = asyncio.get_running_loop().connect_accepted_socket(
            lambda: HandoffProtocol(self, new_protocol(), start), socket.socket(fileno=descriptors[0])
        )
        task = asyncio.create_task(arriving)
        self._arriving.add(task)
        task.add_done_callback(self._arriving.discard)


class HandoffProtocol(asyncio.BufferedProtocol):
    """Stands before uvicorn's protocol, and sees the start of each request first."""

    def __init__(self, handoff: Handoff, http: HttpToolsProtocol, start: bytes = b"") -> None:
        self._handoff = handoff
        self._http = http
        self._start = start
        # The last finished request. While it is unchanged, incoming bytes belong to a request in progress.
        self._last_request: object = self

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # What comes over a Unix socket has been routed already.
        self._public = transport.get_extra_info("socket").family != socket.AF_UNIX
        self._http.connection_made(self._transport)
        if self._start:
            self._feed(self._start)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._handoff.buffer[:HEAD_BYTES] if self._between_requests() else self._handoff.buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._handoff.buffer[:nbytes])
        if nbytes <= HEAD_BYTES and self._between_requests() and self._handoff.send(data, self._transport):
            self._transport.abort()
        else:
            self._feed(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._http.connection_lost(error)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()

    def _feed(self, data: bytes) -> None:
        if self._is_idle():
            self._last_request = self._http.cycle
        self._http.data_received(data)

    def _is_idle(self) -> bool:
        cycle = self._http.cycle
        return cycle is None or (cycle.response_complete and not cycle.more_body)

    def _between_requests(self) -> bool:
        fresh = self._is_idle() and self._http.cycle is not self._last_request
        return self._public and fresh and not self._transport.get_write_buffer_size()


def _head(start: bytes) -> Request | None:
    """Parse a request's head, or return None if a part of it has not arrived."""
    head, ended, _ = start.partition(b"\r\n\r\n")
    first, *lines = head.split(b"\r\n")
    if not ended or first.count(b" ") != 2:
        return None
    path = unquote(first.split(b" ")[1].partition(b"?")[0])
    fields = (line.partition(b":") for line in lines)
    headers = [(name.lower(), value.strip()) for name, _, value in fields]
    return Request({"type": "http", "path": path, "headers": headers})
