"""Runs a recorded set of attempts behind a progress bar, leaving out those that an earlier start finished."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from rolltap.rollouts.attempts import Attempt, Rollout
from rolltap.rollouts.driver import Driver
from rolltap.rollouts.ledger import Done, Ledger


async def run_attempts(driver: Driver, ledger: Ledger, attempts: list[Attempt]) -> list[Rollout]:
    # An excluded rollout says nothing about its task, so it is run again.
    kept = {
        (rollout.task_id, rollout.attempt): rollout for rollout in await driver.recover() if rollout.counts
    }
    left = [attempt for attempt in attempts if (attempt.task.id, attempt.index) not in kept]
    console = Console(stderr=True, highlight=False, markup=False)
    if kept:
        console.print(
            f"Resuming {ledger.run_id}: {len(kept)} of {len(attempts)} rollouts are done.", soft_wrap=True
        )

    columns = (
        TextColumn("Rollouts"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    total, scored, excluded = sum(rollout.reward or 0 for rollout in kept.values()), len(kept), 0
    with Progress(*columns, console=console) as progress:
        bar = progress.add_task("", total=len(attempts), completed=len(kept))

        def advance(rollout: Rollout) -> None:
            nonlocal total, scored, excluded
            total += (rollout.reward or 0) * rollout.counts
            scored += rollout.counts
            excluded += not rollout.counts
            notes = [
                f"reward {total / scored:.3f}" if scored else "",
                f"{excluded} excluded" if excluded else "",
            ]
            progress.update(bar, advance=1, description=", ".join(filter(None, notes)))

        rollouts = await driver.run(left, advance)
    ledger.write(Done())
    return [*kept.values(), *rollouts]
