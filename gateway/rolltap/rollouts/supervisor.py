"""Holds agents to their deadlines, and decides whether a failure was the agent's own."""

import asyncio
import time

from rolltap.agentcore.sandbox import on_outage
from rolltap.errors import AgentFailure, InfrastructureFailure, RolloutFailure
from rolltap.rewards.conversations import replies_of
from rolltap.rewards.results import is_spelled_in
from rolltap.rollouts.agents.base import Job, Work
from rolltap.rollouts.model_access import GatewayAccess
from rolltap.rollouts.stalls import StallClock, metered
from rolltap.sessions.records import AGENT_ERROR, MODEL_UNAVAILABLE, MODEL_UNREACHABLE, TIMEOUT
from rolltap.utils.plugins import ignore_result

# After the event loop was blocked, an agent's own timeouts are distrusted for this many seconds.
_HARMFUL_STALL = 1
# A job that holds off its deadline is looked at again after this many seconds.
_HELD_SECONDS = 0.1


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
            if outage := await self._outage(job):
                raise outage from None
            if failure.code == TIMEOUT and (cause := job.lost_time.excuse(job.timeout, None)):
                raise InfrastructureFailure(cause, f"{failure} It had waited for another model.") from None
            # The gateway itself knows whether a 429, or a call that the agent gave up on, was its fault.
            if (status := failure.model_status) is not None and (status == 0 or status >= 500):
                cause = MODEL_UNAVAILABLE if status else MODEL_UNREACHABLE
                raise InfrastructureFailure(cause, str(failure)) from None
            if failure.timed_out and self._stalls.seconds() - stalled_before - job.blocked > _HARMFUL_STALL:
                raise InfrastructureFailure("driver_stalled", str(failure)) from None
            raise
        if outage := await self._outage(job):
            raise outage
        return result

    async def _outage(self, job: Job) -> RolloutFailure | None:
        """Return an outage that the agent may have hidden, unless the policy may have staged it."""
        if job.outage or (noted := job.model_outage) is None:
            return job.outage
        if noted.is_from_sdk or not await job.has_called():
            return noted.failure
        # A tool's request passes for a chat call only if its path ends in this way.
        is_staged = is_spelled_in("/completions", replies_of(await self._access.rows(job.id)))
        return None if is_staged else noted.failure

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
            raise AgentFailure(TIMEOUT, f"The agent did not finish within {job.timeout:g} s.")
        raise InfrastructureFailure("never_started", f"The agent did not start within {job.timeout:g} s.")

    async def _as_job(self, work: Work, job: Job) -> object:
        on_outage.set(job.set_outage)
        return await metered(work(job), job.add_blocked)
