"""Arrow rows as arrays, checked, for the shims to convert."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolltap.chat import ImageSpan, ShownImage
from rolltap.client import GatewayClient
from rolltap.errors import SetupError
from rolltap.sampling import GREEDY_BELOW, LOGPROB_FLOOR, Sampling, VersionSpan
from rolltap.sessions.rewards import outcome_reward
from rolltap.store.images import read_image
from rolltap.utils.json import Json


@dataclass(frozen=True)
class Row:
    """One training sequence. The arrays have one length, and are unshifted."""

    session_id: str
    label: str
    status: str
    reward: float | None
    token_ids: NDArray[np.int32]
    loss_mask: NDArray[np.uint8]
    logprobs: NDArray[np.float32]
    versions: list[VersionSpan]
    turns: list[Json]
    # Its position in the table that it came from.
    index: int
    # Shaped (positions, layers * top-k), for every token but the last.
    experts: NDArray[np.int16] | None = None
    advantage: float = 0.0
    # What each of its trained tokens' losses is multiplied by.
    weight: float = 0.0
    images: tuple[ImageSpan, ...] = ()
    # One for each of `turns`. Shards of the first release have none.
    replies: Sequence[Json] = ()
    # `reward` without those of its turns.
    outcome_reward: float | None = None
    # Set where its tokens' advantages differ, and `advantage` is then their mean.
    advantages: NDArray[np.float32] | None = None
    # Set for a recorded row: the tokens that no importance weight can correct.
    inexact: NDArray[np.bool_] | None = None

    @property
    def trained_tokens(self) -> int:
        return int(self.loss_mask.sum())

    @property
    def prompt_length(self) -> int:
        """Everything before the first trained token. No trainer takes an empty prompt."""
        return max(int(self.loss_mask.argmax()), 1)

    @property
    def has_turn_rewards(self) -> bool:
        return any(reply["reward"] is not None for reply in self.replies)

    def trained_turns(self) -> list[int]:
        """Their positions in `turns`."""
        return [at for at, turn in enumerate(self.turns) if self.loss_mask[span_of(turn)].any()]

    def token_advantages(self) -> NDArray[np.float32]:
        """One for each token, and 0 for those that are not trained."""
        values = np.float32(self.advantage) if self.advantages is None else self.advantages
        return self.loss_mask.astype(np.float32) * values

    def with_advantages(self, values: NDArray[np.float32]) -> "Row":
        return replace(self, advantages=values, advantage=float(values[self.loss_mask == 1].mean()))

    def without(self, tokens: NDArray[np.bool_]) -> "Row":
        """These tokens stay as context, and are not trained."""
        return replace(self, loss_mask=np.where(tokens, np.uint8(0), self.loss_mask))

    def temperatures(self, default: float) -> NDArray[np.float32]:
        """What each token's logits were divided by for its recorded logprob."""
        values = np.full(len(self.token_ids), default, np.float32)
        for turn in self.turns:
            if (temperature := sampling_of(turn).temperature) is not None:
                is_raw = turn["logprob_mode"] == "raw" or temperature < GREEDY_BELOW
                values[span_of(turn)] = 1 if is_raw else temperature
        return values

    def trained_versions(self) -> list[str | None]:
        spans = (span for span in self.versions if self.loss_mask[span.start : span.end].any())
        return list(dict.fromkeys(span.version for span in spans))

    def oldest_version(self) -> int | None:
        """Of its trained tokens. None if it has none, or if a version is unknown or not a number."""
        versions = self.trained_versions()
        numbers = [int(version) for version in versions if version and version.isdecimal()]
        return min(numbers) if numbers and len(numbers) == len(versions) else None

    def constrained(self) -> NDArray[np.bool_]:
        """The tokens whose logprob was recorded under what no trainer applies, such as a grammar."""
        mask = np.zeros(len(self.token_ids), bool) if self.inexact is None else self.inexact.copy()
        for turn in self.turns:
            sampling = sampling_of(turn)
            if turn["logprob_mode"] != "raw" and (sampling.json_schema or sampling.logit_bias):
                mask[span_of(turn)] = True
        mask[self.loss_mask == 0] = False
        return mask

    def shown_images(self) -> list[ShownImage]:
        """Its images with their bytes, without which it must not be trained."""
        shown = [image for image in self.images if isinstance(image, ShownImage)]
        if len(shown) < len(self.images):
            raise SetupError(f"A row of session {self.session_id} has images. Fetch them with `with_images`.")
        return shown

    def head(self, length: int) -> "Row":
        """Its first tokens. They keep their context, so they stay exact."""
        if self.images and length < len(self.token_ids):
            # It then ends on a trained token, since models refuse a part of an image.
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
        )


def span_of(turn: Json) -> slice:
    return slice(turn["start"], turn["end"])


def sampling_of(turn: Json) -> Sampling:
    return msgspec.json.decode(turn["sampling"] or "{}", type=Sampling)


def rows_of(table: pa.Table) -> list[Row]:
    """Every record, those that train nothing included."""
    rows = []
    columns = ["session_id", "label", "status", "reward", "versions", "turns"]
    columns += [name for name in ("replies", "outcome_reward") if name in table.column_names]
    for index, fields in enumerate(table.select(columns).to_pylist()):
        fields |= {"replies": fields.get("replies") or (), "outcome_reward": outcome_reward(fields)}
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
        rows.append(Row(**fields, token_ids=ids, loss_mask=mask, logprobs=logprobs, index=index))
    return rows


async def with_images(rows: list[Row], source: GatewayClient | str) -> list[Row]:
    """The rows with their images' bytes, each fetched once from a gateway or a store."""

    async def fetch(digest: str) -> bytes:
        if isinstance(source, str):
            return await asyncio.to_thread(read_image, source, digest)
        return await source.image(digest)

    digests = list({image.digest for row in rows for image in row.images})
    files = dict(zip(digests, await asyncio.gather(*map(fetch, digests)), strict=True))
    return [
        replace(row, images=tuple(ShownImage(i.digest, i.start, i.end, files[i.digest]) for i in row.images))
        for row in rows
    ]
