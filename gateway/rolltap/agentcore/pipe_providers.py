"""Provides sandboxes on this machine, as Docker or Podman containers or as plain processes."""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from pathlib import Path

from rolltap.agentcore.pipe_sessions import PYTHON_ARGUMENTS, PipeSession
from rolltap.agentcore.sandbox_sessions import Session, never_started, session_lost
from rolltap.errors import InfrastructureFailure, SetupError
from rolltap.utils.containers import engine_output, remove_container

DEFAULT_IMAGE = "docker.io/library/python:3.12-slim"
_HOME = "/tmp/sandbox"
_EXIT_SECONDS = 10
# Only memory is writable, so the limit on memory bounds the disk too. Root keeps what it needs to run a
# solution as another user.
_CONFINEMENT = f"""
    --network=none --memory=2g --memory-swap=2g --pids-limit=512 --log-driver=none
    --read-only --tmpfs=/tmp:rw,exec,size=1g,mode=1777 --env=HOME={_HOME}
    --user=0 --security-opt=no-new-privileges --cap-drop=ALL --cap-add=SETUID --cap-add=SETGID
    --cap-add=KILL --cap-add=CHOWN --cap-add=DAC_OVERRIDE --cap-add=FOWNER
""".split()
# Both engines pass on the user's proxies, whose addresses may hold passwords.
_PROXIES = [f"{protocol}_proxy" for protocol in ("http", "https", "ftp", "all", "no")]
_ENGINE_FLAGS = {
    "docker": [f"--env={name}=" for proxy in _PROXIES for name in (proxy, proxy.upper())],
    "podman": ["--http-proxy=false", "--env-host=false", "--no-hosts", "--image-volume=ignore"],
}
_LOCAL_MAIN = """\
server.supervise({home!r})
import os, shutil
from rolltap.agentcore.emulator.wrapper import kill_process_tree
kill_process_tree(os.getpid())
shutil.rmtree({folder!r}, ignore_errors=True)
"""


class _PipeProvider(ABC):
    is_shared = False
    # On a crowded machine, a command would time out through no fault of its own.
    capacity = os.cpu_count() or 1

    def __init__(self) -> None:
        self._sessions: dict[str, PipeSession] = {}

    @abstractmethod
    async def _launch(self, session_id: str) -> PipeSession: ...

    async def check(self) -> None:
        try:
            await (await self.start()).stop()
        except InfrastructureFailure as error:
            raise SetupError(f"{error}\nA sandbox needs Python 3.11 or later, as `python3`.") from None

    async def start(self) -> Session:
        session = await self._launch(str(uuid.uuid4()))
        self._sessions = {name: other for name, other in self._sessions.items() if not other.has_stopped}
        self._sessions[session.id] = session
        return session

    async def attach(self, session_id: str) -> Session:
        if session_id not in self._sessions:
            raise session_lost(session_id)
        await self._sessions[session_id].require_alive()
        return self._sessions[session_id]

    async def aclose(self) -> None:
        await asyncio.gather(*(session.stop() for session in self._sessions.values()))


class LocalProvider(_PipeProvider):
    async def _launch(self, session_id: str) -> PipeSession:
        try:
            folder = tempfile.mkdtemp(prefix="rolltap-")
            # A solution that runs as another user has its own folder inside.
            await asyncio.to_thread(Path(folder).chmod, 0o711)
        except OSError as error:
            raise never_started(error) from None
        # Generated code has no use for this shell's secrets.
        env = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
        session = PipeSession(session_id, partial(self._remove, folder))
        main = _LOCAL_MAIN.format(home=f"{folder}/home", folder=folder)
        await session.start([sys.executable, *PYTHON_ARGUMENTS], main, env | {"TMPDIR": folder})
        return session

    async def _remove(self, folder: str, process: asyncio.subprocess.Process) -> None:
        from rolltap.agentcore.emulator.wrapper import kill_process_tree

        await asyncio.to_thread(kill_process_tree, process.pid)
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        await _exits(process)


class ContainerProvider(_PipeProvider):
    def __init__(self, engine: str, image: str) -> None:
        super().__init__()
        self._engine = engine
        self._image = image
        # These are the sessions with other clients' containers, by container name.
        self._attached: dict[str, PipeSession] = {}

    async def check(self) -> None:
        engine, image = self._engine, self._image
        for arguments, advice in (
            (["info"], f"{engine} does not answer. Install or start it, or choose another --sandbox."),
            (["image", "inspect", "--", image], f"{engine} has no image {image}. Run: {engine} pull {image}"),
        ):
            try:
                await asyncio.to_thread(engine_output, engine, *arguments)
            except (OSError, subprocess.CalledProcessError):
                raise SetupError(advice) from None
        await super().check()

    async def attach(self, session_id: str) -> Session:
        """Return a running sandbox's session, starting a second server in another client's container."""
        if session_id in self._sessions:
            return await super().attach(session_id)
        name = _container_name(session_id)
        if session := self._attached.get(name):
            await session.require_alive()
            return session
        argv = [self._engine, "exec", "--interactive", name, "python3", *PYTHON_ARGUMENTS]
        session = PipeSession(session_id, partial(self._detach, name))
        try:
            await session.start(argv, f"server.serve({_HOME!r})")
        except InfrastructureFailure:
            raise session_lost(session_id) from None
        self._attached[name] = session
        return session

    async def aclose(self) -> None:
        attached, self._attached = self._attached, {}
        await asyncio.gather(super().aclose(), *(session.stop() for session in attached.values()))

    async def _launch(self, session_id: str) -> PipeSession:
        name = _container_name(session_id)
        argv = [self._engine, "run", "--rm", "--interactive", "--pull=never", f"--name={name}"]
        argv += [*_CONFINEMENT, *_ENGINE_FLAGS[self._engine], "--entrypoint=python3", self._image]
        session = PipeSession(session_id, partial(self._remove, name))
        await session.start([*argv, *PYTHON_ARGUMENTS], f"server.supervise({_HOME!r})")
        return session

    async def _remove(self, name: str, process: asyncio.subprocess.Process) -> None:
        # The engine removes a container that ends by itself.
        if not await _exits(process):
            await asyncio.to_thread(remove_container, self._engine, name)

    async def _detach(self, name: str, process: asyncio.subprocess.Process) -> None:
        """Remove the container, unless this client is only closing and leaves it to its owner."""
        await _exits(process)
        if self._attached.pop(name, None):
            await asyncio.to_thread(remove_container, self._engine, name)


def _container_name(session_id: str) -> str:
    return f"rolltap-sandbox-{session_id}"


async def _exits(process: asyncio.subprocess.Process) -> bool:
    """Wait for the process, kill it if it lingers, and return whether it ended well."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(process.wait(), _EXIT_SECONDS) == 0
    with suppress(ProcessLookupError):
        process.kill()
    return False
