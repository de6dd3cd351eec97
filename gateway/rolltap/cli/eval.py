"""Defines `rolltap eval`, and `rolltap benchmarks`, which lists what it takes by name."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from rolltap.api.given import Given
from rolltap.cli.options import Tasks, with_settings

if TYPE_CHECKING:
    from rolltap.rollouts.report import Report

_COMMON = (
    "model engine base_url api_key_env agent agent_command evaluator attempts limit max_tokens store json"
)


@with_settings("eval", _COMMON.split())
def evaluate(given: Given, tasks: Tasks = None) -> None:
    """Run an agent on tasks, and report its rewards. An interrupted run resumes."""
    from rolltap.api.evaluation import evaluate_given
    from rolltap.cli.display import print_report

    def show(report: "Report") -> None:
        if given.values.get("as_json"):
            print(report.as_json())
        else:
            print_report(Console(highlight=False, markup=False), report)

    evaluate_given(tasks or None, given, show)


def benchmarks(
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List the benchmarks that `rolltap eval` takes by name."""
    from rich.table import Column, Table

    from rolltap.tasks.benchmarks import BENCHMARKS

    if as_json:
        keys = ("name", "category", "grader", "splits", "source", "gated")
        entries = [{key: getattr(entry, key) for key in keys} for entry in BENCHMARKS.values()]
        print(json.dumps(entries, indent=2))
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
