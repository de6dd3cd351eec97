"""Prints tables that compare gateways, by the first figure of each measure."""

from statistics import median

from rich.console import Console
from rich.table import Table

Figures = dict[str, float]
# For each gateway, the figures of each round.
Runs = dict[str, list[Figures]]


def show(title: str, runs: Runs) -> None:
    compared, *others = _columns(runs)
    medians = _medians(runs, compared)
    baseline = next(iter(medians.values()))
    table = Table(title, compared, "range", *others, "times the first", box=None)
    for name, rounds in runs.items():
        values = [figures[compared] for figures in rounds]
        cells = [
            f"{_median(rounds, key):,.2f}".removesuffix(".00") if key in rounds[0] else "" for key in others
        ]
        spread = f"{min(values):.2f} to {max(values):.2f}"
        table.add_row(name, f"{medians[name]:.2f}", spread, *cells, f"{medians[name] / baseline:.1f}")
    Console(width=140).print(table, "")


def _columns(runs: Runs) -> list[str]:
    """Return the names of the figures that the first gateway reports."""
    rounds = next(iter(runs.values()))
    return list(rounds[0])


def _medians(runs: Runs, key: str) -> dict[str, float]:
    return {name: _median(rounds, key) for name, rounds in runs.items()}


def _median(rounds: list[Figures], key: str) -> float:
    return median(figures[key] for figures in rounds)
