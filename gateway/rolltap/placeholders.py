"""The API keys that name no session: providers' secrets, and what was typed only to satisfy an SDK."""

import re

# Secrets are never used as names, because names are stored.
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


def names_nothing(key: str) -> bool:
    if prefix := _SHORT_PREFIX.match(key):
        rest = key[prefix.end() :]
        return bool(_RANDOM_RUN.search(rest)) or _is_placeholder(rest)
    return bool(_SECRET.match(key)) or _is_placeholder(key)


def _is_placeholder(key: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(re.sub(r"[\W_]", "", key[:300].lower())))
