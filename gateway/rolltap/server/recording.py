"""Reads the header with which an app asks that a call not be recorded."""

from starlette.requests import Request

from rolltap.errors import InvalidRequest

RECORD_HEADER = "X-Rolltap-Record"
UNRECORDED_ROLLOUT = (
    f"Every call of a rollout, or of a session with a budget, is recorded. Leave out {RECORD_HEADER}."
)


def is_recorded(request: Request) -> bool:
    value = request.headers.get(RECORD_HEADER, "true").strip().lower()
    # A value that was meant to keep a call off the disk must not be taken for its opposite.
    if value not in ("true", "false"):
        raise InvalidRequest(f"The header {RECORD_HEADER} is `true` or `false`, and not {value!r:.40}.")
    return value == "true"
