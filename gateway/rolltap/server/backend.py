"""The base of every gateway's backend, which holds the sessions and publishes them to the store."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from cachetools import TTLCache

from rolltap.config import GatewayConfig
from rolltap.errors import RolltapError, SessionClosed, SessionElsewhere, StoreUnavailable
from rolltap.server.calls import LiveSession
from rolltap.server.metrics import GatewayMetrics
from rolltap.server.registry import SessionRegistry
from rolltap.server.upkeep import Upkeep
from rolltap.sessions.ids import Slot
from rolltap.sessions.lost_time import has_timed_out
from rolltap.sessions.records import CallError, Event, Outcome, SessionSummary
from rolltap.store.rows import Provenance
from rolltap.store.writer import StoreWriter
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

_TICK_SECONDS = 1
_LOG_EVERY_SECONDS = 60


class Backend:
    """Holds a gateway's sessions and store. A subclass answers calls from an engine or a provider."""

    def __init__(
        self,
        config: GatewayConfig,
        provenance: Provenance,
        clock: Callable[[], float],
        slot: Slot,
        for_run: bool,
    ) -> None:
        self.config = config
        self.store = StoreWriter(
            config.store, provenance, journal=config.journal, fsync=config.fsync, slot=slot, for_run=for_run
        )
        self.metrics = GatewayMetrics()
        self.registry = SessionRegistry(self.store, config, clock, slot, self.metrics)
        self.upkeep = Upkeep(config, self.store, self.registry, self.images_in_use)
        # Whether the gateway has been told to stop.
        self.stopping = False
        self._closing = asyncio.Event()
        gauge = self.metrics.gauge
        gauge("open_sessions", "Sessions that are open.", lambda: len(self.registry.open_ids()))
        gauge("journal_bytes", "The journal's size.", self.store.journal_bytes)
        gauge(
            "sessions_awaiting_shard", "Finished sessions that are in no shard yet.", self.store.sealed_count
        )
        gauge("shards_awaiting_store", "Shards that are not published yet.", self.store.waiting_count)

    async def watch_engine(self) -> None:
        """Log what is wrong with whatever answers the calls, and keep its weights right until cancelled."""

    async def readiness(self) -> Json:
        """Describe what answers the calls, or raise if it is down."""
        return {}

    def paused_seconds(self) -> float:
        """Return how long the model has been paused for weight updates."""
        return 0

    def images_in_use(self) -> set[str]:
        """Return the digests of the running calls' images, which may be in no journal yet."""
        return set()

    def fail_running_calls(self) -> None:
        """Fail the calls that are still running when a drain's time is up."""

    async def finish(self, session_id: str, outcome: Outcome) -> SessionSummary:
        session = self.registry.get(session_id)
        if session and session.other_failure:
            self.note(session, session.other_failure)
        if session and has_timed_out(outcome):
            await self._excuse_timeout(session)
        return self.registry.finish(session_id, outcome)

    async def _excuse_timeout(self, session: LiveSession) -> None:
        life = time.time() - session.opened.at
        token_seconds = await self._token_seconds() if session.lost_time.waits else None
        if cause := session.lost_time.excuse(life, token_seconds):
            self.note(session, CallError(session.id, "excluded", cause, time.time(), only_if_failed=True))

    async def _token_seconds(self) -> float | None:
        """Return how long the model takes for one token now, if that can be measured."""
        return None

    def note(self, session: LiveSession, event: Event) -> None:
        """Record an event that no caller waits for. It applies in memory even if the journal refuses it."""
        if not self.registry.is_open(session):
            return
        try:
            self.registry.record(session, event)
        except (StoreUnavailable, SessionElsewhere, SessionClosed) as error:
            logger.error("%s", error)
            session.apply(event)

    async def maintain(self) -> None:
        """Do the background work until `close` is called. No part of it waits for another."""
        chores = (self.store.sync_journal, self.upkeep.obey, self.upkeep.retain)
        await asyncio.gather(self._keep_publishing(), *map(self._repeat, chores))
        with _logging_errors():
            await self.store.sync_journal()
        await asyncio.to_thread(self.upkeep.close)

    async def close(self) -> None:
        """Stop the background work that `maintain` does."""
        self.upkeep.stop()
        self._closing.set()

    async def _tick(self) -> bool:
        """Wait until the next pass is due, and return whether the gateway is closing."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._closing.wait(), _TICK_SECONDS)
        return self._closing.is_set()

    async def _repeat(self, chore: Callable[[], Awaitable[None]]) -> None:
        logged: TTLCache[str, bool] = TTLCache(16, _LOG_EVERY_SECONDS)
        while not await self._tick():
            with _logging_errors(logged):
                await chore()

    async def _keep_publishing(self) -> None:
        """Adopt, expire and publish sessions until `close` is called, then once more."""
        closing = False
        while not closing:
            # Read before the pass, so that a stop in the middle of one is followed by another.
            closing = await self._tick()
            with _logging_errors():
                self.registry.adopt()
            with _logging_errors():
                self.registry.expire(closing=closing)
            with _logging_errors():
                await self.store.publish()
                self.store.catch_up()


@contextmanager
def _logging_errors(logged: TTLCache[str, bool] | None = None) -> Iterator[None]:
    """Log a failure, unless its code is in `logged`, to which it is then added."""
    try:
        yield
    except RolltapError as error:
        if logged is None or error.code not in logged:
            logger.error("%s", error)
        if logged is not None:
            logged.setdefault(error.code, True)
    except Exception:  # The top of the background task, which must keep running.
        logger.exception("Background work failed, and will be tried again")
