"""Computes the figures and charts of the viewer's first page."""

import math
from collections import Counter
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.store.runs import Run
from rolltap.utils.json import Json
from rolltap.viewer import summaries
from rolltap.viewer.inventory import ABANDONED, Inventory
from rolltap.viewer.queries import choices, where

Axis = Literal["step", "version", "time"]

# With more runs than this, the curves are those of the latest.
_RUNS = 4
_BINS = 20
_TIME_SLICES = 40
_CAUSES = 12
_MAX_ROWS = 8
# Metrics with these prefixes are means. The others that have a prefix are counts.
_MEANS = ("agent/", "reward/", "val_reward/")


class Scope(msgspec.Struct, forbid_unknown_fields=True):
    run_id: str | None = None
    split: str | None = None
    axis: Axis | None = None


def overview(inventory: Inventory, scope: Scope) -> Json:
    table = where(inventory.table, run_id=scope.run_id, split=scope.split)
    scored = summaries.scored(table)
    rated = summaries.rated(table)
    groups = summaries.groups(table)
    finished = table.filter(pc.not_equal(table["status"], "open"))
    runs = [run for run in choices(table)["run_id"] if run == scope.run_id or not run.endswith(ABANDONED)]
    # A run's place in this list decides its colour, so the order must not change as rollouts finish.
    shown = sorted(runs[:_RUNS])
    # With only failures, nothing shows how low rewards go, and 0 might beat every honest attempt.
    is_unknown = pc.all(pc.and_(pc.equal(scored["status"], "failed"), pc.equal(scored["reward"], 0))).as_py()
    earned = scored.slice(0, 0) if is_unknown else scored
    return {
        "store": inventory.state(),
        "choices": choices(inventory.table),
        "sessions": table.num_rows,
        "open": table.num_rows - finished.num_rows,
        "scored": scored.num_rows,
        "mean_reward": pc.mean(earned["reward"]).as_py(),
        "mean_by_task": pc.mean(summaries.by_task(earned, "step")["reward"]).as_py(),
        "rated": rated.num_rows,
        "rated_replies": pc.sum(rated["ratings"]).as_py() or 0,
        "mean_rating": pc.mean(rated["rating"]).as_py(),
        "groups": groups.num_rows,
        "uniform_groups": pc.sum(groups["uniform"]).as_py() or 0,
        "mean_rows": pc.mean(finished["rows"]).as_py(),
        "sampled_tokens": pc.sum(table["sampled_tokens"]).as_py() or 0,
        "runs": shown,
        "runs_left_out": max(0, len(runs) - _RUNS),
        **_curves(scored, shown, scope.axis),
        "distribution": _distribution(scored["reward"].to_numpy()),
        **_failures(finished),
        "rows": _rows(finished),
        "forks": Counter(
            fork for forks in finished["forks"].drop_null().to_pylist() for fork in set(forks.split())
        ).most_common(),
        "metrics": _metrics(inventory.folder, shown) if inventory.folder else [],
    }


def _curves(scored: pa.Table, runs: list[str], axis: Axis | None) -> Json:
    """Return the curves of reward, of ratings and of the share of groups with no signal, by run and split."""
    table = scored.filter(pc.is_in(scored["run_id"], pa.array([*runs, None], pa.string())))
    if axis is None:
        candidates: list[Axis] = ["step", "version"]
        axis = next((name for name in candidates if len(table[name].unique().drop_null()) > 1), "time")
    versions = None
    if axis == "version":
        versions = _versions_in_order(table)
        x = pc.index_in(table["version"], pa.array(versions, pa.string()))
    elif axis == "time":
        first, last = (value or 0 for value in pc.min_max(table["time"]).as_py().values())
        width = max((last - first) / _TIME_SLICES, 1)
        x = pc.multiply(pc.floor(pc.divide(table["time"], width)), width)
    else:
        x = table["step"]
    table = table.append_column("x", x).filter(x.is_valid())
    return {
        "axis": axis,
        "versions": versions,
        "reward": _means(summaries.by_task(table, "x"), "reward"),
        "rating": _means(summaries.rated(table), "rating"),
        "uniform": _means(summaries.groups(table, "x"), "uniform"),
    }


def _versions_in_order(table: pa.Table) -> list[str]:
    """Sort the policy versions by number if all have one, and else by their first finished rollout."""
    first = table.group_by("version", use_threads=False).aggregate([("time", "min")]).sort_by("time_min")
    names: list[str] = first["version"].drop_null().to_pylist()
    is_numbered = all(name.removeprefix("v").isdecimal() for name in names)
    return sorted(names, key=lambda name: float(name.removeprefix("v"))) if is_numbered else names


def _means(table: pa.Table, column: str) -> list[Json]:
    if "count" not in table.column_names:
        table = table.append_column("count", pa.repeat(1, table.num_rows))
    measures = [(column, "mean"), ("count", "sum")]
    points = table.group_by(["run_id", "split", "x"], use_threads=False).aggregate(measures).sort_by("x")
    series: dict[tuple[str | None, str], list[object]] = {}
    for point in points.to_pylist():
        values = [point["x"], point[f"{column}_mean"], point["count_sum"]]
        series.setdefault((point["run_id"], point["split"]), []).append(values)
    ordered = sorted(series, key=lambda key: (key[0] or "", key[1] != "train", key[1]))
    return [{"run_id": run, "split": split, "points": series[run, split]} for run, split in ordered]


def _distribution(rewards: np.ndarray) -> list[Json]:
    """Return a histogram: a bar for each reward if there are few values, and else for equal ranges."""
    values, counts = np.unique(rewards, return_counts=True)
    edges = values if len(values) <= _BINS // 2 else np.linspace(values[0], values[-1], _BINS + 1)[:-1]
    bins = np.searchsorted(edges, values, "right") - 1
    bars = []
    for index, edge in enumerate(edges):
        inside = values[bins == index]
        low, high = (inside[0], inside[-1]) if len(inside) else (edge, edge)
        bars.append({"edge": edge, "low": low, "high": high, "count": counts[bins == index].sum()})
    return bars


def _failures(finished: pa.Table) -> Json:
    troubled = finished.filter(pc.not_equal(finished["status"], "completed"))
    causes = troubled.group_by(["status", "cause"], use_threads=False).aggregate([([], "count_all")])
    commonest = causes.sort_by([("count_all", "descending")]).slice(0, _CAUSES).to_pylist()
    return {
        "troubled": troubled.num_rows,
        "failures": [[failure["status"], failure["cause"], failure["count_all"]] for failure in commonest],
    }


def _rows(finished: pa.Table) -> list[Json]:
    counts = np.bincount(np.minimum(finished["rows"].drop_null().to_numpy(), _MAX_ROWS))
    return [
        {"rows": rows, "or_more": rows == _MAX_ROWS, "count": count}
        for rows, count in enumerate(counts)
        if count
    ]


def _is_step_line(line: object) -> bool:
    return isinstance(line, dict) and isinstance(line.get("step"), int)


def _metrics(folder: Path, runs: list[str]) -> list[Json]:
    """Return each metric that these runs' trainers have logged, as a series for each run."""
    metrics: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for stored_run in Run.all(folder):
        # The first release gave a resumed run's rollouts the run ID NAME.2, NAME.3 and so on.
        if any(stored_run.id in (run, run.rpartition(".")[0]) for run in runs):
            lines = [line for line in stored_run.metrics if _is_step_line(line)]
            # A count such as `failed/timeout` is left out of a step's line when it is zero.
            zeros = {
                name: 0 for line in lines for name in line if "/" in name and not name.startswith(_MEANS)
            }
            for line in lines:
                step = line.pop("step")
                for name, value in (zeros | line if "rows" in line else line).items():
                    if name != "time" and isinstance(value, int | float) and math.isfinite(value):
                        metrics.setdefault(name, {}).setdefault(stored_run.id, []).append((step, value))
    return [
        {"name": name, "series": [{"run_id": run, "points": points} for run, points in series.items()]}
        for name, series in sorted(metrics.items(), key=lambda metric: ("/" in metric[0], metric[0]))
    ]
