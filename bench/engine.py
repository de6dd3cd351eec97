"""An engine on SGLang's wire. Usage: python -m bench.engine PORT REPLIES.json

It answers at once, or under /slow in five seconds. Under /cumulative it streams as SGLang does by default,
and under /paced at a GPU's speed.
"""

import asyncio
import gc
import itertools
import json
import random
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import uvloop
from aiohttp import web

SLOW_SECONDS = 5
TOKENS_A_SECOND = 50
# For the replies in which vLLM would list the prompt's IDs, which this engine does not work out.
_BYTES_A_TOKEN = 4.6


def _generated(text: str, ids: list[int]) -> bytes:
    meta = {
        "finish_reason": {"type": "stop", "matched": ids[-1]},
        "completion_tokens": len(ids),
        "output_token_logprobs": [[-random.random(), token_id, None] for token_id in ids],
        "weight_version": "default",
        "weight_versions": [{"version": "default", "start": 0, "end": len(ids)}],
    }
    return json.dumps({"text": text, "output_ids": ids, "meta_info": meta}).encode()


def _completion(text: str, ids: list[int] | None = None) -> bytes:
    """The same reply in Chat Completions' shape, for the gateways that leave the tokens to the engine."""
    call = {"id": "call_0", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
    message = {"role": "assistant", "content": None, "reasoning_content": text, "tool_calls": [call]}
    logprobs = [{"token": "word", "logprob": -random.random()} for _ in ids or ()]
    tokens = {"token_ids": ids, "logprobs": {"content": logprobs}} if ids else {}
    return json.dumps({"choices": [{"message": message, "finish_reason": "tool_calls", **tokens}]}).encode()


def _events(count: int, *, cumulative: bool) -> Iterator[bytes]:
    ids = logprobs = b""
    for done in range(1, count + 1):
        token, comma = 1000 + done % 5000, b"," * (cumulative and done > 1)
        ids = ids * cumulative + comma + b"%d" % token
        logprobs = logprobs * cumulative + comma + b"[-%.12f,%d,null]" % (random.random(), token)
        finish = b'{"type":"length"}' if done == count else b"null"
        meta = b'{"finish_reason":%s,"completion_tokens":%d,"output_token_logprobs":[%s]}' % (
            finish,
            done,
            logprobs,
        )
        yield b'data: {"output_ids":[%s],"meta_info":%s}\n\n' % (ids, meta)


def _json(body: bytes) -> web.Response:
    return web.Response(body=body, content_type="application/json")


def main(port: int, replies: list[tuple[str, list[int]]]) -> None:
    generated = itertools.cycle([_generated(*reply) for reply in replies])
    relayed = itertools.cycle([_completion(text) for text, _ in replies])
    with_ids = itertools.cycle([_completion(*reply) for reply in replies])
    calls: Counter[str] = Counter()

    async def generate(request: web.Request) -> web.StreamResponse:
        body = await request.read()
        if request.path.startswith("/slow"):
            calls["now"] += 1
            calls["peak"] = max(calls["peak"], calls["now"])
            await asyncio.sleep(SLOW_SECONDS)
            calls["now"] -= 1
        if b'"stream":true' not in body[-100:]:
            return _json(next(generated))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        count = json.loads(body)["sampling_params"]["max_new_tokens"]
        paced = request.path.startswith("/paced")
        for event in _events(count, cumulative=request.path.startswith("/cumulative")):
            await response.write(event)
            if paced:
                await asyncio.sleep(1 / TOKENS_A_SECOND)
        return response

    async def chat(request: web.Request) -> web.Response:
        body = await request.read()
        if request.path == "/chat":
            return _json(next(relayed))
        prompt = b"12345," * int(len(body) / _BYTES_A_TOKEN)
        return _json(b'{"prompt_token_ids":[%s],%s' % (prompt[:-1], next(with_ids)[1:]))

    async def info(request: web.Request) -> web.Response:
        return web.json_response({"context_length": 1_000_000, "peak": calls["peak"]})

    app = web.Application(client_max_size=1 << 30)
    app.add_routes(
        [
            *(web.post(f"{mode}/generate", generate) for mode in ("", "/slow", "/cumulative", "/paced")),
            *(web.post(path, chat) for path in ("/chat", "/v1/chat/completions")),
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
