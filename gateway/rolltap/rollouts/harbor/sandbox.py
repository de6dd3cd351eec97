"""A Harbor environment with the interface of `Sandbox`, for the user's own agent."""

import asyncio
import base64
import errno
import shlex
import tempfile
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from rolltap.agentcore.sandbox import NOT_STARTED, CommandResult, check_command, noting_outages, on_outage
from rolltap.errors import InfrastructureFailure, InvalidRequest, RolltapError

T = TypeVar("T")

# Both outputs must fit, encoded, in the one MiB that some providers pass on.
_OUTPUT_BYTES = 256 << 10
_REPORT_SECONDS = 120
_MARK = "rolltap-result"
# Providers merge the two outputs, wait for background processes, and leave a command running at a timeout.
_SCRIPT = """\
out=$(mktemp -d)
began=$(date +%s%N)
{{ {cd} timeout -s KILL {timeout} {command}; }} </dev/null >"$out/1" 2>"$out/2"
echo "{mark} $? $((($(date +%s%N) - began) / 1000000))"
for name in 1 2; do head -c {limit} "$out/$name" | base64; echo {mark}; done
rm -rf "$out"
"""


class HarborSandbox:
    def __init__(self, environment: Any) -> None:
        self._environment = environment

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
        if any("\0" in word for word in command):
            raise InfrastructureFailure(NOT_STARTED, "The command did not start: it holds a null byte.")
        if files:
            await self._write(files, cwd or ".")
        script = _SCRIPT.format(
            cd=f"cd -- {shlex.quote(cwd)} &&" if cwd else "",
            timeout=timeout,
            command=shlex.join(command),
            mark=_MARK,
            limit=_OUTPUT_BYTES + 1,
        )
        output = await self._shell(script, dict(env or {}), timeout)
        with noting_outages():
            result = _parsed(output, timeout)
        on_outage.get()(None)
        return result

    async def upload(self, source: str | Path, target: str) -> None:
        path = Path(source)
        if not await asyncio.to_thread(path.exists):
            raise InvalidRequest(f"Cannot upload {source}: there is no such file.")
        is_folder = await asyncio.to_thread(path.is_dir)
        absolute = await self._absolute(target)
        await self.run(["mkdir", "-p", str(absolute if is_folder else absolute.parent)])
        copy = self._environment.upload_dir if is_folder else self._environment.upload_file
        await _asking(copy(path, str(absolute)))

    async def download(self, source: str, target: str | Path) -> None:
        absolute = str(await self._absolute(source))
        found = await self.run(["stat", "-L", "-c", "%F", absolute])
        if found.exit_code:
            raise InvalidRequest(f"The sandbox says: {found.stderr.strip()}")
        is_folder = found.stdout.strip() == "directory"
        await asyncio.to_thread(
            (Path(target) if is_folder else Path(target).parent).mkdir, parents=True, exist_ok=True
        )
        copy = self._environment.download_dir if is_folder else self._environment.download_file
        await _asking(copy(absolute, target))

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

    async def _shell(self, script: str, env: dict[str, str], seconds: float) -> str:
        done = await _asking(
            self._environment.exec(script, env=env, timeout_sec=int(seconds) + _REPORT_SECONDS)
        )
        return f"{done.stdout or ''}{done.stderr or ''}"


async def _asking(request: Awaitable[T]) -> T:
    with noting_outages():
        try:
            return await request
        except RolltapError:
            raise
        except Exception as error:  # noqa: BLE001 - the request's boundary: providers raise many kinds.
            too_long = isinstance(error, OSError) and error.errno == errno.E2BIG
            cause = NOT_STARTED if too_long else "sandbox_unavailable"
            raise InfrastructureFailure(cause, f"The sandbox failed: {error}") from None


def _parsed(output: str, timeout: float) -> CommandResult:
    try:
        _, first, second, _ = output.split(_MARK)
        ending, _, first = first.partition("\n")
        status, milliseconds = map(int, ending.split())
        stdout, stderr = base64.b64decode(first), base64.b64decode(second)
    except ValueError:
        raise InfrastructureFailure("sandbox_unavailable", f"The sandbox failed: {output[-500:]}") from None
    return CommandResult(
        status,
        stdout[:_OUTPUT_BYTES].decode(errors="replace"),
        stderr[:_OUTPUT_BYTES].decode(errors="replace"),
        timed_out=status != 0 and milliseconds >= 1000 * timeout,
        stdout_truncated=len(stdout) > _OUTPUT_BYTES,
        stderr_truncated=len(stderr) > _OUTPUT_BYTES,
    )
