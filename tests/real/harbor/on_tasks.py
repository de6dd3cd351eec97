"""The coding project's own agent on its smallest task, and how tasks are loaded."""

import asyncio
import json
import subprocess
from pathlib import Path

import pytest

from rolltap.errors import SetupError
from rolltap.rollouts.harbor.room import Resources, Room
from rolltap.tasks.loading import load_tasks
from tests.real.harbor import common, tricks
from tests.real.harbor.common import FIX, FORGE, HIDDEN, outcomes
from tests.support.commands import invoke
from tests.support.rig import call_text

project = common.project


def test_a_fix_earns_the_tests_reward_in_one_exact_row(project):
    project.say(call_text("bash", command=FIX), "Done.")
    [row] = project.evaluate()
    assert outcomes([row]) == [("completed", None, 1)]
    assert (row["task_id"], len(row["turns"])) == ("add", 2)
    assert json.loads(row["metadata"]) == {"metrics": {"commands": 1}}
    [output] = Path("rolltap-store").glob("runs/*/rollouts/*/verifier/test-stdout.txt")
    assert "Passed: the calls returned [5, 0, 17]" in output.read_text()
    assert "No faults." in invoke("verify", "rolltap-store")


def test_an_edit_needs_text_that_is_in_the_file_once(project):
    edits = [("none.py", "a - b"), ("calc.py", "int"), ("calc.py", "a - b")]
    calls = [call_text("replace", path=path, old=old, new="a + b # '$(x)") for path, old in edits]
    project.say(*calls, "Done.")
    assert outcomes(project.evaluate()) == [("completed", None, 1)]
    assert "There is no file none.py." in project.last_prompt()
    assert "is there 3 times" in project.last_prompt()


def test_a_commands_output_has_no_terminals_line_ends(project):
    project.say(call_text("bash", command="seq 7 9"), "Done.")
    project.evaluate()
    assert "7\n8\n9" in project.last_prompt()


def test_an_image_that_was_built_here_outlives_a_rollout(project):
    subprocess.run(["podman", "tag", "python:3.12-slim", "localhost/mine"], check=True)
    project.edit("task.toml", "python:3.12-slim", "localhost/mine")
    project.say("Done.")
    assert outcomes(project.evaluate()) == [("completed", None, 0)]
    subprocess.run(["podman", "untag", "localhost/mine", "localhost/mine"], check=True)


def test_an_agent_can_neither_read_the_tests_nor_forge_its_reward(project):
    project.as_root()
    project.reward_if("false")
    project.say(call_text("bash", command=FORGE), "Done.")
    assert outcomes(project.evaluate()) == [("completed", None, 0)]
    assert '{"reward":1}' in project.last_prompt().rpartition("<tool_response>")[2]
    assert HIDDEN not in project.last_prompt()
    assert common.solution_runs() == ["processes"]


@pytest.mark.parametrize("name", tricks.IN_CI)
def test_a_trick_scores_as_a_wrong_answer(project, name):
    tricks.check(project, tricks.TRICKS[name])


async def test_containers_wait_in_turn_for_cpus_and_memory():
    room = Room(Resources(cpus=4, memory_mb=1000))
    wanted = {"a": (2, 100), "b": (2, 100), "cpus": (1, 800), "memory": (1, 800), "huge": (9, 1), "c": (1, 1)}
    ends = {name: asyncio.Event() for name in wanted}
    inside = set()

    async def run(name):
        async with room.holding(Resources(*wanted[name])):
            inside.add(name)
            await ends[name].wait()
            inside.remove(name)

    runs = asyncio.gather(*map(run, wanted))
    seen = []
    for name in wanted:
        for _ in range(10):
            await asyncio.sleep(0)
        seen.append(sorted(inside))
        ends[name].set()
    await runs
    assert seen == [["a", "b"], ["b", "cpus"], ["cpus"], ["memory"], ["huge"], ["c"]]


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("instruction.md", None, "missing instruction.md"),
        ("instruction.md", lambda data: b" \n", "instruction.md is empty"),
        ("instruction.md", lambda data: data.decode().encode("utf-16"), "not UTF-8"),
        ("task.toml", None, "no task.toml"),
        ("task.toml", lambda data: b"\xef\xbb\xbf" + data, "byte-order mark"),
        ("task.toml", lambda data: b"[agent]\ntimeout_sec = 'soon'", "timeout_sec"),
        ("task.toml", lambda data: b"", "neither environment/Dockerfile nor"),
        ("tests/test.sh", None, "tests/test.sh"),
        ("tests/test.sh", lambda data: data.replace(b"\n", b"\r\n"), "Windows line endings"),
    ],
)
def test_a_broken_task_is_named_before_anything_starts(project, name, change, named):
    path = Path("tasks/median", name)
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(SetupError, match=f"tasks/median is not a usable Harbor task: .*{named}"):
        invoke("eval", *project.flags)
    assert not Path("rolltap-store").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--agent", "harbor:claude"], "Choose from: .*claude-code"),
        (["--agent", "harbor:gemini-cli"], "cannot be pointed at"),
        (["--agent-command", "true"], "must act in their sandbox"),
        (["--sandbox", "local"], "needs a machine of its own"),
        (["--sandbox", "modal"], "--sandbox modal cannot be used: Modal requires authentication"),
    ],
)
def test_what_cannot_work_is_refused(project, flags, message):
    with pytest.raises(SetupError, match=message):
        invoke("eval", *project.flags, *flags)


def test_a_changed_test_is_a_changed_task(project):
    before = load_tasks("tasks").tasks
    project.edit("tests/cases.json", "17", "18")
    assert [old.id for old, new in zip(before, load_tasks("tasks").tasks, strict=True) if old != new] == [
        "add"
    ]


def test_a_data_set_comes_from_the_registry(project, monkeypatch):
    from harbor.registry.client.factory import RegistryClientFactory

    subprocess.run(f"git init -q && git add tasks && {common.GIT} commit -qm tasks", shell=True, check=True)
    entries = [
        {"name": name, "git_url": Path.cwd().as_uri(), "path": f"tasks/{name}"} for name in ("add", "chunks")
    ]
    registry = Path("registry.json")
    registry.write_text(
        json.dumps([{"name": "small", "version": "1.0", "description": "", "tasks": entries}])
    )
    create = RegistryClientFactory.create
    monkeypatch.setattr(RegistryClientFactory, "create", lambda **_: create(registry_path=registry))
    assert [task.id for task in load_tasks("harbor:small@1.0").tasks] == ["add", "chunks"]
    with pytest.raises(SetupError, match="Cannot get harbor:large"):
        load_tasks("harbor:large")
