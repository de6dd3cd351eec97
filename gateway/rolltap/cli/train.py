"""Defines the commands `rolltap train` and `rolltap merge-adapter`."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from rolltap.api.given import Given
from rolltap.cli.options import Tasks, with_settings
from rolltap.errors import SetupError, missing_extra
from rolltap.utils.adapters import is_adapter

# `--help` shows these first.
_COMMON_SETTINGS = (
    "model engine agent evaluator steps groups group_size learning_rate lora_rank max_tokens val_tasks output"
)


@with_settings("train", _COMMON_SETTINGS.split())
def train(given: Given, tasks: Tasks = None) -> None:
    """Train a model on an agent's rollouts, or on a store's. An interrupted run resumes."""
    from rolltap.api.training import train_given

    train_given(tasks or None, given, launch=_replace_process)


def _replace_process(command: list[str]) -> None:
    """Run the command in place of this process, so that it gets the signals and sets the exit status."""
    sys.stdout.flush()
    os.execvp(command[0], command)


def merge_adapter(
    adapter: Annotated[str, typer.Argument(help="The folder of a LoRA adapter, or of a checkpoint.")],
    output: Annotated[Path, typer.Argument(help="A new folder for the merged model.")],
    float32: Annotated[
        bool | None,
        typer.Option(
            "--float32/--no-float32",
            help="Write 32-bit floats, or the base's precision. By default, what the change needs.",
        ),
    ] = None,
) -> None:
    """Merge a LoRA adapter into its base model, for engines and trainers that take whole models."""
    try:
        from rolltap.engines.embedded.models import save_merged
    except ModuleNotFoundError:
        raise missing_extra("local", "Merging an adapter") from None
    if not is_adapter(adapter):
        raise SetupError(f"{adapter} has no adapter_config.json. Give the folder that `rolltap train` wrote.")
    try:
        output.mkdir(parents=True, exist_ok=True)
        if any(output.iterdir()):
            raise SetupError(f"{output} is not empty. Choose another folder.")
        is_widened = save_merged(adapter, output, float32=float32)
    except OSError as error:
        raise SetupError(f"Cannot write to {output}: {error}. Choose another folder.") from None
    if is_widened:
        print(
            "The base's precision would round away part of the change, so the weights are in float32. "
            "SGLang and vLLM keep that only with --dtype float32; or else serve the adapter itself."
        )
    print(f"Merged model: {output}")
