"""Defines the `rolltap` command. Each subcommand does its imports when it runs, so that help is instant."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from rolltap.cli import (
    compare,
    demo,
    doctor,
    eval,
    export,
    init,
    model,
    releases,
    runtime,
    score,
    serve,
    train,
    upkeep,
    verify,
    view,
)
from rolltap.errors import RolltapError
from rolltap.utils.interrupts import exit_despite_threads
from rolltap.utils.logs import configure_logging

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve.serve)
app.command()(doctor.doctor)
app.command("eval")(eval.evaluate)
app.command()(score.score)
app.command()(compare.compare)
app.command()(train.train)
app.command()(train.merge_adapter)
app.command()(releases.releases)
app.command()(releases.rollback)
app.command()(verify.verify)
app.command()(view.view)
app.command()(export.export)
app.command()(upkeep.merge)
app.command()(upkeep.prune)
app.command()(upkeep.forget)
app.command()(eval.benchmarks)
app.command()(init.init)
app.add_typer(model.app, name="model")
app.command()(runtime.runtime)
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
    status = 1
    try:
        run_command()
    except SystemExit as ending:
        status = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
        raise
    finally:
        exit_despite_threads(status)


def run_command() -> None:
    """Run the command line's command, and exit with its status or its error."""
    configure_logging()
    try:
        app(prog_name="rolltap")
    except RolltapError as error:
        sys.exit(f"rolltap: {error}")
