"""A shell agent: the model runs commands in its task's container, and the task's tests give the reward."""

import json
from typing import Any

from openai import AsyncOpenAI

MAX_TURNS = 4
OUTPUT_CHARACTERS = 2000
INSTRUCTIONS = (
    "You fix bugs in the repository in the current folder. Edit its files with the bash tool, "
    "for example with sed -i. When you are done, reply without calling the tool."
)
BASH: Any = {
    "type": "function",
    "function": {
        "name": "bash",
        "description": "Run a shell command in the repository.",
        "parameters": {
            "type": "object",
            "properties": {"command": {"type": "string"}},
            "required": ["command"],
        },
    },
}


async def shell(sandbox: Any, command: str) -> str:
    done = await sandbox.run(["bash", "-c", command], timeout=60)
    output = (done.stdout + done.stderr)[-OUTPUT_CHARACTERS:]
    return f"{output}\n[timed out]" if done.timed_out else f"{output}\n[exit status {done.exit_code}]"


async def run_tool(sandbox: Any, call: Any) -> str:
    arguments = json.loads(call.function.arguments)
    if call.function.name != "bash" or not isinstance(arguments.get("command"), str):
        return "The only tool is bash, and it takes a `command`."
    return await shell(sandbox, arguments["command"])


async def solve(task: dict[str, Any], config: Any) -> dict[str, Any]:
    files = await shell(config.sandbox, "tail -v -n 50 *.py")
    messages: list[Any] = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": f"{task['prompt']}\n{files}"},
    ]
    commands = 0
    async with AsyncOpenAI(base_url=config.base_url, api_key=config.api_key) as client:
        for _ in range(MAX_TURNS):
            completion = await client.chat.completions.create(
                model=config.model, messages=messages, tools=[BASH], **config.sampling_params
            )
            reply = completion.choices[0].message
            messages.append(reply)
            if not reply.tool_calls:
                break
            for call in reply.tool_calls:
                commands += 1
                output = await run_tool(config.sandbox, call)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
    return {"metrics": {"commands": commands}}
