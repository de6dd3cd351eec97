"""Runs `--follow`: learns from an app's ratings, and releases only the weights that pass a check."""

import asyncio
import hashlib
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec
from msgspec import structs

from rolltap.errors import TooManyExclusions
from rolltap.rollouts.attempts import RolloutSummary
from rolltap.rollouts.identity import identify
from rolltap.store.evidence import AppTraffic, Evidence, HeldOut, Observation
from rolltap.store.lessons import Lesson
from rolltap.store.releases import Judged, Proposed, Validated, Version
from rolltap.store.trial_calls import unanswered_shares
from rolltap.utils.interrupts import uninterrupted
from rolltap.utils.settings import UsedBy
from rolltap_trainers.best import Result
from rolltap_trainers.followed_store import FOLLOWED, FollowedStore
from rolltap_trainers.gate import TRIAL_CONVERSATIONS, Verdict, judge_trial, judge_validation
from rolltap_trainers.metrics import Metrics
from rolltap_trainers.recipes import model_path
from rolltap_trainers.sources.base import Batch
from rolltap_trainers.sources.recorded import StoreSource
from rolltap_trainers.steps import Learner, Loop

_POLL_SECONDS = 1.0
# After this many refusals in a row, the learner goes back to the live release.
_MAX_REFUSALS = 2


class FollowingLearner(Learner, Protocol):
    async def export_adapter(self, folder: Path) -> None:
        """Write the adapter as a server loads it."""

    async def start_from(self, adapter: Path) -> None:
        """Take a saved adapter's weights, and start the optimiser afresh."""


@dataclass
class FollowLoop(Loop):
    """Takes a step whenever there are ratings for one, and has at most one candidate at a time."""

    learner: FollowingLearner
    source: StoreSource
    store: FollowedStore
    # This is a checkpoint from before the run had a log of releases, which becomes its first candidate.
    checkpoint: Path | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._initial = self.training_run.folder / "initial"
        # The weights have gone on from this version, and are ahead of it once they have changed.
        self._parent = 0
        self._is_ahead = False
        self._rollbacks = 0
        self._refusals = 0
        # The source's lessons up to these counts are in candidates, and have been learned.
        self._offered = 0 if self.checkpoint else len(self.source.lessons)
        self._learned = len(self.source.lessons)
        # The weights hold these lessons, and no release does. The candidate has the first `_in_candidate`.
        self._unreleased: list[Lesson] = []
        self._in_candidate = 0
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
            self._is_ahead, self._unreleased = True, self.source.lessons
            await self._review()
            await self._offer()
        while self.step < config.steps:
            began = time.monotonic()
            batch = await self._next_batch()
            earlier_steps = self.learner.optimizer_steps
            await self._learn(batch, began)
            self._unreleased += self.source.lessons[self._learned :]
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
        await self._leave_forgotten()
        if self._trial and history.candidate and history.candidate.proposed:
            evidence = await self.store.retrying(self._trial.evidence)
            objects, adapter = self.store.catalog.objects, history.candidate.proposed.adapter
            shares = await self.store.retrying(lambda: unanswered_shares(objects, adapter))
            for name, share in shares.items():
                evidence[name] = structs.replace(evidence.get(name, Evidence()), unanswered=share)
            ours, theirs = (evidence.get(side.name, Evidence()) for side in (history.candidate, history.live))
            if verdict := judge_trial(ours, theirs, history.live.name):
                await self._settle(history.candidate, verdict, ours, history.live, theirs)
            elif self.step >= self.config.steps:
                self.reporter.phase(
                    f"trying {history.candidate.name}", TRIAL_CONVERSATIONS, ours.reward.count
                )
        if not self.sampler:
            await self._offer()

    async def _leave_forgotten(self) -> bool:
        """Go back to the live release if the weights have since learned from a forgotten conversation."""
        lessons = self._unreleased
        has_forgotten = await self.store.retrying(lambda: self.store.forgotten.include(lessons))
        if not has_forgotten:
            return False
        await self.store.drop_candidate(
            "Its trainer had learned from a conversation that was then forgotten."
        )
        self.reporter.say(
            f"A conversation was forgotten, so the learner goes back to {self.store.history.live.name}."
        )
        await self._go_back()
        return True

    async def _offer(self) -> None:
        """Add the weights to the log as a candidate if they are new, and validate it or start its trial."""
        if self._trial or not self._is_ahead:
            return
        before = self._parent, self._offered
        candidate = await self._propose()
        if candidate is None:
            return
        if self.sampler:
            try:
                await self._validate_candidate(candidate)
            except TooManyExclusions as error:
                await self.sampler.start_at(self.step)
                await self._end_unvalidated(candidate, error, before)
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
            self._in_candidate = len(self._unreleased)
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

    async def _end_unvalidated(
        self, candidate: Version, error: TooManyExclusions, before: tuple[int, int]
    ) -> None:
        """Refuse a candidate that its engine takes and cannot sample. Any other outage is not its fault."""
        if (error.cause or "").startswith("engine_"):
            verdict = Verdict(False, f"Its validation kept failing, with {error.cause}.")
            await self._settle(candidate, verdict, Evidence(), self.store.history.live, Evidence())
            return
        await self.store.drop_candidate(f"An outage spoiled its validation: {error.cause}.")
        self.reporter.say(
            f"{candidate.name} could not be validated, and the next one takes its place. {error}"
        )
        (self._parent, self._offered), self._is_ahead = before, True

    async def _score(self, version: Version) -> None:
        """Validate the learner's weights, which are this version's, and add the result to the log."""
        assert self.sampler is not None
        self._is_validating = True
        try:
            await self._publish()
            metrics = await self._through_engine_outages(self._validate_whole)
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

    async def _validate_whole(self, step: int) -> Metrics:
        """Validate, and raise if so much is excluded that the result says little, however few the tasks."""
        assert self.sampler is not None
        metrics = await self.sampler.validate(step)
        rollouts = self.sampler.validated
        unscored = [rollout for rollout in rollouts if not rollout.is_scored]
        if metrics["val_reward"] is None or len(unscored) > self.config.driver.max_excluded * len(rollouts):
            message = f"{len(unscored)} of the validation's rollouts have no score. {unscored[0].error or ''}"
            raise TooManyExclusions(message, unscored[0].cause)
        return metrics

    async def _settle(
        self, candidate: Version, verdict: Verdict, evidence: Evidence, rival: Version, theirs: Evidence
    ) -> None:
        if await self._leave_forgotten():
            return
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
        if verdict.is_released:
            del self._unreleased[: self._in_candidate]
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
        self._unreleased = []
        self._rollbacks, self._refusals, self._trial = history.rollbacks, 0, None
        if self.sampler and self._validation not in live.validations:
            await self._score(live)

    async def _export(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        await self.learner.export_adapter(folder)

    async def _write_checkpoint(self, folder: Path) -> None:
        await super()._write_checkpoint(folder)
        (folder / FOLLOWED).touch()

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
