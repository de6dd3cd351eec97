"""Measures what an engine's logprobs mean, since no route of SGLang or vLLM says so."""

import math
from contextlib import aclosing

import numpy as np
from msgspec import structs

from rolltap.engines.base import PROBE, Engine
from rolltap.errors import EngineUnavailable
from rolltap.sampling import NEUTRAL, LogprobMode, Sampling

# A model expects a pattern to go on, so its likeliest tokens are far apart.
_PROMPT = np.tile(PROBE.prompt, 4)
# This is the highest temperature that vLLM takes.
_HOT = 2
_RANKS = 5
# In bfloat16 a logit can move by a quarter between calls, which would distort a smaller spread.
_LEAST_SPREAD = 1


async def measure_logprob_mode(engine: Engine) -> LogprobMode | None:
    """Compare one position's likeliest tokens under three samplings. Return None if that is unclear."""
    plain = await _likeliest(engine, _RANKS, Sampling())
    if len(plain) < _RANKS or (spread := plain[0] - plain[-1]) < _LEAST_SPREAD:
        return None
    hot = await _likeliest(engine, _RANKS, Sampling(temperature=_HOT))
    if len(hot) < _RANKS:
        return None
    shrinkage = (hot[0] - hot[-1]) / spread
    if math.isclose(shrinkage, 1, abs_tol=0.2):
        return "raw"
    if not math.isclose(shrinkage, 1 / _HOT, abs_tol=0.2):
        return None
    top_two = await _likeliest(engine, 2, Sampling(temperature=_HOT, top_k=2))
    # Top-k renormalises, which removes the other tokens' probability mass.
    others_before, others_after = (1 - sum(map(math.exp, top[:2])) for top in (hot, top_two))
    return "processed" if others_after < others_before / 2 else "temperature"


async def _likeliest(engine: Engine, count: int, sampling: Sampling) -> list[float]:
    """Return the highest logprobs of the first token, or fewer if the engine does not list that many."""
    one_token = NEUTRAL.under(Sampling(max_tokens=1)).under(sampling)
    generation = structs.replace(PROBE, prompt=_PROMPT, sampling=one_token, alternatives=count)
    async with aclosing(engine.generate(generation)) as stream:
        chunks = [chunk async for chunk in stream if chunk.ids]
    if not chunks:
        raise EngineUnavailable(f"{engine.name} aborted a request for one token. Retry the call.")
    logprobs = [logprob for position in chunks[0].alternatives[:1] for _, logprob in position]
    return sorted(filter(math.isfinite, logprobs), reverse=True)[:count]
