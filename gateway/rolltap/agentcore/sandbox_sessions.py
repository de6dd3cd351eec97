"""Defines what a sandbox needs from its provider, and provides sandboxes from a runtime or a URL."""

import asyncio
import uuid
from typing import Protocol

from rolltap.agentcore.client import RuntimeClient, envelope, is_envelope_reply
from rolltap.errors import AgentFailure, InfrastructureFailure, SetupError
from rolltap.utils.json import Json

NOT_STARTED = "command_not_started"
START_SECONDS = 900
# A shared server is running already, so one that takes longer than this is hung.
_SHARED_START_SECONDS = 60
# Invoking a session that has ended starts an empty one. This invocation's record tells the two apart.
_START_MARKER = "rolltap-started"


class Session(Protocol):
    """A session is the connection to one sandbox's server."""

    id: str

    async def require_alive(self) -> None: ...

    async def run(self, command: Json) -> object: ...

    async def transfer(self, request: Json) -> Json: ...

    async def stop(self) -> None: ...


class Provider(Protocol):
    # Whether all sandboxes share one server, so that a command in one can break the others.
    is_shared: bool
    # The number of commands that can run at once without slowing or breaking each other.
    capacity: int

    async def check(self) -> None:
        """Raise SetupError if no sandbox could ever start."""

    async def start(self) -> Session: ...

    async def attach(self, session_id: str) -> Session: ...

    async def aclose(self) -> None: ...


def not_started(reason: object) -> AgentFailure:
    return AgentFailure(NOT_STARTED, f"The command did not start: {reason}")


def never_started(reason: object) -> InfrastructureFailure:
    return InfrastructureFailure("never_started", f"The sandbox did not start: {reason}")


def session_lost(session_id: str) -> InfrastructureFailure:
    return InfrastructureFailure("session_lost", f"The sandbox {session_id} has ended. Start another.")


class RuntimeSession:
    def __init__(self, runtime: RuntimeClient, session_id: str) -> None:
        self.id = session_id
        self._runtime = runtime

    async def start(self) -> None:
        endpoint = self._runtime.endpoint
        started = False
        try:
            async with asyncio.timeout(START_SECONDS if endpoint.has_sessions else _SHARED_START_SECONDS):
                if await self._runtime.start(self.id, {"action": "start"}) != {"status": "ok"}:
                    raise SetupError(f"{endpoint.url} serves no sandbox. Deploy `rolltap_agent.sandbox`.")
                await self._invoke(_START_MARKER, {"command": ["true"]})
            started = True
        except (TimeoutError, AgentFailure) as error:
            raise never_started(repr(error)) from None
        finally:
            if not started:
                await self._runtime.stop(self.id)

    async def require_alive(self) -> None:
        """Raise if the session has ended. AgentCore would silently answer from a new, empty machine."""
        reply = await self._runtime.call(self.id, envelope("get", _START_MARKER))
        if not is_envelope_reply(reply, _START_MARKER) or reply["status"] != "completed":
            await self._runtime.stop(self.id)
            raise session_lost(self.id)

    async def run(self, command: Json) -> object:
        return await self._invoke(uuid.uuid4().hex, command)

    async def transfer(self, request: Json) -> Json:
        reply: Json = await self._runtime.call(self.id, {"transfer": request})
        # Check afterwards, since a session that had ended would have been replaced by an empty one.
        await self.require_alive()
        return reply

    async def stop(self) -> None:
        if not self._runtime.endpoint.has_sessions:
            await self._runtime.call(self.id, {"action": "stop"})
        await self._runtime.stop(self.id, leftover=True)

    async def _invoke(self, invocation_id: str, command: Json) -> object:
        reply = await self._runtime.call(self.id, command | envelope("start", invocation_id))
        try:
            return await self._runtime.result(self.id, invocation_id, reply)
        except AgentFailure as error:
            raise not_started(error) from None


class RuntimeProvider:
    def __init__(self, runtime: RuntimeClient) -> None:
        self.runtime = runtime
        self.is_shared = not runtime.endpoint.has_sessions
        self.capacity = 1 if self.is_shared else 1000

    async def check(self) -> None:
        """Check nothing: a session costs money, so the first real one serves as the check."""

    async def start(self) -> Session:
        session = RuntimeSession(self.runtime, str(uuid.uuid4()))
        await session.start()
        return session

    async def attach(self, session_id: str) -> Session:
        session = RuntimeSession(self.runtime, session_id)
        await session.require_alive()
        return session

    async def aclose(self) -> None:
        await self.runtime.aclose()
