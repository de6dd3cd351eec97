"""Sends the model calls of an agent that takes no config to its rollout's session.

Its clients keep their default address. While it runs, httpx is made to readdress what they send there.
An agent that takes a config has nothing readdressed. Either kind has its calls to other models watched.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rolltap.agentcore.evidence import is_model_call
from rolltap.errors import CallsAstray
from rolltap.protocols.base import model_in
from rolltap.rollouts.agents import bypasses
from rolltap.rollouts.agents.base import AgentConfig, Job
from rolltap.rollouts.agents.keys import (
    PLACEHOLDER_KEY,
    PUBLIC_ADDRESSES,
    default_addresses,
)
from rolltap.rollouts.agents.outages import Errors, OutageWatch
from rolltap.rollouts.agents.ownership import (
    Owner,
    Worker,
    current_owner,
    current_workers,
    follow_threads,
    is_alive,
    outside_rollouts,
    owned_by,
)
from rolltap.utils.patches import Patch, Patches

_CHAT_PATHS = ("/chat/completions", "/responses", "/messages")
_KEY_HEADERS = ("authorization", "x-api-key")
_NO_KEY = (
    "This call is not a rollout's call to the policy, so Rolltap left it alone, and it has no API key. "
    "Set OPENAI_API_KEY or ANTHROPIC_API_KEY for it."
)
_SHARED_WORKER = (
    "A thread or task that calls the policy is not one rollout's own, so it could mix their calls."
)
# How long a worker that has done its job may take to end.
_EXIT_SECONDS = 2.0


@dataclass(eq=False)
class _Rollout:
    capture: "Capture"
    job: Job
    task: asyncio.Task[Any]
    # The threads and tasks that have called the policy for this rollout.
    workers: set[Worker] = field(default_factory=set)
    # Whether another rollout ran at some time during this one.
    overlapped: bool = False


# The captures that have a rollout running.
_active: set["Capture"] = set()


class Capture:
    """Captures one agent's calls, and stops its run if any cannot be put into the right session."""

    def __init__(self, policy_names: Collection[str]) -> None:
        self._policy_names = policy_names
        self._running: set[_Rollout] = set()
        self._astray: CallsAstray | None = None

    @property
    def has_stopped(self) -> bool:
        return self._astray is not None

    @asynccontextmanager
    async def rollout(self, job: Job) -> AsyncIterator[None]:
        """Capture the calls of this task and of what it starts, while `capture_calls` is entered."""
        task = asyncio.current_task()
        assert task is not None
        rollout = _Rollout(self, job, task)
        for other in self._running:
            other.overlapped = rollout.overlapped = True
        self._running.add(rollout)
        _active.add(self)
        try:
            with owned_by(Owner(rollout)):
                yield
        finally:
            try:
                if not (job.cut_short or self._astray):
                    await self._check_workers(rollout)
            finally:
                self._running.remove(rollout)
                if not self._running:
                    _active.discard(self)
                if self._astray:
                    raise self._astray

    def is_for_policy(self, body: bytes) -> bool:
        return not self._policy_names or model_in(body) in (None, *self._policy_names)

    def admit(self, rollout: _Rollout, owner: Owner) -> None:
        """Note who makes a call for a rollout. After its end, that can only be for another."""
        workers = [worker for worker in current_workers(owner) if worker is not rollout.task]
        if rollout in self._running:
            rollout.workers.update(workers)
        elif workers and self._running and not rollout.job.cut_short:
            self.stop(_SHARED_WORKER)

    def stop(self, reason: str) -> None:
        """End every rollout that is running, from any thread."""
        self._astray = self._astray or CallsAstray(reason)
        for rollout in list(self._running):
            rollout.task.get_loop().call_soon_threadsafe(rollout.task.cancel)

    async def _check_workers(self, rollout: _Rollout) -> None:
        """Stop the run if a worker outlives its rollout, since it may have done other rollouts' work too."""
        if rollout.overlapped:
            with suppress(TimeoutError):
                async with asyncio.timeout(_EXIT_SECONDS):
                    while any(map(is_alive, list(rollout.workers))):  # noqa: ASYNC110 - threads have no event.
                        await asyncio.sleep(0.01)
                    return
            self.stop(_SHARED_WORKER)


def watching(job: Job) -> AbstractContextManager[None]:
    """Watch the calls of this task and of what it starts, while `capture_calls` is entered. Capture none."""
    return owned_by(Owner(job))


def _chat_path(url: str) -> str | None:
    """Return what follows a default address in the URL of a chat call, or None for any other URL."""
    paths = (url.removeprefix(address) for address in default_addresses() if url.startswith(f"{address}/"))
    return next((path for path in paths if path.startswith(_CHAT_PATHS)), None)


def _current_rollout() -> _Rollout | None:
    owner = current_owner.get()
    return owner.rollout if owner and isinstance(owner.rollout, _Rollout) else None


def _stop_if_astray(url: str, body: Callable[[], bytes], reason: str) -> bool:
    """Stop the run if this call, which goes to no session, is one to the policy."""
    owner = current_owner.get()
    rollout = _current_rollout()
    captures = [rollout.capture] if rollout else [] if owner else list(_active)
    astray = [capture for capture in captures if _chat_path(url) and capture.is_for_policy(body())]
    for capture in astray:
        capture.stop(reason)
    return bool(astray)


def _check_bypass(library: str, url: str, body: bytes) -> None:
    reason = f"The agent calls its model through {library}, and only calls through httpx are captured."
    if _stop_if_astray(url, lambda: body, reason):
        raise CallsAstray(reason)


def _readdressed(library: Any, request: Any) -> Any:
    """Return the request to send in this one's place, or the response with which it is refused."""
    url = str(request.url)
    owner = current_owner.get()
    rollout = _current_rollout()
    path = _chat_path(url)
    if owner and rollout and path and rollout.capture.is_for_policy(request.read()):
        rollout.capture.admit(rollout, owner)
        config = rollout.job.config
        headers = request.headers.copy()
        for name in (*_KEY_HEADERS, "host", "content-length", "openai-organization", "openai-project"):
            headers.pop(name, None)
        headers["authorization"] = f"Bearer {config.api_key}"
        address = config.base_url.rstrip("/") + path
        return library.Request(
            request.method, address, headers=headers, content=request.read(), extensions=request.extensions
        )
    if _stop_if_astray(url, request.read, _SHARED_WORKER):
        return library.Response(400, json={"error": {"message": _SHARED_WORKER}}, request=request)
    keyless = any(PLACEHOLDER_KEY in request.headers.get(name, "") for name in _KEY_HEADERS)
    if keyless and url.startswith(PUBLIC_ADDRESSES):
        return library.Response(401, json={"error": {"message": _NO_KEY}}, request=request)
    return request


def _watch(library: Any, request: Any, sent: Any) -> OutageWatch:
    """Watch a call that goes to another model than the policy. The gateway sees the policy's own."""
    is_captured = sent is not request and isinstance(sent, library.Request)
    no_answer = (library.TransportError,)
    return OutageWatch(no_answer, request, None) if is_captured else _watch_uncaptured(no_answer, request)


def _watch_uncaptured(no_answer: Errors, request: Any) -> OutageWatch:
    job = _current_job() if is_model_call(request) else None
    return OutageWatch(no_answer, request, job if job and not _is_for_session(request, job.config) else None)


def _current_job() -> Job | None:
    if rollout := _current_rollout():
        return rollout.job
    owner = current_owner.get()
    return owner.rollout if owner and isinstance(owner.rollout, Job) else None


def _is_for_session(request: Any, config: AgentConfig) -> bool:
    keys = (request.headers.get(name, "").removeprefix("Bearer ") for name in _KEY_HEADERS)
    address = config.base_url.rstrip("/").removesuffix("/v1")
    return config.api_key in filter(None, keys) or str(request.url).startswith(f"{address}/")


@Patches
def capture_calls() -> list[Patch]:
    # The SDKs have moved from the one to the other.
    clients = [patch for name in ("httpx", "httpx2") if find_spec(name) for patch in _patch_httpx(name)]
    others = bypasses.watch(_check_bypass, _watch_uncaptured)
    return [*follow_threads(), *others, *clients, *_patch_anthropic()]


def _patch_httpx(name: str) -> list[Patch]:
    library = import_module(name)
    send = library.Client.send
    send_async = library.AsyncClient.send

    # What httpx sends through another library has been seen already, so it is sent outside the rollout.
    @wraps(send)
    def captured(self: Any, request: Any, **options: Any) -> Any:
        sent = _readdressed(library, request)
        with _watch(library, request, sent) as watch, outside_rollouts():
            return watch.answered(sent if isinstance(sent, library.Response) else send(self, sent, **options))

    @wraps(send_async)
    async def captured_async(self: Any, request: Any, **options: Any) -> Any:
        sent = _readdressed(library, request)
        with _watch(library, request, sent) as watch, outside_rollouts():
            is_refused = isinstance(sent, library.Response)
            return watch.answered(sent if is_refused else await send_async(self, sent, **options))

    return [Patch(library.Client, "send", captured), Patch(library.AsyncClient, "send", captured_async)]


def _patch_anthropic() -> list[Patch]:
    """Let a client that was made with no key send a captured call. Any later client finds a placeholder."""

    def unless_captured(validate: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: None if _current_rollout() else validate(*arguments)

    anthropic = sys.modules.get("anthropic")
    clients = (anthropic.Anthropic, anthropic.AsyncAnthropic) if anthropic else ()
    return [
        Patch(client, "_validate_headers", unless_captured(client._validate_headers)) for client in clients
    ]
