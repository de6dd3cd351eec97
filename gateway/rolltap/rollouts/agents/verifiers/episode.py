"""Plays one verifiers episode in a fork of the worker, and tells the policy's failures from outages."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from http import HTTPStatus
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

from rolltap.agentcore import evidence, sandbox
from rolltap.errors import InvalidReward, SetupError
from rolltap.protocols.faults import fault_of
from rolltap.rollouts.agents.environment import TOOLS_UNAVAILABLE
from rolltap.rollouts.agents.verifiers.messages import Event, Order
from rolltap.sessions.records import AGENT_ERROR, EVALUATOR_TIMEOUT, MODEL_UNAVAILABLE, TIMEOUT
from rolltap.tasks.environments import ENVIRONMENT_UNAVAILABLE
from rolltap.utils.json import Json

# A judge that an environment makes in its code would default to the hosted service. It gets this instead.
NO_HOSTED_MODEL = "rolltap-refuses://hosted-model"
_ERROR_CHARACTERS = 1500
_POLL_SECONDS = 0.1


async def policy_roles(env: Any) -> list[str]:
    """Return the roles that the policy plays. Raises SetupError if another role has no model of its own."""
    from verifiers.v1.agent import Agent, Agents
    from verifiers.v1.configs.agent import agent_config_fields, resolve_agent

    harnesses = env.config.agent_harnesses()
    agents = Agents(
        env.config, lambda role, spec: Agent(resolve_agent(spec, model="", harness=harnesses[role]))
    )
    await env.setup(agents)
    roles = []
    for role, spec in agent_config_fields(env.config).items():
        if getattr(agents, role).trainable and spec.client is None and spec.model is None:
            roles.append(role)
        elif spec.client is None or spec.model is None:
            raise SetupError(_needs_model(role))
    if not roles:
        raise SetupError(
            "Each role of the verifiers environment has a model of its own. Leave one to the policy."
        )
    return roles


async def play(
    env: Any, roles: list[str], shared_tools: dict[str, Any], order: Order, send: Callable[[Event], None]
) -> Event:
    from verifiers.v1.clients import EvalClientConfig, ModelContext
    from verifiers.v1.types import SamplingConfig

    config = order.config
    # The URL holds the session's key.
    client = EvalClientConfig(base_url=config.base_url, api_key_var="ROLLTAP_NO_API_KEY")
    context = ModelContext(config.model_id, client, SamplingConfig(**config.sampling_params))
    errors = _keep_errors(env)
    if len(roles) > 1:
        _label_roles(env, roles)
    traces: list[Any] = []
    announcing = asyncio.create_task(_announce_beginning(traces, roles, send))
    try:
        task_class = env.taskset.task_type()
        task = task_class(task_class.data_type().model_validate(order.data), env.config.taskset.task)
        async with env.serving():
            episode = await env.run_episode(task, context, on_trace=traces.append)
    except Exception as error:  # noqa: BLE001 - the boundary with the environment's `start` and `stop`.
        return Event("outage", _describe(error), ENVIRONMENT_UNAVAILABLE)
    finally:
        announcing.cancel()
    own = [trace for trace in traces if trace.agent.name in roles]
    if stray := next((trace for trace in own if not trace.agent.trainable), None):
        return Event("setup", _needs_model(stray.agent.name))
    if down := await _stopped_tool(shared_tools):
        return Event("outage", f"The shared tool server {down} has stopped.", TOOLS_UNAVAILABLE)
    if errors:
        return await _blame(errors, roles, config.base_url)
    if late := next((trace for trace in traces if trace.is_timeout), None):
        return _timeout_event(late, roles)
    if not episode.ok:
        return Event("failure", episode.errors[-1].message if episode.errors else "It failed.", TIMEOUT)
    return Event("result", result=_result(own, roles))


def _needs_model(role: str) -> str:
    settings = "--user-model and --user-url" if role == "user" else f"{role}.model and {role}.client.base_url"
    return (
        f"The role `{role}` of the environment is not the policy's, so it needs a model of its own. "
        f"Set {settings}."
    )


def _keep_errors(env: Any) -> list[tuple[Any, Exception]]:
    """Collect each exception with its trace, if any. verifiers keeps only text, which is no evidence."""
    from verifiers.v1.trace import Trace

    errors: list[tuple[Any, Exception]] = []
    record = Trace.record_error

    def record_and_keep(trace: Any, error: Exception) -> None:
        errors.append((trace, error))
        record(trace, error)

    def keeping(hook: Any) -> Any:
        @wraps(hook)
        async def run(*arguments: Any) -> None:
            try:
                await hook(*arguments)
            except Exception as error:
                errors.append((None, error))
                raise

        return run

    Trace.record_error = record_and_keep
    env.setup, env.run, env.finalize = map(keeping, (env.setup, env.run, env.finalize))
    return errors


def _label_roles(env: Any, roles: list[str]) -> None:
    setup = env.setup

    async def set_up_and_label(agents: Any) -> None:
        await setup(agents)
        for role in roles:
            agent = getattr(agents, role)
            client = agent.ctx.client.model_copy(update={"headers": {"X-Rolltap-Label": role}})
            agent.ctx = replace(agent.ctx, client=client)

    env.setup = set_up_and_label


async def _announce_beginning(traces: list[Any], roles: list[str], send: Callable[[Event], None]) -> None:
    """Say when the policy's machine is set up, which is when its deadline starts."""
    while not any(trace.agent.name in roles and trace.timing.agent.start for trace in traces):  # noqa: ASYNC110
        await asyncio.sleep(_POLL_SECONDS)
    send(Event("begun"))


async def _stopped_tool(shared_tools: dict[str, Any]) -> str | None:
    for name, server in shared_tools.items():
        if not server.external:
            address = urlsplit(server.url)
            try:
                _, writer = await asyncio.open_connection(address.hostname, address.port)
            except OSError:
                return name
            writer.close()
    return None


async def _blame(errors: list[tuple[Any, Exception]], roles: list[str], base_url: str) -> Event:
    """Return how an episode with errors ends. It is the policy's failure unless there is other evidence."""
    from verifiers.v1.errors import (
        HarnessError,
        InterceptionError,
        ProviderError,
        SandboxError,
        TaskError,
        ToolsetError,
    )

    for trace, error in errors:
        if evidence.model_status(error, NO_HOSTED_MODEL) is not None:
            return Event(
                "setup",
                "A judge of this verifiers environment defaults to the hosted service. Give it a base_url.",
            )
        if isinstance(error, ProviderError | InterceptionError) and trace and trace.agent.name not in roles:
            # A harness takes a stream that broke off for a fault of its connection.
            fault = fault_of(getattr(error, "status_code", HTTPStatus.BAD_GATEWAY), b"{}")
            message = f"The model of the role `{trace.agent.name}` failed. {_describe(error)}"
            if fault and fault.kind in ("outage", "setup"):
                return Event("outage" if fault.kind == "outage" else "setup", message, MODEL_UNAVAILABLE)
        elif evidence.is_outage(error, base_url):
            return Event("outage", _describe(error), "unavailable")
    trace, error = errors[0]
    if isinstance(error, ProviderError) and trace and trace.agent.name in roles:
        # verifiers makes up a 502 for a reply that it cannot read, so only the request's own status counts.
        status = evidence.model_status(error, base_url)
        return Event("failure", _describe(error), "request_refused", model_status=status)
    if isinstance(error, HarnessError | ToolsetError) and trace and not trace.timing.agent.start:
        return Event("outage", _describe(error), ENVIRONMENT_UNAVAILABLE)
    if isinstance(error, SandboxError) and trace:
        if await _starts(trace.agent.config.runtime):
            return Event("failure", _describe(error), sandbox.BROKEN)
        return Event("outage", _describe(error), sandbox.UNAVAILABLE)
    if isinstance(error, TaskError) or trace is None:
        return Event("unscorable", _describe(error), InvalidReward.code)
    return Event("failure", _describe(error), AGENT_ERROR)


async def _starts(runtime: Any) -> bool:
    from verifiers.v1.errors import SandboxError
    from verifiers.v1.runtimes import provision_runtime

    try:
        async with provision_runtime(runtime) as machine:
            return bool(await machine.alive())
    except (SandboxError, OSError):
        return False


def _timeout_event(trace: Any, roles: list[str]) -> Event:
    """Return how a late episode ends. verifiers' own score for it may beat an honest wrong answer."""
    message = f"The role `{trace.agent.name}` ended with {trace.stop_condition}."
    if trace.stop_condition in ("finalize_timeout", "scoring_timeout"):
        return Event("unscorable", message, EVALUATOR_TIMEOUT)
    if trace.stop_condition == "agent_timeout" and trace.agent.name in roles:
        return Event("failure", message, TIMEOUT)
    return Event("outage", message, ENVIRONMENT_UNAVAILABLE)


def _result(traces: list[Any], roles: list[str]) -> Json:
    """Return the agent's result. A role that has played several times gets its mean reward."""
    rewards: dict[str, list[float]] = defaultdict(list)
    metrics: dict[str, list[float]] = defaultdict(list)
    for trace in traces:
        parts = {name: part.score for name, part in trace.rewards.items() if part is not None}
        if parts:
            rewards[trace.agent.name].append(trace.reward)
        for name, value in (trace.metrics | parts).items():
            if value is not None:
                metrics[name if len(roles) == 1 else f"{trace.agent.name}/{name}"].append(value)
    result: Json = {"answer": traces[-1].last_reply if traces else None}
    result["metrics"] = {name: fmean(values) for name, values in metrics.items()}
    if by_role := {role: fmean(values) for role, values in rewards.items()}:
        result["reward"] = fmean(by_role.values())
        result |= {"rewards": by_role} if len(roles) > 1 else {}
    return result


def _describe(error: Exception) -> str:
    # The cause of a program's error is at the end of its output.
    return f"{type(error).__name__}: {str(error)[-_ERROR_CHARACTERS:]}"
