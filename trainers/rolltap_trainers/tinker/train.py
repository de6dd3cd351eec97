"""The Tinker backend: a LoRA that lives on a Tinker server, which also samples from it."""

import os
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import tinker
from tinker.lib.public_interfaces.rest_client import RestClient

from rolltap.config import DEFAULT_LORA_RANK, TrainConfig
from rolltap.errors import SetupError
from rolltap.tasks.task import TrainingTasks
from rolltap.templates.loading import model_window
from rolltap.utils.interrupts import run_to_the_end
from rolltap.utils.plugins import call
from rolltap_trainers.loop import train
from rolltap_trainers.metrics import Metrics, gap_metrics
from rolltap_trainers.rows import Row
from rolltap_trainers.tinker.engine import SDK_ERRORS, TinkerEngine, datum

# Its trainer scores tokens at temperature 1, and has no reference model.
REFUSED = frozenset({"dry_run", "gpus", "temperature", "kl", "micro_batch_tokens", "gradient_checkpointing"})

_STATE = "tinker-path"


def run(config: TrainConfig, tasks: TrainingTasks) -> None:
    if config.lora_rank == 0:
        raise SetupError("--backend tinker trains only LoRA. Give a --lora-rank above 0.")
    run_to_the_end(train(config, tasks, TinkerLearner(config)))


class TinkerLearner:
    def __init__(self, config: TrainConfig) -> None:
        self._config = config
        self._url = config.tinker_url or os.environ.get("TINKER_BASE_URL")
        self._client: Any = None
        # SkyRL's server drops image chunks without a word, on all but one of its paths.
        self.engine = TinkerEngine(images=self._url is None)

    async def begin(self, checkpoint: Path | None, step: int) -> None:
        config = self._config
        service = await _ask(self._connect)
        # Newer SDKs have moved the question to their REST client.
        moved = hasattr(RestClient, "get_server_capabilities")
        capabilities = await _ask(
            (service.create_rest_client() if moved else service).get_server_capabilities
        )
        served = {model.model_name: model for model in capabilities.supported_models}
        if config.model not in served:
            raise SetupError(
                f"Tinker does not serve {config.model}. Choose --model from {', '.join(served)}."
            )
        self.engine.window = served[config.model].max_context_length or model_window(config.model)
        if checkpoint is None:
            rank = config.lora_rank or DEFAULT_LORA_RANK
            create = partial(service.create_lora_training_client, config.model, rank, config.seed)
        else:
            saved = (checkpoint / _STATE).read_text()
            create = partial(service.create_training_client_from_state_with_optimizer, saved)
        self._client = await _ask(create)
        await self._publish(step)

    async def update(self, rows: list[Row], step: int) -> Metrics:
        if not rows:
            self.engine.policy = (self.engine.policy[0], str(step + 1))
            return {}
        if not self.engine.images and any(row.images for row in rows):
            raise SetupError(
                "These rows have images, which only hosted Tinker takes. Leave out --tinker-url."
            )
        config = self._config
        data = [datum(row, row_mean=self._url is not None) for row in rows]
        clip = {"clip_low_threshold": 1 - config.clip, "clip_high_threshold": 1 + config.clip}
        scored = await _ask(partial(self._client.forward_backward, data, "ppo", clip))
        await _ask(
            partial(
                self._client.optim_step,
                tinker.AdamParams(learning_rate=config.effective_learning_rate(lora=True)),
            )
        )
        await self._publish(step + 1)
        gaps = [
            (output["logprobs"].to_numpy() - row.logprobs[1:])[row.loss_mask[1:] == 1]
            for row, output in zip(rows, scored.loss_fn_outputs, strict=True)
        ]
        return gap_metrics(np.concatenate(gaps).tolist())

    async def save(self, checkpoint: Path) -> None:
        saved = await _ask(partial(self._client.save_state, uuid.uuid4().hex))
        (checkpoint / _STATE).write_text(saved.path)

    async def export(self, output: Path) -> str:
        saved = await _ask(partial(self._client.save_weights_for_sampler, uuid.uuid4().hex))
        (output / _STATE).write_text(saved.path)
        return f"{saved.path}, noted in {output / _STATE}"

    def _connect(self) -> Any:
        key = os.environ.get("TINKER_API_KEY")
        if self._url is None:
            if not key:
                raise SetupError("Set TINKER_API_KEY, or give your own server's --tinker-url.")
            return tinker.ServiceClient()
        # The SDK would go on trying for minutes.
        try:
            httpx.get(f"{self._url.rstrip('/')}/api/v1/healthz", timeout=30)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise SetupError(f"Cannot reach Tinker at {self._url}: {error}. Check --tinker-url.") from None
        return tinker.ServiceClient(base_url=self._url, api_key=key or "tml-dummy")

    async def _publish(self, step: int) -> None:
        self.engine.policy = (await _ask(self._client.save_weights_and_get_sampling_client), str(step))


async def _ask(request: Callable[[], Any]) -> Any:
    """The SDK's blocking calls are the ones that all its versions have. Some return futures."""

    def wait() -> Any:
        answer = request()
        return answer.result() if hasattr(answer, "result") else answer

    try:
        return await call(wait)
    except SDK_ERRORS as error:
        raise SetupError(f"Tinker refused: {error}") from error
