"""Searches, filters, sorts and pages the list of sessions."""

from typing import Annotated, Literal, get_args

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from rolltap.sessions.records import Status
from rolltap.utils.json import Json
from rolltap.viewer import summaries
from rolltap.viewer.inventory import Inventory
from rolltap.viewer.search import Matches, any_of, containing
from rolltap.viewer.turns import latest_row

PAGE = 50

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**63 - 1)]
Page = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
Sort = Literal[
    "time", "session_id", "run_id", "task_id", "group_id", "step", "status", "reward", "rating",
    "turns", "rows", "sampled_tokens", "total_tokens",
]  # fmt: skip
_NAMES = ["session_id", "group_id", "run_id", "task_id", "cause"]
_EQUAL = ["run_id", "split", "cause", "task_id", "group_id", "version", "served", "step", "rows"]
_PREVIEW_CHARACTERS = 160
# `status` may also name one of these sets, so that each count on the overview links to a list.
_STATUS_SETS = {
    "finished": get_args(Status),
    "not completed": tuple(status for status in get_args(Status) if status != "completed"),
    "failed or excluded": ("failed", "excluded"),
}
_STATUS_FILTERS = {"scored": summaries.scored, "rated": summaries.rated}


class Query(msgspec.Struct, forbid_unknown_fields=True):
    q: str = ""
    # Whether `q` is looked for in messages and metadata too.
    deep: bool = False
    run_id: str | None = None
    no_run: bool = False
    split: str | None = None
    status: str | None = None
    cause: str | None = None
    no_cause: bool = False
    task_id: str | None = None
    group_id: str | None = None
    version: str | None = None
    # The version whose users' ratings the session counts for.
    served: str | None = None
    step: Count | None = None
    rows: Count | None = None
    min_rows: Count | None = None
    fork: str | None = None
    min_reward: float | None = None
    max_reward: float | None = None
    # Whether the rewards in the session's group differ.
    signal: Literal["none", "some"] | None = None
    sort: Sort = "time"
    order: Literal["ascending", "descending"] = "descending"
    page: Page = 1


class _StoredMessage(msgspec.Struct):
    role: str
    content: str | list[Json]
    tool_calls: list[Json] = []


def paged(count: int, size: int, wanted: int) -> tuple[slice, Json]:
    """Return which of `count` items a page shows, and its `page` and `pages`. A later one is the last."""
    pages = max(1, -(-count // size))
    page = min(wanted, pages)
    return slice((page - 1) * size, page * size), {"page": page, "pages": pages}


def sessions(inventory: Inventory, query: Query) -> Json:
    table, matches = _matching(inventory, query)
    on_page, paging = paged(table.num_rows, PAGE, query.page)
    # Ties are broken, so that no session is on two pages.
    ties = [(name, "descending") for name in ("time", "session_id") if name != query.sort]
    order = pc.sort_indices(table, [(query.sort, query.order), *ties])
    shown = table.take(order[on_page]).to_pylist()
    return {
        "store": inventory.state(),
        "choices": choices(inventory.table),
        "searched": matches.searched,
        "total": table.num_rows,
        "groups": len(_group_names(table).unique()) if query.signal else None,
        **paging,
        "sessions": [
            with_preview(inventory, summary, matches.rows.get(summary["session_id"], [])) for summary in shown
        ],
    }


def choices(table: pa.Table) -> Json:
    """Return the values that the filters can be set to, with the latest run first."""
    runs = table.group_by("run_id", use_threads=False).aggregate([("time", "max")])
    return {
        "run_id": runs.sort_by([("time_max", "descending")])["run_id"].drop_null().to_pylist(),
        "split": sorted(table["split"].unique().drop_null().to_pylist()),
        "status": [
            *sorted(table["status"].unique().drop_null().to_pylist()),
            *_STATUS_SETS,
            *_STATUS_FILTERS,
        ],
    }


def where(table: pa.Table, **values: object) -> pa.Table:
    """Return the table's rows that have these values. A value of None sets no condition."""
    for name, value in values.items():
        if value is not None:
            table = table.filter(pc.equal(table[name], value))
    return table


def _matching(inventory: Inventory, query: Query) -> tuple[pa.Table, Matches]:
    table = where(inventory.table, **{name: getattr(query, name) for name in _EQUAL})
    matches = Matches({}, None)
    for column, compare, limit in (
        ("reward", pc.greater_equal, query.min_reward),
        ("reward", pc.less_equal, query.max_reward),
        ("rows", pc.greater_equal, query.min_rows),
        ("forks", pc.match_substring, query.fork),
    ):
        if limit is not None:
            table = table.filter(compare(table[column], limit))
    if query.status in _STATUS_FILTERS:
        table = _STATUS_FILTERS[query.status](table)
    elif query.status:
        statuses = _STATUS_SETS.get(query.status, [query.status])
        table = table.filter(pc.is_in(table["status"], pa.array(statuses)))
    if query.no_run:
        table = table.filter(table["run_id"].is_null())
    if query.no_cause:
        table = table.filter(table["cause"].is_null())
    if query.signal:
        wanted = where(summaries.groups(inventory.table), uniform=query.signal == "none")
        table = table.filter(pc.is_in(_group_names(table), _group_names(wanted)))
    if text := query.q.strip():
        masks = [pc.match_substring(table[name], text, ignore_case=True) for name in _NAMES]
        if query.deep:
            matches = containing(inventory, text)
            masks.append(pc.is_in(table["session_id"], pa.array(list(matches.rows), pa.string())))
        table = table.filter(any_of(masks))
    return table, matches


def _group_names(table: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(*(table[name].fill_null("") for name in summaries.GROUP_KEY), "\0")


def with_preview(inventory: Inventory, summary: Json, matching_rows: list[int]) -> Json:
    """Add to a summary the starts of its question and its last reply, and any other `row` to open."""
    # On S3, a page of previews would be a page of downloads.
    if inventory.remote:
        return summary | {"row": max(matching_rows, default=None)}
    rows = inventory.rows(summary)
    latest = latest_row(rows) if rows else 0
    messages = (
        msgspec.json.decode(rows["messages"][latest].as_py(), type=list[_StoredMessage]) if rows else []
    )
    prompt = next((message for message in messages if message.role == "user"), None)
    return summary | {
        "prompt": _gist(prompt) if prompt else "",
        "reply": _gist(messages[-1]) if messages else "",
        "row": None if latest in matching_rows else max(matching_rows, default=None),
    }


def _gist(message: _StoredMessage) -> str:
    content = message.content
    parts = [content] if isinstance(content, str) else [part.get("text", "[image]") for part in content]
    calls = [f"{call['function']['name']}(…)" for call in message.tool_calls]
    return " ".join([*parts, *calls]).strip()[:_PREVIEW_CHARACTERS]
