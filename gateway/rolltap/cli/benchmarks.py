"""`rolltap benchmarks`."""

import json
from typing import Annotated

import typer


def benchmarks(
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List the benchmarks that `rolltap eval` takes by name."""
    from rich.console import Console
    from rich.table import Column, Table

    from rolltap.tasks.catalog import BENCHMARKS

    if as_json:
        keys = ("name", "category", "grader", "splits", "source", "gated")
        print(
            json.dumps(
                [{key: getattr(entry, key) for key in keys} for entry in BENCHMARKS.values()], indent=2
            )
        )
        return
    # A name is there to be copied, so it is never cut short.
    table = Table(Column("name", no_wrap=True), "category", "grader", "splits", "source", box=None)
    for entry in BENCHMARKS.values():
        source = f"{entry.source} (gated)" if entry.gated else entry.source
        table.add_row(entry.name, entry.category, entry.grader, ", ".join(entry.splits), source)
    console = Console()
    if not console.is_terminal:
        console.width = 120
    console.print(table)
