"""Defines the endpoints at which a container's `/invocations` is reached, and what their errors mean."""

import math
from typing import Protocol

import httpx

from rolltap.errors import AgentFailure, RolltapError, SetupError
from rolltap.sessions.records import AGENT_ERROR

SESSION_HEADER = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"
JSON_HEADERS = {"Content-Type": "application/json", "Accept": "application/json"}


class RetryableError(Exception):
    """A call failed, and may be tried `attempts` times in all. Its handler may have run all the same."""

    def __init__(self, cause: str, message: str, attempts: int, may_have_run: bool = False) -> None:
        super().__init__(message)
        self.cause = cause
        self.attempts = attempts
        self.may_have_run = may_have_run


class Endpoint(Protocol):
    # Whether a call starts a session that must be stopped.
    has_sessions: bool
    # The seconds after which this endpoint ends a request that is still waiting for its answer.
    request_limit: float

    @property
    def url(self) -> str: ...

    async def invocation(self, session_id: str, body: bytes) -> httpx.Request: ...

    async def stopping(self, session_id: str) -> httpx.Request | None:
        """Return the request that ends a session, or None if this endpoint has no sessions."""

    def judge(self, response: httpx.Response) -> RetryableError | RolltapError:
        """Return the error that an unsuccessful response stands for."""


def error_text(response: httpx.Response) -> str:
    try:
        body = response.json()
        return str(body.get("message") or body.get("Message") or body["error"])
    except (ValueError, LookupError, AttributeError):
        return response.text[:500] or response.reason_phrase


class UrlEndpoint:
    """Calls a container that is already running at a URL, and that every rollout shares."""

    has_sessions = False
    request_limit = math.inf

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/invocations") + "/invocations"

    async def invocation(self, session_id: str, body: bytes) -> httpx.Request:
        return httpx.Request(
            "POST", self.url, content=body, headers=JSON_HEADERS | {SESSION_HEADER: session_id}
        )

    async def stopping(self, session_id: str) -> None:
        return None

    def judge(self, response: httpx.Response) -> RetryableError | RolltapError:
        status = response.status_code
        text = error_text(response)
        if status == 500:
            return AgentFailure(AGENT_ERROR, text)
        if status in (429, 503):
            return RetryableError("throttled", text, attempts=10)
        if status > 500:
            return RetryableError("server_error", text, attempts=5, may_have_run=True)
        return SetupError(f"{self.url} answered {status}: {text}. Check that an agent serves there.")
