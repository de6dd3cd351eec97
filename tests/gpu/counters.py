"""Counts the peak bytes of the tensors that are made after a counter is."""

import gc
from contextlib import contextmanager

import torch

from tests.support.memory import _Tracker


class CudaCounter:
    def __init__(self):
        self._before = torch.cuda.memory_allocated()

    @contextmanager
    def counting(self, limit):
        """Count during the block, in which this process may take `limit` bytes of the GPU in all."""
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        context = total - free - torch.cuda.memory_reserved()
        torch.cuda.set_per_process_memory_fraction((limit - context) / total)
        torch.cuda.reset_peak_memory_stats()
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        self.peak = torch.cuda.max_memory_allocated() - self._before


class CpuCounter:
    def __init__(self):
        self._before = _live_tensors()

    @contextmanager
    def counting(self, limit):
        tracker = _Tracker()
        tracker.track_external(*(value for key, value in _live_tensors().items() if key not in self._before))
        with tracker:
            yield
        self.peak = tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"]
        assert self.peak <= limit


def _live_tensors():
    gc.collect()
    return {id(value): value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)}
