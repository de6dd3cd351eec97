"""An agent that answers a question in one turn, and scores its own answer."""

import re
from typing import Any

from openai import AsyncOpenAI

INSTRUCTIONS = "Solve the problem briefly. End with the answer as a number."


def score(reply: str, expected: float) -> float:
    """1 if the last number in the reply is the expected one."""
    numbers = re.findall(r"(?<![\d.])-?\d*\.?\d+", re.sub(r",(?=\d{3}\b)", "", reply))
    return float(bool(numbers) and float(numbers[-1]) == expected)


async def solve(task: dict[str, Any], config: Any) -> dict[str, Any]:
    # The task is a line of tasks.jsonl. The key is this rollout's own, so keep no client.
    expected = float(task["answer"])
    async with AsyncOpenAI(base_url=config.base_url, api_key=config.api_key) as client:
        completion = await client.chat.completions.create(
            model=config.model_id,
            messages=[
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": task["question"]},
            ],
            max_tokens=256,
            extra_body=config.sampling_params,
        )
    reply = completion.choices[0].message.content or ""
    return {"reward": score(reply, expected), "answer": reply}
