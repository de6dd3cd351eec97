"""Summarises each session in one table row, from shards or a journal, for the lists and charts."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from rolltap.sessions.branches import branches
from rolltap.sessions.records import MAIN_LABEL, SCORED
from rolltap.sessions.rewards import total
from rolltap.sessions.session import Session
from rolltap.store.evidence import Observation, served_version
from rolltap.store.rows import ROWS
from rolltap.store.shards import Receipt, Shard
from rolltap.utils.json import Json

_FROM_ROWS = "session_id group_id run_id task_id split attempt step rows reward status cause".split()
_REWARDED = ["group_id", "status", "cause"]
_COUNTS = ["turns", "sampled_tokens", "total_tokens"]
# Only these columns of a shard are read.
COLUMNS = [*_FROM_ROWS, "row", "label", "fork", "finished_at"]

SUMMARIES = pa.schema(
    [
        *(ROWS.field(name) for name in _FROM_ROWS),
        *((name, pa.int64()) for name in _COUNTS),
        # The part of `reward` that is for the outcome.
        ("outcome", pa.float64()),
        # The mean of the replies' ratings, and how many there are.
        ("rating", pa.float64()),
        ("ratings", pa.int64()),
        # Whether `reward` says something about the policy, and so counts in the figures.
        ("scored", pa.bool_()),
        # The release for which an app's conversation is evidence, and the fields of its `Observation`.
        ("served", pa.string()),
        ("observation", pa.list_(pa.float64())),
        # The first policy version that sampled for the session.
        ("version", pa.string()),
        # When the session finished, or else when it was opened, in seconds since 1970.
        ("time", pa.float64()),
        # The reasons for the session's forks, separated by spaces.
        ("forks", pa.string()),
        # The shard is null while the session is only in a journal.
        ("shard", pa.string()),
    ]
)
# Rollouts are compared only if all of these agree.
GROUP_KEY = ["run_id", "split", "group_id"]


class Excerpt(NamedTuple):
    rows: pa.Table
    receipts: list[Receipt]


def of_shards(excerpts: dict[Shard, Excerpt]) -> pa.Table:
    """Summarise many shards at once, since a call into Arrow costs more than a small shard's rows do."""
    if not excerpts:
        return SUMMARIES.empty_table()
    rows = pa.concat_tables([excerpt.rows for excerpt in excerpts.values()]).combine_chunks()
    shards = [stem for shard, excerpt in excerpts.items() for stem in [shard.stem] * excerpt.rows.num_rows]
    rows = rows.append_column("shard", pa.array(shards, pa.string()))
    forks: dict[str, list[str]] = {}
    for row in rows.select(["session_id", "fork"]).drop_null().to_pylist():
        forks.setdefault(row["session_id"], []).append(row["fork"])

    rows = rows.filter(pc.equal(rows["row"].fill_null(0), 0))
    names = rows["session_id"].to_pylist()
    receipts = {
        receipt.summary.session_id: receipt for excerpt in excerpts.values() for receipt in excerpt.receipts
    }
    # A shard that another tool has rewritten has no receipts.
    results = [
        _result(receipts[name], label) if name in receipts else _result_of_row(rows.slice(index, 1))
        for index, (name, label) in enumerate(zip(names, rows["label"].to_pylist(), strict=True))
    ]
    columns = {
        **{name: rows[name] for name in (*_FROM_ROWS, "shard") if name not in ("reward", *_REWARDED)},
        "split": rows["split"].fill_null("train"),
        "time": pc.divide(rows["finished_at"].cast(pa.int64()).cast(pa.float64(), safe=False), 1e6),
        "forks": [" ".join(forks[name]) if name in forks else None for name in names],
    }
    for name in set(SUMMARIES.names) - columns.keys():
        columns[name] = [result.get(name) for result in results]
    return pa.table(columns, SUMMARIES)


def of_sessions(sessions: Iterable[Session]) -> pa.Table:
    return pa.Table.from_pylist(list(map(_of_session, sessions)), SUMMARIES)


def _of_session(session: Session) -> Json:
    receipt = Receipt.of(session)
    spec = session.spec
    rows = branches(session) if receipt.summary.rows > 1 else []
    last_label = session.nodes[-1].turn.label if session.nodes else MAIN_LABEL
    return {
        **{name: getattr(spec, name) for name in ("run_id", "task_id", "attempt", "step")},
        **_result(receipt, rows[0].label if rows else last_label),
        "session_id": session.id,
        "rows": receipt.summary.rows,
        "split": spec.split or "train",
        "time": session.seal.at if session.seal else session.opened.at,
        "forks": " ".join(row.fork for row in rows if row.fork) or None,
    }


def _result(receipt: Receipt, first_label: str) -> Json:
    """Return the columns that come from a session's receipt, which must have its late rewards."""
    summary, given = receipt.summary, receipt.rewards or receipt.outcome
    # A label's reward stands for the outcome only if that has none of its own.
    outcome = (given.rewards or {}).get(first_label) if given.reward is None else given.reward
    reward = summary.reward if outcome == given.reward else total(outcome, [summary.reward])
    # A running rollout's rewards for turns are only a part of what it will get.
    is_partial = receipt.is_rollout and outcome is None and not summary.ratings
    counts = not is_partial if summary.status == "open" else summary.status in SCORED
    served = served_version(receipt)
    observation = Observation.of(summary) if served or summary.ratings else None
    return {
        "group_id": summary.group_id,
        "status": summary.status,
        "cause": summary.cause,
        "turns": summary.turns,
        "sampled_tokens": summary.sampled_tokens,
        "total_tokens": summary.total_tokens,
        "reward": reward,
        "outcome": outcome,
        "rating": observation.reward if observation and summary.ratings else None,
        "ratings": len(summary.ratings),
        "scored": counts and reward is not None,
        "served": served,
        "observation": observation,
        "version": next(iter(summary.versions), None),
    }


def _result_of_row(row: pa.Table) -> Json:
    values: Json = row.select(["reward", *_REWARDED]).to_pylist()[0]
    return values | {"scored": values["status"] in SCORED and values["reward"] is not None}


def scored(table: pa.Table) -> pa.Table:
    return table.filter(table["scored"])


def rated(table: pa.Table) -> pa.Table:
    return scored(table.filter(table["rating"].is_valid()))


def by_task(table: pa.Table, *columns: str) -> pa.Table:
    """Return each task's mean `reward` and `count` of rollouts. As in a report, tasks weigh alike."""
    table = table.append_column("task", pc.coalesce(table["task_id"], table["session_id"]))
    keys = ["run_id", "split", "task", *columns]
    tasks = table.group_by(keys, use_threads=False).aggregate([("reward", "mean"), ("reward", "count")])
    return pa.table(
        {name: tasks[name] for name in keys}
        | {"reward": tasks["reward_mean"], "count": tasks["reward_count"]}
    )


def groups(table: pa.Table, *columns: str) -> pa.Table:
    """Return the groups that have two or more scored rollouts.

    Each has `uniform`, which says whether its rewards are equal, and its least value in each of `columns`.
    """
    table = scored(table.filter(table["group_id"].is_valid()))
    measures = [
        ("reward", "count"),
        ("reward", "min"),
        ("reward", "max"),
        *((name, "min") for name in columns),
    ]
    totals = table.group_by(GROUP_KEY, use_threads=False).aggregate(measures)
    totals = totals.filter(pc.greater(totals["reward_count"], 1))
    values = {name: totals[name] for name in GROUP_KEY} | {name: totals[f"{name}_min"] for name in columns}
    return pa.table(values | {"uniform": pc.equal(totals["reward_min"], totals["reward_max"])})
