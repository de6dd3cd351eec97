"""`rolltap score`."""

from rich.console import Console

from rolltap.cli.options import ExistingStore, with_settings
from rolltap.config import ScoreConfig
from rolltap.errors import SetupError
from rolltap.utils.settings import UsedBy


@with_settings(ScoreConfig(), UsedBy.ALL, required="evaluator")
def score(store: ExistingStore, config: ScoreConfig) -> None:
    """Score a store's rollouts again, without running their agents."""
    from rolltap.cli.display import printable, progress_bar
    from rolltap.rollouts.rescoring import Rescoring
    from rolltap.utils.interrupts import run_to_the_end

    rescoring = Rescoring(store, config)
    counts = rescoring.counts
    try:
        with progress_bar("Scoring", Console(stderr=True)) as progress:
            bar = progress.add_task("", total=None)
            run_to_the_end(
                rescoring.run(lambda done, total: progress.update(bar, completed=done, total=total))
            )
    finally:
        if counts.scored:
            mean = counts.total / counts.scored
            print(f"Scored {counts.scored} rollouts: mean reward {mean:.3f}, and {counts.changed} changed.")
    if counts.by_last_reply:
        print(f"{counts.by_last_reply} had no saved result, so their last reply was their answer.")
    if counts.left_out:
        print(f"Left alone: {', '.join(f'{count} {reason}' for reason, count in counts.left_out.items())}.")
    if counts.failed:
        raise SetupError(
            f"{counts.failed} rollouts could not be scored, and keep what they had. "
            f"The last error: {printable(counts.last_error)}"
        )
    if not counts.scored and "scored already" not in counts.left_out:
        raise SetupError(f"{store} has no rollout to score{' in that run' if config.run_id else ''}.")
