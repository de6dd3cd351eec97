"""Tells from an exception's type and request whose fault it is. Its wording plays no part."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

# These stand in for an HTTP status when no response came.
NO_ANSWER = 0
TIMED_OUT = 408
# With these statuses, a model's provider turns a request away whatever it holds.
_TURNED_AWAY = (NO_ANSWER, 401, 402, 404, TIMED_OUT, 429)
_BEDROCK_CALLS = ("Converse", "ConverseStream", "InvokeModel", "InvokeModelWithResponseStream")


class Unavailable(Exception):
    """Raise this when something other than the policy is down. The rollout is then not scored."""


def model_status(error: BaseException, base_url: str) -> int | None:
    """Return how a request under `base_url` ended, if this error or one behind it carries such a request.

    The errors of httpx, requests, and OpenAI's and Anthropic's SDKs carry their requests.
    """
    for cause, request in _requests(error):
        if str(request.url).startswith(base_url.rstrip("/")):
            return _status(cause)
    return None


def is_outage(error: BaseException, base_url: str | None = None) -> bool:
    """Say whether the error is `Unavailable`, or comes from another model than the one at `base_url`."""
    for cause in causes(error):
        kinds = type(cause).__mro__
        if any(kind.__name__ == "Unavailable" and kind.__module__.startswith("rolltap") for kind in kinds):
            return True
        if getattr(cause, "operation_name", None) in _BEDROCK_CALLS:
            details = getattr(cause, "response", {}).get("ResponseMetadata", {})
            return _turns_away(details.get("HTTPStatusCode", NO_ANSWER))
    return any(
        is_model_call(request)
        # An SDK's error has the request as the agent made it, and its cause the request as it was captured.
        and (base_url is None or model_status(cause, base_url) is None)
        and _turns_away(_status(cause))
        for cause, request in _requests(error)
    )


def is_model_call(request: Any) -> bool:
    """Say whether a request is a chat call. A tool's own API may have a `/messages` too."""
    path = str(request.url).partition("?")[0]
    from_sdk = is_from_sdk(request)
    paths = (
        ("/chat/completions", "/messages", "/responses", "/embeddings") if from_sdk else "/chat/completions"
    )
    return bool(request.method == "POST" and path.endswith(paths))


def is_from_sdk(request: Any) -> bool:
    return "x-stainless-lang" in request.headers or "anthropic-version" in request.headers


def causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an error, and all that led to it or that it groups."""
    pending = [error]
    seen = set()
    for cause in pending:
        if id(cause) not in seen:
            seen.add(id(cause))
            yield cause
            behind = [cause.__cause__, cause.__context__]
            if isinstance(grouped := getattr(cause, "exceptions", None), tuple):
                behind += grouped
            pending += [other for other in behind if isinstance(other, BaseException)]


def _requests(error: BaseException) -> Iterator[tuple[BaseException, Any]]:
    for cause in causes(error):
        # httpx raises if an error has no request.
        with suppress(AttributeError, RuntimeError):
            request = cause.request  # type: ignore[attr-defined]
            if all(hasattr(request, name) for name in ("url", "method", "headers")):
                yield cause, request


def _status(error: BaseException) -> int:
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(status, int):
        return status
    kinds = {kind.__name__ for cause in causes(error) for kind in type(cause).__mro__}
    return TIMED_OUT if "ReadTimeout" in kinds else NO_ANSWER


def _turns_away(status: int) -> bool:
    return status in _TURNED_AWAY or status >= 500
