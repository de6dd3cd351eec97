"""Which gateway a request belongs to."""

import itertools
import re
from contextlib import suppress

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rolltap.errors import Unauthorized
from rolltap.server.keys import Keys, names_nothing
from rolltap.service.registry import Registry
from rolltap.slots import Slot, slot_of

STRAYS = "/internal/strays"

_AGENT_PATH = re.compile(r"(?:/sessions/([^/]+))?/v1/")
_SESSION_PATH = re.compile(r"/sessions/([^/]+)")


class _Opening(msgspec.Struct):
    session_id: str | None = None


def home_of(session_id: str | None, count: int) -> int:
    """Keyless conversations are told apart by their content, so one gateway must see them all."""
    return 0 if session_id is None or names_nothing(session_id) else slot_of(session_id, count)


def strays_route(registry: Registry, slot: Slot, admin_key: str | None) -> Route:
    """Tells the routers which sessions a gateway has that they would look for elsewhere."""

    async def strays(request: Request) -> Response:
        Keys(admin_key, registry.knows).require_admin(request)
        return JSONResponse([name for name in registry.open_ids() if home_of(name, slot.of) != slot.number])

    return Route(STRAYS, strays)


class Placement:
    def __init__(self, count: int, admin_key: str | None) -> None:
        # The sessions that are open away from their home, because the count has changed since they began.
        self.strays: dict[str, int] = {}
        self._count = count
        self._keys = Keys(admin_key, lambda _: True)
        self._turns = itertools.cycle(range(count))

    def owner(self, request: Request, body: bytes) -> int | None:
        """None if any gateway can answer."""
        path = request.scope["path"]
        if agent := _AGENT_PATH.match(path):
            with suppress(Unauthorized):
                return self._of(
                    self._keys.session_named(Request({**request.scope, "path_params": {"key": agent[1]}}))
                )
        elif session := _SESSION_PATH.match(path):
            return self._of(session[1])
        elif path.startswith("/ui"):
            # Or each would start a process to read the store.
            return 0
        elif path == "/sessions":
            with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                name = msgspec.json.decode(body or b"{}", type=_Opening).session_id
                return next(self._turns) if name is None else self._of(name)
        return None

    def _of(self, session_id: str | None) -> int:
        return self.strays.get(session_id or "", home_of(session_id, self._count))
