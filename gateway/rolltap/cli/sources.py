"""Which flags of `rolltap train` go with rollouts, a store, chats and a teacher."""

from collections.abc import Collection
from pathlib import Path

import typer

from rolltap.cli.options import is_given, on_command_line
from rolltap.config import NO_ESTIMATOR, UNLIMITED, TrainConfig
from rolltap.errors import SetupError

_OF_A_STORE = ("from_runs", "from_splits", "min_reward")
_OF_SAMPLING = ("temperature", "refill", "max_staleness", "limit", "teacher")
_OF_REWARDS = (
    "estimator",
    "discount",
    "by_label",
    "keep_uniform",
    "keep_inexact",
    "clip",
    "clip_high",
    "follow",
)


def with_source(context: typer.Context, config: TrainConfig) -> TrainConfig:
    """A flag that would have no effect is refused. A project's default for it is left aside."""
    if on_command_line(context, "tasks"):
        if on_command_line(context, "source"):
            raise SetupError(
                "Give TASKS or --from, not both. With --from, --val-tasks names tasks to validate on."
            )
        config = config.update(source=None)
    if config.source is None:
        if config.loss == "sft":
            raise SetupError("--loss sft imitates examples. Give a store or a file of chats with --from.")
        config = _without(context, config, (*_OF_A_STORE, "follow", "keep_inexact"), "without --from")
    else:
        config = _from_store(context, _without(context, config, _OF_SAMPLING, "with --from"), config.source)
    if config.teacher is None:
        if config.estimator == NO_ESTIMATOR:
            raise SetupError(
                f"With --estimator {NO_ESTIMATOR} there is nothing to learn from. Give a --teacher."
            )
        return _without(context, config, ("teacher_key", "teacher_weight"), "without --teacher")
    if config.temperature != 1:
        raise SetupError("A teacher scores at temperature 1. Leave --temperature at 1.")
    return _without(context, config, ("refill",), "with --teacher")


def _from_store(context: typer.Context, config: TrainConfig, source: str) -> TrainConfig:
    from rolltap.store.catalog import Catalog

    if not is_given(context, "steps"):
        config = config.update(steps=UNLIMITED)
    if config.val_size == 0:
        config = config.update(val_tasks=None)
    if not is_given(context, "loss"):
        config = config.update(loss="tis")
    if config.loss == "sft":
        config = _without(context, config, _OF_REWARDS, "with --loss sft")
    else:
        config = _without(context, config, ("min_reward",), "without --loss sft")
    if not Path(source).is_file():
        Catalog.existing(source)
    elif config.loss == "sft":
        config = _without(context, config, _OF_A_STORE, "on a file of chats")
    else:
        raise SetupError(f"{source} is a file, and has no logprobs. Give a store, or for chats --loss sft.")

    server = config.driver.server
    if config.follow:
        if (
            server.engine_type != "sglang"
            or not server.engine
            or not all("://" in url for url in server.engine)
        ):
            raise SetupError(
                "--follow updates the SGLang servers that serve the app. Give each one's URL as --engine."
            )
    elif server.engine and not config.samples:
        raise SetupError("With --from, --engine is only for --follow or --val-tasks. Leave it out.")
    return config


def _without(context: typer.Context, config: TrainConfig, names: Collection[str], where: str) -> TrainConfig:
    for parameter in context.command.params:
        if parameter.name in names and on_command_line(context, parameter.name):
            raise SetupError(f"{parameter.opts[0]} has no effect {where}. Leave it out.")
    return config.update(**{name: getattr(TrainConfig, name) for name in names})
