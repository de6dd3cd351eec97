"""`rolltap init`."""

from pathlib import Path
from typing import Annotated

import typer


def init(name: Annotated[str, typer.Argument(help="The project's name, and its new folder's.")]) -> None:
    """Start an agent project: an app, tasks, and a container for Bedrock AgentCore."""
    from rolltap.scaffold.project import create_project

    create_project(name, Path())
    print(f"Created {name}/. Its README.md goes from a first run to deployment.")
