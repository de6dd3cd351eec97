"""What `rolltap train` was asked to do, as each backend gets it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rolltap.tasks.task import TaskSet
from rolltap_trainers.bridge import RolloutConfig

DEFAULT_LORA_RANK = 16


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A field is named after its flag, which has its default and its meaning."""

    model: str
    tasks: TaskSet
    val_tasks: TaskSet
    rollouts: RolloutConfig
    run_id: str | None
    output: Path | None
    dry_run: bool
    seed: int
    gpus: int
    tinker_url: str | None
    steps: int
    groups: int
    group_size: int
    temperature: float
    max_tokens: int
    learning_rate: float | None
    lora_rank: int | None
    estimator: str
    by_label: bool
    keep_uniform: bool
    clip: float
    kl: float
    micro_batch_tokens: int
    gradient_checkpointing: bool
    val_every: int
    val_temperature: float
    save_every: int
    tensorboard: bool
    wandb_project: str | None

    def rate(self, *, lora: bool) -> float:
        return self.learning_rate or (1e-4 if lora else 1e-6)


def model_window(model: str) -> int | None:
    """The context window in the model's configuration. None if that cannot be read here."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
    except (OSError, ValueError):
        return None
    return getattr(config, "max_position_embeddings", None)


class Backend(Protocol):
    """A backend's `train` module."""

    # The flags that it cannot honour, with underscores. Giving one is an error.
    REFUSED: frozenset[str]

    def run(self, plan: Plan) -> None: ...
