"""The local backend. The embedded engine samples from the very model that is trained."""

import asyncio
import copy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from rolltap.engines.embedded.engine import EmbeddedEngine, load_model
from rolltap.errors import SetupError
from rolltap.utils.interrupts import run_to_the_end
from rolltap.vision.processor import copy_processor
from rolltap_trainers.local.loss import MicroBatch, clipped_loss, kl_divergence, logprobs, micro_batches
from rolltap_trainers.loop import train
from rolltap_trainers.metrics import Metrics, gap_metrics
from rolltap_trainers.plan import DEFAULT_LORA_RANK, Plan
from rolltap_trainers.rows import Row

REFUSED = frozenset({"dry_run", "gpus", "tinker_url"})

_MAX_GRADIENT_NORM = 1.0


def run(plan: Plan) -> None:
    run_to_the_end(train(plan, LocalLearner(plan), "local"))


class LocalLearner:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        rank = DEFAULT_LORA_RANK if plan.lora_rank is None else plan.lora_rank
        # Small updates would be rounded away in 16 bits. PEFT keeps its own weights in float32.
        self._model = load_model(plan.model, float32=not rank)
        self._tokenizer = AutoTokenizer.from_pretrained(plan.model, trust_remote_code=False)
        self._frozen = copy.deepcopy(self._model).requires_grad_(False) if plan.kl and not rank else None
        torch.manual_seed(plan.seed)
        lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        # PEFT changes the model in place.
        self._adapted: Any = get_peft_model(self._model, lora) if rank else None
        self._trained = {name: value for name, value in self._model.named_parameters() if value.requires_grad}
        self._optimizer = torch.optim.Adam(self._trained.values(), lr=plan.rate(lora=rank > 0))
        if plan.gradient_checkpointing:
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        self.engine = EmbeddedEngine(self._model, self._tokenizer)

    async def begin(self, checkpoint: Path | None, step: int) -> None:
        await self.engine.update(lambda: self._restore(checkpoint), str(step))

    async def update(self, rows: list[Row], step: int) -> Metrics:
        try:
            return await self.engine.update(lambda: self._learn(rows) if rows else {}, str(step + 1))
        except torch.OutOfMemoryError:
            raise SetupError(
                "The update ran out of memory. Lower --micro-batch-tokens or --max-length, or pass "
                "--gradient-checkpointing; the run then resumes."
            ) from None

    async def save(self, checkpoint: Path) -> None:
        state = {"weights": self._trained, "optimizer": self._optimizer.state_dict()}
        await asyncio.to_thread(torch.save, state, checkpoint / "state.pt")

    async def export(self, output: Path) -> str:
        if template := self._plan.rollouts.chat_template:
            self._tokenizer.chat_template = await asyncio.to_thread(Path(template).read_text, "utf-8-sig")
        for part in (self._adapted or self._model, self._tokenizer):
            await asyncio.to_thread(part.save_pretrained, output)
        if hasattr(self._model.config, "vision_config"):
            await asyncio.to_thread(copy_processor, self._plan.model, output)
        return str(output)

    def _learn(self, rows: list[Row]) -> Metrics:
        plan, gaps, loss, divergence = self._plan, [], 0.0, 0.0
        # Dropout stays off, as it was when sampling. Only the layers' checkpointing asks for training mode.
        for module in self._model.modules():
            module.training = getattr(module, "gradient_checkpointing", False)
        for batch in micro_batches(rows, plan.micro_batch_tokens, self._model.device):
            reference = self._reference(batch) if plan.kl else None
            current = logprobs(self._model, batch, plan.temperature)
            part = clipped_loss(current, batch, plan.clip)
            if reference is not None:
                kl = kl_divergence(current, reference, batch)
                part, divergence = part + plan.kl * kl, divergence + kl.item()
            part.backward()
            loss += part.item()
            gaps += (current.detach() - batch.recorded).tolist()
        self._model.eval()

        norm = torch.nn.utils.clip_grad_norm_(self._trained.values(), _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise SetupError("The gradient is not finite. Start again with a lower --learning-rate.")
        self._optimizer.step()
        self._optimizer.zero_grad()
        metrics: Metrics = {"loss": loss, "gradient_norm": norm.item(), "kl": divergence if plan.kl else None}
        return metrics | gap_metrics(gaps)

    @torch.no_grad()
    def _reference(self, batch: MicroBatch) -> torch.Tensor:
        if self._frozen is not None:
            return logprobs(self._frozen, batch, self._plan.temperature)
        with self._adapted.disable_adapter():
            return logprobs(self._model, batch, self._plan.temperature)

    @torch.no_grad()
    def _restore(self, checkpoint: Path | None) -> None:
        if checkpoint is not None:
            state = torch.load(checkpoint / "state.pt", map_location="cpu", weights_only=True)
            for name, value in self._trained.items():
                value.copy_(state["weights"][name])
            self._optimizer.load_state_dict(state["optimizer"])
