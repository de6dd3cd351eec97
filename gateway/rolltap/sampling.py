"""This module defines the sampling parameters, and the logprobs and weight versions that sampling yields."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

# "raw" logprobs are the model's own. "temperature" ones come after temperature, penalties, bias and any
# grammar, but before top-p, top-k and min-p. "processed" ones come after those too.
LogprobMode = Literal["raw", "temperature", "processed"]

# With "append", earlier replies stay in the context as they were sampled. With "template", they are rendered
# again, as a plain server would do.
History = Literal["append", "template"]

# These are the likeliest tokens at one position, as (token ID, logprob).
Alternatives = list[tuple[int, float]]

# Engines write this, or less, in place of a logprob that is NaN or minus infinity.
LOGPROB_FLOOR = -9999.0
# Below this temperature, engines take the likeliest token and report raw logprobs.
GREEDY_BELOW = 1e-6

# No trainer applies these, so logprobs that they have shaped cannot be compared with a trainer's.
CONSTRAINTS = ("logit_bias", "json_schema")
CUT_OFFS = ("top_p", "top_k", "min_p")

Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(min_length=1, max_length=1000)]


class Sampling(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """These are the sampling parameters. None leaves a value to the layer below, as in `under`."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=2)] | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Annotated[tuple[StopString, ...], Meta(max_length=4096)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    json_schema: str | None = None

    def given(self) -> dict[str, object]:
        """Return the parameters that are set, by name."""
        return {name: value for name, value in structs.asdict(self).items() if value is not None}

    def adjustments(self, mode: LogprobMode = "processed") -> list[str]:
        """Return the parameters, other than temperature, that shape logprobs of this mode."""
        # To an engine, a top_k of 0 means no limit.
        values = self.given() | {"top_k": self.top_k or -1}
        names = [name for name, neutral in ON_POLICY.items() if values.get(name, neutral) != neutral]
        names += [name for name in CONSTRAINTS if values.get(name)]
        if mode == "processed":
            return names
        return [] if mode == "raw" else [name for name in names if name not in CUT_OFFS]

    @property
    def is_replayable(self) -> bool:
        """Say whether the sampling has a cut-off, and masks are all that a trainer needs to reproduce it."""
        names = self.adjustments()
        is_greedy = self.top_k == 1 or (self.temperature is not None and self.temperature < GREEDY_BELOW)
        return bool(names) and not is_greedy and all(name in CUT_OFFS for name in names)

    def logprob_temperature(self, mode: LogprobMode, default: float = 1) -> float:
        """Return the temperature that the logits were divided by, for logprobs of this mode."""
        if self.temperature is None:
            return default
        return 1 if mode == "raw" or self.temperature < GREEDY_BELOW else self.temperature

    def under(self, *layers: "Sampling | None") -> "Sampling":
        """Return these parameters merged with the layers, where each later layer takes precedence."""
        merged = self
        for layer in layers:
            if layer is not None:
                merged = structs.replace(merged, **layer.given())
        return merged


NEUTRAL = Sampling(temperature=1.0, top_p=1.0)
# A trainer's logprobs assume these values, whatever an agent asks for.
ON_POLICY: dict[str, object] = {
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}


class VersionSpan(Struct, frozen=True):
    """A span gives the policy version that sampled the tokens from `start` up to `end`. None is unknown."""

    start: int
    end: int
    version: str | None


class SamplingMask(Struct, frozen=True, gc=False):
    """A mask holds the tokens that top-p, top-k and min-p left at one position."""

    ids: list[int]
    # The sampled token's logprob among those alone.
    logprob: float
