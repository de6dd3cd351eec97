"""Defines `rolltap.evaluate` and `rolltap.compare`."""

import os
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, closing
from pathlib import Path
from typing import Unpack

from msgspec import structs
from rich.console import Console

from rolltap.api.given import Given
from rolltap.api.keywords import EvalKeywords
from rolltap.api.saved_model import add_saved_model
from rolltap.config import CompareConfig, EvalConfig, GatewayConfig
from rolltap.errors import SetupError
from rolltap.rollouts.attempts import Attempt, RolloutSummary, in_groups, lowest_reward
from rolltap.rollouts.comparison import Comparison, RunRewards, compare_runs, run_rewards
from rolltap.rollouts.driver import Driver
from rolltap.rollouts.identity import identify
from rolltap.rollouts.progress import require_few_exclusions
from rolltap.rollouts.report import (
    Report,
    count_graders,
    require_calls,
    summarize_rollouts,
    task_results,
    without_rewards,
)
from rolltap.rollouts.results import Saved
from rolltap.rollouts.run_log import Done, RunLog, run_to_start
from rolltap.rollouts.runner import Runner
from rolltap.sessions.records import SCORING_OUTAGES
from rolltap.store.objects import local_folder
from rolltap.store.runs import Run
from rolltap.tasks.fitting import GRADERS
from rolltap.tasks.harbor import are_harbor_tasks
from rolltap.tasks.mixing import load_sets
from rolltap.tasks.sources import TaskSources
from rolltap.tasks.task import TaskSet, set_weights
from rolltap.utils.files import raise_file_limit
from rolltap.utils.interrupts import run_to_the_end
from rolltap.utils.settings import UsedBy
from rolltap.utils.terminal import progress_bar
from rolltap.utils.user_modules import forget_edited
from rolltap.utils.weights import unweighted

_MODEL_NAMES = ("model", "engine_model", "engine_version")


def evaluate(tasks: TaskSources | None = None, **settings: Unpack[EvalKeywords]) -> Report:
    """Run an agent on tasks, as `rolltap eval` does, and return the report. It also works in a notebook.

    Args:
        tasks: A list of dicts, a task file, a benchmark's name or a folder of Harbor tasks. For several
            sets, give a list of those, each alone or in a pair with its weight, or a dict of weights.
        settings: The command's flags, with underscores. `agent` and `evaluator` may be functions.
            `evaluator` may also be a list of evaluators, each alone or in a pair with its weight.

    Raises:
        SetupError: Something that was given cannot be used.
        TransientError: Something was down. The same call goes on from where this one stopped.
    """
    if "json" in settings:
        raise SetupError("`json` is only for the command. Call the report's `as_json()`.")
    forget_edited()
    return evaluate_given(tasks, Given("eval", settings))


def evaluate_given(
    tasks: TaskSources | None, given: Given, on_report: Callable[[Report], None] = lambda report: None
) -> Report:
    """Run an evaluation, and raise if its report cannot be trusted. `on_report` gets the report first."""
    config = _config(given)
    if (tasks := given.argument if tasks is None else tasks) is None:
        raise SetupError("Say what to evaluate on: a task file, or a name from `rolltap benchmarks`.")
    task_set = load_sets(tasks, split=config.split, limit=config.limit, seed=config.seed)
    driver = config.driver
    # Only the built-in agent counts its own turns.
    if driver.base_url and (driver.agent or driver.agent_command or are_harbor_tasks(task_set.tasks)):
        given.leave_out(["turn_budget"], "with --base-url")
        config = config.update(turn_budget=None)
    raise_file_limit()
    report = run_to_the_end(run_evaluation(config, task_set))
    on_report(report)
    require_calls(report)
    rollouts = [rollout for result in report.results for rollout in result.rollouts]
    require_few_exclusions(rollouts, driver.max_excluded)
    if not report.scored:
        raise SetupError("No rollout was scored. The report gives the causes.")
    return report


async def run_evaluation(config: EvalConfig, tasks: TaskSet) -> Report:
    driver = config.driver
    folder = local_folder(driver.server.store, driver.server.journal)
    parameters = {"temperature": config.temperature, "top_p": config.top_p, "max_tokens": config.max_tokens}
    sampling = {name: value for name, value in parameters.items() if value is not None}
    stack = AsyncExitStack()

    def open_log(model: str) -> RunLog:
        settings = list(config.update(model=model).settings(UsedBy.EVAL))
        identity = identify(tasks.tasks, settings)
        run = run_to_start(folder, driver.run_id, identity, "eval")
        log = stack.enter_context(closing(RunLog(run, identity)))
        run.write_config(tasks.name, settings, set_weights(tasks.tasks))
        return log

    async with stack, aclosing(await Runner.start(driver, tasks, None, open_log, concurrency=64)) as runner:
        if mismatch := runner.access.status.get("mismatch"):
            raise SetupError(mismatch)
        log = runner.driver.log
        assert log is not None
        attempts = in_groups(tasks.tasks, config.attempts, log.run.id, tasks.split, sampling)
        rollouts = await _run_attempts(runner.driver, log, attempts, driver.max_excluded)
        await runner.access.flush()
    results = task_results(tasks.tasks, rollouts, Saved.of(log.run).results)
    report = summarize_rollouts(rollouts, config.pass_threshold, driver.failure_reward, tasks.tasks)
    for part in tasks.parts() if report.sets else ():
        report.sets[part.name].graders = count_graders(part, unweighted(driver.evaluator), results)
    report = structs.replace(
        report,
        run_id=log.run.id,
        store=driver.server.store,
        run=log.run,
        graders=count_graders(tasks, unweighted(driver.evaluator), results),
        results=results,
        **{name: runner.access.status.get(name) for name in _MODEL_NAMES},
    )
    # With only failures, nothing shows how low rewards go, and 0 might beat every honest attempt.
    is_unknown = lowest_reward(rollouts) is None and driver.failure_reward is None
    return without_rewards(report) if is_unknown and not _has_floor_of_zero(report) else report


def _has_floor_of_zero(report: Report) -> bool:
    """Say whether built-in graders, which give nothing below 0, score every task."""
    return sum(report.graders.values()) >= len(report.results) and set(report.graders) <= set(GRADERS)


def compare(
    a: Report | Run | str | os.PathLike[str],
    b: Report | Run | str | os.PathLike[str],
    *,
    store: str | os.PathLike[str] | None = None,
    journal: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Compare two runs task by task, as `rolltap compare` does. The difference is B's reward less A's.

    Each is what `evaluate` or `train` returned, a run's ID in `store`, or a run's folder.
    """
    config = CompareConfig().picking(Given("compare", {"store": store, "journal": journal}).values)

    def rewards(run: Report | Run | str | os.PathLike[str]) -> RunRewards:
        named = run.run if isinstance(run, Report) else run
        if not isinstance(named, Run | str | os.PathLike):
            raise SetupError(f"Cannot compare {run!r:.60}. Give a report, a run, a run's ID or its folder.")
        folder = named.folder if isinstance(named, Run) else Path(named)
        if not (folder.is_dir() and folder.resolve().parent.name == "runs"):
            return run_rewards(config.store, config.journal, str(named))
        local = folder.resolve().parents[1]
        address = Run(local, folder.resolve().name).config.get("store", "")
        return run_rewards(address if "://" in address else str(local), str(local), folder.resolve().name)

    return compare_runs(rewards(a), rewards(b))


def _config(given: Given) -> EvalConfig:
    """Return the config, and refuse settings that have no effect with this engine, gateway or provider."""
    given.choose_agent()
    add_saved_model(given.values, for_training=False)
    source = given.choose("engine", "gateway", "base_url")
    if not given.values.get("model") and source != "gateway":
        raise SetupError(
            "Say which model to evaluate: --model, with --engine or --base-url if it is served, "
            "or --gateway. `rolltap model setup` saves a default."
        )
    # The run's log is kept in the store, whatever serves the model.
    gateway_settings = {setting.name for setting in GatewayConfig().settings(UsedBy.EVAL)} - {
        "store",
        "journal",
    }
    if source == "gateway":
        given.leave_out(gateway_settings - {"admin_key", "history"} | {"api_key_env"}, "with --gateway")
    elif source == "base_url":
        given.leave_out(gateway_settings - {"model", "host", "port", "admin_key"}, "with --base-url")
    else:
        given.leave_out(["api_key_env"], "without --base-url")
    return EvalConfig().picking(given.values)


async def _run_attempts(
    driver: Driver, log: RunLog, attempts: list[Attempt], max_excluded: float
) -> list[RolloutSummary]:
    earlier = await driver.recover()
    finished = {(rollout.task_id, rollout.attempt) for rollout in earlier if rollout.is_scored}
    console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)
    if finished:
        console.print(f"Resuming {log.run.id}: {len(finished)} of {len(attempts)} rollouts are done.")

    total = 0.0
    scored = 0
    excluded = 0
    with progress_bar(console) as progress:
        bar = progress.add_task("Rollouts", total=len(attempts))

        def advance(rollout: RolloutSummary) -> None:
            nonlocal total, scored, excluded
            if rollout.is_scored:
                total += rollout.reward or 0
                scored += 1
            elif not rollout.broke_scoring:
                excluded += 1
            notes = [
                "Rollouts",
                scored and f"reward {total / scored:.3f}",
                excluded and f"{excluded} excluded",
            ]
            progress.update(bar, advance=1, description=", ".join(str(note) for note in notes if note))

        rollouts = await driver.run(attempts, advance, earlier)
    if waiting := sum(rollout.cause in SCORING_OUTAGES for rollout in rollouts):
        console.print(f"Scoring was down for {waiting} rollouts. The same command scores them.")
    elif sum(not rollout.is_scored for rollout in rollouts) <= max_excluded * len(rollouts):
        log.write(Done())
    return rollouts
