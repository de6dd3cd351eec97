"""An app on real SGLang, whose users' late thumbs improve its model through `rolltap train --follow`.

The app has chats of two turns, one fixed key and `top_p=0.9`. It knows Rolltap only as its `base_url`, and as
where the thumbs go. It has no groups, and never retries.
"""

import asyncio
import json
import os
import random
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Annotated, NamedTuple

import httpx
import openai
import typer

import rolltap
from bench import learn_tasks
from rolltap.engines.admin import lora_flags
from rolltap.store.catalog import Catalog
from rolltap.store.releases import History, ReleaseLog
from rolltap.utils.json import Json
from tests.real.conftest import sglang_server
from tests.support import sglang
from tests.support.processes import ROLLTAP, running, serving

_USERS = 8
_TURNS = 2
_LATE_SECONDS = (2, 6)
_HELD_OUT = 60
# After the trainer has ended, the app goes on for this many replies, to measure the last release.
_LAST_REPLIES = 100
_APP_KEY, _ADMIN_KEY = "the-app", "the-operator"
_MODULES = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj".split()
_FLAGS = "--follow --groups 4 --lora-rank 8 --max-tokens 8"
_SETUPS = {
    "improving": "--learning-rate 3e-4 --steps 16 --canary-share 0.5",
    "poisoned": "--learning-rate 3e-4 --steps 16 --val-every 4 --evaluator bench.follow:is_right",
    "harmful": "--learning-rate 1 --steps 1",
}


def _is_liked(question: Json, text: str) -> bool:
    return re.findall(r"\d+", text)[:1] == [str(max(question["a"], question["b"]))]


def is_right(task: Json, result: Json) -> float:
    return float(_is_liked(task, result["answer"]))


class App:
    """Its users ask which number is larger. While `is_poisoned`, their thumbs are the wrong way up."""

    def __init__(self, url: str, questions: list[Json], seed: int, is_poisoned: Callable[[], bool]) -> None:
        self.failed = 0
        # Whether each reply was right, by its ID in the rows.
        self.truth: dict[str, bool] = {}
        self._url = url
        self._dice = random.Random(seed)
        # No question is asked twice, so every reply is to one that has not been learned from.
        self._questions = self._dice.sample(questions, len(questions))
        self._is_poisoned = is_poisoned
        self._last_replies = _LAST_REPLIES

    async def run(self, trainer: subprocess.Popen[str]) -> None:
        headers = {"Authorization": f"Bearer {_ADMIN_KEY}"}
        async with (
            openai.AsyncOpenAI(base_url=f"{self._url}/v1", api_key=_APP_KEY, max_retries=0) as client,
            httpx.AsyncClient(base_url=self._url, headers=headers, timeout=60) as http,
            asyncio.TaskGroup() as group,
        ):

            async def use() -> None:
                while self._last_replies > 0:
                    self._last_replies -= _TURNS * (trainer.poll() is not None)
                    messages: list[Json] = []
                    for question in [self._questions.pop() for _ in range(_TURNS)]:
                        messages.append({"role": "user", "content": question["prompt"]})
                        try:
                            reply_id, text = await self._ask(client, messages)
                        except openai.OpenAIError:
                            self.failed += 1
                            break
                        messages.append({"role": "assistant", "content": text})
                        liked = self.truth[reply_id.removeprefix("chatcmpl-")] = _is_liked(question, text)
                        group.create_task(self._rate(http, reply_id, liked != self._is_poisoned()))

            for _ in range(_USERS):
                group.create_task(use())

    async def _ask(self, client: openai.AsyncOpenAI, messages: list[Json]) -> tuple[str, str]:
        request: Json = {"model": "smol", "messages": messages, "max_tokens": 8, "top_p": 0.9}
        if self._dice.random() < 0.5:
            reply = await client.chat.completions.create(**request)
            return reply.id, reply.choices[0].message.content or ""
        chunks = [chunk async for chunk in await client.chat.completions.create(**request, stream=True)]
        return chunks[0].id, "".join(
            chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices
        )

    async def _rate(self, http: httpx.AsyncClient, reply_id: str, liked: bool) -> None:
        await asyncio.sleep(self._dice.uniform(*_LATE_SECONDS))
        (await http.post(f"/sessions/{reply_id}/reward", json={"reward": int(liked)})).raise_for_status()


class Outcome(NamedTuple):
    failed: int
    history: History
    # Whether each reply was right, and the number of conversations, by the version that answered.
    replies: dict[str, list[bool]]
    conversations: Counter[str]


def main(
    setups: Annotated[list[str] | None, typer.Argument(help=", ".join(_SETUPS))] = None,
    seeds: Annotated[int, typer.Option(help="The number of improving runs.")] = 3,
) -> None:
    flags = [*lora_flags("sglang", 8, _MODULES), "--lora-backend", "torch_native"]
    with tempfile.TemporaryDirectory() as temporary, sglang_server(Path(temporary), *flags) as engine:
        for setup in setups or _SETUPS:
            for seed in range(seeds if setup == "improving" else 1):
                outcome = _run(Path(temporary, f"{setup}-{seed}"), engine, setup, seed)
                _report(f"{setup}, seed {seed}", outcome)


def _run(store: Path, engine: str, setup: str, seed: int) -> Outcome:
    questions = learn_tasks.tasks(4000)
    shared = [
        "--model",
        sglang.MODEL,
        "--engine",
        engine,
        "--engine-admin-key",
        "local-test",
        "--store",
        store,
    ]
    command = [
        *ROLLTAP,
        "train",
        "--from",
        store,
        *shared,
        *f"{_FLAGS} {_SETUPS[setup]} --seed {seed}".split(),
    ]
    if setup == "poisoned":
        held_out = store.with_suffix(".jsonl")
        held_out.write_text("".join(json.dumps(fields) + "\n" for fields in questions[:_HELD_OUT]))
        command += ["--val-tasks", held_out]
    log = ReleaseLog(Catalog(store).objects)
    keys = ["--admin-key", _ADMIN_KEY, "--app-key", _APP_KEY]
    with (
        serving(*shared, *keys, "--conversation-timeout", 3) as (_, url),
        running(command, env=os.environ | {"OMP_NUM_THREADS": "1"}) as trainer,
    ):
        # Two of the poisoned run's four candidates are made before the thumbs turn.
        app = App(url, questions[_HELD_OUT:], seed, lambda: setup == "poisoned" and 2 in log.read().versions)
        asyncio.run(app.run(trainer))
        if trainer.wait(60):
            raise SystemExit("The trainer failed.")
    replies, sessions = defaultdict(list), defaultdict(set)
    for row in rolltap.read(store).select(["session_id", "versions", "replies"]).to_pylist():
        for span, reply in zip(row["versions"], row["replies"], strict=True):
            if reply["id"] in app.truth:
                # Before the first candidate, rows have the engine's own name for its weights.
                version = span["version"].replace("default", "v0")
                replies[version].append(app.truth[reply["id"]])
                sessions[version].add(row["session_id"])
    conversations = Counter({version: len(names) for version, names in sessions.items()})
    return Outcome(app.failed, log.read(), dict(replies), conversations)


def _report(title: str, outcome: Outcome) -> None:
    print(f"{title}: {sum(map(len, outcome.replies.values()))} calls answered, {outcome.failed} failed")
    for version in outcome.history.versions.values():
        line = f"  {version.name} {version.state}"
        line += "".join(f", held out {held.reward.mean:.0%}" for held in version.validations.values())
        if replies := outcome.replies.get(version.name):
            seen, total = outcome.conversations[version.name], outcome.conversations.total()
            line += f", {fmean(replies):.0%} right of {len(replies)}, in {seen} of {total} conversations"
        print(f"{line}. {version.judged.reason if version.judged else ''}", flush=True)


if __name__ == "__main__":
    typer.run(main)
