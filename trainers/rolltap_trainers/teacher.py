"""Distils on-policy: a token's advantage gains the teacher's logprob for it, less the sampler's."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from rolltap.checks.logprobs import Scorer, engine_scorer, model_scorer
from rolltap.checks.tokenizers import compare_tokenizers
from rolltap.errors import SetupError
from rolltap.sampling import LOGPROB_FLOOR
from rolltap.templates.loading import load_template, tokenizer_digest
from rolltap.train_config import TrainConfig
from rolltap.utils.retry import through_outages
from rolltap_trainers.rows import Row
from rolltap_trainers.sources.base import Batch

_REQUESTS_AT_ONCE = 16


class Teacher:
    def __init__(self, scorer: Scorer, weight: float, concurrency: int) -> None:
        self._scorer = scorer
        self._weight = weight
        self._slots = asyncio.Semaphore(concurrency)

    @classmethod
    async def start(cls, config: TrainConfig[Any]) -> Self | None:
        """Check the run's teacher and return it, or None if the run has none."""
        source = config.sampling
        if (name := source.teacher) is None:
            return None
        refusal = SetupError(
            f"The teacher's tokenizer is not that of {config.model}. Choose one of its family."
        )
        if "://" not in name:
            if tokenizer_digest(name) != tokenizer_digest(config.model):
                raise refusal
            return cls(await asyncio.to_thread(model_scorer, name), source.teacher_weight, 1)
        scorer = engine_scorer(name, source.teacher_key, advice="Check --teacher and --teacher-key.")
        await asyncio.to_thread(scorer.score, np.array([0, 1]), np.array([1]), np.ones(1))
        template = load_template(config.model, config.driver.server.chat_template)
        finding = await compare_tokenizers(template, name, "teacher", source.teacher_key)
        if finding.verdict == "fault":
            raise refusal
        if finding.verdict == "warning":
            raise SetupError(
                "The teacher's tokenizer cannot be checked: it serves no /tokenize, and does not name a "
                "prompt's tokens. Give --teacher an SGLang or vLLM server that has its tokenizer."
            )
        return cls(scorer, source.teacher_weight, _REQUESTS_AT_ONCE)

    async def teach(self, batch: Batch) -> Batch:
        """Add the teacher's term to each token's advantage, and `teacher_kl` to the batch's metrics."""
        if any(row.images for row in batch.rows):
            raise SetupError("A teacher cannot be shown images. Leave out --teacher.")
        if not batch.rows:
            return batch
        pairs = list(zip(batch.rows, await asyncio.gather(*map(self._gains, batch.rows)), strict=True))
        rows = [row.with_advantages(row.token_advantages() + self._weight * gains) for row, gains in pairs]
        # The tokens were drawn from the policy, so this estimates its KL to the teacher.
        divergence = -sum(row.weight * float(gains.sum()) for row, gains in pairs)
        return replace(batch, rows=rows, metrics=batch.metrics | {"teacher_kl": divergence})

    async def _gains(self, row: Row) -> NDArray[np.float32]:
        """Return the teacher's logprob less the sampler's for each token, or 0 where none is compared."""
        gains = np.zeros(len(row.token_ids), np.float32)
        # The teacher scores with no grammar, so tokens that were sampled under one cannot be compared.
        positions = np.flatnonzero((row.loss_mask == 1) & ~row.constrained())
        if len(positions):
            temperatures = np.ones(len(positions), np.float32)
            async with self._slots:
                score = partial(asyncio.to_thread, self._scorer.score, row.token_ids, positions, temperatures)
                logprobs = await through_outages(score)
            if not (logprobs > LOGPROB_FLOOR).all():
                raise SetupError(
                    f"The teacher gave no finite logprob for a token of {row.session_id}. Check it."
                )
            gains[positions] = logprobs - row.logprobs[positions]
        return gains
