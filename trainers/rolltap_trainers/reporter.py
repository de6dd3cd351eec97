"""Shows a run's progress, and writes its metrics to the store, and to TensorBoard, W&B or MLflow if asked."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

from rich.console import Console

from rolltap.errors import SetupError
from rolltap.train_config import UNLIMITED, TrainConfig
from rolltap.utils.terminal import printable, progress_bar
from rolltap_trainers.metrics import Metrics
from rolltap_trainers.mlflow_tracker import MlflowTracker
from rolltap_trainers.runs import TrainingRun

_Sink = Callable[[int, dict[str, float]], None]

_FORMATS = {
    "reward": "reward {:.3f}",
    "drawn_reward": "(drawn tasks {:.3f})",
    "reward_with_exclusions": "({:.3f} with exclusions as failures)",
    "val_reward": "held-out {:.3f}",
    "val_reward_with_exclusions": "({:.3f} with exclusions as failures)",
    "val_loss": "held-out loss {:.4f}",
    "teacher_kl": "KL to the teacher {:.4f}",
    "rows": "rows {}",
    "entropy": "entropy {:.2f}",
    "logprob_gap": "logprob gap {:.1e}",
    "logprob_gap_max": "(max {:.1e})",
    "token_ratio": "token ratio {:.1f}",
    "kl": "KL {:.4f}",
    "skipped": "skipped, no usable group: {}",
}
# The task sets' rewards, which have these prefixes, are printed after the last figure of the overall reward.
_SETS_AFTER = {"reward_with_exclusions": "reward/", "val_reward_with_exclusions": "val_reward/"}
_FORMATS_UNLESS_ZERO = {
    "uniform_share": "uniform {:.0%}",
    "truncated_share": "truncated {:.0%}",
    "malformed_share": "malformed calls {:.1%}",
    "clip_fraction": "clipped {:.1%}",
    "staleness": "staleness {:.1f}",
}
# Metrics with these prefixes count problems, and are printed by name unless they are 0.
_PROBLEM_PREFIXES = (
    "val_excluded",
    "val_failed",
    "rows_cut",
    "skipped_updates",
    "dropped/too_long",
    "dropped/stale",
    "inexact/",
    "excluded/",
    "failed/",
    "unused_label/",
)
_TIMES = (
    "{tokens_per_second:,.0f} tokens/s  {seconds:.0f} s "
    "(sampling {sampling_seconds:.0f}, learning {learning_seconds:.0f}, sync {sync_seconds:.0f})"
)


class Reporter:
    """Prints a line for each step and validation, draws the progress bars, and logs the metrics."""

    def __init__(self, config: TrainConfig[Any], run: TrainingRun, first_step: int) -> None:
        self._console = Console(highlight=False, markup=False, soft_wrap=True)
        self._formats = _FORMATS | ({"loss": "loss {:.4f}"} if config.loss == "sft" else {})
        self._log = run.metrics_log()
        # The steps after the checkpoint will be taken again, so their metrics are dropped.
        self._log.replace(line for line in run.metrics if line["step"] < first_step)
        verb = "Resuming" if first_step else "Starting"
        self.say(f"{verb} {run.id} at step {first_step}. Metrics: {self._log.path}")

        with ExitStack() as stack:
            self._sinks = [_tensorboard(stack, run, first_step)] if config.tensorboard else []
            self._sinks += [_wandb(stack, run, config.wandb_project)] if config.wandb_project else []
            self._mlflow = None
            if config.mlflow:
                self._mlflow = stack.enter_context(closing(MlflowTracker(run, config.mlflow)))
            self._progress = progress_bar(self._console, transient=True)
            stack.callback(self._progress.stop)
            self._stack = stack.pop_all()
        self._steps_bar = self._progress.add_task(
            "steps", total=None if config.steps == UNLIMITED else config.steps, completed=first_step
        )
        self._phase_bar = self._progress.add_task("starting", total=None)

    def say(self, text: str) -> None:
        self._console.print(text)

    def phase(self, name: str, total: int | None = None, completed: int = 0) -> None:
        """Show what the run is doing now, with a bar of `total` parts."""
        # The bars start only here, because loading a model draws bars of its own.
        self._progress.start()
        self._progress.remove_task(self._phase_bar)
        self._phase_bar = self._progress.add_task(name, total=total, completed=completed)

    def advance(self) -> None:
        self._progress.advance(self._phase_bar)

    def record(self, step: int, metrics: Metrics) -> None:
        line = {"step": step, "time": time.time(), **metrics}
        self._log.append(line)
        if self._mlflow:
            self._mlflow.send(line)
        for sink in self._sinks:
            sink(step, {name: value for name, value in metrics.items() if isinstance(value, int | float)})
        parts = []
        for name, form in self._formats.items():
            if metrics.get(name) is not None:
                parts.append(form.format(metrics[name]))
            if name in _SETS_AFTER:
                parts += _set_rewards(metrics, _SETS_AFTER[name])
        parts += [
            form.format(metrics[name]) for name, form in _FORMATS_UNLESS_ZERO.items() if metrics.get(name)
        ]
        parts += [
            f"{name} {value}"
            for name, value in metrics.items()
            if value and name.startswith(_PROBLEM_PREFIXES)
        ]
        parts += [f"{name} {value:.3g}" for name, value in metrics.items() if name.startswith("agent/")]
        if "seconds" in metrics:
            parts.append(_TIMES.format_map(metrics))
        self.say(printable("  ".join([f"step {step:>3}", *parts])))
        self._progress.update(self._steps_bar, completed=step + 1 if "rows" in metrics else step)

    def close(self) -> None:
        self._stack.close()


def _set_rewards(metrics: Metrics, prefix: str) -> list[str]:
    return [
        f"{name.removeprefix(prefix)} {value:.3f}"
        for name, value in metrics.items()
        if name.startswith(prefix) and value is not None
    ]


def _tensorboard(stack: ExitStack, run: TrainingRun, first_step: int) -> _Sink:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise SetupError("--tensorboard needs torch and TensorBoard: pip install torch tensorboard") from None
    writer = stack.enter_context(SummaryWriter(run.folder / "tensorboard", purge_step=first_step))

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)

    return write


def _wandb(stack: ExitStack, run: TrainingRun, project: str) -> _Sink:
    try:
        import wandb
    except ImportError:
        raise SetupError("--wandb-project needs W&B: pip install wandb") from None
    try:
        wandb_run = stack.enter_context(
            wandb.init(project=project, name=run.id, group=run.id, dir=run.folder)
        )
    except wandb.Error as error:
        raise SetupError(f"W&B did not start: {error}") from None
    return lambda step, values: wandb_run.log(values, step=step)
