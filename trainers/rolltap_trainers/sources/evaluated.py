"""Finds out from a store's earlier evaluations which of a run's tasks give uniform groups."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import orjson

from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.identity import Identity
from rolltap.rollouts.results import Saved
from rolltap.rollouts.run_log import first_identity, latest_first, logged_rollouts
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
    "--curriculum",
    "--temperature",
    "--max-tokens",
    "--history",
    "--fetch-images",
    "--keep-processes",
}


@dataclass
class Evaluated:
    # Each task has its streak in the latest evaluation that scored it.
    streaks: dict[str, Streak] = field(default_factory=dict)
    # These are the IDs of the evaluations that gave the streaks.
    used: list[str] = field(default_factory=list)
    # This says of each other evaluation, latest first, why it was not used.
    unused: dict[str, str] = field(default_factory=dict)


def read_evaluations(config: TrainConfig[Any], run: Run, tasks: list[Task]) -> Evaluated:
    """Return what the store's evaluations show about these tasks.

    A task is recognised by its fields, since two files may use one ID for different tasks.
    """
    evaluated = Evaluated()
    ours = first_identity(run)
    if ours is None:
        return evaluated
    unseen = defaultdict(list)
    for task in tasks:
        unseen[_content(task.fields)].append(task.id)
    rewarded_by_turn = cache(partial(_sessions_with_turn_rewards, config.driver.server.store))
    for evaluation, theirs in latest_first(run.store):
        if theirs.is_training or not unseen:
            continue
        if reason := _difference(ours, theirs) or _other_sampling(config, evaluation.config):
            evaluated.unused[evaluation.id] = reason
            continue
        outcomes = _outcomes(config, evaluation, rewarded_by_turn())
        if Streak() not in outcomes.values():
            evaluated.unused[evaluation.id] = (
                "no task got unequal rewards in it, so it may have sampled greedily"
            )
            continue
        known = len(evaluated.streaks)
        for (_, name), fields in Saved.of(evaluation).tasks.items():
            if name in outcomes:
                evaluated.streaks |= dict.fromkeys(unseen.pop(_content(fields), ()), outcomes[name])
        if len(evaluated.streaks) > known:
            evaluated.used.append(evaluation.id)
        else:
            which = "the remaining" if known else "the"
            evaluated.unused[evaluation.id] = (
                f"it scored none of {which} training tasks, as their fields are now"
            )
    return evaluated


def _difference(ours: Identity, theirs: Identity) -> str | None:
    changes = [name for name in ours.changes_from(theirs) if name not in _MAY_DIFFER]
    return f"it differs from this run in {', '.join(changes)}" if changes else None


def _other_sampling(config: TrainConfig[Any], settings: Json) -> str | None:
    """Say how an evaluation with these settings did not sample as the run does, if so."""
    if settings.get("attempts", 1) < 2:
        return "it made one attempt at each task, and --attempts must be 2 or more"
    if (temperature := settings.get("temperature")) not in (None, config.sampling.temperature):
        return f"its --temperature is {temperature:g}, and this run's is {config.sampling.temperature:g}"
    if (top_p := settings.get("top_p")) not in (None, 1):
        return f"its --top-p is {top_p:g}, and training's is 1"
    if (limit := settings.get("max_tokens") or config.max_tokens) < config.max_tokens:
        return f"its --max-tokens is {limit}, below this run's {config.max_tokens}"
    return None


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
        is_uniform = all(
            (other.reward, other.rewards) == (group[0].reward, group[0].rewards) for other in group
        )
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
