"""Bedrock AgentCore: its client, results in S3, sandboxes, and a local emulator."""

from pathlib import Path

from rolltap.errors import SetupError


def agent_source() -> Path:
    """The folder that holds `rolltap_agent/` and its pyproject.toml: a wheel's copy, or a checkout's own."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "_agent", package.parent.parent / "agent"):
        if (folder / "pyproject.toml").is_file() and (folder / "rolltap_agent").is_dir():
            return folder
    raise SetupError("This install of Rolltap lacks its copy of rolltap-agent. Install Rolltap again.")
