"""Trains with torch on this machine, while the embedded engine, SGLang or vLLM samples."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import torch
from safetensors import SafetensorError

from rolltap.engines.base import Engine
from rolltap.engines.embedded.engine import EmbeddedEngine
from rolltap.engines.servable import check_servable
from rolltap.errors import SetupError
from rolltap.store.catalog import Catalog
from rolltap.store.objects import local_folder
from rolltap.store.releases import ReleaseLog
from rolltap.templates.loading import transformers_tokenizer
from rolltap.train_config import FromStore, Local, TrainConfig
from rolltap.utils.adapters import adapter_config
from rolltap.utils.plugins import absolute_spec
from rolltap_trainers.local import loss, sglang_process
from rolltap_trainers.local.engine_cache import EngineCache
from rolltap_trainers.local.families import check_family
from rolltap_trainers.local.loading import lora_rank
from rolltap_trainers.local.placement import Cards
from rolltap_trainers.local.plan import make_plan
from rolltap_trainers.local.policy import Policy
from rolltap_trainers.local.ranks import Ranks
from rolltap_trainers.local.servers import Servers
from rolltap_trainers.metrics import Metrics, pass_metrics, ratio_metrics
from rolltap_trainers.rows import Row
from rolltap_trainers.runs import writing_to

logger = logging.getLogger("rolltap")

T = TypeVar("T")


class LocalLearner:
    engine: Engine
    _embedded: EmbeddedEngine

    def __init__(self, config: TrainConfig[Local]) -> None:
        server = config.driver.server
        config = self._config = _with_live_rank(config)
        self._lora_rank = lora_rank(config)
        self._sglang_flags = sglang_process.user_flags(server)
        self._stack = AsyncExitStack()
        self._servers: Servers | None = None
        self._engine_cache: EngineCache | None = None
        # A server's batches vary, so seeds would not make its samples repeat.
        self.is_seeded = not server.engine
        loss.resolve(config.loss)
        if self._sglang_flags is not None and not config.backend.dry_run:
            sglang_process.program()
        if server.engine and server.engine_type == "vllm" and not self._lora_rank:
            raise SetupError("vLLM is given adapters only. Give a --lora-rank above 0, or use SGLang.")
        if server.engine:
            check_servable(config.model, server.engine_type, merged=not self._lora_rank)
            check_family(server, self._lora_rank)
        if config.backend.gpus > 1:
            # The other ranks load the loss by its name, so refuse one that they could not find.
            absolute_spec(config.loss)
        self._cards = Cards.find(config.backend)
        self.plan = make_plan(config, self._lora_rank, self._sglang_flags, self._cards)
        self._ranks = Ranks(self.plan.config)
        if config.samples and not server.engine and torch.cuda.is_available():
            logger.warning("Sampling is faster with --engine sglang, which needs: pip install '.[sglang]'")

    @property
    def optimizer_steps(self) -> int:
        return self._ranks.first.optimizer_steps

    async def begin(self, run_folder: Path, checkpoint: Path | None) -> None:
        if self._cards:
            print(self.plan.summary, flush=True)
        # A new adapter is seeded, and the caller of `rolltap.train` gets its generators back as they were.
        self._stack.enter_context(torch.random.fork_rng(range(min(torch.cuda.device_count(), 1))))
        await self._stack.enter_async_context(aclosing(self._ranks))
        # The servers come first: they are quick to check, and SGLang takes its share of the free memory.
        if self._config.driver.server.engine:
            self._servers = await self._open_servers(run_folder)
            self.engine = self._servers.engine
        await self._ranks.start()
        if checkpoint is not None:
            await self._ranks.call(Policy.restore, checkpoint)
        if (model := self._ranks.first.sampling_model) is not None:
            self.engine = self._embedded = EmbeddedEngine(model, transformers_tokenizer(self._config.model))

    async def update(self, minibatches: list[list[Row]]) -> Metrics:
        results = await self._run_passes(Policy.step, minibatches)
        kl = sum(result.kl for result in results) / len(minibatches)
        metrics: Metrics = {
            "loss": sum(result.loss for result in results) / len(minibatches),
            "gradient_norm": fmean(results[0].gradient_norms),
            "kl": kl if self._config.backend.kl else None,
            **pass_metrics(results),
        }
        if self._config.loss == "sft":
            return metrics
        comparisons = [comparison for result in results for comparison in result.comparisons]
        return metrics | ratio_metrics(comparisons, self._config)

    async def loss(self, rows: list[Row]) -> float:
        weight = 1 / sum(row.trained_tokens for row in rows)
        return sum(await self._run_passes(Policy.total_loss, [replace(row, weight=weight) for row in rows]))

    async def publish(self, version: str) -> None:
        if self._servers:
            await self._servers.publish(version)
        elif self._config.samples:
            await self._publish_embedded(version)

    async def save(self, checkpoint: Path) -> None:
        await self._write(Policy.save, checkpoint)

    async def export(self, output: Path) -> str:
        await self._write(Policy.export_with_tokenizer, output)
        if self._servers and not self._lora_rank:
            await self._servers.hand_over(output)
        return str(output)

    async def export_adapter(self, folder: Path) -> None:
        await self._write(Policy.export, folder)

    async def start_from(self, adapter: Path) -> None:
        await self._ranks.call(Policy.start_from, adapter)

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def _open_servers(self, run_folder: Path) -> Servers:
        config = self._config.driver.server
        if self._sglang_flags is not None:
            flags = [*self.plan.sglang_flags, *self._sglang_flags]
            launch = sglang_process.launched(self._config, self._lora_rank, flags, run_folder)
            config = await self._stack.enter_async_context(launch)
            if self.plan.releases_cache:
                self._engine_cache = await self._stack.enter_async_context(aclosing(EngineCache(config)))
        servers = Servers(config, self._lora_rank, run_folder, partial(self._write, Policy.export))
        await self._stack.enter_async_context(aclosing(servers))
        await servers.start()
        return servers

    async def _run_passes(self, method: Callable[..., T], *arguments: object) -> list[T]:
        """Run a method that needs memory for activations, and then leave that memory to the servers."""
        async with self._engine_cache.released() if self._engine_cache else nullcontext():
            results = await self._ranks.call(method, *arguments)
            if self._servers:
                await self._ranks.call(_free_unused_memory)
        return results

    async def _write(self, method: Callable[[Policy, Path], None], folder: Path) -> None:
        with _writing_model(folder):
            await self._ranks.call(method, folder)

    async def _publish_embedded(self, version: str) -> None:
        weights = (await self._ranks.call(Policy.weights))[0]
        model = self._ranks.first.sampling_model
        assert model is not None
        await self._embedded.update(lambda: model.load_state_dict(weights, strict=False), version)


def _with_live_rank(config: TrainConfig[Local]) -> TrainConfig[Local]:
    """Give a follower the rank of the release that it goes on from, unless the user has chosen one."""
    if not (isinstance(config.source, FromStore) and config.follows and config.lora_rank is None):
        return config
    log = ReleaseLog(Catalog.existing(config.source.path).objects)
    if not (live := log.read().live.proposed):
        return config
    server = config.driver.server
    folder = log.adapter_folder(live.adapter, local_folder(server.store, server.journal))
    return config.update(lora_rank=adapter_config(str(folder)).r)


def _free_unused_memory(_: Policy) -> None:
    torch.cuda.empty_cache()


@contextmanager
def _writing_model(folder: Path) -> Iterator[None]:
    """Report a failed write in one plain message. Each library has its own error for a full disk."""
    with writing_to(folder, RuntimeError, SafetensorError):
        try:
            yield
        except Exception as error:
            # The tokenizers library raises the base class itself.
            if type(error) is Exception:
                raise OSError(error) from None
            raise


open_learner = LocalLearner
