"""Gives `--loss sft` its batches: a store's best rollouts, or a file of chats."""

import hashlib
import logging
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from rolltap.errors import SetupError
from rolltap.sessions.records import untrained_labels
from rolltap.store.export import RowFilter
from rolltap.store.reader import join
from rolltap.templates.loading import model_window, tokenizer_digest
from rolltap.train_config import UNLIMITED, FromExamples, TrainConfig
from rolltap.vision.stored import with_image_urls
from rolltap_trainers.groups import only_turns
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.rows import Row, rows_of, with_images
from rolltap_trainers.sources.base import Batch, reasons
from rolltap_trainers.sources.chat_files import chat_records, read_chat
from rolltap_trainers.sources.chat_rows import Chat, ChatRenderer, Notes
from rolltap_trainers.sources.index import Index

logger = logging.getLogger("rolltap")

_MAX_DEFAULT_VAL_SIZE = 128
_MAX_ERRORS_SHOWN = 10
_NOT_RENDERED = "not fit for the chat template"


class _Example(NamedTuple):
    """A chat or a rollout, as the rows to train."""

    origin: str
    # The examples of one task are kept on one side of the validation split, where its size allows.
    task: str
    rows: list[Row]


class ExampleSource:
    def __init__(self, config: TrainConfig[Any], source: FromExamples, reporter: Reporter) -> None:
        self._config = config
        self._source = source
        self._reporter = reporter
        self._left_out: Counter[str] = Counter()
        self._notes = Notes()
        self._examples: list[_Example] = []
        self.held_out: list[Row] = []

    async def start(self) -> Self:
        """Read every example, and hold some out for validation."""
        with TemporaryDirectory() as image_folder:
            renderer = ChatRenderer(self._config.driver.server, Path(image_folder), self._notes)
            read = self._chats if Path(self._source.path).is_file() else self._best_rollouts  # noqa: ASYNC240
            examples = self._within_window(await read(renderer))
        self._notes.log()
        left_out = f" Left out: {reasons(self._left_out)}." if self._left_out else ""
        if not examples:
            raise SetupError(
                f"{self._source.path} has no example to learn from.{left_out} "
                "Check --max-length, and for a store --min-reward, --from-run and --from-split."
            )
        self._examples, held_out = self._split(examples)
        self.held_out = [row for example in held_out for row in example.rows]
        self._reporter.say(
            f"{len(self._examples)} examples to train, and {len(held_out)} held out.{left_out}"
        )
        return self

    async def take(self, step: int) -> Batch | None:
        config = self._config
        count = len(self._examples)
        parts = max(round(count / (config.groups * config.group_size)), 1)
        epoch, part = divmod(step, parts)
        if epoch and config.steps == UNLIMITED:
            return None
        order = np.random.default_rng([config.seed, epoch]).permutation(count)
        rows = [row for index in order[part::parts] for row in self._examples[index].rows]
        weight = 1 / sum(row.trained_tokens for row in rows)
        return Batch([replace(row, weight=weight) for row in rows])

    def _within_window(self, examples: list[_Example]) -> list[_Example]:
        """Cut each row to the longest length that is trained, and leave out those with no reply in that."""
        limit = self._config.driver.max_length or model_window(self._config.model)
        fitting = []
        for number, example in enumerate(examples):
            rows = []
            for whole in example.rows:
                row = whole.head(limit) if limit else whole
                if row.trained_tokens:
                    # A row with no turns is scored at temperature 1.
                    rows.append(replace(row, session_id=str(number), turns=()))
                    if row.is_cut:
                        self._notes.add(f"A row is cut to {limit} tokens", example.origin)
                else:
                    self._left_out["too long"] += 1
                    self._notes.add(f"A row has no reply in its first {limit} tokens", example.origin)
            if rows:
                fitting.append(example._replace(rows=rows))
        return fitting

    def _split(self, examples: list[_Example]) -> tuple[list[_Example], list[_Example]]:
        """Return the examples to train, and those to hold out: `--val-size` of them, or about a tenth."""
        config = self._config
        # With --val-tasks, --val-size counts those tasks.
        asked = None if config.val_tasks else config.val_size
        size = min(len(examples) // 10, _MAX_DEFAULT_VAL_SIZE) if asked is None else asked
        if size >= len(examples):
            raise SetupError(
                f"Every example is held out for validation: --val-size is {size}, and {self._source.path} "
                f"has {len(examples)}. Lower --val-size."
            )
        if not size and asked is None and not config.val_tasks:
            logger.warning(
                "There will be no validation: a tenth of the examples is held out, and %s has only %d. "
                "Give --val-size or --val-tasks, or --val-size 0 to train without it.",
                self._source.path,
                len(examples),
            )
        by_task: dict[str, list[_Example]] = defaultdict(list)
        for example in examples:
            by_task[example.task].append(example)
        trained: list[_Example] = []
        held_out: list[_Example] = []
        tasks = sorted(by_task, key=lambda task: hashlib.sha256(f"{config.seed} {task}".encode()).digest())
        for task in tasks:
            fits = len(held_out) + len(by_task[task]) <= size
            (held_out if fits else trained).extend(by_task[task])
        missing = size - len(held_out)
        if missing and (asked or not held_out):
            logger.warning(
                "%d of the %d held-out examples share a prompt with trained ones, so val_loss may be low.",
                missing,
                size,
            )
            order = np.random.default_rng(config.seed).permutation(len(trained))
            held_out += [trained[index] for index in order[:missing]]
            trained = [trained[index] for index in order[missing:]]
        return trained, held_out

    async def _chats(self, renderer: ChatRenderer) -> list[_Example]:
        """Return a file's chats, or raise an error that names those that cannot be trained."""
        path = Path(self._source.path)
        examples, errors = [], []
        for origin, record in chat_records(path):
            try:
                chat = read_chat(origin, record, path.parent, self._notes)
                rows = await renderer.rows(chat)
            except SetupError as error:
                errors.append(str(error))
                continue
            prompt = [(message["role"], message["content"]) for message in chat.messages[: min(chat.trained)]]
            examples.append(_Example(origin, msgspec.json.encode(prompt).decode(), rows))
        if len(errors) > _MAX_ERRORS_SHOWN:
            errors[_MAX_ERRORS_SHOWN:] = [f"{len(errors) - _MAX_ERRORS_SHOWN} more chats cannot be trained."]
        if errors:
            raise SetupError("\n".join(errors))
        return examples

    async def _best_rollouts(self, renderer: ChatRenderer) -> list[_Example]:
        """Return each group's best completed rollouts that reach the minimum reward."""
        config, store = self._config, self._source.path
        untrained = untrained_labels(config.driver.skip_labels, config.driver.train_labels)
        index = Index(store, self._source.from_runs, self._source.splits, untrained)
        entries = index.refresh()
        self._left_out.update(entry.skip_reason for entry in entries if entry.skip_reason)
        table = join(index.load([entry for entry in entries if not entry.skip_reason]))
        row_filter = RowFilter(table, store, by_reply=True)
        row_filter.without_labels(untrained)
        row_filter.finished()
        min_reward = self._source.min_reward
        row_filter.at_least(np.nextafter(0, 1) if min_reward is None else min_reward)
        row_filter.best_of_groups(None)
        self._left_out += row_filter.left_out
        imitated: set[tuple[str, int]] = set()
        examples: dict[str, _Example] = {}
        rows = rows_of(table)
        for position in row_filter.indices:
            row = rows[position]
            if context := row_filter.context(position):
                row = only_turns(row, {turn.number for turn in row.turns} - context.keys())
            entry = index.entries[row.session_id]
            origin = f"session {row.session_id}"
            if entry.tokenizer == tokenizer_digest(config.model):
                rendered = await with_images([row], store)
            else:
                try:
                    rendered = await renderer.rows(_chat_of(origin, row_filter, row, imitated))
                except SetupError as error:
                    # A store cannot be corrected as a file can, so one such rollout must not stop the run.
                    if not self._left_out[_NOT_RENDERED]:
                        logger.warning("A rollout is left out: %s", error)
                    self._left_out[_NOT_RENDERED] += 1
                    continue
            example = examples.setdefault(origin, _Example(origin, entry.task_id or entry.session_id, []))
            example.rows.extend(rendered)
        return list(examples.values())


def _chat_of(origin: str, row_filter: RowFilter, row: Row, imitated: set[tuple[str, int]]) -> Chat:
    """Return a row as a chat, and add the turns that it trains to `imitated`.

    Examples in the prompt, turns of another label, turns that an earlier row trains and the replies of a
    rated row that fall short are only context.
    """
    chat = with_image_urls(row_filter.chat(row.index), str(row_filter.store))
    labels = row_filter.reply_labels(row.index)
    context = row_filter.context(row.index)
    turns = {
        position: (row.session_id, turn.number)
        for position, turn in zip(labels, row.turns, strict=False)
        if turn.number not in context
    }
    trained = [
        position for position, turn in turns.items() if labels[position] == row.label and turn not in imitated
    ]
    imitated.update(turns[position] for position in trained)
    if not labels:
        # Some shards do not say which messages were sampled. The first never was.
        roles = [message["role"] for message in chat["messages"]]
        trained = [position for position, role in enumerate(roles) if position and role == "assistant"]
    return Chat(origin, chat["messages"], chat.get("tools", []), trained)
