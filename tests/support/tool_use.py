"""A policy that plays a script of tool calls and replies, for tests of the built-in agent's tools."""

import json
import socket
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from tests.support import evals
from tests.support.processes import free_port, running
from tests.support.provider import Raw, provider
from tests.support.rig import wait_until

SERVER = str(Path(__file__).with_name("mcp_server.py"))
NOTES = {"command": "python", "args": ["-P", SERVER, "stdio"]}


def call(name, raw=None, /, **arguments):
    """Return a reply with one tool call. `raw` is its arguments' text, if they are not to be proper JSON."""
    function = {"name": name, "arguments": json.dumps(arguments) if raw is None else raw}
    return {"content": None, "tool_calls": [{"id": "call", "type": "function", "function": function}]}


def written_call(name, /, **arguments):
    """Return a tool call as a model writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def turn_of(body):
    return sum(message["role"] == "assistant" for message in body["messages"])


def playing(script):
    """Serve a policy that gives each conversation these replies, and then repeats the last."""
    return provider(lambda body: script[min(turn_of(body), len(script) - 1)])


def play(script, tasks, *flags):
    """Evaluate such a policy. Return the outcome, and the last request that it got."""
    with playing(script) as served:
        done = evals.evaluate(tasks, *evals.on_provider(served), *flags)
    return done, served.requests[-1] if served.requests else None


def observations(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"]


def with_servers(**servers):
    """Write an MCP config, by default of the notes server, and return its flags."""
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers or {"notes": NOTES}}))
    return ["--tools", "mcp.json"]


def living_servers():
    """Return the processes of the notes server, and those that it started, which have not ended."""
    living = []
    for pid in Path("pids").read_text().split():
        with suppress(psutil.NoSuchProcess):
            living += [pid] if psutil.Process(int(pid)).status() != "zombie" else []
    return living


@contextmanager
def notes_at_url():
    """Run the notes server over HTTP."""
    port = free_port()

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with running([sys.executable, "-P", SERVER, port]):
        wait_until(is_up, seconds=120, every=0.1)
        yield f"http://127.0.0.1:{port}/mcp"


@contextmanager
def relay(url, fault):
    """Pass one request at a time on to a URL, unless `fault(body)` gives a status or a `Raw` response."""

    def reply(body):
        if failure := fault(body):
            return failure
        headers = {
            name: value
            for name, value in served.headers.items()
            if name.lower() not in ("host", "content-length")
        }
        response = httpx.post(url, json=body, headers=headers, verify=False, trust_env=False)
        kept = {name: response.headers[name] for name in ("Content-Type",) if name in response.headers}
        return Raw(response.status_code, response.content, kept)

    with provider(reply) as served:
        yield served
