"""Adapts Harbor's Docker and Podman environments to rollouts."""

import asyncio
from collections import deque
from typing import Any

from harbor.environments.docker.docker import DockerEnvironment
from harbor.environments.podman import PodmanEnvironment

_CHUNK_BYTES = 1 << 16
_KEPT_BYTES = 16 << 20


class _BoundedOutput:
    """Keeps only the end of a command's output. Harbor holds all of it, and it may be endless."""

    async def _collect_buffered_output(self, process: Any, **options: Any) -> Any:
        read = process.stdout.read

        async def read_end() -> bytes:
            chunks: deque[bytes] = deque()
            size = 0
            while chunk := await read(_CHUNK_BYTES):
                chunks.append(chunk)
                size += len(chunk)
                while size > _KEPT_BYTES:
                    size -= len(chunks.popleft())
                await asyncio.sleep(0)
            return b"".join(chunks)

        process.stdout.read = read_end
        return await DockerEnvironment._collect_buffered_output(process, **options)


class Docker(_BoundedOutput, DockerEnvironment):  # type: ignore[misc]
    """Runs a task in Docker, and bounds its commands' output."""


class Podman(_BoundedOutput, PodmanEnvironment):  # type: ignore[misc]
    async def _run_docker_compose_command(self, command: list[str], *arguments: Any, **options: Any) -> Any:
        # podman-compose gives each command a terminal, which ends the lines of its output with CRLF.
        if command[0] == "exec" and command[1] not in ("-T", "--no-TTY"):
            command = ["exec", "-T", *command[1:]]
        return await super()._run_docker_compose_command(command, *arguments, **options)
