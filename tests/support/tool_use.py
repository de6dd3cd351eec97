"""A policy that plays a script of tool calls and replies, for tests of the built-in agent's tools."""

import json

from tests.support import evals
from tests.support.provider import provider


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
