"""A gateway's configuration, shared by `rolltap serve` and `rolltap.Gateway`."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from rolltap.errors import SetupError
from rolltap.sampling import LogprobMode
from rolltap.utils.logs import LogFormat

History = Literal["append", "template"]
EngineType = Literal["sglang", "vllm"]


def check_engine_key(key: str | None) -> None:
    """An HTTP client would refuse such a key with an error that quotes it."""
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise SetupError("The engine's key is empty, or holds a space or a line break. Copy it again.")


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    engine_type: EngineType = "sglang"
    engine_key: str | None = field(default=None, repr=False)
    engine_model: str | None = None
    store: str | Path = "rolltap-store"
    journal: str | Path | None = None
    fsync: bool = False
    host: str = "127.0.0.1"
    port: int = 8100
    history: History = "append"
    admin_key: str | None = field(default=None, repr=False)
    open: bool = False
    ignore_keys: bool = False
    chat_template: str | Path | None = None
    tool_format: str | None = None
    fetch_images: bool = False
    max_context: int | None = None
    logprob_mode: LogprobMode | None = None
    routed_experts: bool = False
    stream_interval: int = 512
    idle_timeout: float = 3600
    conversation_timeout: float = 60
    engine_timeout: float = 1800
    disconnect_grace: float = 2
    # In megabytes.
    max_body: float = 128
    max_sessions: int = 200_000
    max_calls: int = 20_000
    log_format: LogFormat = "text"

    def __post_init__(self) -> None:
        choices = {
            "history": get_args(History),
            "log_format": get_args(LogFormat),
            "engine_type": get_args(EngineType),
            "logprob_mode": (*get_args(LogprobMode), None),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise SetupError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}.")
        timeouts = ("idle_timeout", "conversation_timeout", "engine_timeout")
        for name in ("max_context", "max_body", "max_sessions", "max_calls", "stream_interval", *timeouts):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise SetupError(f"{name} must be above zero, not {value}.")
        check_engine_key(self.engine_key)
        if self.ignore_keys and self.admin_key is not None:
            raise SetupError("With --admin-key, agents need their minted keys. Leave out --ignore-keys.")
        if self.admin_key == "":
            raise SetupError("The admin key is empty. Give it a value, or leave it out.")
