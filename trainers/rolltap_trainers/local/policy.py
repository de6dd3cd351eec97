"""The policy is the model that is trained, with its optimiser. Each rank has a replica or a shard."""

import copy
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from peft.tuners.tuners_utils import BaseTunerLayer
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.utils.logging import disable_progress_bar

from rolltap.engines.embedded import models
from rolltap.errors import SetupError
from rolltap.train_config import Local, TrainConfig
from rolltap.utils.adapters import is_adapter
from rolltap_trainers.local import loss
from rolltap_trainers.local.attention import attending_over, can_share_prefixes
from rolltap_trainers.local.batching import Batching
from rolltap_trainers.local.checkpoints import TrainedState
from rolltap_trainers.local.layout import Layout, Planned
from rolltap_trainers.local.loading import load_model
from rolltap_trainers.local.logprobs import MicroBatch, logprobs
from rolltap_trainers.local.prefixes import prefix_order
from rolltap_trainers.metrics import Comparison, StepResult
from rolltap_trainers.rows import Row

logger = logging.getLogger("rolltap")

T = TypeVar("T")
# The logprobs of each row's trained tokens, by the row's `id`.
RowLogprobs = dict[int, torch.Tensor]

_MAX_GRADIENT_NORM = 1.0
# The run stops when this many of the recent updates have been skipped.
_MAX_SKIPPED_UPDATES = 3
_RECENT_UPDATES = 10
_CHECKED_ROWS = 3
# Rounding explains a mean difference up to this between the logprobs of shared and of plain rows.
_SHARING_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


class _Scorer(torch.nn.Module):
    """This module runs the model and scores the tokens in one forward pass.

    FSDP keeps the output layer gathered only during its root module's pass, so the root must do both.
    """

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        self._temperature = temperature
        self.always_reduced: list[str] = []

    def forward(self, batch: MicroBatch) -> torch.Tensor:
        values = logprobs(self.model, batch, self._temperature)
        for name in self.always_reduced:
            values = values + 0 * self.model.get_parameter(name).flatten()[0]
        return values


class Policy:
    """Holds one rank's part of the model and of the optimiser."""

    def __init__(self, config: TrainConfig[Local], rank: int = 0) -> None:
        self._config = config
        self._rank = rank
        self._loss = loss.resolve(config.loss)
        self._dtype = models.compute_dtype()
        self._device = models.device()
        backend = Planned.of(config.backend)
        self._layout = Layout(rank, backend.gpus, 1 if backend.replicates else backend.gpus, self._device)
        self._model, self._adapter = load_model(config, self._dtype)
        # Once the model is loaded, progress bars would only be drawn again at every step.
        disable_progress_bar()

        embedded = rank == 0 and config.samples and not config.driver.server.engine
        self.sampling_model = self._snapshot() if embedded else None
        # A new adapter starts as no change, so the model without it is the reference.
        has_new_adapter = self._adapter is not None and not is_adapter(config.model)
        has_reference = backend.kl and not has_new_adapter
        self._reference = self._place(self._snapshot(), self._dtype) if has_reference else None
        # The snapshots come first, so that they keep the precision that the model is sampled in.
        self._autocast = self._adapter.prepare_training() if self._adapter else self._dtype != torch.float32
        if config.backend.gradient_checkpointing:
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        # Dropout stays off, as it is when sampling. Only the layers' checkpointing asks for training mode.
        for module in self._model.modules():
            module.training = getattr(module, "gradient_checkpointing", False)
        if self._adapter:
            # The fused optimiser needs each weight and its moments to have the same strides.
            for parameter in self._model.parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.contiguous()
        # Small updates would be rounded away in 16 bits.
        self._scorer = self._place(self._model, torch.float32)
        if self.sampling_model is not None:
            self._layout.move(self.sampling_model, None if self._adapter else self._dtype)
        self._trained = {name: value for name, value in self._model.named_parameters() if value.requires_grad}
        rate = config.effective_learning_rate(lora=self._adapter is not None)
        self._optimizer = torch.optim.Adam(self._trained.values(), lr=rate, fused=True)
        self._state = TrainedState(
            config, self._layout, self._model, self._adapter, self._trained, self._optimizer
        )
        self.optimizer_steps = 0
        self._recent_skips: deque[bool] = deque(maxlen=_RECENT_UPDATES)
        self._batching = Batching(
            config.backend.micro_batch_tokens,
            can_share_prefixes(self._model),
            config.backend.gpus,
            backend.room_tokens or config.driver.max_length or math.inf,
            self._layout.is_sharded,
        )
        self._is_sharing_checked = False

    def step(self, minibatches: list[list[Row]]) -> StepResult:
        """Take one optimiser step for each minibatch whose gradient is finite."""
        for rows in minibatches:
            self._check_sharing(rows)
        # The first minibatch needs no extra pass, since its training pass uses the old weights.
        old_logprobs = [None, *map(self._row_logprobs, minibatches[1:])]
        result = StepResult()
        for rows, old in zip(minibatches, old_logprobs, strict=True):
            parts = self._passes(rows, partial(self._backward, old_by_row=old))
            norm = self._update()
            for part in parts:
                result.add(replace(part, loss=0, kl=0) if norm is None else part)
            result.gradient_norms.append(norm or 0.0)
            result.skipped_updates += norm is None
        return result

    @torch.no_grad()
    def total_loss(self, rows: list[Row]) -> float:
        """Return minus the weighted sum of the logprobs of this rank's share."""
        self._check_sharing(rows)
        return -sum(
            self._passes(rows, lambda batch: (self._score(self._scorer, batch) * batch.weights).sum().item())
        )

    def weights(self) -> dict[str, torch.Tensor]:
        """Return the trained weights for the sampling model. Every rank must call this; rank 0 gets them."""
        if not self._layout.is_sharded:
            return {} if self._rank else {name: value.detach() for name, value in self._trained.items()}
        dtype = None if self._adapter else self._dtype
        return {name: self._layout.whole(value, dtype) for name, value in self._trained.items()}

    def export(self, folder: Path) -> None:
        """Write an adapter or a model for a server, which samples in the compute precision."""
        self._state.export(folder, self._dtype, with_tokenizer=False)

    def export_with_tokenizer(self, folder: Path) -> None:
        """Write the run's result, in full precision, as a folder that `--model` takes."""
        self._state.export(folder, torch.float32, with_tokenizer=True)

    def save(self, checkpoint: Path) -> None:
        """Write a checkpoint, from which a run can resume on any number of GPUs."""
        self._state.save(checkpoint, self._dtype)

    def restore(self, checkpoint: Path) -> None:
        self._drop_gathered_weights()
        self._state.restore(checkpoint)

    def start_from(self, adapter: Path) -> None:
        """Take a saved adapter's weights, and start the optimiser afresh."""
        self._drop_gathered_weights()
        self._state.start_from(adapter)

    def _drop_gathered_weights(self) -> None:
        """Drop the weights outside the layers, which FSDP keeps after a pass that has no backward half."""
        if isinstance(self._scorer, FSDPModule):
            self._scorer.reshard()

    def _update(self) -> float | None:
        """Apply the gradient and return its norm. If it is not finite, drop it and return None."""
        self._layout.sum_gradients(self._trained.values())
        norm = torch.nn.utils.clip_grad_norm_(self._trained.values(), _MAX_GRADIENT_NORM)
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        is_finite = bool(norm.isfinite())
        if is_finite:
            self._optimizer.step()
            self.optimizer_steps += 1
        self._optimizer.zero_grad()
        self._recent_skips.append(not is_finite)
        if is_finite:
            return norm.item()
        if sum(self._recent_skips) >= _MAX_SKIPPED_UPDATES:
            advice = "Start again with a lower --learning-rate."
            if not self.optimizer_steps and ":" in self._config.loss:
                advice = f"Check {self._config.loss} for a division by zero."
            raise SetupError(
                f"The gradient was not finite in {_MAX_SKIPPED_UPDATES} of the last "
                f"{len(self._recent_skips)} updates. {advice}"
            )
        self._warn("The gradient is not finite, so this update is skipped.")
        return None

    def _passes(self, rows: list[Row], run: Callable[[MicroBatch], T]) -> list[T]:
        """Run each of this rank's micro-batches. If memory runs out, start again with smaller ones."""
        while True:
            results = []
            for batch_rows in self._batching.shares(rows)[self._rank]:
                shares_prefixes = self._batching.shares_prefixes
                batch = MicroBatch.of(batch_rows, self._device, share_prefixes=shares_prefixes)
                tokens = max(batch.computed_tokens, len(batch.weights))
                try:
                    results.append(run(batch))
                except torch.OutOfMemoryError:
                    # A backward pass that failed has added an unknown part of its gradient.
                    self._optimizer.zero_grad()
                    # With shards, the other ranks would be waiting in the middle of the pass.
                    if len(batch_rows) == 1 or self._layout.is_sharded:
                        raise
                    self._batching = self._batching.below(tokens)
                    break
            else:
                return results
            where = f" on GPU {self._rank}" if self._layout.ranks > 1 else ""
            logger.warning(
                f"A micro-batch of {tokens:,} tokens ran out of memory{where}. "
                f"From now on they have at most {self._batching.max_tokens:,}."
            )

    @torch.no_grad()
    def _row_logprobs(self, rows: list[Row]) -> RowLogprobs:
        """Return the logprobs of this rank's share of the rows."""

        def score(batch: MicroBatch) -> RowLogprobs:
            return dict(zip(map(id, batch.rows), batch.by_row(self._score(self._scorer, batch)), strict=True))

        return {key: values for part in self._passes(rows, score) for key, values in part.items()}

    @torch.no_grad()
    def _check_sharing(self, rows: list[Row]) -> None:
        """Score the first rows that are packed together both ways, and stop sharing if they differ."""
        if self._is_sharing_checked or not self._batching.shares_prefixes:
            return
        # Ranks with shards check the same rows, so that all make the same passes.
        batches = (batch for share in self._batching.shares(rows) for batch in share)
        distinct = (list({prefix_order(row): row for row in batch}.values()) for batch in batches)
        checked = next((batch[:_CHECKED_ROWS] for batch in distinct if len(batch) > 1), None)
        gap = torch.tensor(-1.0, device=self._device)
        if checked is not None:
            shared = self._score(self._scorer, MicroBatch.of(checked, self._device, share_prefixes=True))
            plain = [self._score(self._scorer, MicroBatch.of([row], self._device)) for row in checked]
            gap = (shared - torch.cat(plain)).abs().mean().nan_to_num(torch.inf)
        # A replica that has split its micro-batches may find no rows to check while another does.
        if self._layout.ranks > 1:
            dist.all_reduce(gap, dist.ReduceOp.MAX)
        if gap < 0:
            return
        self._is_sharing_checked = True
        if gap > _SHARING_TOLERANCE[self._dtype]:
            self._batching = replace(self._batching, shares_prefixes=False)
            self._warn(
                f"Sharing prefixes changes this model's logprobs by {gap:.2g}, so each row is computed whole."
            )

    def _warn(self, message: str) -> None:
        if not self._rank:
            logger.warning(message)

    def _backward(self, batch: MicroBatch, old_by_row: RowLogprobs | None) -> StepResult:
        """Add the micro-batch's gradient to the model's."""
        config = self._config
        result = StepResult(computed_tokens=batch.computed_tokens)
        # This pass comes first, so that it does not add to the training pass's memory.
        reference_logprobs = self._reference_logprobs(batch) if config.backend.kl else None
        trainer_logprobs = self._score(self._scorer, batch)
        old_logprobs = trainer_logprobs.detach()
        # A row that only fills a pass has no weight, and no old logprobs.
        if old_by_row is not None and any(row.weight for row in batch.rows):
            old_logprobs = torch.cat([old_by_row[id(row)] for row in batch.rows])
        tokens = loss.Tokens(
            trainer_logprobs,
            old_logprobs,
            torch.where(batch.constrained, old_logprobs, batch.inference_logprobs),
            batch.advantages,
            batch.row_index,
            config.clip_range,
        )
        total = (self._loss(tokens) * batch.weights).sum()
        if reference_logprobs is not None:
            kl = (loss.kl_divergence(trainer_logprobs, reference_logprobs) * batch.weights).sum()
            total = total + config.backend.kl * kl
            result.kl = kl.item()
        with attending_over(batch.tree, self._model):
            # FSDP averages the shards' gradients, and the weights already make a mean.
            (total * self._layout.shards).backward()
        result.loss = total.item()

        old, new = (batch.by_row(values.detach().cpu()) for values in (old_logprobs, trainer_logprobs))
        for index, row in enumerate(batch.rows):
            if row.weight:
                result.comparisons.append(Comparison.of(row, old[index].numpy(), new[index].numpy()))
                result.row_tokens += len(row.token_ids)
        return result

    @torch.no_grad()
    def _reference_logprobs(self, batch: MicroBatch) -> torch.Tensor:
        if self._reference is not None:
            return self._score(self._reference, batch)
        with _without_adapter(self._model):
            return self._score(self._scorer, batch)

    def _score(self, scorer: _Scorer, batch: MicroBatch) -> torch.Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._autocast):
            values: torch.Tensor = scorer(batch)
        return values

    def _snapshot(self) -> Any:
        """Copy the model as it is now, sharing a frozen base. Full weights are copied when placed."""
        copies = {}
        for parameter in self._model.parameters():
            copies[id(parameter)] = parameter
            if parameter.requires_grad or (not self._adapter and parameter.is_floating_point()):
                value = parameter.detach()
                copies[id(parameter)] = torch.nn.Parameter(value.clone() if self._adapter else value, False)
        return copy.deepcopy(self._model, copies).eval()

    def _place(self, model: Any, full_dtype: torch.dtype) -> _Scorer:
        """Put the model on the device, or shard it over the ranks. Full weights become `full_dtype`."""
        scorer = _Scorer(model, self._config.sampling.temperature)
        dtype, pass_dtype = (None, None) if self._adapter else (full_dtype, self._dtype)
        if not self._layout.is_sharded:
            self._layout.move(scorer, dtype)
            return scorer
        layers = model.get_decoder().layers
        if hasattr(model.config, "vision_config"):
            # Every rank must reduce the same gradients in the same order, with or without an image.
            model.enable_input_require_grads()
            in_layers = set(layers.parameters())
            scorer.always_reduced = [
                name
                for name, parameter in model.named_parameters()
                if parameter.requires_grad and parameter not in in_layers
            ]
        self._layout.shard(scorer, layers, dtype, pass_dtype)
        return scorer


@contextmanager
def _without_adapter(model: torch.nn.Module) -> Iterator[None]:
    # PEFT's own switch also freezes the weights, and under FSDP it would not thaw the same tensors.
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
