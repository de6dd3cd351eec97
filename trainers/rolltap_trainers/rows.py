"""Arrow rows as arrays, checked, for the shims to convert."""

import asyncio
from dataclasses import dataclass, replace

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rolltap.chat import ImageSpan, ShownImage
from rolltap.client import GatewayClient
from rolltap.errors import SetupError
from rolltap.sampling import LOGPROB_FLOOR, Sampling, VersionSpan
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

    @property
    def trained_tokens(self) -> int:
        return int(self.loss_mask.sum())

    @property
    def prompt_length(self) -> int:
        """Everything before the first trained token. No trainer takes an empty prompt."""
        return max(int(self.loss_mask.argmax()), 1)

    def trained_versions(self) -> list[str | None]:
        spans = (span for span in self.versions if self.loss_mask[span.start : span.end].any())
        return list(dict.fromkeys(span.version for span in spans))

    def oldest_version(self) -> int | None:
        """Of its trained tokens. None if it has none, or if a version is unknown or not a number."""
        versions = self.trained_versions()
        numbers = [int(version) for version in versions if version and version.isdecimal()]
        return min(numbers) if numbers and len(numbers) == len(versions) else None

    def constrained(self) -> NDArray[np.bool_]:
        """The tokens whose logprob was recorded under a grammar or a logit bias, which no trainer applies."""
        mask = np.zeros(len(self.token_ids), bool)
        for turn in self.turns:
            sampling = msgspec.json.decode(turn["sampling"] or "{}", type=Sampling)
            if turn["logprob_mode"] != "raw" and (sampling.json_schema or sampling.logit_bias):
                mask[turn["start"] : turn["end"]] = True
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
        )


def rows_of(table: pa.Table) -> list[Row]:
    """Every record, those that train nothing included."""
    rows = []
    for index, fields in enumerate(
        table.select(["session_id", "label", "status", "reward", "versions", "turns"]).to_pylist()
    ):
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


async def with_images(rows: list[Row], gateway: GatewayClient) -> list[Row]:
    """The rows with their images' bytes, each fetched once."""
    digests = list({image.digest for row in rows for image in row.images})
    files = dict(zip(digests, await asyncio.gather(*map(gateway.image, digests)), strict=True))
    return [
        replace(row, images=tuple(ShownImage(i.digest, i.start, i.end, files[i.digest]) for i in row.images))
        for row in rows
    ]
