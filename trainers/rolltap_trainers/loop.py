"""Starts or resumes a run of the local or Tinker backend, takes its steps, and outputs its result."""

import asyncio
from contextlib import AsyncExitStack, aclosing, closing
from dataclasses import replace
from typing import Any, cast

from rolltap.config import NO_ESTIMATOR
from rolltap.errors import SetupError
from rolltap.rollouts.run_log import Done
from rolltap.rollouts.runner import Runner
from rolltap.store.runs import Run
from rolltap.tasks.task import TrainingTasks
from rolltap.train_config import FromExamples, FromStore, TrainConfig
from rolltap_trainers.best import Result
from rolltap_trainers.followed_store import FollowedStore
from rolltap_trainers.following import FollowingLearner, FollowLoop
from rolltap_trainers.model_card import require_room_for_card, write_card
from rolltap_trainers.reporter import Reporter
from rolltap_trainers.runs import TrainingRun
from rolltap_trainers.sources.draw_log import LoggedDraws
from rolltap_trainers.sources.examples import ExampleSource
from rolltap_trainers.sources.recorded import StoreSource
from rolltap_trainers.sources.rollouts import RolloutSource
from rolltap_trainers.steps import Learner, Loop
from rolltap_trainers.teacher import Teacher


async def train(config: TrainConfig[Any], tasks: TrainingTasks, learner: Learner) -> Run:
    """Start or resume the run that these settings name, train it to its end, and output its best model."""
    async with AsyncExitStack() as stack:
        followed = None
        if isinstance(config.source, FromStore) and config.follows:
            followed = stack.enter_context(closing(FollowedStore(config.source, config.model)))
        run = stack.enter_context(closing(TrainingRun(config, tasks)))
        checkpoint, first_step = run.latest_checkpoint()
        if first_step > config.steps:
            raise SetupError(
                f"The run {run.id} has taken {first_step} steps, which is more than --steps. Raise that, or "
                "choose another --run-id."
            )
        run.prepare()
        require_room_for_card(run.output)
        reporter = stack.enter_context(closing(Reporter(config, run, first_step)))
        # Loading the model takes long, so the teacher and the records are checked first.
        teacher = await Teacher.start(config)
        records: ExampleSource | StoreSource | None = None
        learned = draws = None
        if followed:
            await followed.drop_candidate()
            learned = await followed.learned(checkpoint)
        if isinstance(config.source, FromExamples):
            records = await ExampleSource(config, config.source, reporter).start()
        elif isinstance(config.source, FromStore):
            records = await StoreSource(config, config.source, reporter, run, first_step, learned).start()
        else:
            draws = await asyncio.to_thread(LoggedDraws, config, tasks.train.tasks, run, first_step, reporter)

        await stack.enter_async_context(aclosing(learner))
        # A follower goes on from the live release, and gives the engines only what it validates.
        await learner.begin(run.folder, None if followed else checkpoint)
        if not followed:
            await learner.publish(str(first_step))
        sampler = None
        if config.samples:
            runner = await _start_runner(config, tasks, learner, run, stack)
            sampler = RolloutSource(config, tasks, runner, reporter, run, teacher, learner.is_seeded, draws)
            await sampler.start_at(first_step)

        source = records or sampler
        assert source is not None
        loop: Loop
        if followed and isinstance(source, StoreSource):
            follower, resumed = cast(FollowingLearner, learner), checkpoint if learned is None else None
            loop = FollowLoop(config, follower, source, sampler, reporter, run, first_step, followed, resumed)
        else:
            loop = Loop(config, learner, source, sampler, reporter, run, first_step)
        await loop.run()
        result = await loop.result()
        write_card(config, run, result)
        run.model = result.model
        _announce(config, reporter, result, loop.step)
        run.rollouts.write(Done(result.step))
    return run


def _announce(config: TrainConfig[Any], reporter: Reporter, result: Result, last_step: int) -> None:
    if result.notes:
        reporter.say(" ".join(result.notes))
    has_own_servers = any(url.startswith("http") for url in config.driver.server.engine)
    if result.step != last_step and has_own_servers and config.lora_rank == 0:
        reporter.say(f"The engine still holds step {last_step}. To serve the result, start it on that model.")
    reporter.say(f"Trained model: {result.model}")


async def _start_runner(
    config: TrainConfig[Any], tasks: TrainingTasks, learner: Learner, run: TrainingRun, stack: AsyncExitStack
) -> Runner:
    every_task = replace(tasks.train, tasks=tasks.train.tasks + tasks.validation.tasks)
    needs_reward = config.estimator != NO_ESTIMATOR
    runner = await Runner.start(
        config.driver, every_task, learner.engine, lambda model: run.rollouts, needs_reward=needs_reward
    )
    await stack.enter_async_context(aclosing(runner))
    await runner.driver.recover()
    return runner
