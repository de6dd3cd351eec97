"""Which recorded turns were drawn from a distribution that the trainer cannot score."""

from dataclasses import replace

import numpy as np

from rolltap.sampling import GREEDY_BELOW, ON_POLICY
from rolltap.utils.json import Json
from rolltap_trainers.rows import Row, sampling_of, span_of


def distortion(turn: Json) -> str | None:
    """The parameter that puts an importance weight out of reach, if there is one."""
    sampling = sampling_of(turn)
    temperature = 1 if sampling.temperature is None else sampling.temperature
    if temperature < GREEDY_BELOW:
        return "greedy"
    if temperature != 1 and turn["logprob_mode"] == "raw":
        return "temperature"
    given = sampling.given()
    # Engines take a top_k of 0 as none.
    given["top_k"] = sampling.top_k or -1
    changed = [name for name, neutral in ON_POLICY.items() if given.get(name, neutral) != neutral]
    changed += [name for name in ("logit_bias", "json_schema") if given.get(name)]
    return changed[0] if changed else None


def marked(row: Row) -> tuple[Row, set[str]]:
    """The row with its `inexact` tokens, and the parameters that make them so."""
    mask = np.zeros(len(row.token_ids), bool)
    found = set()
    for at in row.trained_turns():
        if name := distortion(row.turns[at]):
            mask[span_of(row.turns[at])] = True
            found.add(name)
    return replace(row, inexact=mask), found
