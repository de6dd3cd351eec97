"""An OpenEnv server for tests, with a corridor in which each step costs something, and other environments.

Each is served under its own path. It runs in OpenEnv's virtual environment. Its argument is its port.
"""

import os
import signal
import sys
import threading
from pathlib import Path
from typing import Literal

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import (
    Action,
    Environment,
    MCPEnvironment,
    Observation,
    State,
    create_fastapi_app,
)
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from pydantic import field_validator


class Move(Action):
    """Move along the corridor."""

    to: Literal["right", "pit", "wall", "crash", "hang", "freeze", "exit", "refused"]

    @field_validator("to")
    @classmethod
    def _check(cls, value):
        if value == "refused":
            raise ValueError("not that way")
        return value


class View(Observation):
    text: str


class Corridor(Environment):
    """The exit is two steps to the right. A file in the current folder turns on each of its faults."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, split="", index=""):
        if Path("no-resets").exists():
            raise OSError("The simulator is down.")
        self.position = 0
        return View(text=f"Corridor {seed}{split}{index}.", metadata={"solution": "right, right"})

    def step(self, action, timeout_s=None):
        if Path("no-steps").exists():
            raise OSError("The database is down.")
        if action.to == "wall":
            raise ValueError("There is a wall.")
        if action.to == "hang":
            threading.Event().wait(60)
        if action.to == "freeze":
            os.kill(os.getpid(), signal.SIGSTOP)
        if action.to == "exit":
            os._exit(1)
        if action.to == "pit":
            return View(text="You fell.", reward=-10, done=True)
        self.position += 1
        has_won = self.position == 2 or bool(action.metadata)
        return View(text=f"At {self.position}.", reward=5 if has_won else -1, done=has_won)

    @property
    def state(self):
        return State(step_count=self.position)


class Unseeded(Corridor):
    def reset(self):
        return super().reset(os.urandom(8).hex())


class Listed(Corridor):
    def list_splits(self):
        return ["train", "validation"]

    def num_tasks(self, split):
        return {"train": 3, "validation": 2}[split]


class Quiz(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self):
        server = FastMCP("quiz")

        @server.tool
        def look_up(key: str) -> str:
            """Look a key up."""
            return {"number": "It is 42."}[key]

        @server.tool
        def submit(answer: int) -> str:
            """Submit the answer."""
            return "Submitted."

        super().__init__(server)

    def reset(self, seed=None, episode_id=None):
        return Observation(metadata={"question": "What is the number?"})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if getattr(action, "tool_name", None) == "submit" and not observation.error:
            observation.done, observation.reward = True, action.arguments["answer"] == 42
        return observation

    def _step_impl(self, action, **options):
        raise NotImplementedError

    @property
    def state(self):
        return State()


def used_up(name):
    exists = Path(name).exists()
    Path(name).unlink(missing_ok=True)
    return exists


def dropping(app):
    """Cut a connection at the action `crash`, or once at any step while the file `drop-once` exists."""

    async def serve(scope, receive, send):
        async def receive_or_drop():
            message = await receive()
            text = message.get("text") or ""
            if '"crash"' in text or ('"step"' in text and used_up("drop-once")):
                await send({"type": "websocket.close", "code": 1011})
                return {"type": "websocket.disconnect", "code": 1011}
            return message

        await app(scope, receive_or_drop, send)

    return serve


if __name__ == "__main__":
    app = FastAPI()
    for path, kind, slots in [("corridor", Corridor, 8), ("narrow", Corridor, 1), ("unseeded", Unseeded, 1)]:
        app.mount(f"/{path}", create_fastapi_app(kind, Move, View, max_concurrent_envs=slots))
    app.mount("/listed", create_fastapi_app(Listed, Move, View))
    app.mount("/quiz", create_fastapi_app(Quiz, CallToolAction, CallToolObservation, max_concurrent_envs=2))
    # A client that does not answer pings while its model thinks is soon cut off.
    pings = {"ws_ping_interval": 0.2, "ws_ping_timeout": float(os.environ.get("PING_TIMEOUT", 60))}
    uvicorn.run(dropping(app), host="127.0.0.1", port=int(sys.argv[1]), log_level="critical", **pings)
