"""Calls Bedrock AgentCore Runtime's data plane. botocore finds the credentials and signs the requests."""

import asyncio
import json
import re
import uuid
from typing import Any
from urllib.parse import quote

import boto3
import httpx
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import BotoCoreError, ClientError

from rolltap.agentcore.endpoints import (
    JSON_HEADERS,
    SESSION_HEADER,
    RetryableError,
    error_text,
)
from rolltap.errors import RolltapError, SetupError

_SERVICE = "bedrock-agentcore"
_ARN = re.compile(
    r"(?P<runtime>arn:aws[a-z-]*:bedrock-agentcore:(?P<region>[a-z0-9-]+):\d{12}:runtime/[\w-]+)"
    r"(?:/runtime-endpoint/(?P<qualifier>\w+))?"
)

# Each HTTP status has a cause, a number of attempts, and whether the handler may have run.
_RETRIED = {
    402: ("quota_exceeded", 60, False),
    409: ("conflict", 8, False),
    424: ("runtime_client_error", 5, True),
    429: ("throttled", 12, False),
}
_FIXES = {
    401: "Check your AWS credentials",
    403: "Check that your AWS credentials are current, and allow InvokeAgentRuntime and StopRuntimeSession",
    404: "Check the ARN, and that the runtime is deployed",
}


class AgentCoreEndpoint:
    has_sessions = True
    request_limit = 15 * 60.0

    def __init__(self, arn: str) -> None:
        parts = _ARN.fullmatch(arn)
        if parts is None:
            raise SetupError(
                f"{arn!r} is not an agent runtime's ARN. "
                "One looks like arn:aws:bedrock-agentcore:us-west-2:123456789012:runtime/name-id."
            )
        self._arn = arn
        self._region = parts["region"]
        self._query = f"?qualifier={parts['qualifier']}" if parts["qualifier"] else ""
        self.url, self._credentials = _account(self._region)
        self._has_signed = False
        self._base = f"{self.url}/runtimes/{quote(parts['runtime'], safe='')}"

    async def invocation(self, session_id: str, body: bytes) -> httpx.Request:
        return await self._signed("invocations", JSON_HEADERS | {SESSION_HEADER: session_id}, body)

    async def stopping(self, session_id: str) -> httpx.Request:
        headers = {"Content-Type": "application/json", SESSION_HEADER: session_id}
        return await self._signed(
            "stopruntimesession", headers, json.dumps({"clientToken": str(uuid.uuid4())}).encode()
        )

    def judge(self, response: httpx.Response) -> RetryableError | RolltapError:
        status = response.status_code
        kind = response.headers.get("x-amzn-errortype", str(status)).partition(":")[0]
        text = f"{kind}: {error_text(response)}"
        if status in _RETRIED:
            cause, attempts, may_have_run = _RETRIED[status]
            return RetryableError(cause, text, attempts, may_have_run)
        if status >= 500:
            return RetryableError("server_error", text, attempts=5, may_have_run=True)
        fix = _FIXES.get(status, "Check the ARN and the task")
        return SetupError(f"AgentCore refused a call to {self._arn} ({text}). {fix}.")

    async def _signed(self, action: str, headers: dict[str, str], body: bytes) -> httpx.Request:
        request = AWSRequest("POST", f"{self._base}/{action}{self._query}", headers, body)
        SigV4Auth(await self._current_credentials(), _SERVICE, self._region).add_auth(request)
        self._has_signed = True
        return httpx.Request("POST", request.url, headers=dict(request.headers), content=body)

    async def _current_credentials(self) -> Any:
        try:
            # A refresh calls AWS, and blocks while it does.
            if getattr(self._credentials, "refresh_needed", bool)():
                return await asyncio.to_thread(self._credentials.get_frozen_credentials)
            return self._credentials.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError) as error:
            if self._has_signed:
                message = f"Cannot renew the AWS credentials: {error}"
                raise RetryableError("credentials_unavailable", message, attempts=8) from None
            raise _no_credentials(error) from None


def _account(region: str) -> tuple[str, Any]:
    """Return the data plane's URL, which honours AWS_ENDPOINT_URL, and credentials from boto3's chain."""
    try:
        session = boto3.Session(region_name=region)
        if (credentials := session.get_credentials()) is None:
            raise _no_credentials("none were found")
        return session.client(_SERVICE).meta.endpoint_url.rstrip("/"), credentials
    except (BotoCoreError, ClientError) as error:
        raise _no_credentials(error) from None


def _no_credentials(reason: object) -> SetupError:
    return SetupError(f"Cannot get AWS credentials: {reason}. Set AWS_PROFILE, or run `aws configure`.")
