"""Two runs side by side: the mean of each task's difference, and its interval."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import pyarrow.compute as pc
from msgspec import Struct

from rolltap.errors import SetupError
from rolltap.rollouts.report import bootstrap_interval
from rolltap.rollouts.results import Saved
from rolltap.rollouts.run_log import logged_rollouts
from rolltap.utils.json import Json
from rolltap.viewer import summaries
from rolltap.viewer.inventory import Inventory


class RunRewards(NamedTuple):
    # Each task's mean reward.
    means: dict[str, float]
    # Each task's fields, where the run saved them.
    tasks: dict[str, Json]


class Change(Struct):
    task_id: str
    a: float
    b: float


class Comparison(Struct):
    tasks: int
    mean_a: float
    mean_b: float
    # B less A.
    difference: float
    interval_95: tuple[float, float] | None
    # The largest fall first.
    changed: list[Change]
    only_in_a: int
    only_in_b: int


def run_rewards(store: str, journal: str | None, run_id: str) -> RunRewards:
    """With the latest rewards. A training run stands for its last validation."""
    folder = Path(journal or store, "runs", quote(run_id, safe=""))
    inventory = Inventory(store, None)
    inventory.refresh()
    while inventory.unread:
        inventory.refresh()
    table = inventory.table.filter(pc.field("run_id") == run_id)
    if validations := table.filter(pc.field("split") == "validation"):
        last = pc.max(validations["step"]).as_py()
        table = validations if last is None else validations.filter(pc.field("step") == last)
    elif table["step"].null_count < table.num_rows:
        raise SetupError(
            f"{run_id} is a training run with no validation. Evaluate its model, and compare that."
        )
    rewards = [(one["task_id"], one["reward"]) for one in summaries.scored(table).to_pylist()]
    if not table:
        # With --gateway, the rows are in that gateway's store.
        rewards = [(one.task_id, one.reward) for one in logged_rollouts(folder) if one.counts]
    by_task = defaultdict(list)
    for task_id, reward in rewards:
        if task_id is not None:
            by_task[task_id].append(reward)
    if not by_task:
        runs = {
            *inventory.table["run_id"].drop_null().to_pylist(),
            *(one.name for one in folder.parent.glob("*")),
        }
        raise SetupError(
            f"{store} has no scored tasks of a run {run_id!r}. "
            f"Its runs are: {', '.join(sorted(runs)) or 'none'}."
        )
    splits = set(table["split"].to_pylist())
    tasks = {
        name: fields
        for (split, name), fields in Saved.of(folder).tasks.items()
        if split in splits or not splits
    }
    return RunRewards({name: fmean(values) for name, values in by_task.items()}, tasks)


def compare_runs(a: RunRewards, b: RunRewards) -> Comparison:
    shared = sorted(a.means.keys() & b.means.keys())
    if not shared:
        raise SetupError("The runs have no scored task in common. Evaluate both on the same tasks.")
    for name in shared:
        if name in a.tasks and name in b.tasks and a.tasks[name] != b.tasks[name]:
            raise SetupError(
                f"The task {name!r} is not the same in both runs. Evaluate both on the same tasks."
            )
    pairs = [Change(name, a.means[name], b.means[name]) for name in shared]
    differences = np.array([pair.b - pair.a for pair in pairs])
    return Comparison(
        tasks=len(shared),
        mean_a=fmean(pair.a for pair in pairs),
        mean_b=fmean(pair.b for pair in pairs),
        difference=float(differences.mean()),
        interval_95=bootstrap_interval(differences) if len(shared) > 1 else None,
        changed=sorted((pair for pair in pairs if pair.a != pair.b), key=lambda pair: pair.b - pair.a),
        only_in_a=len(a.means) - len(shared),
        only_in_b=len(b.means) - len(shared),
    )
