"""`rolltap compare`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from rolltap.cli.options import option
from rolltap.config import GatewayConfig

_Run = Annotated[str, typer.Argument(help="A run's ID, or its folder in any store.")]
_SHOWN_EACH_WAY = 10


def compare(
    a: _Run,
    b: _Run,
    store: Annotated[str, option("store", "The store that has the runs.")] = GatewayConfig.store,
    journal: Annotated[
        str | None, option("journal", "With a store on S3, the local folder of its runs.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print it as JSON, with every changed task.")
    ] = False,
) -> None:
    """Compare two runs task by task: the difference in reward, its interval, and the tasks that changed."""
    from rolltap.cli.display import printable
    from rolltap.rollouts.comparison import RunRewards, compare_runs, run_rewards

    def load(run: str) -> RunRewards:
        folder = Path(run)
        if folder.is_dir() and folder.resolve().parent.name == "runs":
            return run_rewards(str(folder.resolve().parents[1]), None, folder.resolve().name)
        return run_rewards(store, journal, run)

    found = compare_runs(load(a), load(b))
    if as_json:
        print(msgspec.json.encode(found).decode())
        return
    lines = [f"A  {found.mean_a:.3f}  {a}", f"B  {found.mean_b:.3f}  {b}"]
    interval = " (95% interval {:+.3f} to {:+.3f})".format(*found.interval_95) if found.interval_95 else ""
    lines.append(f"B - A  {found.difference:+.3f}{interval}, on {found.tasks} tasks")
    if found.only_in_a or found.only_in_b:
        lines.append(f"Left out: {found.only_in_a} tasks scored only in A, and {found.only_in_b} only in B.")
    better = [one for one in reversed(found.changed) if one.b > one.a]
    worse = [one for one in found.changed if one.b < one.a]
    for title, changes in (("Better", better), ("Worse", worse)):
        lines.append(f"{title} in B: {len(changes)}")
        lines += [f"  {one.a:.3f} -> {one.b:.3f}  {one.task_id}" for one in changes[:_SHOWN_EACH_WAY]]
        if len(changes) > _SHOWN_EACH_WAY:
            lines.append("  --json lists the rest.")
    print(printable("\n".join(lines)))
