"""Connects Rolltap to slime. These hooks run in slime's process, and import slime only when called."""

from rolltap_trainers.slime.hooks import generate, keep_group, normalize_rewards
from rolltap_trainers.slime.importance import weigh_tokens

__all__ = ["generate", "keep_group", "normalize_rewards", "weigh_tokens"]
