"""The built-in agent: it sends a task's prompt, and answers with the model's one reply."""

from functools import partial
from itertools import islice

import httpx

from rolltap.agentcore.endpoints import error_text
from rolltap.errors import AgentFailure, InfrastructureFailure, SetupError, UnsupportedParameter
from rolltap.rollouts.agents.base import Job
from rolltap.tasks.task import Task, prompt_messages
from rolltap.utils.http import Connections
from rolltap.utils.retry import backoff, retry

_ATTEMPTS = 5


class OneTurnAgent:
    def __init__(self) -> None:
        self._connections: Connections | None = None

    async def run(self, job: Job) -> object:
        job.accepted = True
        job.begin()
        delays = islice(backoff(1, 20), _ATTEMPTS - 1)
        return {"answer": _content(await retry(partial(self._ask, job), InfrastructureFailure, delays))}

    async def stop(self, job_id: str, *, leftover: bool = False) -> None:
        """Cancelling `run` closes its connection, which is all that a job holds."""

    async def aclose(self) -> None:
        if self._connections:
            await self._connections.aclose()

    async def _ask(self, job: Job) -> httpx.Response:
        config = job.config
        self._connections = self._connections or Connections(config.base_url)
        url = f"{config.base_url.rstrip('/')}/chat/completions"
        body = {"model": config.model_id, "messages": prompt_messages(Task(job.id, job.payload, "the task"))}
        headers = {"Authorization": f"Bearer {config.api_key}", "Idempotency-Key": job.id}
        request = httpx.Request("POST", url, json=body | config.sampling_params, headers=headers)
        try:
            response = await self._connections.send(request, read_timeout=None)
        except httpx.RequestError as error:
            raise InfrastructureFailure("model_unavailable", f"Cannot reach {url}: {error!r}") from None
        if response.is_success:
            return response
        problem = (
            f"{'The provider' if job.direct else url} answered {response.status_code}: {error_text(response)}"
        )
        if response.status_code in (401, 403, 404):
            raise SetupError(f"{problem}. Check the URL, the model's name and the API key.")
        # A set-up error, and not the policy's: every task with an image would fail alike.
        if message := _images_refused(response):
            raise SetupError(message)
        if response.status_code < 500 and response.status_code not in (408, 429):
            raise AgentFailure("request_refused", problem)
        raise InfrastructureFailure("model_unavailable", problem)


def _images_refused(response: httpx.Response) -> str | None:
    try:
        error = response.json()["error"]
        refused = (error["code"], error["param"]) == (UnsupportedParameter.code, "image")
        return f"The tasks have images, and the gateway says: {error['message']}" if refused else None
    except (ValueError, LookupError, TypeError):
        return None


def _content(response: httpx.Response) -> str:
    try:
        return str(response.json()["choices"][0]["message"].get("content") or "")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InfrastructureFailure(
            "protocol_error", f"Not a chat completion: {response.text[:200]}"
        ) from None
