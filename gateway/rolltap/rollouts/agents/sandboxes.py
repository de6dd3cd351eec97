"""Provides `config.sandbox`, the sandbox that a function agent gets with its rollout."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from rolltap.agentcore.sandbox import CommandResult
from rolltap.errors import InvalidRequest

T = TypeVar("T")


class Commands(Protocol):
    """Lists the methods of a sandbox, wherever it runs. `Sandbox` documents them."""

    async def run(
        self,
        command: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
        timeout: float = 600,  # noqa: ASYNC109 - it is the command's, and enforced in the sandbox.
    ) -> CommandResult: ...

    async def upload(self, source: str | Path, target: str) -> None: ...

    async def download(self, source: str, target: str | Path) -> None: ...


class RolloutSandbox:
    """A sandbox that starts at its first use. Any event loop may call it, so `asyncio.run` works."""

    def __init__(self, start: Callable[[], Awaitable[Commands]]) -> None:
        self._start = start
        self._loop = asyncio.get_running_loop()
        self._starting = asyncio.Lock()
        self._calls: set[asyncio.Task[Any]] = set()
        self._closed = False
        self._sandbox: Commands | None = None

    async def run(self, command: Sequence[str], **options: Any) -> CommandResult:
        return await self._call(lambda sandbox: sandbox.run(command, **options))

    async def upload(self, source: str | Path, target: str) -> None:
        await self._call(lambda sandbox: sandbox.upload(source, target))

    async def download(self, source: str, target: str | Path) -> None:
        await self._call(lambda sandbox: sandbox.download(source, target))

    async def aclose(self) -> None:
        """Refuse further commands, since an agent's thread may run on and must not reach the tests."""
        self._closed = True
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    async def _call(self, use: Callable[[Commands], Awaitable[T]]) -> T:
        async def on_own_loop() -> T:
            if self._closed:
                raise InvalidRequest("This sandbox's rollout has ended.")
            task = asyncio.current_task()
            assert task is not None
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
            async with self._starting:
                self._sandbox = self._sandbox or await self._start()
            return await use(self._sandbox)

        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(on_own_loop(), self._loop))
