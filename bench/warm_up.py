"""Brings a Rolltap gateway to the state that a busy one is in, so that its start is not measured."""

import time

import httpx
import psutil

from bench.servers import cpu_seconds
from rolltap.sessions.ids import slot_of
from rolltap.templates.vocabulary import BUSY_CHARACTERS

# This is low, since on a crowded machine a thread that is loading gets little of a core.
_IDLE_SHARE = 0.01
_MOST_SECONDS = 60


def warm_up(process: psutil.Process, url: str, workers: int = 2) -> None:
    """Give each worker enough text that it loads its faster encoder, and wait until that is done."""
    body = {"model": "m", "messages": [{"role": "user", "content": "word " * (BUSY_CHARACTERS // 50)}]}
    names = {slot_of(name, workers): name for name in (f"counted-{number}" for number in range(100))}
    with httpx.Client(base_url=url, timeout=60) as http:
        for name in [*names.values()] * 10:
            http.post(f"/sessions/{name}/v1/messages/count_tokens", json=body).raise_for_status()
    # Ray's processes are never quite idle.
    for _ in range(_MOST_SECONDS):
        cpu = cpu_seconds(process)
        time.sleep(1)
        if cpu_seconds(process) - cpu < _IDLE_SHARE:
            return
