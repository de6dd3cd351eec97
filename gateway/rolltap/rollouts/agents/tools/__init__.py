"""Makes the environments that `--tools` names."""

import importlib.util
from collections.abc import Collection

from rolltap.errors import SetupError, missing_extra
from rolltap.rollouts.agents.environment import EnvironmentSource


def tool_sources(specs: Collection[str], evaluators: Collection[str] = ()) -> list[EnvironmentSource]:
    """Return a source for each value of `--tools`. A file's `evaluators` are not offered as tools."""
    return [_source(spec, evaluators) for spec in specs]


def _source(spec: str, evaluators: Collection[str]) -> EnvironmentSource:
    if spec.endswith(".json"):
        # Release 1 of the library has another interface, and lacks this package.
        if not importlib.util.find_spec("mcp_types"):
            raise missing_extra("mcp", f"--tools {spec}")
        from rolltap.rollouts.agents.tools.mcp_servers import McpServers

        return McpServers(spec)
    if spec.endswith(".py") or ":" in spec:
        from rolltap.rollouts.agents.tools.functions import PythonTools

        return PythonTools(spec, evaluators)
    raise SetupError(
        f"--tools takes a .py file, file.py:name or an MCP config in a .json file, not {spec!r}."
    )
