"""`rolltap score`: gives a store's rollouts new rewards, without running their agents."""

import asyncio
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from urllib.parse import quote

import msgspec
import pyarrow as pa

from rolltap.agentcore.sandbox import SandboxClient
from rolltap.config import ScoreConfig
from rolltap.errors import InfrastructureFailure, InvalidReward, ReplyNotFound, SetupError
from rolltap.rewards.code import command_runner
from rolltap.rewards.conversations import Conversation, conversation_of
from rolltap.rewards.evaluators import choose_grader
from rolltap.rollouts.outcomes import Scoring
from rolltap.rollouts.results import Saved
from rolltap.sessions.records import JUDGE_LABEL, SCORED
from rolltap.sessions.rewards import REASON
from rolltap.sessions.session import awaits_reward
from rolltap.store.catalog import Catalog
from rolltap.store.reader import read
from rolltap.store.reward_log import LateRewards, RewardWriter
from rolltap.store.rows import group_key
from rolltap.store.shards import Receipt
from rolltap.tasks.loading import load_tasks
from rolltap.tasks.task import TaskSet
from rolltap.utils.json import Json

_MAX_CONSECUTIVE_FAILURES = 10
_NAMES = ["session_id", "group_id", "run_id", "task_id", "split", "label"]


@dataclass
class Rescored:
    scored: int = 0
    changed: int = 0
    total: float = 0
    # Those that were scored by their last reply, for want of a saved result.
    by_last_reply: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    failed: int = 0
    last_error: str = ""


@dataclass(frozen=True)
class _Stored:
    # Its first row's `_NAMES`.
    names: Json
    rows: pa.Table
    receipt: Receipt
    saved: Saved

    @property
    def has_result(self) -> bool:
        return self.names["session_id"] in self.saved.results

    async def conversation(self) -> Conversation:
        return conversation_of(self.rows)

    def result(self) -> object:
        if self.has_result:
            return self.saved.results[self.names["session_id"]]
        return {"answer": conversation_of(self.rows)[-1]["content"]}


class Rescoring:
    def __init__(self, store: str, config: ScoreConfig) -> None:
        self._store = store
        self._config = config
        self._catalog = Catalog.existing(store)
        self._saved = cache(self._load_saved)
        self._given_tasks = cache(self._load_tasks)
        self._failure_streak = 0
        self.counts = Rescored()

    async def run(self, on_progress: Callable[[int, int], None]) -> None:
        """`on_progress` is told how many evaluations are done, and of how many."""
        config = self._config
        async with AsyncExitStack() as stack:
            run_command = None
            if config.sandbox is not None and config.evaluator == "code":
                run_command = command_runner(await stack.enter_async_context(SandboxClient(config.sandbox)))
            grader = choose_grader(TaskSet("", "", [], None), config.evaluator, run_command, config.judge)
            scoring = Scoring(grader, grader_first=True)
            name = f"score-{time.strftime('%Y%m%dT%H%M%S')}-{secrets.token_hex(4)}"
            writer = stack.enter_context(closing(RewardWriter(self._catalog.objects, name)))
            groups = self._groups(scoring.by_group)
            waiting = iter(groups)
            done = 0

            async def work() -> None:
                nonlocal done
                for group in waiting:
                    await self._score(scoring, writer, group)
                    done += 1
                    on_progress(done, len(groups))

            try:
                async with asyncio.TaskGroup() as workers:
                    for _ in range(config.concurrency):
                        workers.create_task(work())
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    def _groups(self, by_group: bool) -> list[list[_Stored]]:
        groups: dict[object, list[_Stored]] = defaultdict(list)
        for one in self._sessions():
            if reason := _unfit(one):
                self.counts.left_out[reason] += 1
            else:
                groups[group_key(one.names) if by_group else one.names["session_id"]].append(one)
        wanted = []
        for group in groups.values():
            if self._config.unscored and all(one.receipt.summary.reward is not None for one in group):
                self.counts.left_out["scored already"] += len(group)
            else:
                wanted.append(group)
        return wanted

    def _sessions(self) -> list[_Stored]:
        catalog = self._catalog
        table = read(self._store, run_id=self._config.run_id or None)
        late = LateRewards(catalog.objects)
        late.refresh()
        # A session's rows are adjacent.
        spans: dict[str, tuple[Json, list[int]]] = {}
        for index, names in enumerate(table.select(_NAMES).to_pylist()):
            spans.setdefault(names["session_id"], (names, []))[1].append(index)
        sessions = []
        for _, _, receipts in catalog.walk(catalog.shards(), lambda shard: catalog.peek(shard).receipts()):
            for receipt in receipts:
                if found := spans.pop(receipt.summary.session_id, None):
                    names, indices = found
                    rows = table.slice(indices[0], len(indices))
                    receipt = receipt.completed_from(rows).rewarded(late.of(names["session_id"]))
                    sessions.append(_Stored(names, rows, receipt, self._saved(names["run_id"])))
        self.counts.left_out += Counter({"in shards that another tool rewrote": len(spans)})
        return sessions

    async def _score(self, scoring: Scoring, writer: RewardWriter, group: list[_Stored]) -> None:
        counts = self.counts
        try:
            results = [one.result() for one in group]
            evaluation = scoring.evaluate(self._task(group[0]), results, [one.conversation for one in group])
            rewards = await asyncio.wait_for(evaluation, self._config.timeout)
            records = [
                one.receipt.record(reward.in_place_of(one.receipt.summary), writer.now())
                for one, reward in zip(group, rewards, strict=True)
            ]
        except (InfrastructureFailure, InvalidReward, ReplyNotFound, TimeoutError) as error:
            counts.failed += len(group)
            counts.last_error = str(error) or "The evaluator ran out of time."
            self._failure_streak += 1
            if self._failure_streak >= max(_MAX_CONSECUTIVE_FAILURES, self._config.concurrency):
                raise SetupError(
                    f"{self._failure_streak} evaluations in a row failed: {counts.last_error}"
                ) from None
            return
        self._failure_streak = 0
        for one, record in zip(group, records, strict=True):
            try:
                await asyncio.wrap_future(writer.add(one.receipt.step, record))
            except OSError as error:
                raise SetupError(
                    f"Cannot write to {self._store}: {error}. Fix that, and run again."
                ) from None
            reward = one.receipt.rewarded(record).summary.reward
            counts.scored += 1
            counts.total += reward or 0
            counts.changed += reward != one.receipt.summary.reward
            counts.by_last_reply += not one.has_result

    def _task(self, one: _Stored) -> Json:
        """As its run saved it, or from --tasks, or else the session's metadata."""
        task_id = one.names["task_id"]
        if (fields := one.saved.tasks.get((one.names["split"], task_id))) is not None:
            return fields
        if self._config.tasks is None or task_id is None:
            metadata = msgspec.json.decode(one.rows["metadata"][0].as_py())
            return {
                name: value for name, value in metadata.items() if name not in (REASON, "metrics", "error")
            }
        tasks = self._given_tasks(one.names["split"] == "test")
        if task_id not in tasks:
            raise SetupError(
                f"{self._config.tasks} has no task {task_id!r}. Choose its rollouts with --run-id."
            )
        return tasks[task_id]

    def _load_saved(self, run_id: str | None) -> Saved:
        folder = Path(self._config.journal or self._store, "runs")
        return Saved.of(folder / quote(run_id, safe="")) if run_id else Saved()

    def _load_tasks(self, is_test: bool) -> dict[str, Json]:
        tasks = load_tasks(self._config.tasks or "", split="test" if is_test else "train").tasks
        return {task.id: task.fields for task in tasks}


def _unfit(one: _Stored) -> str | None:
    summary = one.receipt.summary
    if not (summary.status in SCORED or awaits_reward(summary.status, summary.cause)):
        return "excluded"
    if one.names["label"] == JUDGE_LABEL:
        return "a judge's own calls"
    if one.has_result:
        return None
    if summary.status == "failed":
        return "whose agent failed"
    ends = [turns[-1]["finish_reason"] for turns in one.rows["turns"].to_pylist() if turns]
    return None if set(ends) - {"abandoned"} else "without a reply"
