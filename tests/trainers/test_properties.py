"""Rules that hold for every estimator and loss, on seeded batches that mix labels, forks, turn rewards,
missing rewards, rollouts with no group and a teacher."""

import asyncio
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

import numpy as np
import pytest
import torch

from rolltap.checks.logprobs import Scorer
from rolltap.config import NO_ESTIMATOR
from rolltap.sessions.rewards import total
from rolltap.train_config import CUSTOM_LOSS, Local
from rolltap_trainers.estimators import ESTIMATORS
from rolltap_trainers.groups import rollouts_of
from rolltap_trainers.local import loss
from rolltap_trainers.local.logprobs import MicroBatch
from rolltap_trainers.returns import RunningBaseline
from rolltap_trainers.selection import Objective, Selection, weigh
from rolltap_trainers.sources.base import Batch
from rolltap_trainers.teacher import Teacher
from tests.support.tables import row, table

# A group of equal rewards is divided by 1e-6, so this can move an advantage by some millionths.
TINY = 1e-12
# Each sampled token has an ID of its own, which indexes these.
RECORDED, TEACHER = -np.random.default_rng(0).uniform(1, 3, (2, 1000)).astype(np.float32)
# The trainer's logprobs less the recorded ones, before and during a step. Some ratios get clipped.
OLD_DRIFT, DRIFT = np.random.default_rng(1).normal(0, 0.2, (2, 1000)).astype(np.float32)


@pytest.fixture(params=[range(6), pytest.param(range(6, 24), marks=pytest.mark.real)], ids=["few", "more"])
def seeds(request):
    return request.param


def above_the_worst(groups):
    return [rewards - rewards.min() for rewards in groups]


every_estimator = pytest.mark.parametrize("estimator", [*ESTIMATORS, f"{__name__}:above_the_worst"])


@dataclass(frozen=True)
class Turn:
    number: int
    parent: int | None
    label: str
    tokens: list[int]
    reward: float | None


@dataclass(frozen=True)
class Session:
    name: str
    group: str | None
    turns: list[Turn]
    # The outcome's reward for each label.
    outcomes: dict[str, float | None]

    def lineage(self, turn):
        return [turn] if turn.parent is None else [*self.lineage(self.turns[turn.parent]), turn]


def random_sessions(seed):
    rng = random.Random(seed)
    token_ids = iter(range(1, 1000))
    sessions = []
    for group in ("g", "h", None):
        # Plain groups, and groups of equal rewards, are where a special case would begin.
        rewards = rng.choice([[1.0], [0.0, 1.0], [-2.0, 0.0, 0.1, 0.7, 5.0]])
        turn_reward_share, label_reward_share = rng.choice([0, 0.4]), rng.choice([0, 0.5])
        for attempt in range(rng.randint(2, 4)):
            turns = []
            for number in range(rng.choice([0, 1, 2, 4, 7])):
                parent = rng.choice([None, rng.randrange(number), *[number - 1] * 2]) if number else None
                label = rng.choice(["main"] * 4 + ["critic", "critic", "side"])
                tokens = [next(token_ids) for _ in range(rng.randint(1, 3))]
                has_reward = label != "side" and rng.random() < turn_reward_share
                turns.append(Turn(number, parent, label, tokens, rng.uniform(-1, 1) if has_reward else None))
            outcome = None if rng.random() < turn_reward_share else rng.choice(rewards)
            outcomes = dict.fromkeys(["main", "critic", "side"], outcome)
            if rng.random() < label_reward_share:
                outcomes["critic"] = rng.choice(rewards) + 3
            sessions.append(Session(f"{group}-{attempt}", group, turns, outcomes))
    return sessions


def nudged(session, rng):
    """Move every reward a little, and give a tiny one to some turns that an outcome already scores."""

    def nudge(reward):
        return None if reward is None else reward + rng.uniform(-TINY, TINY)

    turns = []
    for turn in session.turns:
        gets_reward = turn.reward is None and session.outcomes[turn.label] is not None and rng.random() < 0.5
        turns.append(replace(turn, reward=TINY if gets_reward else nudge(turn.reward)))
    outcomes = {label: nudge(reward) for label, reward in session.outcomes.items()}
    return replace(session, turns=turns, outcomes=outcomes)


def stored_row(session, turns, trained):
    ids, mask, spans = [], [], []
    for turn in turns:
        spans.append({"start": len(ids) + 1, "end": len(ids) + 1 + len(turn.tokens), "finish_reason": "stop"})
        ids += [0, *turn.tokens]
        mask += [0] + [int(turn in trained)] * len(turn.tokens)
    label = turns[-1].label if turns else "main"
    return row(
        session.name,
        total(session.outcomes[label], [turn.reward for turn in turns]),
        group=session.group,
        label=label,
        token_ids=ids,
        loss_mask=mask,
        logprobs=(RECORDED[ids] * mask).tolist(),
        turns=spans,
        versions=[],
        replies=[{"number": turn.number, "parent": turn.parent, "reward": turn.reward} for turn in turns],
        outcome_reward=session.outcomes[label],
    )


def branch_rows(session):
    """Return a row for each branch, as the gateway does. A shared turn is trained in the first."""
    rows, untrained = [], list(session.turns)
    for end in session.turns:
        if not any((turn.parent, turn.label) == (end.number, end.label) for turn in session.turns):
            turns = session.lineage(end)
            trained = [turn for turn in turns if turn.label == end.label and turn in untrained]
            untrained = [turn for turn in untrained if turn not in trained]
            rows.append(stored_row(session, turns, trained))
    return rows or [stored_row(session, [], [])]


def turn_rows(session):
    """Return a row for each turn, as a template that rewrites its history brings about."""
    return [stored_row(session, [turn], [turn]) for turn in session.turns] or branch_rows(session)


@cache
def rollouts(seed, variant):
    rng = random.Random(seed)
    sessions = random_sessions(seed)
    if variant == "nudged":
        sessions = [nudged(session, rng) for session in sessions]
    rows_of = turn_rows if variant == "split" else branch_rows
    rows = [stored for session in sessions for stored in rows_of(session)]
    if variant == "split":
        rng.shuffle(rows)
    return rollouts_of(table(*rows))


def settings(estimator, seed):
    """Return the objective, and whether there is a teacher and a running baseline."""
    rng = random.Random(-seed)
    has_teacher = estimator == NO_ESTIMATOR or rng.random() < 0.3
    objective = Objective(
        estimator,
        by_label=rng.random() < 0.3,
        keep_uniform=has_teacher or rng.random() < 0.3,
        discount=rng.choice([1, 1, 0.9, 0]),
    )
    return objective, has_teacher, rng.random() < 0.5


@cache
def trained_rows(estimator, seed, variant="whole"):
    objective, has_teacher, has_baseline = settings(estimator, seed)
    baseline = RunningBaseline() if has_baseline else None
    if baseline:
        weigh(rollouts(seed + 1, "whole"), objective, baseline=baseline)
    rows = Selection.of(weigh(rollouts(seed, variant), objective, baseline=baseline)).rows
    if not has_teacher:
        return rows
    teacher = Teacher(Scorer(lambda ids, positions, _: TEACHER[ids[positions]], False), 0.5, 4)
    return asyncio.run(teacher.teach(Batch(rows))).rows


def by_token(rows, values):
    """Spread one value for each trained token over the token IDs. A token that is not trained gets 0."""
    spread = np.zeros(len(RECORDED))
    spread[np.concatenate([row.token_ids[row.loss_mask == 1] for row in rows])] = values
    return spread


def advantages(rows):
    return by_token(rows, np.concatenate([row.token_advantages()[row.loss_mask == 1] for row in rows]))


def weights(rows):
    return by_token(rows, np.repeat([row.weight for row in rows], [row.trained_tokens for row in rows]))


def pushes(rows, loss_name, *, on_policy):
    """Return minus the gradient of the weighted loss for each token's logprob."""
    batch = MicroBatch.of(rows, torch.device("cpu"))
    ids = batch.ids[batch.loss_mask].numpy()
    old, current = (
        torch.tensor(RECORDED[ids] + (0 if on_policy else drift[ids])) for drift in (OLD_DRIFT, DRIFT)
    )
    current.requires_grad_()
    tokens = loss.Tokens(
        current, old, batch.inference_logprobs, batch.advantages, batch.row_index, (0.8, 1.2)
    )
    (loss.resolve(loss_name)(tokens) * batch.weights).sum().backward()
    return by_token(rows, -current.grad.numpy())


def assert_close(actual, expected, tolerance, *case):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=tolerance, err_msg=f"in the case {case}")


def test_these_tests_cover_every_loss_that_can_be_chosen():
    assert {*loss.LOSSES, CUSTOM_LOSS} == set(Local.LOSSES)


@every_estimator
def test_a_tiny_change_of_reward_makes_a_tiny_change_of_advantage(estimator, seeds):
    for seed in seeds:
        before, after = trained_rows(estimator, seed), trained_rows(estimator, seed, "nudged")
        assert_close(advantages(after), advantages(before), 1e-4, seed)
        # Otherwise a group that is no longer uniform joins the mean over rollouts, which changes the weights.
        if settings(estimator, seed)[0].keep_uniform:
            for name in loss.LOSSES:
                expected = pushes(before, name, on_policy=False)
                assert_close(pushes(after, name, on_policy=False), expected, 1e-5, seed, name)


@every_estimator
def test_splitting_rollouts_into_more_rows_changes_nothing(estimator, seeds):
    for seed in seeds:
        whole, split = trained_rows(estimator, seed), trained_rows(estimator, seed, "split")
        assert_close(advantages(split), advantages(whole), 1e-6, seed)
        assert_close(weights(split), weights(whole), 0, seed)
        for name in loss.LOSSES:
            # GSPO's ratio is a row's, so it is unchanged only while every ratio is 1.
            on_policy = name == "gspo"
            expected = pushes(whole, name, on_policy=on_policy)
            assert_close(pushes(split, name, on_policy=on_policy), expected, 1e-7, seed, name)


@every_estimator
def test_each_token_is_pushed_in_the_direction_of_its_own_advantage(estimator, seeds):
    for seed in seeds:
        rows = trained_rows(estimator, seed)
        for name in loss.LOSSES:
            # SFT imitates, as if every advantage were 1.
            expected = weights(rows) * (1 if name == "sft" else advantages(rows))
            assert_close(pushes(rows, name, on_policy=True), expected, 1e-9, seed, name)
            directions = np.sign(pushes(rows, name, on_policy=False))
            is_clipped = (directions == 0) & (name in ("ppo", "gspo", "tis", "dppo"))
            assert (is_clipped | (directions == np.sign(expected))).all(), (seed, name)


@every_estimator
def test_a_teacher_adds_its_term_to_each_tokens_advantage(estimator, seeds):
    for seed in seeds:
        objective, has_teacher, has_baseline = settings(estimator, seed)
        if has_teacher and not has_baseline:
            untaught = Selection.of(weigh(rollouts(seed, "whole"), objective)).rows
            assert advantages(untaught).any() == (estimator != NO_ESTIMATOR)
            expected = advantages(untaught) + 0.5 * (TEACHER - RECORDED) * (weights(untaught) > 0)
            assert_close(advantages(trained_rows(estimator, seed)), expected, 1e-6, seed)


def expected_return(session, turn, discount):
    """Follow the manual's definition of a return, by recursion."""
    children = [child for child in session.turns if (child.parent, child.label) == (turn.number, turn.label)]
    returns = [
        value for child in children if (value := expected_return(session, child, discount)) is not None
    ]
    future = discount * fmean(returns) if returns else None
    return total(future if children else session.outcomes[turn.label], [turn.reward])


def test_a_turn_is_compared_with_the_mean_of_its_groups_rollouts_which_each_count_once(seeds):
    for seed in seeds:
        sessions = [session for session in random_sessions(seed) if session.group]
        returns = defaultdict(dict)
        for session in sessions:
            for turn in session.turns:
                if turn.label != "side" and (value := expected_return(session, turn, 0.9)) is not None:
                    returns[session.group, turn.label].setdefault(session.name, []).append((turn, value))
        # A rollout with no turn to train would count too, with its outcome.
        names = {name for group in returns.values() for name in group}
        expected = np.zeros(len(RECORDED))
        for group in returns.values():
            baseline = fmean(fmean(value for _, value in rollout) for rollout in group.values())
            for turn, value in (pair for rollout in group.values() for pair in rollout):
                expected[turn.tokens] = value - baseline
        compared = [rollout for rollout in rollouts(seed, "whole") if rollout.session_id in names]
        objective = Objective("grpo-no-std", by_label=True, discount=0.9, keep_uniform=True)
        rows = Selection.of(weigh(compared, objective)).rows
        assert_close(advantages(rows), expected, 1e-6, seed)
