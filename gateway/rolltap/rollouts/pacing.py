"""Rate limits, backoff, and HTTP connections for thousands of concurrent rollouts."""

import asyncio
import random
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from rolltap.addresses import KEEP_ALIVE, is_loopback_url
from rolltap.errors import SetupError
from rolltap.rollouts import defaults

_IDLE_CONNECTIONS = 256


@dataclass(frozen=True)
class Rates:
    """Calls a second."""

    start: float = defaults.START_RATE
    poll: float = defaults.POLL_RATE
    stop: float = defaults.STOP_RATE
    # The longest wait between two polls of one job, in seconds.
    poll_interval: float = 5

    def __post_init__(self) -> None:
        if not all(value > 0 for value in vars(self).values()):
            raise SetupError("The start, poll and stop rates and the poll interval must be above zero.")


@dataclass
class _Schedule:
    # When the next call may go, by `time.monotonic`.
    free_at: float = 0.0


_SHARED_SCHEDULES: defaultdict[str, _Schedule] = defaultdict(_Schedule)


class RateLimit:
    """Spaces calls evenly, in the order in which they ask. Limits `shared_as` one name share their turns."""

    def __init__(self, per_second: float, *, shared_as: str | None = None) -> None:
        self._gap = 1 / per_second
        self._schedule = _Schedule() if shared_as is None else _SHARED_SCHEDULES[shared_as]
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        """A turn is taken only when it comes, so a call that is cancelled holds up no other."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        if len(self._waiting) == 1:
            self._schedule.free_at = max(self._schedule.free_at, time.monotonic())
            self._release()
        await turn

    def _release(self) -> None:
        now, schedule = time.monotonic(), self._schedule
        while self._waiting and (self._waiting[0].done() or schedule.free_at <= now):
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                schedule.free_at += self._gap
        if self._waiting:
            asyncio.get_running_loop().call_later(schedule.free_at - now, self._release)


def backoff(first: float, longest: float) -> Iterator[float]:
    """Growing delays, jittered so that rollouts that fail together do not retry together."""
    delay = min(first, longest)
    while True:
        yield delay * random.uniform(0.5, 1)
        delay = min(delay * 2, longest)


async def _keep_alive(event: str, details: dict[str, Any]) -> None:
    """httpx's own `socket_options` need a transport, and with one it ignores the proxy variables."""
    if event == "connection.connect_tcp.complete":
        for option in KEEP_ALIVE:
            details["return_value"].get_extra_info("socket").setsockopt(*option)


class Connections:
    """A client for each call in flight. One httpx pool would scan all its connections on every call."""

    def __init__(self, url: str) -> None:
        self._tls = httpx.create_ssl_context()
        self._use_proxies = not is_loopback_url(url)
        self._idle: list[httpx.AsyncClient] = []

    async def send(self, request: httpx.Request, *, patience: float | None) -> httpx.Response:
        """`patience` is how many seconds the answer may take. None leaves that to the caller's deadline."""
        request.extensions["timeout"] = httpx.Timeout(30, read=patience).as_dict()
        request.extensions["trace"] = _keep_alive
        client = (
            self._idle.pop()
            if self._idle
            else httpx.AsyncClient(verify=self._tls, trust_env=self._use_proxies)
        )
        try:
            return await client.send(request)
        finally:
            if len(self._idle) < _IDLE_CONNECTIONS:
                self._idle.append(client)
            else:
                await client.aclose()

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()
