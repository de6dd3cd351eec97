"""Runs `--follow`: learns from an app's ratings, and releases only the weights that pass a check."""

import asyncio
import hashlib
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec

from rolltap.engines import model_files
from rolltap.errors import SetupError
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.identity import identify
from rolltap.store.catalog import Catalog
from rolltap.store.evidence import AppTraffic, Evidence, HeldOut, Observation
from rolltap.store.lease import Lease
from rolltap.store.lessons import Lesson
from rolltap.store.releases import Event, History, Judged, Proposed, ReleaseLog, Validated, Version
from rolltap.train_config import FromStore
from rolltap.utils.interrupts import uninterrupted
from rolltap.utils.retry import through_outages
from rolltap.utils.settings import UsedBy
from rolltap_trainers.best import Result
from rolltap_trainers.gate import TRIAL_CONVERSATIONS, Verdict, judge_trial, judge_validation
from rolltap_trainers.recipes import model_path
from rolltap_trainers.runs import writing_to
from rolltap_trainers.sources.base import Batch
from rolltap_trainers.sources.recorded import StoreSource
from rolltap_trainers.steps import Learner, Loop

T = TypeVar("T")

_POLL_SECONDS = 1.0
# After this many refusals in a row, the learner goes back to the live release.
_MAX_REFUSALS = 2


class FollowingLearner(Learner, Protocol):
    async def export_adapter(self, folder: Path) -> None:
        """Write the adapter as a server loads it."""

    async def start_from(self, adapter: Path) -> None:
        """Take a saved adapter's weights, and start the optimiser afresh."""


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

    async def learned(self) -> list[Lesson] | None:
        """Return the lessons of the candidates that were judged, or None if there has been none."""
        judged = [version for version in self.history.versions.values() if version.state != "dropped"][1:]
        parts = await self.retrying(lambda: list(self.catalog.objects.map(self.log.lessons, judged)))
        return [lesson for part in parts for lesson in part] if judged else None

    async def drop_candidate(self) -> None:
        """End the trial of a trainer that has stopped. Its lessons are learned again."""
        await self.add(_dropping)

    async def retrying(self, work: Callable[[], T]) -> T:
        def reported() -> T:
            with writing_to(self.catalog.objects.url):
                return work()

        return await through_outages(lambda: asyncio.to_thread(reported))

    def close(self) -> None:
        # Gateways end the trial as soon as no trainer holds the store.
        self._lease.close()


def _dropping(history: History) -> list[Event]:
    if history.candidate is None:
        return []
    return [Judged(version=history.candidate.number, state="dropped", reason="Its trainer stopped first.")]


@dataclass
class FollowLoop(Loop):
    """Takes a step whenever there are ratings for one, and has at most one candidate at a time."""

    learner: FollowingLearner
    source: StoreSource
    store: FollowedStore
    # The run's own checkpoint, if no candidate in the store has been judged yet.
    checkpoint: Path | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._initial = self.training_run.folder / "initial"
        # The version that the weights have gone on from, and whether they have changed since.
        self._parent = 0
        self._is_ahead = False
        self._rollbacks = 0
        self._refusals = 0
        # The source's lessons up to these counts are in candidates, and have been learned.
        self._offered = 0 if self.checkpoint else len(self.source.lessons)
        self._learned = len(self.source.lessons)
        self._trial: AppTraffic | None = None
        self._validation = self._validation_digest()
        self._is_validating = False

    async def result(self) -> Result:
        await self.store.refresh()
        live = self.store.history.live
        await self._go_back()
        note = f"The result is the live release, {live.name}." if live.number else "Nothing was released."
        model = await self.learner.export(self.training_run.output)
        return Result(live.proposed.step if live.proposed else 0, model, [note])

    async def _take_steps(self) -> None:
        config = self.config
        await self._export(self._initial)
        await self._go_back()
        self.reporter.say(f"{self.store.history.live.name} is live. New weights are {self._how_checked()}.")
        if self.checkpoint:
            await self.learner.start_from(self.checkpoint)
            self._is_ahead = True
            await self._offer()
        while self.step < config.steps:
            began = time.monotonic()
            batch = await self._next_batch()
            earlier_steps = self.learner.optimizer_steps
            await self._learn(batch, began)
            self._learned = len(self.source.lessons)
            self._is_ahead |= self.learner.optimizer_steps > earlier_steps
            if self.step % config.save_every == 0:
                await uninterrupted(self._save())
            await self._review()
            if self.sampler and self.step % config.val_every == 0:
                await self._offer()
        await uninterrupted(self._save())
        await self._offer()
        while self._trial:
            await asyncio.sleep(_POLL_SECONDS)
            await self._review()

    async def _next_batch(self) -> Batch:
        taking = asyncio.ensure_future(self.source.take(self.step))
        try:
            while not (await asyncio.wait([taking], timeout=_POLL_SECONDS))[0]:
                await self._review()
        finally:
            taking.cancel()
        batch = taking.result()
        assert batch is not None
        # The batch is not learned on top of weights that have just been rolled back.
        await self._review()
        return batch

    async def _publish(self) -> None:
        """Give the engines the weights only to validate them, and under a name that users do not get."""
        if self._is_validating:
            await super()._publish()

    async def _review(self) -> None:
        """Follow a rollback, end the trial if its evidence is enough, and start the next."""
        await self.store.refresh()
        history = self.store.history
        if history.rollbacks != self._rollbacks:
            self.reporter.say(f"{history.live.name} was made live, and the learner goes on from it.")
            await self._go_back()
        if self._trial and history.candidate:
            evidence = await self.store.retrying(self._trial.evidence)
            ours, theirs = (evidence.get(side.name, Evidence()) for side in (history.candidate, history.live))
            if verdict := judge_trial(ours, theirs, history.live.name):
                await self._settle(history.candidate, verdict, ours, history.live, theirs)
            elif self.step >= self.config.steps:
                self.reporter.phase(
                    f"trying {history.candidate.name}", TRIAL_CONVERSATIONS, ours.reward.count
                )
        if not self.sampler:
            await self._offer()

    async def _offer(self) -> None:
        """Add the weights to the log as a candidate if they are new, and validate it or start its trial."""
        if self._trial or not self._is_ahead:
            return
        candidate = await self._propose()
        if candidate is None:
            return
        if self.sampler:
            await self._validate_candidate(candidate)
        else:
            self.reporter.say(
                f"{candidate.name} gets {self.store.source.canary_share:.0%} of new conversations."
            )

    async def _propose(self) -> Version | None:
        store, draft = self.store, self.training_run.folder / "candidate"
        number = max(store.history.versions) + 1
        lessons = self.source.lessons[self._offered : self._learned]
        await self._export(draft)
        adapter = await store.retrying(lambda: store.log.upload(number, draft, lessons))
        shutil.rmtree(draft)
        position = await store.retrying(store.catalog.heads)
        event = Proposed(
            version=number,
            adapter=adapter,
            model=model_path(self.config.model),
            parent=self._parent,
            run_id=self.training_run.id,
            step=self.step,
            share=0 if self.sampler else store.source.canary_share,
        )
        await store.add(lambda history: [event] if history.rollbacks == self._rollbacks else [])
        if store.history.candidate:
            self._parent, self._is_ahead, self._offered = number, False, self._learned
            self._trial = None if self.sampler else AppTraffic(store.catalog, position, event.at)
        return store.history.candidate

    async def _validate_candidate(self, candidate: Version) -> None:
        await self._score(candidate)
        history, validation = self.store.history, self._validation
        # After a rollback, there may be no release that has been scored.
        if history.candidate:
            verdict, best = judge_validation(history.candidate, history.releases(), validation)
            ours, theirs = history.candidate.validations[validation], best.validations[validation]
            await self._settle(history.candidate, verdict, ours, best, theirs)

    async def _score(self, version: Version) -> None:
        """Validate the learner's weights, which are this version's, and add the result to the log."""
        assert self.sampler is not None
        self._is_validating = True
        try:
            await self._publish()
            metrics = await self._through_engine_outages(self.sampler.validate)
        finally:
            self._is_validating = False
        self.reporter.record(self.step, metrics | {"version": version.name})
        evidence = Evidence.of(map(_observation, self.sampler.validated))
        event = Validated(
            version=version.number,
            validation=self._validation,
            evidence=evidence,
            held_out=HeldOut.of(metrics),
        )
        await self.store.add(lambda _: [event])

    async def _settle(
        self, candidate: Version, verdict: Verdict, evidence: Evidence, rival: Version, theirs: Evidence
    ) -> None:
        event = Judged(
            version=candidate.number,
            state="released" if verdict.is_released else "refused",
            reason=verdict.reason,
            evidence=evidence,
            rival=rival.number,
            rival_evidence=theirs,
        )
        # A rollback may have ended the trial meanwhile.
        await self.store.add(lambda history: [event] if history.candidate else [])
        self._trial = None
        if self.store.history.rollbacks != self._rollbacks:
            return
        self.reporter.say(f"{candidate.name} is {event.state}. {verdict.reason}")
        self._refusals = 0 if verdict.is_released else self._refusals + 1
        if self._refusals >= _MAX_REFUSALS:
            live = self.store.history.live
            self.reporter.say(f"After {self._refusals} refusals, the learner goes back to {live.name}.")
            await self._go_back()

    async def _go_back(self) -> None:
        """Give the learner the live release's weights. It is scored if the next candidate will need that."""
        store, history = self.store, self.store.history
        live, folder = history.live, self._initial
        if proposed := live.proposed:
            local = self.training_run.store
            folder = await store.retrying(lambda: store.log.adapter_folder(proposed.adapter, local))
        await self.learner.start_from(folder)
        self._parent, self._is_ahead = live.number, False
        self._rollbacks, self._refusals, self._trial = history.rollbacks, 0, None
        if self.sampler and self._validation not in live.validations:
            await self._score(live)

    async def _export(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        await self.learner.export_adapter(folder)

    def _announce_stop(self) -> None:
        self.reporter.say(f"{self.store.history.live.name} stays live, and the next start goes on from it.")

    def _how_checked(self) -> str:
        if self.sampler:
            return f"validated every {self.config.val_every} steps"
        return f"tried on {self.store.source.canary_share:.0%} of new conversations"

    def _validation_digest(self) -> str:
        """Return a digest of all that decides a validation's result, other than the trained weights."""
        if self.sampler is None:
            return ""
        config = self.config
        settings = config.driver.update(model=model_path(config.model)).settings(UsedBy.TRAIN)
        identity = identify(self.sampler.tasks.validation.tasks, settings)
        parts = [identity.parts, config.max_tokens, float(config.val_temperature)]
        return hashlib.sha256(msgspec.json.encode(parts, order="sorted")).hexdigest()[:16]


def _observation(rollout: RolloutSummary) -> Observation:
    return Observation(
        rollout.reward if rollout.is_scored else None,
        rollout.malformed_turns / (rollout.turns or 1),
        float(rollout.status == "truncated"),
        float(not rollout.is_scored),
    )
