"""Which rows of a table are trained, with what advantage and weight, and why the others are not."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace

import pyarrow as pa

from rolltap.sessions.records import MAIN_LABEL, SCORED
from rolltap.templates.loading import check_tokenizer
from rolltap_trainers.estimators import Estimator
from rolltap_trainers.objective import weigh
from rolltap_trainers.rows import Row, rows_of

logger = logging.getLogger("rolltap")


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
        return "unscored" if row.reward is None else "stale" if row.session_id in stale else None

    dropped = Counter(filter(None, map(unfit, rows)))
    fit = [row for row in rows if not unfit(row)]
    voters = [row for row in fit if row.label not in skip_labels]
    dropped += Counter(skipped_label=len(fit) - len(voters))
    # A rollout whose rows are all skipped still has its reward in the baseline.
    voting = {row.session_id for row in voters}
    stand_ins = list({row.session_id: row for row in reversed(fit) if row.session_id not in voting}.values())
    ballots = table.drop_columns(["token_ids", "loss_mask", "logprobs", "messages", "routed_experts"]).take(
        pa.array([row.index for row in voters + stand_ins], pa.int64())
    )
    labels = pa.array([row.label for row in voters] + [MAIN_LABEL] * len(stand_ins), pa.string())
    ballots = ballots.drop_columns("label").append_column("label", labels)
    heads = [row if max_length is None else row.head(max_length) for row in voters]
    counts = [row.trained_tokens for row in heads]
    weighting = weigh(
        ballots, counts + [0] * len(stand_ins), estimator, by_label=by_label, keep_uniform=keep_uniform
    )

    has_group = ballots["group_id"].is_valid().to_pylist()
    kept, cut = [], 0
    for at, (whole, row) in enumerate(zip(voters, heads, strict=True)):
        if weighting.uniform[at]:
            dropped["uniform_group" if has_group[at] else "no_group"] += 1
        elif not counts[at]:
            dropped["too_long" if whole.trained_tokens else "nothing_sampled"] += 1
        else:
            cut += len(row.token_ids) < len(whole.token_ids)
            advantage, weight = float(weighting.advantages[at]), float(weighting.weights[at])
            kept.append(replace(row, advantage=advantage, weight=weight))
    if dropped["no_group"]:
        logger.warning(
            "%d rows have no group_id, and so no baseline. Open their sessions with one, or use `reinforce`.",
            dropped["no_group"],
        )
    return Selection(kept, dropped, cut)


def _is_stale(row: Row, oldest: int) -> bool:
    """A version that is unknown, or not a number, cannot be shown to be recent."""
    return any(
        not (version and version.isdecimal() and int(version) >= oldest) for version in row.trained_versions()
    )
