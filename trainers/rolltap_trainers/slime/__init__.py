"""slime's hooks. They run in its process, where it can be imported."""

from rolltap_trainers.slime.hooks import generate, keep_group, normalize_rewards

__all__ = ["generate", "keep_group", "normalize_rewards"]
