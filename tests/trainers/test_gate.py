"""The rules by which a candidate is released, and how often they err."""

import numpy as np
import pytest
from msgspec import structs

from rolltap.store.evidence import Evidence, HeldOut, Measure, Observation
from rolltap.store.releases import Version
from rolltap_trainers.gate import judge_trial, judge_validation


def evidence(count, reward, malformed=0, cut_off=0, unrated=0):
    """Evidence of this many conversations, where each figure is a share of them."""

    def share(value, count=count):
        return Measure(count, value, value * (1 - value))

    return Evidence(
        share(reward, round(count * (1 - unrated))), share(malformed), share(cut_off), share(unrated)
    )


def validated(number, held_out, **faults):
    return Version(
        number, "released", validations={"v": evidence(100, 0.5, **faults)}, held_out={"v": held_out}
    )


@pytest.mark.parametrize(
    ("candidate", "faults", "best", "is_released"),
    [
        (HeldOut(0.5), {}, HeldOut(0.5), True),
        (HeldOut(0.49), {}, HeldOut(0.5), False),
        (HeldOut(0.51, excluded=0.03), {}, HeldOut(0.5), False),
        (HeldOut(0.49), {}, HeldOut(0.5, excluded=0.05), False),
        # With rewards below 0, a candidate that always fails has a mean of 0.
        (HeldOut(0, failed=1), {}, HeldOut(-2, penalty=-3), False),
        (HeldOut(-2, penalty=-3), {}, HeldOut(0, failed=1), True),
        (HeldOut(0.9), {"malformed": 0.1}, HeldOut(0.5), False),
        (HeldOut(0.9), {"cut_off": 0.1}, HeldOut(0.5), False),
        (HeldOut(0.9), {"cut_off": 0.01}, HeldOut(0.5), True),
    ],
)
def test_a_validated_candidate_must_be_no_worse(candidate, faults, best, is_released):
    verdict, _ = judge_validation(validated(2, candidate, **faults), [validated(1, best)], "v")
    assert verdict.is_released == is_released


def test_one_fault_in_a_small_trial_is_no_rise():
    assert judge_trial(evidence(15, 0.5, malformed=1 / 15), evidence(300, 0.5), "v1") is None


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        (evidence(5, 0), None),
        (evidence(15, 0), False),
        (evidence(15, 1), True),
        (evidence(60, 0.55), None),
        (evidence(100, 0.5), True),
        (evidence(100, 0.48), False),
        # Its few ratings are perfect, since it has learned to go unrated.
        (evidence(60, 1, unrated=0.9), False),
        (evidence(30, 1, unrated=1), False),
        (evidence(30, 1, malformed=0.3), False),
    ],
)
def test_a_trial_ends_when_it_is_clear_or_long_enough(candidate, expected):
    verdict = judge_trial(candidate, evidence(900, 0.5), "v1")
    assert (verdict and verdict.is_released) == expected


def test_equal_ratings_are_no_lead():
    tenths = Evidence.of([Observation(0.1, 0, 0, 0)] * 30)
    assert tenths.reward.lead_over(Evidence.of([Observation(0.1, 0, 0, 0)] * 7).reward) == 0
    assert Evidence.of([]) == Evidence()


def released_share(liked, trials=300):
    """The share of simulated trials that release a candidate. Half of the users like the live release."""
    dice, released = np.random.default_rng(0), 0
    for _ in range(trials):
        ours, theirs = dice.binomial(2, liked, 50).cumsum(), dice.binomial(18, 0.5, 50).cumsum()
        looks = (
            judge_trial(evidence(2 * look, a / (2 * look)), evidence(18 * look, b / (18 * look)), "v1")
            for look, (a, b) in enumerate(zip(ours, theirs, strict=True), 1)
        )
        released += next(filter(None, looks)).is_released
    return released / trials


def test_how_often_a_trial_errs():
    """docs/releases.md gives these figures."""
    assert [released_share(liked) for liked in (0.4, 0.45, 0.55, 0.6)] == pytest.approx(
        [0.03, 0.17, 0.83, 0.97], abs=0.04
    )


@pytest.mark.parametrize("answered", [Evidence(), evidence(100, 1)])
def test_a_candidate_whose_calls_fail_or_are_stopped_is_refused(answered):
    candidate = structs.replace(answered, unanswered=Measure(40, 0.5, 0.25))
    live = structs.replace(evidence(900, 0.5), unanswered=Measure(900, 0, 0))
    assert judge_trial(candidate, live, "v1") == (
        False,
        "50% of its replies are failed or stopped, and 0% of those of v1.",
    )
