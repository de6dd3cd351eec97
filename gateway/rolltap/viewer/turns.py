"""Reads a session's turns from its rows, with their rewards and ratings."""

from collections import defaultdict

import pyarrow as pa

from rolltap.sessions.records import MAIN_LABEL, UNTRAINED_LABELS
from rolltap.sessions.rewards import outcome_reward, reply_named, total
from rolltap.store.rows import trained_turns
from rolltap.utils.json import Json

_COLUMNS = ("turns", "replies", "ratings", "reward", "outcome_reward")


class SessionTurns:
    def __init__(self, table: pa.Table) -> None:
        self._rows = table.select([name for name in _COLUMNS if name in table.column_names]).to_pylist()
        self.by_row = [
            _turns(index, row, trained)
            for index, (row, trained) in enumerate(zip(self._rows, trained_turns(table), strict=True))
        ]
        # The first release stored no replies, so its turns have no numbers.
        numbered = [turn for turns in self.by_row for turn in turns if "number" in turn]
        first_seen = {turn["number"]: turn for turn in reversed(numbered)}
        self._by_number = dict(sorted(first_seen.items()))
        choices = defaultdict(list)
        for number, turn in self._by_number.items():
            choices[turn["id"]].append(number)
        for turn in numbered:
            name, numbers = f"chatcmpl-{turn['id']}", choices[turn["id"]]
            turn["reply_id"] = name if reply_named(name) else None
            turn["choice"] = numbers.index(turn["number"]) if len(numbers) > 1 else None

    def replies(self, row: int) -> list[Json]:
        """Return the turns behind a row's messages. The first may be in other rows, after a rewrite."""
        turns = list(self.by_row[row])
        while turns and (parent := self._by_number.get(turns[0].get("parent"))):
            turns.insert(0, parent)
        return turns

    def parts(self, row: int) -> Json:
        """Return the three sums that add up to a row's reward."""
        turns = self.by_row[row]
        return {
            "outcome": outcome_reward(self._rows[row]),
            "turns": total(None, (turn.get("reward") for turn in turns)),
            "ratings": total(None, (turn["rating"] for turn in turns if turn["trained"])),
        }

    def given(self, field: str) -> list[Json]:
        """Return each `reward` or `rating` that the session's turns have, with a row that shows it."""
        turns = [turn for turn in self._by_number.values() if turn[field] is not None]
        return [{"value": turn[field], "row": turn["row"]} for turn in turns]


def latest_row(table: pa.Table) -> int:
    """Return the row that ends with the last reply that the agent got, preferring the main conversation."""

    def rank(row: Json) -> tuple[object, ...]:
        last, label = row["turns"][-1], row["label"]
        is_delivered = last["finish_reason"] != "abandoned"
        return is_delivered, label == MAIN_LABEL, label not in UNTRAINED_LABELS, last["started_at"]

    if table.num_rows == 1:
        return 0
    rows: list[Json] = table.select(["turns", "label"]).to_pylist()
    return rows.index(max(rows, key=rank))


def _turns(index: int, row: Json, trained: list[bool]) -> list[Json]:
    replies = row.get("replies") or [{}] * len(trained)
    ratings = row.get("ratings") or [None] * len(trained)
    return [
        turn | reply | {"row": index, "trained": is_trained, "rating": rating}
        for turn, reply, is_trained, rating in zip(row["turns"], replies, trained, ratings, strict=True)
    ]
