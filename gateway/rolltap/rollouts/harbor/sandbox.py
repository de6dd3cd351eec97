"""Gives a Harbor environment the interface of `Sandbox`, for the user's own agent."""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from rolltap.agentcore.sandbox import NOT_STARTED, CommandResult, check_command
from rolltap.errors import AgentFailure, InvalidRequest, RolloutFailure
from rolltap.rollouts.harbor.blame import Blame
from rolltap.rollouts.harbor.commands import Command
from rolltap.rollouts.harbor.scripts import SandboxBroken, run_script
from rolltap.utils.plugins import describe

T = TypeVar("T")

_REPORT_SECONDS = 120


class HarborSandbox:
    def __init__(self, environment: Any, blame: Blame, note: Callable[[RolloutFailure | None], None]) -> None:
        """`note` is given each failure that stands even if the agent hides it, and None when that is over."""
        self._environment = environment
        self._blame = blame
        self._note = note

    async def run(
        self,
        command: Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        files: Mapping[str, str] | None = None,
        timeout: float = 600,  # noqa: ASYNC109 - it is the command's, and enforced in the sandbox.
    ) -> CommandResult:
        check_command(command)
        if not timeout > 0:
            raise InvalidRequest(f"`timeout` must be a number of seconds above 0, not {timeout!r}.")
        if files:
            await self._write(files, cwd or ".")
        wrapped = Command(command, cwd, timeout)
        done = await self._asking(
            self._environment.exec(
                wrapped.script, env=dict(env or {}), timeout_sec=int(timeout) + _REPORT_SECONDS
            )
        )
        output = f"{done.stdout or ''}{done.stderr or ''}"
        result = wrapped.result(output)
        if result is None:
            # A command such as `pkill bash` ends its own script, and leaves a sandbox that works.
            await self._require_working()
            result = CommandResult(done.return_code or 1, "", output[-500:], timed_out=False)
        self._note(None)
        return result

    async def upload(self, source: str | Path, target: str) -> None:
        path = Path(source)
        if not await asyncio.to_thread(path.exists):
            raise InvalidRequest(f"Cannot upload {source}: there is no such file.")
        is_folder = await asyncio.to_thread(path.is_dir)
        absolute = await self._absolute(target)
        await self.run(["mkdir", "-p", str(absolute if is_folder else absolute.parent)])
        copy = self._environment.upload_dir if is_folder else self._environment.upload_file
        await self._asking(copy(path, str(absolute)))

    async def download(self, source: str, target: str | Path) -> None:
        absolute = str(await self._absolute(source))
        status = await self.run(["stat", "-L", "-c", "%F", absolute])
        if status.exit_code:
            raise InvalidRequest(f"The sandbox says: {status.stderr.strip()}")
        is_folder = status.stdout.strip() == "directory"
        await asyncio.to_thread(
            (Path(target) if is_folder else Path(target).parent).mkdir, parents=True, exist_ok=True
        )
        copy = self._environment.download_dir if is_folder else self._environment.download_file
        await self._asking(copy(absolute, target))

    async def _absolute(self, path: str) -> PurePosixPath:
        folder = "/" if path.startswith("/") else (await self.run(["pwd"])).stdout.removesuffix("\n")
        return PurePosixPath(folder, path)

    async def _write(self, files: Mapping[str, str], cwd: str) -> None:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, "files")
            for name, text in files.items():
                if name.startswith("/") or ".." in PurePosixPath(name).parts:
                    raise InvalidRequest(f"The file {name!r} is not under the working directory.")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text.encode())
            await self.upload(folder, cwd)

    async def _asking(self, request: Awaitable[T]) -> T:
        try:
            return await request
        except InvalidRequest:
            raise
        except Exception as error:  # noqa: BLE001 - the request's boundary: providers raise many kinds.
            await self._require_working()
            # The sandbox works, so the request is at fault, as with a null byte or too long a command.
            raise AgentFailure(
                NOT_STARTED, f"The sandbox did not take the request: {describe(error)}"
            ) from None

    async def _require_working(self) -> None:
        try:
            await run_script(self._environment, "")
        except SandboxBroken as error:
            failure = await self._blame.of(f"The sandbox failed: {error}")
            self._note(failure)
            raise failure from None
