"""Keeps this shell's variables from Harbor's agents, which would copy keys and logins into the sandbox."""

import os
import sys
from collections.abc import Collection
from typing import Any

from harbor.utils.env import is_sensitive_env_key


class _WithVariables:
    """Stands in for the `os` module, and shows other environment variables."""

    def __init__(self, variables: dict[str, str]) -> None:
        self.environ = variables
        self.getenv = variables.get

    def __getattr__(self, name: str) -> Any:
        return getattr(os, name)


def hide_from_agents(allowed: Collection[str]) -> None:
    """Show the agents that Harbor has loaded only the allowed variables, and none that holds a key.

    A key that is allowed is meant for a task, such as for a judge in its tests. An agent has the session's.
    """
    shown = {
        name: os.environ[name] for name in allowed if name in os.environ and not is_sensitive_env_key(name)
    }
    # They read `os.environ` in many places, and have no setting to stop that. The driver needs it whole.
    for name, module in list(sys.modules.items()):
        if name.startswith("harbor.agents.") and "os" in vars(module):
            vars(module)["os"] = _WithVariables(shown)
