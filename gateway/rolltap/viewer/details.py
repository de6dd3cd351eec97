"""Builds the viewer's data for one group, one session or one row."""

from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.errors import RolltapError
from rolltap.store.forks import explanations
from rolltap.utils.json import Json
from rolltap.viewer.inventory import Inventory
from rolltap.viewer.queries import Count, Page, paged, where
from rolltap.viewer.turns import SessionTurns, latest_row

_SIDE_BY_SIDE = 16
_ARRAYS = ("token_ids", "loss_mask", "logprobs")
_TEXTS = ("row", "label", "fork", "reward", "messages", "tools", "metadata")


class NotInStore(RolltapError):
    status = 404
    code = "not_in_store"


class StillReading(RolltapError):
    """The requested item may be in a shard that has not been read yet, so the page should ask again."""

    status = 503
    code = "still_reading"


class GroupName(msgspec.Struct, forbid_unknown_fields=True):
    group_id: str
    run_id: str | None = None
    split: str = "train"
    page: Page = 1


class SessionName(msgspec.Struct, forbid_unknown_fields=True):
    id: str


class RowName(SessionName):
    row: Count = 0


def group(inventory: Inventory, name: GroupName) -> Json:
    table = _members(inventory, name.group_id, name.run_id, name.split)
    if not table:
        raise missing(inventory, f"group {name.group_id!r}")
    rewards = table.filter(table["scored"])["reward"]
    on_page, paging = paged(table.num_rows, _SIDE_BY_SIDE, name.page)
    rollouts = table[on_page].to_pylist()
    mean = pc.mean(rewards).as_py()
    return {
        "store": inventory.state(),
        "total": table.num_rows,
        **paging,
        "scored": len(rewards),
        "mean_reward": mean,
        "uniform": len(rewards) > 1 and len(rewards.unique()) == 1,
        "rollouts": [compared(inventory, rollout, mean) for rollout in rollouts],
    }


def compared(inventory: Inventory, summary: Json, mean: float | None) -> Json:
    """Add to a rollout's summary what is shown of it beside others, whose mean reward is `mean`."""
    rows = _find(inventory, summary["session_id"])[1]
    latest = latest_row(rows)
    turns = SessionTurns(rows)
    return summary | {
        "messages": msgspec.json.decode(rows["messages"][latest].as_py()),
        "metadata": rows["metadata"][latest].as_py(),
        "replies": turns.replies(latest),
        "parts": _parts(summary, turns),
        "above_mean": summary["reward"] - mean if summary["scored"] else None,
    }


def session(inventory: Inventory, name: SessionName) -> Json:
    summary, table = _find(inventory, name.id)
    turns = SessionTurns(table)
    rows = [_row(table, index, turns) for index in range(table.num_rows)]
    branches = [
        {name: row[name] for name in ("row", "label", "fork", "reward", "parts")}
        | {"tokens": len(row["token_ids"]), "trained": row["loss_mask"].sum(dtype=int), "turns": row["turns"]}
        | {"why": why._asdict() if why else None}
        for row, why in zip(rows, explanations(rows), strict=True)
    ]
    peers = _members(inventory, summary["group_id"], summary["run_id"], summary["split"])
    position = pc.index(peers["session_id"], name.id).as_py()
    return {
        "store": inventory.state(),
        "session": summary,
        "model": table.schema.metadata[b"model"].decode(),
        "metadata": rows[0]["metadata"],
        "parts": _parts(summary, turns),
        "branches": branches,
        "latest_row": latest_row(table),
        # These are the session's neighbours in its group.
        "previous": peers["session_id"][position - 1].as_py() if position > 0 else None,
        "next": peers["session_id"][position + 1].as_py() if 0 <= position < peers.num_rows - 1 else None,
    }


def row(inventory: Inventory, name: RowName) -> Json:
    table = _find(inventory, name.id)[1]
    if name.row >= table.num_rows:
        raise NotInStore(f"The session {name.id!r} has no row {name.row}. Its last is {table.num_rows - 1}.")
    turns = SessionTurns(table)
    values = _row(table, name.row, turns)
    values["replies"] = turns.replies(name.row)
    stamp = {key: table.schema.metadata[key.encode()].decode() for key in ("model", "tokenizer_digest")}
    return values | stamp | {"messages": msgspec.json.decode(values["messages"])}


def _members(inventory: Inventory, group_id: str | None, run_id: str | None, split: str) -> pa.Table:
    """Return the summaries of a group's rollouts, best first."""
    table = inventory.table.slice(0, 0 if group_id is None else None)
    table = where(table, group_id=group_id, run_id=run_id, split=split)
    if run_id is None:
        table = table.filter(table["run_id"].is_null())
    # An excluded rollout may have a reward, which ranks nothing.
    best_first = [("scored", "descending"), ("reward", "descending")]
    return table.sort_by([*best_first, ("attempt", "ascending"), ("session_id", "ascending")])


def _find(inventory: Inventory, session_id: str) -> tuple[Json, pa.Table]:
    for _ in range(2):
        matches = where(inventory.table, session_id=session_id).to_pylist()
        if matches and (rows := inventory.rows(matches[0])):
            return matches[0], rows
        # A merge may just have replaced the session's shard.
        inventory.refresh()
    raise missing(inventory, f"session {session_id!r}")


def missing(inventory: Inventory, what: str) -> RolltapError:
    if inventory.unread:
        return StillReading(f"Looking for the {what}.")
    return NotInStore(f"This store has no {what}. It may have been moved or deleted.")


def _parts(summary: Json, turns: SessionTurns) -> Json:
    """Return everything that adds up to a session's reward."""
    return {"outcome": summary["outcome"], "turns": turns.given("reward"), "ratings": turns.given("rating")}


def _row(table: pa.Table, index: int, turns: SessionTurns) -> Json:
    def value(name: str) -> Any:
        return table[name][index].as_py() if name in table.schema.names else None

    arrays = {name: table[name][index].values.to_numpy() for name in _ARRAYS}
    spans = {"turns": turns.by_row[index], "versions": value("versions"), "images": value("images") or []}
    return {name: value(name) for name in _TEXTS} | arrays | spans | {"parts": turns.parts(index)}
