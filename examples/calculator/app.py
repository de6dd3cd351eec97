"""Serves the calculator agent on Bedrock AgentCore, or under `rolltap runtime`."""

import json
from typing import Any

from openai import AsyncOpenAI
from tools import calculate

from rolltap_agent import AgentCoreRuntimeApp

MAX_TURNS = 6
# The built-in agent describes the tool in just this way, so what a model learns with one carries over.
PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOL = {
    "type": "function",
    "function": {"name": "calculate", "description": calculate.__doc__, "parameters": PARAMETERS},
}

app = AgentCoreRuntimeApp()


def run_tool(call: Any) -> str:
    """Return the calculator's result, or an error from which the model can recover."""
    if call.function.name != "calculate":
        return "Error: the only tool is `calculate`."
    try:
        return calculate(str(json.loads(call.function.arguments)["expression"]))
    except (KeyError, SyntaxError, ValueError, ArithmeticError, RecursionError) as error:
        return f"Error: {type(error).__name__}: {error}"


@app.entrypoint
async def solve(payload: dict[str, Any]) -> dict[str, Any]:
    """Return the model's answer to the task, which Rolltap then grades."""
    config = payload["_config"]
    messages: list[Any] = [{"role": "user", "content": payload["prompt"]}]
    if "system" in payload:
        messages.insert(0, {"role": "system", "content": payload["system"]})
    async with AsyncOpenAI(base_url=config["base_url"], api_key=config["api_key"]) as client:
        for _ in range(MAX_TURNS):
            completion = await client.chat.completions.create(
                model=config["model_id"],
                messages=messages,
                tools=[TOOL],
                extra_body=config.get("sampling_params"),
            )
            reply = completion.choices[0].message
            if not reply.tool_calls:
                return {"answer": reply.content}
            messages.append(reply)
            for call in reply.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": run_tool(call)})
    return {"answer": None}


if __name__ == "__main__":
    app.run()
