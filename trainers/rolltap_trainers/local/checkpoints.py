"""Writes and reads the trained weights and the optimiser's state, a few layers at a time.

The files hold whole tensors, so any number of ranks can read them, as shards or as replicas. Only rank 0
writes, but every rank must make the same calls.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from rolltap.engines.embedded import models
from rolltap.engines.embedded.adapter import Adapter, Weights
from rolltap.errors import SetupError
from rolltap.train_config import Local, TrainConfig
from rolltap.utils.adapters import merge_command
from rolltap_trainers.local.layout import Layout

# A part has at most this many weights, or else one layer. With their moments, they take 0.8 GB.
_PART_VALUES = 1 << 26


@dataclass(frozen=True)
class TrainedState:
    """Holds one rank's share of what training changes."""

    config: TrainConfig[Local]
    layout: Layout
    model: Any
    adapter: Adapter | None
    # These are in the optimiser's order.
    trained: Weights
    optimizer: torch.optim.Optimizer

    def export(self, folder: Path, dtype: torch.dtype, *, with_tokenizer: bool) -> None:
        """Write an adapter as it is, or full weights as `dtype`."""
        with _finishing(self._weight_parts(dtype)) as weights:
            if not self.layout.rank:
                self._write_model(weights, folder, dtype, with_tokenizer)

    def save(self, checkpoint: Path, dtype: torch.dtype) -> None:
        """Write a folder that `--model` takes, and beside it the exact weights and the optimiser's state."""
        count = len(self._parts)
        with _finishing(self._checkpoint_parts(dtype)) as parts:
            if not self.layout.rank:
                self._write_model(islice(parts, count), checkpoint, dtype, with_tokenizer=True)
                for number in range(count):
                    torch.save(next(parts), _state_file(checkpoint, number))

    def restore(self, checkpoint: Path) -> None:
        """Read this rank's share of a checkpoint. The files are mapped, so the rest of them takes no RAM."""
        parts = [_map_state(checkpoint, 0)]
        parts += [_map_state(checkpoint, number) for number in range(1, parts[0].get("parts", 1))]
        if {name for part in parts for name in part["weights"]} != self.trained.keys():
            raise SetupError(
                f"{checkpoint} has other modules than this run would train, so the run cannot resume. Start "
                f"a new one from its merged weights: {merge_command(str(checkpoint))}"
            )
        # Loading takes the settings from the checkpoint, whose optimiser may not have been fused.
        groups = [group | {"fused": True} for group in parts[0]["optimizer"]["param_groups"]]
        states: dict[int, Weights] = {}
        while parts:
            states |= self._take(parts.pop())
        self.optimizer.load_state_dict({"state": dict(sorted(states.items())), "param_groups": groups})

    def start_from(self, adapter: Path) -> None:
        """Take a saved adapter's weights, and start the optimiser afresh."""
        assert self.adapter is not None
        weights = self.adapter.read(adapter)
        shapes = {name: value.shape for name, value in weights.items()}
        if shapes != {name: parameter.shape for name, parameter in self.trained.items()}:
            raise SetupError(
                f"{adapter} has another rank or other modules than this run would train, so the run cannot "
                "go on from it. Leave out --lora-rank, and keep --model and --engine-type as they were."
            )
        for name, parameter in self.trained.items():
            self.layout.fill(parameter, weights[name])
        self.optimizer.state.clear()

    @cached_property
    def _parts(self) -> list[list[str]]:
        """Divide the weights' names into parts. A layer stays whole, as a file may fuse its weights."""
        layers = defaultdict(list)
        for name in self.trained:
            numbered = re.match(r".*?\.\d+\.", name)
            layers[numbered[0] if numbered else name.rsplit(".", 2)[0]].append(name)
        parts: list[list[str]] = []
        room = 0
        for names in layers.values():
            values = sum(self.trained[name].numel() for name in names)
            if values > room:
                parts.append([])
                room = _PART_VALUES
            parts[-1] += names
            room -= values
        return parts

    def _weight_parts(self, dtype: torch.dtype) -> Iterator[Weights]:
        precision = None if self.adapter else dtype
        for names in self._parts:
            yield {name: self.layout.whole(self.trained[name], precision) for name in names}

    def _checkpoint_parts(self, dtype: torch.dtype) -> Iterator[dict[str, Any]]:
        """Yield the model's parts, and then each part's exact weights with its optimiser's state."""
        yield from self._weight_parts(dtype)
        whole = self.layout.whole
        optimizer = self.optimizer.state_dict()
        indices = {name: index for index, name in enumerate(self.trained)}
        for names in self._parts:
            states = {index: optimizer["state"].get(index) for index in map(indices.get, names)}
            yield {
                "parts": len(self._parts),
                "weights": {name: whole(self.trained[name]) for name in names},
                "optimizer": {
                    "param_groups": optimizer["param_groups"],
                    "state": {
                        index: {key: whole(state[key]) for key in sorted(state)}
                        for index, state in states.items()
                        if state
                    },
                },
            }

    def _take(self, part: dict[str, Any]) -> dict[int, Weights]:
        """Take this rank's share of a part's weights, and return its share of their optimiser's state."""
        fill = self.layout.fill
        for name, value in part["weights"].items():
            fill(self.trained[name], value)
        parameters = list(self.trained.values())
        return {
            index: {
                key: value.clone() if key == "step" else fill(torch.zeros_like(parameters[index]), value)
                for key, value in state.items()
            }
            for index, state in part["optimizer"]["state"].items()
        }

    def _write_model(
        self, weights: Iterator[Weights], folder: Path, dtype: torch.dtype, with_tokenizer: bool
    ) -> None:
        if self.adapter is not None:
            self.adapter.save({name: value for part in weights for name, value in part.items()}, folder)
        else:
            models.save_in_parts(self.model, weights, len(self._parts), folder, dtype)
        if with_tokenizer:
            server = self.config.driver.server
            models.save_preprocessing(
                server.model, self.model, folder, server.chat_template, server.template_defaults
            )


@contextmanager
def _finishing(parts: Iterator[Any]) -> Iterator[Iterator[Any]]:
    """Gather the parts that the block leaves, so that the ranks stay in step even if a write fails."""
    try:
        yield parts
    finally:
        deque(parts, maxlen=0)


def _state_file(checkpoint: Path, number: int) -> Path:
    return checkpoint / (f"state-{number + 1}.pt" if number else "state.pt")


def _map_state(checkpoint: Path, number: int) -> dict[str, Any]:
    path = _state_file(checkpoint, number)
    if not path.is_file():
        raise SetupError(f"{path} is missing. Put it back, or remove its folder to resume from before it.")
    state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return state
