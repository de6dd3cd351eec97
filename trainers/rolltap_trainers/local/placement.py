"""Finds this machine's GPUs, and places the learner and SGLang's servers on them."""

import argparse
import gc
import os
from dataclasses import dataclass

import torch

from rolltap.engines.embedded import models
from rolltap.errors import SetupError
from rolltap.train_config import Local

GB = 10**9


@dataclass(frozen=True)
class Cards:
    """Describes the GPUs that a run can use. If they differ, the smallest counts."""

    count: int
    memory: int
    # Other programs, such as an app's engine, hold this many bytes of the first GPU.
    taken: int = 0
    dtype: torch.dtype = torch.bfloat16

    @classmethod
    def find(cls, backend: Local) -> "Cards | None":
        """Return the visible GPUs, or those that --gpu-memory describes, or None to train on the CPU."""
        if backend.gpu_memory:
            count = len(_listed_gpus()) or torch.cuda.device_count()
            return cls(max(count, backend.gpus), int(backend.gpu_memory * GB))
        if not torch.cuda.is_available():
            return None
        count = torch.cuda.device_count()
        if backend.gpus > count:
            raise SetupError(f"--gpus is {backend.gpus}, and {count} are visible.")
        # An earlier run in this process may have left its model behind.
        gc.collect()
        torch.cuda.empty_cache()
        # Asking another GPU for its free memory would leave a CUDA context on it.
        free, total = torch.cuda.mem_get_info(0)
        memory = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in range(count))
        return cls(count, memory, max(min(total, memory) - free, 0), models.compute_dtype())


@dataclass(frozen=True)
class ServerFlags:
    """Holds the user's flags for SGLang that bear on its GPUs and its memory."""

    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    enable_dp_attention: bool = False
    mem_fraction_static: float | None = None
    quantization: str | None = None

    @classmethod
    def read(cls, flags: list[str]) -> "ServerFlags":
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        for short, kind in (("tp", "tensor"), ("pp", "pipeline"), ("dp", "data")):
            names = [f"--{short}-size", f"--{short}", f"--{kind}-parallel-size", f"--{kind}-parallel"]
            parser.add_argument(*names, type=int, default=1)
        parser.add_argument("--enable-dp-attention", action="store_true")
        parser.add_argument("--mem-fraction-static", type=float)
        parser.add_argument("--quantization")
        try:
            known = cls(**vars(parser.parse_known_args(flags)[0]))
        except argparse.ArgumentError as error:
            raise SetupError(f"Cannot read the flags in --engine: {error}.") from None
        if min(known.tp_size, known.pp_size, known.dp_size) < 1:
            raise SetupError("In --engine, give --tp-size, --pp-size and --dp-size as 1 or more.")
        return known

    @property
    def shards(self) -> int:
        """Return the number of GPUs that hold one copy of the model."""
        return self.tp_size * self.pp_size

    @property
    def gpus(self) -> int:
        """Return the number of GPUs that one server needs. Data-parallel attention takes no more."""
        return self.shards * (1 if self.enable_dp_attention else self.dp_size)


def visible_gpus() -> list[str]:
    """Return the visible GPUs by the names that CUDA_VISIBLE_DEVICES takes."""
    count = torch.cuda.device_count()
    return _listed_gpus()[:count] or [str(gpu) for gpu in range(count)]


def server_count(gpus: int, learner_gpus: int, flags: ServerFlags) -> int:
    """Return how many servers fit on the GPUs that the learner leaves, or on all if it leaves none."""
    available = gpus - learner_gpus or gpus
    if available < flags.gpus:
        raise SetupError(
            f"SGLang's flags ask for {flags.gpus} GPUs, and it has {available} of the {gpus}. Lower "
            f"--tp-size, --pp-size or --dp-size, or give it more. With --gpus {gpus}, it shares them all."
        )
    return available // flags.gpus


def gpus_for_servers(visible: list[str], learner_gpus: int, flags: list[str]) -> tuple[list[list[str]], bool]:
    """Return each server's GPUs, and whether the learner shares them.

    The learner takes the first `learner_gpus`. The servers take the rest, or share all if none is left.
    """
    if not visible:
        return [[]], False
    known = ServerFlags.read(flags)
    spare = visible[learner_gpus:]
    gpus = spare or visible
    count = server_count(len(visible), learner_gpus, known)
    return [gpus[number * known.gpus :][: known.gpus] for number in range(count)], not spare


def _listed_gpus() -> list[str]:
    return [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
