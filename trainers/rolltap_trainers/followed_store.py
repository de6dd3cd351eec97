"""Holds the store that `--follow` learns from, and adds to its log of releases."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from rolltap.engines import model_files
from rolltap.errors import SetupError
from rolltap.store.catalog import Catalog
from rolltap.store.lease import Lease
from rolltap.store.lessons import ForgottenSessions, Lesson
from rolltap.store.releases import Event, History, Judged, ReleaseLog
from rolltap.train_config import FromStore
from rolltap.utils.retry import through_outages
from rolltap_trainers.runs import writing_to

T = TypeVar("T")
# This file marks a follower's checkpoint, which no later follower goes on from.
FOLLOWED = "followed"


class FollowedStore:
    """Holds an app's store for one trainer, which alone adds candidates to its log of releases."""

    def __init__(self, source: FromStore, model: str) -> None:
        self.source = source
        self.catalog = Catalog.existing(source.path)
        self.log = ReleaseLog(self.catalog.objects)
        self.history = self.log.read()
        live = self.history.live
        if live.proposed and not model_files.is_same(live.proposed.model, model):
            raise SetupError(
                f"The live release, {live.name}, was trained from {live.proposed.model}. Give that as "
                f"--model. To start again from another model, first run: rolltap rollback {source.path} v0"
            )
        self.forgotten = ForgottenSessions(self.catalog.objects)
        self._lease = Lease(self.catalog.objects)

    async def refresh(self) -> None:
        self.history = await self.retrying(self.log.read)

    async def add(self, choose: Callable[[History], list[Event]]) -> None:
        def add() -> History:
            self._lease.renew()
            history = self.log.add(choose)
            self.log.delete_unreleased(history)
            return history

        self.history = await self.retrying(add)

    async def learned(self, checkpoint: Path | None) -> list[Lesson] | None:
        """Return the lessons of the candidates that were judged, or None to go on from the checkpoint.

        That is for a run that has learned without a log of releases, as long as nothing has been judged.
        """
        judged = [version for version in self.history.versions.values() if version.state != "dropped"][1:]
        parts = await self.retrying(lambda: list(self.catalog.objects.map(self.log.lessons, judged)))
        if checkpoint and not judged and not (checkpoint / FOLLOWED).exists():
            return None
        return [lesson for part in parts for lesson in part]

    async def drop_candidate(self, reason: str = "Its trainer stopped first.") -> None:
        """End any trial without a verdict. The next start learns that candidate's lessons again."""

        def drop(history: History) -> list[Event]:
            candidate = history.candidate
            return [Judged(version=candidate.number, state="dropped", reason=reason)] if candidate else []

        await self.add(drop)

    async def retrying(self, work: Callable[[], T]) -> T:
        def reported() -> T:
            with writing_to(self.catalog.objects.url):
                return work()

        return await through_outages(lambda: asyncio.to_thread(reported))

    def close(self) -> None:
        # Gateways end the trial as soon as no trainer holds the store.
        self._lease.close()
