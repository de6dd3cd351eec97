"""Implements InvokeAgentRuntime and StopRuntimeSession over any kind of compute."""

import asyncio
import logging
import math
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, Protocol

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from rolltap.errors import RolltapError, SetupError

_STATUSES = {
    "ValidationException": 400,
    "ServiceQuotaExceededException": 402,
    "ResourceNotFoundException": 404,
    "RuntimeClientError": 424,
    "ThrottlingException": 429,
    "InternalServerException": 500,
}
DEFAULT_ARN = "arn:aws:bedrock-agentcore:us-west-2:123456789012:runtime/local-0000000000"

_RUNTIME_HEADERS = "x-amzn-bedrock-agentcore-runtime-"
_SESSION_HEADER = f"{_RUNTIME_HEADERS}session-id"
_MAX_PAYLOAD_BYTES = 100_000_000
_PINGS_PER_IDLE_TIMEOUT = 10

logger = logging.getLogger(__name__)


class ServiceError(RolltapError):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.status = _STATUSES[code]


class ComputeFailed(ServiceError):
    """A session's machine did not start, or has gone."""

    def __init__(self, message: str) -> None:
        super().__init__("RuntimeClientError", message)


class Compute(Protocol):
    """Runs one session's app. Launching or invoking it raises `ComputeFailed` if it is beyond use."""

    async def invoke(self, body: bytes, headers: Mapping[str, str]) -> Response: ...

    async def busy(self) -> bool: ...

    async def stop(self) -> None: ...


Launch = Callable[[str], Awaitable[Compute]]


class _Session:
    def __init__(self, session_id: str, launch: Launch, watch: Callable[["_Session"], Awaitable[None]]):
        self.id = session_id
        self.cold = True
        self.calls = 0
        self.last_active = time.monotonic()
        self._launch = asyncio.ensure_future(launch(session_id))
        self._watch = asyncio.ensure_future(watch(self))

    async def compute(self) -> Compute:
        # Unlike a plain await, this leaves the launch running if the caller is cancelled.
        await asyncio.wait([self._launch])
        if self._launch.cancelled():
            raise ComputeFailed("The session was stopped while it was starting.")
        return self._launch.result()

    async def stop(self) -> None:
        self._watch.cancel()
        self._launch.cancel()
        await asyncio.wait([self._launch])
        if not self._launch.cancelled() and self._launch.exception() is None:
            await self._launch.result().stop()


class DataPlane:
    """Emulates one agent runtime. `app` serves it, and does not check signatures."""

    def __init__(
        self,
        launch: Launch,
        *,
        throttle_rate: float = 0.0,
        cold_start_fault_rate: float = 0.0,
        max_sessions: int | None = None,
        idle_timeout: float = 900,
        seed: int = 0,
    ) -> None:
        for flag, rate in (("throttle", throttle_rate), ("cold-start-fault", cold_start_fault_rate)):
            if not 0 <= rate <= 1:
                raise SetupError(f"--{flag}-rate must be from 0 to 1, not {rate:g}. For 5%, give 0.05.")
        if not 0 < idle_timeout < math.inf:
            raise SetupError(f"--idle-timeout must be a number of seconds above 0, not {idle_timeout:g}.")
        self.arn = DEFAULT_ARN
        self._launch = launch
        self._throttle_rate = throttle_rate
        self._cold_start_fault_rate = cold_start_fault_rate
        self._max_sessions = max_sessions
        self._idle_timeout = idle_timeout
        self._random = random.Random(seed)
        self._sessions: dict[str, _Session] = {}
        self._stopping: set[asyncio.Task[None]] = set()
        self._closed = False
        self.app = Starlette(
            routes=[
                Route("/runtimes/{arn:path}/invocations", self._invoke, methods=["POST"]),
                Route("/runtimes/{arn:path}/stopruntimesession", self._stop, methods=["POST"]),
                Route("/sessions", self._list),
            ],
            exception_handlers={ServiceError: _report, ClientDisconnect: _ignore},
        )

    async def close(self) -> None:
        """Stop every session, and start no more."""
        self._closed = True
        for session in list(self._sessions.values()):
            self._end(session)
        if self._stopping:
            await asyncio.wait(self._stopping)

    async def _list(self, _: Request) -> Response:
        return JSONResponse({"running": list(self._sessions)})

    async def _invoke(self, request: Request) -> ASGIApp:
        body = await request.body()
        session_id = self._admit(request)
        if len(body) > _MAX_PAYLOAD_BYTES:
            raise ServiceError("ValidationException", "The payload is over 100 MB. Send less.")
        session = self._sessions.get(session_id) or self._open(session_id)
        # As on AgentCore, the session is left running, and the caller has to stop it.
        if session.cold and self._random.random() < self._cold_start_fault_rate:
            raise ComputeFailed("An error occurred when starting the runtime (--cold-start-fault-rate).")
        session.cold = False
        return partial(self._relay, session, body, _for_the_app(request.headers))

    async def _relay(
        self, session: _Session, body: bytes, headers: Headers, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Pass a call to the app. It counts as activity until the last byte of its reply, even a stream."""
        session.calls += 1
        try:
            try:
                response = await (await session.compute()).invoke(body, headers)
            except ComputeFailed:
                self._end(session)
                raise
            if response.status_code >= 400:
                # AgentCore is not known to pass on the app's error text, so the emulator does not either.
                raise ServiceError(
                    "RuntimeClientError",
                    f"Received error ({response.status_code}) from runtime. See the runtime's log.",
                )
            response.headers[_SESSION_HEADER] = session.id
            await response(scope, receive, send)
        finally:
            session.calls -= 1
            session.last_active = time.monotonic()

    async def _stop(self, request: Request) -> Response:
        session_id = self._admit(request)
        if session_id not in self._sessions:
            raise ServiceError("ResourceNotFoundException", f"Session {session_id} is not running.")
        if stopping := self._end(self._sessions[session_id]):
            await asyncio.shield(stopping)
        return JSONResponse({}, headers={_SESSION_HEADER: session_id})

    def _admit(self, request: Request) -> str:
        """Return the call's session ID, or raise if the call is invalid or throttled."""
        session_id = request.headers.get(_SESSION_HEADER, "")
        if not 33 <= len(session_id) <= 256:
            raise ServiceError(
                "ValidationException",
                f"runtimeSessionId must have 33 to 256 characters, not {len(session_id)}. "
                "Use a UUID with its hyphens.",
            )
        if (arn := request.path_params["arn"]) != self.arn:
            raise ServiceError(
                "ResourceNotFoundException", f"There is no runtime {arn}. This one is {self.arn}."
            )
        if (qualifier := request.query_params.get("qualifier", "DEFAULT")) != "DEFAULT":
            raise ServiceError(
                "ResourceNotFoundException", f"There is no endpoint {qualifier!r}. Use DEFAULT."
            )
        if self._random.random() < self._throttle_rate:
            raise ServiceError("ThrottlingException", "Rate exceeded (--throttle-rate).")
        return session_id

    def _open(self, session_id: str) -> _Session:
        if self._closed:
            raise ServiceError("InternalServerException", "The runtime is shutting down.")
        if self._max_sessions is not None and len(self._sessions) >= self._max_sessions:
            raise ServiceError(
                "ServiceQuotaExceededException",
                f"The quota of {self._max_sessions} sessions is in use. Stop one, or raise --max-sessions.",
            )
        session = self._sessions[session_id] = _Session(session_id, self._launch, self._end_when_idle)
        return session

    async def _end_when_idle(self, session: _Session) -> None:
        try:
            compute = await session.compute()
        except ComputeFailed as error:
            logger.warning("Session %s: %s", session.id, error)
        else:
            session.last_active = time.monotonic()
            while session.calls or time.monotonic() - session.last_active < self._idle_timeout:
                await asyncio.sleep(self._idle_timeout / _PINGS_PER_IDLE_TIMEOUT)
                if await compute.busy():
                    session.last_active = time.monotonic()
        self._end(session)

    def _end(self, session: _Session) -> asyncio.Task[None] | None:
        """Begin to stop the session, unless that has begun. From now on, its ID starts fresh compute."""
        if self._sessions.get(session.id) is not session:
            return None
        del self._sessions[session.id]
        task = asyncio.create_task(session.stop())
        self._stopping.add(task)
        task.add_done_callback(self._stopping.discard)
        return task


def _for_the_app(headers: Headers) -> Headers:
    forwarded = {
        name: value
        for name, value in headers.items()
        if name in ("content-type", "accept") or name.startswith(_RUNTIME_HEADERS)
    }
    return Headers({f"{_RUNTIME_HEADERS}request-id": str(uuid.uuid4())} | forwarded)


async def _report(_: Request, fault: Any) -> Response:
    return JSONResponse({"message": str(fault)}, fault.status, {"x-amzn-ErrorType": fault.code})


async def _ignore(_: Request, __: Exception) -> Response:
    return Response(status_code=400)
