"""The way to the process that reads the store. In a thread, the reading would hold the GIL against agents."""

import asyncio
import multiprocessing
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import orjson

from rolltap.errors import RolltapError, StoreUnavailable
from rolltap.store.objects import on_s3


class Answer(NamedTuple):
    status: int
    media_type: str
    body: bytes

    @classmethod
    def of(cls, value: object, status: int = 200) -> "Answer":
        return cls(status, "application/json", orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))

    @classmethod
    def of_error(cls, error: RolltapError) -> "Answer":
        return cls.of({"error": {"message": str(error), "code": error.code}}, error.status)


class Link:
    """Starts the process with the first question, and again whenever it has left."""

    def __init__(self, store: str | Path, journal: str | Path | None) -> None:
        where = str(store if on_s3(store) else Path(store).resolve())
        folder = str(Path(journal).resolve()) if journal else "" if on_s3(store) else where
        self._arguments = [where, folder]
        self._thread = ThreadPoolExecutor(1, "rolltap-viewer")
        self._process: _Process | None = None

    async def ask(self, name: str, parameters: dict[str, str]) -> Answer:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._ask, name, parameters)

    def _ask(self, name: str, parameters: dict[str, str]) -> Answer:
        for _ in range(2):
            try:
                self._process = self._process or _Process(self._arguments)
                self._process.connection.send((name, parameters))
                answer: Answer = self._process.connection.recv()
                return answer
            except (EOFError, OSError):
                self._process = None
        raise StoreUnavailable("The process that reads the store for the viewer has ended. The log has more.")


class _Process:
    def __init__(self, arguments: list[str]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rolltap.viewer.worker", str(theirs.fileno()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                # Ctrl-C is for the gateway. This one leaves when the connection closes.
                process_group=0,
            )
        weakref.finalize(self, _end, process, self.connection)


def _end(process: "subprocess.Popen[bytes]", connection: Connection) -> None:
    connection.close()
    process.kill()
    process.wait()
