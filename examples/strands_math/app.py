"""A Strands agent that solves word problems with a calculator, and scores its own answer."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from strands import Agent, tool
from strands.models.openai import OpenAIModel
from strands.types.exceptions import MaxTokensReachedException

from rolltap_agent import AgentCoreRuntimeApp

app = AgentCoreRuntimeApp()

INSTRUCTIONS = "Solve the problem. Use the calculator for arithmetic. End with the answer as a number."
MAX_TURNS = 5
MAX_TOKENS = 256

# Every number is a float, so that a tower of powers overflows at once instead of filling the memory.
OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def evaluate(node: ast.expr) -> float:
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](evaluate(left), evaluate(right))
    raise ValueError("use only numbers, parentheses and + - * / // % **")


@tool
def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: For example (3 + 4) * 2
    """
    try:
        return f"{evaluate(ast.parse(expression.strip(), mode='eval').body):.15g}"
    except (SyntaxError, ValueError, ArithmeticError, RecursionError) as error:
        return f"error: {error}"


def expected_number(answer: object) -> float:
    """A plain number, or the one that follows #### in a GSM8K solution."""
    try:
        return float(str(answer).rpartition("####")[2].replace(",", ""))
    except ValueError:
        raise ValueError(f"The task's `answer` must be a number or end in #### 18, not {answer!r}.") from None


def score(reply: str, expected: float) -> float:
    """1 if the last number in the reply is the expected one."""
    numbers = re.findall(r"(?<![\d.])-?\d*\.?\d+", re.sub(r",(?=\d{3}\b)", "", reply))
    return float(bool(numbers) and float(numbers[-1]) == expected)


@app.entrypoint
async def solve(payload: dict[str, Any]) -> dict[str, Any]:
    question = payload.get("question") or payload.get("prompt")
    if not isinstance(question, str):
        raise ValueError("The task needs a `question` or a `prompt`, as text.")
    config, expected = payload["_config"], expected_number(payload.get("answer"))
    model = OpenAIModel(
        client_args={"base_url": config["base_url"], "api_key": config["api_key"]},
        model_id=config["model_id"],
        # extra_body also carries what the openai client has no argument for, such as top_k.
        params={"max_tokens": MAX_TOKENS, "extra_body": config.get("sampling_params")},
    )
    agent = Agent(model=model, tools=[calculator], system_prompt=INSTRUCTIONS, callback_handler=None)
    try:
        result = await agent.invoke_async(question, limits={"turns": MAX_TURNS})
    except MaxTokensReachedException:
        return {"reward": 0.0, "answer": ""}
    # Out of turns, the last message is the calculator's, which is no answer.
    reply = str(result).strip() if result.stop_reason == "end_turn" else ""
    return {"reward": score(reply, expected), "answer": reply}


if __name__ == "__main__":
    app.run()
