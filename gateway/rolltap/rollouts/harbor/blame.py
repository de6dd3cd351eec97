"""Decides whether a broken sandbox is the policy's failure or an outage."""

from pathlib import Path

from rolltap.agentcore.sandbox import BROKEN, UNAVAILABLE
from rolltap.errors import AgentFailure, InfrastructureFailure, RolloutFailure
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.harbor.providers import Provider
from rolltap.tasks.harbor import FOLDER_FIELD


class Blame:
    """Blames the policy for a sandbox that breaks after it has acted, unless an outage is evident."""

    def __init__(self, job: Job, provider: Provider) -> None:
        self._job = job
        self._provider = provider

    async def of(self, message: str, *, running: bool = True) -> RolloutFailure:
        """Return the failure to raise. `running` says that Harbor has not yet removed the sandbox."""
        if not await self._job.has_called():
            return InfrastructureFailure(UNAVAILABLE, message)
        return await self.outage(message, running=running) or AgentFailure(BROKEN, message)

    async def outage(self, message: str, *, running: bool = True) -> InfrastructureFailure | None:
        """Return an outage, if there is a sign of one outside the sandbox."""
        folder = Path(str(self._job.payload[FOLDER_FIELD]))
        evidence = await self._provider.outage(self._job.id, folder, running=running)
        return InfrastructureFailure(UNAVAILABLE, f"{evidence} {message}") if evidence else None
