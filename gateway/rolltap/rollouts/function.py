"""An agent that is a Python function in the driver's process."""

import copy
import inspect
import logging
from collections.abc import Callable
from typing import Any, TypeVar

from rolltap import plugins
from rolltap.errors import SetupError
from rolltap.rollouts.job import AgentFailure, InfrastructureFailure, Job

logger = logging.getLogger("rolltap")

F = TypeVar("F", bound=Callable[..., Any])


def rollout(function: F) -> F:
    """Mark an agent: a function of `(task, config)`, sync or async, that returns its answer or its reward."""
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

    async def run(self, job: Job) -> object:
        job.accepted = True
        try:
            # A group's attempts share their task, so each gets a copy that it may change.
            arguments = copy.deepcopy((job.payload, job.config))
            return await plugins.call(self._function, *arguments, on_start=job.begin)
        except (Exception, SystemExit) as error:  # The boundary with the user's agent.
            if type(error) not in self._logged:
                self._logged.add(type(error))
                logger.warning("The agent raised; later errors of this type are only counted.", exc_info=True)
            message, status = f"{type(error).__name__}: {error}", getattr(error, "status_code", None)
            if isinstance(status, int) and (status == 429 or status >= 500):
                raise InfrastructureFailure("model_unavailable", message) from None
            raise AgentFailure("agent_error", message) from None

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        """A cancelled function holds nothing. One on a thread ends at its next call, which is refused."""

    async def aclose(self) -> None:
        """There is nothing to close."""
