"""Reads a store's rows as checked arrays, each row with its turns."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolltap.chat import ImageSpan, ShownImage
from rolltap.client import GatewayClient
from rolltap.errors import SetupError
from rolltap.sampling import CONSTRAINTS, GREEDY_BELOW, LOGPROB_FLOOR, LogprobMode, Sampling, VersionSpan
from rolltap.sessions.records import MAIN_LABEL
from rolltap.sessions.rewards import outcome_reward
from rolltap.store.images import read_image
from rolltap.utils.json import Json


class TurnSpan(NamedTuple):
    """A span says where one turn lies in a row, and how the turn was sampled."""

    tokens: slice
    # The turn's number in its session, and the number of the turn that it continues.
    number: int = 0
    parent: int | None = None
    reward: float | None = None
    sampling: Sampling = Sampling()
    logprob_mode: LogprobMode = "raw"
    finish_reason: str = "stop"
    # A rating judges this reply alone. Unlike a reward, it is no part of an earlier turn's return.
    rating: float | None = None
    # Whether the trainer scores each of the turn's tokens among the IDs of its sampling mask alone.
    is_replayed: bool = False

    @property
    def inexact_parameter(self) -> str | None:
        """Return the sampling parameter for which no importance weight can correct, if there is one."""
        if self.is_replayed:
            return None
        temperature = 1 if self.sampling.temperature is None else self.sampling.temperature
        if temperature < GREEDY_BELOW:
            return "greedy"
        if temperature != 1 and self.logprob_mode == "raw":
            return "temperature"
        return next(iter(self.sampling.adjustments()), None)

    @property
    def is_constrained(self) -> bool:
        return any(name in CONSTRAINTS for name in self.sampling.adjustments(self.logprob_mode))


class Masks(NamedTuple):
    """These are the sampling masks of a sequence of tokens. A token whose size is 0 has none."""

    # The IDs of each mask follow those of the one before.
    ids: NDArray[np.int32]
    sizes: NDArray[np.int32]
    # Each token's logprob among the IDs of its mask.
    logprobs: NDArray[np.float32]

    def of_tokens(self, chosen: NDArray[np.bool_]) -> "Masks":
        return Masks(self.ids[np.repeat(chosen, self.sizes)], self.sizes[chosen], self.logprobs[chosen])

    def head(self, length: int) -> "Masks":
        return self.of_tokens(np.arange(len(self.sizes)) < length)

    def fit(self, token_ids: NDArray[np.int32]) -> bool:
        """Say whether the arrays line up with these tokens, and each mask holds its own token."""
        if not len(self.sizes) == len(self.logprobs) == len(token_ids):
            return False
        if (self.sizes < 0).any() or self.sizes.sum() != len(self.ids):
            return False
        owners = np.repeat(np.arange(len(token_ids), dtype=np.int32), self.sizes)
        holders = np.unique(owners[self.ids == token_ids[owners]])
        return len(holders) == np.count_nonzero(self.sizes) and bool((self.logprobs > LOGPROB_FLOOR).all())


@dataclass(frozen=True)
class Row:
    """A row is one training sequence. Its arrays have the same length, and are not shifted."""

    session_id: str
    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.uint8]
    logprobs: NDArray[np.float32]
    turns: Sequence[TurnSpan] = ()
    versions: Sequence[VersionSpan] = ()
    label: str = MAIN_LABEL
    status: str = "completed"
    reward: float | None = None
    # The outcome's reward is `reward` less the rewards of the row's turns.
    outcome_reward: float | None = None
    # The row's position in the table that it came from.
    index: int = 0
    # The routed experts of every token but the last, shaped (positions, layers * top-k).
    experts: NDArray[np.int16] | None = None
    images: tuple[ImageSpan, ...] = ()
    # In a row from a store, this marks the tokens that no importance weight can correct.
    inexact: NDArray[np.bool_] | None = None
    # These are as recorded. They change a token's logprob only in a turn that `is_replayed`.
    masks: Masks | None = None

    advantage: float = 0.0
    # Each token's advantage, if they differ. `advantage` is then their mean over the trained tokens.
    advantages: NDArray[np.float32] | None = None
    # Each trained token's loss is multiplied by this weight.
    weight: float = 0.0
    # Whether all the returns in the row's group were equal, so that its advantage is 0.
    is_uniform: bool = False
    is_cut: bool = False
    skip_reason: str | None = None

    @classmethod
    def placeholder(cls, session_id: str, reward: float | None, trained_tokens: int = 0) -> Self:
        """Return a row with this reward and number of trained tokens, for a caller with no real tokens."""
        mask = (np.arange(trained_tokens + 2) >= 2).astype(np.uint8)
        arrays = (np.zeros(len(mask), np.int32), mask, np.zeros(len(mask), np.float32))
        turns = [TurnSpan(slice(2, len(mask)))] if trained_tokens else []
        return cls(session_id, *arrays, turns, reward=reward, outcome_reward=reward)

    @property
    def trained_tokens(self) -> int:
        return int(self.loss_mask.sum())

    @property
    def prompt_length(self) -> int:
        """Count the tokens before the first trained one: at least 1, as trainers refuse empty prompts."""
        return max(int(self.loss_mask.argmax()), 1)

    @property
    def has_turn_rewards(self) -> bool:
        return any(turn.reward is not None for turn in self.turns)

    @property
    def is_scored(self) -> bool:
        """Say whether the outcome or a trained turn has a reward. `reward` also counts the other turns'."""
        turn_rewards = [value for turn in self.trained_turns() for value in (turn.reward, turn.rating)]
        return any(reward is not None for reward in (self.outcome_reward, *turn_rewards))

    def trained_turns(self) -> list[TurnSpan]:
        return [turn for turn in self.turns if self.loss_mask[turn.tokens].any()]

    def token_advantages(self) -> NDArray[np.float32]:
        """Return each token's advantage, which is 0 for a token that is not trained."""
        values = np.float32(self.advantage) if self.advantages is None else self.advantages
        return self.loss_mask.astype(np.float32) * values

    def with_advantages(self, values: NDArray[np.float32]) -> "Row":
        return replace(self, advantages=values, advantage=float(values[self.loss_mask == 1].mean()))

    def without(self, tokens: NDArray[np.bool_]) -> "Row":
        """Return a copy in which these tokens are only context, and are not trained."""
        return replace(self, loss_mask=np.where(tokens, np.uint8(0), self.loss_mask))

    def with_zero_rewards(self) -> "Row":
        turns = [turn._replace(reward=None, rating=None) for turn in self.turns]
        return replace(self, reward=0.0, outcome_reward=0.0, turns=turns)

    def with_inexact_marked(self) -> "Row":
        """Return a copy for a trainer that replays sampling masks, marking the turns that stay inexact."""
        turns = [turn._replace(is_replayed=self._can_replay(turn)) for turn in self.turns]
        inexact = self._mask([turn for turn in turns if turn.inexact_parameter])
        return replace(self, turns=turns, inexact=inexact)

    def replayed_masks(self) -> Masks:
        """Return each trained token's mask. One that is not replayed has none, and its plain logprob."""
        trained = self.loss_mask == 1
        sizes, logprobs = np.zeros(len(trained), np.int32), self.logprobs
        ids = np.empty(0, np.int32)
        if self.masks is not None:
            replayed = self._mask([turn for turn in self.turns if turn.is_replayed])
            ids, sizes[replayed], _ = self.masks.of_tokens(replayed)
            logprobs = np.where(replayed, self.masks.logprobs, logprobs)
        return Masks(ids, sizes[trained], logprobs[trained])

    def temperatures(self, default: float) -> NDArray[np.float32]:
        """Return the temperature at which each token's recorded logprob was computed."""
        values = np.full(len(self.token_ids), default, np.float32)
        for turn in self.turns:
            mode = "processed" if turn.is_replayed else turn.logprob_mode
            values[turn.tokens] = turn.sampling.logprob_temperature(mode, default)
        return values

    def trained_versions(self) -> list[str | None]:
        spans = (span for span in self.versions if self.loss_mask[span.start : span.end].any())
        return list(dict.fromkeys(span.version for span in spans))

    def oldest_version(self) -> int | None:
        """Return the oldest policy version among the trained tokens.

        Return None if no token is trained, or if a version is unknown or not a number.
        """
        versions = self.trained_versions()
        numbers = [int(version) for version in versions if version and version.isdecimal()]
        return min(numbers) if numbers and len(numbers) == len(versions) else None

    def is_older_than(self, version: int) -> bool:
        """Say whether a trained token has an earlier version, or one that is unknown or not a number."""
        oldest = self.oldest_version()
        return bool(self.trained_tokens) and (oldest is None or oldest < version)

    def constrained(self) -> NDArray[np.bool_]:
        """Mark the tokens that were sampled under a constraint that no trainer applies, like a grammar."""
        mask = self._mask([turn for turn in self.turns if turn.is_constrained])
        return mask if self.inexact is None else mask | (self.inexact & (self.loss_mask == 1))

    def shown_images(self) -> list[ShownImage]:
        """Return the row's images with their bytes. Refuse the row if these have not been fetched."""
        shown = [image for image in self.images if isinstance(image, ShownImage)]
        if len(shown) < len(self.images):
            raise SetupError(f"A row of session {self.session_id} has images. Fetch them with `with_images`.")
        return shown

    def head(self, length: int) -> "Row":
        """Return the row cut to its first tokens. They keep their context, so they stay exact."""
        if self.images and length < len(self.token_ids):
            # Models refuse a part of an image, so the cut row must end on a trained token.
            length = int(np.flatnonzero(self.loss_mask[:length]).max(initial=0)) + 1
        return replace(
            self,
            token_ids=self.token_ids[:length],
            loss_mask=self.loss_mask[:length],
            logprobs=self.logprobs[:length],
            experts=None if self.experts is None else self.experts[: length - 1],
            images=tuple(image for image in self.images if image.end <= length),
            advantages=None if self.advantages is None else self.advantages[:length],
            inexact=None if self.inexact is None else self.inexact[:length],
            masks=None if self.masks is None else self.masks.head(length),
            is_cut=self.is_cut or length < len(self.token_ids),
        )

    def _can_replay(self, turn: TurnSpan) -> bool:
        has_masks = self.masks is not None and bool(self.masks.sizes[turn.tokens].all())
        return has_masks and turn.sampling.is_replayable

    def _mask(self, turns: list[TurnSpan]) -> NDArray[np.bool_]:
        """Mark the trained tokens of these turns."""
        mask = np.zeros(len(self.token_ids), bool)
        for turn in turns:
            mask[turn.tokens] = self.loss_mask[turn.tokens]
        return mask


def rows_of(table: pa.Table) -> list[Row]:
    """Return every row of a table, including the rows that have no trained token."""
    rows = []
    columns = ["session_id", "label", "status", "reward", "versions", "turns"]
    columns += [name for name in ("replies", "outcome_reward", "ratings") if name in table.column_names]
    for index, fields in enumerate(table.select(columns).to_pylist()):
        fields["outcome_reward"] = outcome_reward(fields)
        fields["turns"] = _turns(
            fields["turns"], fields.pop("replies", None), fields.pop("ratings", None), index
        )
        ids, mask, logprobs = (
            table[name][index].values.to_numpy() for name in ("token_ids", "loss_mask", "logprobs")
        )
        if not len(ids) == len(mask) == len(logprobs) or mask[:1].any():
            raise SetupError(
                f"A row of session {fields['session_id']} is damaged: its arrays do not line up."
            )
        if not (logprobs > LOGPROB_FLOOR).all():
            raise SetupError(
                f"A row of session {fields['session_id']} has a logprob that stands in for NaN or minus "
                "infinity. Leave out the sessions that `rolltap verify` names."
            )
        fields["versions"] = [VersionSpan(**span) for span in fields["versions"]]
        if (routed := table["routed_experts"][index]).is_valid:
            fields["experts"] = routed.values.to_numpy().reshape(len(ids) - 1, -1)
        if "images" in table.column_names:
            fields["images"] = tuple(ImageSpan(**span) for span in table["images"][index].as_py() or ())
        if "sampling_masks" in table.column_names and (stored := table["sampling_masks"][index]).is_valid:
            fields["masks"] = Masks(*(stored[name].values.to_numpy() for name in Masks._fields))
            if not fields["masks"].fit(ids):
                raise SetupError(
                    f"A row of session {fields['session_id']} is damaged: its sampling masks do not fit its "
                    "tokens."
                )
        rows.append(Row(**fields, token_ids=ids, loss_mask=mask, logprobs=logprobs, index=index))
    return rows


def _turns(
    turns: list[Json], replies: list[Json] | None, ratings: list[float | None] | None, row_index: int
) -> list[TurnSpan]:
    if not replies:
        # Some shards have no `replies`. Their turns get numbers that no other row has.
        numbers = range(row_index << 32, (row_index << 32) + len(turns))
        replies = [{"number": number, "parent": number - 1, "reward": None} for number in numbers]
    return [
        TurnSpan(
            slice(turn["start"], turn["end"]),
            reply["number"],
            reply["parent"],
            reply["reward"],
            msgspec.json.decode(turn["sampling"] or "{}", type=Sampling),
            turn["logprob_mode"],
            turn["finish_reason"],
            rating,
        )
        for turn, reply, rating in zip(turns, replies, ratings or [None] * len(turns), strict=True)
    ]


async def with_images(rows: list[Row], source: GatewayClient | str) -> list[Row]:
    """Return the rows with their images' bytes. Each image is fetched once, from a gateway or a store."""

    async def fetch(digest: str) -> bytes:
        if isinstance(source, str):
            return await asyncio.to_thread(read_image, source, digest)
        return await source.image(digest)

    digests = list({image.digest for row in rows for image in row.images})
    files = dict(zip(digests, await asyncio.gather(*map(fetch, digests)), strict=True))

    def shown(image: ImageSpan) -> ShownImage:
        return ShownImage(image.digest, image.start, image.end, files[image.digest])

    return [replace(row, images=tuple(map(shown, row.images))) for row in rows]
