"""A session's compute as a local process, with a temp folder and a Unix socket of its own."""

import asyncio
import logging
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack
from pathlib import Path

import aiohttp
from starlette.responses import Response, StreamingResponse

from rolltap.agentcore.emulator.data_plane import ComputeFailed
from rolltap.agentcore.emulator.wrapper import kill_process_tree

_START_SECONDS = 120
_PING_SECONDS = 10
# A Unix socket's whole path must fit in about 100 bytes.
_MAX_TEMP_PATH = 70
_STDERR = 2

logger = logging.getLogger(__name__)


class AppProcess:
    def __init__(self, script: Path, env: Mapping[str, str]) -> None:
        self._name = script.name
        with ExitStack() as resources:
            root = None if len(tempfile.gettempdirb()) <= _MAX_TEMP_PATH else "/tmp"
            folder = Path(tempfile.mkdtemp(prefix="rolltap-", dir=root))
            resources.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / "tmp").mkdir()
            address = str(folder / "socket")
            with socket.socket(socket.AF_UNIX) as listener, ExitStack() as handed_over:
                # It listens already, so a call waits for the app to start, and fails if the app ends first.
                listener.bind(address)
                listener.listen(socket.SOMAXCONN)
                lifeline, held = os.pipe()
                handed_over.callback(os.close, lifeline)
                resources.callback(os.close, held)
                passed = (listener.fileno(), lifeline)
                process = subprocess.Popen(
                    [
                        sys.executable,
                        "-Pum",
                        "rolltap.agentcore.emulator.wrapper",
                        script,
                        folder,
                        *map(str, passed),
                    ],
                    env={**env, "TMPDIR": str(folder / "tmp")},
                    stdin=subprocess.DEVNULL,
                    stdout=_STDERR,
                    pass_fds=passed,
                    start_new_session=True,
                )
            # Reaped only after the kill, so that its id cannot have passed to another process.
            resources.callback(process.wait)
            resources.callback(kill_process_tree, process.pid)
            self._resources = resources.pop_all()
        self._http = aiohttp.ClientSession(
            "http://localhost",
            connector=aiohttp.UnixConnector(address, force_close=True, limit=0),
            timeout=aiohttp.ClientTimeout(),
            skip_auto_headers=["Content-Type"],
        )

    @classmethod
    async def launch(cls, script: Path, env: Mapping[str, str]) -> "AppProcess":
        try:
            app = cls(script, env)
        except OSError as error:
            raise ComputeFailed(f"Cannot start a process: {error}. Try a lower --max-sessions.") from None
        started = False
        try:
            await app._ping(_START_SECONDS)
            started = True
        except (aiohttp.ClientError, TimeoutError):
            raise ComputeFailed(
                f"An error occurred when starting the runtime: {script.name} did not answer /ping. "
                "It must call app.run(), on port 8080. See the runtime's log."
            ) from None
        finally:
            if not started:
                await asyncio.shield(app.stop())
        return app

    async def invoke(self, body: bytes, headers: Mapping[str, str]) -> Response:
        gone = ComputeFailed(f"{self._name} ended before it answered. See the runtime's log.")
        if self._http.closed:
            raise gone
        try:
            reply = await self._http.post("/invocations", data=body, headers=headers, allow_redirects=False)
            kind = {"content-type": reply.headers.get("content-type", "application/octet-stream")}
            if reply.ok and reply.content_length is None:
                return StreamingResponse(_chunks(reply), reply.status, kind)
            content = await reply.read()
        except aiohttp.ClientError:
            raise gone from None
        if not reply.ok:
            logger.warning(
                "%s answered %d: %.1000s", self._name, reply.status, content.decode(errors="replace")
            )
        return Response(content, reply.status, kind)

    async def busy(self) -> bool:
        try:
            return b"HealthyBusy" in await self._ping(_PING_SECONDS)
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def stop(self) -> None:
        try:
            await asyncio.to_thread(self._resources.close)
        finally:
            await self._http.close()

    async def _ping(self, seconds: float) -> bytes:
        async with asyncio.timeout(seconds), self._http.get("/ping", raise_for_status=True) as reply:
            return await reply.read()


async def _chunks(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    async with reply:
        async for chunk in reply.content.iter_any():
            yield chunk
