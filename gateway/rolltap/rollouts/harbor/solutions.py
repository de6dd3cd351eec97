"""Asks a task's own solution whether the task needs what Rolltap would take away from an agent."""

import asyncio
import logging
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from harbor.models.trial.config import TrialConfig
from harbor.publisher.packager import Packager
from harbor.trial.trial import Trial

from rolltap.config import DEFAULT_TIMEOUT
from rolltap.rollouts.harbor import history, tampering
from rolltap.rollouts.harbor.providers import Provider
from rolltap.rollouts.harbor.scripts import SandboxBroken
from rolltap.tasks.harbor import time_limits
from rolltap.utils.cache import cache_folder

logger = logging.getLogger("rolltap")

# A task may need the agent's processes to run during its tests, or its repositories' later commits.
Need = Literal["processes", "history"]
_FULL_REWARD = 1


class _Run(NamedTuple):
    reward: float
    # Whether anything was taken away from the solution.
    deprived: bool


class Solutions:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self._verdicts: dict[tuple[Path, Need], bool] = {}
        self._locks: dict[tuple[Path, Need], asyncio.Lock] = defaultdict(asyncio.Lock)

    def verdict(self, task: Any, need: Need) -> bool | None:
        """Say whether the task has this need, or return None if this process has not found that out yet."""
        return self._verdicts.get((task.task_dir, need))

    async def needs(self, task: Any, need: Need, logs: Path) -> bool:
        """Say whether the solution scores less when the need is not met. `logs` is the rollout's folder."""
        key = (task.task_dir, need)
        async with self._locks[key]:
            if key not in self._verdicts:
                try:
                    self._verdicts[key] = await self._decide(task, need, logs)
                except SandboxBroken as error:
                    # Excluding the rollout would reward it for leaving a process. The next one asks again.
                    logger.warning("%s: the solution cannot be tried. %s", task.task_dir, error)
        return self._verdicts.get(key, False)

    async def _decide(self, task: Any, need: Need, logs: Path) -> bool:
        if not any(task.task_dir.glob("solution/solve.*")) and not any(
            task.task_dir.glob("steps/*/solution")
        ):
            logger.warning("%s has no solution to show that it needs its %s kept.", task.task_dir, need)
            return False
        digest, _ = await asyncio.to_thread(Packager.compute_content_hash, task.task_dir)
        saved = cache_folder("task-needs") / f"{digest}-{need}"
        with suppress(OSError, KeyError):
            return {"yes": True, "no": False}[saved.read_text()]
        without = best = await self._run(task, logs, without=need)
        if without.deprived and without.reward < _FULL_REWARD:
            best = await self._run(task, logs, without=None)
        needed = best.reward > without.reward
        # A solution that fails either way proves nothing, and may pass another day.
        if best.reward > 0:
            with suppress(OSError):
                saved.parent.mkdir(parents=True, exist_ok=True)
                saved.write_text("yes" if needed else "no")
        return needed

    async def _run(self, task: Any, logs: Path, *, without: Need | None) -> _Run:
        # Its name starts with the rollout's, so that whatever removes the rollout's containers removes these.
        name = f"{logs.name}__{without or 'plain'}"
        config = TrialConfig(
            task={"path": task.task_dir},
            trial_name=name,
            trials_dir=logs,
            agent={"name": "oracle", "override_timeout_sec": max(time_limits(task.config, DEFAULT_TIMEOUT))},
            environment=self._provider.settings(name),
        )
        trial = await Trial.create(config)
        solve = trial.agent.run
        taken: list[object] = []
        steps = 0

        async def solve_without(instruction: str, environment: Any, context: Any) -> None:
            nonlocal steps
            steps += 1
            if (
                without == "history"
                and steps == 1
                and (repositories := await history.in_sandbox(environment))
            ):
                taken.extend(repositories)
                await history.hide(environment, repositories)
            before = await tampering.snapshot(environment)
            await solve(instruction=instruction, environment=environment, context=context)
            taken.extend(
                await tampering.clear(environment, before, "KILL" if without == "processes" else None)
            )

        trial.agent.run = solve_without
        try:
            ended = await trial.run()
        finally:
            await self._provider.remove(name)
        if not steps:
            reason = ended.exception_info.exception_message[-500:] if ended.exception_info else ""
            raise SandboxBroken(f"No sandbox started. {reason}")
        rewards = (ended.verifier_result.rewards if ended.verifier_result else None) or {"reward": 0}
        return _Run(rewards.get("reward", min(rewards.values())), bool(taken))
