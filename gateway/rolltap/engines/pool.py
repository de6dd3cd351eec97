"""This module connects to remote engines, and pools several so that each session stays on one."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass

from msgspec import structs

from rolltap.config import GatewayConfig
from rolltap.engines.base import Chunk, Engine, EngineInfo, Generation, SeedSupport
from rolltap.engines.policy import NamedPolicy
from rolltap.engines.servable import check_servable
from rolltap.engines.sglang import SGLang
from rolltap.engines.vllm import VLLM
from rolltap.errors import EngineBusy, EngineError, EngineUnavailable

logger = logging.getLogger("rolltap")

# By the time this many newer sessions have run, an engine has long since dropped a session's prefix.
_HOME_CACHE_SIZE = 100_000
_PROBE_SECONDS = 1


@dataclass(eq=False)
class _Member:
    engine: Engine
    running: int = 0
    sessions: int = 0
    # The failures since the engine last gave tokens. A single one may be only a stale connection.
    failures: int = 0
    # While the engine is down, this task waits for it to come back.
    probe: asyncio.Task[None] | None = None


def _load(member: _Member) -> tuple[bool, int, int]:
    """Return a sort key that puts the least busy engine first, and those that are down last."""
    return bool(member.probe), member.running, member.sessions


class EnginePool:
    """A pool acts as one engine. It keeps each session on one member, and fails over to the others."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.name = f"the pool of {len(engines)} engines"
        self._members = [_Member(engine) for engine in engines]
        self._homes: OrderedDict[int, _Member] = OrderedDict()

    async def describe(self) -> EngineInfo:
        """Return the limits and abilities that all the live engines share."""
        answers = await asyncio.gather(*map(self._describe, self._members))
        infos = [answer for answer in answers if isinstance(answer, EngineInfo)]
        if not infos:
            raise EngineUnavailable(f"No engine is up. {answers[0]}")
        return structs.replace(
            infos[0],
            window=min(filter(None, (info.window for info in infos)), default=None),
            max_prompt=min(filter(None, (info.max_prompt for info in infos)), default=None),
            stop_strings=all(info.stop_strings for info in infos),
            images=all(info.images for info in infos),
            seeds=_common_seed_support({info.seeds for info in infos}),
            warnings=tuple(warning for info in infos for warning in info.warnings),
            model=_listed(info.model for info in infos),
            version=_listed(info.version for info in infos),
            mismatch=next((info.mismatch for info in infos if info.mismatch), None),
            mask_top_k=min(filter(None, (info.mask_top_k for info in infos)), default=None),
            repeats_masks=any(info.repeats_masks for info in infos),
        )

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        untried = list(self._members)
        member = self._home(hash(generation.session_id), untried)
        while True:
            serving = member
            begun = False
            serving.running += 1
            try:
                async with aclosing(serving.engine.generate(generation)) as chunks:
                    async for chunk in chunks:
                        begun = True
                        serving.failures = 0
                        yield chunk
                return
            except EngineBusy:
                # Another engine takes this call, but the session stays assigned to the busy one.
                untried.remove(serving)
                if begun or not untried:
                    raise
                member = min(untried, key=_load)
            except EngineUnavailable as error:
                generation.progress.note_failure()
                serving.failures += 1
                if serving.failures > 1 or serving.probe:
                    self._set_aside(serving, error)
                    untried.remove(serving)
                # Once tokens have been yielded, resuming after them is the sampler's job.
                if begun or not untried:
                    raise
                member = self._home(hash(generation.session_id), untried)
            finally:
                serving.running -= 1

    async def aclose(self) -> None:
        for member in self._members:
            if member.probe:
                member.probe.cancel()
            await member.engine.aclose()

    def _home(self, session: int, candidates: list[_Member]) -> _Member:
        """Return the session's engine. If it has none that is usable, assign it the least busy candidate."""
        member = self._homes.pop(session, None)
        if member is None or member.probe or member not in candidates:
            if member is not None:
                member.sessions -= 1
            member = min(candidates, key=_load)
            member.sessions += 1
        self._homes[session] = member
        if len(self._homes) > _HOME_CACHE_SIZE:
            self._homes.popitem(last=False)[1].sessions -= 1
        return member

    async def _describe(self, member: _Member) -> EngineInfo | EngineUnavailable:
        try:
            return await member.engine.describe()
        except EngineUnavailable as error:
            self._set_aside(member, error)
            return error

    def _set_aside(self, member: _Member, error: EngineUnavailable) -> None:
        if member.probe is None:
            logger.warning("Its sessions move to other engines. %s", error)
            member.probe = asyncio.create_task(self._await_return(member))

    async def _await_return(self, member: _Member) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            # An engine that is back but misconfigured, such as without its adapter, stays out of the pool.
            with suppress(EngineError):
                if not (await member.engine.describe()).mismatch or not await self._holds_named_weights():
                    break
        logger.warning("%s is back.", member.engine.name)
        member.probe = None
        member.failures = 0

    async def _holds_named_weights(self) -> bool:
        """Return whether there are live engines and all hold the named weights.

        During training, none does.
        """
        answers = [await self._describe(member) for member in self._members if not member.probe]
        infos = [answer for answer in answers if isinstance(answer, EngineInfo)]
        return bool(infos) and not any(info.mismatch for info in infos)


def _listed(names: Iterable[str | None]) -> str | None:
    return ", ".join(dict.fromkeys(filter(None, names))) or None


def _common_seed_support(kinds: set[SeedSupport]) -> SeedSupport:
    if len(kinds) == 1:
        return kinds.pop()
    if "required" in kinds and kinds != {"required", "applied"}:
        raise EngineError("Start all the engines with --enable-deterministic-inference, or none of them.")
    return "required" if "required" in kinds else "unknown"


def remote_engine(config: GatewayConfig, url: str) -> Engine:
    policy = NamedPolicy(config.model, config.engine_model)
    if config.engine_type == "vllm":
        return VLLM(url, config.engine_key, policy)
    return SGLang(url, config.engine_key, policy, config.engine_admin_key)


def remote_engines(
    config: GatewayConfig, wrap: Callable[[Engine, str], Engine] = lambda engine, url: engine
) -> Engine:
    """Return the configured engine, or a pool if there are several. `wrap` is applied to each."""
    # With --engine-model, the server may hold the adapter merged into its weights.
    if config.engine_model is None:
        check_servable(config.model, config.engine_type)
    engines = [wrap(remote_engine(config, url), url) for url in config.engine]
    return engines[0] if len(engines) == 1 else EnginePool(engines)
