"""An agent that answers a question in one turn, and scores its own answer."""

import re
from typing import Any

from openai import AsyncOpenAI

from rolltap_agent import AgentCoreRuntimeApp

app = AgentCoreRuntimeApp()

INSTRUCTIONS = "Solve the problem briefly. End with the answer as a number."


def score(reply: str, expected: float) -> float:
    """1 if the last number in the reply is the expected one."""
    numbers = re.findall(r"(?<![\d.])-?\d*\.?\d+", re.sub(r",(?=\d{3}\b)", "", reply))
    return float(bool(numbers) and float(numbers[-1]) == expected)


@app.entrypoint
async def rollout(payload: dict[str, Any]) -> dict[str, Any]:
    # The payload is a row of tasks.jsonl, plus `_config`. Its key is this rollout's own: keep no client.
    config = payload["_config"]
    expected = float(payload["answer"])
    async with AsyncOpenAI(base_url=config["base_url"], api_key=config["api_key"]) as client:
        completion = await client.chat.completions.create(
            model=config["model_id"],
            messages=[
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": payload["question"]},
            ],
            max_tokens=256,
            extra_body=config.get("sampling_params"),
        )
    reply = completion.choices[0].message.content or ""
    return {"reward": score(reply, expected), "answer": reply}


if __name__ == "__main__":
    app.run()
