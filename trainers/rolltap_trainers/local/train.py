"""The local backend. The embedded engine samples from the very model that is trained."""

import asyncio
import copy
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from rolltap.config import DEFAULT_LORA_RANK, TrainConfig
from rolltap.engines.embedded.engine import EmbeddedEngine, load_model
from rolltap.errors import SetupError
from rolltap.tasks.task import TrainingTasks
from rolltap.utils.interrupts import run_to_the_end
from rolltap.vision.processor import copy_processor
from rolltap_trainers.local.loss import MicroBatch, clipped_loss, kl_divergence, logprobs, micro_batches
from rolltap_trainers.loop import train
from rolltap_trainers.metrics import Metrics, gap_metrics
from rolltap_trainers.rows import Row

REFUSED = frozenset({"dry_run", "gpus", "tinker_url"})

_MAX_GRADIENT_NORM = 1.0


def run(config: TrainConfig, tasks: TrainingTasks) -> None:
    run_to_the_end(train(config, tasks, LocalLearner(config)))


class LocalLearner:
    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        rank = DEFAULT_LORA_RANK if config.lora_rank is None else config.lora_rank
        # Small updates would be rounded away in 16 bits. PEFT keeps its own weights in float32.
        self._model = load_model(config.model, float32=not rank)
        self._tokenizer = AutoTokenizer.from_pretrained(config.model, trust_remote_code=False)
        self._frozen = copy.deepcopy(self._model).requires_grad_(False) if config.kl and not rank else None
        torch.manual_seed(config.seed)
        lora = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        # PEFT changes the model in place.
        self._adapted: Any = get_peft_model(self._model, lora) if rank else None
        self._trained = {name: value for name, value in self._model.named_parameters() if value.requires_grad}
        self._optimizer = torch.optim.Adam(
            self._trained.values(), lr=config.effective_learning_rate(lora=rank > 0)
        )
        if config.gradient_checkpointing:
            self._model.gradient_checkpointing_enable({"use_reentrant": False})
        self.engine = EmbeddedEngine(self._model, self._tokenizer)

    async def begin(self, checkpoint: Path | None, step: int) -> None:
        await self.engine.update(lambda: self._restore(checkpoint), str(step))

    async def update(self, rows: list[Row], step: int) -> Metrics:
        try:
            return await self.engine.update(lambda: self._train_step(rows) if rows else {}, str(step + 1))
        except torch.OutOfMemoryError:
            raise SetupError(
                "The update ran out of memory. Lower --micro-batch-tokens or --max-length, or pass "
                "--gradient-checkpointing; the run then resumes."
            ) from None

    async def save(self, checkpoint: Path) -> None:
        state = {"weights": self._trained, "optimizer": self._optimizer.state_dict()}
        await asyncio.to_thread(torch.save, state, checkpoint / "state.pt")

    async def export(self, output: Path) -> str:
        if template := self._config.driver.server.chat_template:
            self._tokenizer.chat_template = await asyncio.to_thread(Path(template).read_text, "utf-8-sig")
        for part in (self._adapted or self._model, self._tokenizer):
            await asyncio.to_thread(part.save_pretrained, output)
        if hasattr(self._model.config, "vision_config"):
            await asyncio.to_thread(copy_processor, self._config.model, output)
        return str(output)

    def _train_step(self, rows: list[Row]) -> Metrics:
        config = self._config
        gaps = []
        loss = 0.0
        divergence = 0.0
        # Dropout stays off, as it was when sampling. Only the layers' checkpointing asks for training mode.
        for module in self._model.modules():
            module.training = getattr(module, "gradient_checkpointing", False)
        for batch in micro_batches(rows, config.micro_batch_tokens, self._model.device):
            reference_logprobs = self._reference(batch) if config.kl else None
            trainer_logprobs = logprobs(self._model, batch, config.temperature)
            part = clipped_loss(trainer_logprobs, batch, config.clip)
            if reference_logprobs is not None:
                kl = kl_divergence(trainer_logprobs, reference_logprobs, batch)
                part = part + config.kl * kl
                divergence = divergence + kl.item()
            part.backward()
            loss += part.item()
            gaps += (trainer_logprobs.detach() - batch.inference_logprobs).tolist()
        self._model.eval()

        norm = torch.nn.utils.clip_grad_norm_(self._trained.values(), _MAX_GRADIENT_NORM)
        if not norm.isfinite():
            raise SetupError("The gradient is not finite. Start again with a lower --learning-rate.")
        self._optimizer.step()
        self._optimizer.zero_grad()
        metrics: Metrics = {
            "loss": loss,
            "gradient_norm": norm.item(),
            "kl": divergence if config.kl else None,
        }
        return metrics | gap_metrics(gaps)

    @torch.no_grad()
    def _reference(self, batch: MicroBatch) -> torch.Tensor:
        if self._frozen is not None:
            return logprobs(self._frozen, batch, self._config.temperature)
        with self._adapted.disable_adapter():
            return logprobs(self._model, batch, self._config.temperature)

    @torch.no_grad()
    def _restore(self, checkpoint: Path | None) -> None:
        if checkpoint is not None:
            state = torch.load(checkpoint / "state.pt", map_location="cpu", weights_only=True)
            for name, value in self._trained.items():
                value.copy_(state["weights"][name])
            self._optimizer.load_state_dict(state["optimizer"])
