"""Defines the command `rolltap export`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from rolltap.cli.options import ExistingStore
from rolltap.errors import SetupError
from rolltap.utils.json import Json


def export(
    store: ExistingStore,
    output: Annotated[Path, typer.Argument(help="NAME.parquet for whole rows, or NAME.jsonl for chats.")],
    run_id: Annotated[
        list[str] | None, typer.Option(help="Export only this run. Repeat it for more.")
    ] = None,
    step: Annotated[
        list[int] | None, typer.Option(help="Export only this step. Repeat it for more.", min=0)
    ] = None,
    split: Annotated[
        list[str] | None, typer.Option(help="Export only this split. Chats default to train.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            help="Export only this label. Chats default to main, and Parquet to all but side, judge and user."
        ),
    ] = None,
    min_reward: Annotated[float | None, typer.Option(help="Keep rows with at least this reward.")] = None,
    best: Annotated[
        int | None, typer.Option(help="Keep this many of each group's best rollouts.", min=1)
    ] = None,
    distinct: Annotated[
        bool | None,
        typer.Option(
            "--distinct/--keep-duplicates", help="Write each conversation once, as chats do by default."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Shape chats for this model's template, as TRL's trainers need them.")
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file to use in place of that model's template.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a store's rows as Parquet, or its best conversations as JSON Lines to fine-tune on."""
    from rolltap.sessions.records import MAIN_LABEL, UNTRAINED_LABELS
    from rolltap.store.export import RowFilter, write_chats, write_parquet
    from rolltap.store.reader import read
    from rolltap.vision.stored import with_image_urls

    if output.suffix.lower() not in (".parquet", ".jsonl"):
        raise SetupError(f"The name of {output} says no format. End it in .parquet or .jsonl.")
    if output.exists() and not overwrite:
        raise SetupError(f"{output} exists. Choose another name, or pass --overwrite.")
    chats = output.suffix.lower() == ".jsonl"
    if (model and not chats) or (chat_template and not model):
        raise SetupError(
            "--model shapes chats, and --chat-template needs it. Write a .jsonl file with --model."
        )
    shape = _shaper(model, chat_template) if model else lambda chat: chat

    row_filter = RowFilter(read(store, run_id=run_id, step=step), store, by_reply=chats and not model)
    if split or chats:
        row_filter.in_splits(split or ["train"])
    untrained = UNTRAINED_LABELS.difference(label or ())
    if label or chats:
        row_filter.with_labels(label or [MAIN_LABEL])
    else:
        row_filter.without_labels(untrained)
    if model:
        # TRL's trainers know no weights, and would imitate every reply.
        row_filter.without_replies_of(untrained)
    if chats:
        row_filter.finished()
    if min_reward is not None:
        row_filter.at_least(min_reward)
    if best is not None:
        row_filter.best_of_groups(best)
    if chats if distinct is None else distinct:
        row_filter.distinct()

    left_out = ", ".join(f"{count} {reason}" for reason, count in row_filter.left_out.items())
    if not row_filter.table.num_rows:
        where = (" in that run" if run_id else "") + (" at that step" if step else "")
        raise SetupError(f"{store} has no finished rollouts{where}.")
    if not row_filter.indices:
        splits = ", ".join(
            sorted({name or "train" for name in row_filter.table["split"].unique().to_pylist()})
        )
        raise SetupError(f"No row is left: {left_out}. Widen the filters; for --split, there is {splits}.")
    if chats:
        write_chats(row_filter, output, lambda chat: shape(with_image_urls(chat, store)), untrained)
    else:
        write_parquet(row_filter, output)
    print(f"Wrote {len(row_filter.indices)} of {row_filter.table.num_rows} rows to {output}.")
    if left_out:
        print(f"Left out: {left_out}.")
    if chats and not model:
        print("The chats have Chat Completions' shape. For TRL, name the model to train with --model.")


def _shaper(model: str, chat_template: Path | None) -> Callable[[Json], Json]:
    """Return a function that shapes a chat for a model's template, as TRL's trainers need it."""
    from rolltap.chat import TemplateInputs
    from rolltap.protocols.chat_completions.messages import decode_messages
    from rolltap.templates.adapter import MessageAdapter
    from rolltap.templates.loading import load_template

    adapter = MessageAdapter(
        load_template(model, chat_template).renderer.traits, escape=lambda value, role: value
    )

    def shape(chat: Json) -> Json:
        messages = decode_messages([msgspec.Raw(msgspec.json.encode(item)) for item in chat["messages"]])
        tools = adapter.tools(TemplateInputs(msgspec.json.encode(chat.get("tools", [])).decode()))
        shaped: Json = {"messages": adapter.messages(messages, tools, None)}
        if tools:
            # As text, which TRL takes too: a table would give every tool the fields of them all.
            shaped["tools"] = msgspec.json.encode(tools).decode()
        if images := [image.url for message in messages for image in message.images]:
            shaped["images"] = images
        return shaped

    return shape
