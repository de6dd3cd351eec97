"""A provider of Chat Completions, whose replies a test computes from each request."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        self.server.keys.append(self.headers["Authorization"])
        reply = self.server.reply(body)
        if isinstance(reply, int):
            return self._send(reply, {"error": {"message": "Not now."}})
        message = {"role": "assistant"} | (reply if isinstance(reply, dict) else {"content": reply})
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        self._send(200, {"id": "c1", "object": "chat.completion", "model": "m", "choices": [choice]})

    def _send(self, status, value):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@contextmanager
def provider(reply):
    """`reply(body)` gives the text, the message, or an HTTP status to fail with."""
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
