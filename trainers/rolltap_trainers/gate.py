"""Decides from its evidence whether a candidate is released, is refused, or needs more."""

from typing import NamedTuple

from rolltap.store.evidence import Evidence, Measure
from rolltap.store.releases import Version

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


def judge_validation(candidate: Version, releases: list[Version], validation: str) -> tuple[Verdict, Version]:
    """Compare a candidate with the best of the releases that had this validation, and return that too."""
    rivals = [version for version in reversed(releases) if validation in version.held_out]
    penalty = min(version.held_out[validation].penalty for version in (candidate, *rivals))
    best = max(rivals, key=lambda version: version.held_out[validation].with_penalty(penalty))
    if rise := _rise(candidate.validations[validation], best.validations[validation], best.name, _CLEAR):
        return Verdict(False, rise), best
    ours = candidate.held_out[validation].at_worst(penalty)
    theirs = best.held_out[validation].with_penalty(penalty)
    reason = f"Its held-out reward is {ours:.3f}, and {best.name} has {theirs:.3f}."
    # The same rewards in another order may differ by rounding.
    return Verdict(ours >= theirs - 1e-9, reason), best


def judge_trial(candidate: Evidence, live: Evidence, live_name: str) -> Verdict | None:
    """Compare a candidate with the live release on the conversations of one period. None means to wait."""
    if rise := _rise(candidate, live, live_name, _CLEAR_EARLY, _FEWEST_CONVERSATIONS):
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


def _rise(
    candidate: Evidence, rival: Evidence, rival_name: str, errors: float, fewest: int = 1
) -> str | None:
    """Name a fault that the candidate has more often than chance explains."""
    for name, ours in candidate.faults.items():
        theirs = rival.faults.get(name, Measure())
        is_enough = min(ours.count, theirs.count) >= fewest
        if is_enough and ours.mean - theirs.mean >= _SMALLEST_RISE and ours.lead_over(theirs) >= errors:
            return (
                f"{ours.mean:.0%} of its replies are {name}, and {theirs.mean:.0%} of those of {rival_name}."
            )
    return None
