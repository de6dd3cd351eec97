"""One call through any of the three APIs, whole or streamed, with the reply in one shape."""

import json
from typing import NamedTuple

APIS = ["chat", "messages", "responses"]
PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}


class Heard(NamedTuple):
    content: str = ""
    reasoning: str = ""
    calls: tuple = ()
    flagged: bool = False


def body_for(api, messages, tools=(), stop=None, **fields):
    """`messages` are plain texts with roles, which all three take alike."""
    functions = [tool["function"] for tool in tools]
    if api == "chat":
        return {"messages": messages, "tools": list(tools), "stop": stop} | fields
    if api == "responses":
        return {
            "input": messages,
            "tools": [{"type": "function"} | f for f in functions],
            "stop": stop,
        } | fields
    tools = [{"name": f["name"], "input_schema": f["parameters"]} for f in functions]
    return {
        "messages": messages,
        "tools": tools,
        "stop_sequences": stop,
        "thinking": {"type": "adaptive"},
    } | fields


def hear(rig, api, messages, *, stream=False, key="s1", **options):
    answer = rig.post(body_for(api, messages, stream=stream, **options), key, PATHS[api])
    assert answer.status_code == 200, answer.text
    lines = answer.text.split("\n")
    events = (
        [json.loads(line[5:]) for line in lines if line.startswith("data: {")] if stream else [answer.json()]
    )
    texts, thoughts, calls = {"chat": _chat, "messages": _messages, "responses": _responses}[api](events)
    return Heard("".join(texts), "".join(thoughts), tuple(calls), '"malformed_call":true' in answer.text)


def _chat(events):
    parts = [
        choice.get("delta") or choice.get("message") or {} for event in events for choice in event["choices"]
    ]
    functions = [call["function"] for part in parts for call in part.get("tool_calls", ())]
    return (
        [part.get("content") or "" for part in parts],
        [part.get("reasoning_content") or "" for part in parts],
        [(function["name"], json.loads(function["arguments"])) for function in functions],
    )


def _messages(events):
    parts = events[0].get("content") or [
        event.get("content_block") or event.get("delta", {}) for event in events
    ]
    uses = [part for part in parts if part.get("type") == "tool_use"]
    inputs = [json.loads(part["partial_json"]) for part in parts if "partial_json" in part]
    return (
        [part.get("text", "") for part in parts],
        [part.get("thinking", "") for part in parts],
        [(use["name"], inputs[at] if inputs else use["input"]) for at, use in enumerate(uses)],
    )


def _responses(events):
    output = events[-1].get("response", events[-1])["output"]
    texts = [part["text"] for item in output if item["type"] == "message" for part in item["content"]]
    thoughts = [part["text"] for item in output if item["type"] == "reasoning" for part in item["content"]]
    if len(events) > 1:
        assert "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta") == "".join(
            texts
        )
    calls = [
        (item["name"], json.loads(item["arguments"])) for item in output if item["type"] == "function_call"
    ]
    return texts, thoughts, calls
