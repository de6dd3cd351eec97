"""The base of every gateway's backend, which holds the sessions and publishes them to the store."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rolltap.config import GatewayConfig
from rolltap.errors import RolltapError, SessionClosed, SessionElsewhere, StoreUnavailable
from rolltap.server.calls import LiveSession
from rolltap.server.metrics import GatewayMetrics
from rolltap.server.registry import SessionRegistry
from rolltap.sessions.ids import Slot
from rolltap.sessions.records import Event, Outcome, SessionSummary
from rolltap.store.rows import Provenance
from rolltap.store.writer import StoreWriter
from rolltap.utils.json import Json

logger = logging.getLogger("rolltap")

_TICK_SECONDS = 1


class Backend:
    """Holds a gateway's sessions and store. A subclass answers calls from an engine or a provider."""

    def __init__(
        self, config: GatewayConfig, provenance: Provenance, clock: Callable[[], float], slot: Slot
    ) -> None:
        self.config = config
        self.store = StoreWriter(
            config.store, provenance, journal=config.journal, fsync=config.fsync, slot=slot
        )
        self.metrics = GatewayMetrics()
        self.registry = SessionRegistry(self.store, config, clock, slot, self.metrics)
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

    def fail_running_calls(self) -> None:
        """Fail the calls that are still running when a drain's time is up."""

    async def finish(self, session_id: str, outcome: Outcome) -> SessionSummary:
        if (session := self.registry.get(session_id)) and session.other_failure:
            self.note(session, session.other_failure)
        return self.registry.finish(session_id, outcome)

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
        """Adopt, expire and publish sessions until `close` is called, then once more."""
        closing = False
        while not closing:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _TICK_SECONDS)
            # Read before the pass, so that a stop in the middle of one is followed by another.
            closing = self._closing.is_set()
            with _logging_errors():
                self.registry.adopt()
            with _logging_errors():
                self.registry.expire(closing=closing)
            with _logging_errors():
                await self.store.publish()
                self.store.catch_up()

    async def close(self) -> None:
        """Stop the background work that `maintain` does."""
        self._closing.set()


@contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except RolltapError as error:
        logger.error("%s", error)
    except Exception:  # The top of the background task, which must keep running.
        logger.exception("Background work failed, and will be tried again")
