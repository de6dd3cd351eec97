"""Builds the viewer's data for the list of a run's tasks, and for one task's early and late answers."""

from contextlib import suppress
from typing import Literal, get_args

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.config import EvalConfig
from rolltap.sessions.ids import id_in_mix
from rolltap.store.runs import Run
from rolltap.utils.json import Json
from rolltap.viewer import details, summaries
from rolltap.viewer.inventory import ABANDONED, Inventory
from rolltap.viewer.queries import PAGE, Count, Page, choices, paged, where, with_preview

Kind = Literal["always", "mixed", "never", "unscored"]
Sort = Literal["task_id", "solved", "reward", "first", "last", "change"]

_KEY = ["split", "task_id"]


class TaskQuery(msgspec.Struct, forbid_unknown_fields=True):
    # By default, this is the latest run.
    run_id: str | None = None
    split: str | None = None
    set: str | None = None
    kind: Kind | None = None
    # A rollout solves its task with this reward or more. By default, it is the run's --pass-threshold.
    pass_reward: float | None = None
    sort: Sort = "reward"
    order: Literal["ascending", "descending"] = "descending"
    page: Page = 1


class TaskName(msgspec.Struct, forbid_unknown_fields=True):
    run_id: str
    task_id: str
    split: str = "train"
    # These are the steps to compare. By default, they are the task's first and last.
    early: Count | None = None
    late: Count | None = None
    # Page N has the Nth rollout of each step.
    page: Page = 1


class _RunSettings(msgspec.Struct):
    pass_threshold: float = EvalConfig.pass_threshold
    sets: dict[str, float] = {}
    val_sets: dict[str, float] = {}


def tasks(inventory: Inventory, query: TaskQuery) -> Json:
    rollouts = inventory.table.select([*_KEY, "run_id", "step", "reward", "scored", "status", "time"])
    rollouts = rollouts.filter(rollouts["task_id"].is_valid())
    runs = choices(rollouts)["run_id"]
    run_id = query.run_id or next((run for run in runs if not run.endswith(ABANDONED)), None)
    rollouts = where(rollouts, run_id=run_id) if run_id else rollouts.slice(0, 0)
    settings = _settings(inventory, run_id) if run_id and rollouts else _RunSettings()
    threshold = settings.pass_threshold if query.pass_reward is None else query.pass_reward
    every_task = _with_sets(_totals(rollouts, threshold), [*settings.sets, *settings.val_sets])

    table = where(every_task, split=query.split, set=query.set, kind=query.kind)
    on_page, paging = paged(table.num_rows, PAGE, query.page)
    ties = [(name, "ascending") for name in _KEY if name != query.sort]
    order = pc.sort_indices(table, [(query.sort, query.order), *ties])
    shown = table.take(order[on_page]).to_pylist()
    prompts = _prompts(inventory, run_id, [task["task_id"] for task in shown])
    return {
        "store": inventory.state(),
        "choices": {
            "run_id": runs,
            **{name: sorted(every_task[name].unique().drop_null().to_pylist()) for name in ("split", "set")},
        },
        "run_id": run_id,
        "pass_reward": threshold,
        "has_steps": rollouts["step"].null_count < rollouts.num_rows,
        "sets": _counts(every_task),
        "total": table.num_rows,
        **paging,
        "tasks": [task | {"prompt": prompts.get((task["split"], task["task_id"]))} for task in shown],
    }


def task(inventory: Inventory, name: TaskName) -> Json:
    """Return two of a task's rollouts: an early and a late one, or with only one step its worst and best."""
    table = where(inventory.table, run_id=name.run_id, task_id=name.task_id, split=name.split)
    if not table:
        raise details.missing(inventory, f"task {name.task_id!r} in that run")
    # An excluded rollout says nothing of the policy, so it is shown only if the task has no other.
    table = summaries.scored(table) or table
    steps = sorted(table["step"].unique().drop_null().to_pylist())
    by_attempt = [("attempt", "ascending"), ("session_id", "ascending")]
    if len(steps) > 1:
        early = name.early if name.early is not None else steps[0]
        late = name.late if name.late is not None else steps[-1]
        if absent := {early, late}.difference(steps):
            raise details.missing(inventory, f"rollout of that task at step {min(absent)}")
        groups = [where(table, step=step).sort_by(by_attempt) for step in (early, late)]
        pages = max(group.num_rows for group in groups)
    else:
        ranked = table.sort_by([("reward", "ascending"), *by_attempt])
        groups, pages = [ranked, ranked[::-1]][: table.num_rows], 1
    page = min(name.page, pages)
    scored = summaries.scored(table)
    means = scored.group_by("step", use_threads=False).aggregate([("reward", "mean"), ("reward", "count")])
    return {
        "store": inventory.state(),
        "scored": scored.num_rows,
        "mean_reward": pc.mean(scored["reward"]).as_py(),
        "steps": steps,
        "curve": [
            [point["step"], point["reward_mean"], point["reward_count"]]
            for point in means.drop_null().sort_by("step").to_pylist()
        ],
        "page": page,
        "pages": pages,
        "sides": [_side(inventory, group, min(page, group.num_rows) - 1) for group in groups],
    }


def _side(inventory: Inventory, group: pa.Table, position: int) -> Json:
    mean = pc.mean(summaries.scored(group)["reward"]).as_py()
    [summary] = group.slice(position, 1).to_pylist()
    return {"mean_reward": mean, "rollout": details.compared(inventory, summary, mean)}


def _settings(inventory: Inventory, run_id: str) -> _RunSettings:
    if inventory.folder:
        # A run that is starting may be in the middle of writing its settings.
        with suppress(msgspec.DecodeError):
            return msgspec.convert(Run(inventory.folder, run_id.removesuffix(ABANDONED)).config, _RunSettings)
    return _RunSettings()


def _totals(rollouts: pa.Table, threshold: float) -> pa.Table:
    """Return each task's counts and kind, and its mean reward: overall, at its first step and at its last."""
    rewards = pc.if_else(rollouts["scored"], rollouts["reward"], None)
    columns = {name: rollouts[name] for name in (*_KEY, "step")}
    table = pa.table(columns | {"reward": rewards, "solved": pc.greater_equal(rewards, threshold)})
    measures = [("reward", "mean"), ("reward", "sum"), ("reward", "count"), ("solved", "sum")]
    by_step = table.group_by([*_KEY, "step"], use_threads=False).aggregate(measures).sort_by("step")
    # `first` and `last` skip the steps at which nothing was scored.
    measures = [("reward_mean", name) for name in ("first", "last", "count")]
    measures += [(name, "sum") for name in ("reward_sum", "reward_count", "solved_sum")]
    totals = by_step.group_by(_KEY, use_threads=False).aggregate(measures)
    scored = totals["reward_count_sum"]
    solved = totals["solved_sum_sum"].fill_null(0).cast(pa.int64())
    first, last = totals["reward_mean_first"], totals["reward_mean_last"]
    kind = pc.if_else(pc.equal(solved, scored), "always", pc.if_else(pc.equal(solved, 0), "never", "mixed"))
    return pa.table(
        {name: totals[name] for name in _KEY}
        | {
            "kind": pc.if_else(pc.equal(scored, 0), "unscored", kind),
            "scored": scored,
            "solved": solved,
            "reward": pc.divide(totals["reward_sum_sum"], scored),
            "first": first,
            "last": last,
            "change": pc.if_else(pc.greater(totals["reward_mean_count"], 1), pc.subtract(last, first), None),
        }
    )


def _with_sets(table: pa.Table, names: list[str]) -> pa.Table:
    sets = pa.nulls(table.num_rows, pa.string())
    # One set's name may start with another's, so the longest match wins.
    for name in sorted(names, key=len):
        sets = pc.if_else(pc.starts_with(table["task_id"], id_in_mix(name, "")), name, sets)
    return table.append_column("set", sets)


def _counts(table: pa.Table) -> list[Json]:
    """Count the tasks of each kind, for each split and set."""
    lines: dict[tuple[str, str | None], Json] = {}
    counts = table.group_by(["split", "set", "kind"], use_threads=False).aggregate([([], "count_all")])
    for count in counts.sort_by([("split", "ascending"), ("set", "ascending")]).to_pylist():
        blank = {"split": count["split"], "set": count["set"]} | dict.fromkeys(get_args(Kind), 0)
        lines.setdefault((count["split"], count["set"]), blank)[count["kind"]] = count["count_all"]
    return list(lines.values())


def _prompts(inventory: Inventory, run_id: str | None, names: list[str]) -> dict[tuple[str, str], str | None]:
    """Return the start of each task's question, from one of its rollouts that called the model."""
    table = inventory.table.filter(pc.is_in(inventory.table["task_id"], pa.array(names, pa.string())))
    table = where(table, run_id=run_id)
    table = table.filter(pc.greater(table["turns"].fill_null(1), 0))
    firsts = table.group_by(_KEY, use_threads=False).aggregate([("session_id", "min")])["session_id_min"]
    return {
        (summary["split"], summary["task_id"]): with_preview(inventory, summary, []).get("prompt")
        for summary in table.filter(pc.is_in(table["session_id"], firsts)).to_pylist()
    }
