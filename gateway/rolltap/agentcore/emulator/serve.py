"""Serves a script's sessions on loopback."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib.util import find_spec
from pathlib import Path

import uvicorn
from starlette.middleware.trustedhost import TrustedHostMiddleware

from rolltap.agentcore import agent_source
from rolltap.agentcore.emulator.data_plane import DataPlane, Launch
from rolltap.errors import SetupError, missing_extra

_BACKLOG = 4096
_DRAIN_SECONDS = 2


def processes(script: Path) -> Launch:
    """Return a launcher that runs the script for each session, with rolltap-agent on its path."""
    if not script.is_file():
        raise SetupError(f"There is no file {script}. Give the Python script that calls app.run().")
    if not find_spec("bedrock_agentcore"):
        raise missing_extra("aws", "Running an AgentCore app")
    from rolltap.agentcore.emulator.process import launch_process

    script = script.resolve()
    variables = dict(os.environ)
    if not find_spec("rolltap_agent"):
        folders = [variables.get("PYTHONPATH"), str(agent_source())]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    return lambda _: launch_process(script, variables)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to whoever owns the event loop."""
        yield


@asynccontextmanager
async def listening(plane: DataPlane, port: int) -> AsyncIterator[str]:
    """Serve the plane and yield its URL. Every session is stopped on the way out."""
    try:
        listener = socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise SetupError(f"Cannot listen on 127.0.0.1:{port}: {reason}. Choose another --port.") from None
    config = uvicorn.Config(
        # No signature is checked, so a web page must not get in by pointing its own name at loopback.
        TrustedHostMiddleware(plane.app, ["127.0.0.1", "localhost"]),
        ws="none",
        lifespan="off",
        access_log=False,
        log_config=None,
        backlog=_BACKLOG,
        timeout_keep_alive=120,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    server = _Server(config)
    with listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        serving = asyncio.create_task(server.serve([listener]))
        try:
            yield url
        finally:
            # Sessions go first: that ends the calls that the server would wait for.
            try:
                await plane.close()
            finally:
                server.should_exit = True
                await serving
