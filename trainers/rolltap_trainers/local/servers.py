"""Gives SGLang and vLLM servers each step's weights, through a folder that they can read."""

import asyncio
import secrets
import shutil
import threading
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from pathlib import Path

from msgspec import structs

from rolltap.config import GatewayConfig
from rolltap.engines.admin import EngineAdmin, lora_flags, start_advice
from rolltap.engines.base import Chunk, Engine, EngineInfo, Generation
from rolltap.engines.policy import RELEASE_PREFIX
from rolltap.engines.pool import remote_engine, remote_engines
from rolltap.engines.sglang_info import ServerInfo
from rolltap.errors import EngineError, EngineUnavailable, SetupError
from rolltap.sampling import VersionSpan
from rolltap.utils.adapters import base_model
from rolltap.utils.retry import through_outages
from rolltap_trainers.local.families import served_modules

Export = Callable[[Path], Awaitable[object]]


def sglang_flags(lora_rank: int, model: str) -> list[str]:
    """Return the flags, other than an admin key, that SGLang needs to take a run's weights."""
    return lora_flags("sglang", lora_rank, served_modules(model, "sglang")) if lora_rank else []


class _Server(EngineAdmin):
    """This client checks one server, and gives it a run's weights."""

    def __init__(self, config: GatewayConfig, url: str, lora_rank: int) -> None:
        super().__init__(config, url, self._how_to_start)
        self._is_vllm = config.engine_type == "vllm"
        self._url = url
        self._config = config
        self._lora_rank = lora_rank
        self._info = ServerInfo()

    async def check(self) -> None:
        if not self._is_vllm:
            await self._check_flags()
        if not self._lora_rank and any(name.startswith(RELEASE_PREFIX) for name in await self.adapters()):
            raise SetupError(
                f"{self.client.name} serves an app's releases, and full weights would replace their base. "
                "Train on another engine, or train a LoRA."
            )
        base = self._config.update(model=base_model(self._config.model))
        async with aclosing(remote_engine(base, self._url)) as engine:
            try:
                mismatch = (await engine.describe()).mismatch
            except EngineUnavailable:
                raise
            except EngineError as error:
                raise SetupError(str(error)) from None
        # Full weights replace whatever the server holds, but an adapter is added to those weights.
        if mismatch and self._lora_rank:
            raise SetupError(f"An adapter must be trained on its own base model. {mismatch}")

    async def _check_flags(self) -> None:
        info = await self.client.get("/server_info", ServerInfo) or ServerInfo()
        if not info.known:
            raise SetupError(
                f"{self.client.name} is a router, or no SGLang server. Give each server as an --engine of "
                "its own, and for vLLM add --engine-type vllm."
            )
        if self._lora_rank and not (info.enable_lora and (info.max_lora_rank or 0) >= self._lora_rank):
            raise self.refusal(f"cannot load an adapter of rank {self._lora_rank}")
        self._info = info

    async def update_weights(self, folder: Path, version: str) -> None:
        # A retracted request keeps its grammar, but only from SGLang 1.0 do replies give tokens' versions.
        await self.post("/pause_generation", {"mode": "abort" if self._info.before_1_0 else "retract"})
        try:
            body = {"model_path": str(folder), "weight_version": version, "flush_cache": True}
            await self.post("/update_weights_from_disk", body)
        finally:
            await self.post("/continue_generation", {})

    def _how_to_start(self) -> str:
        config, rank = self._config, self._lora_rank
        flags = lora_flags("vllm", rank, []) if self._is_vllm else sglang_flags(rank, config.model)
        folder = Path(config.journal or config.store).absolute()
        return start_advice(config, flags, base_model(config.model), folder)


class _AdapterEngine:
    """This engine samples each generation from the newest adapter. The gateway's thread calls it."""

    def __init__(self, engine: Engine) -> None:
        self.name = engine.name
        self._engine = engine
        self._lock = threading.Lock()
        self._newest = ("", "")
        self._running: Counter[str] = Counter()

    def switch(self, adapter: str, version: str) -> set[str]:
        """Sample from this adapter from now on, and return the adapters that are still in use."""
        with self._lock:
            self._newest = (adapter, version)
            self._running = +self._running
            return {adapter, *self._running}

    async def describe(self) -> EngineInfo:
        # The engine's only warning is that no adapter is named.
        return structs.replace(await self._engine.describe(), warnings=())

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        with self._lock:
            adapter, version = self._newest
            self._running[adapter] += 1
        generation = structs.replace(generation, adapter=adapter)
        count = 0
        try:
            async with aclosing(self._engine.generate(generation)) as chunks:
                async for chunk in chunks:
                    count += len(chunk.ids)
                    yield structs.replace(chunk, versions=[VersionSpan(0, count, version)])
        finally:
            with self._lock:
                self._running[adapter] -= 1

    async def aclose(self) -> None:
        await self._engine.aclose()


class Servers:
    """This class publishes a run's weights to all its servers.

    A new adapter has a new name, and so a prefix cache of its own. Full weights flush the cache.
    """

    def __init__(self, config: GatewayConfig, lora_rank: int, run_folder: Path, export: Export) -> None:
        self._servers = [_Server(config, url, lora_rank) for url in config.engine]
        # The servers are checked at the start. From then on the policy is what this run publishes.
        engine = remote_engines(config.update(model="", engine_model=None))
        self._adapters = _AdapterEngine(engine) if lora_rank else None
        self.engine: Engine = self._adapters or engine
        self._folder = run_folder.absolute() / "published"
        self._run_prefix = f"rolltap--{run_folder.name}--"
        self._export = export
        self._published: set[str] = set()
        self._in_use: set[str] = set()
        self._version = ""

    async def start(self) -> None:
        """Check the servers, and clear away what a killed start of this run left."""
        for server in self._servers:
            await server.check()
            for name in await server.adapters():
                if name.startswith(self._run_prefix):
                    await server.unload_adapter(name)
        shutil.rmtree(self._folder, ignore_errors=True)

    async def publish(self, version: str) -> None:
        # An earlier try that met an outage may have left its weights.
        await self._withdraw_unused()
        # A resumed run repeats versions, which must not find the earlier weights' prefixes in the cache.
        name = f"{self._run_prefix}{secrets.token_hex(4)}-{version}"
        folder = self._folder / name
        await self._export(folder)
        self._published.add(name)
        self._version = version
        if self._adapters:
            await self._on_each(lambda server: server.load_adapter(name, folder))
            self._in_use = self._adapters.switch(name, version)
        else:
            await self._on_each(lambda server: server.update_weights(folder, version))
            self._in_use = {name}
        await self._withdraw_unused()

    async def hand_over(self, output: Path) -> None:
        """Have the servers load the run's result, so that `--model` can name the weights that they keep.

        A result outside the run's folder is not loaded, since they may be unable to read it.
        """
        if (folder := Path.cwd() / output).is_relative_to(self._folder.parent):
            update = partial(self._on_each, lambda server: server.update_weights(folder, self._version))
            await through_outages(update)

    async def aclose(self) -> None:
        for name in list(self._published):
            # The server may be down, or may have refused the weights. The run's own error says so.
            with suppress(EngineError, SetupError):
                await self._withdraw(name)
        for server in self._servers:
            await server.aclose()

    async def _withdraw_unused(self) -> None:
        for name in self._published - self._in_use:
            await self._withdraw(name)

    async def _withdraw(self, name: str) -> None:
        await asyncio.to_thread(shutil.rmtree, self._folder / name, ignore_errors=True)
        if self._adapters:
            await self._on_each(lambda server: server.unload_adapter(name))
        self._published.remove(name)

    async def _on_each(self, request: Callable[[_Server], Awaitable[None]]) -> None:
        """Send a request to every server. Wait for all even if one fails, so that no retry overlaps it."""
        for outcome in await asyncio.gather(*map(request, self._servers), return_exceptions=True):
            if outcome is not None:
                raise outcome
