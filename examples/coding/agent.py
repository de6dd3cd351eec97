"""A shell agent: the model runs commands in its task's container, and the task's tests give the reward."""

import json
from typing import Any, NamedTuple

from openai import AsyncOpenAI

MAX_TURNS = 4
OUTPUT_CHARACTERS = 2000
INSTRUCTIONS = (
    "You fix bugs in the repository in the current folder. Edit its files with the replace tool. "
    "When you are done, reply without calling a tool."
)
# Small models seldom get a sed command right, so edits have a tool of their own.
REPLACE_SCRIPT = """
import pathlib, sys
path, old, new = sys.argv[1:]
file = pathlib.Path(path)
if not file.is_file():
    sys.exit(f"There is no file {path}.")
text = file.read_bytes().decode()
if text.count(old) != 1:
    sys.exit(f"The old text must be in {path} once, and is there {text.count(old)} times.")
file.write_bytes(text.replace(old, new).encode())
print(f"Edited {path}.")
"""


class Tool(NamedTuple):
    description: str
    parameters: list[str]
    # The model's arguments are added to it.
    command: list[str]


TOOLS = {
    "replace": Tool(
        "Replace old text with new text in a file.", ["path", "old", "new"], ["python3", "-c", REPLACE_SCRIPT]
    ),
    "bash": Tool("Run a shell command in the repository.", ["command"], ["bash", "-c"]),
}


def schema(name: str, tool: Tool) -> Any:
    properties = {parameter: {"type": "string"} for parameter in tool.parameters}
    parameters = {"type": "object", "properties": properties, "required": tool.parameters}
    function = {"name": name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


async def run(sandbox: Any, command: list[str]) -> str:
    done = await sandbox.run(command, timeout=60)
    output = (done.stdout + done.stderr)[-OUTPUT_CHARACTERS:]
    return f"{output}\n[timed out]" if done.timed_out else f"{output}\n[exit status {done.exit_code}]"


async def run_tool(sandbox: Any, call: Any) -> str:
    tool = TOOLS.get(call.function.name)
    if tool is None:
        return f"The tools are: {', '.join(TOOLS)}."
    arguments = json.loads(call.function.arguments)
    values = [arguments.get(parameter) for parameter in tool.parameters]
    if not all(isinstance(value, str) for value in values):
        return f"{call.function.name} takes these strings: {', '.join(tool.parameters)}."
    return await run(sandbox, [*tool.command, *values])


async def solve(task: dict[str, Any], config: Any) -> dict[str, Any]:
    files = await run(config.sandbox, ["bash", "-c", "tail -v -n 50 *.py"])
    messages: list[Any] = [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": f"{task['prompt']}\n{files}"},
    ]
    tools = [schema(name, tool) for name, tool in TOOLS.items()]
    commands = 0
    async with AsyncOpenAI(base_url=config.base_url, api_key=config.api_key) as client:
        for _ in range(MAX_TURNS):
            completion = await client.chat.completions.create(
                model=config.model, messages=messages, tools=tools, **config.sampling_params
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
