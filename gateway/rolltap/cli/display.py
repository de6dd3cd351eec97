"""Rows and trajectories on a terminal."""

from itertools import groupby

import pyarrow as pa
from rich.table import Table
from rich.text import Text

from rolltap.templates.vocabulary import Vocabulary

TRAINED_STYLE = "bold green"


def rows_table(rows: pa.Table) -> Table:
    table = Table("session", "task", "attempt", "turns", "tokens", "trained", "reward", "status", box=None)
    for row in rows.sort_by([("task_id", "ascending"), ("attempt", "ascending")]).to_pylist():
        counts = (row["attempt"], len(row["turns"]), len(row["token_ids"]), sum(row["loss_mask"]))
        cells = (row["session_id"][:8], row["task_id"], *counts, row["reward"], row["status"])
        table.add_row(*(Text(str(cell)) for cell in cells))
    return table


def trajectory(token_ids: list[int], loss_mask: list[int], vocabulary: Vocabulary, *, colour: bool) -> Text:
    """The sequence as text. Trained tokens are coloured, or without colour put in double brackets."""
    text = Text()
    for trained, run in groupby(zip(token_ids, loss_mask, strict=True), key=lambda pair: pair[1]):
        piece = vocabulary.decode([token_id for token_id, _ in run])
        # A model can sample escape codes, which must not reach the terminal as such.
        piece = "".join(char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in piece)
        text.append(f"⟦{piece}⟧" if trained and not colour else piece, TRAINED_STYLE if trained else "dim")
    return text
