"""What `rolltap train` was asked to do, as each backend gets it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from rolltap.tasks.task import TaskSet
from rolltap_trainers.bridge import RolloutConfig


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A field is named after its flag."""

    model: str
    tasks: TaskSet
    # Held out from `tasks`. It may be empty.
    val_tasks: TaskSet
    rollouts: RolloutConfig
    run_id: str | None = None
    output: Path | None = None
    dry_run: bool = False
    seed: int = 0
    steps: int = 100
    groups: int = 8
    group_size: int = 8
    temperature: float = 1.0
    max_tokens: int = 1024
    # None leaves it to the backend.
    learning_rate: float | None = None
    # 0 trains the full weights.
    lora_rank: int | None = None
    estimator: str = "grpo"
    by_label: bool = False
    keep_uniform: bool = False
    clip: float = 0.2
    kl: float = 0.0
    max_length: int | None = None
    micro_batch_tokens: int = 4096
    gradient_checkpointing: bool = False
    val_every: int = 10
    val_temperature: float = 0.0
    save_every: int = 10
    tensorboard: bool = False
    wandb_project: str | None = None
    tinker_url: str | None = None
    gpus: int = 1


class Backend(Protocol):
    """A backend's `train` module."""

    # The flags that it cannot honour, with underscores. Giving one is an error.
    REFUSED: frozenset[str]

    def run(self, plan: Plan) -> None: ...
