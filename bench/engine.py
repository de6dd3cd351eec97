"""Serves SGLang's API, as with its default flags. Usage: python -m bench.engine PORT REPLIES.json

It answers at once. Words in the URL's path change that:
    /paced     100 tokens a second, as on a GPU
    /long      replies as long as `max_new_tokens`
    /unasked   `stream_interval` is ignored, as behind sglang-router
"""

import asyncio
import base64
import gc
import itertools
import json
import random
import sys
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import uvloop
from aiohttp import web

TOKENS_A_SECOND = 100
LAYERS, EXPERTS = 48, 8
# This estimates the prompt's length where vLLM would list its IDs, since this engine has no tokenizer.
_BYTES_A_TOKEN = 4.6


class _Parameters(msgspec.Struct):
    max_new_tokens: int
    stream_interval: int = 1


class _Request(msgspec.Struct):
    input_ids: msgspec.Raw
    sampling_params: _Parameters
    stream: bool = False
    routed_experts_start_len: int | None = None


class _List:
    """Writes any prefix of a list as JSON, without encoding its items again."""

    def __init__(self, items: list[object]) -> None:
        texts = [msgspec.json.encode(item) + b"," for item in items]
        self._text = b"".join(texts)
        self._offsets = [0, *itertools.accumulate(map(len, texts))]

    def first(self, count: int) -> msgspec.Raw:
        return msgspec.Raw(b"[%s]" % self._text[: self._offsets[count] - 1])


class _Reply:
    def __init__(self, text: str, ids: list[int], finish: str) -> None:
        self.count = len(ids)
        self._text = text
        self._finish = finish
        self._ids = _List([*ids])
        self._logprobs = _List([[-random.random(), token, None] for token in ids])

    def output(self, end: int, experts: str | None = None) -> bytes:
        """Return the reply's first `end` tokens, with the fields that SGLang 1.0.1 sends."""
        meta: dict[str, object] = {
            "id": "65add6b238d446dbbd7566fbb686612a",
            "finish_reason": None,
            "weight_version": "default",
            "num_retractions": 0,
            "input_token_logprobs": [],
            "output_token_logprobs": self._logprobs.first(end),
            "output_token_logprobs_length": end,
            "reasoning_tokens": 0,
            "completion_tokens": end,
            "cached_tokens": 0,
            "cached_tokens_details": {"device": 0, "host": 0},
            "dp_rank": None,
        }
        if end == self.count:
            meta["finish_reason"] = {"type": self._finish}
            meta["weight_versions"] = [{"version": "default", "start": 0, "end": end}]
            meta["routed_experts"] = experts
        length = len(self._text)
        text = self._text[: length * end // self.count]
        return msgspec.json.encode({"text": text, "output_ids": self._ids.first(end), "meta_info": meta})


def _completion(text: str, ids: list[int] | None = None) -> bytes:
    """Return a reply in Chat Completions' shape, for the gateways that leave tokens to the engine."""
    call = {"id": "call_0", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
    message = {"role": "assistant", "content": None, "reasoning_content": text, "tool_calls": [call]}
    logprobs = [{"token": "word", "logprob": -random.random()} for _ in ids or ()]
    tokens = {"token_ids": ids, "logprobs": {"content": logprobs}} if ids else {}
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls", **tokens}
    return json.dumps({"id": "chatcmpl-0", "model": "m", "choices": [choice]}).encode()


def _routing(body: _Request, reply: _Reply) -> str | None:
    if body.routed_experts_start_len is None:
        return None
    positions = bytes(body.input_ids).count(b",") + reply.count - body.routed_experts_start_len
    experts = np.random.default_rng(0).integers(0, 128, positions * LAYERS * EXPERTS, "<i4")
    return base64.b64encode(experts.data).decode()


def _bursts(count: int, interval: int) -> list[int]:
    """Return the number of tokens sampled by the time of each event."""
    return [*range(1, count, interval), count]


def _json(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json")


async def _sampling(request: web.Request, began: float, tokens: int) -> None:
    if "/paced" in request.path:
        await asyncio.sleep(began + tokens / TOKENS_A_SECOND - asyncio.get_running_loop().time())


def main(port: int, replies: list[tuple[str, list[int]]]) -> None:
    generated = itertools.cycle([_Reply(text, ids, "stop") for text, ids in replies])
    relayed = itertools.cycle([(_completion(text), len(ids)) for text, ids in replies])
    with_ids = itertools.cycle([(_completion(text, ids), len(ids)) for text, ids in replies])
    calls = {"now": 0, "peak": 0}

    @cache
    def long_reply(count: int) -> _Reply:
        return _Reply("word " * count, [1000 + index % 5000 for index in range(count)], "length")

    async def generate(request: web.Request) -> web.StreamResponse:
        began = asyncio.get_running_loop().time()
        parsed = msgspec.json.decode(await request.read(), type=_Request)
        limit = parsed.sampling_params.max_new_tokens
        reply = long_reply(limit) if "/long" in request.path or limit == 1 else next(generated)
        calls["now"] += 1
        calls["peak"] = max(calls.values())
        if not parsed.stream:
            await _sampling(request, began, reply.count)
            calls["now"] -= 1
            return _json(reply.output(reply.count, _routing(parsed, reply)))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        interval = 1 if "/unasked" in request.path else parsed.sampling_params.stream_interval
        for end in _bursts(reply.count, interval):
            await _sampling(request, began, end)
            await response.write(b"data: %s\n\n" % reply.output(end))
        calls["now"] -= 1
        await response.write(b"data: [DONE]\n\n")
        return response

    async def chat(request: web.Request) -> web.Response:
        began = asyncio.get_running_loop().time()
        body = await request.read()
        if request.path.endswith("/chat"):
            reply, count = next(relayed)
        else:
            reply, count = next(with_ids)
            prompt = b"12345," * int(len(body) / _BYTES_A_TOKEN)
            reply = b'{"prompt_token_ids":[%s],%s' % (prompt[:-1], reply[1:])
        await _sampling(request, began, count)
        return _json(reply)

    async def info(request: web.Request) -> web.Response:
        return web.json_response({"context_length": 1_000_000, "peak": calls["peak"]})

    app = web.Application(client_max_size=1 << 30)
    app.add_routes(
        [
            web.post("/{modes:.*}generate", generate),
            web.post("/{modes:.*}chat{rest:.*}", chat),
            web.get("/{any:.*}", info),
        ]
    )
    gc.disable()
    web.run_app(
        app,
        host="127.0.0.1",
        port=port,
        print=None,
        loop=uvloop.new_event_loop(),
        access_log=None,
        backlog=4096,
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text()))
