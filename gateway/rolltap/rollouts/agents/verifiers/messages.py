"""Defines the messages between the driver and verifiers' processes. Each is one line of JSON."""

import json
from typing import Literal

import msgspec

from rolltap.rollouts.agents.base import AgentConfig
from rolltap.utils.json import Json

# Each process that an episode starts has its ID in this variable, and each container in a label.
EPISODE_VARIABLE = "VF_RUN_ID"
EPISODE_LABEL = "verifiers.run"


class Start(msgspec.Struct):
    settings: Json
    secrets: dict[str, str]
    socket: str


class Order(msgspec.Struct):
    id: str
    data: Json
    config: AgentConfig


class Event(msgspec.Struct):
    """A worker is `ready`. An episode is `forked`, has `begun`, and then ends in one of the other ways."""

    kind: Literal["ready", "forked", "begun", "result", "failure", "unscorable", "outage", "setup"]
    message: str = ""
    cause: str = ""
    result: Json = {}
    # This is how the last call to the policy ended, if that is what failed.
    model_status: int | None = None
    pid: int = 0


def encode(message: msgspec.Struct) -> bytes:
    # Python's own encoder keeps a NaN, for the reward's check to name.
    return json.dumps(msgspec.to_builtins(message), default=str).encode() + b"\n"


def decode_event(line: bytes) -> Event:
    return msgspec.convert(json.loads(line), Event)
