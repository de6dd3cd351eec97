"""Fetches what the client tests need."""

import subprocess

from tests.support import models
from tests.support.processes import CACHE, ROOT

ENVIRONMENTS = CACHE / "clients"
INSTALLED = "langgraph openai-agents smolagents google-adk pydantic-ai openhands claude-code codex".split()

if __name__ == "__main__":
    models.tokenizer(models.SMOLLM3)
    for client in INSTALLED:
        subprocess.run(["bash", ROOT / "tests/clients/environments.sh", client, ENVIRONMENTS], check=True)
