"""Statuses of Harbor rollouts, the function agent's sandbox, and clean-up."""

import asyncio
import json
import os
import signal
from pathlib import Path

import pytest

from rolltap.config import DriverConfig
from rolltap.tasks.loading import load_tasks
from rolltap_trainers.shim import Shim, task_of
from tests.real.harbor import common
from tests.real.harbor.common import FIX, containers, error_of, outcomes
from tests.support.processes import ROLLTAP, running
from tests.support.rig import call_text, wait_until
from tests.support.scripted import Say

project = common.project


def test_each_tasks_solution_passes(project):
    output = common.invoke("eval", *project.flags, "--agent", "harbor:oracle")
    report = json.loads(output.splitlines()[-1])
    assert (report["scored"], report["mean_reward"]) == (4, 1)


def test_an_agent_that_runs_out_of_time_has_its_tests_run(project):
    project.edit("task.toml", "600", "20")
    project.say(call_text("bash", command=f"{FIX}; sleep 50; sed -i s/+/-/ calc.py"))
    assert outcomes(project.evaluate()) == [("failed", "timeout", 1)]


def test_an_agent_that_runs_out_of_budget_has_its_tests_run(project):
    project.say(call_text("bash", command=FIX))
    assert outcomes(project.evaluate("--turn-budget", 1)) == [("failed", "budget_exceeded", 1)]


def test_a_build_failure_is_excluded(project):
    project.edit("task.toml", 'docker_image = "python:3.12-slim"', "")
    Path("tasks/add/environment/Dockerfile").write_text("FROM python:3.12-slim\nRUN exit 7\n")
    [row] = project.evaluate()
    assert outcomes([row]) == [("excluded", "sandbox_unavailable", None)]
    assert "exit status 7" in error_of(row)


def test_tests_that_leave_no_reward_exclude_the_rollout(project):
    Path("tasks/add/tests/test.sh").write_text("#!/bin/bash\n")
    project.say(call_text("bash", command="echo 1 >/logs/verifier/reward.txt"), "Done.")
    assert outcomes(project.evaluate()) == [("excluded", "invalid_reward", None)]


@pytest.mark.parametrize(("flags", "reward"), [([], 0), (["--keep-processes"], 1)])
def test_a_server_outlives_its_agent_only_if_asked(project, flags, reward):
    probe = "if echo >/dev/tcp/127.0.0.1/8000; then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
    Path("tasks/add/tests/test.sh").write_text(f"#!/bin/bash\n{probe}\n")
    serve = "setsid python3 -m http.server & until echo >/dev/tcp/127.0.0.1/8000; do sleep 0.1; done"
    project.say(call_text("bash", command=serve), "Done.")
    assert outcomes(project.evaluate(*flags)) == [("completed", None, reward)]


def test_a_task_of_two_steps_averages_them(project):
    task = Path("tasks/add")
    for step in ("first", "second"):
        (task / "steps" / step).mkdir(parents=True)
        (task / "steps" / step / "instruction.md").write_text(f"The {step} step.")
        with (task / "task.toml").open("a") as file:
            file.write(f'\n[[steps]]\nname = "{step}"\n')
    project.say("Not yet.", call_text("bash", command=f"ls /tests; {FIX}"), "Done.")
    assert outcomes(project.evaluate()) == [("completed", None, 0.5)] * 2
    assert "The second step." in project.last_prompt()
    assert "test.sh" not in project.last_prompt()


def blocking(task, config):
    data = bytes(range(256)) * 1000
    Path("sent/inner").mkdir(parents=True)
    Path("sent/inner/data").write_bytes(data)

    async def work():
        sandbox = config.sandbox
        await sandbox.upload("sent", "new folder")
        await sandbox.download("new folder/inner/data", "got/one")
        await sandbox.download("new folder", "got/all")
        done = await sandbox.run(
            ["sh", "run.sh"], files={"run.sh": "echo $A; echo é >&2; exit 3"}, env={"A": "$(x)"}
        )
        assert (done.exit_code, done.stdout, done.stderr, done.timed_out) == (3, "$(x)\n", "é\n", False)
        assert (await sandbox.run(["sleep", "60"], timeout=0.5)).timed_out
        assert (await sandbox.run(["seq", "200000"])).stdout_truncated
        await sandbox.run(["sh", "-c", FIX])

    asyncio.run(work())
    assert Path("got/one").read_bytes() == Path("got/all/inner/data").read_bytes() == data
    assert "harbor_task" not in task
    return {"reward": 0.25}


def test_a_sync_agent_has_the_whole_sandbox_interface_and_no_say_in_its_reward(project):
    flags = [
        "--model",
        "none",
        "--base-url",
        "http://127.0.0.1:9/v1",
        "--json",
        "--agent",
        f"{__name__}:blocking",
    ]
    report = json.loads(common.invoke("eval", "tasks/add", *flags).splitlines()[-1])
    assert (report["mean_reward"], report["problems"]) == (1, [])


async def test_a_shim_takes_a_harbor_task(project):
    [task] = load_tasks("tasks/add").tasks
    project.say(call_text("bash", command=FIX), "Done.")
    config = DriverConfig.from_shim_keys(
        {"agent": "agent.py:solve", "chat_template": os.environ["CHAT_TEMPLATE"]}
    )
    shim = Shim(config, project.model, project.engine.url, str)
    try:
        sent = task_of(json.dumps(task.fields), None, None)
        result = await shim.run_rollout(sent, 0, 0, training=True, step=0, sampling={})
    finally:
        shim.close()
    assert (result.rollout.reward, len(result.rows)) == (1, 1)


@pytest.mark.parametrize("moment", ["starting", "working"])
def test_ctrl_c_leaves_no_container(project, moment):
    before = containers()
    project.say(*[Say("a b c", hold_after=1) for _ in range(4)])
    with running([*ROLLTAP, "eval", *project.flags]) as process:
        wait_until(lambda: project.engine.ledger if moment == "working" else containers() != before, 200, 0.1)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(200) == 130
    assert containers() == before


def test_a_resumed_run_removes_what_a_killed_one_left(project):
    before = containers()
    project.say(Say("a b c", hold_after=1))
    with running([*ROLLTAP, "eval", "tasks/add", *project.flags]):
        wait_until(lambda: project.engine.ledger, 200, 0.1)
    assert containers() != before
    # Its sample reached nobody.
    project.engine.ledger.clear()
    project.say("Done.")
    assert outcomes(project.evaluate())[-1] == ("completed", None, 0)


def test_no_container_engine_is_one_line(project, tmp_path):
    with running(
        [*ROLLTAP, "eval", *project.flags], env=os.environ | {"PATH": str(tmp_path)}, stderr=-1
    ) as process:
        assert process.communicate()[1].splitlines() == [
            "rolltap: This needs a container engine, and none answers. Install or start Docker or Podman."
        ]
