"""This engine keeps a store's released adapters loaded on one server, also after the server restarts."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from pathlib import Path

from rolltap.config import GatewayConfig
from rolltap.engines.admin import EngineAdmin, lora_flags, start_advice
from rolltap.engines.base import Chunk, Engine, EngineInfo, Generation
from rolltap.engines.servable import adapted_modules
from rolltap.errors import EngineError, EngineUnavailable, InvalidRequest, SetupError
from rolltap.utils.adapters import adapter_config, base_model, is_adapter

# This returns the folder of the adapter that has this name on the server.
FindAdapter = Callable[[str], Awaitable[Path]]


class ReleasingEngine:
    def __init__(self, engine: Engine, config: GatewayConfig, url: str, find: FindAdapter) -> None:
        self.name = engine.name
        self.admin = EngineAdmin(config, url, self._advice)
        self._engine = engine
        self._config = config
        self._find = find
        self._loading = asyncio.Lock()
        self._folder = Path()

    async def describe(self) -> EngineInfo:
        return await self._engine.describe()

    def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        if generation.adapter is None:
            return self._engine.generate(generation)
        return self._generate(generation, generation.adapter)

    async def load(self, name: str) -> None:
        """Load an adapter unless the server has it. Raise SetupError if that would not give its release."""
        async with self._loading:
            if name in await self.admin.adapters():
                return
            if mismatch := (await self._engine.describe()).mismatch:
                raise SetupError(f"A release must be served on its own base model. {mismatch}")
            self._folder = await self._find(name)
            if not is_adapter(str(self._folder)):
                raise SetupError(
                    f"The adapter {self._folder} is gone. Restore it, or run `rolltap rollback`."
                )
            await self.admin.load_adapter(name, self._folder)

    async def aclose(self) -> None:
        await self.admin.aclose()
        await self._engine.aclose()

    async def _generate(self, generation: Generation, adapter: str) -> AsyncGenerator[Chunk, None]:
        for is_retry in (False, True):
            has_begun = False
            try:
                async with aclosing(self._engine.generate(generation)) as chunks:
                    async for chunk in chunks:
                        has_begun = True
                        yield chunk
                return
            except (EngineError, InvalidRequest) as error:
                # A server that has restarted refuses the adapter's name, in words that differ by release.
                if has_begun or is_retry or isinstance(error, EngineUnavailable):
                    raise
            try:
                await self.load(adapter)
            except SetupError as error:
                raise EngineError(str(error)) from None

    def _advice(self) -> str:
        folder = str(self._folder)
        flags = lora_flags(
            self._config.engine_type, adapter_config(folder).r or 0, sorted(adapted_modules(folder))
        )
        return start_advice(self._config, flags, base_model(self._config.model), self._folder.parent)
