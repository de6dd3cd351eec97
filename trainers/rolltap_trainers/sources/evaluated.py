"""Finds out from a store's earlier evaluations which of a run's tasks give uniform groups."""

from collections import defaultdict
from typing import Any

import orjson

from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.identity import Identity
from rolltap.rollouts.results import Saved
from rolltap.rollouts.run_log import Line, logged_rollouts
from rolltap.store.catalog import Catalog
from rolltap.store.runs import Run
from rolltap.tasks.task import Task
from rolltap.train_config import TrainConfig
from rolltap.utils.json import Json
from rolltap_trainers.sources.draws import Streak, outcome_of

# These parts of an identity are compared in another way, or leave a task as hard as it was.
_MAY_DIFFER = {
    "the tasks",
    "the sets' weights",
    "--temperature",
    "--max-tokens",
    "--history",
    "--fetch-images",
    "--keep-processes",
}


def evaluated_streaks(
    config: TrainConfig[Any], run: Run, tasks: list[Task]
) -> tuple[dict[str, Streak], list[str]]:
    """Return each task's streak in the latest evaluation that scored it, and those evaluations' IDs.

    A task is recognised by its fields, since two files may use one ID for different tasks.
    """
    evaluations = _alike_evaluations(config, run)
    if not evaluations:
        return {}, []
    unseen = defaultdict(list)
    for task in tasks:
        unseen[_content(task.fields)].append(task.id)
    rewarded_by_turn = _sessions_with_turn_rewards(config.driver.server.store)
    streaks: dict[str, Streak] = {}
    used = []
    for evaluation in evaluations:
        outcomes = _outcomes(config, evaluation, rewarded_by_turn)
        # With no mixed group at all, the agent may have sampled greedily.
        if unseen and Streak() in outcomes.values():
            known = len(streaks)
            for (_, name), fields in Saved.of(evaluation).tasks.items():
                if name in outcomes:
                    streaks |= dict.fromkeys(unseen.pop(_content(fields), ()), outcomes[name])
            used += [evaluation.id] if len(streaks) > known else []
    return streaks, used


def _alike_evaluations(config: TrainConfig[Any], run: Run) -> list[Run]:
    """Return the evaluations of this run's model, agent and scoring that sampled as it does, latest first."""
    ours = _identity_of(run)
    alike = []
    for other in Run.all(run.store):
        theirs = _identity_of(other)
        if not (ours and theirs and theirs.parts) or theirs.is_training:
            continue
        if set(ours.changes_from(theirs)) <= _MAY_DIFFER and _samples_alike(config, other.config):
            alike.append(other)
    return sorted(alike, key=lambda other: -other.log("rollouts", Line).path.stat().st_mtime)


def _identity_of(run: Run) -> Identity | None:
    """Return the identity with which a run began."""
    first = run.log("rollouts", Line).first()
    return first if isinstance(first, Identity) else None


def _samples_alike(config: TrainConfig[Any], settings: Json) -> bool:
    return (
        settings.get("attempts", 1) > 1
        and settings.get("temperature") in (None, config.sampling.temperature)
        and settings.get("top_p") in (None, 1)
        and (settings.get("max_tokens") or config.max_tokens) >= config.max_tokens
    )


def _outcomes(config: TrainConfig[Any], evaluation: Run, rewarded_by_turn: set[str]) -> dict[str, Streak]:
    groups: dict[str, list[RolloutSummary]] = defaultdict(list)
    for rollout in logged_rollouts(evaluation):
        if rollout.is_scored:
            groups[rollout.task_id].append(rollout)

    def may_differ_by_turn(rollout: RolloutSummary) -> bool:
        is_discounted = config.discount < 1 and bool(rollout.reward)
        return (rollout.turns or 0) > 1 and (is_discounted or rollout.session_id in rewarded_by_turn)

    outcomes = {}
    for name, group in groups.items():
        is_uniform = all((one.reward, one.rewards) == (group[0].reward, group[0].rewards) for one in group)
        # Equal totals do not show that the turns' returns are equal too.
        if is_uniform and any(map(may_differ_by_turn, group)):
            continue
        rewards = [rollout.reward or 0.0 for rollout in group]
        if (outcome := outcome_of(rewards, is_uniform, config.group_size)) is not None:
            outcomes[name] = outcome
    return outcomes


def _sessions_with_turn_rewards(store: str) -> set[str]:
    catalog = Catalog(store)
    return {
        receipt.summary.session_id
        for _, _, receipts in catalog.walk(catalog.shards(), lambda shard: catalog.peek(shard).receipts())
        for receipt in receipts
        if any(receipt.summary.turn_rewards.values())
    }


def _content(fields: Json) -> bytes:
    return orjson.dumps(fields, option=orjson.OPT_SORT_KEYS)
