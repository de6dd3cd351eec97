"""Decides from its evidence whether a candidate is released, is refused, or needs more."""

from typing import NamedTuple

from rolltap.store.evidence import Evidence

# A trial ends when each side has this many rated conversations, unless its result is clear sooner.
TRIAL_CONVERSATIONS = 100
_FEWEST_CONVERSATIONS = 15
# These are in standard errors. A trial is looked at again and again, so ending it early takes more.
_CLEAR = 2.0
_CLEAR_EARLY = 3.0
# A smaller rise in a share of replies does not count, however sure it is.
_SMALLEST_RISE = 0.01


class Verdict(NamedTuple):
    is_released: bool
    reason: str


def judge_validation(candidate: Evidence, reward: float, best: Evidence, best_name: str) -> Verdict:
    """Compare a candidate with the best release. `reward` counts its excluded rollouts as failures."""
    if rise := _rise(candidate, best, best_name, _CLEAR):
        return Verdict(False, rise)
    # The same rewards in another order may differ by rounding.
    is_released = reward >= best.reward.mean - 1e-9
    return Verdict(
        is_released, f"Its held-out reward is {reward:.3f}, and {best_name} has {best.reward.mean:.3f}."
    )


def judge_trial(candidate: Evidence, live: Evidence, live_name: str) -> Verdict | None:
    """Compare a candidate with the live release on the conversations of one period. None means to wait."""
    if min(candidate.unrated.count, live.unrated.count) < _FEWEST_CONVERSATIONS:
        return None
    if rise := _rise(candidate, live, live_name, _CLEAR_EARLY):
        return Verdict(False, rise)
    ours, theirs = candidate.reward, live.reward
    rated = min(ours.count, theirs.count)
    is_clear = rated >= _FEWEST_CONVERSATIONS and abs(ours.lead_over(theirs)) >= _CLEAR_EARLY
    if rated < TRIAL_CONVERSATIONS and not is_clear:
        return None
    is_better = ours.mean >= theirs.mean - 1e-9
    if is_better and (rise := _rise(candidate, live, live_name, _CLEAR)):
        return Verdict(False, rise) if rated >= TRIAL_CONVERSATIONS else None
    return Verdict(
        is_better,
        f"Its mean rating is {ours.mean:.3f} in {ours.count} conversations, and {live_name} has "
        f"{theirs.mean:.3f} in {theirs.count}.",
    )


def _rise(candidate: Evidence, rival: Evidence, rival_name: str, errors: float) -> str | None:
    """Name a fault that the candidate has more often than chance explains."""
    for name, ours in candidate.faults.items():
        theirs = rival.faults[name]
        if ours.mean - theirs.mean >= _SMALLEST_RISE and ours.lead_over(theirs) >= errors:
            return (
                f"{ours.mean:.0%} of its replies are {name}, and {theirs.mean:.0%} of those of {rival_name}."
            )
    return None
