"""Calls a model that is not the policy, such as a judge or a simulated user, and waits out its outages."""

import asyncio
import time
from typing import NamedTuple

import httpx

from rolltap.errors import InfrastructureFailure, SetupError
from rolltap.protocols.faults import Fault, fault_of
from rolltap.utils.http import httpx_client, retry_after, without_key
from rolltap.utils.json import Json
from rolltap.utils.retry import backoff

_FIRST_DELAY = 1.0
_FAILURES_AT_MOST = 5
# A rate limit says when to come back, so it gets more tries than an outage.
_TRIES_AT_MOST = 20
_LONGEST_PAUSE = 600
_ANSWER_SECONDS = 600


class Answer(NamedTuple):
    text: str
    # Why the model or its filter declined to reply, if it did.
    refusal: str | None


class ChatClient:
    """A client of an OpenAI-compatible API.

    Args:
        role: This is `judge` or `user`, as in its flags.
        outage: A rollout that it is down for is excluded with this cause.
        headers: These include a label, so that a gateway at this URL never trains the calls.
    """

    def __init__(self, role: str, outage: str, url: str, key: str, headers: dict[str, str]) -> None:
        if not url.startswith(("http://", "https://")):
            raise SetupError(f"--{role}-url must be like https://api.openai.com/v1, not {url!r}.")
        self._role = role
        self._outage = outage
        self._url = f"{url.rstrip('/')}/chat/completions"
        self._key = key
        self._headers = {"Authorization": f"Bearer {key}"} | headers
        # A rate limit is for the whole account, so all calls wait for it together.
        self._paused_until = 0.0

    async def complete(self, body: Json) -> Answer | Fault:
        """Return the reply, or the provider's refusal of the request. Raises InfrastructureFailure."""
        delays = backoff(_FIRST_DELAY, 20)
        failures = 0
        for _ in range(_TRIES_AT_MOST):
            while (pause := self._paused_until - time.monotonic()) > 0:  # noqa: ASYNC110 - it may grow meanwhile.
                await asyncio.sleep(pause)
            wait = None
            try:
                async with httpx_client(self._url, timeout=_ANSWER_SECONDS) as http:
                    response = await http.post(self._url, json=body, headers=self._headers)
            except httpx.RequestError as error:
                fault: Fault | None = Fault("outage", f"nothing: {error!r}")
            else:
                fault = fault_of(response.status_code, response.content)
                wait = retry_after(response)
            if fault is None or fault.kind != "outage":
                return fault or self._answer(response)
            failures += wait is None or response.status_code != 429
            if failures == _FAILURES_AT_MOST or (wait or 0) > _LONGEST_PAUSE:
                break
            if wait:
                self._paused_until = max(self._paused_until, time.monotonic() + wait)
            else:
                await asyncio.sleep(next(delays))
        assert fault is not None
        raise InfrastructureFailure(self._outage, self.described(fault))

    def described(self, fault: Fault) -> str:
        return without_key(f"The {self._role} at {self._url} answered {fault.message}", self._key)

    def misconfigured(self, problem: str) -> SetupError:
        flag = f"--{self._role}"
        return SetupError(f"{problem} Check {flag}-url, {flag}-model, {flag}-key-env and the account.")

    def _answer(self, response: httpx.Response) -> Answer:
        try:
            choice = response.json()["choices"][0]
            is_filtered = choice.get("finish_reason") == "content_filter"
            refusal = choice["message"].get("refusal") or ("filtered" if is_filtered else None)
            return Answer(str(choice["message"].get("content") or ""), refusal)
        except (ValueError, LookupError, TypeError, AttributeError):
            message = f"The {self._role}'s reply is no chat completion: {response.text[:300]}"
            raise InfrastructureFailure(self._outage, message) from None
