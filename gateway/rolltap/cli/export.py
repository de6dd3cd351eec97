"""Defines the command `rolltap export`."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
import typer

from rolltap.cli.options import ExistingStore
from rolltap.errors import SetupError
from rolltap.utils.json import Json

if TYPE_CHECKING:
    from rolltap.store.export import RowFilter
    from rolltap.store.preferences import Preferences

_NEEDED = {
    "pairs": "A pair needs two replies to one prompt with unequal rewards, as `eval --attempts 8` gives.",
    "thumbs": "Thumbs are the ratings of single replies. For the rewards of rollouts, use --format pairs.",
}


def export(
    store: ExistingStore,
    output: Annotated[Path, typer.Argument(help="NAME.parquet for whole rows, or NAME.jsonl for examples.")],
    example_format: Annotated[
        Literal["chats", "pairs", "thumbs"] | None,
        typer.Option(
            "--format",
            help="What a .jsonl file holds: chats for SFT (the default), preference pairs for DPO, or rated "
            "replies for KTO.",
        ),
    ] = None,
    run_id: Annotated[
        list[str] | None, typer.Option(help="Export only this run. Repeat it for more.")
    ] = None,
    step: Annotated[
        list[int] | None, typer.Option(help="Export only this step. Repeat it for more.", min=0)
    ] = None,
    split: Annotated[
        list[str] | None, typer.Option(help="Export only this split. JSON Lines defaults to train.")
    ] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(
            help="Export only this label. JSON Lines defaults to main, and Parquet to all but side, judge "
            "and user."
        ),
    ] = None,
    min_reward: Annotated[
        float | None,
        typer.Option(
            help="Keep rows with at least this reward. It is also the least that a pair's chosen reply or a "
            "thumbs up has."
        ),
    ] = None,
    best: Annotated[
        int | None,
        typer.Option(
            help="Keep this many of each group's best rollouts, or each prompt's best pairs.", min=1
        ),
    ] = None,
    distinct: Annotated[
        bool | None,
        typer.Option(
            "--distinct/--keep-duplicates", help="Write each example once, as chats and pairs do by default."
        ),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            help="Shape the examples for this model's template, as TRL's trainers need them. Pairs and "
            "thumbs default to the model that sampled them."
        ),
    ] = None,
    chat_template: Annotated[
        Path | None, typer.Option(help="A Jinja file to use in place of that model's template.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the file if it exists.")] = False,
) -> None:
    """Write a store's rows as Parquet, or its chats, preference pairs or thumbs as JSON Lines to train on."""
    from rolltap.sessions.records import MAIN_LABEL, UNTRAINED_LABELS
    from rolltap.store.export import RowFilter, write_chats, write_parquet
    from rolltap.store.preferences import Preferences, write_examples
    from rolltap.store.reader import read
    from rolltap.vision.stored import with_image_urls

    if output.suffix.lower() not in (".parquet", ".jsonl"):
        raise SetupError(f"The name of {output} says no format. End it in .parquet or .jsonl.")
    if output.exists() and not overwrite:
        raise SetupError(f"{output} exists. Choose another name, or pass --overwrite.")
    is_jsonl = output.suffix.lower() == ".jsonl"
    if example_format and not is_jsonl:
        raise SetupError(f"--format {example_format} writes JSON Lines. End the name in .jsonl.")
    is_for_trl = example_format in ("pairs", "thumbs")
    if (model and not is_jsonl) or (chat_template and not (model or is_for_trl)):
        raise SetupError(
            "--model shapes chats, and --chat-template needs it. Write a .jsonl file with --model."
        )
    if example_format == "thumbs" and best is not None:
        raise SetupError("Thumbs are not ranked. Leave out --best.")
    chats = is_jsonl and example_format in (None, "chats")
    row_filter = RowFilter(read(store, run_id=run_id, step=step), store, by_reply=chats and not model)
    if not row_filter.table.num_rows:
        where = (" in that run" if run_id else "") + (" at that step" if step else "")
        raise SetupError(f"{store} has no finished rollouts{where}.")
    if split or is_jsonl:
        row_filter.in_splits(split or ["train"])
    untrained = UNTRAINED_LABELS.difference(label or ())
    if label or is_jsonl:
        row_filter.with_labels(label or [MAIN_LABEL])
    else:
        row_filter.without_labels(untrained)
    for_model = _shaper(model, chat_template) if model else None

    def shape(chat: Json) -> Json:
        nonlocal for_model
        if for_model is None and is_for_trl:
            for_model = _own_models_shaper(row_filter, chat_template)
        chat = with_image_urls(chat, store)
        return for_model(chat) if for_model else chat

    if example_format in ("pairs", "thumbs"):
        preferences = Preferences(row_filter, shape)
        _require_rows(row_filter)
        if example_format == "pairs":
            examples = preferences.pairs(min_reward, best, distinct=distinct is not False)
        else:
            # Each rating is a vote, so merging the equal ones would shift the balance.
            examples = preferences.thumbs(min_reward, distinct=bool(distinct))
        _report_examples(write_examples(examples, output), example_format, preferences, output)
        if row_filter.left_out:
            print(f"Rows left out: {_listed(row_filter.left_out)}.")
    else:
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
        _require_rows(row_filter)
        if chats:
            write_chats(row_filter, output, shape, untrained)
        else:
            write_parquet(row_filter, output)
        print(f"Wrote {len(row_filter.indices)} of {row_filter.table.num_rows} rows to {output}.")
        if row_filter.left_out:
            print(f"Left out: {_listed(row_filter.left_out)}.")
    if chats and not model:
        print("The chats have Chat Completions' shape. For TRL, name the model to train with --model.")


def _require_rows(row_filter: "RowFilter") -> None:
    if not row_filter.indices:
        splits = sorted({name or "train" for name in row_filter.table["split"].unique().to_pylist()})
        raise SetupError(
            f"No row is left: {_listed(row_filter.left_out)}. Widen the filters; for --split, there is "
            f"{', '.join(splits)}."
        )


def _report_examples(count: int, kind: str, preferences: "Preferences", output: Path) -> None:
    left_out = _listed(preferences.left_out)
    if not count:
        raise SetupError(f"There are no {kind}. Replies left out: {left_out or 'none'}. {_NEEDED[kind]}")
    up, down = preferences.labels[True], preferences.labels[False]
    written = f"{up} thumbs up and {down} down" if kind == "thumbs" else f"{count} pair{'s' * (count > 1)}"
    print(f"Wrote {written} to {output}.")
    if up and not down:
        print("No thumb is down. If the ratings are a scale, give the lowest good one as --min-reward.")
    if left_out:
        print(f"Replies left out: {left_out}.")


def _listed(left_out: Counter[str]) -> str:
    return ", ".join(f"{count} {reason}" for reason, count in left_out.items())


def _own_models_shaper(row_filter: "RowFilter", chat_template: Path | None) -> Callable[[Json], Json]:
    """Return the shaper for the model that sampled the rows."""
    from rolltap.store.rows import NO_TOKENIZER

    stamp = row_filter.table.schema.metadata or {}
    advice = "Name the model to train with --model."
    if b"model" not in stamp or stamp.get(b"tokenizer_digest") == NO_TOKENIZER.encode():
        raise SetupError(f"These rows are from several models, or from a provider's. {advice}")
    try:
        return _shaper(stamp[b"model"].decode(), chat_template)
    except SetupError as error:
        raise SetupError(
            f"Cannot load the template of the model that sampled these rows. {advice} {error}"
        ) from None


def _shaper(model: str, chat_template: Path | None) -> Callable[[Json], Json]:
    """Return a function that shapes a chat for a model's template, as TRL's trainers need it."""
    from rolltap.chat import TemplateInputs
    from rolltap.protocols.chat_completions.messages import decode_messages
    from rolltap.store.export import TEMPLATE_KWARGS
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
        return shaped | ({TEMPLATE_KWARGS: chat[TEMPLATE_KWARGS]} if TEMPLATE_KWARGS in chat else {})

    return shape
