"""An engine on SGLang's wire that answers at once. Usage: python -m bench.engine PORT REPLIES.json"""

import itertools
import json
import random
import sys
from pathlib import Path

from aiohttp import web


def _generated(text: str, ids: list[int]) -> bytes:
    meta = {
        "finish_reason": {"type": "stop", "matched": ids[-1]},
        "completion_tokens": len(ids),
        "output_token_logprobs": [[-random.random(), token_id, None] for token_id in ids],
        "weight_version": "default",
        "weight_versions": [{"version": "default", "start": 0, "end": len(ids)}],
    }
    return json.dumps({"text": text, "output_ids": ids, "meta_info": meta}).encode()


def _completion(text: str) -> bytes:
    """The same reply in Chat Completions' shape, for the relay, which parses nothing."""
    call = {"id": "call_0", "type": "function", "function": {"name": "read", "arguments": '{"path": "a.py"}'}}
    message = {"role": "assistant", "content": None, "reasoning_content": text, "tool_calls": [call]}
    return json.dumps({"choices": [{"message": message}]}).encode()


def _route(path: str, bodies: list[bytes]) -> web.RouteDef:
    replies = itertools.cycle(bodies)

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        return web.Response(body=next(replies), content_type="application/json")

    return web.route("*", path, answer)


def main(port: int, replies: list[tuple[str, list[int]]]) -> None:
    app = web.Application(client_max_size=1 << 30)
    app.add_routes(
        [
            _route("/generate", [_generated(text, ids) for text, ids in replies]),
            _route("/chat", [_completion(text) for text, _ in replies]),
            _route("/server_info", [b'{"context_length": 1000000}']),
            _route("/healthz", [b"{}"]),
        ]
    )
    web.run_app(app, host="127.0.0.1", port=port, print=None, access_log=None, backlog=4096)


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text()))
