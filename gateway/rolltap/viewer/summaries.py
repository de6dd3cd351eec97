"""One line for each session, from shards or from a journal: what lists and charts are made of."""

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from msgspec import structs

from rolltap.sessions.branches import branches
from rolltap.sessions.records import MAIN_LABEL, SCORED, SessionSummary
from rolltap.sessions.session import Session
from rolltap.store.rows import ROWS
from rolltap.store.shards import Receipt, Shard

_FROM_ROWS = "session_id group_id run_id task_id split attempt step rows reward status cause".split()
_REWARDED = ["group_id", "status", "cause"]
_COUNTS = ["turns", "sampled_tokens", "total_tokens"]
# What must be read of a shard.
COLUMNS = [*_FROM_ROWS, "row", "fork", "finished_at"]

SUMMARIES = pa.schema(
    [
        *(ROWS.field(name) for name in _FROM_ROWS),
        *((name, pa.int64()) for name in _COUNTS),
        # The first policy version that sampled for it.
        ("version", pa.string()),
        # Seconds since 1970: when it finished, or else when it was opened.
        ("time", pa.float64()),
        # Why its later rows stand apart, with a space between.
        ("forks", pa.string()),
        # Null while it is only in a journal.
        ("shard", pa.string()),
    ]
)
# Rollouts are compared only if all of these agree.
GROUP_KEY = ["run_id", "split", "group_id"]


class Excerpt(NamedTuple):
    rows: pa.Table
    receipts: list[Receipt]


def of_shards(excerpts: dict[Shard, Excerpt]) -> pa.Table:
    """All at once, since a call into Arrow costs more than a small shard's rows do."""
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
    known = {
        one.summary.session_id: _summary(one) for excerpt in excerpts.values() for one in excerpt.receipts
    }
    # A shard that another tool has rewritten has no summaries.
    summaries = [known.get(name) for name in names]
    columns = {
        **{name: rows[name] for name in (*_FROM_ROWS, "shard")},
        **{name: [one and getattr(one, name) for one in summaries] for name in _COUNTS},
        # A summary has its session's late rewards.
        **{
            name: [
                getattr(one, name) if one else stored
                for one, stored in zip(summaries, rows[name].to_pylist(), strict=True)
            ]
            for name in _REWARDED
        },
        "split": rows["split"].fill_null("train"),
        # A label's reward stands for the rollout only if that has none of its own.
        "reward": pc.coalesce(
            pa.array([one and one.reward for one in summaries], pa.float64()), rows["reward"]
        ),
        "version": [one and next(iter(one.versions), None) for one in summaries],
        "time": pc.divide(rows["finished_at"].cast(pa.int64()).cast(pa.float64(), safe=False), 1e6),
        "forks": [" ".join(forks[name]) if name in forks else None for name in names],
    }
    return pa.table(columns, SUMMARIES)


def _summary(receipt: Receipt) -> SessionSummary:
    rewards = receipt.rewards
    if receipt.summary.reward is None and rewards and rewards.rewards:
        return structs.replace(receipt.summary, reward=rewards.rewards.get(MAIN_LABEL))
    return receipt.summary


def of_sessions(sessions: Iterable[Session]) -> pa.Table:
    return pa.Table.from_pylist(list(map(_of_session, sessions)), SUMMARIES)


def _of_session(session: Session) -> dict[str, object]:
    summary = _summary(Receipt.of(session))
    spec = session.spec
    forks = [branch.fork for branch in branches(session) if branch.fork] if summary.rows > 1 else []
    return {
        **{name: getattr(spec, name) for name in ("run_id", "task_id", "attempt", "step")},
        **{name: getattr(summary, name) for name in ("session_id", "rows", "reward", *_REWARDED, *_COUNTS)},
        "split": spec.split or "train",
        "version": next(iter(summary.versions), None),
        "time": session.seal.at if session.seal else session.opened.at,
        "forks": " ".join(forks) or None,
    }


def is_scored(table: pa.Table) -> pa.ChunkedArray:
    return pc.and_(pc.is_in(table["status"], pa.array(SCORED)), table["reward"].is_valid())


def scored(table: pa.Table) -> pa.Table:
    return table.filter(is_scored(table))


def by_task(table: pa.Table, *columns: str) -> pa.Table:
    """Each task's mean `reward`, and its `count` of rollouts. As in a run's report, tasks weigh alike."""
    table = table.append_column("task", pc.coalesce(table["task_id"], table["session_id"]))
    keys = ["run_id", "split", "task", *columns]
    found = table.group_by(keys, use_threads=False).aggregate([("reward", "mean"), ("reward", "count")])
    return pa.table(
        {name: found[name] for name in keys}
        | {"reward": found["reward_mean"], "count": found["reward_count"]}
    )


def groups(table: pa.Table, *columns: str) -> pa.Table:
    """The groups with two or more scored rollouts: whether each is `uniform`, and its least of `columns`."""
    table = scored(table.filter(table["group_id"].is_valid()))
    measures = [
        ("reward", "count"),
        ("reward", "min"),
        ("reward", "max"),
        *((name, "min") for name in columns),
    ]
    found = table.group_by(GROUP_KEY, use_threads=False).aggregate(measures)
    found = found.filter(pc.greater(found["reward_count"], 1))
    kept = {name: found[name] for name in GROUP_KEY} | {name: found[f"{name}_min"] for name in columns}
    return pa.table(kept | {"uniform": pc.equal(found["reward_min"], found["reward_max"])})
