"""Defines the command `rolltap compare`."""

from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from rolltap.api.given import Given
from rolltap.cli.options import with_settings
from rolltap.config import CompareConfig
from rolltap.utils.terminal import printable

if TYPE_CHECKING:
    from rolltap.rollouts.comparison import Comparison

_Run = Annotated[str, typer.Argument(help="A run's ID, or its folder in any store.")]
_SHOWN_EACH_WAY = 10


@with_settings("compare")
def compare(a: _Run, b: _Run, given: Given) -> None:
    """Compare two runs task by task: the difference in reward, its interval, and the tasks that changed."""
    from rolltap.api import evaluation

    config = CompareConfig().picking(given.values)
    result = evaluation.compare(a, b, store=config.store, journal=config.journal)
    if config.as_json:
        print(msgspec.json.encode(result).decode())
        return
    lines = [f"A  {result.mean_a:.3f}  {a}", f"B  {result.mean_b:.3f}  {b}"]
    lines.append(f"B - A  {_difference(result)}")
    lines += [
        f"  {name}  {part.mean_a:.3f} -> {part.mean_b:.3f}  {_difference(part)}"
        for name, part in result.sets.items()
    ]
    if result.only_in_a or result.only_in_b:
        lines.append(
            f"Left out: {result.only_in_a} tasks scored only in A, and {result.only_in_b} only in B."
        )
    better = [task for task in reversed(result.changed) if task.b > task.a]
    worse = [task for task in result.changed if task.b < task.a]
    for title, changes in (("Better", better), ("Worse", worse)):
        lines.append(f"{title} in B: {len(changes)}")
        lines += [f"  {task.a:.3f} -> {task.b:.3f}  {task.task_id}" for task in changes[:_SHOWN_EACH_WAY]]
        if len(changes) > _SHOWN_EACH_WAY:
            lines.append("  --json lists the rest.")
    print(printable("\n".join(lines)))


def _difference(result: "Comparison") -> str:
    interval = " (95% interval {:+.3f} to {:+.3f})".format(*result.interval_95) if result.interval_95 else ""
    return f"{result.difference:+.3f}{interval}, on {result.tasks} tasks"
