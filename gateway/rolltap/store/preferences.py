"""Exports single replies: as preference pairs for DPO, or with their users' thumbs for KTO.

Those trainers learn from every token of a completion. So a completion is always one reply of the policy's,
and everything before it, tool results and earlier replies included, is the prompt.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from itertools import chain, compress
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import msgspec

from rolltap.chat import ToolCall
from rolltap.errors import SetupError
from rolltap.sessions.rewards import RewardedTurn, outcome_reward, turn_returns
from rolltap.store.export import RowFilter, output_file
from rolltap.store.rows import group_key
from rolltap.utils.json import Json

_COLUMNS = ["session_id", "group_id", "run_id", "split", "label", "status", "turns", "replies"]
_REWARD_COLUMNS = ["reward", "outcome_reward", "ratings"]
_NOT_WHOLE = "cut off or never received"
_NOT_ONE_REPLY = "with parallel calls that the template cannot write in one reply"


class _Reply(NamedTuple):
    # The index of a row that holds the reply, and the reply's position in that row's messages.
    row: int
    position: int
    # Only the replies of one contest are compared.
    contest: Hashable
    prompt_digest: bytes
    digest: bytes
    turn_return: float | None
    rating: float | None
    is_whole: bool
    has_failed: bool


class Preferences:
    """Turns the replies in the rows that a filter keeps into examples, and counts those that it leaves out.

    Args:
        shape: Gives a chat the shape in which it is written.
    """

    def __init__(self, row_filter: RowFilter, shape: Callable[[Json], Json]) -> None:
        row_filter.not_excluded()
        row_filter.with_replies()
        self._rows = row_filter
        self._shape = shape
        self.left_out: Counter[str] = Counter()
        # The number of thumbs that were up, and that were down.
        self.labels: Counter[bool] = Counter()

    def pairs(self, min_reward: float | None, best: int | None, *, distinct: bool) -> Iterator[Json]:
        """Pair each prompt's best reply with its worst, the second best with the second worst, and so on.

        Replies that are alike count as one, with their mean return. Two rollouts therefore give a pair where
        they part, if it is the policy that parts them.
        """
        replies = self._keep("unscored", list(self._replies()), lambda reply: reply.turn_return is not None)
        prompts: dict[Hashable, list[_Reply]] = defaultdict(list)
        for reply in self._whole(replies):
            prompts[reply.contest, reply.prompt_digest].append(reply)
        written: set[tuple[bytes, ...]] = set()
        for ranked in map(_ranked, prompts.values()):
            if len(ranked) == 1:
                self.left_out["with no other reply to the same prompt in its group"] += len(ranked[0])
                continue
            half = len(ranked) // 2
            if len(ranked) % 2:
                self.left_out["left over in the middle of a ranking"] += len(ranked[half])
            for rank, (better, worse) in enumerate(zip(ranked[:half], reversed(ranked), strict=False)):
                chosen, rejected = better[0], worse[0]
                key = (chosen.prompt_digest, chosen.digest, rejected.digest)
                if _mean_return(better) == _mean_return(worse):
                    reason = "tied"
                elif min_reward is not None and _mean_return(better) < min_reward:
                    reason = "in a pair below the minimum reward"
                elif best is not None and rank >= best:
                    reason = "not among a prompt's best pairs"
                elif distinct and key in written:
                    reason = "duplicate"
                elif example := self._example(chosen=chosen, rejected=rejected):
                    written.add(key)
                    yield example
                    continue
                else:
                    reason = _NOT_ONE_REPLY
                self.left_out[reason] += len(better) + len(worse)

    def thumbs(self, min_reward: float | None, *, distinct: bool) -> Iterator[Json]:
        """Label each rated reply by its rating alone, which is good if above 0, or at least `min_reward`."""
        replies = self._keep("unrated", list(self._replies()), lambda reply: reply.rating is not None)
        if min_reward is None:
            _refuse_scale({reply.rating for reply in replies if reply.rating is not None})
        written: set[tuple[bytes, bytes, bool]] = set()
        for reply in self._whole(replies):
            assert reply.rating is not None
            is_good = reply.rating > 0 if min_reward is None else reply.rating >= min_reward
            key = (reply.prompt_digest, reply.digest, is_good)
            if distinct and key in written:
                self.left_out["duplicate"] += 1
            elif example := self._example(completion=reply):
                written.add(key)
                self.labels[is_good] += 1
                yield example | {"label": is_good}
            else:
                self.left_out[_NOT_ONE_REPLY] += 1

    def _whole(self, replies: list[_Reply]) -> list[_Reply]:
        # A template would end a cut reply with a token that the policy never sampled.
        return self._keep(_NOT_WHOLE, replies, lambda reply: reply.is_whole)

    def _keep(self, reason: str, replies: list[_Reply], passes: Callable[[_Reply], bool]) -> list[_Reply]:
        verdicts = list(map(passes, replies))
        self.left_out.update(reason for verdict in verdicts if not verdict)
        return list(compress(replies, verdicts))

    def _example(self, **completions: _Reply) -> Json | None:
        """Return the replies' prompt with each of them, or None if the shape would make two of one reply."""
        first = next(iter(completions.values()))
        chat = self._rows.chat(first.row)
        prompt = chat["messages"][: first.position]
        shaped = self._shape(chat | {"messages": prompt})
        example = {"prompt": shaped.pop("messages")}
        for name, reply in completions.items():
            message = self._rows.chat(reply.row)["messages"][reply.position]
            *before, last = self._shape(chat | {"messages": [*prompt, message]})["messages"]
            if before != example["prompt"]:
                return None
            example[name] = [last]
        return example | shaped

    def _replies(self) -> Iterator[_Reply]:
        table = self._rows.table
        sessions: dict[str, list[int]] = defaultdict(list)
        for index in self._rows.indices:
            sessions[table["session_id"][index].as_py()].append(index)
        columns = table.select([name for name in _COLUMNS + _REWARD_COLUMNS if name in table.column_names])
        for indices in sessions.values():
            yield from self._session_replies(
                {index: columns.slice(index, 1).to_pylist()[0] for index in indices}
            )

    def _session_replies(self, rows: dict[int, Json]) -> Iterator[_Reply]:
        """Yield each reply of one session once, from a row that has the reply's own label."""
        places: dict[int, tuple[int, int]] = {}
        turns: dict[int, RewardedTurn] = {}
        is_whole: dict[int, bool] = {}
        received = []
        for index, row in rows.items():
            labels = self._rows.reply_labels(index)
            ratings = row.get("ratings") or [None] * len(row["replies"])
            for reply, span, rating in zip(row["replies"], row["turns"], ratings, strict=True):
                number = reply["number"]
                if number in turns or labels[reply["message"]] != row["label"]:
                    continue
                places[number] = index, reply["message"]
                turns[number] = RewardedTurn(
                    number, reply["parent"], row["label"], reply["reward"], rating, outcome_reward(row)
                )
                is_whole[number] = span["finish_reason"] in ("stop", "tool_calls")
                if span["finish_reason"] == "abandoned":
                    self.left_out[_NOT_WHOLE] += 1
                else:
                    received.append(turns[number])
        returns = turn_returns(received)
        has_only_ratings = all(turn.reward is None and turn.outcome_reward is None for turn in received)
        openings = self._openings(rows)
        digests = {index: _digests(self._rows.chat(index)) for index in rows}
        for turn in received:
            index, position = places[turn.number]
            run_id, split, group_id, alone = group_key(rows[index])
            # A rating judges a reply to a prompt wherever it was given, and an app's conversation gets a new
            # session when its first reply is regenerated. Another reward compares only within its group.
            contest = (run_id, split, group_id, None if has_only_ratings else alone, turn.label)
            prompt_digest, digest = digests[index][position]
            yield _Reply(
                index,
                position,
                contest,
                openings.get(turn.number, b"") + prompt_digest,
                digest,
                returns[turn.label].get(turn.number),
                turn.rating,
                is_whole[turn.number],
                rows[index]["status"] == "failed",
            )

    def _openings(self, rows: dict[int, Json]) -> dict[int, bytes]:
        """Return, by turn number, a digest of the tokens that its conversation's first reply followed.

        Only these show what the template's arguments were, such as whether thinking was on.
        """
        parents = {reply["number"]: reply["parent"] for row in rows.values() for reply in row["replies"]}
        openings = {}
        for index, row in rows.items():
            if row["replies"] and row["replies"][0]["parent"] is None:
                prompt = self._rows.table["token_ids"][index].values[: row["turns"][0]["start"]]
                openings[row["replies"][0]["number"]] = hashlib.sha256(prompt.to_numpy().tobytes()).digest()
        for number, parent in sorted(parents.items()):
            if parent in openings:
                openings[number] = openings[parent]
        return openings


def write_examples(examples: Iterator[Json], path: Path) -> int:
    """Write the examples as JSON Lines, and return their number. With none, no file is written."""
    first = next(examples, None)
    if first is None:
        return 0
    count = 0
    with output_file(path) as draft, draft.open("wb") as file:
        for example in chain([first], examples):
            file.write(msgspec.json.encode(example) + b"\n")
            count += 1
    return count


def _refuse_scale(ratings: set[float]) -> None:
    """Refuse ratings that 0 does not divide into good and bad. Only their owner knows what does."""
    if ratings - {0, 1} and min(ratings) >= 0:
        raise SetupError(
            f"The ratings are a scale and not thumbs: the lowest is {min(ratings):g}, and the highest "
            f"{max(ratings):g}. Give the lowest good one as --min-reward."
        )


def _ranked(replies: list[_Reply]) -> list[list[_Reply]]:
    """Gather the equal replies to one prompt, and sort them from the best mean return to the worst."""
    returns = (reply.turn_return for reply in replies if not reply.has_failed)
    lowest = min((value for value in returns if value is not None), default=math.inf)
    alike = defaultdict(list)
    for reply in replies:
        assert reply.turn_return is not None
        # A failure has its group's lowest total, which after partial credit can be above another's return.
        is_capped = reply.has_failed and reply.rating is None and reply.turn_return > lowest
        alike[reply.digest].append(reply._replace(turn_return=lowest) if is_capped else reply)
    return sorted(alike.values(), key=_mean_return, reverse=True)


def _mean_return(replies: list[_Reply]) -> float:
    return mean(reply.turn_return for reply in replies if reply.turn_return is not None)


def _digests(chat: Json) -> list[tuple[bytes, bytes]]:
    """Return two digests for each message: of the tools and messages before it, and of itself.

    They ignore call IDs, which are random, and the spacing of arguments, which a template writes anew.
    """
    before = hashlib.sha256(msgspec.json.encode(chat.get("tools")))
    digests = []
    for message in chat["messages"]:
        calls = [ToolCall("", **call["function"]) for call in message.get("tool_calls", ())]
        plain = [(call.name, call.parsed() or call.arguments) for call in calls]
        encoded = msgspec.json.encode(message | {"tool_calls": plain, "tool_call_id": ""}, order="sorted")
        digests.append((before.digest(), hashlib.sha256(encoded).digest()))
        before.update(encoded)
    return digests
