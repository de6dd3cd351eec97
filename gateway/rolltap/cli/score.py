"""Defines the command `rolltap score`."""

from typing import Annotated

import typer
from rich.console import Console

from rolltap.api.given import Given
from rolltap.cli.options import STORE_HELP, with_settings
from rolltap.config import ScoreConfig
from rolltap.errors import SetupError
from rolltap.utils.terminal import printable, progress_bar


@with_settings("score")
def score(given: Given, store: Annotated[str | None, typer.Argument(help=STORE_HELP)] = None) -> None:
    """Score a store's rollouts again, without running their agents."""
    from rolltap.rollouts.rescoring import Rescoring
    from rolltap.utils.interrupts import run_to_the_end

    given.require("evaluator")
    config = ScoreConfig().picking(given.values)
    if (store := store or given.argument) is None:
        raise SetupError("Say which store to score: rolltap score STORE --evaluator NAME.")
    rescoring = Rescoring(store, config)
    counts = rescoring.counts
    try:
        with progress_bar(Console(stderr=True)) as progress:
            bar = progress.add_task("Scoring", total=None)
            run_to_the_end(
                rescoring.run(lambda done, total: progress.update(bar, completed=done, total=total))
            )
    finally:
        rewards = counts.rewards.values()
        if rewards and counts.mean_reward is None:
            print(f"All {len(rewards)} rollouts have failed, so there is no mean reward.")
        elif rewards:
            mean = f"{counts.mean_reward:.3f}{', with the sets weighted' if counts.is_weighted else ''}"
            changed = sum(before != now for before, now in rewards)
            print(f"Scored {len(rewards)} rollouts: mean reward {mean}, and {changed} changed.")
    if counts.by_last_reply:
        print(f"{counts.by_last_reply} had no saved result, so their last reply was their answer.")
    if counts.left_out:
        print(f"Left alone: {', '.join(f'{count} {reason}' for reason, count in counts.left_out.items())}.")
    if counts.unavailable:
        raise SetupError(
            f"{counts.unavailable} rollouts could not be scored, and keep what they had. "
            f"The last error: {printable(counts.last_error)}"
        )
    if counts.failed:
        print(f"{counts.failed} broke the evaluator, and have failed. {printable(counts.last_error)}")
    if not counts.rewards and "scored already" not in counts.left_out:
        raise SetupError(f"{store} has no rollout to score{' in that run' if config.run_id else ''}.")
