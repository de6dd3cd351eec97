"""Kills an app's trainer and gateway and restarts its engine, then checks each reply's weights."""

import itertools
import os
import random
import subprocess
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import httpx

from rolltap.server.releases import adapter_name
from rolltap.store.catalog import Catalog
from rolltap.store.releases import Event, History, ReleaseLog
from tests.support import models
from tests.support.processes import ROLLTAP, running, serving
from tests.support.scripted import ScriptedEngine

BLOWS = ("kill -9 of the trainer", "restart of the engine", "kill -9 of the app's gateway", "rollback")
MUST_BE_ZERO = (
    "replies from weights that the log did not allow",
    "app's calls failed",
    "trainers that exited",
)
# A gateway has this long to follow the log.
_GRACE_SECONDS = 5
_LONGEST_WAIT = 300


class _Reply(NamedTuple):
    at: float
    # The adapter that the engine was asked for.
    adapter: str | None


class _App:
    """Holds an engine, a gateway and a real trainer of a tiny model. Each can be replaced."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.counts: Counter[str] = Counter()
        self.replies: list[_Reply] = []
        self.log = ReleaseLog(Catalog(folder / "store").objects)
        self._dice = random.Random(seed)
        self._store = folder / "store"
        self._model = str(models.tiny_model(folder / "model"))
        self._parts = {name: ExitStack() for name in ("engine", "gateway", "trainer")}
        self._names = map("chat-{}".format, itertools.count())
        self._port = 0
        for name in self._parts:
            self.restart(name)

    def restart(self, name: str) -> None:
        stack = self._parts[name]
        stack.close()
        flags = ["--model", self._model, "--engine", f"http://127.0.0.1:{self._port}", "--store", self._store]
        flags += ["--engine-admin-key", "chaos"]
        if name == "engine":
            setup: dict[str, Any] = {
                "flags": {"enable_lora": True, "max_lora_rank": 16},
                "admin_key": "chaos",
            }
            engine = ScriptedEngine(
                models.tokenizer(self._model), port=self._port, model_path=self._model, **setup
            )
            self._engine = stack.enter_context(closing(engine))
            self._port = engine.port
        elif name == "gateway":
            _, url = stack.enter_context(serving(*flags, "--workers", 2, stderr=subprocess.DEVNULL))
            self._http = stack.enter_context(httpx.Client(base_url=url, timeout=60))
        else:
            command = [*ROLLTAP, "train", "--from", self._store, "--follow", "--canary-share", 0.5, *flags]
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            self._trainer = stack.enter_context(
                running(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, **quiet)
            )

    def chat(self) -> None:
        """Make one call, and rate it. Users mostly prefer a candidate, so that many are released."""
        name = next(self._names)
        self._engine.say("Yes.")
        body = {"messages": [{"role": "user", "content": name}], "max_tokens": 8}
        reply = self._http.post(f"/sessions/{name}/v1/chat/completions", json=body)
        if not reply.is_success:
            self.counts["app's calls failed"] += 1
            return
        adapter = self._engine.ledger[-1].request.get("lora_path")
        self.replies.append(_Reply(time.time(), adapter))
        candidate = self.log.read().candidate
        is_new = bool(adapter and candidate and f"-{candidate.name}-" in adapter)
        rating = int(self._dice.random() < (0.9 if is_new else 0.3))
        self._http.post(f"/sessions/{reply.json()['id']}/reward", json={"reward": rating}).raise_for_status()
        self._http.post(f"/sessions/{name}/finish").raise_for_status()

    def chat_until_released(self) -> None:
        live, deadline = self.log.read().live.number, time.monotonic() + _LONGEST_WAIT
        while self.log.read().live.number <= live:
            if self._trainer.poll() is not None:
                self.counts["trainers that exited"] += 1
                self.restart("trainer")
            if time.monotonic() > deadline:
                raise SystemExit(f"Nothing was released in {_LONGEST_WAIT} s.")
            self.chat()
            time.sleep(0.02)

    def close(self) -> None:
        for stack in reversed(self._parts.values()):
            stack.close()


def run(folder: Path, blows: int, seed: int) -> Counter[str]:
    dice = random.Random(seed)
    with closing(_App(folder, seed)) as app:
        for blow in itertools.islice(itertools.cycle(BLOWS), blows):
            app.chat_until_released()
            for _ in range(dice.randrange(100)):
                app.chat()
            if blow == "rollback":
                app.log.roll_back(None)
            else:
                app.restart(blow.rpartition(" ")[2])
            app.counts[f"blows: {blow}"] += 1
        app.chat_until_released()
        events = app.log.read().events
    wrong = sum(reply.adapter not in _allowed(events, reply.at) for reply in app.replies)
    states = Counter(
        f"versions {version.state}" for version in History(events).versions.values() if version.number
    )
    return app.counts + states + Counter({"app's replies": len(app.replies), MUST_BE_ZERO[0]: wrong})


def _allowed(events: list[Event], at: float) -> set[str | None]:
    """Return the adapters that were live or on trial at some moment of the seconds before a reply."""
    first, last = (sum(event.at <= moment for event in events) for moment in (at - _GRACE_SECONDS, at))
    histories = (History(events[:count]) for count in range(first, last + 1))
    versions = (version for history in histories for version in (history.live, history.candidate) if version)
    return set(map(adapter_name, versions))
