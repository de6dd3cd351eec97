"""An agent that is a Python function in the driver's process."""

import asyncio
import copy
import inspect
import logging
import secrets
import threading
from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar, overload

from rolltap.agentcore import evidence
from rolltap.agentcore.sandbox import Sandbox, SandboxClient
from rolltap.errors import AgentFailure, InfrastructureFailure, RolloutFailure, SetupError, Unavailable
from rolltap.rollouts.agents.base import AgentConfig, Job
from rolltap.rollouts.agents.capture import Capture, capture_calls, watching
from rolltap.rollouts.agents.children import ChildProcesses, kill_marked, watch_processes
from rolltap.rollouts.agents.keys import remove_placeholder_keys, set_placeholder_keys
from rolltap.rollouts.agents.sandboxes import RolloutSandbox
from rolltap.sessions.records import AGENT_ERROR
from rolltap.utils import plugins
from rolltap.utils.interrupts import Interrupted

logger = logging.getLogger("rolltap")

_RUN_VARIABLE = "ROLLTAP_AGENT_RUN"

F = TypeVar("F", bound=Callable[..., Any])


@overload
def rollout(function: F, *, name: str | None = None) -> F: ...
@overload
def rollout(*, name: str | None = None) -> Callable[[F], F]: ...
def rollout(function: F | None = None, *, name: str | None = None) -> F | Callable[[F], F]:
    """Mark a function, sync or async, as an agent. It returns its answer, or a dict that has its reward.

    A function of `(task)` has its OpenAI and Anthropic clients' calls captured. One of `(task, config)` finds
    `base_url`, `api_key`, `model`, `sampling_params` and `sandbox` in its config.

    Args:
        name: What error messages call it. Its rows keep their own labels.
    """
    if function is None:
        return partial(rollout, name=name)
    if not (plugins.accepts(function, 2) or plugins.accepts(function, 1)):
        name = name or getattr(function, "__name__", type(function).__name__)
        raise SetupError(
            f"An agent is a function of (task) or (task, config), and {name} is not. "
            "Serve an app with `rolltap runtime`, and give its ARN."
        )
    return function


class FunctionAgent:
    def __init__(
        self,
        function: Callable[..., Any],
        sandboxes: SandboxClient | None = None,
        policy_names: Collection[str] = (),
    ) -> None:
        self._function = rollout(function)
        self.takes_config = plugins.accepts(function, 2)
        self.is_captured = not self.takes_config
        self._capture = Capture(policy_names)
        self._threads = None if inspect.iscoroutinefunction(function) else asyncio.Semaphore(plugins.THREADS)
        self._sandboxes = sandboxes
        # Stops each job's sandbox.
        self._sandbox_exits: dict[str, AsyncExitStack] = {}
        self._logged: set[type] = set()
        # The child processes of each job whose function has not returned.
        self._children: dict[str, ChildProcesses] = {}
        # Rollouts may share a server that one of them started, so such a process lasts as long as the run.
        self._mark = secrets.token_hex(8)
        self._patches: ExitStack | None = None

    async def run(self, job: Job) -> object:
        self._patches = self._patches or self._patch_libraries()
        async with (
            self._threads or nullcontext(),
            self._capture.rollout(job) if self.is_captured else nullcontext(),
        ):
            with nullcontext() if self.is_captured else watching(job):
                return await self._call(job)

    async def _call(self, job: Job) -> object:
        job.accepted = True
        children = self._children[job.id] = ChildProcesses({_RUN_VARIABLE: self._mark})
        children.track()
        driver_thread = threading.get_native_id()

        def begin() -> None:
            job.begin()
            if threading.get_native_id() != driver_thread:
                children.thread = threading.get_native_id()

        def run_blocking(*arguments: object) -> object:
            # A thread may outlive the run, and its calls must not then reach the real provider.
            with capture_calls if self.is_captured else nullcontext():
                return self._function(*arguments)

        try:
            # A group's attempts share their task, so each gets a copy that it may change.
            arguments: list[object] = [copy.deepcopy(job.payload)]
            if self.takes_config:
                arguments.append(copy.deepcopy(self._config_for(job)))
            return await plugins.call(
                run_blocking if self._threads else self._function, *arguments, on_start=begin
            )
        except Interrupted:
            children.kill()
            raise InfrastructureFailure("interrupted", "The run was stopped.") from None
        except BaseException as error:  # The boundary with the user's agent.
            if (job.cut_short or self._capture.has_stopped) and isinstance(error, asyncio.CancelledError):
                children.kill()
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
        if exits := self._sandbox_exits.pop(job_id, None):
            await exits.aclose()

    async def aclose(self) -> None:
        with self._patches or nullcontext():
            await asyncio.to_thread(kill_marked, _RUN_VARIABLE, self._mark)

    def _patch_libraries(self) -> ExitStack:
        patches = ExitStack()
        patches.enter_context(watch_processes)
        patches.enter_context(capture_calls)
        if self.is_captured:
            set_placeholder_keys()
            patches.callback(remove_placeholder_keys)
        return patches

    def _config_for(self, job: Job) -> AgentConfig:
        if (sandboxes := self._sandboxes) is None:
            return job.config
        started = AsyncExitStack()

        async def start() -> Sandbox:
            return await started.enter_async_context(await sandboxes.start())

        sandbox = RolloutSandbox(start)
        exits = self._sandbox_exits[job.id] = AsyncExitStack()
        exits.push_async_exit(started)
        exits.push_async_callback(sandbox.aclose)
        return job.config.with_sandbox(sandbox)

    def _failure(self, error: BaseException, job: Job) -> RolloutFailure:
        if evidence.is_outage(error, job.config.base_url):
            return Unavailable(plugins.describe(error))
        if type(error) not in self._logged:
            self._logged.add(type(error))
            logger.warning("The agent raised; later errors of this type are only counted.", exc_info=error)
        return AgentFailure(
            AGENT_ERROR,
            plugins.describe(error),
            model_status=evidence.model_status(error, job.config.base_url),
            timed_out=any(isinstance(cause, TimeoutError) for cause in evidence.causes(error)),
        )
