"""What an exception shows of the call to the model that it came from. Its wording plays no part."""

from collections.abc import Iterator
from contextlib import suppress

# In place of an HTTP status.
NO_ANSWER = 0
TIMED_OUT = 408


def model_status(error: BaseException, base_url: str) -> int | None:
    """How a request under `base_url` ended, if this error or one behind it carries such a request.

    Those of httpx, requests, and OpenAI's and Anthropic's SDKs do.
    """
    for cause in causes(error):
        # httpx raises if an error has no request.
        with suppress(AttributeError, RuntimeError):
            if str(cause.request.url).startswith(base_url.rstrip("/")):  # type: ignore[attr-defined]
                status = getattr(getattr(cause, "response", None), "status_code", None)
                if isinstance(status, int):
                    return status
                kinds = {kind.__name__ for one in causes(cause) for kind in type(one).__mro__}
                return TIMED_OUT if "ReadTimeout" in kinds else NO_ANSWER
    return None


def causes(error: BaseException) -> Iterator[BaseException]:
    """An error, and all that led to it or that it groups."""
    pending = [error]
    seen = set()
    for one in pending:
        if id(one) not in seen:
            seen.add(id(one))
            yield one
            behind = [one.__cause__, one.__context__]
            if isinstance(grouped := getattr(one, "exceptions", None), tuple):
                behind += grouped
            pending += [other for other in behind if isinstance(other, BaseException)]
