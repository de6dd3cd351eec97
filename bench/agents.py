"""These agents call the gateways, one in each API. Each sends its replies back, as an SDK would."""

from typing import Any

import aiohttp
import orjson

from bench import workload
from bench.gateways import Served


class ChatRollout:
    """One tool loop on Chat Completions."""

    path = "/v1/chat/completions"

    def __init__(
        self, served: Served, name: str, system: str, *, stream: bool = False, drop_reasoning: bool = False
    ) -> None:
        self.name = name
        self.key = name
        self.system = system
        self.messages: list[Any] = [{"role": "user", "content": f"Fix bug {name}."}]
        self._served = served
        self._base = ""
        self._stream = stream
        self._drop_reasoning = drop_reasoning

    async def open(self, http: aiohttp.ClientSession) -> None:
        """Make this a driver's rollout. Without that, its key names a session at its first call."""
        self._base = await self._served.open(http, self.name)

    async def turn(self, http: aiohttp.ClientSession, output: str, tools: list[Any] = workload.TOOLS) -> None:
        body = {"model": "m", "stream": self._stream} | self._body(tools)
        headers = {"Authorization": f"Bearer {self.key}"}
        async with http.post(self._base + self.path, data=orjson.dumps(body), headers=headers) as answer:
            data = await answer.read()
        if tools and self._stream:
            events = [orjson.loads(line[5:]) for line in data.splitlines() if line.startswith(b"data: {")]
            self._add_to_history(self._joined(events), output)
        elif tools:
            self._add_to_history(orjson.loads(data), output)

    async def finish(self, http: aiohttp.ClientSession) -> dict[str, int]:
        """Finish the session. rLLM's and OpenEnv's gateways have no such call, and build rows on demand."""
        if self._served.name in ("rllm", "openenv"):
            return {}
        async with http.post(f"/sessions/{self.name}/finish", json={"reward": 1}) as answer:
            summary: dict[str, int] = orjson.loads(await answer.read())
        return summary

    def _body(self, tools: list[Any]) -> dict[str, Any]:
        instructions = [{"role": "system", "content": self.system}] if self.system else []
        body = {"messages": instructions + self.messages, "max_tokens": 1024}
        return body | {"tools": tools} if tools else body

    def _joined(self, events: list[Any]) -> Any:
        deltas = [choice["delta"] for event in events for choice in event["choices"]]
        [call] = [call for delta in deltas for call in delta.get("tool_calls") or ()]
        call.pop("index", None)
        message = {
            field: "".join(delta.get(field) or "" for delta in deltas) or None
            for field in ("content", "reasoning_content")
        }
        return {"choices": [{"message": message | {"tool_calls": [call]}}]}

    def _add_to_history(self, response: Any, output: str) -> None:
        reply = response["choices"][0]["message"]
        fields = ["content", "tool_calls"] + ([] if self._drop_reasoning else ["reasoning_content"])
        self.messages.append({"role": "assistant"} | {key: reply[key] for key in fields})
        self.messages.append(
            {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": output}
        )


class MessagesRollout(ChatRollout):
    path = "/v1/messages"

    def _body(self, tools: list[Any]) -> dict[str, Any]:
        functions = [tool["function"] for tool in tools]
        return {
            "system": self.system,
            "messages": self.messages,
            "max_tokens": 1024,
            "thinking": {"type": "adaptive"},
            "tools": [
                {
                    "name": function["name"],
                    "description": function["description"],
                    "input_schema": function["parameters"],
                }
                for function in functions
            ],
        }

    def _joined(self, events: list[Any]) -> Any:
        blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
        for event in events:
            if event["type"] == "content_block_delta":
                block = blocks[event["index"]]
                for field in event["delta"].keys() - {"type"}:
                    block[field] = block.get(field, "") + event["delta"][field]
        blocks[-1]["input"] = orjson.loads(blocks[-1].pop("partial_json"))
        return {"content": blocks}

    def _add_to_history(self, response: Any, output: str) -> None:
        result = {"type": "tool_result", "tool_use_id": response["content"][-1]["id"], "content": output}
        self.messages.append({"role": "assistant", "content": response["content"]})
        self.messages.append({"role": "user", "content": [result]})


class ResponsesRollout(ChatRollout):
    path = "/v1/responses"

    def _body(self, tools: list[Any]) -> dict[str, Any]:
        return {
            "instructions": self.system,
            "input": self.messages,
            "max_output_tokens": 1024,
            "store": False,
            "tools": [{"type": "function"} | tool["function"] for tool in tools],
        }

    def _joined(self, events: list[Any]) -> Any:
        return events[-1]["response"]

    def _add_to_history(self, response: Any, output: str) -> None:
        call_id = response["output"][-1]["call_id"]
        self.messages += response["output"]
        self.messages.append({"type": "function_call_output", "call_id": call_id, "output": output})
