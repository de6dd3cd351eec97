"""Talks to a sandbox's server over a child process's pipes."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import Context
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from rolltap.agentcore import agent_source
from rolltap.agentcore.sandbox_sessions import START_SECONDS, never_started, not_started, session_lost
from rolltap.errors import InfrastructureFailure
from rolltap.utils.json import Json

# The server's source comes through the pipe, so the sandbox needs no install and no file of this machine.
PYTHON_ARGUMENTS = ("-I", "-c", "import sys; exec(eval(sys.stdin.buffer.readline()))")
_MAX_REPLY_BYTES = 16 << 20
_MAX_ERROR_BYTES = 500
_LOADER = """\
import sys, types
if sys.version_info < (3, 11):
    sys.exit("its Python is older than 3.11")
for name, source in {sources!r}.items():
    server = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(server))
"""


@cache
def _loader() -> str:
    paths = {
        "rolltap_agent.commands": agent_source() / "rolltap_agent/commands.py",
        "rolltap_agent.files": agent_source() / "rolltap_agent/files.py",
        "pipe_server": Path(__file__).with_name("pipe_server.py"),
    }
    return _LOADER.format(sources={name: path.read_text("utf-8") for name, path in paths.items()})


class PipeSession:
    """Talks to one server, which ends when its input closes, even if this process is killed."""

    _process: asyncio.subprocess.Process
    _reading: asyncio.Task[None]
    _last_error: asyncio.Task[str]

    def __init__(
        self, session_id: str, remove: Callable[[asyncio.subprocess.Process], Awaitable[None]]
    ) -> None:
        """Prepare a session. `remove` ends the server's process, with everything that the sandbox holds."""
        self.id = session_id
        self._remove = remove
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Json]] = {}
        self._stopping: asyncio.Task[None] | None = None

    @property
    def has_stopped(self) -> bool:
        return self._stopping is not None and self._stopping.done()

    async def start(self, argv: Sequence[str], main: str, env: Mapping[str, str] | None = None) -> None:
        """Start Python with `argv`, and have it run `main`, in which `server` is the server's module."""
        pipe = asyncio.subprocess.PIPE
        spawn = asyncio.create_subprocess_exec(
            *argv,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=env,
            limit=_MAX_REPLY_BYTES,
            start_new_session=True,  # Ctrl-C is for the driver, which then stops the sandbox.
        )
        try:
            # In an agent's context the server would count as its child, and be killed at its deadline.
            self._process = await asyncio.create_task(spawn, context=Context())
        except OSError as error:
            raise never_started(error) from None
        self._reading = asyncio.create_task(self._read_replies())
        self._last_error = asyncio.create_task(self._read_errors())
        assert self._process.stdin
        self._process.stdin.write(f"{_loader() + main!a}\n".encode())
        started = False
        try:
            with suppress(TimeoutError, InfrastructureFailure):
                async with asyncio.timeout(START_SECONDS):
                    await self.transfer({"path": ".", "offset": 0, "size": 0})
                started = True
        finally:
            if not started:
                await self.stop()
        if not started:
            raise never_started(await self._last_error or "its server did not answer")

    async def require_alive(self) -> None:
        if self._reading.done() or self._stopping:
            raise session_lost(self.id)

    async def run(self, command: Json) -> object:
        reply = await self._ask(command)
        if "error" in reply:
            raise not_started(reply["error"])
        return reply

    async def transfer(self, request: Json) -> Json:
        return await self._ask({"transfer": request})

    async def stop(self) -> None:
        self._stopping = self._stopping or asyncio.create_task(self._stop(), context=Context())
        await asyncio.shield(self._stopping)

    async def _stop(self) -> None:
        assert self._process.stdin
        if not self._process.stdin.is_closing():
            # A plain close would wait for a server that has stopped reading.
            self._process.stdin.transport.abort()
        await self._remove(self._process)
        self._reading.cancel()

    async def _ask(self, request: Json) -> Json:
        await self.require_alive()
        assert self._process.stdin
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.Future[Json]()
        outcomes: list[asyncio.Future[Any]] = [reply, self._reading]
        try:
            if not self._process.stdin.is_closing():
                self._process.stdin.write(msgspec.json.encode([number, request]) + b"\n")
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._replies[number]
        if not reply.done():
            raise session_lost(self.id)
        return reply.result()

    async def _read_replies(self) -> None:
        assert self._process.stdout
        # The end of the stream also fails to decode, which ends the loop.
        with suppress(ValueError, msgspec.DecodeError, RecursionError):
            while True:
                line = await self._process.stdout.readline()
                number, reply = msgspec.json.decode(line, type=tuple[int, Json])
                if (waiting := self._replies.get(number)) and not waiting.done():
                    waiting.set_result(reply)

    async def _read_errors(self) -> str:
        assert self._process.stderr
        tail = b""
        while data := await self._process.stderr.read(1 << 16):
            tail = (tail + data)[-_MAX_ERROR_BYTES:]
        return tail.decode(errors="replace").strip()
