"""An agent that is a Python function in the driver's process, and the processes that it starts."""

import asyncio
import copy
import inspect
import logging
import runpy
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import Any, TypeVar

import psutil

from rolltap.agentcore import agent_source
from rolltap.errors import AgentFailure, InfrastructureFailure, SetupError
from rolltap.rollouts.agents.base import Job
from rolltap.sessions.records import AGENT_ERROR
from rolltap.utils import plugins
from rolltap.utils.interrupts import Interrupted

logger = logging.getLogger("rolltap")

F = TypeVar("F", bound=Callable[..., Any])


def rollout(function: F) -> F:
    """Mark a function of `(task, config)`, sync or async, as an agent. It returns its answer or its reward.

    `task` has the task's fields. `config` has `base_url`, `api_key`, `model_id` and `sampling_params`.
    """
    try:
        inspect.signature(function).bind("task", "config")
    except (TypeError, ValueError):
        name = getattr(function, "__name__", type(function).__name__)
        raise SetupError(
            f"An agent is a function of (task, config), and {name} is not. "
            "Serve an app with `rolltap runtime`, and give its ARN."
        ) from None
    return function


class FunctionAgent:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = rollout(function)
        self._logged: set[type] = set()
        # The child processes of each job whose function has not returned.
        self._children: dict[str, ChildProcesses] = {}
        # An app's exceptions are judged by the same code. Its package needs AWS's SDK, so it is not imported.
        self._evidence = runpy.run_path(str(agent_source() / "rolltap_agent/evidence.py"))

    async def run(self, job: Job) -> object:
        job.accepted = True
        children = self._children[job.id] = ChildProcesses()
        children.track()
        driver_thread = threading.get_native_id()

        def begin() -> None:
            job.begin()
            if threading.get_native_id() != driver_thread:
                children.thread = threading.get_native_id()

        try:
            # A group's attempts share their task, so each gets a copy that it may change.
            arguments = copy.deepcopy((job.payload, job.config))
            return await plugins.call(self._function, *arguments, on_start=begin)
        except Interrupted:
            children.kill()
            raise InfrastructureFailure("interrupted", "The run was stopped.") from None
        except BaseException as error:  # The boundary with the user's agent.
            if job.cut_short and isinstance(error, asyncio.CancelledError):
                raise
            raise self._failure(error, job) from None
        finally:
            if job.cut_short:
                children.kill()
            self._children.pop(job.id, None)

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        """End the processes of a function that runs on. It ends at its next call, which is refused."""
        if children := self._children.pop(job_id, None):
            children.kill()

    async def aclose(self) -> None:
        """There is nothing to close."""

    def _failure(self, error: BaseException, job: Job) -> AgentFailure:
        if type(error) not in self._logged:
            self._logged.add(type(error))
            logger.warning("The agent raised; later errors of this type are only counted.", exc_info=error)
        return AgentFailure(
            AGENT_ERROR,
            plugins.describe(error),
            model_status=self._evidence["model_status"](error, job.config.base_url),
            timed_out=any(isinstance(cause, TimeoutError) for cause in self._evidence["causes"](error)),
        )


class ChildProcesses:
    def __init__(self) -> None:
        self._processes: list[psutil.Process] = []
        self._killed = False
        # A blocking agent's own thread, by the system's ID.
        self.thread: int | None = None

    def track(self) -> None:
        """Count what this task starts from now on, and the tasks and threads that inherit its context."""
        _watch_popen()
        _current.set(self)

    def add(self, pid: int) -> None:
        with suppress(psutil.Error):
            self._processes.append(psutil.Process(pid))
        # A thread cannot be stopped, and may go on to start more.
        if self._killed:
            self._kill_known()

    def kill(self) -> None:
        self._killed = True
        # Linux lists a thread's children, also those of `os.system` and multiprocessing.
        with suppress(OSError):
            for pid in Path(f"/proc/self/task/{self.thread}/children").read_text().split():
                self.add(int(pid))
        self._kill_known()

    def _kill_known(self) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            with suppress(psutil.Error):
                # Stopped first, so that it starts nothing while its descendants are listed.
                process.suspend()
                processes += process.children()
                process.kill()


_current: ContextVar[ChildProcesses | None] = ContextVar("rolltap_children", default=None)


@cache
def _watch_popen() -> None:
    """All agents share one process, so a child is attributed to its agent at the moment it starts."""
    start = subprocess.Popen.__init__

    @wraps(start)
    def start_and_track(self: "subprocess.Popen[Any]", *arguments: Any, **options: Any) -> None:
        start(self, *arguments, **options)
        if children := _current.get():
            children.add(self.pid)

    subprocess.Popen.__init__ = start_and_track  # type: ignore[method-assign]
