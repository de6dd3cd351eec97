"""Runs `rolltap` commands in the test's own process, which spares each one its imports."""

import json
import signal

from typer.testing import CliRunner

from rolltap.cli import app


def invoke(*arguments, exit_code=0):
    """What the command printed. Its errors are raised."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert done.exit_code == exit_code, done.output
    return done.output


def metrics_in(store):
    [path] = store.glob("runs/*/metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]
