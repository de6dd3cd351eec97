"""Checks at each step that the engine sampled from the model that the trainer holds."""

import logging
from typing import Any

from rolltap.errors import SetupError
from rolltap.train_config import TrainConfig
from rolltap_trainers.metrics import Metrics
from rolltap_trainers.rows import Row

logger = logging.getLogger("rolltap")

# With 16-bit weights the mean gap is a few hundredths, and more where rounding changes a token's experts.
MAX_ROUNDING_GAP = 0.2
# If no token of the first step is off by this much, both sides use float32, and a lower limit holds.
_FLOAT32_LARGEST_GAP = 1e-3
_MAX_FLOAT32_GAP = 0.005


class GapCheck:
    """Judges the logprob gaps of a run that samples its own rollouts.

    Staleness can explain a gap of any size, so only a step with no stale token stops the run. A large gap
    in a stale step asks for such a step. If that one is sound, gaps up to twice as large count as explained.
    """

    def __init__(self, config: TrainConfig[Any]) -> None:
        self._config = config
        # Dividing the logits by a low temperature multiplies their errors.
        self._scale = 1 / min(config.sampling.temperature, 1)
        self._rounding = MAX_ROUNDING_GAP * self._scale
        self._has_had_fresh_step = False
        self._explained = self._rounding
        self._in_doubt = 0.0
        self._has_warned = False
        self.has_failed = False

    @property
    def needs_fresh_step(self) -> bool:
        return self._in_doubt > 0

    def check(self, step: int, rows: list[Row], metrics: Metrics) -> None:
        """Stop the run if this update's metrics show that the engine has another model."""
        mean, largest = metrics.get("logprob_gap"), metrics.get("logprob_gap_max")
        if not (isinstance(mean, float) and isinstance(largest, float)):
            return
        gap = mean - largest * self._outlier_share(rows)
        if any(row.is_older_than(step) for row in rows):
            if gap > self._explained:
                self._in_doubt = max(self._in_doubt, gap)
            return
        if not self._has_had_fresh_step and largest < _FLOAT32_LARGEST_GAP:
            self._rounding = _MAX_FLOAT32_GAP * self._scale
        self._has_had_fresh_step = True
        if gap > self._rounding:
            self.has_failed = True
            raise SetupError(
                f"The logprob gap of step {step} is {mean:.3f} with no stale token, and rounding explains at "
                f"most {self._rounding:.3f}. That update is not kept. {self._advice(step)}"
            )
        if gap > self._rounding / 2 and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "The logprob gap of step %d is %.3f, which is high for rounding. %s",
                step,
                mean,
                self._advice(step),
            )
        self._explained = max(self._explained, 2 * self._in_doubt)
        self._in_doubt = 0.0

    def _outlier_share(self, rows: list[Row]) -> float:
        """Return the share of the compared tokens that may have the largest gap by chance.

        Rounding can send a token to other experts, and every rollout of its group may have that token.
        """
        tokens = sum(row.trained_tokens - int(row.constrained().sum()) for row in rows)
        # A learner may compare only its first minibatch.
        return self._config.group_size * self._config.minibatches / max(tokens, 1)

    def _advice(self, step: int) -> str:
        advice = f"Check that the engine serves {self._config.model}, unquantised"
        if step:
            return f"{advice}, that its log shows no skipped weights, and that nothing else updates it."
        return f"{advice}, and takes its logprobs after temperature."
