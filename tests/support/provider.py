"""A provider of Chat Completions, whose replies a test computes from each request."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Raw(NamedTuple):
    """A whole response. A body of bytes is sent as it is, and None closes the connection instead."""

    status: int
    body: object
    headers: dict | None = None


def refusal(status, message="Not now.", headers=None, **fields):
    return Raw(status, {"error": {"message": message} | fields}, headers)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.keys.append(self.headers["Authorization"])
        self.server.headers = self.headers
        reply = self.server.reply(body)
        if isinstance(reply, int):
            reply = refusal(reply)
        if not isinstance(reply, Raw):
            message = {"role": "assistant"} | (reply if isinstance(reply, dict) else {"content": reply})
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            reply = Raw(200, {"id": "c1", "object": "chat.completion", "model": "m", "choices": [choice]})
        if reply.body is not None:
            self._send(reply)

    def _send(self, reply):
        data = reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode()
        self.send_response(reply.status)
        headers = {"Content-Type": "application/json", "Content-Length": str(len(data))}
        for name, value in (headers | (reply.headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@contextmanager
def provider(reply):
    """`reply(body)` gives the text, the message, an HTTP status to fail with, or a `Raw` response."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.reply = reply
        server.requests = []
        server.keys = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
