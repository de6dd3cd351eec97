"""Computes each turn's return from the rewards, and its advantage from the returns of its group."""

from collections import defaultdict, deque
from dataclasses import replace
from statistics import mean

import numpy as np

from rolltap.sessions.records import MAIN_LABEL
from rolltap.sessions.rewards import RewardedTurn, turn_returns
from rolltap_trainers.estimators import Estimator, Floats, estimate, exact_mean
from rolltap_trainers.groups import Group, Rollout, Sample
from rolltap_trainers.rows import Row

# This maps a turn's number to its value. The key None stands for a rollout with no turn to train.
ByTurn = dict[int | None, float]

_WINDOW = 256


class RunningBaseline:
    """A running baseline holds the latest rollouts that had no group, to compare the next ones with."""

    def __init__(self) -> None:
        self._latest: dict[object, deque[Floats]] = defaultdict(lambda: deque(maxlen=_WINDOW))

    def add(self, key: object, returns: list[Floats]) -> list[Floats]:
        """Remember these rollouts' returns, and return those of the earlier ones."""
        earlier = list(self._latest[key])
        self._latest[key].extend(returns)
        return earlier


def returns_of(rollout: Rollout, discount: float, penalties: dict[str, float]) -> dict[str, ByTurn]:
    """Return the returns of a rollout's trained turns, by label. `penalties` are taken off the outcome."""
    rows = [row for row in rollout.rows if not row.skip_reason]
    turns = []
    for row in rows:
        outcome = None if row.outcome_reward is None else row.outcome_reward - penalties.get(row.label, 0)
        turns += [
            RewardedTurn(turn.number, turn.parent, row.label, turn.reward, turn.rating, outcome)
            for turn in row.trained_turns()
        ]
    by_label = turn_returns(turns, discount)
    returns: dict[str, ByTurn] = {}
    for row in rows:
        if row.label not in returns:
            returns[row.label] = dict(by_label.get(row.label, {}).items()) or {
                None: row.outcome_reward or 0.0
            }
    # A rollout with no row to train still has its reward in the baseline.
    return returns or {MAIN_LABEL: {None: rollout.reward or 0.0}}


def with_advantages(
    batch: list[Group],
    estimator: Estimator,
    *,
    discount: float,
    by_label: bool,
    baseline: RunningBaseline | None,
) -> list[Row]:
    """Return the rows of one batch that are not skipped, each with the advantages of its turns."""
    returns = {name: value for group in batch for name, value in _group_returns(group, discount).items()}
    rows = []
    for label in dict.fromkeys(label for by_labels in returns.values() for label in by_labels):
        groups, compared = [], []
        for group in batch:
            if members := _comparable(group, returns, label, by_label):
                current = [np.array(list(by_turn.values())) for _, by_turn in members]
                earlier = baseline.add((group.batch, label), current) if baseline and group.is_pool else []
                groups.append(members)
                compared.append(current + earlier)
        for members, values, advantages in zip(groups, compared, estimate(compared, estimator), strict=True):
            # Without a baseline, equal rewards still carry a signal.
            is_uniform = not np.ptp(np.concatenate(values)) and np.allclose(np.concatenate(advantages), 0)
            for (rollout, by_turn), turns in zip(members, advantages, strict=False):
                rows += [
                    _with_turn_advantages(row, dict(zip(by_turn, turns.tolist(), strict=True)), is_uniform)
                    for row in rollout.rows
                    if row.label == label and not row.skip_reason
                ]
    return rows


def _group_returns(group: Group, discount: float) -> dict[Sample, dict[str, ByTurn]]:
    """Return each rollout's returns.

    A failure's reward is the group's lowest total. After a turn that earned something, a wrong answer's
    return is lower than its total, so a failure's outcome is lowered by as much.
    """
    failures = [rollout for rollout in group.rollouts if rollout.status == "failed" and not group.is_pool]
    returns = {rollout.sample: returns_of(rollout, discount, {}) for rollout in group.rollouts}
    lowest_totals: dict[str, float] = defaultdict(float)
    lowest_returns: dict[str, float] = defaultdict(float)
    for rollout in group.rollouts if failures else ():
        for label, by_turn in returns[rollout.sample].items() if rollout.status != "failed" else ():
            lowest_totals[label] = min(lowest_totals[label], _total(rollout, label))
            lowest_returns[label] = min(lowest_returns[label], *by_turn.values())
    penalties = {label: max(total - lowest_returns[label], 0) for label, total in lowest_totals.items()}
    return returns | {rollout.sample: returns_of(rollout, discount, penalties) for rollout in failures}


def _total(rollout: Rollout, label: str) -> float:
    """Return a label's outcome reward, plus the rewards of its turns."""
    rows = [row for row in rollout.rows if row.label == label and not row.skip_reason]
    if not rows:
        return rollout.reward or 0.0
    turn_rewards = [turn.reward or 0 for row in rows for turn in row.trained_turns()]
    return (rows[0].outcome_reward or 0) + sum(turn_rewards)


def _comparable(
    group: Group, returns: dict[Sample, dict[str, ByTurn]], label: str, by_label: bool
) -> list[tuple[Rollout, ByTurn]]:
    """Return the rollouts of a group that make a label's baseline, each with its returns under that label.

    With `by_label`, only the rollouts that have the label count. Otherwise a rollout without it counts with
    its main return, plus the mean amount by which the label's return exceeds the main one in the other
    rollouts. The baseline thus moves smoothly as the labels' rewards come apart.
    """
    members = [(rollout, returns[rollout.sample]) for rollout in group.rollouts]
    if by_label:
        return [(rollout, labels[label]) for rollout, labels in members if label in labels]
    distances = [_mean(labels[label]) - _main_return(labels) for _, labels in members if label in labels]
    shift = mean(distances) if distances else 0.0
    return [
        (rollout, labels.get(label) or {None: _main_return(labels) + shift}) for rollout, labels in members
    ]


def _mean(returns: ByTurn) -> float:
    return exact_mean(np.array(list(returns.values())))


def _main_return(returns: dict[str, ByTurn]) -> float:
    """Return the mean return of the main label, or of the first label by name if there is no main one."""
    return _mean(returns.get(MAIN_LABEL) or returns[min(returns)])


def _with_turn_advantages(row: Row, advantages: ByTurn, is_uniform: bool) -> Row:
    """Give each token its turn's advantage. A turn that has none stays as context, and is not trained."""
    values = np.zeros(len(row.token_ids), np.float32)
    unscored = np.ones(len(row.token_ids), bool)
    for turn in row.turns:
        if turn.number in advantages:
            values[turn.tokens] = advantages[turn.number]
            unscored[turn.tokens] = False
    if row.trained_tokens and not row.loss_mask[~unscored].any():
        return replace(row, skip_reason="unscored")
    row = replace(row.without(unscored), advantage=_mean(advantages), is_uniform=is_uniform)
    return row if len(set(advantages.values())) == 1 else replace(row, advantages=values)
