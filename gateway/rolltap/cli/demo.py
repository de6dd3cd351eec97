"""`rolltap demo`."""

import asyncio
import uuid
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from rich.console import Console
from rich.progress import track

from rolltap.cli import options
from rolltap.cli.options import option
from rolltap.errors import RolltapError, missing_extra
from rolltap.settings import Settings

_PROBLEMS = {
    "product": ("What is 1234 times 567?", 1234 * 567),
    "crates": ("A depot has 9135 apples in 87 equal crates. How many are in each crate?", 9135 // 87),
    "tickets": ("A hall has 48 rows of 36 seats. 250 seats are taken. How many are free?", 48 * 36 - 250),
}


def demo(
    model: options.Model = "ibm-granite/granite-4.0-350m",
    store: options.Store = Path(Settings.store),
    attempts: Annotated[int, option("attempts", "Rollouts of each problem.", min=1)] = 2,
) -> None:
    """Run a calculator agent on a small local model, and show the training rows that it leaves."""
    if not all(map(find_spec, ("torch", "llguidance", "openai"))):
        raise missing_extra("demo", "The demo")
    from rolltap.cli.display import TRAINED_STYLE, rows_table, trajectory
    from rolltap.store.reader import read
    from rolltap.templates.loading import load_template

    console, run_id = Console(highlight=False, markup=False), f"demo-{uuid.uuid4().hex[:8]}"
    console.print(f"Loading {model} (downloaded on first use)")
    asyncio.run(_roll_out(model, store, attempts, run_id, console))

    rows = read(store, run_id=run_id)
    best = max(rows.to_pylist(), key=lambda row: (row["reward"] or 0, len(row["turns"])))
    colour = console.color_system is not None and not console.no_color
    console.print("\nOne row for each rollout:\n", rows_table(rows))
    console.print(f"\nSession {best['session_id'][:8]}, as the model saw it. ", end="")
    console.print(
        "Trained tokens are in this colour." if colour else "Trained tokens are in ⟦ ⟧.", style=TRAINED_STYLE
    )
    console.print()
    console.print(
        trajectory(best["token_ids"], best["loss_mask"], load_template(model).vocabulary, colour=colour)
    )
    console.print(f"\nShards: {store.resolve() / 'shards'}", soft_wrap=True)


async def _roll_out(model: str, store: Path, attempts: int, run_id: str, console: Console) -> None:
    from openai import APIError, AsyncOpenAI

    from rolltap.cli.calculator import score, solve
    from rolltap.gateway import Gateway

    async def rollout(task_id: str, attempt: int) -> None:
        question, expected = _PROBLEMS[task_id]
        session = await gateway.open_session(
            run_id=run_id, task_id=task_id, group_id=f"{run_id}-{task_id}", attempt=attempt
        )
        async with AsyncOpenAI(base_url=session.base_url, api_key=session.api_key) as client:
            try:
                answer = await solve(client, model, question)
            except APIError as error:
                raise RolltapError(f"The demo's agent failed: {error.message}") from None
        await gateway.finish_session(session.session_id, reward=score(answer, expected))

    async with Gateway(model, store=store) as gateway:
        rollouts = [rollout(task_id, attempt) for task_id in _PROBLEMS for attempt in range(attempts)]
        for done in track(asyncio.as_completed(rollouts), "Rollouts", len(rollouts), console=console):
            await done
