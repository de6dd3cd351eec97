"""`rolltap eval`, and `rolltap benchmarks`, which lists what it takes by name."""

import json
import os
from contextlib import AsyncExitStack, aclosing, closing
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer
from rich.console import Console

from rolltap.cli import options
from rolltap.cli import rollout_options as shared
from rolltap.cli.options import option
from rolltap.cli.rollout_options import MODEL, typed
from rolltap.config import Settings
from rolltap.errors import SetupError
from rolltap.rollouts import defaults

if TYPE_CHECKING:
    from rolltap.rollouts.model_access import GatewayAccess, ProviderAccess

# These may change when a run resumes. The tasks themselves are compared, and not how they were chosen.
_NO_EFFECT_ON_RESULTS = defaults.PLACE_AND_PACE | set(
    "tasks limit seed engine engine_type engine_key base_url api_key_env pass_threshold as_json".split()
)


def evaluate(
    context: typer.Context,
    tasks: Annotated[str, typer.Argument(help="A task file, or a name from `rolltap benchmarks`.")],
    agent: shared.AgentSpec = None,
    evaluator: shared.Evaluator = None,
    sandbox: shared.SandboxSpec = None,
    failure_reward: shared.FailureReward = 0.0,
    s3_bucket: shared.S3Bucket = None,
    advertise_url: shared.AdvertiseUrl = None,
    model: Annotated[
        str | None,
        option("model", "A Hugging Face name or folder, or the provider's model.", rich_help_panel=MODEL),
    ] = None,
    engine: options.Engines = None,
    engine_type: options.EngineKind = Settings.engine_type,
    engine_key: options.EngineKey = None,
    engine_model: options.EngineModel = None,
    gateway: Annotated[
        str | None, option("gateway", "The URL of a running `rolltap serve`.", rich_help_panel=MODEL)
    ] = None,
    base_url: Annotated[
        str | None,
        option("base-url", "An OpenAI-compatible provider. No tokens are recorded.", rich_help_panel=MODEL),
    ] = None,
    api_key_env: Annotated[
        str | None,
        option("api-key-env", "The variable that holds the provider's key.", rich_help_panel=MODEL),
    ] = None,
    history: options.HistoryPolicy = Settings.history,
    chat_template: options.ChatTemplate = None,
    tool_format: options.ToolFormat = None,
    fetch_images: options.FetchImages = False,
    max_context: options.MaxContext = None,
    host: shared.Host = Settings.host,
    port: shared.Port = 0,
    admin_key: shared.AdminKey = None,
    temperature: Annotated[
        float | None, option("temperature", "Overrides the agent's.", min=0, rich_help_panel=MODEL)
    ] = None,
    top_p: Annotated[
        float | None, option("top-p", "Overrides the agent's.", min=0, max=1, rich_help_panel=MODEL)
    ] = None,
    max_tokens: shared.MaxTokens = None,
    turn_budget: shared.TurnBudget = None,
    attempts: Annotated[int, option("attempts", "Rollouts of each task.", min=1)] = 1,
    split: Annotated[str | None, option("split", "A benchmark's split, and the rows' `split`.")] = None,
    limit: Annotated[int | None, option("limit", "Take only this many tasks.", min=1)] = None,
    seed: Annotated[int, option("seed", "For generated and shuffled tasks.")] = 0,
    pass_threshold: Annotated[
        float, option("pass-threshold", "The reward that counts as a pass in pass@k.")
    ] = 1.0,
    store: options.Store = str(Settings.store),
    journal: options.Journal = None,
    run_id: Annotated[str | None, option("run-id", "Names the run. An existing one is resumed.")] = None,
    as_json: Annotated[bool, option("json", "Print the report as JSON.")] = False,
    concurrency: shared.Concurrency = 64,
    timeout: shared.Timeout = defaults.TIMEOUT,
    start_rate: shared.StartRate = defaults.START_RATE,
    poll_rate: shared.PollRate = defaults.POLL_RATE,
    stop_rate: shared.StopRate = defaults.STOP_RATE,
) -> None:
    """Run an agent on tasks, and report its rewards. An interrupted run resumes."""
    from rolltap.agentcore.rate_limits import Rates
    from rolltap.cli.display import print_report, run_attempts
    from rolltap.rollouts.agents import check_tasks, open_agent
    from rolltap.rollouts.attempts import in_groups
    from rolltap.rollouts.driver import Driver
    from rolltap.rollouts.fingerprint import identify
    from rolltap.rollouts.model_access import GatewayAccess, ProviderAccess
    from rolltap.rollouts.report import require_calls, summarize_rollouts
    from rolltap.rollouts.run_log import Ledger, interrupted_run, new_run_id
    from rolltap.rollouts.runner import check_reachable, listener, scoring_for
    from rolltap.store.objects import local_folder
    from rolltap.tasks.loading import load_tasks
    from rolltap.utils.interrupts import run_to_the_end

    place = _one_place(context, {"engine": engine, "gateway": gateway, "base_url": base_url})
    if model is None and place != "gateway":
        raise SetupError(
            "Say which model to evaluate: --model, with --engine or --base-url if it is served, or --gateway."
        )
    _refuse_unused(context, place)
    folder = local_folder(store, journal)
    task_set = load_tasks(tasks, split=split, limit=limit, seed=seed)
    runner = open_agent(agent, Rates(start_rate, poll_rate, stop_rate), s3_bucket)
    check_tasks(runner, task_set.tasks)
    given = {"temperature": temperature, "top_p": top_p, "max_tokens": max_tokens}
    sampling = {name: value for name, value in given.items() if value is not None}

    async def reach_model(stack: AsyncExitStack) -> "GatewayAccess | ProviderAccess":
        from rolltap.client import GatewayClient

        if place == "base_url":
            return ProviderAccess(str(base_url), _provider_key(api_key_env), str(model))
        if place == "gateway":
            client = GatewayClient(str(gateway), admin_key=admin_key)
        else:
            from rolltap.server.gateway import Gateway

            client = Gateway(
                str(model),
                engine=engine or None,
                engine_type=engine_type,
                engine_key=engine_key,
                engine_model=engine_model,
                store=store,
                journal=journal,
                history=history,
                chat_template=chat_template,
                tool_format=tool_format,
                fetch_images=fetch_images,
                max_context=max_context,
                # The driver's deadline ends a rollout, so its session must not expire first.
                idle_timeout=Settings.idle_timeout + timeout,
                **listener(host, port, admin_key, advertise_url),
            )
        await stack.enter_async_context(client)
        return await GatewayAccess.connect(client, advertise_url, {"turn_budget": turn_budget})

    async def main() -> None:
        async with AsyncExitStack() as stack:
            scoring = await stack.enter_async_context(
                scoring_for(task_set, evaluator, sandbox, failure_reward, start_rate)
            )
            access = await reach_model(stack)
            check_reachable(runner, access.url)
            policy = access.model_id if engine_model is None else [access.model_id, engine_model]
            identity = identify(
                task_set.tasks,
                (agent, evaluator, policy, attempts, sampling, turn_budget),
                {name: value for name, value in context.params.items() if name not in _NO_EFFECT_ON_RESULTS}
                | {"model": access.model_id},
            )
            name = run_id or interrupted_run(folder, identity, "eval") or new_run_id("eval")
            ledger = stack.enter_context(closing(Ledger(folder, name, identity)))
            driver = Driver(runner, access, scoring, concurrency=concurrency, timeout=timeout, ledger=ledger)
            await stack.enter_async_context(aclosing(driver))
            rollouts = await run_attempts(
                driver, ledger, in_groups(task_set.tasks, attempts, name, task_set.split, sampling)
            )
            await access.flush()

        report = summarize_rollouts(rollouts, pass_threshold)
        if as_json:
            print(
                msgspec.json.encode({"run_id": name, "store": store} | msgspec.to_builtins(report)).decode()
            )
        else:
            print_report(
                Console(highlight=False, markup=False), report, f"{task_set.name}, run {name}", ledger.path
            )
        if not report.scored:
            raise SetupError("No rollout was scored. The report gives the causes.")
        require_calls(report)

    options.raise_file_limit()
    run_to_the_end(main())


def _one_place(context: typer.Context, places: dict[str, object]) -> str | None:
    """Which of the places serves the model. One on the command line outranks the project's default."""
    given = [name for name, url in places.items() if url]
    given = [name for name in given if typed(context, name)] or given
    if len(given) > 1:
        raise SetupError("Give only one of --engine, --gateway and --base-url.")
    return given[0] if given else None


def _refuse_unused(context: typer.Context, place: str | None) -> None:
    own_gateway = [
        "engine_type",
        "engine_key",
        "engine_model",
        "history",
        "chat_template",
        "tool_format",
        "fetch_images",
        "max_context",
        "host",
        "port",
    ]
    unused = {
        "gateway": [*own_gateway, "model", "api_key_env"],
        "base_url": [*own_gateway, "admin_key", "advertise_url", "turn_budget"],
    }.get(place or "", ["api_key_env"])
    if name := next((name for name in unused if typed(context, name)), None):
        where = f"with --{place}" if place else "without --base-url"
        raise SetupError(f"--{name} has no effect {where}. Leave it out.".replace("_", "-"))


def _provider_key(variable: str | None) -> str:
    if variable is None:
        return "EMPTY"
    if not os.environ.get(variable, "").strip():
        raise SetupError("The variable that --api-key-env names is not set. Export the provider's key in it.")
    return os.environ[variable].strip()


def benchmarks(
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
) -> None:
    """List the benchmarks that `rolltap eval` takes by name."""
    from rich.table import Column, Table

    from rolltap.tasks.benchmarks import BENCHMARKS

    if as_json:
        keys = ("name", "category", "grader", "splits", "source", "gated")
        print(
            json.dumps(
                [{key: getattr(entry, key) for key in keys} for entry in BENCHMARKS.values()], indent=2
            )
        )
        return
    # A name is there to be copied, so it is never cut short.
    table = Table(Column("name", no_wrap=True), "category", "grader", "splits", "source", box=None)
    for entry in BENCHMARKS.values():
        source = f"{entry.source} (gated)" if entry.gated else entry.source
        table.add_row(entry.name, entry.category, entry.grader, ", ".join(entry.splits), source)
    console = Console()
    if not console.is_terminal:
        console.width = 120
    console.print(table)
