"""This module measures free memory and caches, and works out whether a batch fits."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

# Of the memory that is free or in caches, a batch may take the first share and finished prefixes the second.
# The rest is for a pass's own tensors.
BATCH_SHARE = 0.7
PREFIX_SHARE = 0.125

# Sampling holds several copies of a row's logits, and one of them in float64.
_BYTES_PER_LOGIT = 40
_CGROUP = Path("/sys/fs/cgroup")
# For each version of cgroups: the files with the limit, the use and the statistics, and the statistic that
# counts cached files which the kernel can drop.
_CGROUP_NAMES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)
_ALLOCATION_FAILURES = ("out of memory", "DefaultCPUAllocator", "bad_alloc", "CUBLAS_STATUS_ALLOC_FAILED")


class Cost(NamedTuple):
    """This is the memory that one sequence of a batch takes."""

    token_bytes: int
    # These are for recurrent states and sampling, which do not grow with the sequence.
    fixed_bytes: int

    @classmethod
    def of(cls, cache: Any, logit_count: int) -> "Cost":
        """Measure the cache of a sequence that has one token."""
        layers = getattr(cache, "layers", ())
        token_bytes = tensor_bytes(
            [getattr(layer, name, None) for layer in layers for name in ("keys", "values")]
        )
        return cls(token_bytes, tensor_bytes(cache) - token_bytes + logit_count * _BYTES_PER_LOGIT)

    def of_batch(self, final_lengths: Sequence[int], joining_lengths: Sequence[int] = ()) -> int:
        """Return the bytes of a batch whose sequences have grown to these lengths, padded to the longest.

        A joining prompt also has a cache of its own, until that has been copied into the batch's.
        """
        padded = len(final_lengths) * (self.fixed_bytes + max(final_lengths) * self.token_bytes)
        return padded + sum(self.fixed_bytes + length * self.token_bytes for length in joining_lengths)


def tensor_bytes(holder: object) -> int:
    """Return the bytes of the tensors in a cache of any class, or in a collection of caches."""
    return sum(tensor.nbytes for tensor in _tensors(holder, set()))


def _tensors(holder: object, seen: set[int]) -> Iterator[torch.Tensor]:
    if id(holder) in seen or callable(holder):
        return
    seen.add(id(holder))
    if isinstance(holder, torch.Tensor):
        yield holder
    elif isinstance(holder, list | tuple | dict):
        for item in holder.values() if isinstance(holder, dict) else holder:
            yield from _tensors(item, seen)
    elif hasattr(holder, "__dict__"):
        yield from _tensors(vars(holder), seen)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        # torch keeps memory that it has freed, and the driver counts that as used.
        kept = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept
    return min([int(psutil.virtual_memory().available), *_free_in_container()])


def _free_in_container() -> Iterator[int]:
    for *files, droppable in _CGROUP_NAMES:
        try:
            limit, used, statistics = ((_CGROUP / file).read_text().strip() for file in files)
        except OSError:
            continue
        if limit != "max":
            counts = dict(line.split() for line in statistics.splitlines())
            yield max(int(limit) - int(used) + int(counts.get(droppable, 0)), 0)


def is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    # The CPU's allocator and some CUDA libraries raise a plain RuntimeError.
    return isinstance(error, RuntimeError) and any(text in str(error) for text in _ALLOCATION_FAILURES)
