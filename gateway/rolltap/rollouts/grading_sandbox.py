"""Gives graders a fresh sandbox for each piece of generated code."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from rolltap.rollouts.pacing import Rates
from rolltap.rollouts.sandbox import CommandResult, SandboxClient
from rolltap.tasks.grading import RunCommand


@asynccontextmanager
async def command_runner(spec: str, start_rate: float = Rates.start) -> AsyncIterator[RunCommand]:
    """`spec` is an ARN, a URL, or `local` for a process on this machine."""
    async with AsyncExitStack() as stack:
        if spec == "local":
            client = await _local_sandboxes(stack)
        else:
            client = SandboxClient(spec, start_rate=start_rate)
        await stack.enter_async_context(client)
        # On a crowded machine, a local command would time out through no fault of its own.
        slots = asyncio.Semaphore(os.cpu_count() or 1 if spec == "local" else 1000)

        async def run(argv: list[str], *, files: dict[str, str], timeout: float) -> CommandResult:  # noqa: ASYNC109
            async with slots, await client.start() as sandbox:
                return await sandbox.run(argv, files=files, timeout=timeout)

        yield run


async def _local_sandboxes(stack: AsyncExitStack) -> SandboxClient:
    from rolltap.runtime.local import local_runtime
    from rolltap.scaffold import agent_source

    # Generated code has no use for this shell's secrets.
    env = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
    url, arn = await stack.enter_async_context(
        local_runtime(agent_source() / "rolltap_agent/sandbox.py", env=env)
    )
    from rolltap.rollouts.agentcore import AgentCoreEndpoint

    return SandboxClient(AgentCoreEndpoint(arn, stand_in=url))
