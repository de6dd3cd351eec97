"""Holds agents to their deadlines, and decides whether a failure was the agent's own."""

import asyncio
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from rolltap.agentcore.sandbox import on_outage
from rolltap.errors import AgentFailure, InfrastructureFailure, RolloutFailure
from rolltap.rollouts.agents.base import Job, Work
from rolltap.rollouts.model_access import GatewayAccess
from rolltap.rollouts.stalls import StallClock, metered
from rolltap.sessions.records import AGENT_ERROR, MODEL_UNAVAILABLE
from rolltap.utils.plugins import ignore_result

# After the event loop was blocked, an agent's own timeouts are distrusted for this many seconds.
_HARMFUL_STALL = 1
# A job that holds off its deadline is looked at again after this many seconds.
_HELD_SECONDS = 0.1
_FULL_DISK_BYTES = 1 << 20


class Supervisor:
    def __init__(self, access: GatewayAccess, stalls: StallClock) -> None:
        self._access = access
        self._stalls = stalls

    async def run(self, work: Work, job: Job) -> object:
        """Run an agent, and return its result.

        A failure is the agent's only if no evidence points elsewhere.
        """
        stalled_before = self._stalls.seconds()
        try:
            result = await self._within_deadline(work, job)
        except AgentFailure as failure:
            if job.outage:
                raise job.outage from None
            # The gateway itself knows whether a 429, or a call that the agent gave up on, was its fault.
            if (status := failure.model_status) is not None and (status == 0 or status >= 500):
                cause = MODEL_UNAVAILABLE if status else "model_unreachable"
                raise InfrastructureFailure(cause, str(failure)) from None
            if failure.timed_out and self._stalls.seconds() - stalled_before - job.blocked > _HARMFUL_STALL:
                raise InfrastructureFailure("driver_stalled", str(failure)) from None
            if outage := full_disk(failure):
                raise outage from None
            raise
        if job.outage:
            raise job.outage
        return result

    async def _within_deadline(self, work: Work, job: Job) -> object:
        """Run an agent under a deadline that leaves out queueing, engine pauses, and others' blocking."""
        paused_before = await self._access.paused_seconds()
        stalled_before = self._stalls.seconds()

        async def remaining() -> float:
            paused = await self._access.paused_seconds() - paused_before
            if job.began is None:
                return job.timeout
            held_up = max(self._stalls.seconds() - stalled_before - job.blocked, 0)
            left = job.timeout - (time.monotonic() - job.began - paused - held_up)
            return max(left, _HELD_SECONDS) if job.holds else left

        running = asyncio.create_task(self._as_job(work, job))
        running.add_done_callback(ignore_result)
        try:
            left = job.timeout
            while left > 0 and not running.done():
                await asyncio.wait([running], timeout=max(left, min(job.timeout, 1)))
                # No timer can stop an agent that blocks the loop, so it may be late although it is done.
                if job.blocked or not running.done():
                    left = await remaining()
            if running.done() and not running.cancelled():
                overran = left <= 0 and job.blocked
                if not overran or isinstance(running.exception(), InfrastructureFailure):
                    return running.result()
        finally:
            job.cut_short = not running.done()
            running.cancel()
        if left > 0:
            raise AgentFailure(AGENT_ERROR, "The agent's task was cancelled.")
        if job.accepted or await job.has_called():
            raise AgentFailure("timeout", f"The agent did not finish within {job.timeout:g} s.")
        raise InfrastructureFailure("never_started", f"The agent did not start within {job.timeout:g} s.")

    async def _as_job(self, work: Work, job: Job) -> object:
        on_outage.set(job.set_outage)
        return await metered(work(job), job.add_blocked)


def full_disk(failure: RolloutFailure) -> InfrastructureFailure | None:
    """Return the outage that explains a failure, if a disk that agents here write to has no room."""
    for folder in (tempfile.gettempdir(), "."):
        with suppress(OSError):
            if shutil.disk_usage(folder).free < _FULL_DISK_BYTES:
                return InfrastructureFailure(
                    "disk_full", f"The disk of {Path(folder).absolute()} is full. {failure}"
                )
    return None
