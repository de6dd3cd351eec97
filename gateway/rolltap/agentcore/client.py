"""Makes rate-limited, retried calls to runtime sessions, and speaks the start/get protocol."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

import httpx
import msgspec

from rolltap.agentcore.endpoints import Endpoint, RetryableError, UrlEndpoint
from rolltap.agentcore.rate_limits import RateLimit, Rates
from rolltap.errors import AgentFailure, InfrastructureFailure, SetupError, Unavailable, missing_extra
from rolltap.sessions.records import AGENT_ERROR
from rolltap.utils.http import Connections
from rolltap.utils.json import Json
from rolltap.utils.retry import backoff, retry

ENVELOPE = "_agentcore_runtime"

FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 15
_READ_TIMEOUT = 60
_SETTLE_SECONDS = 2


def is_remote(spec: str) -> bool:
    return spec.startswith(("arn:", "http://", "https://"))


def open_endpoint(spec: str) -> Endpoint:
    if not is_remote(spec):
        raise SetupError(f"{spec!r} is neither an AgentCore runtime's ARN nor a URL.")
    if not spec.startswith("arn:"):
        return UrlEndpoint(spec)
    try:
        from rolltap.agentcore.aws import AgentCoreEndpoint
    except ModuleNotFoundError:
        raise missing_extra("aws", "Calling AgentCore") from None
    return AgentCoreEndpoint(spec)


def envelope(operation: str, invocation_id: str) -> Json:
    fields = {"version": 1, "operation": operation, "invocation_id": invocation_id}
    return {ENVELOPE: fields | ({"background": True} if operation == "start" else {})}


def is_envelope_reply(reply: Any, invocation_id: str) -> bool:
    return (
        isinstance(reply, dict)
        and {"version", "status"} <= reply.keys()
        and reply.get("invocation_id") == invocation_id
    )


class RuntimeClient:
    def __init__(self, endpoint: Endpoint, rates: Rates) -> None:
        self.endpoint = endpoint
        self.rates = rates
        self.polls = RateLimit(rates.poll)
        # AgentCore limits new sessions per account, so agents and sandboxes share one limit.
        self._starts = RateLimit(rates.start, shared_as=endpoint.url)
        self._stops = RateLimit(rates.stop)
        self._connections = Connections(endpoint.url)
        self._reached = False
        # These sessions may be running. The value is true if a call was cut off, and may yet arrive.
        self._sessions: dict[str, bool] = {}

    async def start(
        self,
        session_id: str,
        payload: Json,
        *,
        on_send: Callable[[], None] | None = None,
        on_fault: Callable[[RetryableError], Awaitable[None]] | None = None,
    ) -> Any:
        """Make a session's first call, which may take as long as the handler does.

        `on_fault` can raise to forbid a retry.
        """
        body = msgspec.json.encode(payload)

        async def send() -> httpx.Response:
            if on_send:
                on_send()
            return await self._invoke(session_id, body, None)

        return _decoded(await self._retrying(self._starts, send, on_fault))

    async def call(self, session_id: str, payload: Json) -> Any:
        """Make a later call to a session. It must be quick and safe to repeat."""
        body = msgspec.json.encode(payload)
        return _decoded(
            await self._retrying(self.polls, lambda: self._invoke(session_id, body, _READ_TIMEOUT))
        )

    async def result(self, session_id: str, invocation_id: str, reply: Any) -> Any:
        """Poll until the invocation that gave this first `reply` has ended, and return its result."""
        delays = backoff(0.1, self.rates.poll_interval)
        while is_envelope_reply(reply, invocation_id) and reply["status"] == "in_progress":
            await asyncio.sleep(next(delays))
            reply = await self.call(session_id, envelope("get", invocation_id))
        if not is_envelope_reply(reply, invocation_id):
            raise InfrastructureFailure("protocol_error", f"The runtime answered {str(reply)[:200]}.")
        if reply["status"] != "completed":
            raise InfrastructureFailure("session_lost", f"The runtime reports the work as {reply['status']}.")
        if reply.get("unavailable") is True:
            raise Unavailable(str(reply.get("error")))
        if "error" in reply:
            status = reply.get("model_status")
            raise AgentFailure(
                AGENT_ERROR, str(reply["error"]), model_status=status if isinstance(status, int) else None
            )
        return reply.get("result")

    async def stop(self, session_id: str, *, leftover: bool = False) -> None:
        if session_id not in self._sessions and not leftover:
            return
        in_doubt = self._sessions.pop(session_id, False)
        if not self.endpoint.has_sessions:
            return
        await self._stop(session_id)
        if in_doubt:
            # A call that arrives after the stop would start the session afresh.
            await asyncio.sleep(_SETTLE_SECONDS)
            await self._stop(session_id)

    async def aclose(self) -> None:
        await self._connections.aclose()

    async def _invoke(self, session_id: str, body: bytes, read_timeout: float | None) -> httpx.Response:
        request = await self.endpoint.invocation(session_id, body)
        self._sessions[session_id] = True
        response = await self._connections.send(request, read_timeout=read_timeout)
        self._sessions[session_id] = False
        return response

    async def _stop(self, session_id: str) -> None:
        async def send() -> httpx.Response:
            request = await self.endpoint.stopping(session_id)
            assert request is not None
            response = await self._connections.send(request, read_timeout=_READ_TIMEOUT)
            return httpx.Response(200) if response.status_code == 404 else response

        await self._retrying(self._stops, send)

    async def _retrying(
        self,
        limit: RateLimit,
        send: Callable[[], Awaitable[httpx.Response]],
        on_fault: Callable[[RetryableError], Awaitable[None]] | None = None,
    ) -> httpx.Response:
        failures = Counter[str]()

        async def attempt() -> httpx.Response:
            await limit.wait()
            try:
                return await self._checked(send)
            except RetryableError as fault:
                if on_fault:
                    await on_fault(fault)
                failures[fault.cause] += 1
                raise

        delays = backoff(FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
        try:
            return await retry(
                attempt, RetryableError, delays, lambda fault: failures[fault.cause] < fault.attempts
            )
        except RetryableError as fault:
            if fault.cause == "unreachable" and not self._reached:
                self._sessions.clear()
                raise SetupError(f"{fault}. Check the address, and that the agent is running.") from None
            raise InfrastructureFailure(fault.cause, str(fault)) from None

    async def _checked(self, send: Callable[[], Awaitable[httpx.Response]]) -> httpx.Response:
        url = self.endpoint.url
        try:
            response = await send()
        except httpx.ConnectError as error:
            raise RetryableError("unreachable", f"Cannot reach {url}: {error!r}", attempts=4) from None
        except httpx.RequestError as error:
            raise RetryableError(
                "connection_lost", f"{url}: {error!r}", attempts=5, may_have_run=True
            ) from None
        self._reached = True
        if not response.is_success:
            raise self.endpoint.judge(response)
        return response


def _decoded(response: httpx.Response) -> Any:
    text = response.text
    content_type = response.headers.get("content-type", "")
    streamed = content_type.startswith("text/event-stream")
    if streamed:
        # A handler that yields streams its values, and the last one is its result.
        text = next((line[5:] for line in reversed(text.split("\n")) if line.startswith("data:")), "")
    elif content_type.startswith("text/"):
        # Plain text may be the model's own reply, so it is never parsed as JSON.
        return text
    try:
        # Python's own decoder takes the NaN that such a handler may send, for the reward check to name.
        result = json.loads(text)
    except (ValueError, RecursionError) as error:
        if not content_type.startswith("application/json"):
            return text
        if isinstance(error, json.JSONDecodeError):
            raise InfrastructureFailure("protocol_error", f"The reply is not JSON: {text:.200}") from None
        # It is JSON, which the policy may have written, but too deep or with too long a number.
        raise AgentFailure(AGENT_ERROR, f"The result cannot be read: {error}") from None
    # A stream's status has gone out before the handler raises, so AWS's SDK ends it with this event.
    if streamed and isinstance(result, dict) and result.keys() == {"error", "error_type", "message"}:
        raise AgentFailure(AGENT_ERROR, f"{result['error_type']}: {result['error']}")
    return result
