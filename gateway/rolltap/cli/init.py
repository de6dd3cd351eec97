"""Defines the command `rolltap init`."""

import re
import shutil
import subprocess
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from rolltap.agentcore import agent_source
from rolltap.errors import SetupError


class Template(StrEnum):
    BASIC = "basic"
    CALCULATOR = "calculator"
    CODING = "coding"
    FROZENLAKE = "frozenlake"
    FINANCE = "finance"
    SUPPORT = "support"
    SOLVER_JUDGE = "solver-judge"
    PICTURES = "pictures"


_TEMPLATE_HELP = (
    "The project to start from. basic: a one-turn agent, with an app for Bedrock AgentCore. "
    "calculator: maths with a tool. coding: a shell agent in containers. frozenlake: a game through OpenEnv. "
    "finance: SQL through MCP. support: a simulated customer. solver-judge: two roles that both learn. "
    "pictures: a vision model."
)
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,47}")
_BASIC = Path(__file__).with_name("new_project")
# Under their real names, these would act on Rolltap's own repository and wheel.
_DOTFILES = ("gitignore", "dockerignore")
_VENDORED = Path("vendor/rolltap-agent")
_GENERATOR = "make_tasks.py"


def init(
    name: Annotated[str, typer.Argument(help="The project's name, and its new folder's.")],
    template: Annotated[Template, typer.Option(help=_TEMPLATE_HELP, metavar="NAME")] = Template.BASIC,
) -> None:
    """Start a project, with an agent and tasks that run as they are."""
    if not _NAME.fullmatch(name):
        raise SetupError(
            f"{name!r} cannot name a project. Use up to 48 letters, digits, - and _, starting with a letter."
        )
    source = _source_of(template)
    folder = Path(name)
    try:
        folder.mkdir()
    except FileExistsError:
        raise SetupError(f"{folder} exists already. Choose another name, or move it away.") from None
    except OSError as error:
        raise SetupError(f"Cannot create {folder}: {error.strerror}. Run this in another folder.") from None
    try:
        _fill(folder, source)
    except (OSError, SetupError) as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise SetupError(f"Cannot write {folder}: {error}") from None
    print(f"Created {name}/. Its README.md has the commands for a first run.")


def _source_of(template: Template) -> Path:
    """Return a template's folder, in a wheel or a checkout."""
    if template == Template.BASIC:
        return _BASIC
    package = Path(__file__).resolve().parents[1]
    for examples in (package / "_examples", package.parent.parent / "examples"):
        if (examples / template / "rolltap.toml").is_file():
            return examples / template
    raise SetupError(f"This install of Rolltap lacks the example `{template}`. Install Rolltap again.")


def _fill(folder: Path, source: Path) -> None:
    """Copy a template, add the files that templates share, and generate its tasks."""
    _copy_folder(source, folder, folder.name)
    _copy_file(_BASIC / "gitignore", folder, folder.name)
    if (folder / "app.py").is_file():
        for shared in ("Dockerfile", "dockerignore"):
            _copy_file(_BASIC / shared, folder, folder.name)
        _vendor(agent_source(), folder / _VENDORED)
    if (folder / _GENERATOR).is_file():
        done = subprocess.run([sys.executable, "-B", _GENERATOR], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            reason = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
            raise SetupError(f"{_GENERATOR} failed with {reason}")


def _copy_folder(source: Path, folder: Path, name: str) -> None:
    for path in source.iterdir():
        # An example that was tried in a checkout may hold its user's keys and rollouts.
        if path.name.startswith(".") or path.name == "rolltap-store":
            continue
        if path.is_file():
            _copy_file(path, folder, name)
        elif not path.name.startswith("_"):
            (folder / path.name).mkdir()
            _copy_folder(path, folder / path.name, name)
            if path.name == "tests":
                # A Harbor task must stand alone, so each gets the files that they all test with.
                _copy_folder(source.with_name("_tests"), folder / path.name, name)


def _copy_file(path: Path, folder: Path, name: str) -> None:
    target = folder / (f".{path.name}" if path.name in _DOTFILES else path.name)
    target.write_bytes(path.read_bytes().replace(b"{{name}}", name.encode()))


def _vendor(source: Path, target: Path) -> None:
    """Copy rolltap-agent's source into the project, since it is not on PyPI."""
    (target / "rolltap_agent").mkdir(parents=True)
    for path in (source / "pyproject.toml", *filter(Path.is_file, (source / "rolltap_agent").iterdir())):
        shutil.copyfile(path, target / path.relative_to(source))
