"""Which rows of a table are trained, with what advantage and weight, and why the others are not."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import pyarrow as pa

from rolltap.sessions.records import SCORED
from rolltap_trainers.estimators import Estimator
from rolltap_trainers.objective import weigh
from rolltap_trainers.rows import Row, check_tokenizer, rows_of


@dataclass(frozen=True)
class Selection:
    rows: list[Row]
    # How many rows were left out, by reason.
    dropped: Counter[str]
    # How many of `rows` were cut to `max_length`.
    cut: int


def select(
    table: pa.Table,
    estimator: str | Estimator = "grpo",
    *,
    model: str | None = None,
    by_label: bool = False,
    keep_uniform: bool = False,
    skip_labels: Collection[str] = (),
    oldest_version: int | None = None,
    max_length: int | None = None,
) -> Selection:
    """The loss to minimise is the sum, over rows and trained tokens, of `row.weight` times the token's loss.

    That is a mean over rollouts of each one's mean over its tokens, so splitting a rollout changes nothing.
    """
    if model is not None:
        check_tokenizer(table, model)
    rows, splits = rows_of(table), table["split"].to_pylist()
    stale = {row.session_id for row in rows if oldest_version is not None and _is_stale(row, oldest_version)}

    def unfit(row: Row) -> str | None:
        if splits[row.index] not in (None, "train"):
            return "not_train_split"
        if row.status not in SCORED:
            return row.status
        if row.label in skip_labels:
            return "skipped_label"
        return "unscored" if row.reward is None else "stale" if row.session_id in stale else None

    dropped = Counter(filter(None, map(unfit, rows)))
    voters = [row for row in rows if not unfit(row)]
    ballots = table.drop_columns(["token_ids", "loss_mask", "logprobs", "messages", "routed_experts"]).take(
        pa.array([row.index for row in voters], pa.int64())
    )
    heads = [row if max_length is None else row.head(max_length) for row in voters]
    counts = [row.trained_tokens for row in heads]
    weighting = weigh(ballots, counts, estimator, by_label=by_label, keep_uniform=keep_uniform)

    kept, cut = [], 0
    for at, (whole, row) in enumerate(zip(voters, heads, strict=True)):
        if weighting.uniform[at]:
            dropped["uniform_group"] += 1
        elif not counts[at]:
            dropped["too_long" if whole.trained_tokens else "nothing_sampled"] += 1
        else:
            cut += len(row.token_ids) < len(whole.token_ids)
            advantage, weight = float(weighting.advantages[at]), float(weighting.weights[at])
            kept.append(replace(row, advantage=advantage, weight=weight))
    return Selection(kept, dropped, cut)


def _is_stale(row: Row, oldest: int) -> bool:
    """A version that is unknown, or not a number, cannot be shown to be recent."""
    return any(
        not (version and version.isdecimal() and int(version) >= oldest) for version in row.trained_versions()
    )
