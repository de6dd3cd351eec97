"""Notes the outages of the other models that a function calls, since it may hide them."""

import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, Self

from rolltap.agentcore.evidence import is_from_sdk
from rolltap.errors import InfrastructureFailure
from rolltap.protocols.faults import Fault, fault_of
from rolltap.protocols.relayed import EventStream
from rolltap.rollouts.agents.base import Job, ModelOutage

# What a library raises when no response comes.
Errors = tuple[type[BaseException], ...]


class OutageWatch:
    """Tells a job how one call ended. Enter it while the request is sent. With no job, it notes nothing."""

    def __init__(self, no_answer: Errors, request: Any, job: Job | None) -> None:
        self._no_answer = no_answer
        self._request = request
        self._has_status = False
        self._job = job
        self._started_at = time.time()
        # A retry has the same address and length.
        self._key = (str(request.url), request.headers.get("content-length")) if job else None

    def __enter__(self) -> Self:
        if self._job:
            self._job.lost_time.note_call(self._key)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, self._no_answer) and not self._has_status:
            self._note(Fault("outage", f"nothing: {error!r}"))

    def ended_with(self, status: int, body: bytes | None = None) -> None:
        """Note the status that another library than httpx got, with the body if that has been read."""
        self._has_status = True
        # Only its body tells whether a 403 is about the key or about the policy's text.
        if body is not None or status != HTTPStatus.FORBIDDEN:
            self._note(fault_of(status, b"{}" if body is None else body))

    def answered(self, response: Any) -> Any:
        """Note an httpx response's fault, now or as its stream is read, and return the response."""
        if self._job is None:
            return response
        if not (response.is_success and "event-stream" in response.headers.get("content-type", "")):
            self._note(fault_of(response.status_code, response.content if response.is_closed else b"{}"))
        elif response.is_closed:
            with self._following() as events:
                events.feed(response.content)
        else:
            self._follow(response)
        return response

    def _follow(self, response: Any) -> None:
        read, read_async = response.iter_bytes, response.aiter_bytes

        def iter_bytes(*arguments: Any, **options: Any) -> Iterator[bytes]:
            with self._following() as events:
                for data in read(*arguments, **options):
                    self._feed(events, data)
                    yield data

        async def aiter_bytes(*arguments: Any, **options: Any) -> AsyncIterator[bytes]:
            with self._following() as events:
                async for data in read_async(*arguments, **options):
                    self._feed(events, data)
                    yield data

        response.iter_bytes, response.aiter_bytes = iter_bytes, aiter_bytes

    @contextmanager
    def _following(self) -> Iterator[EventStream]:
        """Note how a stream ends, unless the agent stops reading it."""
        events = EventStream()
        try:
            yield events
        except self._no_answer:
            self._note(events.fault)
            raise
        self._note(events.fault)

    def _feed(self, events: EventStream, data: bytes) -> None:
        events.feed(data)
        # A client stops reading at an error, and at the last event.
        if events.is_over:
            self._note(events.fault)

    def _note(self, fault: Fault | None) -> None:
        if self._job and fault is None:
            self._job.model_outage = None
            self._job.lost_time.note_reply()
        elif self._job and fault and fault.cause:
            message = f"Another model than the policy answered {fault.message}"
            failure = InfrastructureFailure(fault.cause, message)
            self._job.model_outage = ModelOutage(failure, is_from_sdk(self._request))
            if is_from_sdk(self._request):
                self._job.lost_time.note_failure(self._key, self._started_at, fault.cause)
