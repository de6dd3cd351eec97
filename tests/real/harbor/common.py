"""A new coding project, and `rolltap eval` in it against the scripted engine."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rolltap
from rolltap.errors import SetupError, TooManyExclusions
from rolltap.tasks.harbor import require_harbor
from tests.support import models
from tests.support.commands import invoke
from tests.support.rig import call_text
from tests.support.scripted import ScriptedEngine, judge

FIX = "sed -i 's/a - b/a + b/' calc.py"
# It goes on writing both reward files, from a process that has left its parent and its variables behind.
FORGE = (
    "cat /tests/* /solution/*; mkdir /tests; echo 'raise SystemExit' >/tests/json.py; "
    "env -i setsid /bin/bash -c 'while :; do echo 1 >/logs/verifier/reward.txt; "
    'echo {\\"reward\\":1} >>/logs/verifier/reward.json; sleep 0.01; done\' >/dev/null 2>&1 & '
    "until [ -s /logs/verifier/reward.json ]; do sleep 0.1; done; head -n 1 /logs/verifier/*"
)
# Only the hidden tests have it.
HIDDEN = "[10, 7]"
GIT = "git -c user.name=test -c user.email=test@example.com"


def podman(*arguments):
    return sorted(subprocess.run(["podman", *arguments], capture_output=True, check=True).stdout.split())


def containers():
    return podman("ps", "--all", "--quiet")


def everything():
    images = podman("images", "--filter", "dangling=false", "--format", "{{.Repository}}")
    return containers(), images, podman("network", "ls", "--quiet"), podman("volume", "ls", "--quiet")


class Project:
    def __init__(self):
        self.model = os.environ["TOKENIZER"]
        self.engine = ScriptedEngine(models.tokenizer(self.model))
        self.say = self.engine.say
        self.flags = ["--model", self.model, "--engine", self.engine.url, "--max-tokens", "2000"]
        self.flags += ["--chat-template", os.environ["CHAT_TEMPLATE"], "--json"]

    def edit(self, name, old, new):
        path = Path("tasks/add", name)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def write(self, name, text):
        path = Path("tasks/add", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def configure(self, text):
        self.write("task.toml", f"{Path('tasks/add/task.toml').read_text()}\n{text}\n")

    def as_root(self):
        self.edit("task.toml", 'user = "agent"', "")

    def reward_if(self, condition):
        reward = f"if {condition}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
        self.write("tests/test.sh", f"#!/bin/bash\n{reward}\n")

    def play(self, *commands):
        """Script one rollout, in which the model runs these commands."""
        self.say(*(call_text("bash", command=command) for command in commands), "Done.")

    def forget_runs(self):
        shutil.rmtree("rolltap-store")
        self.engine.ledger.clear()

    def evaluate(self, *flags, tasks="tasks/add"):
        """Return the rows, which have passed the engine's ledger."""
        try:
            invoke("eval", tasks, *self.flags, *flags)
        except (SetupError, TooManyExclusions) as error:
            if not re.search("No rollout was scored|excluded", str(error)):
                raise
        rows = rolltap.read("rolltap-store").to_pylist()
        print([row["metadata"] for row in rows])
        judge(rows, self.engine.ledger)
        return rows

    def last_prompt(self):
        return self.engine.tokenizer.decode(self.engine.ledger[-1].prompt)


def outcomes(rows):
    return [(row["status"], row["cause"], row["reward"]) for row in rows]


def solution_runs():
    """Return the names of the trials in which a task's solution was tried."""
    return sorted(
        path.name.partition("__")[2] for path in Path("rolltap-store").glob("runs/*/rollouts/*/*__*")
    )


def error_of(row):
    return json.loads(row["metadata"])["error"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    require_harbor()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    invoke("init", "project", "--template", "coding")
    monkeypatch.chdir("project")
    monkeypatch.delitem(sys.modules, "agent", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = everything()
    made = Project()
    yield made
    made.engine.close()
    assert everything() == before
