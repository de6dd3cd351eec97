"""Shows reports, rows and trajectories on a terminal."""

from itertools import groupby

import pyarrow as pa
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rolltap.rollouts.report import Figures, Report
from rolltap.templates.vocabulary import Vocabulary
from rolltap.utils.json import Json
from rolltap.utils.terminal import printable

_TRAINED_STYLE = "bold green"


def rows_table(rows: pa.Table) -> Table:
    table = Table("session", "task", "attempt", "turns", "tokens", "trained", "reward", "status", box=None)
    for row in rows.sort_by([("task_id", "ascending"), ("attempt", "ascending")]).to_pylist():
        counts = (row["attempt"], len(row["turns"]), len(row["token_ids"]), sum(row["loss_mask"]))
        cells = (row["session_id"][:8], row["task_id"], *counts, row["reward"], row["status"])
        table.add_row(*(Text(str(cell)) for cell in cells))
    return table


def trajectory(token_ids: list[int], loss_mask: list[int], vocabulary: Vocabulary, *, colour: bool) -> Text:
    """Return a row as text, with its trained tokens in colour or else in double brackets."""
    text = Text()
    for trained, run in groupby(zip(token_ids, loss_mask, strict=True), key=lambda pair: pair[1]):
        piece = printable(vocabulary.decode([token_id for token_id, _ in run]))
        text.append(f"⟦{piece}⟧" if trained and not colour else piece, _TRAINED_STYLE if trained else "dim")
    return text


def print_rows(console: Console, rows: list[Json], vocabulary: Vocabulary) -> None:
    colour = console.color_system is not None and not console.no_color
    console.print(f"Trained tokens are in {'this colour' if colour else '⟦ ⟧'}.", style=_TRAINED_STYLE)
    for row in rows:
        console.print(f"\nRow {row['row'] + 1} ({row['fork'] or 'the first'}):\n" if len(rows) > 1 else "")
        console.print(
            trajectory(row["token_ids"], row["loss_mask"], vocabulary, colour=colour), soft_wrap=True
        )


def _mean_reward(report: Figures) -> str:
    if report.mean_reward is None:
        return "no reward"
    interval = " (95% interval {:.3f} to {:.3f})".format(*report.interval_95) if report.interval_95 else ""
    return f"{report.mean_reward:.3f}{interval}"


def print_report(console: Console, report: Report) -> None:
    assert report.run is not None
    names = {"model": report.model, "engine model": report.engine_model, "version": report.engine_version}
    title = ", ".join(
        [f"Run {report.run_id}", *(f"{name} {value}" for name, value in names.items() if value)]
    )
    lines = {"rollouts": f"{report.scored} scored of {report.rollouts}, on {report.tasks} tasks"}
    if report.graders:
        lines["graded by"] = ", ".join(
            name if count == report.tasks else f"{name} ({count})" for name, count in report.graders.items()
        )
    if report.mean_reward is not None:
        lines["mean reward"] = _mean_reward(report) + (", with the sets weighted" if report.sets else "")
    elif report.scored:
        lines["mean reward"] = "none, since every rollout failed. --failure-reward gives a failure a value."
    total_weight = sum(part.weight for part in report.sets.values())
    for name, part in report.sets.items():
        graders = f", graded by {', '.join(part.graders)}" if part.graders else ""
        lines[f"set {name}"] = (
            f"{_mean_reward(part)}, {part.weight / total_weight:.0%} of the weight, "
            f"{part.scored} scored of {part.rollouts}{graders}"
        )
    if report.excluded and report.mean_reward_with_exclusions is not None:
        lines["with exclusions as failures"] = f"{report.mean_reward_with_exclusions:.3f}"
    if report.retried:
        lines["run twice"] = f"{report.retried}, after an exclusion"
    lines |= {f"pass@{k}": f"{share:.3f}" for k, share in report.pass_at_k.items()}
    # pass^1 is pass@1.
    lines |= {f"pass^{k}": f"{share:.3f}" for k, share in report.pass_hat_k.items() if k > 1}
    if report.sampled_tokens is not None:
        lines["tokens"] = f"{report.sampled_tokens:,} sampled, {report.total_tokens:,} in all"
    if report.malformed_share:
        lines["malformed calls"] = f"in {report.malformed_share:.1%} of turns"
    for problem in report.problems:
        example = f", such as: {problem.example[:300]}" if problem.example else ""
        lines[f"{problem.status}: {problem.cause}"] = f"{problem.count}{example}"
    if report.silent:
        lines["never called the gateway"] = f"{report.silent}. {report.silent_reason}"
    for label, count in report.unused_labels.items():
        lines[f"unused label: {label}"] = f"{count} gave it a reward, and made no call under it"
    table = Table(box=None, show_header=False)
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, value in lines.items():
        table.add_row(Text(printable(name)), Text(printable(value)))
    console.print(Text(printable(title)), table)
    # A table would break the path across lines, and then it could not be copied.
    console.print(Text(printable(f"Settings and rollouts: {report.run.folder}")), soft_wrap=True)
