"""Puts a finished chat through a gateway as if the model had said its replies, for its rows."""

import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import asynccontextmanager
from tempfile import TemporaryDirectory

import httpx
import msgspec
import pyarrow as pa
from msgspec import structs

from rolltap.chat import Message, TemplateInputs
from rolltap.config import GatewayConfig
from rolltap.engines.base import Chunk, EngineInfo, Generation
from rolltap.errors import RolltapError, SetupError
from rolltap.protocols.chat_completions.messages import decode_messages
from rolltap.server.gateway import Gateway
from rolltap.templates.probe import samples
from rolltap.templates.probe.prober import as_sampled
from rolltap.templates.template import Template
from rolltap.utils.json import Json


class _ScriptedEngine:
    """An engine that samples whatever it was last handed."""

    name = "the rehearsal"

    def __init__(self) -> None:
        self.ids: list[int] = []

    async def describe(self) -> EngineInfo:
        return EngineInfo(1 << 20, "raw", images=True)

    async def generate(self, generation: Generation) -> AsyncGenerator[Chunk, None]:
        yield Chunk(self.ids, [0.0] * len(self.ids), finish="stop")

    async def aclose(self) -> None:
        return


class Rehearsal:
    """It takes one chat at a time."""

    def __init__(
        self, template: Template, gateway: Gateway, engine: _ScriptedEngine, http: httpx.AsyncClient
    ) -> None:
        self.gateway = gateway
        self._template = template
        self._engine = engine
        self._http = http

    async def rows(
        self, messages: list[Json], tools: list[Json], spoken: Collection[int], name: str
    ) -> pa.Table:
        """`spoken` has the positions of the replies to train. `name` says which chat it is, for errors."""
        session_id = secrets.token_hex(12)
        inputs = TemplateInputs(msgspec.json.encode(tools).decode())
        said: list[Json] = []
        call_ids: dict[str, str] = {}
        try:
            decoded = decode_messages([msgspec.Raw(msgspec.json.encode(one)) for one in messages])
            for at, message in enumerate(messages[: max(spoken) + 1]):
                if at in spoken:
                    self._engine.ids = self._reply_ids(decoded[at], decoded[at + 1 :], inputs)
                    message = await self._call(session_id, said, tools)
                    calls = zip(decoded[at].tool_calls, message.get("tool_calls") or (), strict=False)
                    call_ids |= {old.id: new["id"] for old, new in calls}
                elif decoded[at].tool_call_id in call_ids:
                    message = message | {"tool_call_id": call_ids[message["tool_call_id"]]}
                said.append(message)
        except RolltapError as error:
            raise SetupError(f"{name}: {error}") from None
        rows = await self.gateway.rows(session_id)
        await self.gateway.discard_session(session_id)
        return rows

    async def _call(self, session_id: str, messages: list[Json], tools: list[Json]) -> Json:
        body = {"messages": messages, "tools": tools}
        answer = await self._http.post(f"/sessions/{session_id}/v1/chat/completions", json=body)
        if answer.is_error:
            raise SetupError(answer.json()["error"]["message"])
        message: Json = answer.json()["choices"][0]["message"]
        return message

    def _reply_ids(self, reply: Message, after: list[Message], inputs: TemplateInputs) -> list[int]:
        renderer = self._template.renderer
        output = self._template.output_format
        # The real history may end in text that the reply repeats, which would hide where the reply starts.
        _, ids = as_sampled(renderer, output, [samples.ASK], reply, inputs)
        if not ids or ids[-1] not in output.stop_ids:
            # The next message's opener ends a reply.
            following = structs.replace(after[0], images=()) if after else samples.ASK
            ids += renderer.escaper.encode(renderer.tail([samples.ASK, reply, following], 2, inputs))[:1]
        return ids


@asynccontextmanager
async def rehearsal(template: Template, config: GatewayConfig) -> AsyncIterator[Rehearsal]:
    engine = _ScriptedEngine()
    names = ("history", "chat_template", "tool_format", "fetch_images")
    rendering = {name: getattr(config, name) for name in names}
    with TemporaryDirectory() as store:
        async with (
            Gateway(config.model, engine=engine, store=store, **rendering) as gateway,
            httpx.AsyncClient(base_url=gateway.url, trust_env=False, timeout=None) as http,
        ):
            yield Rehearsal(template, gateway, engine, http)
