"""Makes the built-in agent's calls to the policy, and tells an outage from a refusal."""

import asyncio
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import httpx

from rolltap.errors import (
    AgentFailure,
    ContextOverflow,
    InfrastructureFailure,
    SetupError,
    UnsupportedParameter,
)
from rolltap.protocols.faults import fault_of
from rolltap.rollouts.agents.base import Job
from rolltap.sessions.records import MODEL_UNAVAILABLE
from rolltap.utils.http import Connections, retry_after
from rolltap.utils.json import Json
from rolltap.utils.retry import backoff

_ATTEMPTS = 5
_FIRST_DELAY = 1.0
_LONGEST_WAIT = 120


class ToolCall(NamedTuple):
    id: str
    name: str
    # This is the policy's text, which may not be JSON.
    arguments: str


class Reply(NamedTuple):
    # This is sent back as it came, since some providers need fields of their own in it.
    message: Json
    text: str
    calls: list[ToolCall]
    # Whether its text has a tool call that could not be read.
    is_malformed: bool


class _TryAgain(InfrastructureFailure):
    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(MODEL_UNAVAILABLE, message)
        self.wait = wait


class PolicyCalls:
    def __init__(self) -> None:
        self._connections: Connections | None = None

    async def ask(self, job: Job, turn: int, messages: list[Json], tools: Sequence[Json]) -> Reply:
        """Return the policy's reply for a turn. A retry samples nothing twice."""
        body = {"model": job.config.model_id, "messages": messages} | ({"tools": tools} if tools else {})
        for delay in islice(backoff(_FIRST_DELAY, 20), _ATTEMPTS - 1):
            try:
                return await self._post(job, turn, body)
            except _TryAgain as outage:
                await asyncio.sleep(max(delay, min(outage.wait, _LONGEST_WAIT)))
        return await self._post(job, turn, body)

    async def aclose(self) -> None:
        if self._connections:
            await self._connections.aclose()

    async def _post(self, job: Job, turn: int, body: Json) -> Reply:
        config = job.config
        call_id = f"{job.id}-{turn}" if turn else job.id
        self._connections = self._connections or Connections(config.base_url)
        url = f"{config.base_url.rstrip('/')}/chat/completions"
        headers = {"Authorization": f"Bearer {config.api_key}", "Idempotency-Key": call_id}
        request = httpx.Request("POST", url, json=body, headers=headers)
        try:
            response = await self._connections.send(request, read_timeout=None)
        except httpx.RequestError as error:
            raise _TryAgain(f"Cannot reach {url}: {error!r}") from None
        fault = fault_of(response.status_code, response.content)
        if fault is None:
            return _reply(response)
        # This is no fault of the policy's, since every task would fail alike.
        if message := _unsupported(response):
            raise SetupError(message)
        problem = f"The model answered {fault.message}"
        if fault.kind == "outage":
            raise _TryAgain(problem, retry_after(response) or 0)
        if fault.kind == "overflow" and turn:
            raise AgentFailure(ContextOverflow.code, problem)
        # If the provider's set-up caused the refusal, the gateway overrules this failure.
        raise AgentFailure("request_refused", problem)


def _unsupported(response: httpx.Response) -> str | None:
    needs = {"image": "The tasks have images", "tools": "The agent has tools"}
    try:
        error = response.json()["error"]
        if error["code"] != UnsupportedParameter.code:
            return None
        return f"{needs[error['param']]}, and the gateway says: {error['message']}"
    except (ValueError, LookupError, TypeError):
        return None


def _reply(response: httpx.Response) -> Reply:
    try:
        choice = response.json()["choices"][0]
        message = {name: value for name, value in choice["message"].items() if value not in (None, [])}
        calls = [
            ToolCall(
                str(call["id"]), str(call["function"]["name"]), str(call["function"].get("arguments") or "")
            )
            for call in message.get("tool_calls", ())
        ]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InfrastructureFailure(
            "protocol_error", f"Not a chat completion: {response.text[:200]}"
        ) from None
    message = {"role": "assistant", "content": None if calls else ""} | message
    return Reply(message, str(message["content"] or ""), calls, bool(choice.get("malformed_call")))
