"""Two solvers answer a problem, and a judge picks one of their solutions. One model plays all three."""

from typing import Any

from openai import AsyncOpenAI

import rolltap

# Each role's calls have a label, which gives them a reward and a baseline of their own.
SOLVERS = {
    "solver-1": "Solve this problem in a few short steps.",
    "solver-2": "Write this problem as one expression, and work that out.",
}
# The label `judge` is for a model that grades the policy, and is not trained by default.
JUDGE = "picker"
SOLVER_ENDING = "End with `Answer: NUMBER`."
JUDGE_ENDING = "Which solution is right? Reply only with `Answer: 1` or `Answer: 2`."


@rolltap.rollout
async def solve(task: dict[str, Any], config: rolltap.AgentConfig) -> dict[str, str]:
    """Return each role's reply, by its label."""
    async with AsyncOpenAI(base_url=config.base_url, api_key=config.api_key) as client:

        async def ask(label: str, *paragraphs: str) -> str:
            completion = await client.chat.completions.create(
                model=config.model,
                messages=[{"role": "user", "content": "\n\n".join(paragraphs)}],
                extra_headers={"X-Rolltap-Label": label},
                extra_body=config.sampling_params,
            )
            [choice] = completion.choices
            # A reply that was cut off may end in the middle of its answer.
            return (choice.message.content or "") if choice.finish_reason == "stop" else ""

        replies = {
            label: await ask(label, approach, task["question"], SOLVER_ENDING)
            for label, approach in SOLVERS.items()
        }
        solutions = [f"Solution {number}:\n{text}" for number, text in enumerate(replies.values(), 1)]
        return replies | {JUDGE: await ask(JUDGE, task["question"], *solutions, JUDGE_ENDING)}
