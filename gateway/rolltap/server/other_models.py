"""Keeps an agent's calls to other models, such as its judge or its simulated user, away from the policy."""

import time
from collections.abc import Mapping
from typing import Literal, NoReturn

from starlette.requests import Request
from starlette.responses import Response

from rolltap.errors import InvalidRequest
from rolltap.protocols.base import model_in
from rolltap.protocols.exchanges import PATHS
from rolltap.protocols.faults import Fault
from rolltap.server.backend import Backend
from rolltap.server.calls import LiveSession
from rolltap.server.upstream import Answer, PassedOn, Provider, Upstream
from rolltap.sessions.records import SECOND_MODEL, SIDE_LABEL, CallError

Api = Literal["openai", "anthropic"]
Providers = Mapping[Api, Provider]


def outage_of(session: LiveSession, fault: Fault, *, final: bool = False) -> CallError:
    """Return the evidence that a provider, and not the policy, failed a call."""
    cause = fault.cause or "request_refused"
    message = f"The provider answered {fault.message}"
    return CallError(session.id, "excluded", cause, time.time(), final=final, message=message)


class OtherModels:
    def __init__(self, backend: Backend, providers: Providers) -> None:
        self._backend = backend
        self._upstreams = {api: Upstream(provider) for api, provider in providers.items()}

    def pass_on(self, session: LiveSession | None, request: Request, body: bytes) -> Response | None:
        """Send a chat request to its own provider, unrecorded. Returns None if it is for the policy."""
        if not (session and session.spec.policy_names):
            return None
        name = model_in(body)
        if not name or name in session.spec.policy_names:
            return None
        path = next(path for path in PATHS if request.url.path.endswith(path))
        api: Api = "anthropic" if path == "/messages" else "openai"
        if api not in self._upstreams:
            self._refuse(
                session,
                f"The agent calls {name!r:.80}, which --policy-name does not name, and the gateway has no "
                f"key for it. Set {api.upper()}_API_KEY and leave out --gateway, or give that client an "
                "address of its own.",
            )
        return unrecorded(session, self._upstreams[api], request, path[1:], body)

    def require_one(self, session: LiveSession | None, name: str | None, label: str | None) -> None:
        """Refuse a second model, where nobody has said which one is the policy."""
        if session is None or not name or session.spec.policy_names != [] or label == SIDE_LABEL:
            return
        first = session.model_name = session.model_name or name
        if name != first:
            self._refuse(
                session,
                f"The agent calls two models, {first!r:.80} and {name!r:.80}. Say which one is the policy "
                "with --policy-name NAME. The other's calls then go to its own provider, unrecorded.",
            )

    async def aclose(self) -> None:
        for upstream in self._upstreams.values():
            await upstream.aclose()

    def _refuse(self, session: LiveSession, message: str) -> NoReturn:
        error = CallError(session.id, "excluded", SECOND_MODEL, time.time(), final=True, message=message)
        self._backend.note(session, error)
        raise InvalidRequest(message, param="model")


def unrecorded(
    session: LiveSession, upstream: Upstream, request: Request, path: str, body: bytes
) -> Response:
    """Pass on a call that is not the policy's. Only its outage is kept, until such a call works again."""
    started_at = time.time()
    session.lost_time.note_call(hash(body))

    def on_end(answer: Answer | None) -> None:
        if answer and answer.fault is None:
            session.other_failure = None
            session.lost_time.note_reply()
        elif answer and answer.fault and answer.fault.cause:
            session.other_failure = outage_of(session, answer.fault, final=True)
            session.lost_time.note_failure(hash(body), started_at, session.other_failure.cause)

    return PassedOn(upstream, request, path, body, on_end)
