"""An agent in a container. Its first reply tells which of three protocols it speaks."""

import time
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING

from rolltap.agentcore.client import ENVELOPE, RuntimeClient, envelope, is_envelope_reply
from rolltap.agentcore.endpoints import RetryableError
from rolltap.errors import AgentFailure, InfrastructureFailure, SetupError, missing_extra
from rolltap.rollouts.agents.base import Job, Place
from rolltap.utils.http import is_loopback_url

if TYPE_CHECKING:
    from rolltap.agentcore.s3_results import S3Results

RESERVED_FIELDS = frozenset({"_config", "_rollout", ENVELOPE})
_LOST_APP = ("session_lost", "runtime_client_error")


class RemoteAgent:
    def __init__(self, runtime: RuntimeClient, s3_bucket: str | None = None) -> None:
        self.runtime = runtime
        self.place: Place = "here" if is_loopback_url(runtime.endpoint.url) else "elsewhere"
        self._bucket = s3_bucket
        self._s3 = None if s3_bucket is None else _open_bucket(s3_bucket, runtime)
        # Whether a repeated start is harmless. None until the first reply.
        self._idempotent: bool | None = None

    async def run(self, job: Job) -> object:
        config = asdict(job.config)
        storage = {"exp_id": job.run_id, "input_id": job.id, "s3_bucket": self._bucket} if self._s3 else {}
        payload = job.payload | {"_config": config, "_rollout": config | storage} | envelope("start", job.id)
        reply = await self.runtime.start(
            job.id, payload, on_send=job.begin, on_fault=partial(self._on_fault, job)
        )
        job.accepted = True
        self._idempotent = is_envelope_reply(reply, job.id)
        if self._idempotent:
            return await self._poll(job, reply)
        if isinstance(reply, dict) and reply.get("status") == "processing":
            if self._s3 is None or "result_key" not in reply:
                raise SetupError("This agent leaves its results in S3. Name a bucket with --s3-bucket.")
            return await self._s3.wait(str(reply["result_key"]))
        # A plain app has answered with its result. A poll would run its handler again.
        return reply

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        await self.runtime.stop(job_id, leftover=leftover)

    async def aclose(self) -> None:
        await self.runtime.aclose()
        if self._s3:
            await self._s3.aclose()

    async def _poll(self, job: Job, reply: object) -> object:
        try:
            return await self.runtime.result(job.id, job.id, reply)
        except InfrastructureFailure as failure:
            # The runtime still answers, so what ended this one session came from within it.
            is_own = self.runtime.endpoint.has_sessions and failure.code in _LOST_APP
            if is_own and await job.has_called():
                raise AgentFailure(failure.code, str(failure)) from None
            raise

    async def _on_fault(self, job: Job, fault: RetryableError) -> None:
        """Forbid a retry that could run the agent twice."""
        began, job.began = job.began, None
        if self._idempotent:
            return
        if not fault.may_have_run:
            # An app, or a proxy before it, may answer 429 or 503 after the handler has run.
            if await job.has_called():
                raise InfrastructureFailure(fault.cause, str(fault))
            return
        limit = self.runtime.endpoint.request_limit
        # The endpoint's timeout and this clock start at different moments.
        if began is not None and time.monotonic() - began > 0.95 * limit:
            raise InfrastructureFailure(
                "request_limit",
                f"AgentCore ends a request after {limit / 60:g} minutes, and this app had not answered. "
                "Build it on rolltap_agent.AgentCoreRuntimeApp, which is polled, or lower --timeout.",
            )
        called = await job.has_called()
        if fault.cause == "runtime_client_error":
            # AgentCore reports a failed cold start and a handler's exception alike.
            if called:
                raise AgentFailure("agent_error", str(fault))
        elif called or self._idempotent is False:
            raise InfrastructureFailure(fault.cause, str(fault))


def _open_bucket(bucket: str, runtime: RuntimeClient) -> "S3Results":
    try:
        from rolltap.agentcore.s3_results import S3Results
    except ModuleNotFoundError:
        raise missing_extra("aws", "Reading results from S3") from None
    return S3Results(bucket, runtime.polls, runtime.rates.poll_interval)
