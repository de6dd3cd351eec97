"""Chooses the agent host for a value of `--agent`."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rolltap.agentcore.client import RuntimeClient, is_remote, open_endpoint
from rolltap.agentcore.rate_limits import Rates
from rolltap.agentcore.sandbox import SandboxClient
from rolltap.config import DriverConfig, UserConfig
from rolltap.errors import SetupError
from rolltap.rewards.grading import graders_for, without_answers
from rolltap.rollouts.agents.answer_files import paths_to_hide
from rolltap.rollouts.agents.base import Agent
from rolltap.rollouts.agents.builtin import BuiltinAgent
from rolltap.rollouts.agents.command import CommandAgent
from rolltap.rollouts.agents.environment import EnvironmentSource
from rolltap.rollouts.agents.function import FunctionAgent
from rolltap.rollouts.agents.keys import load_agent
from rolltap.rollouts.agents.remote import RESERVED_FIELDS, RemoteAgent
from rolltap.rollouts.agents.router import EnvironmentRouter
from rolltap.rollouts.agents.simulated_user import SimulatedUser
from rolltap.rollouts.agents.tools import tool_sources
from rolltap.store.objects import local_folder
from rolltap.tasks.environments import VERIFIERS, environment_of
from rolltap.tasks.harbor import HARBOR_PREFIX, are_harbor_tasks, require_harbor
from rolltap.tasks.task import Task, TaskSet
from rolltap.utils.json import Json
from rolltap.utils.plugins import command_words
from rolltap.utils.weights import unweighted

_NO_BUCKET = "--s3-bucket is for agents given by ARN or URL. Leave it out."


def open_agent(
    spec: str | Callable[..., Any] | None,
    rates: Rates | None = None,
    s3_bucket: str | None = None,
    sandboxes: SandboxClient | None = None,
    policy_names: Collection[str] = (),
) -> Agent:
    """Return the host for an ARN, a URL, `module:function` or a function. None is the built-in agent."""
    if isinstance(spec, str) and is_remote(spec):
        return RemoteAgent(RuntimeClient(open_endpoint(spec), rates or Rates()), s3_bucket)
    if s3_bucket is not None:
        raise SetupError(_NO_BUCKET)
    if spec is None:
        return BuiltinAgent()
    function: Any = load_agent(spec) if isinstance(spec, str) else spec
    return FunctionAgent(function, sandboxes, policy_names)


def choose_agent(config: DriverConfig, task_set: TaskSet, sandboxes: SandboxClient | None) -> Agent:
    """Return the agent host that these settings and tasks call for."""
    tasks = task_set.tasks
    store = local_folder(config.server.store, config.server.journal).absolute()
    if config.agent and config.agent_command:
        raise SetupError("Give only one of --agent and --agent-command.")
    is_builtin = not (config.agent or config.agent_command is not None or are_harbor_tasks(tasks))
    environments = {environment_of(task.fields) for task in tasks} - {None}
    if is_builtin and environments:
        return EnvironmentRouter(config, partial(_builtin_agent, config))
    if is_builtin:
        return _builtin_agent(config)
    if VERIFIERS in environments:
        raise SetupError(
            "A verifiers environment brings its own agent. Leave out --agent and --agent-command."
        )
    for flag, is_given in {"--tools": config.tools, "--user-model": config.user != UserConfig()}.items():
        if is_given:
            raise SetupError(f"{flag} is for the built-in agent, and this run has another. Leave it out.")
    if are_harbor_tasks(tasks):
        require_harbor()
        from rolltap.rollouts.harbor.trials import HarborAgent

        return HarborAgent(config, tasks, store)
    if (config.agent or "").startswith(HARBOR_PREFIX):
        raise SetupError(f"{config.agent} works on Harbor tasks. Give a folder of them, or harbor:DATASET.")
    if config.agent_command is not None:
        return _command_agent(config.agent_command, config, task_set, store)
    rates = Rates(config.start_rate, config.poll_rate, config.stop_rate)
    return open_agent(config.agent, rates, config.s3_bucket, sandboxes, config.policy_names)


def _command_agent(command: str, config: DriverConfig, task_set: TaskSet, store: Path) -> CommandAgent:
    graders = (*unweighted(config.evaluator), task_set.grader)
    # A program that gives the reward itself may need the answers.
    is_isolated = any(graders) and config.sandbox != "local"
    hidden = paths_to_hide(command_words(command), task_set.tasks, store) if is_isolated else []
    model_name = next(iter(config.policy_names), None)
    shown = partial(without_answers, graders)

    def may_reward(task: Json) -> bool:
        # An evaluator outranks the program's rewards, but the tasks' own grader would give way to them.
        return not is_isolated or bool(config.evaluator) or not graders_for(graders, task)

    return CommandAgent(
        command, store, config.agent_env, shown, not is_isolated, may_reward, model_name, hidden
    )


def _builtin_agent(config: DriverConfig, environment: EnvironmentSource | None = None) -> BuiltinAgent:
    if config.s3_bucket is not None:
        raise SetupError(_NO_BUCKET)
    sources = tool_sources(config.tools, unweighted(config.evaluator))
    if environment:
        sources.append(environment)
    elif config.user != UserConfig():
        sources.append(SimulatedUser(config.user))
    return BuiltinAgent(sources, config.turn_budget)


async def check_tasks(agent: Agent, tasks: Sequence[Task]) -> None:
    """Refuse a task that this agent cannot take, before any rollout starts."""
    if isinstance(agent, BuiltinAgent | EnvironmentRouter):
        await agent.prepare(tasks)
    for task in tasks:
        if isinstance(agent, RemoteAgent) and (reserved := RESERVED_FIELDS.intersection(task.fields)):
            raise SetupError(
                f"{task.origin}: the driver fills in `{min(reserved)}`. Rename or remove that field."
            )
