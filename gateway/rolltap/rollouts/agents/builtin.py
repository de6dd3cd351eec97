"""The built-in agent: one loop for all tools and environments. Without any, it makes a single call."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import msgspec

from rolltap.errors import AgentFailure, BudgetSpent, SetupError
from rolltap.rewards.values import as_text
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.agents.environment import Environment, EnvironmentSource, Step
from rolltap.rollouts.agents.policy_calls import PolicyCalls, Reply, ToolCall
from rolltap.rollouts.agents.simulated_user import SimulatedUser, refuse_scenarios
from rolltap.tasks import chats, fields, references
from rolltap.tasks.calls import offered_tools
from rolltap.tasks.task import Task, check_questions, prompt_messages
from rolltap.utils.json import Json

DEFAULT_TURN_BUDGET = 30
MAX_OBSERVATION_CHARACTERS = 20_000
_MALFORMED = (
    "Error: your tool call could not be read, so nothing was run. Write it again, in the right format."
)
_CLOSE_SECONDS = 30


class BuiltinAgent:
    """Asks the policy, runs its calls in the environments, and goes on until it or they are done.

    Args:
        sources: Each gives every rollout an environment. Their tools are offered together.
        turn_budget: A rollout that needs more calls to the policy than this has failed, unless it is a
            simulated user that keeps it going.
    """

    def __init__(self, sources: Sequence[EnvironmentSource] = (), turn_budget: int | None = None) -> None:
        self._sources = sources
        self._turn_budget = turn_budget or DEFAULT_TURN_BUDGET
        self._has_user = any(isinstance(source, SimulatedUser) for source in sources)
        self._policy = PolicyCalls()
        self._running: dict[str, asyncio.Task[Any]] = {}

    @property
    def gives_rewards(self) -> bool:
        return any(source.gives_rewards for source in self._sources)

    async def prepare(self, tasks: Sequence[Task]) -> None:
        """Refuse tasks that cannot be asked and tools that cannot be offered, before any rollout starts."""
        if not self._has_user:
            refuse_scenarios(tasks)
        if self._sources:
            # Environments read other fields of the task, which are not meant to be sent.
            for task in tasks:
                self._task_messages(task)
                with fields.located(task.origin):
                    if offered_tools(task.fields):
                        raise fields.BadField("it brings its own tools, so run it without --tools or a user.")
        else:
            check_questions(tasks)
        names = Counter([name for source in self._sources for name in await source.prepare(tasks)])
        if clashes := [name for name, count in names.items() if count > 1]:
            raise SetupError(f"More than one tool is called `{clashes[0]}`. Rename one, or leave it out.")

    async def run(self, job: Job) -> object:
        job.accepted = True
        job.begin()
        if self._sources and (running := asyncio.current_task()):
            self._running[job.id] = running
        with ExitStack() as closing:
            async with AsyncExitStack() as stack:
                with job.off_the_clock():
                    environments = [
                        await stack.enter_async_context(source.open(job)) for source in self._sources
                    ]
                try:
                    return await self._converse(job, environments)
                finally:
                    # Neither a result nor an outage becomes a timeout while the environments close.
                    closing.enter_context(job.off_the_clock())

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        """Wait for a job that was cancelled to close its environments."""
        if running := self._running.pop(job_id, None):
            await asyncio.wait([running], timeout=_CLOSE_SECONDS)
        for source in self._sources if leftover else ():
            await source.clean_up(job_id)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._policy.aclose)
            for source in self._sources:
                stack.push_async_callback(source.aclose)

    async def _converse(self, job: Job, environments: list[Environment]) -> Json:
        task = Task(job.id, job.payload, "the task")
        # A shim's tasks come one by one, so only its first has been checked.
        if not self._has_user:
            refuse_scenarios([task])
        messages = self._task_messages(task)
        for environment in environments:
            messages = await environment.opening(messages)
        # A task that expects certain calls offers its own tools, which are graded and never run.
        tools = [tool for environment in environments for tool in environment.tools] or offered_tools(
            job.payload
        )
        turn_rewards: list[float | None] = []
        last_answer: Reply | None = None
        # These count the turns that the policy took for its slowest answer, and those since its last one.
        slowest = unanswered = 0
        for turn in range(self._turn_budget):
            reply = await self._policy.ask(job, turn, messages, tools)
            messages.append(reply.message)
            steps = await _respond(reply, environments, messages)
            rewards = [step.reward for step in steps if step.reward is not None]
            turn_rewards.append(sum(rewards) if rewards else None)
            if not steps or steps[-1].done:
                return await _result(reply, turn_rewards, environments)
            unanswered += 1
            if steps[-1].could_end:
                last_answer, slowest, unanswered = reply, max(slowest, unanswered), 0
        # A policy that is at its usual work is not to blame for a user who never leaves.
        if last_answer is not None and unanswered <= slowest:
            return await _result(last_answer, turn_rewards, environments)
        # The state is not scored, or going on for ever could beat giving a wrong answer.
        raise AgentFailure(
            BudgetSpent.code, f"The model had not finished after {self._turn_budget} turns (--turn-budget)."
        )

    def _task_messages(self, task: Task) -> list[Json]:
        with fields.located(task.origin):
            if not any(source.opens(task.fields) for source in self._sources) or _has_prompt(task.fields):
                return list(prompt_messages(task))
            system = fields.find_text(task.fields, fields.SYSTEM)
        return [{"role": "system", "content": system}] if system else []


def _has_prompt(task: Json) -> bool:
    task = references.standard_fields(task)
    return fields.has(task, (*fields.PROMPT, *fields.MESSAGES)) or chats.find_chat(task) is not None


async def _respond(reply: Reply, environments: list[Environment], messages: list[Json]) -> list[Step]:
    """Return the environments' steps for a reply, and add their observations to the messages."""
    owners = {tool["function"]["name"]: owner for owner in environments for tool in owner.tools}
    steps = []
    if owners and reply.calls:
        for call in reply.calls:
            steps.append(step := await _call(call, owners))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": _shown(step.observation)})
            if step.done:
                break
    elif answer := Step(_MALFORMED) if owners and reply.is_malformed else await _answer(reply, environments):
        steps.append(answer)
        messages.append({"role": "user", "content": _shown(answer.observation)})
    return steps


async def _call(call: ToolCall, owners: dict[str, Environment]) -> Step:
    if call.name not in owners:
        return Step(f"Error: there is no tool called {call.name!r:.80}. The tools are {', '.join(owners)}.")
    try:
        arguments = msgspec.json.decode(call.arguments.strip() or "{}", type=Json)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return Step(f"Error: the arguments must be a JSON object. {error}.")
    return await owners[call.name].call(call.name, arguments)


async def _answer(reply: Reply, environments: list[Environment]) -> Step | None:
    for environment in environments:
        if step := await environment.answer(reply.text):
            return step
    return None


def _shown(observation: str) -> str:
    """Return an observation as valid text, without its middle if it is too long."""
    if (excess := len(observation) - MAX_OBSERVATION_CHARACTERS) > 0:
        half = MAX_OBSERVATION_CHARACTERS // 2
        observation = f"{observation[:half]}\n[{excess:,} characters are left out.]\n{observation[-half:]}"
    return as_text(observation)


async def _result(reply: Reply, turn_rewards: list[float | None], environments: list[Environment]) -> Json:
    result: Json = {"answer": reply.text}
    if any(reward is not None for reward in turn_rewards):
        result["turn_rewards"] = turn_rewards
    for environment in environments:
        for name, value in (await environment.finish()).items():
            earlier = result.get(name)
            if isinstance(earlier, dict) and isinstance(value, dict):
                if clashes := earlier.keys() & value.keys():
                    raise SetupError(f"Two sets of tools have `{min(clashes)}` in their {name}. Rename one.")
                value = earlier | value
            result[name] = value
    return result
