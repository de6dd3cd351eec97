"""Defines every error that Rolltap reports, with the HTTP status and code that it travels under."""

import re
from http import HTTPStatus

_SECRET_NAME = r"[\w-]{0,40}(?i:key|token|secret|password|signature)"
# These are a URL's user and password, and a value in its query or on a command line that is named as a key.
_USER_INFO = re.compile(r'(?<=://)[^/"\s]+@')
_IN_QUERY = re.compile(rf"""([?&]{_SECRET_NAME}=)[^&"'\s\\]+""")
_IN_COMMAND = re.compile(rf"""((?<![\w-])(?:{_SECRET_NAME}=|--{_SECRET_NAME} +))(?:"[^"]*"|'[^']*'|\S+)""")


def without_credentials(text: str, *, is_command: bool = False) -> str:
    """Remove the passwords and keys from the URLs in a text, or also from a command's arguments."""
    text = _IN_QUERY.sub(r"\1***", _USER_INFO.sub("", text))
    return _IN_COMMAND.sub(r"\1***", text) if is_command else text


class RolltapError(Exception):
    """This is the root of Rolltap's errors. The message says what went wrong and what to do next."""

    status = 500
    code = "internal_error"

    def __init__(self, message: str, *, param: str | None = None) -> None:
        super().__init__(without_credentials(str(message)))
        self.param = param

    @property
    def headers(self) -> dict[str, str]:
        return {"Retry-After": "1"} if self.status in (429, 503) else {}


class SetupError(RolltapError):
    """Something that the user gave cannot be used. Trying again without a change will not help."""

    code = "setup_error"


class TransientError(RolltapError):
    """Something is down, busy or full. The same request or command may work later."""

    status = 503


class InvalidRequest(RolltapError):
    status = 400
    code = "invalid_request"


class UnsupportedParameter(InvalidRequest):
    code = "unsupported_parameter"

    def __init__(self, param: str, reason: str) -> None:
        super().__init__(f"`{param}` cannot be honoured: {reason}.", param=param)


class InvalidReward(InvalidRequest):
    code = "invalid_reward"


class ResponseNotFound(InvalidRequest):
    code = "previous_response_not_found"

    def __init__(self, response_id: str) -> None:
        super().__init__(
            f"Previous response with id {response_id!r} not found. Use the API key of the call that made it, "
            "while its session is open, or send the whole conversation in `input`.",
            param="previous_response_id",
        )


class LimitReached(InvalidRequest):
    """The rollout has run out of room. Unless it recovers, it finishes as `truncated`."""


class ContextOverflow(LimitReached):
    code = "context_length_exceeded"

    def __init__(self, tokens: int, limit: int) -> None:
        # Agent frameworks match this wording to start their compaction. LangChain looks for the code in it.
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, your messages resulted in "
            f"{tokens} tokens. Please reduce the length of the messages. ({self.code})",
            param="messages",
        )
        self.tokens = tokens
        self.limit = limit


class BudgetSpent(LimitReached):
    code = "budget_exceeded"


class Unauthorized(RolltapError):
    status = 401
    code = "invalid_api_key"


class Forbidden(RolltapError):
    status = 403
    code = "forbidden"


class BodyTooLarge(RolltapError):
    status = 413
    code = "request_too_large"


class UnsupportedEncoding(RolltapError):
    status = 415
    code = "unsupported_encoding"


class Overloaded(TransientError):
    status = 429
    code = "overloaded"


class SessionNotFound(RolltapError):
    status = 404
    code = "session_not_found"

    def __init__(self, session_id: str) -> None:
        super().__init__(
            f"There is no session {session_id!r}. Open one with POST /sessions: an API key that looks like "
            "a secret or a placeholder opens none."
        )


class ReplyNotFound(RolltapError):
    status = 404
    code = "reply_not_found"


class ImageNotFound(RolltapError):
    status = 404
    code = "image_not_found"


class SessionConflict(RolltapError):
    status = 409
    code = "session_conflict"


class SessionClosed(RolltapError):
    status = 410
    code = "session_finished"

    def __init__(self, session_id: str) -> None:
        super().__init__(
            f"Session {session_id!r} has finished and takes no more calls. Use a new session. "
            "If this is an app's fixed API key, which should name no session, serve with --ignore-keys."
        )


class SessionElsewhere(TransientError):
    code = "session_elsewhere"

    def __init__(self, session_id: str, advice: str = "Retry, or call that gateway.") -> None:
        super().__init__(f"Session {session_id!r} is held by another gateway on this store. {advice}")


class EngineError(RolltapError):
    """The engine answered with something that cannot be recorded exactly."""

    status = 502
    code = "engine_error"


class EngineUnavailable(EngineError, TransientError):
    status = 503
    code = "engine_unavailable"


class EngineBusy(EngineUnavailable):
    """The engine, or its router, is up and turns requests away for now."""


class StoreUnavailable(TransientError):
    code = "store_unavailable"


class ForgettingIncomplete(TransientError):
    code = "forgetting_incomplete"


class GatewayUnreachable(TransientError):
    code = "gateway_unreachable"


class GatewayStopping(TransientError):
    code = "gateway_stopping"

    def __init__(self) -> None:
        super().__init__("The gateway is stopping. Retry: the session carries on after a restart.")


def missing_extra(extra: str, purpose: str) -> SetupError:
    return SetupError(
        f"{purpose} needs the `{extra}` extra. In a checkout of Rolltap, run: pip install '.[{extra}]'"
    )


class RolloutFailure(RolltapError):
    """One rollout failed, and the run continues. A SetupError stops the run."""

    def __init__(self, cause: str, message: str) -> None:
        super().__init__(message)
        self.code = cause


class AgentFailure(RolloutFailure):
    """The agent is at fault: the rollout is `failed`, and scored."""

    # A result that can still be scored, such as a sandbox's test results. Without one, it gets the failure
    # reward.
    result: object = None

    def __init__(
        self, cause: str, message: str, *, model_status: int | None = None, timed_out: bool = False
    ) -> None:
        """Describe a failure, with the model's HTTP status and any timeout that its exception showed."""
        super().__init__(cause, message)
        self.model_status = model_status
        self.timed_out = timed_out or model_status == HTTPStatus.REQUEST_TIMEOUT


class InfrastructureFailure(RolloutFailure):
    """The agent is not at fault: the rollout is `excluded`."""


class Unavailable(InfrastructureFailure):
    """An agent or an evaluator raises this when something other than the policy is down.

    The rollout is not scored, and is tried once more. Never raise it for what the model can bring about.
    """

    def __init__(self, message: str = "Something that the rollout needs is down.") -> None:
        super().__init__("unavailable", message)


class RewardError(RolloutFailure):
    """Scoring broke on one rollout. That rollout has failed if scoring works for others."""

    code = InvalidReward.code

    def __init__(self, message: str, cause: str = InvalidReward.code) -> None:
        super().__init__(cause, message)


class TooManyExclusions(TransientError):
    """So many rollouts were lost to outages that the rest no longer stand for the tasks."""

    code = "too_many_exclusions"

    def __init__(self, message: str, cause: str | None) -> None:
        """Describe the exclusions. `cause` is that of the last one."""
        super().__init__(message)
        self.cause = cause


class CallsAstray(SetupError):
    """An unchanged agent's calls to the policy cannot be put into their own rollouts."""

    code = "calls_astray"

    def __str__(self) -> str:
        advice = "Have the agent take (task, config) and use config.base_url, or run it with --agent-command."
        return f"{self.args[0].removesuffix(advice).strip()} {advice}"
