"""The `rolltap` command. Each subcommand imports what it needs when it runs, so that help is instant."""

import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from rolltap.cli import demo, serve
from rolltap.errors import RolltapError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(serve.serve)
app.command()(demo.demo)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"rolltap {version('rolltap')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Token-exact reinforcement learning data from the agents you already run."""


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    try:
        app(prog_name="rolltap")
    except RolltapError as error:
        sys.exit(f"rolltap: {error}")
