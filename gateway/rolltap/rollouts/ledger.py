"""A run's record in the store: which rollouts began, ended and were stopped. It is what a resume reads."""

import fcntl
import hashlib
import re
import secrets
import time
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec import Struct

from rolltap.errors import SetupError
from rolltap.rollouts.attempts import Rollout
from rolltap.tasks.task import Task

_RUN_ID = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


class Header(Struct, tag="run"):
    # Names the tasks, agent, model and settings.
    fingerprint: str


class Began(Struct, tag="began"):
    session_id: str
    task_id: str
    attempt: int


class Ended(Struct, tag="ended"):
    rollout: Rollout


class Stopped(Struct, tag="stopped"):
    session_id: str


class Done(Struct, tag="done"):
    """Every attempt has had its turn."""


Line = Header | Began | Ended | Stopped | Done
_decode = msgspec.json.Decoder(Line).decode


def fingerprint(tasks: list[Task], *settings: object) -> str:
    """Equal for two starts of the same run."""
    described = [[(task.id, task.fields) for task in tasks], *settings]
    return hashlib.sha256(msgspec.json.encode(described, order="sorted")).hexdigest()


def new_run_id(kind: str) -> str:
    return f"{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def run_folder(store: Path, run_id: str) -> Path:
    if not _RUN_ID.fullmatch(run_id):
        raise SetupError(f"A run ID has up to 100 letters, digits and `_.-`, unlike {run_id!r}.")
    return store / "runs" / run_id


class Ledger:
    def __init__(self, store: Path, run_id: str, fingerprint: str) -> None:
        self.run_id = run_id
        self.path = run_folder(store, run_id) / "rollouts.jsonl"
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self.path.open("a+b", buffering=0)
        except OSError as error:
            raise SetupError(
                f"Cannot write to the store {store}: {error}. Choose another with --store."
            ) from None
        try:
            lines = self._claim(fingerprint)
        except SetupError:
            self._file.close()
            raise
        began = {line.session_id: line for line in lines if isinstance(line, Began)}
        self.earlier = [line.rollout for line in lines if isinstance(line, Ended)]
        ended = {rollout.session_id for rollout in self.earlier}
        self.unended = [line for session_id, line in began.items() if session_id not in ended]
        self.unstopped = began.keys() - {line.session_id for line in lines if isinstance(line, Stopped)}

    def write(self, line: Line) -> None:
        try:
            self._file.write(msgspec.json.encode(line) + b"\n")
        except OSError as error:
            raise SetupError(
                f"Cannot write to {self.path}: {error}. Free some room, and run again."
            ) from None

    def close(self) -> None:
        self._file.close()

    def _claim(self, fingerprint: str) -> list[Line]:
        if not _lock(self._file):
            raise SetupError(
                f"The run {self.run_id} is going on in another process. Choose another --run-id."
            )
        data = self.path.read_bytes()
        # A last line with no newline was torn by a crash.
        data = data[: data.rfind(b"\n") + 1]
        self._file.truncate(len(data))
        try:
            lines: list[Line] = [_decode(line) for line in data.splitlines()]
        except msgspec.DecodeError as error:
            raise SetupError(
                f"{self.path} is damaged ({error}). Start afresh with another --run-id."
            ) from None
        if not lines:
            self.write(Header(fingerprint))
        elif lines[0] != Header(fingerprint):
            raise SetupError(
                f"The run {self.run_id} had other tasks or settings. Repeat them, or choose another --run-id."
            )
        return lines


def interrupted_run(store: Path, fingerprint: str) -> str | None:
    """The latest run with this fingerprint, if it did not get to its end and nobody is running it."""
    header, done = (msgspec.json.encode(line) + b"\n" for line in (Header(fingerprint), Done()))
    for path in sorted(store.glob("runs/*/rollouts.jsonl"), key=lambda path: -path.stat().st_mtime):
        with path.open("rb") as file:
            if file.readline() == header and _lock(file):
                return None if file.read().endswith(done) else path.parent.name
    return None


def _lock(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
