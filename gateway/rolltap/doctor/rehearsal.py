"""Runs a sample conversation through a real gateway. Each reply is what the template itself writes."""

import json
from collections.abc import AsyncGenerator
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import pyarrow as pa
from msgspec import structs

from rolltap.chat import Message, Setup, ToolCall
from rolltap.engines.base import Chunk, EngineInfo, Generation
from rolltap.errors import SetupError
from rolltap.gateway import Gateway
from rolltap.templates.prober import as_sampled
from rolltap.templates.template import Template

_PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "What to weigh."}}}
_TOOL = {"name": "weigh", "description": "Weighs an item.", "parameters": _PARAMETERS}
_CALL = ToolCall("call", "weigh", '{"item": "pear"}')
_TOOL_ROUND = [
    Message("assistant", reasoning="I should weigh it.", tool_calls=(_CALL,)),
    Message("tool", "weight=180g", tool_call_id=_CALL.id),
]
_QUESTION = Message("user", "How heavy is a pear?")
_REST = [
    Message("assistant", "About 180 g.", "That is the answer."),
    Message("user", "And two?"),
    Message("assistant", "About 360 g.", "Twice that."),
]


class _Prompter:
    """An engine that samples whatever it was last handed."""

    name = "the rehearsal"

    def __init__(self) -> None:
        self.ids: list[int] = []

    async def describe(self) -> EngineInfo:
        return EngineInfo(1 << 20, "raw")

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        yield Chunk(self.ids, [0.0] * len(self.ids), finish="stop")

    async def aclose(self) -> None:
        return


async def rehearse(template: Template, model: str, **settings: Any) -> pa.Table:
    """The rows that the conversation leaves."""
    script = [_QUESTION, *(() if template.no_tools else _TOOL_ROUND), *_REST]
    setup = Setup() if template.no_tools else Setup(json.dumps([{"type": "function", "function": _TOOL}]))
    engine, said = _Prompter(), []
    with TemporaryDirectory() as store:
        async with (
            Gateway(model, engine=engine, store=store, **settings) as gateway,
            httpx.AsyncClient(base_url=f"{gateway.url}/sessions/sample/v1", trust_env=False) as http,
        ):
            for index, message in enumerate(script):
                if message.role != "assistant":
                    said.append(structs.replace(message, tool_call_id="").as_json())
                    continue
                engine.ids = _reply_ids(template, script[:index], message, script[index + 1 :], setup)
                answer = await http.post("/chat/completions", json={"messages": said, "tools": setup.tools})
                if answer.is_error:
                    raise SetupError(f"The sample conversation failed: {answer.json()['error']['message']}")
                said.append(answer.json()["choices"][0]["message"])
            return await gateway.rows("sample")


def _reply_ids(
    template: Template, before: list[Message], reply: Message, after: list[Message], setup: Setup
) -> list[int]:
    renderer, grammar = template.renderer, template.grammar
    _, ids = as_sampled(renderer, grammar, before, reply, setup)
    if ids[-1] not in grammar.stop_ids:
        # The next message's opener ends a reply.
        following = [*before, reply, *(after[:1] or [_QUESTION])]
        ids += renderer.escaper.encode(renderer.tail(following, len(before) + 1, setup))[:1]
    return ids
