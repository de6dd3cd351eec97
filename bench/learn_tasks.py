"""What `bench.learn` trains on: comparing numbers, in one turn and in two."""

import itertools
import random
from typing import Any

import openai

import rolltap

_FIRST = "Which is larger, {a} or {b}? Answer with that number alone."
_SECOND = "{feedback} Which is larger, that number or {c}? Answer with that number alone."


def tasks(count: int) -> list[dict[str, Any]]:
    """No two share a pair of numbers, in either order, so held-out tasks are new."""
    draw = random.Random(0)
    made = []
    for pair in draw.sample(list(itertools.combinations(range(10, 100), 2)), count):
        a, b = draw.sample(pair, 2)
        c = draw.choice([number for number in range(10, 100) if number not in pair])
        made.append({"prompt": _FIRST.format(a=a, b=b), "a": a, "b": b, "c": c})
    return made


@rolltap.evaluator
def larger(task: dict[str, Any], result: dict[str, str]) -> bool:
    return result["answer"].strip() == str(max(task["a"], task["b"]))


@rolltap.rollout
async def with_feedback(task: dict[str, Any], config: Any) -> float:
    """The second question builds on the first, whose reply is confirmed or corrected. Each is worth half."""
    messages: list[Any] = []
    async with openai.AsyncOpenAI(base_url=config.base_url, api_key=config.api_key) as client:

        async def answers(question: str, wanted: int) -> bool:
            messages.append({"role": "user", "content": question})
            reply = await client.chat.completions.create(model=config.model_id, messages=messages)
            messages.append(reply.choices[0].message)
            return (reply.choices[0].message.content or "").strip() == str(wanted)

        so_far = max(task["a"], task["b"])
        first = await answers(task["prompt"], so_far)
        feedback = "Right." if first else f"No, the answer is {so_far}."
        second = await answers(_SECOND.format(feedback=feedback, c=task["c"]), max(so_far, task["c"]))
    return (first + second) / 2
