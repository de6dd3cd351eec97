"""An agent that is a program: it gets its task on standard input, and its session in variables."""

import asyncio
import json
import logging
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from rolltap.errors import AgentFailure, InfrastructureFailure, RewardError, SetupError
from rolltap.rewards.results import SCORE_FIELDS
from rolltap.rollouts.agents import reaper
from rolltap.rollouts.agents.answer_files import CONTAINER_TOOLS, tools_that_hiding_breaks
from rolltap.rollouts.agents.base import Job, output_folder
from rolltap.rollouts.agents.children import kill_marked
from rolltap.sessions.records import AGENT_ERROR
from rolltap.tasks import answers
from rolltap.utils.json import Json
from rolltap.utils.plugins import command_words

logger = logging.getLogger("rolltap")

_SESSION_VARIABLE = "ROLLTAP_SESSION_ID"
_RESULT_VARIABLE = "ROLLTAP_RESULT_FD"
# What a program needs in order to run. None of these holds a secret.
_INHERITED = frozenset(
    "PATH HOME USER LOGNAME SHELL TERM TZ LANG LANGUAGE LC_ALL LC_CTYPE VIRTUAL_ENV CONDA_PREFIX PYTHONPATH "
    "PYTHONUNBUFFERED NODE_PATH LD_LIBRARY_PATH SSL_CERT_FILE SSL_CERT_DIR DO_NOT_TRACK".split()
)
# Claude Code would otherwise name other models for its sub-agents and its housekeeping.
_MODEL_VARIABLES = (
    "OPENAI_MODEL ANTHROPIC_MODEL ANTHROPIC_DEFAULT_HAIKU_MODEL ANTHROPIC_DEFAULT_SONNET_MODEL "
    "ANTHROPIC_DEFAULT_OPUS_MODEL".split()
)
_KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY")
_ADDRESS_VARIABLES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL")
_SHELL_OPERATORS = frozenset("| || && ; < > >> 2>&1 &".split())
_ERROR_CHARACTERS = 1000
_STOP_SECONDS = 20
_TOOL_FAILED = (
    "The program ran {}, which does not work while the tasks' answers are hidden from it. "
    "If it needs to, pass --sandbox local, which hides nothing."
)
_ALREADY_GRADED = (
    "The program gave a reward for a task that has a grader of its own. Leave the reward out, or pass "
    "--sandbox local to trust the program and its model's commands."
)
_EXCLUDED_BY_CHILD = (
    "A process that the program started has reported an outage, and it may be a command of the model's. "
    "Report from the process that --agent-command starts, with no wrapper such as `uv run`, and close "
    f"descriptor {reaper.RESULT_DESCRIPTOR} for the model's commands. Or pass --sandbox local to trust them."
)
_MAY_NEED_MORE = "If it needs the task file, the store, sudo or rootless containers, pass --sandbox local."


class _Report(msgspec.Struct):
    """The reaper's report on a program that has ended."""

    ended_all: bool = False
    start_error: str | None = None
    status: int | None = None
    stdout: str = ""
    stderr: str = ""
    result: str = ""
    # Whether another process than the program's own wrote to its descriptor.
    is_from_child: bool = False
    failed_tools: list[str] = []


class CommandAgent:
    """Runs a program for each rollout.

    Args:
        variables: The names of this process's variables that the program gets, beyond the usual few.
        shown: Returns the fields of a task that the program may see.
        is_trusted: Whether any of the program's processes may exclude its rollout.
        may_reward: Says whether the program may give a task's rewards.
        model_name: What it is told that the policy is called, in place of the model's own name.
        hidden: The files and folders that the program cannot see.
    """

    def __init__(
        self,
        command: str,
        store: Path,
        variables: Collection[str],
        shown: Callable[[Json], Json],
        is_trusted: bool,
        may_reward: Callable[[Json], bool],
        model_name: str | None,
        hidden: Sequence[str],
    ) -> None:
        self._words = command_words(command)
        self._store = store
        self._shown = shown
        self._is_trusted = is_trusted
        self._may_reward = may_reward
        self._hidden = hidden
        self._watched = tools_that_hiding_breaks() if hidden else {}
        self._warned: set[str] = set()
        self._model_name = model_name
        self._inherited = inherited_variables(variables)
        self._running: dict[str, tuple[asyncio.Task[_Report], asyncio.Event]] = {}
        if operators := _SHELL_OPERATORS.intersection(self._words):
            raise SetupError(
                f"No shell reads --agent-command, so `{min(operators)}` means nothing. Use sh -c '...'."
            )
        if shutil.which(self._words[0]) is None:
            raise SetupError(f"--agent-command names the program {self._words[0]!r}, which was not found.")

    async def run(self, job: Job) -> object:
        stopped = asyncio.Event()
        # In a task of its own, so that `stop` finds the processes however early the job is cancelled.
        running = asyncio.create_task(self._run_program(job, stopped))
        self._running[job.id] = (running, stopped)
        report = await asyncio.shield(running)
        if report.start_error:
            raise InfrastructureFailure(
                "never_started", f"Cannot start {self._words[0]}: {report.start_error}"
            )
        # A model often tries sudo by itself, which must not stop a run. A container is the program's set-up.
        failed_early = bool(self._hidden) and report.status != 0 and not await job.has_called()
        for tool in report.failed_tools:
            if failed_early or tool in CONTAINER_TOOLS:
                raise SetupError(_TOOL_FAILED.format(tool))
        # A program that has met an outage may say so, and then exit as it likes.
        if exclusion := _exclusion(report.result):
            if report.is_from_child and not self._is_trusted and await job.has_called():
                raise SetupError(_EXCLUDED_BY_CHILD)
            return (_answer(report.stdout) if report.status == 0 else {}) | exclusion
        if report.status == 0:
            reported = _reported(report.result)
            # A command of the model's may have inherited the descriptor.
            if reported.keys() & SCORE_FIELDS and not self._may_reward(job.payload):
                raise RewardError(_ALREADY_GRADED)
            return _answer(report.stdout) | reported
        ending = "was killed" if report.status is None else f"exited with status {report.status}"
        parts = (f"The command {ending}.", report.stderr.strip()[-_ERROR_CHARACTERS:])
        raise AgentFailure(AGENT_ERROR, " ".join(filter(None, (*parts, _MAY_NEED_MORE * failed_early))))

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        ended_all = not leftover
        if job_id in self._running:
            running, stopped = self._running.pop(job_id)
            stopped.set()
            report = await running
            ended_all = report.ended_all
            for tool in set(report.failed_tools) - self._warned:
                self._warned.add(tool)
                logger.warning(_TOOL_FAILED.format(tool))
        if not ended_all:
            await asyncio.to_thread(kill_marked, _SESSION_VARIABLE, job_id)
            await asyncio.to_thread(shutil.rmtree, _temporary_folder(job_id), ignore_errors=True)

    async def aclose(self) -> None:
        """There is nothing to close."""

    async def _run_program(self, job: Job, stopped: asyncio.Event) -> _Report:
        logs = output_folder(self._store, job)
        try:
            await asyncio.to_thread(logs.mkdir, parents=True)
            process, reader, writer = await _start_reaper(self._inherited | {_SESSION_VARIABLE: job.id})
        except OSError as error:
            return _Report(True, str(error))
        order = {
            "words": self._words,
            "task": json.dumps(self._shown(job.payload), ensure_ascii=False) + "\n",
            "variables": self._variables(job),
            "logs": str(logs),
            "hidden": self._hidden,
            "watched": self._watched,
            "temporary": _temporary_folder(job.id),
        }
        writer.write(json.dumps(order).encode() + b"\n")
        job.accepted = True
        job.begin()
        reading = asyncio.create_task(reader.read())
        stopping = asyncio.create_task(stopped.wait())
        await asyncio.wait([reading, stopping], return_when="FIRST_COMPLETED")
        stopping.cancel()
        if not reading.done() and not writer.is_closing():
            with suppress(OSError):
                writer.write_eof()
        try:
            return msgspec.json.decode(await asyncio.wait_for(reading, _STOP_SECONDS), type=_Report)
        except (TimeoutError, ConnectionError, msgspec.DecodeError):
            # The program has stopped or killed its reaper.
            with suppress(ProcessLookupError):
                process.kill()
            return _Report()
        finally:
            writer.close()
            await process.wait()

    def _variables(self, job: Job) -> dict[str, str]:
        config = job.config
        addresses = (config.base_url, config.base_url, config.base_url.rstrip("/").removesuffix("/v1"))
        return {
            **self._inherited,
            **dict.fromkeys(_MODEL_VARIABLES, self._model_name or config.model_id),
            **dict.fromkeys(_KEY_VARIABLES, config.api_key),
            **dict(zip(_ADDRESS_VARIABLES, addresses, strict=True)),
            _SESSION_VARIABLE: job.id,
            _RESULT_VARIABLE: str(reaper.RESULT_DESCRIPTOR),
            "TMPDIR": _temporary_folder(job.id),
        }


def inherited_variables(named: Collection[str]) -> dict[str, str]:
    """Return the variables of this process that a program gets: the usual few, and those that are named."""
    for name in named:
        if name in (*_KEY_VARIABLES, *_ADDRESS_VARIABLES, *_MODEL_VARIABLES):
            raise SetupError(
                f"A program's {name} is that of its session. For calls to another model give --policy-name, "
                "or pass that value under another name."
            )
        if name not in os.environ:
            # It is cut at `=`, in case a secret was given with its name.
            raise SetupError(
                f"--agent-env takes the name of a variable that is set, unlike {name.partition('=')[0]:.40}"
                f"{'=…' * ('=' in name)}. Export it first."
            )
    return {name: value for name, value in os.environ.items() if name in _INHERITED or name in named}


async def _start_reaper(
    variables: dict[str, str],
) -> tuple[asyncio.subprocess.Process, asyncio.StreamReader, asyncio.StreamWriter]:
    ours, theirs = socket.socketpair()
    with theirs:
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-I", "-S", reaper.__file__),
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                env=variables,
                start_new_session=True,
            )
        except OSError:
            writer.close()
            raise
    return process, reader, writer


def _temporary_folder(job_id: str) -> str:
    return str(Path(tempfile.gettempdir(), f"rolltap-{job_id}"))


def _answer(output: str) -> Json:
    """Read a program's output, which the policy may have written, as an answer and nothing more."""
    output = output.replace("\r\n", "\n").strip("\n")
    # Before an answer that nothing marks, a program may have logged its progress.
    answer = output if answers.is_set_apart(output) else output.rstrip().rpartition("\n")[2]
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(output.rstrip().rpartition("\n")[2]), str | dict):
            answer = answers.reply_text(value) or answer
    return {"answer": answer} | ({} if answer == output else {"output": output})


def _exclusion(text: str) -> Json | None:
    with suppress(RewardError):
        if (reported := _reported(text)).get("status") == "excluded":
            # A status that the policy spelled out is ignored, and no reward may then come with it.
            return {name: value for name, value in reported.items() if name not in SCORE_FIELDS}
    return None


def _reported(text: str) -> Json:
    try:
        # Python's own decoder takes NaN, for the reward's check to name.
        report = json.loads(text.removeprefix("\ufeff")) if text.strip() else {}
    except (ValueError, RecursionError):
        report = None
    if not isinstance(report, dict):
        raise RewardError(
            f'${_RESULT_VARIABLE} takes one JSON object such as {{"reward": 1}}, written once and of at most '
            f"{reaper.KEPT_BYTES >> 10} KiB. It got {text!r:.200}."
        )
    return report
