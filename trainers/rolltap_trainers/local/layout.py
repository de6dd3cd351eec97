"""Lays a model out on the ranks, as a replica on each or in shards, and moves tensors to and from there."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from rolltap.train_config import Local
from rolltap.utils.settings import setting


@dataclass(frozen=True, kw_only=True)
class Planned(Local):
    """Adds to the backend's settings the choices that only the memory plan makes. They have no flags."""

    replicates: bool = setting(False, "Whether each GPU holds the whole model and optimiser.")
    room_tokens: int | None = setting(None, "The most tokens that a micro-batch has memory for.")

    @classmethod
    def of(cls, backend: Local) -> "Planned":
        """Return these settings with the choices that they have, or else with the defaults."""
        return cls(**vars(backend))


@dataclass(frozen=True)
class Layout:
    """Describes one rank's place among the ranks."""

    rank: int
    ranks: int
    # This is 1 if each rank has a replica, and else the number of ranks.
    shards: int
    device: torch.device

    @property
    def is_sharded(self) -> bool:
        return self.shards > 1

    def move(self, model: torch.nn.Module, dtype: torch.dtype | None) -> None:
        """Put the whole model on the device. With a `dtype`, its weights become copies of that precision."""
        self._convert(model, dtype)
        model.to(self.device)

    def shard(
        self, root: torch.nn.Module, layers: Any, dtype: torch.dtype | None, pass_dtype: torch.dtype | None
    ) -> None:
        """Do as `move` does, but keep only this rank's shard. Only one layer at a time is ever whole."""
        precision = MixedPrecisionPolicy(pass_dtype, torch.float32, cast_forward_inputs=False)
        for module in (*layers, root):
            self._convert(module, dtype)
            fully_shard(module, mp_policy=precision)

    def sum_gradients(self, parameters: Iterable[torch.Tensor]) -> None:
        """Give each replica the sum of all the replicas' gradients. FSDP does so for shards in each pass."""
        if self.ranks == self.shards:
            return
        parameters = list(parameters)
        # A vision tower has a gradient only on the ranks that met an image. With none, Adam leaves it alone.
        users = torch.tensor([int(value.grad is not None) for value in parameters], device=self.device)
        dist.all_reduce(users)
        sums = []
        for parameter, count in zip(parameters, users.tolist(), strict=True):
            if count:
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                sums.append(dist.all_reduce(parameter.grad, async_op=True))
        for pending in sums:
            pending.wait()

    def whole(self, tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Return the whole tensor on rank 0's CPU, and an empty one on the others. Every rank must call."""
        tensor = tensor.detach()
        if isinstance(tensor, DTensor):
            tensor = cast(DTensor, tensor.to(dtype=dtype)).full_tensor()
        return torch.empty(0) if self.rank else tensor.to("cpu", dtype)

    @torch.no_grad()
    def fill(self, tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        """Copy into a tensor this rank's rows of the whole, and return it. The other rows are not read."""
        if isinstance(tensor, DTensor):
            rows = math.ceil(len(whole) / self.shards)
            tensor.to_local().copy_(whole[self.rank * rows :][:rows])
        else:
            tensor.copy_(whole)
        return tensor

    def _convert(self, module: torch.nn.Module, dtype: torch.dtype | None) -> None:
        for parameter in module.parameters():
            is_quantised = not parameter.is_floating_point() or parameter.element_size() == 1
            if dtype and not is_quantised and not isinstance(parameter, DTensor):
                # The weight may be mapped from a file, or shared with a snapshot.
                parameter.data = parameter.data.to(
                    self.device, dtype, copy=True, memory_format=torch.contiguous_format
                )
