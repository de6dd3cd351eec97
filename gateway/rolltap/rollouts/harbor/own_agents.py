"""Points one of Harbor's own agents at a rollout's session, with the settings that keep it to one row."""

from dataclasses import dataclass
from typing import Any

from harbor.agents.factory import AgentFactory
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.models.trial.config import AgentConfig as HarborConfig

from rolltap.errors import SetupError
from rolltap.rollouts.agents.base import AgentConfig
from rolltap.utils.json import Json

# These call no model: one runs the task's solution, and the other does nothing.
_WITHOUT_MODEL = ("oracle", "nop")
_FORMATS = ("openai_chat_completions", "openai_responses", "anthropic_messages")
_KEY_VARIABLE = "ROLLTAP_SESSION_KEY"
_VARIABLES = {
    "claude-code": {
        # Each tool that it loaded later would start a new row.
        "ENABLE_TOOL_SEARCH": "false",
        "CLAUDE_CODE_GATEWAY_HINT_HEADERS": "1",
        "DISABLE_AUTOUPDATER": "1",
        # Harbor would copy the user's own from this machine.
        "CLAUDE_CODE_OAUTH_TOKEN": "",
    }
}
_OPTIONS: dict[str, Json] = {
    "terminus-2": {"enable_summarize": False, "interleaved_thinking": True, "record_terminal_session": False},
}


@dataclass(frozen=True)
class OwnAgent:
    name: str
    # None if it calls no model.
    api_format: str | None
    # Whether its calls come from the sandbox, and not from this process.
    is_installed: bool

    @classmethod
    def named(cls, name: str) -> "OwnAgent":
        try:
            kind = AgentFactory.get_agent_class_from_config(HarborConfig(name=name))
        except (ValueError, ImportError) as error:
            known = ", ".join(AgentFactory.registered_names())
            reason = f"Choose from: {known}." if ":" not in name and name not in known.split(", ") else error
            raise SetupError(f"Harbor cannot give the agent {name!r}. {reason}") from None
        if name in _WITHOUT_MODEL:
            return cls(name, None, False)
        spoken = kind.MODEL_CONNECTION.supported_api_formats if kind.MODEL_CONNECTION else []
        api_format = next((one for one in _FORMATS if one in spoken), None)
        if api_format is None or not kind.capabilities.base_url:
            raise SetupError(
                f"Harbor's {name} cannot be pointed at an OpenAI or Anthropic API. Choose another."
            )
        return cls(name, api_format, issubclass(kind, BaseInstalledAgent))

    def settings(self, config: AgentConfig) -> dict[str, Any]:
        """The fields of Harbor's `AgentConfig`."""
        if self.api_format is None:
            return {"name": self.name}
        provider = self.api_format.partition("_")[0]
        base_url = config.base_url.rstrip("/")
        return {
            "name": self.name,
            "model_name": f"{provider}/{config.model_id}",
            "base_url": base_url.removesuffix("/v1") if provider == "anthropic" else base_url,
            "model_api_format": self.api_format,
            "model_api_key_name": _KEY_VARIABLE,
            "env": {_KEY_VARIABLE: config.api_key} | _VARIABLES.get(self.name, {}),
            "kwargs": _OPTIONS.get(self.name, {}),
        }
