"""Passes agents' calls on to a provider, and keeps their conversations as sessions without tokens."""

import asyncio
import inspect
import logging
import socket
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar, overload
from urllib.parse import urlsplit

import aiohttp
import httpx
import pyarrow as pa
from aiohttp import web
from yarl import URL

from rolltap.chat import FinishReason
from rolltap.config import GatewayConfig
from rolltap.errors import RolltapError, StoreUnavailable
from rolltap.protocols.exchanges import PATHS, Exchange, Exchanges
from rolltap.protocols.quirks import is_claude_code, label_of
from rolltap.server.calls import LiveSession
from rolltap.server.metrics import GatewayMetrics
from rolltap.server.registry import SessionRegistry
from rolltap.server.sockets import BACKLOG
from rolltap.sessions.ids import ALONE
from rolltap.sessions.matching import find_parent
from rolltap.sessions.records import (
    MAIN_LABEL,
    UNRECORDED_CALLS,
    Outcome,
    Recorded,
    Rewarded,
    RewardRecord,
    SessionSpec,
    SessionSummary,
    Turn,
)
from rolltap.sessions.rewards import Reward, reply_named
from rolltap.store.rows import NO_TOKENIZER, Provenance, to_batches
from rolltap.store.writer import StoreWriter
from rolltap.utils.http import is_loopback_url

logger = logging.getLogger("rolltap")

T = TypeVar("T")

_NOT_PASSED_ON = {
    *("host", "connection", "keep-alive", "transfer-encoding", "expect", "content-length"),
    *("accept-encoding", "content-encoding"),
}


class Recorder:
    """It has a thread and an event loop of its own, since an agent may block the driver's."""

    def __init__(self, provider_url: str, config: GatewayConfig, host: str) -> None:
        provenance = Provenance(config.model, NO_TOKENIZER, NO_TOKENIZER)
        self._store = StoreWriter(config.store, provenance, journal=config.journal)
        self._registry = SessionRegistry(self._store, config, time.monotonic, ALONE, GatewayMetrics())
        self._provider = urlsplit(provider_url)
        self._socket = socket.create_server((host, 0), backlog=BACKLOG)
        self._address = f"127.0.0.1:{self._socket.getsockname()[1]}"
        self._issued: set[str] = set()
        self._exchanges: dict[str, Exchanges] = {}
        self._unrecorded: Counter[str] = Counter()
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_until_complete, args=[self._serve()], name="rolltap-recorder", daemon=True
        )
        self._thread.start()

    async def open(self, spec: SessionSpec) -> str:
        """Returns the agent's base URL: the provider's path, behind the session's ID."""
        name = (await self._run(lambda: self._registry.open(spec))).id
        self._issued.add(name)
        self._exchanges[name] = Exchanges()
        return self._provider._replace(
            scheme="http", netloc=self._address, path=f"/{name}{self._provider.path}"
        ).geturl()

    async def summary(self, session_id: str) -> SessionSummary:
        return await self._run(lambda: self._registry.summary(session_id))

    async def finish(self, session_id: str, outcome: Outcome) -> SessionSummary:
        summary = await self._run(lambda: self._registry.finish(session_id, outcome))
        self._exchanges.pop(session_id, None)
        return summary

    async def reward(self, session_id: str, reward: Reward) -> None:
        await self._run(lambda: self._registry.reward(session_id, reward))

    async def rows(self, session_id: str) -> pa.Table:
        async def fetch() -> pa.Table:
            stored = await self._store.shard_rows(session_id)
            return stored or pa.Table.from_batches(to_batches([self._registry.in_memory(session_id)]))

        return await self._run(fetch)

    async def flush(self) -> None:
        await self._run(self._store.flush)

    async def aclose(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        await asyncio.to_thread(self._thread.join)
        self._loop.close()

    @overload
    async def _run(self, work: Callable[[], Awaitable[T]]) -> T: ...
    @overload
    async def _run(self, work: Callable[[], T]) -> T: ...
    async def _run(self, work: Callable[[], Awaitable[T] | T]) -> T:
        async def run() -> T:
            value = work()
            return await value if inspect.isawaitable(value) else value

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), self._loop))

    async def _serve(self) -> None:
        application = web.Application(client_max_size=0)
        application.router.add_route("*", "/{session}{rest:.*}", self._pass_on)
        server = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await server.setup()
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=httpx.create_ssl_context()),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=not is_loopback_url(self._provider.geturl()),
        ) as self._http:
            await web.SockSite(server, self._socket, backlog=BACKLOG).start()
            while not self._closing.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._closing.wait(), 1)
                try:
                    await self._store.publish()
                except StoreUnavailable as error:
                    logger.error("%s", error)
            await server.cleanup()
        self._store.close()

    async def _pass_on(self, request: web.Request) -> web.StreamResponse:
        name = request.match_info["session"]
        if name not in self._issued:
            raise web.HTTPNotFound
        origin = f"{self._provider.scheme}://{self._provider.netloc}"
        url = URL(origin + request.raw_path.removeprefix(f"/{name}"), encoded=True)
        headers = [pair for pair in request.headers.items() if pair[0].lower() not in _NOT_PASSED_ON]
        body = await request.read()
        started_at = time.time()
        response = web.StreamResponse()
        parts = []
        try:
            async with self._http.request(request.method, url, headers=headers, data=body or None) as reply:
                response.set_status(reply.status)
                response.headers.extend(
                    [pair for pair in reply.headers.items() if pair[0].lower() not in _NOT_PASSED_ON]
                )
                await response.prepare(request)
                async for data in reply.content.iter_any():
                    parts.append(data)
                    await response.write(data)
        except (aiohttp.ClientError, TimeoutError, ConnectionError) as error:
            if not response.prepared:
                return web.json_response(
                    {"error": {"message": f"Cannot reach {origin}: {error}"}}, status=502
                )
            # The agent must see the reply break off.
            if request.transport:
                request.transport.abort()
        finally:
            # Also after a cancellation: some clients hang up as soon as they have a stream's last event.
            if parts and response.status == 200 and request.method == "POST" and request.path.endswith(PATHS):
                self._keep(name, request, body, b"".join(parts), started_at)
        return response

    def _keep(self, name: str, request: web.Request, body: bytes, answer: bytes, started_at: float) -> None:
        session = self._registry.get(name)
        exchanges = self._exchanges.get(name)
        if session is None or exchanges is None:
            return
        try:
            turn = _turn(session, request, exchanges.read(request.path, body, answer), started_at)
            self._registry.record(session, Recorded(name, [turn]))
        except RolltapError as error:
            if not self._unrecorded:
                logger.warning("A call to the provider is not in its rollout's conversation. %s", error)
            self._unrecorded[name] += 1
            record = RewardRecord(name, time.time(), metrics={UNRECORDED_CALLS: self._unrecorded[name]})
            self._registry.record(session, Rewarded(name, record))


def _turn(session: LiveSession, request: web.Request, exchange: Exchange, started_at: float) -> Turn:
    chat = exchange.request
    match = find_parent(session, chat.messages, chat.inputs, by_call_id=is_claude_code(request.headers))
    parent = match.parent.turn if match.parent else None
    label = request.headers.get("x-rolltap-label") or label_of(request.headers, chat)
    finish_reason: FinishReason = "tool_calls" if exchange.reply.tool_calls else "stop"
    return Turn(
        index=len(session.nodes),
        parent=parent.index if parent else None,
        inputs=None if parent else chat.inputs,
        messages=chat.messages[match.start :],
        reply=exchange.reply,
        label=label or (parent.label if parent else MAIN_LABEL),
        prompt=b"",
        standalone=parent is None,
        sampled=b"",
        logprobs=b"",
        versions=[],
        finish_reason="length" if exchange.truncated else finish_reason,
        sampling="{}",
        logprob_mode="raw",
        started_at=started_at,
        seconds=time.time() - started_at,
        request=b"",
        reply_id=reply_named(exchange.reply_id) or exchange.reply_id,
    )
