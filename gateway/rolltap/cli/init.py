"""`rolltap init`."""

import re
import shutil
from pathlib import Path
from typing import Annotated

import typer

from rolltap.agentcore import agent_source
from rolltap.errors import SetupError

_TEMPLATE = Path(__file__).with_name("new_project")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,47}")
# Under their real names, these would act on Rolltap's own repository and wheel.
_DOTFILES = ("gitignore", "dockerignore")
_VENDORED = Path("vendor/rolltap-agent")


def init(name: Annotated[str, typer.Argument(help="The project's name, and its new folder's.")]) -> None:
    """Start an agent project: an app, tasks, and a container for Bedrock AgentCore."""

    create_project(name, Path())
    print(f"Created {name}/. Its README.md goes from a first run to deployment.")


def create_project(name: str, parent: Path) -> None:
    if not _NAME.fullmatch(name):
        raise SetupError(
            f"{name!r} cannot name a project. Use up to 48 letters, digits, - and _, starting with a letter."
        )
    source = agent_source()
    folder = parent / name
    try:
        folder.mkdir()
    except FileExistsError:
        raise SetupError(f"{folder} exists already. Choose another name, or move it away.") from None
    except OSError as error:
        raise SetupError(f"Cannot create {folder}: {error.strerror}. Run this in another folder.") from None
    try:
        for path in filter(Path.is_file, _TEMPLATE.iterdir()):
            target = folder / (f".{path.name}" if path.name in _DOTFILES else path.name)
            target.write_bytes(path.read_bytes().replace(b"{{name}}", name.encode()))
        _vendor(source, folder / _VENDORED)
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise SetupError(f"Cannot write {folder}: {error}") from None


def _vendor(source: Path, target: Path) -> None:
    """rolltap-agent is not on PyPI, so the project carries its source."""
    (target / "rolltap_agent").mkdir(parents=True)
    for path in (source / "pyproject.toml", *filter(Path.is_file, (source / "rolltap_agent").iterdir())):
        shutil.copyfile(path, target / path.relative_to(source))
