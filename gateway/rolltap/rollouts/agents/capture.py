"""Sends the model calls of an agent that takes no config to its rollout's session.

Its clients keep their default address. While it runs, httpx is made to readdress what they send there.
"""

import json
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rolltap.errors import SetupError
from rolltap.rollouts.agents.base import Job
from rolltap.utils.plugins import accepts, load_object

PLACEHOLDER_KEY = "rolltap-placeholder"
_CHAT_PATHS = ("/chat/completions", "/responses", "/messages")
_KEY_HEADERS = ("authorization", "x-api-key")
_NO_KEY = (
    "This call is not a rollout's chat call, so Rolltap left it alone, and it has no API key. "
    "Set OPENAI_API_KEY or ANTHROPIC_API_KEY for it."
)

_job: ContextVar[Job | None] = ContextVar("rolltap_captured", default=None)


def load_agent(spec: str) -> object:
    """Its module may make a client, which refuses to be made without a key."""
    try:
        return load_object(spec)
    except SetupError as error:
        # Not before: a placeholder would keep the module from loading a real key from its .env file.
        if not (added := _set_placeholder_keys()):
            raise
        needs_them = False
        try:
            agent: Any = load_object(spec)
            needs_them = not accepts(agent, 2)
        finally:
            for name in [] if needs_them else added:
                del os.environ[name]
        if not needs_them:
            raise error from error.__cause__
        return agent


def capture(job: Job) -> None:
    """Capture the calls of this task from now on, and of the tasks and threads that it starts."""
    _set_placeholder_keys()
    _patch_httpx()
    _patch_threads()
    if "anthropic" in sys.modules:
        _patch_anthropic()
    _job.set(job)


def _set_placeholder_keys() -> list[str]:
    unset = [name for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY") if not os.environ.get(name)]
    # A key would outrank the token that other clients in this process use.
    if os.environ.get("ANTHROPIC_AUTH_TOKEN") and "ANTHROPIC_API_KEY" in unset:
        unset.remove("ANTHROPIC_API_KEY")
    os.environ.update(dict.fromkeys(unset, PLACEHOLDER_KEY))
    return unset


def _default_addresses() -> list[str]:
    openai = [os.environ.get(name) for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE")]
    anthropic = os.environ.get("ANTHROPIC_BASE_URL")
    return [
        "https://api.openai.com/v1",
        "https://api.anthropic.com/v1",
        *(address.rstrip("/") for address in openai if address),
        *([f"{anthropic.rstrip('/')}/v1"] if anthropic else []),
    ]


def _readdressed(library: Any, request: Any) -> Any:
    """The request to send in its place, or None if it would reach a provider with no key."""
    url = str(request.url)
    paths = [url.removeprefix(address) for address in _default_addresses() if url.startswith(f"{address}/")]
    job = _job.get()
    path = next((path for path in paths if path.startswith(_CHAT_PATHS)), None)
    if job is None or path is None:
        keyless = any(PLACEHOLDER_KEY in request.headers.get(name, "") for name in _KEY_HEADERS)
        return None if keyless and url.startswith(tuple(_default_addresses()[:2])) else request
    config = job.config
    headers = request.headers.copy()
    for name in (*_KEY_HEADERS, "host", "content-length", "openai-organization", "openai-project"):
        headers.pop(name, None)
    headers["authorization"] = f"Bearer {config.api_key}"
    content = request.read()
    if job.direct and content:
        content = _for_provider(content, path, job)
    address = config.base_url.rstrip("/") + path
    return library.Request(
        request.method, address, headers=headers, content=content, extensions=request.extensions
    )


def _for_provider(content: bytes, path: str, job: Job) -> bytes:
    body = json.loads(content)
    given = dict(job.config.sampling_params)
    if "max_tokens" in given and path.startswith("/responses"):
        given["max_output_tokens"] = given.pop("max_tokens")
    elif "max_tokens" in given and "max_completion_tokens" in body:
        given["max_completion_tokens"] = given.pop("max_tokens")
    return json.dumps(body | given | {"model": job.config.model_id}).encode()


@cache
def _patch_httpx() -> None:
    # The SDKs have moved from the one to the other.
    for name in filter(find_spec, ("httpx", "httpx2")):
        _patch_clients(import_module(name))


def _patch_clients(library: Any) -> None:
    send = library.Client.send
    send_async = library.AsyncClient.send

    def refusal(request: Any) -> Any:
        return library.Response(401, json={"error": {"message": _NO_KEY}}, request=request)

    @wraps(send)
    def captured(self: Any, request: Any, **options: Any) -> Any:
        changed = _readdressed(library, request)
        return refusal(request) if changed is None else send(self, changed, **options)

    @wraps(send_async)
    async def captured_async(self: Any, request: Any, **options: Any) -> Any:
        changed = _readdressed(library, request)
        return refusal(request) if changed is None else await send_async(self, changed, **options)

    library.Client.send = captured
    library.AsyncClient.send = captured_async


@cache
def _patch_anthropic() -> None:
    """A client that was made with no key would refuse to send anything."""

    def unless_captured(validate: Callable[..., None]) -> Callable[..., None]:
        return lambda *arguments: None if _job.get() else validate(*arguments)

    for client in (sys.modules["anthropic"].Anthropic, sys.modules["anthropic"].AsyncAnthropic):
        client._validate_headers = unless_captured(client._validate_headers)


@cache
def _patch_threads() -> None:
    """Threads start with an empty context. A pool's serve many rollouts, so each task names its own."""
    start = threading.Thread.start
    submit = ThreadPoolExecutor.submit

    @wraps(start)
    def start_in_rollout(self: threading.Thread) -> None:
        if job := _job.get():
            self.run = partial(_run_for, job, self.run)  # type: ignore[method-assign]
        start(self)

    def submit_in_rollout(self: Any, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        return submit(self, _run_for, _job.get(), partial(function, *arguments, **options))

    threading.Thread.start = start_in_rollout  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_in_rollout  # type: ignore[method-assign]


def _run_for(job: Job | None, work: Callable[[], Any]) -> Any:
    token = _job.set(job)
    try:
        return work()
    finally:
        _job.reset(token)
