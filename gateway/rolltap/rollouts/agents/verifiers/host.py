"""Hosts verifiers' environments, whose own harnesses call the policy through the gateway."""

import asyncio
import os
import sys
import tempfile
import uuid
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from rolltap.config import DriverConfig
from rolltap.errors import AgentFailure, InfrastructureFailure, RewardError, SetupError
from rolltap.rollouts.agents.base import Job
from rolltap.rollouts.agents.children import kill_marked
from rolltap.rollouts.agents.command import inherited_variables
from rolltap.rollouts.agents.verifiers.episode import NO_HOSTED_MODEL
from rolltap.rollouts.agents.verifiers.messages import (
    EPISODE_LABEL,
    EPISODE_VARIABLE,
    Event,
    Order,
    Start,
    decode_event,
    encode,
)
from rolltap.rollouts.agents.verifiers.plan import Plan, make_plan, needs_image
from rolltap.sessions.records import AGENT_ERROR
from rolltap.tasks.environments import ENVIRONMENT_UNAVAILABLE
from rolltap.tasks.task import Task
from rolltap.tasks.verifiers import TaskSpec, spec_of
from rolltap.utils.containers import engine_output, remove_container

# A worker, or an episode's machine, has this long to start.
START_SECONDS = 1800
STOP_SECONDS = 20
_LINE_BYTES = 100 << 20
# These say where containers and caches are. None of them holds a secret.
_LOCATIONS = (
    "DOCKER_HOST DOCKER_CONTEXT CONTAINER_HOST CONTAINERS_CONF CONTAINERS_STORAGE_CONF XDG_RUNTIME_DIR "
    "XDG_CACHE_HOME TMPDIR HF_HOME HF_HUB_OFFLINE UV_CACHE_DIR".split()
)


class _Worker:
    """Runs the process that has loaded one environment, and starts it again if it has ended."""

    def __init__(self, plan: Plan, variables: dict[str, str]) -> None:
        self.plan = plan
        self._id = f"rolltap-{uuid.uuid4().hex}"
        self._folder = tempfile.TemporaryDirectory(prefix="rolltap-")
        self._socket = Path(self._folder.name, "socket")
        self._process: asyncio.subprocess.Process | None = None
        self._starting = asyncio.Lock()
        self._variables = variables | {
            EPISODE_VARIABLE: self._id,
            # Without uv on the path, verifiers would download an installer and run it.
            "PATH": _joined(str(Path(sys.executable).parent), variables.get("PATH")),
            "PYTHONPATH": _joined(variables.get("PYTHONPATH"), plan.folder),
            "PRIME_INFERENCE_URL": NO_HOSTED_MODEL,
            "DO_NOT_TRACK": "1",
        }

    async def start(self) -> None:
        async with self._starting:
            if self._process and self._process.returncode is None:
                return
            self._socket.unlink(missing_ok=True)
            self._process = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", f"{__package__}.worker"),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                env=self._variables,
                start_new_session=True,
            )
            assert process.stdin and process.stdout
            process.stdin.write(encode(Start(self.plan.settings, self.plan.secrets, str(self._socket))))
            event = None
            with suppress(TimeoutError):
                event = await asyncio.wait_for(_next_event(process.stdout), START_SECONDS)
            if not event or event.kind != "ready":
                await self._stop()
                raise SetupError(
                    event.message if event else f"{self.plan.name} did not start. See its output."
                )

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        await self.start()
        return await asyncio.open_unix_connection(self._socket, limit=_LINE_BYTES)

    async def aclose(self) -> None:
        await self._stop()
        await asyncio.to_thread(_remove_leftovers, self._id, self.plan.container_engine)
        self._folder.cleanup()

    async def _stop(self) -> None:
        if (process := self._process) and process.stdin:
            process.stdin.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), STOP_SECONDS)
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()


@dataclass
class _Episode:
    worker: _Worker
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    process: psutil.Process | None = None
    # An episode reports its end once it has released its machines.
    has_ended: bool = False


class VerifiersAgent:
    def __init__(self, config: DriverConfig) -> None:
        self._config = config
        self._workers: dict[bytes, _Worker] = {}
        self._planning: dict[bytes, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._episodes: dict[str, _Episode] = {}

    async def prepare(self, tasks: Sequence[Task]) -> None:
        specs = (spec_of(task.fields, task.origin) for task in tasks)
        for spec in {_worker_key(spec): spec for spec in specs}.values():
            await (await self._worker(spec)).start()

    async def run(self, job: Job) -> object:
        spec = spec_of(job.payload, "A task")
        worker = await self._worker(spec)
        try:
            self._episodes[job.id] = episode = _Episode(worker, *await worker.connect())
        except OSError as error:
            raise InfrastructureFailure(
                ENVIRONMENT_UNAVAILABLE, f"{worker.plan.name} has stopped: {error}"
            ) from None
        episode.writer.write(encode(Order(job.id, spec.data | {"idx": spec.idx}, job.config)))
        while event := await self._next(job, episode):
            if event.kind == "forked":
                with suppress(psutil.Error):
                    episode.process = psutil.Process(event.pid)
            elif event.kind == "begun":
                job.begin()
            else:
                episode.has_ended = True
                break
        event = event or Event("failure", "The episode's process ended without a result.", AGENT_ERROR)
        is_early = event.kind in ("failure", "unscorable") and event.cause != "request_refused"
        if is_early and not await job.has_called():
            raise InfrastructureFailure(ENVIRONMENT_UNAVAILABLE, event.message)
        return _outcome(event)

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        if not (episode := self._episodes.pop(job_id, None)):
            if leftover:
                await asyncio.to_thread(kill_marked, EPISODE_VARIABLE, job_id)
            return
        if not episode.has_ended:
            # It releases its machines when its input ends.
            with suppress(TimeoutError, OSError, RuntimeError):
                episode.writer.write_eof()
                await asyncio.wait_for(episode.reader.read(), STOP_SECONDS)
            with suppress(psutil.Error):
                if episode.process:
                    episode.process.kill()
        episode.writer.close()
        engine = None if episode.has_ended else episode.worker.plan.container_engine
        await asyncio.to_thread(_remove_leftovers, job_id, engine)

    async def aclose(self) -> None:
        workers, self._workers = self._workers, {}
        await asyncio.gather(*(worker.aclose() for worker in workers.values()))

    async def _next(self, job: Job, episode: _Episode) -> Event | None:
        """Return an episode's next event. Until it has begun, the job's own deadline does not run."""
        try:
            async with asyncio.timeout(START_SECONDS if job.began is None else None):
                return await _next_event(episode.reader)
        except TimeoutError:
            raise InfrastructureFailure(
                "never_started", f"The episode was not set up within {START_SECONDS} s."
            ) from None

    async def _worker(self, spec: TaskSpec) -> _Worker:
        key = _worker_key(spec)
        async with self._planning[key]:
            if key not in self._workers:
                variables = inherited_variables(self._config.agent_env)
                variables |= {name: os.environ[name] for name in _LOCATIONS if name in os.environ}
                plan = await asyncio.to_thread(make_plan, spec, self._config.sandbox, self._config.user)
                self._workers[key] = _Worker(plan, variables)
        return self._workers[key]


def _worker_key(spec: TaskSpec) -> bytes:
    """Return a key that is equal for the tasks that can share a worker."""
    return msgspec.json.encode([spec.settings, needs_image(spec.data)], order="sorted")


async def _next_event(reader: asyncio.StreamReader) -> Event | None:
    with suppress(ConnectionError, ValueError):
        return decode_event(await reader.readline())
    return None


def _outcome(event: Event) -> object:
    if event.kind == "result":
        return event.result
    if event.kind == "failure":
        raise AgentFailure(event.cause, event.message, model_status=event.model_status)
    if event.kind == "unscorable":
        raise RewardError(event.message, event.cause)
    if event.kind == "outage":
        raise InfrastructureFailure(event.cause, event.message)
    raise SetupError(" ".join(event.message.split()))


def _remove_leftovers(mark: str, engine: str | None) -> None:
    kill_marked(EPISODE_VARIABLE, mark)
    if engine:
        listing = ("ps", "--all", "--quiet", "--filter", f"label={EPISODE_LABEL}={mark}")
        with suppress(OSError):
            for container in engine_output(engine, *listing, check=False).split():
                remove_container(engine, container)


def _joined(*folders: str | None) -> str:
    return os.pathsep.join(filter(None, folders))
