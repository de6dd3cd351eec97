"""Session and task IDs: which API keys name no session, and which worker or replica owns each session."""

import re
import secrets
import uuid
import zlib
from collections.abc import Callable
from typing import NamedTuple

from rolltap.sessions.randomness import looks_random

# No name is longer, so no more of a key is looked at.
_KEY_CHARACTERS = 300
# What begins like a provider's key is taken for one, however short it is.
_SECRET = re.compile(r"sk[-_]|xai-|AIza|nvapi-|pplx-|csk-|ABSK|bedrock-api-key-|eyJ|rt1\.")
# A rollout's name may begin like these too. A secret goes on with a long run of letters and digits.
_SHORT_PREFIX = re.compile(r"(?:gsk|hf|fw|tgp|r8|gh[pos])_")
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{16}|^v1_[\w-]{30}")
_FILLER = (
    "empty|dummy|placeholder|none|null|nil|undefined|fake|mock|unused|ignored|anything|whatever|changeme|test|local|"
    "default|secret|password|foo|bar|abc|ollama|lmstudio|vllm|sglang|openai|anthropic|rolltap|na|no|not|needed|"
    "required|used|your|my|here|api|key|token|value|string|x"
)
_PLACEHOLDER = re.compile(rf"(?:{_FILLER})*|(?:token)?abc123|123456|12345|1234")
_STAGES = r"(?:[\W_]?(?i:prod(?:uction)?|live|stag(?:e|ing)|dev(?:elopment)?|qa|uat|sandbox|internal))*"
# A key that calls itself one, such as `my-api-key-prod`, is an app's. `token-count-3` is a rollout's name.
_CALLED_A_KEY = re.compile(
    r"(?:(?<![a-zA-Z])(?i:(?:api)?key|secret|token|password)|Key|Secret|Token|Password)"
    rf"{_STAGES}(?:[\W_]?v?\d+{_STAGES})?\Z"
)


def names_nothing(key: str) -> bool:
    """Return whether a key opens no session. Secrets are never used as names, because names are stored."""
    return could_be_secret(key) or _is_stock_key(key)


def could_be_secret(key: str) -> bool:
    return looks_random(key[:_KEY_CHARACTERS])


def is_called_a_key(key: str) -> bool:
    # A placeholder such as `dummy-key` is known to be no secret.
    return bool(_CALLED_A_KEY.search(key[-64:])) and not names_nothing(key)


def _is_stock_key(key: str) -> bool:
    """Return whether a key is a placeholder, or begins like a provider's."""
    if prefix := _SHORT_PREFIX.match(key):
        rest = key[prefix.end() :]
        return bool(_RANDOM_RUN.search(rest)) or _is_placeholder(rest)
    return bool(_SECRET.match(key)) or _is_placeholder(key)


def _is_placeholder(key: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", key[:_KEY_CHARACTERS].lower())))


def slot_of(name: str, count: int) -> int:
    return zlib.crc32(name.encode(errors="replace")) % count


def home_of(session_id: str, count: int) -> int:
    """Return the number of the gateway that owns a session. A placeholder goes where keyless calls go."""
    return 0 if _is_stock_key(session_id) else slot_of(session_id, count)


class Slot(NamedTuple):
    number: int = 0
    of: int = 1

    def new_session_id(self) -> str:
        return self._routed_here(lambda: str(uuid.uuid4()))

    def new_reply_id(self) -> str:
        return self._routed_here(lambda: secrets.token_hex(12))

    def _routed_here(self, draw: Callable[[], str]) -> str:
        while slot_of(name := draw(), self.of) != self.number:
            pass
        return name


ALONE = Slot()


def id_in_mix(set_name: str, task_id: str) -> str:
    """Return the ID that a task has in a run with several sets."""
    return f"{set_name}/{task_id}"
