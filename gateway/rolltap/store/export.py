"""Exports rows as Parquet, or as chats to fine-tune on, picked by rejection sampling."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rolltap.errors import SetupError
from rolltap.sessions.records import MAIN_LABEL, SCORED
from rolltap.sessions.rewards import total, unrated_reward
from rolltap.store.images import read_image
from rolltap.store.rows import group_key, has_ratings, trained_turns
from rolltap.utils.files import atomic_write
from rolltap.utils.json import Json

TEMPLATE_KWARGS = "chat_template_kwargs"
_BATCH_ROWS = 1024
_BATCH_ROWS_WITH_IMAGES = 32
_IMAGE_FILES = pa.field("image_files", pa.list_(pa.large_binary()))

_Key = tuple[object, ...]


class RowFilter:
    """Narrows a table down, and counts the rows that each rule leaves out.

    A rating counts for its own reply alone, so the rules on rewards judge each reply of a rated row.

    Args:
        by_reply: Keep a rated row if any reply passes, for an output that can leave the others as `context`.
            Otherwise every reply must pass.
    """

    def __init__(self, table: pa.Table, store: str | Path, *, by_reply: bool = False) -> None:
        self._by_reply = by_reply
        self.table = table
        self.store = store
        self.left_out: Counter[str] = Counter()
        columns = ["session_id", "group_id", "run_id", "split", "label", "status", "reward", "turns"]
        self._rows = [row | {"index": index} for index, row in enumerate(table.select(columns).to_pylist())]
        # For each rated row that a rule on rewards has judged, the turns that passed.
        self._passed: dict[int, Collection[int | None]] = {}

    @property
    def indices(self) -> list[int]:
        return [row["index"] for row in self._rows]

    def in_splits(self, splits: Collection[str]) -> None:
        self._keep("of another split", [(row["split"] or "train") in splits for row in self._rows])

    def with_labels(self, labels: Collection[str]) -> None:
        self._keep("of another label", [row["label"] in labels for row in self._rows])

    def without_labels(self, labels: Collection[str]) -> None:
        self._keep("of another label", [row["label"] not in labels for row in self._rows])

    def without_replies_of(self, labels: Collection[str]) -> None:
        """Leave out the rows that hold a reply with one of these labels, even as context."""
        verdicts = [set(self.reply_labels(index).values()).isdisjoint(labels) for index in self.indices]
        self._keep("with a reply of another label", verdicts)

    def finished(self) -> None:
        """Keep what is worth imitating: a completed rollout's conversations that end in a whole reply."""
        self._keep("not completed", [row["status"] == "completed" for row in self._rows])
        ends = [row["turns"][-1]["finish_reason"] if row["turns"] else None for row in self._rows]
        self._keep("without a whole last reply", [end in ("stop", "tool_calls") for end in ends])

    def not_excluded(self) -> None:
        """Keep the rollouts whose rewards say something about the policy."""
        self._keep("excluded or expired", [row["status"] in SCORED for row in self._rows])

    def with_replies(self) -> None:
        """Keep the rows that say which of their messages were sampled. The oldest shards do not."""
        has_column = "replies" in self.table.column_names
        verdicts = [has_column and self.table["replies"][index].is_valid for index in self.indices]
        self._keep("recorded without the places of their replies", verdicts)

    def at_least(self, reward: float) -> None:
        self._scored()
        self._keep("below the minimum reward", self._judge(lambda row, turn, score: score >= reward))

    def best_of_groups(self, count: int | None) -> None:
        """Keep each group's best `count` rollouts under each label, or with None all that tie for the best.

        Otherwise the earlier rollout wins a tie. In a rollout with only ratings, each rated reply competes.
        """
        self._scored()
        groups: dict[_Key, dict[_Key, float]] = defaultdict(dict)
        for row in self._rows:
            for turn, score in row["scores"].items():
                if score is not None:
                    contest, entrant = _entry(row, turn)
                    groups[contest][entrant] = score if row["unrated"] is None else row["unrated"]
        winners: set[tuple[_Key, _Key]] = set()
        for contest, rewards in groups.items():
            ranked = sorted(rewards, key=rewards.__getitem__, reverse=True)
            best = ranked[: count or list(rewards.values()).count(rewards[ranked[0]])]
            winners.update((contest, entrant) for entrant in best)
        self._keep(
            "not among a group's best", self._judge(lambda row, turn, score: _entry(row, turn) in winners)
        )

    def context(self, index: int) -> dict[int, int]:
        """Return a row's replies that are not to be imitated, as positions in its messages by turn number."""
        if index not in self._passed:
            return {}
        replies = self.table["replies"][index].as_py()
        return {
            reply["number"]: reply["message"]
            for reply in replies
            if reply["number"] not in self._passed[index]
        }

    def distinct(self) -> None:
        first: dict[bytes, int] = {}
        self._keep(
            "duplicate",
            [first.setdefault(_digest(self.chat(index)), index) == index for index in self.indices],
        )

    def chat(self, index: int) -> Json:
        messages, tools = (
            msgspec.json.decode(self.table[name][index].as_py()) for name in ("messages", "tools")
        )
        for message in messages:
            message.pop("malformed_call", None)
        chat: Json = {"messages": messages} | ({"tools": tools} if tools else {})
        # If one line has the field, all need it, since TRL fails on the null that would fill the gaps.
        if self._has_template_kwargs:
            chat[TEMPLATE_KWARGS] = msgspec.json.decode(self.table[TEMPLATE_KWARGS][index].as_py() or "{}")
        return chat

    @cached_property
    def _has_template_kwargs(self) -> bool:
        has_column = TEMPLATE_KWARGS in self.table.column_names
        return has_column and any(self.table[TEMPLATE_KWARGS][index].is_valid for index in self.indices)

    def reply_labels(self, index: int) -> dict[int, str]:
        """Return the label of each reply in a row, by its position in the row's messages."""
        if "replies" not in self.table.column_names:
            return {}
        session_id = self.table["session_id"][index].as_py()
        replies = self.table["replies"][index].as_py() or ()
        return {reply["message"]: self._turn_labels[session_id, reply["number"]] for reply in replies}

    @cached_property
    def _turn_labels(self) -> dict[tuple[str, int], str]:
        """Map (session, turn number) to the turn's label.

        Rows keep only their last turn's label, so any other turn takes the label of a turn that follows it.
        """
        rows = self.table.select(["session_id", "label", "replies"]).to_pylist()
        rows = sorted((row for row in rows if row["replies"]), key=lambda row: row["label"] != MAIN_LABEL)
        labels = {(row["session_id"], row["replies"][-1]["number"]): row["label"] for row in rows}
        for row in rows:
            label = row["label"]
            for reply in reversed(row["replies"]):
                label = labels.setdefault((row["session_id"], reply["number"]), label)
        return labels

    def _scored(self) -> None:
        self.not_excluded()
        self._keep("unscored", [row["reward"] is not None for row in self._rows])
        for row in self._rows:
            if "scores" not in row:
                row |= self._scores(row)

    def _scores(self, row: Json) -> Json:
        """Return a row's reward without its ratings, and its scores: by turn number, or one under None."""
        index = row["index"]
        if not (self._trained_turns and self.table["ratings"][index].is_valid):
            return {"unrated": row["reward"], "scores": {None: row["reward"]}}
        cells = {name: self.table[name][index].as_py() for name in ("outcome_reward", "replies", "ratings")}
        unrated = unrated_reward(cells)
        turns = zip(cells["replies"], cells["ratings"], self._trained_turns[index], strict=True)
        scores = {
            reply["number"]: total(unrated, [rating])
            for reply, rating, is_trained in turns
            if is_trained or not self._by_reply
        }
        return {"unrated": unrated, "scores": scores}

    @cached_property
    def _trained_turns(self) -> list[list[bool]] | None:
        return trained_turns(self.table) if has_ratings(self.table) else None

    def _judge(self, passes: Callable[[Json, int | None, float], bool]) -> list[bool]:
        """Drop the scores that do not pass, and say for each row whether it can stay."""
        verdicts = []
        for row in self._rows:
            scores = row["scores"]
            passed = {
                turn: score
                for turn, score in scores.items()
                if score is not None and passes(row, turn, score)
            }
            verdicts.append(bool(passed) and (self._by_reply or len(passed) == len(scores)))
            row["scores"] = passed
            if None not in scores:
                self._passed[row["index"]] = passed
        return verdicts

    def _keep(self, reason: str, verdicts: list[bool]) -> None:
        self.left_out.update(reason for passes in verdicts if not passes)
        self._rows = [row for row, passes in zip(self._rows, verdicts, strict=True) if passes]


def write_parquet(row_filter: RowFilter, path: Path) -> None:
    table = row_filter.table
    wanted = pc.is_in(pa.array(range(table.num_rows)), pa.array(row_filter.indices))
    has_images = "images" in table.column_names and table["images"].null_count < table.num_rows
    schema = table.schema.append(_IMAGE_FILES) if has_images else table.schema
    size = _BATCH_ROWS_WITH_IMAGES if has_images else _BATCH_ROWS
    with output_file(path) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as writer:
        # The table is memory-mapped and may be larger than memory, so write a slice at a time.
        for start in range(0, len(wanted), size):
            if rows := table.slice(start, size).filter(wanted.slice(start, size)):
                writer.write_table(_with_image_files(rows, row_filter.store) if has_images else rows)


def write_chats(
    row_filter: RowFilter, path: Path, shape: Callable[[Json], Json], untrained: Collection[str]
) -> None:
    """Write each row as a chat. Its context, and a reply with an `untrained` label, gets a weight of 0."""
    with output_file(path) as draft, draft.open("wb") as file:
        for index in row_filter.indices:
            chat = row_filter.chat(index)
            context = row_filter.context(index).values()
            for position, label in row_filter.reply_labels(index).items():
                if label in untrained or position in context:
                    chat["messages"][position]["weight"] = 0
            file.write(msgspec.json.encode(shape(chat)) + b"\n")


def _with_image_files(rows: pa.Table, store: str | Path) -> pa.Table:
    files = [
        spans and [read_image(store, span["digest"]) for span in spans]
        for spans in rows["images"].to_pylist()
    ]
    return rows.append_column(_IMAGE_FILES, pa.array(files, _IMAGE_FILES.type))


def _entry(row: Json, turn: int | None) -> tuple[_Key, _Key]:
    """Return the contest that a turn is in, and who stands for it: itself if rated, or else its rollout."""
    entrant = (row["session_id"], turn if row["unrated"] is None else None)
    return (*group_key(row), row["label"], entrant if row["group_id"] is None else None), entrant


def _digest(chat: Json) -> bytes:
    """Hash a chat without its call IDs, which are random and would hide duplicates."""
    for message in chat["messages"]:
        message.pop("tool_call_id", None)
        for call in message.get("tool_calls", ()):
            del call["id"]
    return hashlib.sha256(msgspec.json.encode(chat, order="sorted")).digest()


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path, durable=False) as draft:
            yield draft
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error}. Choose another place.") from None
