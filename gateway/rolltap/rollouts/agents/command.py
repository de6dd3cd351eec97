"""An agent that is a program: it gets its task on standard input, and its session in variables."""

import asyncio
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from rolltap.agentcore.emulator.wrapper import kill_process_tree
from rolltap.errors import AgentFailure, InfrastructureFailure, SetupError
from rolltap.rollouts.agents.base import Job, output_folder
from rolltap.sessions.records import AGENT_ERROR
from rolltap.utils.interrupts import interrupted
from rolltap.utils.plugins import command_words

_SESSION_VARIABLE = "ROLLTAP_SESSION_ID"
# These would send its calls elsewhere, or let it finish its own session.
_WITHHELD = frozenset(
    "ANTHROPIC_AUTH_TOKEN CLAUDE_CODE_OAUTH_TOKEN CLAUDE_CODE_USE_BEDROCK CLAUDE_CODE_USE_VERTEX "
    "CODEX_API_KEY ROLLTAP_ADMIN_KEY ROLLTAP_ENGINE_KEY ROLLTAP_ENGINE_ADMIN_KEY".split()
)
_SHELL_OPERATORS = frozenset("| || && ; < > >> 2>&1 &".split())
_ERROR_CHARACTERS = 1000


class CommandAgent:
    def __init__(self, command: str, store: Path) -> None:
        self._words = command_words(command)
        self._store = store
        self._processes: dict[str, asyncio.Task[asyncio.subprocess.Process]] = {}
        self._temporary: dict[str, str] = {}
        if operators := _SHELL_OPERATORS.intersection(self._words):
            raise SetupError(
                f"No shell reads --agent-command, so `{min(operators)}` means nothing. Use sh -c '...'."
            )
        if shutil.which(self._words[0]) is None:
            raise SetupError(f"--agent-command names the program {self._words[0]!r}, which was not found.")

    async def run(self, job: Job) -> object:
        folder = output_folder(self._store, job)
        # In a task of its own, so that `stop` finds the process however early the job is cancelled.
        starting = self._processes[job.id] = asyncio.create_task(self._start(job, folder))
        try:
            process = await asyncio.shield(starting)
        except OSError as error:
            raise InfrastructureFailure("never_started", f"Cannot start {self._words[0]}: {error}") from None
        job.accepted = True
        job.begin()
        if status := await process.wait():
            if interrupted.is_set():
                raise InfrastructureFailure("interrupted", "The run was stopped.")
            ending = (await _read(folder / "stderr.txt")).strip()[-_ERROR_CHARACTERS:]
            raise AgentFailure(AGENT_ERROR, f"The command exited with status {status}. {ending}".strip())
        return _result((await _read(folder / "stdout.txt")).rstrip().rpartition("\n")[2])

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        await asyncio.to_thread(_kill_marked, job_id)
        if starting := self._processes.pop(job_id, None):
            with suppress(OSError):
                process = await starting
                await asyncio.to_thread(kill_process_tree, process.pid)
                await process.wait()
        if temporary := self._temporary.pop(job_id, None):
            await asyncio.to_thread(shutil.rmtree, temporary, ignore_errors=True)

    async def aclose(self) -> None:
        """There is nothing to close."""

    async def _start(self, job: Job, folder: Path) -> asyncio.subprocess.Process:
        await asyncio.to_thread(folder.mkdir, parents=True)
        temporary = self._temporary[job.id] = tempfile.mkdtemp(prefix="rolltap-")
        # Files, and not pipes: a child in the background could hold a pipe open.
        with (
            tempfile.TemporaryFile() as task,
            (folder / "stdout.txt").open("wb") as stdout,
            (folder / "stderr.txt").open("wb") as stderr,
        ):
            task.write(json.dumps(job.payload, ensure_ascii=False).encode() + b"\n")
            task.seek(0)
            return await asyncio.create_subprocess_exec(
                *self._words,
                stdin=task,
                stdout=stdout,
                stderr=stderr,
                env=_variables(job) | {"TMPDIR": temporary},
                start_new_session=True,
            )


def _variables(job: Job) -> dict[str, str]:
    config = job.config
    inherited = {name: value for name, value in os.environ.items() if name not in _WITHHELD}
    return inherited | {
        _SESSION_VARIABLE: job.id,
        "OPENAI_BASE_URL": config.base_url,
        "OPENAI_API_BASE": config.base_url,
        "OPENAI_API_KEY": config.api_key,
        "OPENAI_MODEL": config.model_id,
        "ANTHROPIC_BASE_URL": config.base_url.rstrip("/").removesuffix("/v1"),
        "ANTHROPIC_API_KEY": config.api_key,
        "ANTHROPIC_MODEL": config.model_id,
    }


async def _read(path: Path) -> str:
    return await asyncio.to_thread(path.read_text, "utf-8", errors="replace")


def _result(line: str) -> object:
    """A bare number is an answer. As a reward, the answer 42 would earn 42."""
    with suppress(ValueError, RecursionError):
        value = json.loads(line)
        if isinstance(value, dict):
            return value
        if isinstance(value, str):
            return {"answer": value}
    return {"answer": line}


def _kill_marked(job_id: str) -> None:
    """Its variables find a daemon that has left the POSIX session, and what a killed driver left."""
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.environ().get(_SESSION_VARIABLE) == job_id:
                kill_process_tree(os.getsid(process.pid))
