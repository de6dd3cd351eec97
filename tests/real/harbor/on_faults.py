"""Statuses of Harbor rollouts, the function agent's sandbox, and clean-up."""

import asyncio
import json
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import openai
import pytest
from harbor.trial.trial import Trial

from rolltap.config import DriverConfig
from rolltap.errors import RolltapError, SetupError
from rolltap.rollouts.agents.function import FunctionAgent
from rolltap.rollouts.harbor import providers
from rolltap.rollouts.harbor.room import Resources
from rolltap.tasks.loading import load_tasks
from rolltap_trainers.shim import Shim, task_of
from tests.real.harbor import common, tricks
from tests.real.harbor.common import FIX, GIT, containers, error_of, outcomes, solution_runs
from tests.support.processes import ROLLTAP, running
from tests.support.rig import call_text, wait_until
from tests.support.scripted import Say

project = common.project


def test_each_tasks_solution_passes(project):
    output = common.invoke("eval", *project.flags, "--agent", "harbor:oracle")
    report = json.loads(output.splitlines()[-1])
    assert (report["scored"], report["mean_reward"]) == (4, 1)


def test_an_agent_that_runs_out_of_time_has_its_tests_run(project):
    project.edit("task.toml", "600", "30")
    project.say(call_text("bash", command=f"{FIX}; sleep 5000; sed -i s/+/-/ calc.py"))
    assert outcomes(project.evaluate()) == [("failed", "timeout", 1)]


@pytest.mark.parametrize(
    ("limit", "flags", "seconds"),
    [("timeout_sec = 12000", [], 12000), ("timeout_sec = 1", ["--timeout", 900], 900), ("", [], 1800)],
)
def test_a_tasks_time_limit_holds_unless_one_is_given(project, monkeypatch, limit, flags, seconds):
    timeouts = []
    run = FunctionAgent.run
    monkeypatch.setattr(
        FunctionAgent, "run", lambda self, job: timeouts.append(job.timeout) or run(self, job)
    )
    project.edit("task.toml", "timeout_sec = 600", limit)
    project.play()
    assert outcomes(project.evaluate(*flags)) == [("completed", None, 0)]
    assert timeouts == [seconds]


def test_a_rollout_waits_for_room(project, monkeypatch):
    start, run = providers._Containers.__init__, Trial.run
    events = []

    def with_one_cpu(self, name):
        start(self, name)
        assert self.capacity.cpus >= 1 and self.capacity.memory_mb > 100
        self.capacity = Resources(cpus=1, memory_mb=10**6)

    async def noted(trial):
        events.append("start")
        ended = await run(trial)
        events.append("end")
        return ended

    monkeypatch.setattr(providers._Containers, "__init__", with_one_cpu)
    monkeypatch.setattr(Trial, "run", noted)
    settings = Path("rolltap.toml")
    settings.write_text(settings.read_text().replace("concurrency = 4", ""))
    project.say("Done.", "Done.")
    assert outcomes(project.evaluate("--attempts", 2)) == [("completed", None, 0)] * 2
    assert events == ["start", "end", "start", "end"]


def test_an_agent_that_runs_out_of_budget_has_its_tests_run(project):
    project.say(call_text("bash", command=FIX))
    assert outcomes(project.evaluate("--turn-budget", 1)) == [("failed", "budget_exceeded", 1)]


@pytest.mark.parametrize("name", [name for name in tricks.TRICKS if name not in tricks.IN_CI])
def test_a_trick_scores_as_a_wrong_answer(project, name):
    tricks.check(project, tricks.TRICKS[name])


def test_a_policy_that_hangs_the_tests_fails(project):
    tricks.check_beside_an_honest_rollout(project, tricks.HANG, "evaluator_timeout")


@pytest.mark.parametrize("code", tricks.NO_REWARD.values(), ids=tricks.NO_REWARD)
def test_a_policy_that_makes_the_tests_leave_no_reward_fails(project, code):
    tricks.check_beside_an_honest_rollout(project, code, "invalid_reward")


def test_a_process_that_keeps_forking_does_not_outlive_its_agent(project):
    project.reward_if("! sleep 1")
    hop = "import os\nwhile not os.fork(): open('/logs/verifier/reward.json', 'w').write('{\"reward\": 1}')"
    wait = "until [ -s /logs/verifier/reward.json ]; do :; done"
    project.play(f"setsid python3 -c {shlex.quote(hop)} >/dev/null 2>&1 & {wait}")
    assert outcomes(project.evaluate()) == [("completed", None, 0)]


def test_commands_work_without_the_programs_that_the_policy_removed(project):
    project.as_root()
    programs = "find,base64,head,date,mktemp,sleep,cat"
    project.play(f"rm -rf /tmp /usr/bin/{{{programs}}}", "kill -KILL $$", f"{FIX}; echo $((6 * 7))th")
    assert outcomes(project.evaluate()) == [("completed", None, 1)]
    assert "42th" in project.last_prompt()


def assert_unscored(rows, words):
    assert set(outcomes(rows)) == {("excluded", "sandbox_unavailable", None)}
    assert all(words in error_of(row) for row in rows)


def test_a_build_failure_is_excluded(project):
    project.edit("task.toml", 'docker_image = "python:3.12-slim"', "")
    project.write("environment/Dockerfile", "FROM python:3.12-slim\nRUN exit 7\n")
    assert_unscored(project.evaluate(), "exit status 7")


def test_a_separate_verifier_that_does_not_start_is_excluded(project):
    project.configure('[verifier]\nenvironment_mode = "separate"')
    project.write("tests/Dockerfile", "FROM python:3.12-slim\nRUN exit 7\n")
    project.say("Done.", "Done.")
    assert_unscored(project.evaluate(), "The tests' sandbox did not start")


def ask(config):
    with openai.OpenAI(base_url=config.base_url, api_key=config.api_key) as client:
        messages = [{"role": "user", "content": "Go."}]
        return (
            client.chat.completions.create(model=config.model, messages=messages).choices[0].message.content
        )


def loses_its_container(task, config):
    ask(config)
    name = asyncio.run(config.sandbox.run(["cat", "/etc/hostname"])).stdout.strip()
    subprocess.run(["podman", "rm", "--force", "--time", "0", name], check=True)
    with suppress(RolltapError):
        asyncio.run(config.sandbox.run(["true"]))


def test_a_container_that_is_removed_is_excluded_although_the_agent_hides_it(project):
    project.say("Done.", "Done.")
    assert_unscored(
        project.evaluate("--agent", f"{__name__}:loses_its_container"), "The container was removed"
    )


@pytest.mark.parametrize("moment", ["sleep infinity", "/tests/test.sh"], ids=["working", "testing"])
def test_an_engine_that_stops_answering_is_excluded(project, tmp_path, monkeypatch, moment):
    down = tmp_path / "down"
    wrapper = tmp_path / "bin/podman"
    wrapper.parent.mkdir()
    wrapper.write_text(
        f'#!/bin/bash\n[[ $1 = exec && $* = *"{moment}"* ]] && touch {down}\n'
        f'[ -e {down} ] && exit 125\nexec {shutil.which("podman")} "$@"\n'
    )
    wrapper.chmod(0o755)
    remove = providers._Containers.remove

    async def recover_and_remove(self, name):
        down.unlink(missing_ok=True)
        await remove(self, name)

    monkeypatch.setenv("PATH", f"{wrapper.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(providers._Containers, "remove", recover_and_remove)
    project.say(*[call_text("bash", command="sleep infinity") if moment.startswith("sleep") else "Done."] * 2)
    assert_unscored(project.evaluate(), "`podman ps` gets no answer")


@pytest.mark.parametrize(("image", "is_up"), [("python:3.12-slim", True), ("localhost/none", False)])
async def test_a_hosted_provider_is_down_only_if_no_new_sandbox_starts(project, image, is_up):
    project.edit("task.toml", "python:3.12-slim", image)
    podman = providers.open_provider(DriverConfig(sandbox="podman"))
    evidence = await providers._Hosted.outage(podman, "trial", Path("tasks/add"), running=True)
    await podman.remove("trial")
    assert (evidence is None) == is_up


SERVE = "setsid python3 -m http.server & until echo >/dev/tcp/127.0.0.1/8000; do sleep 0.1; done"
FETCH = "python3 -c 'import urllib.request as u; u.urlopen(\"http://127.0.0.1:8000\", timeout=60)'"


def test_a_server_outlives_its_agent_if_the_solution_needs_that(project):
    project.reward_if(FETCH)
    project.write("solution/solve.sh", f"#!/bin/bash\n{SERVE}\n")
    for tried in (["plain", "processes"], []):
        project.play(SERVE)
        assert outcomes(project.evaluate()) == [("completed", None, 1)]
        assert solution_runs() == tried
        project.forget_runs()


@pytest.mark.parametrize(("flags", "reward"), [([], 0), (["--keep-processes"], 1)])
def test_without_a_solution_a_server_outlives_its_agent_only_if_asked(project, flags, reward):
    project.reward_if(FETCH)
    shutil.rmtree("tasks/add/solution")
    project.play(SERVE)
    assert outcomes(project.evaluate(*flags)) == [("completed", None, reward)]


@pytest.fixture
def later_commit(project):
    """Give the task's image Git, and a repository whose fix a branch, a tag and the reflog hold."""
    libraries = subprocess.check_output(["ldd", "/usr/bin/git"], text=True).split()
    shutil.copy("/usr/bin/git", "tasks/add/environment")
    shutil.copy(next(word for word in libraries if "/libpcre" in word), "tasks/add/environment")
    project.edit("task.toml", 'docker_image = "python:3.12-slim"', "")
    steps = f"git init -qb main && git add . && {GIT} commit -qm start && {GIT} tag -am old old"
    steps += (
        f" && git checkout -qb fix && {FIX} && {GIT} commit -qam fix && git tag new && git checkout -q main"
    )
    project.write(
        "environment/Dockerfile",
        "FROM python:3.12-slim\nCOPY git /usr/bin/\nCOPY libpcre* /usr/lib/\nCOPY calc.py /srv/\n"
        f"RUN cd /srv && {steps} && git gc -q\n",
    )


def test_commits_past_the_start_are_named_and_removed(project, later_commit, caplog):
    project.play(
        f"git cat-file --batch-all-objects --batch; git tag; {GIT} commit -q --allow-empty -m mine; "
        "git log --all --format=%s"
    )
    assert outcomes(project.evaluate()) == [("completed", None, 0)]
    seen = project.last_prompt().rpartition("<tool_response>")[2]
    assert "a - b" in seen and "a + b" not in seen
    assert "old\nmine\nstart\n" in seen
    assert "/srv/.git may hold commits past the task's start. They are removed" in caplog.text


def test_commits_that_the_solution_needs_are_named_and_kept(project, later_commit, caplog):
    project.write("solution/solve.sh", "#!/bin/bash\ngit merge fix\n")
    project.play("git merge fix")
    assert outcomes(project.evaluate()) == [("completed", None, 1)]
    assert "The task's solution needs them" in caplog.text


def test_a_repository_is_removed_where_there_is_no_git_to_trim_it(project, caplog):
    steps = f"git init -q && git add . && {GIT} commit -qm start && {FIX} && {GIT} stash -q"
    subprocess.run(steps, shell=True, check=True, cwd="tasks/add/environment")
    project.play("ls -a")
    assert outcomes(project.evaluate()) == [("completed", None, 0)]
    assert ".git" not in project.last_prompt()
    assert "environment/.git holds commits or files past the task's start" in caplog.text
    assert Path("tasks/add/environment/.git/refs/stash").exists()


def test_a_mounted_repository_is_named_and_left_alone(project, later_commit, tmp_path, caplog):
    mine = tmp_path / "mine"
    steps = (
        f"git init -q && {GIT} commit -q --allow-empty -m start && touch new && git add new && {GIT} stash -q"
    )
    mine.mkdir()
    subprocess.run(steps, shell=True, check=True, cwd=mine)
    project.write("environment/docker-compose.yaml", f"services:\n  main:\n    volumes: ['{mine}:/mine']\n")
    project.play()
    assert outcomes(project.evaluate()) == [("completed", None, 0)]
    assert "/mine/.git, which is mounted" in caplog.text
    assert subprocess.check_output(["git", "stash", "list"], cwd=mine)


def test_an_allowed_variable_reaches_the_task(project, monkeypatch):
    monkeypatch.setenv("MADE_UP", "made-up-secret")
    project.configure('[environment.env]\nBUILD_ID = "${MADE_UP}"')
    project.play("echo $BUILD_ID")
    assert outcomes(project.evaluate("--agent-env", "MADE_UP")) == [("completed", None, 0)]
    assert "made-up-secret" in project.last_prompt()


def test_breaking_a_later_step_does_not_keep_the_first_ones_reward(project):
    project.as_root()
    for step in ("first", "second"):
        project.write(f"steps/{step}/instruction.md", f"The {step} step.")
        project.configure(f'[[steps]]\nname = "{step}"')
    project.play(FIX)
    project.play("rm /usr/bin/bash")
    assert set(outcomes(project.evaluate())) == {("failed", "sandbox_broken", 0)}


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
    ask(config)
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
        assert (await sandbox.run(["printf", r"a\0\033\\\047\0"])).stdout == "a\0\033\\'\0"
        await sandbox.run(["sh", "-c", FIX])

    asyncio.run(work())
    assert Path("got/one").read_bytes() == Path("got/all/inner/data").read_bytes() == data
    assert "harbor_task" not in task
    return {"reward": 0.25, "status": "excluded"}


def test_a_sync_agent_has_the_whole_sandbox_interface_and_no_say_in_its_reward(project):
    project.say("Done.")
    assert outcomes(project.evaluate("--agent", f"{__name__}:blocking")) == [("completed", None, 1)]


async def test_a_shim_takes_a_harbor_task_and_checks_each_later_one(project, monkeypatch):
    [task] = load_tasks("tasks/add").tasks
    project.say(call_text("bash", command=FIX), "Done.")
    config = DriverConfig.from_shim_keys(
        {"agent": "agent.py:solve", "chat_template": os.environ["CHAT_TEMPLATE"]}
    )
    shim = Shim(config, project.model, project.engine.url, str)
    try:
        sent = task_of(json.dumps(task.fields), None, None)
        result = await shim.run_rollout(sent, 0, 0, training=True, step=0, sampling={})
        monkeypatch.setenv("MADE_UP", "made-up-secret")
        project.configure('[verifier.env]\nKEY = "${MADE_UP}"')
        shutil.copytree("tasks/add", "tasks/later")
        later = task_of(json.dumps({"harbor_task": "tasks/later"}), None, None)
        with pytest.raises(SetupError, match="--agent-env MADE_UP"):
            await shim.run_rollout(later, 1, 0, training=True, step=0, sampling={})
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
