"""Rollouts needed to reach one held-out reward, with even draws and with --curriculum.

The draws and the advantages are the trainer's own code. The policy is simulated: it is a softmax over a
linear map, and no language model. A task is a chain of multiple-choice questions, each a vector, and is
solved if every answer is right. All tasks share the map, so what one teaches carries over to held-out ones.
"""

import json
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import typer

from rolltap.tasks.task import Task
from rolltap_trainers.estimators import ESTIMATORS, Floats, estimate
from rolltap_trainers.sources.draws import Draws, Pick, Streak, outcome_of, with_passed_over

FEATURES = 24
CHOICES = 4
HELD_OUT = 400
GROUPS = 8
LEARNING_RATE = 0.02
MEASURE_EVERY = 4
# The target is this share of the way from the first held-out reward to the last one of even draws.
TARGET = 0.7


@dataclass(frozen=True)
class Regime:
    tasks: int = 200
    # Each task's number of questions is drawn from these.
    lengths: tuple[int, ...] = (1, 1, 2, 4, 8, 12)
    # The first weights are the right ones times `skill`, plus noise times `confusion`.
    skill: float = 0.6
    confusion: float = 0.5
    group_size: int = 8
    refill: int = 0
    staleness: int = 0
    # An evaluation with this many attempts comes first.
    eval_attempts: int = 0
    partial_credit: bool = False
    # The longest tasks need features that no other task has, and about which the policy knows nothing.
    separate_skill: bool = False


MIXED = Regime()
# A confident policy gives the same answer nearly every time, right or wrong.
CONFIDENT = replace(MIXED, skill=2, confusion=1.5)
REGIMES = {
    "confident": CONFIDENT,
    "confident, after an eval": replace(CONFIDENT, eval_attempts=8),
    "mixed difficulty": MIXED,
    "mixed, after an eval": replace(MIXED, eval_attempts=8),
    "mostly solved": replace(MIXED, lengths=(1, 1, 1, 2), skill=1.5, confusion=0.6),
    "mostly out of reach": replace(MIXED, lengths=(2, 8, 12, 12), skill=0.4),
    "--refill 2": replace(MIXED, refill=2),
    "--max-staleness 2": replace(MIXED, staleness=2),
    "--group-size 2": replace(MIXED, group_size=2),
    "32 tasks": replace(MIXED, tasks=32),
    "one pass": replace(MIXED, tasks=2000),
    "partial credit": replace(MIXED, lengths=(8, 12), partial_credit=True),
    "hard tasks need their own skill": replace(MIXED, lengths=(1, 4), separate_skill=True),
}


class Questions(NamedTuple):
    # The shapes are (tasks, questions, features) and (tasks, questions). Short tasks are padded.
    features: Floats
    answers: Any
    asked: Any


class Policy:
    """Learns by Adam from the policy gradient, in which each trained rollout weighs the same."""

    def __init__(self, regime: Regime, seed: int) -> None:
        self._regime = regime
        world = np.random.default_rng([seed, 1])
        self._random = np.random.default_rng([seed, 2])
        truth = world.normal(size=(FEATURES, CHOICES))
        self.weights = regime.skill * truth + regime.confusion * world.normal(size=truth.shape)
        if regime.separate_skill:
            self.weights[FEATURES // 2 :] = 0
        self.held_out = self._questions(HELD_OUT, truth, world)
        self.train = self._questions(regime.tasks, truth, world)
        self._moments = np.zeros((2, *truth.shape))
        self._updates = 0

    def expected_reward(self, questions: Questions) -> float:
        chances = _softmax(questions.features @ self.weights)
        right = np.take_along_axis(chances, questions.answers[..., None], -1)[..., 0]
        return float(self._rewards(right, questions.asked).mean())

    def sample(self, tasks: Any, size: int, weights: Floats) -> tuple[Floats, Floats]:
        """Return each rollout's reward, and the gradient of its mean logprob."""
        features, answers, asked = (values[tasks] for values in self.train)
        chances = _softmax(features @ weights)[:, None]
        numbers = self._random.random((len(tasks), size, answers.shape[1], 1))
        chosen = (numbers > chances.cumsum(-1)[..., :-1]).sum(-1)
        slopes = (np.eye(CHOICES)[chosen] - chances) * (asked / asked.sum(-1, keepdims=True))[
            :, None, :, None
        ]
        gradients = features.transpose(0, 2, 1)[:, None] @ slopes
        return self._rewards(chosen == answers[:, None], asked[:, None]), gradients

    def learn(self, rewards: Floats, gradients: Floats) -> None:
        advantages = np.array(estimate([list(group[:, None]) for group in rewards], ESTIMATORS["grpo"]))
        gradient = (advantages[..., None] * gradients).mean((0, 1))
        self._updates += 1
        decays = np.array([0.9, 0.999])[:, None, None]
        self._moments = decays * self._moments + (1 - decays) * np.array([gradient, gradient**2])
        mean, square = self._moments / (1 - decays**self._updates)
        self.weights = self.weights + LEARNING_RATE * mean / (np.sqrt(square) + 1e-8)

    def _rewards(self, right: Any, asked: Any) -> Any:
        if self._regime.partial_credit:
            return (right * asked).sum(-1) / asked.sum(-1)
        return np.where(asked, right, 1.0).prod(-1)

    def _questions(self, count: int, truth: Floats, world: np.random.Generator) -> Questions:
        longest = max(self._regime.lengths)
        lengths = world.choice(self._regime.lengths, count)
        features = world.normal(size=(count, longest, FEATURES))
        if self._regime.separate_skill:
            features *= (lengths == longest)[:, None, None] == (np.arange(FEATURES) >= FEATURES // 2)
        return Questions(features, (features @ truth).argmax(-1), np.arange(longest) < lengths[:, None])


class Curve(NamedTuple):
    rollouts: list[int]
    held_out: list[float]
    uniform_share: float
    # How far the drawn tasks' mean, and the printed reward, were from the true mean of all training tasks.
    drawn_bias: float
    printed_bias: float


def run(regime: Regime, seed: int, budget: int, curriculum: bool) -> Curve:
    policy = Policy(regime, seed)
    tasks = [Task(str(number), {}, "") for number in range(regime.tasks)]
    start: dict[str, Streak] = {}
    if curriculum and regime.eval_attempts:
        rewards = policy.sample(np.arange(regime.tasks), regime.eval_attempts, policy.weights)[0]
        start = _outcomes([task.id for task in tasks], rewards, regime.group_size)
    draws = Draws(tasks, GROUPS, seed, refill=regime.refill, lag=regime.staleness, start=start)
    spent, held_out = [0], [policy.expected_reward(policy.held_out)]
    versions: list[np.ndarray] = []
    uniform, biases = [], []
    rollouts = 0
    while rollouts < budget:
        step = len(versions)
        versions.append(policy.weights)
        draw = draws.of_step(step)
        picks = draw.picks
        taken: list[Pick] = []
        rounds = []
        for _ in range(1 + regime.refill):
            positions = [int(pick.task.id) for pick in picks]
            rounds.append(
                policy.sample(positions, regime.group_size, versions[max(step - regime.staleness, 0)])
            )
            taken += picks
            rewards, gradients = map(np.concatenate, zip(*rounds, strict=True))
            names, is_mixed = [pick.task.id for pick in taken], np.ptp(rewards, axis=1) > 0
            if not (picks := draw.replacements(taken, {names[index] for index in np.flatnonzero(is_mixed)})):
                break
        draws.record(step, _outcomes(names, rewards, regime.group_size) if curriculum else {})
        rollouts += rewards.size
        uniform += list(~is_mixed)
        if step % (4 * MEASURE_EVERY) == 0:
            printed = fmean(with_passed_over(taken, dict(zip(names, rewards.mean(1), strict=True))).values())
            biases.append(np.array([rewards.mean(), printed]) - policy.expected_reward(policy.train))
        if is_mixed.any():
            policy.learn(rewards[is_mixed], gradients[is_mixed])
        if step % MEASURE_EVERY == 0 or rollouts >= budget:
            spent.append(rollouts)
            held_out.append(policy.expected_reward(policy.held_out))
    drawn_bias, printed_bias = np.mean(biases, 0)
    return Curve(spent, held_out, float(np.mean(uniform)), drawn_bias, printed_bias)


def compare(regime: Regime, seeds: range, budget: int) -> dict[str, object]:
    """Run both ways on each seed. A run that misses its seed's target counts as the whole budget."""
    pairs = [[run(regime, seed, budget, curriculum) for curriculum in (False, True)] for seed in seeds]
    needed = np.array(
        [
            [
                _needed(curve, pair[0].held_out[0] * (1 - TARGET) + pair[0].held_out[-1] * TARGET)
                for curve in pair
            ]
            for pair in pairs
        ]
    )
    ends = np.array([[np.interp(budget, curve.rollouts, curve.held_out) for curve in pair] for pair in pairs])
    ratios = np.log(needed[:, 1] / needed[:, 0])

    def means(name: str) -> list[float]:
        return [round(fmean(getattr(curve, name) for curve in way), 3) for way in zip(*pairs, strict=True)]

    return {
        "rollouts_to_target": needed.mean(0).round().tolist(),
        "ratio": np.exp(_with_interval(ratios)).round(2).tolist(),
        "missed": (needed >= budget).sum(0).tolist(),
        "first_reward": round(fmean(pair[0].held_out[0] for pair in pairs), 3),
        "last_reward": ends.mean(0).round(3).tolist(),
        "last_reward_gain": _with_interval(ends[:, 1] - ends[:, 0]).round(3).tolist(),
        "eval_rollouts": regime.tasks * regime.eval_attempts,
        **{name: means(name) for name in ("uniform_share", "drawn_bias", "printed_bias")},
    }


def _softmax(logits: Floats) -> Floats:
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(odds / odds.sum(-1, keepdims=True))


def _outcomes(names: list[str], rewards: Floats, group_size: int) -> dict[str, Streak]:
    groups = zip(names, rewards.tolist(), strict=True)
    return {
        name: outcome
        for name, group in groups
        if (outcome := outcome_of(group, len(set(group)) == 1, group_size))
    }


def _needed(curve: Curve, target: float) -> int:
    reached = (
        count
        for count, reward in zip(curve.rollouts[1:], curve.held_out[1:], strict=True)
        if reward >= target
    )
    return next(reached, curve.rollouts[-1])


def _with_interval(values: Floats) -> Floats:
    """Return the mean over seeds, and the ends of its 95% bootstrap interval."""
    means = np.random.default_rng(0).choice(values, (2000, len(values))).mean(1)
    return np.array([values.mean(), *np.quantile(means, [0.025, 0.975])])


def main(seeds: int = 16, first_seed: int = 0, rollouts: int = 16_000, only: str = "") -> None:
    """Print a line for each regime. Pairs are [even, curriculum], and triples are [mean, low, high]."""
    for name, regime in REGIMES.items():
        if only in name:
            figures = compare(regime, range(first_seed, first_seed + seeds), rollouts)
            print(json.dumps({"regime": name} | figures), flush=True)


if __name__ == "__main__":
    typer.run(main)
