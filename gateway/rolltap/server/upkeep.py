"""A gateway's part in forgetting: it obeys tombstones, forgets on request, and applies --retain."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from rolltap.config import GatewayConfig
from rolltap.server.registry import SessionRegistry
from rolltap.sessions.records import Forgotten
from rolltap.store import forgetting
from rolltap.store.local_purge import purge_folder, purging
from rolltap.store.tombstones import Round, Tombstones, folder_name
from rolltap.store.writer import StoreWriter

# Old conversations go every hour, or after this share of --retain if that is sooner.
_RETAIN_EVERY_SECONDS = 3600
_RETAIN_SHARE = 0.1


class Upkeep:
    def __init__(
        self,
        config: GatewayConfig,
        store: StoreWriter,
        registry: SessionRegistry,
        images_in_use: Callable[[], set[str]],
    ) -> None:
        self._retained_seconds = config.retained_seconds
        self._store = store
        self._registry = registry
        self._images_in_use = images_in_use
        self._tombstones = Tombstones(store.catalog.objects)
        # Forgetting waits for this very gateway to obey, so the two must not share a thread.
        self._asking = ThreadPoolExecutor(1, "rolltap-forgetting")
        self._obeying = ThreadPoolExecutor(1, "rolltap-obeying")
        self._stopping = threading.Event()
        self._retain_at = 0.0
        self._answered: set[Round] = set()

    async def forget(self, user: str | None, session_id: str | None) -> Forgotten:
        work = partial(forgetting.forget, user=user, session_id=session_id, stopping=self._stopping)
        return await asyncio.wrap_future(self._asking.submit(work, self._store.catalog))

    async def retain(self) -> None:
        if (seconds := self._retained_seconds) is None or time.monotonic() < self._retain_at:
            return
        every = min(_RETAIN_EVERY_SECONDS, seconds * _RETAIN_SHARE)
        # Any gateway may have done it meanwhile, so each looks several times in a period.
        self._retain_at = time.monotonic() + every / 10
        work = self._asking.submit(forgetting.retain, self._store.catalog, seconds, every, self._stopping)
        await asyncio.wrap_future(work)

    async def obey(self) -> None:
        """Answer the rounds that are going on: for this journal, then for its --journal folder."""
        store, run = self._store, partial(asyncio.get_running_loop().run_in_executor, self._obeying)
        with purging(store.path):
            rounds = await run(self._tombstones.rounds)
            self._answered.intersection_update(rounds)
            for asked in store.unanswered(rounds):
                # A tombstone that is gone has been lifted.
                with suppress(FileNotFoundError):
                    tombstone = await run(self._tombstones.read, asked.tombstone)
                    await store.obey(asked, tombstone, self._registry, self._images_in_use)
            for asked in set(rounds) - self._answered if store.is_apart else ():
                with suppress(FileNotFoundError):
                    await run(self._answer_for_folder, asked)

    def stop(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        self._asking.shutdown(cancel_futures=True)
        self._obeying.shutdown()

    def _answer_for_folder(self, asked: Round) -> None:
        name = folder_name(self._store.path)
        if name not in self._tombstones.answered(asked):
            if purge_folder(self._store.path, self._tombstones, asked):
                return
            self._tombstones.answer(asked, name)
        self._answered.add(asked)
