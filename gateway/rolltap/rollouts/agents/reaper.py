"""Runs one rollout's program without the answers' files, keeps its output, and ends all that it started.

It is a script with no dependency, so that it starts quickly. Its job is one line of JSON on standard input,
and its report is JSON on standard output. It stops when its input closes, as at the driver's death.
Both are a socket, as is the program's descriptor for its result. The model's commands could open a pipe or
a file again through /proc, and forge a reward.
"""

import ctypes
import json
import os
import select
import shlex
import shutil
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

# The program's descriptor for its result. dash can only write to one of a single digit.
RESULT_DESCRIPTOR = 7
# Of each output, the log keeps this much of the start and as much of the end.
KEPT_BYTES = 256 << 10
# With this argument, the script only shows by its exit status whether it can hide files.
TRY_HIDING = "--try-hiding"
_PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 4, 36
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_BIND, _MS_REC, _MS_SLAVE = 0x1000, 0x4000, 0x80000
_NOTICE = "Rolltap hides this file, since it holds the answers. The task is on standard input.\n"
# A writer's process, user and group.
_CREDENTIALS = struct.Struct("iII")
_CHILDREN = Path(f"/proc/self/task/{os.getpid()}/children")


class _Output:
    """One of the program's outputs. A full disk loses its log, and never fails the program."""

    def __init__(self, ends: Iterable[int], log: Path | None = None) -> None:
        self.pipe, self.end = ends
        os.set_blocking(self.pipe, False)
        self.tail = b""
        self._size = 0
        # The log stays open, because its folder may be hidden later.
        self._log = None
        if log:
            with suppress(OSError):
                self._log = log.open("ab", buffering=0)

    def read(self) -> bool:
        """Take what is waiting, and say whether there was anything."""
        data = b""
        with suppress(BlockingIOError):
            data = self._take()
        if self._size < KEPT_BYTES:
            self._append(data[: KEPT_BYTES - self._size])
        self._size += len(data)
        self.tail = (self.tail + data)[-KEPT_BYTES:]
        return bool(data)

    def close(self) -> str:
        # A pipe holds no more than this, and a process that could not be ended may go on writing.
        for _ in range(8):
            self.read()
        if (left_out := self._size - 2 * KEPT_BYTES) > 0:
            self._append(f"\n[{left_out:,} bytes are left out.]\n".encode())
        if self._size > KEPT_BYTES:
            self._append(self.tail[KEPT_BYTES - self._size :])
        return self.tail.decode(errors="replace")

    def _take(self) -> bytes:
        return os.read(self.pipe, KEPT_BYTES)

    def _append(self, data: bytes) -> None:
        if self._log:
            with suppress(OSError):
                self._log.write(data)


class _Result(_Output):
    """The socket for the program's result. Linux says which processes write to it."""

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        if option := getattr(socket, "SO_PASSCRED", None):
            self._socket.setsockopt(socket.SOL_SOCKET, option, 1)
        self.writers: set[int] = set()
        super().__init__((self._socket.fileno(), theirs.detach()))

    def _take(self) -> bytes:
        data, notes, _, _ = self._socket.recvmsg(KEPT_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size))
        if data and notes:
            self.writers.add(_CREDENTIALS.unpack_from(notes[0][2])[0])
        return data


def _hide(paths: list[str], temporary: str) -> None:
    """Enter a mount namespace in which these folders are empty, and these files hold only a notice."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(result: int, action: str) -> None:
        if result:
            raise OSError(ctypes.get_errno(), f"Cannot {action}: {os.strerror(ctypes.get_errno())}")

    def mount(source: str, target: str, kind: bytes | None, flags: int) -> None:
        result = libc.mount(os.fsencode(source), os.fsencode(target), kind, ctypes.c_ulong(flags), None)
        check(result, f"mount on {target}")

    user, group = os.geteuid(), os.getegid()
    # A user namespace would cost root its privileges, which the program may need.
    check(libc.unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if user else 0)), "make a namespace")
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    # The machine's later mounts still appear here, and none of these appears there.
    mount("none", "/", None, _MS_REC | _MS_SLAVE)
    with tempfile.NamedTemporaryFile("w", dir=temporary) as notice:
        notice.write(_NOTICE)
        notice.flush()
        for path in paths:
            if Path(path).is_dir():
                mount("tmpfs", path, b"tmpfs", 0)
            elif Path(path).is_file():
                mount(notice.name, path, None, _MS_BIND)


def _watch(tools: dict[str, str], folder: Path) -> None:
    """Fill a folder with scripts that run these tools, and leave a mark there if one fails."""
    folder.mkdir()
    for name, path in tools.items():
        mark = shlex.quote(str(folder / f"{name}.failed"))
        script = f'#!/bin/sh\n{shlex.quote(path)} "$@" && exit\nstatus=$?\n: > {mark}\nexit $status\n'
        (folder / name).write_bytes(os.fsencode(script))
        (folder / name).chmod(0o700)


def _start(job: dict[str, Any], outputs: dict[int, _Output]) -> int:
    with tempfile.TemporaryFile(dir=job["temporary"]) as task:
        task.write(job["task"].encode())
        task.seek(0)
        ends = {0: task.fileno()} | {number: output.end for number, output in outputs.items()}
        return os.posix_spawnp(
            job["words"][0],
            job["words"],
            job["variables"],
            file_actions=[(os.POSIX_SPAWN_DUP2, end, number) for number, end in ends.items()],
            setpgroup=0,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
        )


def _wait(program: int, outputs: dict[int, _Output]) -> int | None:
    """Return the program's exit status, or None if the driver stopped it first."""
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    pipes = {output.pipe: output for output in outputs.values()}
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == program:
                return os.waitstatus_to_exitcode(ended[1])
        for ready in select.select([0, woken, *pipes], [], [])[0]:
            if ready == 0:
                return None
            if ready == woken:
                os.read(woken, 4096)
            elif not pipes[ready].read() and ready == outputs[RESULT_DESCRIPTOR].pipe:
                # The program has shut the socket down.
                del pipes[ready]


def _end_all(program: int) -> bool:
    """Kill the program's processes, and say whether that is sure to be all of them."""
    with suppress(OSError):
        os.killpg(program, signal.SIGKILL)
    # Each orphan becomes a child of this process, whatever session or variables it has.
    with suppress(OSError):
        while children := list(map(int, _CHILDREN.read_text().split())):
            for child in children:
                os.kill(child, signal.SIGKILL)
            for child in children:
                os.waitpid(child, 0)
        return True
    return False


def main() -> None:
    job = json.loads(sys.stdin.readline())
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    adopts_orphans = prctl is not None and prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    logs = Path(job["logs"])
    result = _Result()
    outputs = {
        1: _Output(os.pipe(), logs / "stdout.txt"),
        2: _Output(os.pipe(), logs / "stderr.txt"),
        RESULT_DESCRIPTOR: result,
    }
    tools = Path(job["temporary"], ".tools")
    report: dict[str, object]
    try:
        Path(job["temporary"]).mkdir(0o700)
        if job["hidden"]:
            _hide(job["hidden"], job["temporary"])
        if job["watched"]:
            _watch(job["watched"], tools)
            job["variables"]["PATH"] = f"{tools}:{job['variables'].get('PATH', os.defpath)}"
        # This closes the reaper's memory and descriptors to all but root. `_hide` would not work after it.
        if prctl:
            prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
        program = _start(job, outputs)
    except OSError as error:
        report = {"start_error": str(error), "ended_all": True}
    else:
        status = _wait(program, outputs)
        report = {"status": status, "ended_all": _end_all(program) and adopts_orphans}
        report |= zip(("stdout", "stderr", "result"), map(_Output.close, outputs.values()), strict=True)
        report["is_from_child"] = bool(result.writers - {program})
        report["failed_tools"] = [name for name in job["watched"] if (tools / f"{name}.failed").exists()]
    shutil.rmtree(job["temporary"], ignore_errors=True)
    with suppress(ConnectionError), open(1, "w", closefd=False) as driver:
        json.dump(report, driver)


if __name__ == "__main__":
    if TRY_HIDING in sys.argv:
        _hide([__file__, str(Path(__file__).parent)], tempfile.gettempdir())
    else:
        main()
