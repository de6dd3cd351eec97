"""`rolltap demo`."""

from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from rich.console import Console

from rolltap.cli import options
from rolltap.cli.options import option
from rolltap.config import Settings
from rolltap.errors import SetupError, missing_extra

_PROBLEMS = {
    "product": ("What is 1234 times 567?", 1234 * 567),
    "crates": ("A depot has 9135 apples in 87 equal crates. How many are in each crate?", 9135 // 87),
    "tickets": ("A hall has 48 rows of 36 seats. 250 seats are taken. How many are free?", 48 * 36 - 250),
}


def demo(
    model: options.Model = "ibm-granite/granite-4.0-350m",
    store: Annotated[Path, option("store", "The folder for the journal and the shards.")] = Path(
        Settings.store
    ),
    attempts: Annotated[int, option("attempts", "Rollouts of each problem.", min=1)] = 2,
) -> None:
    """Run a calculator agent on a small local model, and show the training rows that it leaves."""
    if not all(map(find_spec, ("torch", "llguidance", "openai"))):
        raise missing_extra("demo", "The demo")
    from rolltap.cli.display import print_rows, rows_table
    from rolltap.store.reader import read
    from rolltap.templates.loading import load_template
    from rolltap.utils.interrupts import run_to_the_end

    console = Console(highlight=False, markup=False)
    console.print(f"Loading {model} (downloaded on first use)")
    run_id = run_to_the_end(_roll_out(model, store, attempts))

    rows = read(store, run_id=run_id)
    best = max(rows.to_pylist(), key=lambda row: (row["reward"] or 0, len(row["turns"])))
    console.print("\nOne row for each rollout:\n", rows_table(rows))
    console.print(f"\nSession {best['session_id'][:8]}, as the model saw it. ", end="")
    print_rows(console, [best], load_template(model).vocabulary)
    console.print(f"\nShards: {store.resolve() / 'shards'}", soft_wrap=True)


async def _roll_out(model: str, store: Path, attempts: int) -> str:
    from rolltap.cli.demo_agent import agent
    from rolltap.cli.display import run_attempts
    from rolltap.rollouts.agents import open_agent
    from rolltap.rollouts.attempts import in_groups
    from rolltap.rollouts.driver import Driver
    from rolltap.rollouts.fingerprint import identify
    from rolltap.rollouts.model_access import GatewayAccess
    from rolltap.rollouts.outcomes import Scoring
    from rolltap.rollouts.run_log import Ledger, new_run_id
    from rolltap.server.gateway import Gateway
    from rolltap.tasks.task import Task

    tasks = [
        Task(name, {"question": question, "answer": answer}, name)
        for name, (question, answer) in _PROBLEMS.items()
    ]
    async with Gateway(model, store=store) as gateway:
        with closing(Ledger(store, new_run_id("demo"), identify(tasks, (model,), {}))) as ledger:
            driver = Driver(open_agent(agent), await GatewayAccess.connect(gateway), Scoring(), ledger=ledger)
            rollouts = await run_attempts(
                driver, ledger, in_groups(tasks, attempts, ledger.run_id, "test", None)
            )
    if not any(rollout.turns for rollout in rollouts):
        raise SetupError(f"The demo's agent got no reply from this model: {rollouts[0].error}")
    return ledger.run_id
