"""Several engines as one. A session stays with the one that has its prefix cached, while that lives."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from msgspec import structs

from rolltap.engines.base import Chunk, Engine, EngineInfo, Generation
from rolltap.errors import EngineUnavailable

logger = logging.getLogger("rolltap")

# An engine has long since dropped the prefix of a session that is older than this many others.
_REMEMBERED_SESSIONS = 100_000
_PROBE_SECONDS = 1


@dataclass(eq=False)
class _Member:
    engine: Engine
    running: int = 0
    sessions: int = 0
    # While it is down: the task that waits for it to come back.
    probe: asyncio.Task[None] | None = None


class EnginePool:
    def __init__(self, engines: Sequence[Engine]) -> None:
        self.name = f"the pool of {len(engines)} engines"
        self._members = [_Member(engine) for engine in engines]
        self._homes: OrderedDict[int, _Member] = OrderedDict()

    async def describe(self) -> EngineInfo:
        """What all the engines that are up can take."""
        answers = await asyncio.gather(*map(self._describe, self._members))
        infos = [answer for answer in answers if isinstance(answer, EngineInfo)]
        if not infos:
            raise EngineUnavailable(f"No engine is up. {answers[0]}")
        return structs.replace(
            infos[0],
            window=min(filter(None, (info.window for info in infos)), default=None),
            max_prompt=min(filter(None, (info.max_prompt for info in infos)), default=None),
            images=all(info.images for info in infos),
        )

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        untried = list(self._members)
        while True:
            member, begun = self._home(hash(generation.session_id), untried), False
            untried.remove(member)
            member.running += 1
            try:
                async with aclosing(member.engine.generate(generation)) as chunks:
                    async for chunk in chunks:
                        begun = True
                        yield chunk
                return
            except EngineUnavailable as error:
                self._set_aside(member, error)
                # Once tokens have gone out, it is for the sampler to resume after them.
                if begun or not untried:
                    raise
            finally:
                member.running -= 1

    async def aclose(self) -> None:
        for member in self._members:
            if member.probe:
                member.probe.cancel()
            await member.engine.aclose()

    def _home(self, session: int, candidates: list[_Member]) -> _Member:
        member = self._homes.pop(session, None)
        if member is None or member.probe or member not in candidates:
            if member is not None:
                member.sessions -= 1
            member = min(candidates, key=lambda other: (bool(other.probe), other.running, other.sessions))
            member.sessions += 1
        self._homes[session] = member
        if len(self._homes) > _REMEMBERED_SESSIONS:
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
            if isinstance(await self._describe(member), EngineInfo):
                break
        logger.warning("%s is back.", member.engine.name)
        member.probe = None
