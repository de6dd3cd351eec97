"""Token-exact reinforcement learning data from the agents you already run."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rolltap.client import GatewayClient
    from rolltap.errors import RolltapError
    from rolltap.gateway import Gateway
    from rolltap.rollouts.function import rollout
    from rolltap.rollouts.sandbox import SandboxClient
    from rolltap.store.reader import read
    from rolltap.tasks.grading import evaluator
    from rolltap.templates.calls.custom import ToolFormat

__all__ = [
    "Gateway",
    "GatewayClient",
    "RolltapError",
    "SandboxClient",
    "ToolFormat",
    "evaluator",
    "read",
    "rollout",
]

# Loaded on first use, so that reading a store does not import a web server.
_MODULES = {
    "Gateway": "gateway",
    "GatewayClient": "client",
    "RolltapError": "errors",
    "SandboxClient": "rollouts.sandbox",
    "ToolFormat": "templates.calls.custom",
    "evaluator": "tasks.grading",
    "read": "store.reader",
    "rollout": "rollouts.function",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'rolltap' has no attribute {name!r}")
    return getattr(import_module(f"rolltap.{_MODULES[name]}"), name)
