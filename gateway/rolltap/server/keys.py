"""Works out which session a request's API key names, and whether the key is the admin's or the app's."""

import hashlib
import hmac
from collections.abc import Callable
from typing import Self

from starlette.requests import Request

from rolltap.config import GatewayConfig
from rolltap.errors import Unauthorized
from rolltap.sessions.ids import could_be_secret, is_called_a_key, names_nothing

_MINTED_PREFIX = "rt1."


class Keys:
    def __init__(
        self,
        admin_key: str | None,
        is_session: Callable[[str], bool],
        *,
        app_key: str | None = None,
        ignore_headers: bool = False,
    ) -> None:
        self._app_key = app_key.encode() if app_key else None
        self._admin_key = None if admin_key is None else admin_key.encode()
        self._ignore_headers = ignore_headers
        self._is_session = is_session

    @classmethod
    def of(cls, config: GatewayConfig, is_session: Callable[[str], bool]) -> Self:
        return cls(config.admin_key, is_session, app_key=config.app_key, ignore_headers=config.ignore_keys)

    def mint(self, session_id: str) -> str:
        """Return a session's key. It is derived, so it survives a restart and is stored nowhere."""
        if self._admin_key is None:
            return session_id
        signature = hmac.new(self._admin_key, b"session " + session_id.encode(), hashlib.sha256).hexdigest()
        return f"{_MINTED_PREFIX}{session_id}.{signature[:32]}"

    def session_named(self, request: Request, path_key: str | None) -> str | None:
        """Return the ID of the session that an agent's key names, or None if it names none."""
        key = path_key or ("" if self._ignore_headers else _header_key(request))
        if self._admin_key is not None:
            # Starlette reads a header as Latin-1, and a path as UTF-8.
            sent = key.encode("utf-8" if path_key else "latin-1")
            if self._app_key and hmac.compare_digest(sent, self._app_key):
                return None
            session_id = key.removeprefix(_MINTED_PREFIX).rpartition(".")[0]
            if not hmac.compare_digest(key.encode(), self.mint(session_id).encode()):
                others = "its --app-key, and " if self._app_key else ""
                raise Unauthorized(f"This gateway takes only {others}the keys that POST /sessions returns.")
            return session_id
        # A path holds a name, unless the URL was minted while the gateway had an admin key.
        if path_key and not path_key.startswith(_MINTED_PREFIX):
            return path_key
        is_nameless = names_nothing(key) or is_called_a_key(key)
        return None if not key or (is_nameless and not self._is_session(key)) else key

    def must_be_opened(self, request: Request, path_key: str | None) -> bool:
        """Return whether a request's key could be a secret, and so names a session only if there is one."""
        from_header = self._admin_key is None and not path_key and not self._ignore_headers
        return from_header and (could_be_secret(key := _header_key(request)) or is_called_a_key(key))

    def may_be_of_app(self, request: Request) -> bool:
        """Return whether a request names its session only by a header, which an app may keep fixed."""
        return self._admin_key is None and "key" not in request.path_params

    def is_admin(self, request: Request) -> bool:
        return self._admin_key is None or hmac.compare_digest(
            _header_key(request).encode("latin-1"), self._admin_key
        )

    def require_admin(self, request: Request) -> None:
        if not self.is_admin(request):
            raise Unauthorized("This route needs the gateway's admin key, as `Authorization: Bearer KEY`.")


def _header_key(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return (token.strip() if scheme.lower() == "bearer" else "") or request.headers.get("x-api-key", "")
