"""What a request's API key names, and whether it may do what it asks."""

import hashlib
import hmac
import re
from collections.abc import Callable

from starlette.requests import Request

from rolltap.errors import Unauthorized

# Providers' secrets. They are never used as names, because names are stored.
_SECRET = re.compile(
    r"sk[-_]|gsk_|hf_|xai-|AIza|nvapi-|pplx-|csk-|fw_|tgp_|r8_|ABSK|bedrock-api-key-|eyJ|gh[pos]_|rt1\."
)
# A key made of these words alone was typed only to satisfy an SDK.
_FILLER = (
    "empty|dummy|placeholder|none|null|nil|undefined|fake|mock|unused|ignored|anything|whatever|changeme|test|local|"
    "default|secret|password|foo|bar|abc|ollama|lmstudio|vllm|sglang|openai|anthropic|rolltap|na|no|not|needed|"
    "required|used|your|my|here|api|key|token|value|string|x"
)
_PLACEHOLDER = re.compile(rf"(?:{_FILLER})*|(?:token)?abc123|123456|12345|1234")
_MINTED_PREFIX = "rt1."


class Keys:
    def __init__(self, admin_key: str | None, is_session: Callable[[str], bool]) -> None:
        self._admin_key = None if admin_key is None else admin_key.encode()
        self._is_session = is_session

    def mint(self, session_id: str) -> str:
        """The key for a session. It is derived, so it survives a restart and is stored nowhere."""
        if self._admin_key is None:
            return session_id
        signature = hmac.new(self._admin_key, b"session " + session_id.encode(), hashlib.sha256).hexdigest()
        return f"{_MINTED_PREFIX}{session_id}.{signature[:32]}"

    def session_named(self, request: Request) -> str | None:
        """The session that an agent's key names, or None if it names none."""
        key = request.path_params.get("key") or _header_key(request)
        if self._admin_key is not None:
            session_id = key.removeprefix(_MINTED_PREFIX).rpartition(".")[0]
            if not hmac.compare_digest(key.encode(), self.mint(session_id).encode()):
                raise Unauthorized("This gateway takes only the keys that POST /sessions returns.")
            return session_id
        return None if names_nothing(key) and not self._is_session(key) else key

    def is_admin(self, request: Request) -> bool:
        return self._admin_key is None or hmac.compare_digest(
            _header_key(request).encode("latin-1"), self._admin_key
        )

    def require_admin(self, request: Request) -> None:
        if not self.is_admin(request):
            raise Unauthorized("This route needs the gateway's admin key, as `Authorization: Bearer KEY`.")


def names_nothing(key: str) -> bool:
    return bool(_SECRET.match(key) or _PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", key[:300].lower())))


def _header_key(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return (token.strip() if scheme.lower() == "bearer" else "") or request.headers.get("x-api-key", "")
