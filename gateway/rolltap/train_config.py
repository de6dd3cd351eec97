"""Defines the settings of training. The source and the backend are tagged unions, checked as a whole."""

from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Generic, Literal, TypeVar

from rolltap.config import NO_ESTIMATOR, DriverConfig
from rolltap.errors import SetupError
from rolltap.utils.adapters import is_adapter, merge_command
from rolltap.utils.settings import Config, setting

# With this as `steps`, a run makes one pass over its records, or follows its store without end.
UNLIMITED = 2**62
# In a backend's `LOSSES`, this stands for any loss that the user has written.
CUSTOM_LOSS = "module:function"

BackendName = Literal["local", "tinker", "verl", "slime"]

_backend = partial(setting, panel="Backend")
_learning = partial(setting, panel="Learning")
_stored = partial(setting, panel="Learning from a store")
_progress = partial(setting, panel="Validation and progress", may_change=True)
_tag = partial(_backend, help="The trainer that updates the weights.", flag="backend")


@dataclass(frozen=True, kw_only=True)
class FromTasks(Config):
    """Training samples its own rollouts."""

    limit: int | None = setting(None, "Take only this many tasks.", min=1, may_change=True)
    temperature: float = _learning(
        1.0, "Sample at this temperature, whatever the agent asks.", min=0.01, max=100
    )
    refill: int = _learning(
        0, "Replace the groups whose rewards are all equal with new tasks, up to this many times.", min=0
    )
    curriculum: bool = _learning(
        False, "Draw a task less often while the rewards in its groups keep coming out equal."
    )
    max_staleness: int = _learning(0, "Let rollouts run this many steps ahead of learning.", min=0)
    teacher: str | None = _learning(
        None, "Distil from the engine at this URL, or from this model, which is loaded here."
    )
    teacher_key: str | None = _learning(
        None, "The API key of the teacher's engine.", may_change=True, secret=True
    )
    teacher_weight: float = _learning(
        1.0, "The weight of the distillation term in each token's advantage.", positive=True
    )


@dataclass(frozen=True, kw_only=True)
class _FromRecords(Config):
    """The sources that read a store or a file share these settings."""

    path: str = _stored(
        "",
        "Learn from this store in place of TASKS. With --loss sft, it may be a file of chats.",
        flag="from",
        refers_to="path",
    )
    from_runs: tuple[str, ...] = _stored(
        (), "Learn only from this run. Repeat the flag for more runs.", flag="from-run"
    )
    from_splits: tuple[str, ...] = _stored(
        (), "Learn from this split in place of `train`. Repeat the flag for more splits.", flag="from-split"
    )

    @property
    def splits(self) -> tuple[str, ...]:
        return self.from_splits or ("train",)


@dataclass(frozen=True, kw_only=True)
class FromStore(_FromRecords):
    """Training learns from the rewards of a store's rollouts."""

    follow: bool = _stored(
        False, "Keep learning as ratings arrive, and release the weights that pass a check.", may_change=True
    )
    canary_share: float = _stored(
        0.1,
        "Without --val-tasks, --follow tries new weights on this share of new conversations.",
        min=0.001,
        max=0.5,
        may_change=True,
    )
    keep_inexact: bool = _stored(False, "Also learn from greedy and top-p samples, with no correction.")


@dataclass(frozen=True, kw_only=True)
class FromExamples(_FromRecords):
    """Training imitates a store's best rollouts, or a file of chats."""

    min_reward: float | None = _stored(
        None, "Imitate only the rollouts that reach this reward. By default, any reward above 0 will do."
    )


@dataclass(frozen=True, kw_only=True)
class _GpuBackend(Config):
    """The backends that train on the user's own GPUs share these settings."""

    gpus: int = _backend(1, "The number of GPUs that learn.", min=1, may_change=True)
    kl: float = _learning(0.0, "The weight of a penalty for the KL divergence from the initial model.", min=0)
    micro_batch_tokens: int = _backend(4096, "The most tokens in one backward pass.", min=1, may_change=True)
    gradient_checkpointing: bool = _backend(
        False,
        "Recompute activations, to save memory. The local backend does so when it must.",
        may_change=True,
    )
    dry_run: bool = _backend(
        False, "Print the memory plan, or verl's or slime's recipe, and stop.", may_change=True
    )


@dataclass(frozen=True, kw_only=True)
class Local(_GpuBackend):
    """The weights are trained on this machine, with torch."""

    backend_name: BackendName = _tag("local")
    gpu_memory: float | None = _backend(
        None, "With --dry-run, plan for GPUs of this many GB.", min=1, max=10_000, may_change=True
    )

    # The first is the backend's default.
    LOSSES: ClassVar = ("tis", "ppo", "dppo", "cispo", "gspo", "sft", CUSTOM_LOSS)
    # The names of the source's and the run's settings that this backend cannot honour.
    REFUSED: ClassVar = ()


@dataclass(frozen=True, kw_only=True)
class Tinker(Config):
    """The weights are trained by a Tinker server."""

    backend_name: BackendName = _tag("tinker")
    tinker_url: str | None = _backend(None, "Use this Tinker server, not the hosted one.", may_change=True)

    LOSSES: ClassVar = ("ppo", "cispo", "gspo")
    # Tinker's trainer scores tokens only at temperature 1.
    REFUSED: ClassVar = ("temperature", "path")


@dataclass(frozen=True, kw_only=True)
class RecipeBackend(_GpuBackend):
    """verl or slime trains the weights, as a separate program with its own loop."""

    backend_name: BackendName = _tag("verl")

    LOSSES: ClassVar = ("ppo", "cispo", "gspo", "tis")
    REFUSED: ClassVar = (
        "by_label",
        "admin_key",
        "max_staleness",
        "curriculum",
        "mlflow",
        "discount",
        "teacher",
        "path",
    )


Source = FromTasks | FromStore | FromExamples
Backend = Local | Tinker | RecipeBackend
BACKENDS: dict[str, Backend] = {
    "local": Local(),
    "tinker": Tinker(),
    "verl": RecipeBackend(),
    "slime": RecipeBackend(),
}
B_co = TypeVar("B_co", bound=Backend, covariant=True)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Config, Generic[B_co]):
    """Holds all the settings of a training run, and refuses any that do not go together."""

    backend: B_co
    source: Source = FromTasks()
    driver: DriverConfig = DriverConfig()
    max_tokens: int = setting(
        1024, "The most tokens in one reply. An agent may ask for fewer.", min=1, panel="Model"
    )
    output: str | None = setting(None, "The folder for the trained model.", may_change=True)
    seed: int = setting(0, "The seed of the tasks, their order, LoRA's first weights and sampling.", min=0)

    # `steps` may change at a resume, so that a run can be extended.
    steps: int = _learning(
        100, "The number of training steps. With --from, the default is one pass.", min=1, may_change=True
    )
    groups: int = _learning(
        8, "The number of tasks in a step. The default is lowered if there are fewer tasks.", min=1
    )
    group_size: int = _learning(8, "The number of rollouts of each task in a step.", min=1)
    learning_rate: float | None = _learning(
        None, "Adam's learning rate. The default is 1e-4 with LoRA, and 1e-6 without.", min=1e-12
    )
    lora_rank: int | None = _learning(
        None, "LoRA's rank, or 0 to train all the weights. The default is 16, and 0 with verl.", min=0
    )
    estimator: str = _learning(
        "grpo",
        "The advantage estimator: grpo, grpo-no-std, rloo, reinforce, reinforce++, none or module:function.",
        refers_to="code",
    )
    discount: float = _learning(
        1.0, "Multiply a turn's return by this when it is added to the turn before.", min=0, max=1
    )
    by_label: bool = _learning(False, "Compare a label only among the rollouts that have it.")
    keep_uniform: bool = _learning(False, "Also train on the groups whose rewards are all equal.")
    loss: str = _learning(
        "",
        "The loss: tis, ppo, dppo, cispo, gspo, sft or module:function. The default is tis on the local "
        "backend, and ppo on the others.",
        refers_to="code",
    )
    clip: float = _learning(0.2, "Clip a token's importance ratio at this distance from 1.", min=0, max=1)
    clip_high: float | None = _learning(
        None, "Clip the ratio at this distance above 1. The default is --clip, or 4 with cispo.", min=0
    )
    minibatches: int = _learning(1, "Split each step's rollouts among this many optimiser steps.", min=1)

    val_tasks: tuple[str, ...] = _progress(
        (), "Validate on this task file or benchmark. Repeat it for more, each with an optional =WEIGHT."
    )
    val_size: int | None = _progress(None, "Validate on this many tasks. 0 turns validation off.", min=0)
    val_every: int = _progress(10, "The number of steps between validations.", min=1)
    val_temperature: float = _progress(0.0, "Validate at this temperature. 0 is greedy.", min=0, max=100)
    save_every: int = _progress(10, "The number of steps between checkpoints.", min=1)
    tensorboard: bool = _progress(False, "Also log to TensorBoard.")
    mlflow: str | None = _progress(None, "Also log to this MLflow experiment.")
    wandb_project: str | None = _progress(None, "Also log to this W&B project.")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "loss", self.loss or self.backend.LOSSES[0])
        self._check_backend()
        self._check_source()
        if self.loss == "cispo" and self.clip != TrainConfig.clip:
            raise SetupError("--loss cispo has no lower clip. Give --clip-high in place of --clip.")

    @property
    def model(self) -> str:
        return self.driver.server.model

    @property
    def sampling(self) -> FromTasks:
        """Return the settings for sampling. A run that learns from records validates with the defaults."""
        return self.source if isinstance(self.source, FromTasks) else FromTasks()

    @property
    def samples(self) -> bool:
        """Return whether the run samples rollouts itself, to train or to validate."""
        return isinstance(self.source, FromTasks) or bool(self.val_tasks)

    @property
    def follows(self) -> bool:
        return isinstance(self.source, FromStore) and self.source.follow

    @property
    def clip_range(self) -> tuple[float, float]:
        """Return the lowest and the highest importance ratio. CISPO has no lowest."""
        if self.loss == "cispo":
            return 0, 1 + (4 if self.clip_high is None else self.clip_high)
        return 1 - self.clip, 1 + (self.clip if self.clip_high is None else self.clip_high)

    def effective_learning_rate(self, *, lora: bool) -> float:
        return self.learning_rate or (1e-4 if lora else 1e-6)

    def _check_backend(self) -> None:
        backend = f"--backend {self.backend.backend_name}"
        server = self.driver.server
        for chosen in self.settings():
            if chosen.name in self.backend.REFUSED and chosen.value != chosen.definition.default:
                raise SetupError(f"{backend} cannot honour --{chosen.flag}. Leave it out.")
        if (CUSTOM_LOSS if ":" in self.loss else self.loss) not in self.backend.LOSSES:
            raise SetupError(
                f"{backend} has no loss {self.loss!r}. Choose from: {', '.join(self.backend.LOSSES)}."
            )
        if isinstance(self.backend, Local):
            if server.engine and server.engine_type == "vllm" and self.sampling.temperature != 1:
                raise SetupError("vLLM's logprobs are taken before temperature. Leave --temperature at 1.")
        elif server.engine:
            raise SetupError(f"{backend} has engines of its own. Leave out --engine.")
        elif is_adapter(self.model):
            raise SetupError(f"{backend} cannot start from an adapter. Merge it: {merge_command(self.model)}")
        elif isinstance(self.backend, Tinker):
            if self.lora_rank == 0:
                raise SetupError(f"{backend} trains only LoRA. Give a --lora-rank above 0.")
        elif self.backend.backend_name == "slime" and self.lora_rank:
            raise SetupError(f"{backend} trains the full weights. Leave out --lora-rank.")
        elif self.groups % self.minibatches:
            raise SetupError(f"With {backend}, --minibatches must divide --groups.")

    def _check_source(self) -> None:
        server = self.driver.server
        if (self.loss == "sft") != isinstance(self.source, FromExamples):
            raise SetupError("--loss sft imitates examples. Give a store or a file of chats with --from.")
        if self.estimator == NO_ESTIMATOR and self.sampling.teacher is None:
            raise SetupError(
                f"With --estimator {NO_ESTIMATOR} there is nothing to learn from. Give a --teacher."
            )
        if isinstance(self.source, FromTasks):
            self._check_sampling(self.source)
        elif self.follows:
            if not all("://" in url for url in server.engine or [""]):
                raise SetupError(
                    "--follow checks the servers that serve the app. Give each one's URL as --engine."
                )
            if self.lora_rank == 0:
                raise SetupError("--follow releases adapters. Give a --lora-rank above 0.")
        elif server.engine and not self.samples:
            raise SetupError("With --from, --engine is only for --follow or --val-tasks. Leave it out.")

    def _check_sampling(self, source: FromTasks) -> None:
        if source.teacher and source.temperature != 1:
            raise SetupError("A teacher scores at temperature 1. Leave --temperature at 1.")
        if source.refill and self.keep_uniform:
            raise SetupError("--refill replaces the groups that --keep-uniform keeps. Give only one.")
        needs_group = self.estimator not in ("reinforce", NO_ESTIMATOR) and ":" not in self.estimator
        if self.group_size == 1 and needs_group:
            raise SetupError(
                f"{self.estimator} compares the rollouts of a group. Give --group-size 2 or more."
            )
        if self.minibatches > self.groups:
            raise SetupError("A minibatch needs at least one group. Lower --minibatches, or raise --groups.")
        if source.curriculum:
            self._check_curriculum(source)

    def _check_curriculum(self, source: FromTasks) -> None:
        for flag, is_given in (
            ("--teacher", source.teacher is not None),
            ("--keep-uniform", self.keep_uniform),
            ("--estimator reinforce", self.estimator == "reinforce"),
        ):
            if is_given:
                raise SetupError(
                    f"--curriculum avoids the groups whose rewards are all equal, which {flag} learns from. "
                    "Give only one."
                )
        if self.group_size == 1:
            raise SetupError("--curriculum compares the rollouts of a group. Give --group-size 2 or more.")
