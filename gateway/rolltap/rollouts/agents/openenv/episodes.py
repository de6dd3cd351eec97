"""Lets the built-in agent play the episodes of OpenEnv servers."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field

from rolltap.errors import AgentFailure, BudgetSpent, SetupError
from rolltap.rewards.values import checked_reward
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.agents.environment import TOOL_BROKEN, Environment, EnvironmentSource, Step
from rolltap.rollouts.agents.openenv.actions import (
    Actions,
    error_text,
    mcp_actions,
    observation_text,
    offers_mcp,
    schema_actions,
)
from rolltap.rollouts.agents.openenv.server import Connection, Disconnected, Message, Outage, Server
from rolltap.rollouts.agents.precedent import Precedent
from rolltap.tasks.openenv import EpisodeSpec, action_schema, episode_of
from rolltap.tasks.task import Task
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

NO_ACTION = "no_action"
# A model that writes this many replies in a row with no action has given up.
MAX_IDLE_REPLIES = 3
# While a step takes longer than this, the server is asked whether it is still there.
PATIENCE_SECONDS = 2.0
# After this many unfinished episodes and no finished one, a long run does not wait for its end to say so.
_UNFINISHED_BEFORE_WARNING = 32
_REMINDER = "The episode is not over. Call a tool to act."


@dataclass
class _ServerState:
    """Holds an OpenEnv server's client, its actions, and the steps that are known to work on it."""

    server: Server
    actions: Actions
    # This has the arguments of a reset, and the actions after it up to the first that worked.
    control: Precedent[tuple[Json, list[Json]]] = field(default_factory=Precedent)
    # An action that crashes the server must not be tried beside another that is under suspicion.
    replaying: asyncio.Lock = field(default_factory=asyncio.Lock)
    has_said_done: bool = False
    # In this many episodes the model acted, and then stopped or ran out of turns.
    unfinished: int = 0

    def warn_if_endless(self) -> None:
        if not self.has_said_done:
            logger.warning(
                "The OpenEnv server at %s has never said `done`, so its episodes have failed. If it does not "
                "end them itself, add `open_ended=true` to the query, or that field to the tasks.",
                self.server.url,
            )


class OpenEnvSource(EnvironmentSource):
    """Starts each task's episode on the server that the task names."""

    gives_rewards = True

    def __init__(self) -> None:
        self._servers: dict[str, Server] = {}
        self._known: dict[str, _ServerState] = {}
        self._probing: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def opens(self, task: Json) -> bool:
        return True

    async def prepare(self, tasks: Sequence[Task]) -> Sequence[str]:
        specs = [episode_of(task.fields, task.origin) for task in tasks]
        # Each server is checked with its first task.
        firsts = {spec.url: spec for spec in reversed(specs)}
        try:
            return sorted(
                {name for spec in firsts.values() for name in (await self._state_of(spec)).actions.names}
            )
        except Outage as outage:
            raise SetupError(f"{' '.join(str(outage).split())} See the server's log.") from None

    @asynccontextmanager
    async def open(self, job: Job) -> AsyncIterator[Environment]:
        spec = episode_of(job.payload, "A task")
        known = await self._state_of(spec)
        try:
            # An episode that still waits for a slot may yet show that the server works.
            with known.control.expecting(job.id):
                episode = _Episode(job, spec, known, *await known.server.start(spec.reset))
                async with aclosing(episode):
                    yield episode
        except AgentFailure as failure:
            await episode.rule_out_outage()
            if failure.code in (NO_ACTION, BudgetSpent.code) and episode.has_acted and not spec.open_ended:
                known.unfinished += 1
                if known.unfinished == _UNFINISHED_BEFORE_WARNING:
                    known.warn_if_endless()
            raise
        await episode.rule_out_outage()

    async def aclose(self) -> None:
        for known in self._known.values():
            if 0 < known.unfinished < _UNFINISHED_BEFORE_WARNING:
                known.warn_if_endless()
        await asyncio.gather(*(server.aclose() for server in self._servers.values()))

    async def _state_of(self, spec: EpisodeSpec) -> _ServerState:
        async with self._probing[spec.url]:
            if spec.url not in self._known:
                schema = await asyncio.to_thread(action_schema, spec.url)
                if spec.url not in self._servers:
                    self._servers[spec.url] = Server(spec.url)
                server = self._servers[spec.url]
                self._known[spec.url] = _ServerState(server, await _probe(server, schema, spec.reset))
        return self._known[spec.url]


async def _probe(server: Server, schema: Json, reset: Json) -> Actions:
    """Check that the server starts episodes, and return its actions."""
    connection, first = await server.start(reset)
    async with aclosing(connection):
        if observation_text((await connection.request("reset", reset)).data) != observation_text(first):
            logger.warning(
                "The OpenEnv server at %s starts different episodes from one seed, so a group's rollouts are "
                "compared across episodes. Have its `reset` use `seed`.",
                server.url,
            )
        if not offers_mcp(schema):
            return schema_actions(schema)
        listed = await connection.request("step", {"type": "list_tools"})
    if not (tools := (listed.data.get("observation") or {}).get("tools")):
        raise SetupError(f"The OpenEnv server at {server.url} has no actions and no tools. Give it some.")
    return mcp_actions(tools)


class _Episode(Environment):
    def __init__(
        self, job: Job, spec: EpisodeSpec, known: _ServerState, connection: Connection, first: Json
    ) -> None:
        self.tools = known.actions.tools
        self._job = job
        self._spec = spec
        self._known = known
        self._server = known.server
        self._connection = connection
        # These are the actions that the environment has run, and its replies, starting with the reset's.
        self._actions: list[Json] = []
        self._replies = [first]
        self._last = first
        self._idle_replies = 0
        self._has_raised = False
        # This says how the environment last failed to run an action that fits its schema.
        self._problem: str | None = None

    @property
    def has_acted(self) -> bool:
        return self._last is not self._replies[0]

    async def opening(self, messages: list[Json]) -> list[Json]:
        if self._last.get("done"):
            raise Outage(self._server.url, "started an episode that was over already.")
        text = observation_text(self._last)
        if messages and messages[-1]["role"] == "user":
            *earlier, last = messages
            if text and isinstance(last["content"], str):
                return [*earlier, last | {"content": f"{last['content']}\n\n{text}"}]
            if text:
                return [*earlier, last | {"content": [*last["content"], {"type": "text", "text": text}]}]
            return messages
        if not text:
            raise SetupError(
                f"The first observation from {self._server.url} is empty. Give tasks with a `prompt`."
            )
        return [*messages, {"role": "user", "content": text}]

    async def call(self, name: str, arguments: Json) -> Step:
        self._idle_replies = 0
        action = self._known.actions.of_call(name, arguments)
        try:
            reply = await self._ask(self._connection, "step", action)
        except Disconnected as lost:
            self._problem = "It closed the connection."
            raise await self._blame(action) or lost from None
        if reply.error_code == "SESSION_ERROR":
            # OpenEnv ends the session when it cannot encode the error of an action's own validator.
            await self._restore()
            return Step("Error: the environment refused this action.")
        if reply.error_code == "VALIDATION_ERROR":
            return Step(error_text(reply.data))
        self._actions.append(action)
        self._replies.append(reply.data)
        if _has_raised(reply):
            self._has_raised = True
            self._problem = self._problem if _is_misuse(reply) else _problem_of(reply)
        elif len(self._actions) == 1 or self._known.control.call is None:
            self._known.control.call = (self._spec.reset, list(self._actions))
        if reply.error_code:
            return Step(error_text(reply.data))
        self._last = reply.data
        reward, done = reply.data.get("reward"), bool(reply.data.get("done"))
        self._known.has_said_done |= done
        if reward is None and not done:
            return Step(observation_text(reply.data))
        return Step(observation_text(reply.data), checked_reward(reward or 0), done)

    async def answer(self, reply: str) -> Step | None:
        """Ask for an action. To stop would spare the model whatever the rest of the episode costs."""
        if self._spec.open_ended and self.has_acted:
            return None
        self._idle_replies += 1
        if self._idle_replies >= MAX_IDLE_REPLIES:
            raise AgentFailure(NO_ACTION, f"The model took no action in {MAX_IDLE_REPLIES} replies in a row.")
        return Step(_REMINDER)

    async def finish(self) -> Json:
        result = {"observation": self._last.get("observation")}
        try:
            reply = await self._ask(self._connection, "state")
        except Disconnected as lost:
            raise await self._blame(None) or lost from None
        return result if reply.error_code else result | {"state": reply.data}

    async def aclose(self) -> None:
        await self._connection.aclose()

    async def rule_out_outage(self) -> None:
        """If the environment has raised, check that it still runs what it ran before. Raises Outage."""
        if self._problem and not self._last.get("done"):
            with self._job.off_the_clock():
                if await self._known.control.wait(self._job.id) is None:
                    raise Outage(self._server.url, f"has failed every action of this run. {self._problem}")
        if not self._has_raised:
            return
        reset, actions = self._known.control.call or (self._spec.reset, [])
        with self._job.off_the_clock():
            connection, _ = await self._server.start(reset)
        try:
            async with aclosing(connection), asyncio.timeout(self._job.timeout):
                replies = [await self._ask(connection, "step", action) for action in actions]
        except TimeoutError:
            raise Outage(self._server.url, "now hangs on an action that it took before.") from None
        if replies and _has_raised(last := replies[-1]):
            raise Outage(self._server.url, f"now fails an action that it took before. {_problem_of(last)}")

    async def _ask(self, connection: Connection, kind: str, data: Json | None = None) -> Message:
        """Wait for a reply. If the deadline passes while the whole server is silent, that is an outage."""
        earlier = self._job.outage
        request = asyncio.create_task(connection.request(kind, data))
        try:
            while not (await asyncio.wait([request], timeout=PATIENCE_SECONDS))[0]:
                with self._job.uncut():
                    is_healthy = await self._server.is_healthy()
                self._job.set_outage(earlier if is_healthy else Outage(self._server.url, "does not answer."))
        finally:
            request.cancel()
        self._job.set_outage(earlier)
        return request.result()

    async def _replay(self) -> bool:
        """Play the episode so far on a new connection, and say whether it went as before."""
        with self._job.off_the_clock():
            await self._connection.aclose()
            self._connection, first = await self._server.start(self._spec.reset)
        replies = [first] + [
            (await self._ask(self._connection, "step", action)).data for action in self._actions
        ]
        return list(map(_essence, replies)) == list(map(_essence, self._replies))

    async def _restore(self) -> None:
        if not await self._replay():
            raise AgentFailure(
                TOOL_BROKEN, "An action ended its session, and the episode cannot be restored."
            )

    async def _blame(self, action: Json | None) -> AgentFailure | None:
        """Return a failure if the same actions cut off a new connection. None asks for the state."""
        with self._job.off_the_clock():
            await self._connection.aclose()
            await self._known.replaying.acquire()
        try:
            await self._replay()
            try:
                await self._ask(self._connection, "state" if action is None else "step", action)
            except Disconnected:
                return AgentFailure(TOOL_BROKEN, "The model's actions crash the environment, twice in a row.")
        finally:
            self._known.replaying.release()
        return None


def _has_raised(reply: Message) -> bool:
    observation = reply.data.get("observation") or {}
    return bool(reply.error_code or ("tool_name" in observation and observation.get("error")))


def _is_misuse(reply: Message) -> bool:
    """Say whether an MCP tool was not even run, since the call did not fit it."""
    error = (reply.data.get("observation") or {}).get("error")
    return isinstance(error, dict) and error.get("error_type") in ("invalid_args", "tool_not_found")


def _problem_of(reply: Message) -> str:
    return (error_text(reply.data) if reply.error_code else observation_text(reply.data))[:500]


def _essence(reply: Json) -> tuple[object, ...]:
    return observation_text(reply), reply.get("reward"), reply.get("done")
